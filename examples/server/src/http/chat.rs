//! `POST /v1/chat/completions`.

use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use axum::Json;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use super::generation::{Choice, Generation, Plan};
use super::request::Request;
use super::{ApiError, Service};

/// A request claims its cache up front, so a default of the whole context would let few run.
const DEFAULT_TOKENS: usize = 1024;

pub async fn complete(
    State(service): State<Arc<Service>>,
    request: Request,
) -> Result<Response, ApiError> {
    let (streamed, with_usage) =
        (request.is_streamed(), request.stream_options["include_usage"] == true);
    let mut generation = Generation::start(service, request, plan).await?;
    if streamed {
        return Ok(generation.stream(move |generation, part| chunks(generation, &part, with_usage)));
    }
    let message = |choice: &Choice| {
        choice.with("message", json!({ "role": "assistant", "content": choice.text }))
    };
    let choices = generation.whole().await?.iter().map(message).collect();
    Ok(Json(generation.body("chatcmpl", "chat.completion", choices)).into_response())
}

fn plan(service: &Service, request: &Request) -> Result<Plan> {
    let Service { config, budget, tokenizer, .. } = service;
    ensure!(request.prompt.is_none(), "a prompt goes to /v1/completions");
    let messages = request.messages.as_deref().filter(|messages| !messages.is_empty());
    let messages = messages.context("messages must hold at least one message")?;
    request.check(request.max_tokens().unwrap_or(DEFAULT_TOKENS))?;
    let template = service.template.as_ref().map_err(|why| anyhow!("cannot chat: {why:#}"))?;
    let prompt = service.checked_prompt(template.prompt(messages, tokenizer)?)?;
    let room = config.context.min(budget.total_tokens()).saturating_sub(prompt.len());
    Ok(Plan {
        prompts: vec![prompt],
        max_tokens: request.max_tokens().unwrap_or(room.clamp(1, DEFAULT_TOKENS)),
        end_tokens: [config.end_tokens(), &template.end_tokens].concat(),
        is_reply: true,
    })
}

fn chunks(generation: &Generation, part: &Choice, with_usage: bool) -> Vec<Value> {
    let mut delta = json!({ "content": part.text });
    if generation.generated_tokens == 1 {
        delta["role"] = "assistant".into();
    }
    let chunk = |choices| generation.body("chatcmpl", "chat.completion.chunk", choices);
    let mut chunks = vec![chunk(vec![part.with("delta", delta)])];
    // Clients expect the usage in a last chunk of its own.
    if !chunks[0]["usage"].take().is_null() && with_usage {
        chunks.push(chunk(Vec::new()));
    }
    chunks
}
