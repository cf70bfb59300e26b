//! The body of a completion request, and what makes one invalid.

use anyhow::{Result, anyhow, bail, ensure};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::Service;
use crate::model::OneOrMany;
use crate::sampler::Sampler;

const MAX_STOPS: usize = 4;
const MAX_STOP_BYTES: usize = 256;
/// A row of logits is as long as the vocabulary, and waits in memory until the client reads it.
const MAX_LOGIT_ROWS: usize = 32;

#[derive(Deserialize)]
pub struct Request {
    prompt: Prompt,
    max_tokens: Option<usize>,
    temperature: Option<f64>,
    top_p: Option<f64>,
    seed: Option<i64>,
    stop: Option<OneOrMany<String>>,
    stream: Option<bool>,
    #[serde(default)]
    pub ignore_eos: bool,
    #[serde(default)]
    pub return_logits: bool,
    #[serde(flatten)]
    others: Map<String, Value>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "prompt must be one string or one list of token ids")]
enum Prompt {
    Text(String),
    Tokens(Vec<u32>),
}

impl Request {
    pub fn max_tokens(&self) -> usize {
        self.max_tokens.unwrap_or(16)
    }

    pub fn is_streamed(&self) -> bool {
        self.stream == Some(true)
    }

    pub fn stops(&self) -> &[String] {
        self.stop.as_ref().map_or(&[], OneOrMany::as_slice)
    }

    pub fn sampler(&self) -> Option<Sampler> {
        let (temperature, top_p) = (self.temperature.unwrap_or(1.), self.top_p.unwrap_or(1.));
        (temperature > 0.)
            .then(|| Sampler::new(temperature, top_p, self.seed.map(i64::cast_unsigned)))
    }

    /// Checks the request, and gives the prompt's tokens.
    pub fn tokens(&self, service: &Service) -> Result<Vec<u32>> {
        self.check()?;
        let tokens = match &self.prompt {
            Prompt::Tokens(tokens) => tokens.clone(),
            Prompt::Text(text) => {
                let encoded = service.tokenizer.encode(text.as_str(), true);
                encoded.map_err(|error| anyhow!("cannot tokenize: {error}"))?.get_ids().to_vec()
            }
        };
        ensure!(!tokens.is_empty(), "the prompt is empty");
        let known = service.config.vocab_size;
        if let Some(odd) = tokens.iter().find(|&&token| token as usize >= known) {
            bail!("token {odd} is outside the vocabulary of {known}");
        }
        Ok(tokens)
    }

    fn check(&self) -> Result<()> {
        ensure!(self.max_tokens() > 0, "max_tokens must be at least 1");
        ensure!(
            self.temperature.is_none_or(|t| (0.0..=2.).contains(&t)),
            "temperature must be from 0 to 2"
        );
        ensure!(self.top_p.is_none_or(|p| (0.0..=1.).contains(&p)), "top_p must be from 0 to 1");
        ensure!(
            self.stops().len() <= MAX_STOPS
                && self.stops().iter().all(|stop| (1..=MAX_STOP_BYTES).contains(&stop.len())),
            "stop takes at most {MAX_STOPS} strings of 1 to {MAX_STOP_BYTES} bytes"
        );
        ensure!(
            !self.return_logits || self.max_tokens() <= MAX_LOGIT_ROWS,
            "return_logits needs max_tokens of at most {MAX_LOGIT_ROWS}"
        );
        // Clients send these with their default values. Any other value would be silently ignored.
        for (name, value) in &self.others {
            let changes_nothing = match name.as_str() {
                "model" | "user" | "stream_options" => true,
                "n" | "best_of" => value == 1,
                "frequency_penalty" | "presence_penalty" => value == 0.,
                "echo" => value == false,
                "logit_bias" => *value == json!({}),
                _ => false,
            };
            ensure!(changes_nothing || value.is_null(), "the field {name:?} is not supported");
        }
        Ok(())
    }
}
