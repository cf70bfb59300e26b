//! The middle and the spread of repeated times.

/// A median and the quartiles around it. Of three samples, those are the least and the greatest.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Spread {
    /// The middle sample.
    pub median: f64,
    /// The lower and the upper one.
    pub quartiles: [f64; 2],
    /// The least and the greatest sample.
    pub range: [f64; 2],
}

impl Spread {
    /// There must be a sample.
    pub fn of(samples: &[f64]) -> Self {
        let mut sorted = samples.to_vec();
        sorted.sort_by(f64::total_cmp);
        let (last, quarter) = (sorted.len() - 1, sorted.len() / 4);
        Self {
            median: sorted[sorted.len() / 2],
            quartiles: [sorted[quarter], sorted[last - quarter]],
            range: [sorted[0], sorted[last]],
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_quartiles_leave_out_a_stray_sample_once_there_are_enough() {
        assert_eq!(Spread::of(&[2.0]).quartiles, [2.0, 2.0]);
        assert_eq!(Spread::of(&[90.0, 1.0, 2.0]).quartiles, [1.0, 90.0]);
        assert_eq!(
            Spread::of(&[3.0, 90.0, 1.0, 4.0, 2.0]),
            Spread { median: 3.0, quartiles: [2.0, 4.0], range: [1.0, 90.0] }
        );
    }
}
