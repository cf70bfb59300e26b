//! The body of a completion or chat request, and what makes one invalid.

use std::sync::Arc;

use anyhow::{Result, ensure};
use axum::Json;
use axum::extract::{self, FromRequest};
use axum::http::StatusCode;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::{ApiError, Service};
use crate::model::OneOrMany;
use crate::prompt::Message;
use crate::sampler::Sampler;

const MAX_STOPS: usize = 4;
const MAX_STOP_BYTES: usize = 256;
/// A row of logits is as long as the vocabulary, and waits in memory until the client reads it.
const MAX_LOGIT_ROWS: usize = 32;

#[derive(Deserialize)]
pub struct Request {
    pub prompt: Option<Prompts>,
    pub messages: Option<Vec<Message>>,
    max_completion_tokens: Option<usize>,
    max_tokens: Option<usize>,
    temperature: Option<f64>,
    top_p: Option<f64>,
    seed: Option<i64>,
    stop: Option<OneOrMany<String>>,
    stream: Option<bool>,
    #[serde(default)]
    pub stream_options: Value,
    #[serde(default)]
    pub ignore_eos: bool,
    #[serde(default)]
    pub return_logits: bool,
    #[serde(flatten)]
    others: Map<String, Value>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "prompt must be a string, a list of token ids, or a list of those")]
pub enum Prompts {
    One(Prompt),
    Many(Vec<Prompt>),
}

#[derive(Deserialize)]
#[serde(untagged)]
pub enum Prompt {
    Text(String),
    Tokens(Vec<u32>),
}

impl Prompts {
    /// Never empty: `[]` reads as one prompt of no tokens.
    pub fn as_slice(&self) -> &[Prompt] {
        match self {
            Self::One(one) => std::slice::from_ref(one),
            Self::Many(many) => many,
        }
    }
}

impl FromRequest<Arc<Service>> for Request {
    type Rejection = ApiError;

    async fn from_request(
        http: extract::Request,
        service: &Arc<Service>,
    ) -> Result<Self, ApiError> {
        match tokio::time::timeout(service.idle_timeout, Json::from_request(http, &())).await {
            Ok(Ok(Json(request))) => Ok(request),
            Ok(Err(bad)) if bad.status() == StatusCode::UNPROCESSABLE_ENTITY => {
                Err(ApiError(StatusCode::BAD_REQUEST, bad.body_text()))
            }
            Ok(Err(bad)) => Err(ApiError(bad.status(), bad.body_text())),
            Err(_) => {
                let message = format!("the body did not arrive within {:?}", service.idle_timeout);
                Err(ApiError(StatusCode::REQUEST_TIMEOUT, message))
            }
        }
    }
}

impl Request {
    pub fn max_tokens(&self) -> Option<usize> {
        self.max_completion_tokens.or(self.max_tokens)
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

    /// `generated` is the most tokens that the request can make.
    pub fn check(&self, generated: usize) -> Result<()> {
        ensure!(generated > 0, "max_tokens must be at least 1");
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
            !self.return_logits || generated <= MAX_LOGIT_ROWS,
            "return_logits needs max_tokens of at most {MAX_LOGIT_ROWS}, over all prompts"
        );
        // Clients send these with their default values. Any other value would be silently ignored.
        for (name, value) in &self.others {
            let changes_nothing = match name.as_str() {
                "model" | "user" | "metadata" | "safety_identifier" | "prompt_cache_key" => true,
                "parallel_tool_calls" => true,
                "tools" => *value == json!([]),
                "tool_choice" => value == "none" || value == "auto",
                "response_format" => *value == json!({ "type": "text" }),
                "n" | "best_of" => value == 1,
                "frequency_penalty" | "presence_penalty" => value == 0.,
                "echo" | "logprobs" | "store" => value == false,
                "logit_bias" => *value == json!({}),
                _ => false,
            };
            ensure!(changes_nothing || value.is_null(), "the field {name:?} is not supported");
        }
        Ok(())
    }
}
