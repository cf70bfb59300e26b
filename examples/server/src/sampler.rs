//! Draws a token from logits, for requests with a temperature above zero.

use anyhow::{Context, Result};
use rand::distr::weighted::WeightedIndex;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

pub struct Sampler {
    temperature: f64,
    top_p: f64,
    random: StdRng,
}

impl Sampler {
    pub fn new(temperature: f64, top_p: f64, seed: Option<u64>) -> Self {
        Self {
            temperature,
            top_p,
            random: StdRng::seed_from_u64(seed.unwrap_or_else(rand::random)),
        }
    }

    pub fn draw(&mut self, logits: &[f32]) -> Result<u32> {
        let top = f64::from(logits.iter().copied().fold(f32::NEG_INFINITY, f32::max));
        let weight = |logit: &f32| ((f64::from(*logit) - top) / self.temperature).exp();
        let mut choices: Vec<(u32, f64)> = (0..).zip(logits.iter().map(weight)).collect();
        if self.top_p < 1. {
            choices.sort_by(|a, b| b.1.total_cmp(&a.1));
            let mut wanted = self.top_p * choices.iter().map(|choice| choice.1).sum::<f64>();
            let last = choices.iter().position(|choice| {
                wanted -= choice.1;
                wanted <= 0.
            });
            choices.truncate(last.map_or(logits.len(), |last| last + 1));
        }
        let odds = WeightedIndex::new(choices.iter().map(|choice| choice.1))
            .context("the model's logits are not numbers")?;
        Ok(choices[self.random.sample(odds)].0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shares(temperature: f64, top_p: f64) -> [f64; 3] {
        let mut sampler = Sampler::new(temperature, top_p, Some(1));
        let mut shares = [0.; 3];
        for _ in 0..4000 {
            shares[sampler.draw(&[0.1f32, 0.6, 0.3].map(f32::ln)).unwrap() as usize] += 1. / 4000.;
        }
        shares
    }

    #[test]
    fn draws_follow_the_temperature_and_top_p() {
        for (temperature, top_p, expected) in [
            (1., 1., [0.1, 0.6, 0.3]),
            (0.5, 1., [0.022, 0.783, 0.196]),
            (1., 0.8, [0., 0.667, 0.333]),
            (1., 0., [0., 1., 0.]),
        ] {
            let found = shares(temperature, top_p);
            assert!(found.iter().zip(expected).all(|(a, b)| (a - b).abs() < 0.03), "{found:?}");
        }
    }

    #[test]
    fn logits_that_are_not_numbers_are_an_error() {
        assert!(Sampler::new(1., 1., None).draw(&[f32::NAN, 0.]).is_err());
    }
}
