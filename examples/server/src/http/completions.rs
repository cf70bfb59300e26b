//! `POST /v1/completions`.
//!
//! When a client goes, axum drops its [`Completion`]. That closes the channel from the scheduler,
//! which frees the request's cache before its next step.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::UNIX_EPOCH;

use axum::Json;
use axum::extract::State;
use axum::extract::rejection::JsonRejection;
use axum::http::StatusCode;
use axum::response::sse::{Event, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use serde::Serialize;
use serde_json::{Value, json};
use tokio::sync::mpsc;

use super::request::Request;
use super::text::Text;
use super::{ApiError, Service};
use crate::budget::{Claim, Refusal};
use crate::scheduler::{Command, Job, Token};

pub(super) async fn complete(
    State(service): State<Arc<Service>>,
    body: Result<Json<Request>, JsonRejection>,
) -> Result<Response, ApiError> {
    let Json(request) = body.map_err(|bad| match bad.status() {
        StatusCode::UNPROCESSABLE_ENTITY => ApiError(StatusCode::BAD_REQUEST, bad.body_text()),
        status => ApiError(status, bad.body_text()),
    })?;
    let streamed = request.is_streamed();
    // Tokenizing a long prompt would hold up every other client.
    let starting = tokio::task::spawn_blocking(move || Completion::start(service, &request));
    let mut completion = starting.await.map_err(|panic| internal(panic.into()))??;

    if streamed {
        let events = stream::unfold(Some(completion), async |completion| {
            let mut completion = completion?;
            let mut part = Choice::default();
            Some(match completion.advance(&mut part).await {
                Ok(()) => {
                    (completion.body(&part), part.finish_reason.is_none().then_some(completion))
                }
                Err(error) => (error.body(), None),
            })
        });
        let lines = events.map(|body| body.to_string()).chain(stream::iter(["[DONE]".to_owned()]));
        let events = lines.map(|line| Ok::<_, Infallible>(Event::default().data(line)));
        return Ok(Sse::new(events).into_response());
    }
    let mut whole = Choice::default();
    while whole.finish_reason.is_none() {
        completion.advance(&mut whole).await?;
    }
    Ok(Json(completion.body(&whole)).into_response())
}

#[derive(Default, Serialize)]
struct Choice {
    index: usize,
    text: String,
    finish_reason: Option<&'static str>,
    logprobs: (),
    token_ids: Vec<u32>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    logits: Vec<Vec<f32>>,
}

struct Completion {
    service: Arc<Service>,
    id: u64,
    created: u64,
    tokens: mpsc::UnboundedReceiver<anyhow::Result<Token>>,
    text: Text,
    prompt_tokens: usize,
    generated_tokens: usize,
}

impl Completion {
    fn start(service: Arc<Service>, request: &Request) -> Result<Self, ApiError> {
        let prompt = request.tokens(&service);
        let prompt = prompt.map_err(|bad| ApiError(StatusCode::BAD_REQUEST, bad.to_string()))?;
        let (counters, prompt_tokens) = (&service.counters, prompt.len());
        let capacity = prompt_tokens.saturating_add(request.max_tokens());
        let claim = admit(&service, capacity).inspect_err(|_| {
            counters.refused.fetch_add(1, Relaxed);
        })?;
        let id = counters.admitted.fetch_add(1, Relaxed);
        counters.prompt_tokens.fetch_add(prompt_tokens as u64, Relaxed);

        let text = Text::new(request.stops(), &prompt);
        let (output, tokens) = mpsc::unbounded_channel();
        // If the scheduler has ended, the first `advance` says why.
        let _ = service.commands.send(Command::Complete(Box::new(Job {
            id,
            tokens: prompt,
            capacity,
            sampler: request.sampler(),
            ignore_eos: request.ignore_eos,
            return_logits: request.return_logits,
            output,
            _claim: claim,
        })));
        let created = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        Ok(Self { service, id, created, tokens, text, prompt_tokens, generated_tokens: 0 })
    }

    /// Waits for one more token, and adds it to `choice`.
    async fn advance(&mut self, choice: &mut Choice) -> Result<(), ApiError> {
        let token = self.service.answer(self.tokens.recv()).await?.map_err(internal)?;
        let last = token.finish_reason.is_some();
        let (text, stopped) =
            self.text.push(&self.service.tokenizer, token.id, last).map_err(internal)?;
        self.generated_tokens += 1;
        self.service.counters.generated_tokens.fetch_add(1, Relaxed);
        choice.text.push_str(&text);
        choice.token_ids.push(token.id);
        choice.logits.extend(token.logits);
        choice.finish_reason = if stopped { Some("stop") } else { token.finish_reason };
        Ok(())
    }

    fn body(&self, choice: &Choice) -> Value {
        json!({
            "id": format!("cmpl-{}", self.id),
            "object": "text_completion",
            "created": self.created,
            "model": self.service.name,
            "choices": [choice],
            "usage": choice.finish_reason.map(|_| json!({
                "prompt_tokens": self.prompt_tokens,
                "completion_tokens": self.generated_tokens,
                "total_tokens": self.prompt_tokens + self.generated_tokens,
            })),
        })
    }
}

fn admit(Service { config, budget, .. }: &Service, tokens: usize) -> Result<Claim, ApiError> {
    let refuse = |status, why: String| {
        ApiError(status, format!("the prompt and max_tokens come to {tokens} tokens, {why}"))
    };
    if tokens > config.context {
        let why = format!("over the context of {}", config.context);
        return Err(refuse(StatusCode::PAYLOAD_TOO_LARGE, why));
    }
    budget.claim(tokens).map_err(|refusal| {
        let (need, total) = (budget.bytes_for(tokens), budget.total_bytes());
        let (status, but) = match refusal {
            Refusal::NeverFits => (StatusCode::PAYLOAD_TOO_LARGE, format!("the budget is {total}")),
            Refusal::NotNow => {
                let free = total - budget.claimed_bytes();
                (StatusCode::TOO_MANY_REQUESTS, format!("{free} are free now"))
            }
        };
        refuse(status, format!("which need {need} bytes of cache, but {but}"))
    })
}

fn internal(error: anyhow::Error) -> ApiError {
    ApiError(StatusCode::INTERNAL_SERVER_ERROR, format!("{error:#}"))
}
