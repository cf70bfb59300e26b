//! `POST /v1/completions`.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use axum::Json;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use serde_json::Value;

use super::generation::{Choice, Generation, Plan};
use super::request::{Prompt, Request};
use super::{ApiError, Service};

const DEFAULT_TOKENS: usize = 16;
const MAX_PROMPTS: usize = 128;

pub async fn complete(
    State(service): State<Arc<Service>>,
    request: Request,
) -> Result<Response, ApiError> {
    let streamed = request.is_streamed();
    let mut generation = Generation::start(service, request, plan).await?;
    if streamed {
        return Ok(generation.stream(|generation, part| vec![body(generation, &[part])]));
    }
    let choices = generation.whole().await?;
    Ok(Json(body(&generation, &choices)).into_response())
}

fn plan(service: &Service, request: &Request) -> Result<Plan> {
    ensure!(request.messages.is_none(), "messages go to /v1/chat/completions");
    let prompts = request.prompt.as_ref().context("the field \"prompt\" is missing")?.as_slice();
    ensure!(prompts.len() <= MAX_PROMPTS, "a list has at most {MAX_PROMPTS} prompts");
    let max_tokens = request.max_tokens().unwrap_or(DEFAULT_TOKENS);
    request.check(max_tokens.saturating_mul(prompts.len()))?;
    let tokens = |(index, prompt): (usize, &Prompt)| {
        let tokens = match prompt {
            Prompt::Text(text) => service.tokenizer.encode(text),
            Prompt::Tokens(tokens) => Ok(tokens.clone()),
        };
        let tokens = tokens.and_then(|tokens| service.checked_prompt(tokens));
        if prompts.len() > 1 { tokens.with_context(|| format!("prompt {index}")) } else { tokens }
    };
    Ok(Plan {
        prompts: prompts.iter().enumerate().map(tokens).collect::<Result<_>>()?,
        max_tokens,
        end_tokens: service.config.end_tokens().to_vec(),
        is_reply: false,
    })
}

fn body(generation: &Generation, choices: &[Choice]) -> Value {
    let choices = choices.iter().map(|choice| choice.with("text", choice.text.as_str().into()));
    generation.body("cmpl", "text_completion", choices.collect())
}
