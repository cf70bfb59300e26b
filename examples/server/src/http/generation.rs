//! One request's way through the scheduler, whichever route it came by.
//!
//! When a client goes, axum drops its [`Generation`]. That closes the channels from the scheduler,
//! which frees the request's cache before its next step.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use axum::http::StatusCode;
use axum::response::sse::{Event, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::stream::{self, BoxStream, SelectAll, StreamExt};
use serde::Serialize;
use serde_json::{Value, json};
use tokio::sync::mpsc;

use super::request::Request;
use super::text::Text;
use super::{ApiError, Service};
use crate::budget::{Claim, Refusal};
use crate::scheduler::{Command, Job, Token};

/// What a route makes of a request.
pub struct Plan {
    pub prompts: Vec<Vec<u32>>,
    pub max_tokens: usize,
    pub end_tokens: Vec<u32>,
    /// A reply is a text of its own: it does not carry on the prompt's, and shows no end token.
    pub is_reply: bool,
}

/// What follows one prompt: all of it, or one token's worth.
#[derive(Default, Serialize)]
pub struct Choice {
    index: usize,
    #[serde(skip)]
    pub text: String,
    finish_reason: Option<&'static str>,
    logprobs: (),
    token_ids: Vec<u32>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    logits: Vec<Vec<f32>>,
}

impl Choice {
    /// As JSON, with the text in the route's own form under `key`.
    pub fn with(&self, key: &str, text: Value) -> Value {
        let mut choice = json!(self);
        choice[key] = text;
        choice
    }
}

pub struct Generation {
    service: Arc<Service>,
    id: u64,
    created: u64,
    parts: SelectAll<BoxStream<'static, Result<Choice, ApiError>>>,
    unfinished: usize,
    prompt_tokens: usize,
    pub generated_tokens: usize,
}

impl Generation {
    pub async fn start(
        service: Arc<Service>,
        request: Request,
        plan: fn(&Service, &Request) -> anyhow::Result<Plan>,
    ) -> Result<Self, ApiError> {
        // Tokenizing a long prompt would hold up every other client.
        let starting = tokio::task::spawn_blocking(move || {
            let plan = plan(&service, &request).map_err(ApiError::bad_request);
            let admitted = plan.and_then(|plan| Ok((admit(&service, &plan)?, plan)));
            let (claim, plan) = admitted.inspect_err(|ApiError(status, _)| {
                service
                    .counters
                    .refused
                    .fetch_add((*status != StatusCode::BAD_REQUEST).into(), Relaxed);
            })?;
            Ok(Self::submit(service, &request, plan, claim))
        });
        starting.await.map_err(|panic| ApiError::internal(panic.into()))?
    }

    fn submit(service: Arc<Service>, request: &Request, plan: Plan, mut claim: Claim) -> Self {
        let prompt_tokens = plan.prompts.iter().map(Vec::len).sum();
        let id = service.counters.admitted.fetch_add(1, Relaxed);
        service.counters.prompt_tokens.fetch_add(prompt_tokens as u64, Relaxed);
        let mut parts = SelectAll::new();
        for (index, prompt) in plan.prompts.into_iter().enumerate() {
            let capacity = prompt.len() + plan.max_tokens;
            let text = match plan.is_reply {
                true => Text::reply(request.stops()),
                false => Text::new(request.stops(), &prompt),
            };
            let (output, tokens) = mpsc::unbounded_channel();
            // If the scheduler has ended, the first `next` says why.
            let _ = service.commands.send(Command::Complete(Box::new(Job {
                id: service.counters.sequences.fetch_add(1, Relaxed),
                tokens: prompt,
                capacity,
                sampler: request.sampler(),
                end_tokens: if request.ignore_eos { Vec::new() } else { plan.end_tokens.clone() },
                return_logits: request.return_logits,
                output,
                _claim: claim.split(capacity).expect("the claim is the sum of the capacities"),
            })));
            parts.push(Sequence { service: service.clone(), index, tokens, text }.parts());
        }
        let (created, unfinished) = (super::unix_time(), parts.len());
        Self { service, id, created, parts, unfinished, prompt_tokens, generated_tokens: 0 }
    }

    /// The next token of any of the prompts.
    async fn next(&mut self) -> Option<Result<Choice, ApiError>> {
        let part = self.parts.next().await?;
        match &part {
            Ok(part) => {
                self.generated_tokens += 1;
                self.service.counters.generated_tokens.fetch_add(1, Relaxed);
                self.unfinished -= usize::from(part.finish_reason.is_some());
            }
            Err(_) => self.parts.clear(),
        }
        Some(part)
    }

    pub async fn whole(&mut self) -> Result<Vec<Choice>, ApiError> {
        let empty = |index| Choice { index, ..Choice::default() };
        let mut choices: Vec<_> = (0..self.unfinished).map(empty).collect();
        while let Some(part) = self.next().await.transpose()? {
            let choice = &mut choices[part.index];
            choice.text.push_str(&part.text);
            choice.token_ids.extend(part.token_ids);
            choice.logits.extend(part.logits);
            choice.finish_reason = part.finish_reason;
        }
        Ok(choices)
    }

    /// Server-sent events: those that `events` makes of each token, or an error.
    pub fn stream(self, events: impl Fn(&Self, Choice) -> Vec<Value> + Send + 'static) -> Response {
        let bodies = stream::unfold((self, events), async |(mut this, events)| {
            let bodies = match this.next().await? {
                Ok(part) => events(&this, part),
                Err(error) => vec![error.body()],
            };
            Some((stream::iter(bodies), (this, events)))
        });
        let lines = bodies.flatten().map(|body| body.to_string());
        let lines = lines.chain(stream::iter(["[DONE]".to_owned()]));
        Sse::new(lines.map(|line| Ok::<_, Infallible>(Event::default().data(line)))).into_response()
    }

    /// Its `usage` is null until every choice has finished.
    pub fn body(&self, id_prefix: &str, object: &str, choices: Vec<Value>) -> Value {
        json!({
            "id": format!("{id_prefix}-{}", self.id),
            "object": object,
            "created": self.created,
            "model": self.service.name,
            "choices": choices,
            "usage": (self.unfinished == 0).then(|| json!({
                "prompt_tokens": self.prompt_tokens,
                "completion_tokens": self.generated_tokens,
                "total_tokens": self.prompt_tokens + self.generated_tokens,
            })),
        })
    }
}

/// The receiving end of one prompt's job.
struct Sequence {
    service: Arc<Service>,
    index: usize,
    tokens: mpsc::UnboundedReceiver<anyhow::Result<Token>>,
    text: Text,
}

impl Sequence {
    /// Drops the sequence with its last part, so that a stop string ends the job at once.
    fn parts(self) -> BoxStream<'static, Result<Choice, ApiError>> {
        let parts = stream::unfold(Some(self), async |sequence| {
            let mut sequence = sequence?;
            let part = sequence.next().await;
            let goes_on = part.as_ref().is_ok_and(|part| part.finish_reason.is_none());
            Some((part, goes_on.then_some(sequence)))
        });
        parts.boxed()
    }

    async fn next(&mut self) -> Result<Choice, ApiError> {
        let token = self.service.answer(self.tokens.recv()).await?.map_err(ApiError::internal)?;
        let pushed = self.text.push(&self.service.tokenizer.inner, &token);
        let (text, stopped) = pushed.map_err(ApiError::internal)?;
        Ok(Choice {
            index: self.index,
            text,
            finish_reason: if stopped { Some("stop") } else { token.finish_reason },
            logprobs: (),
            token_ids: vec![token.id],
            logits: token.logits.into_iter().collect(),
        })
    }
}

/// One claim for all the prompts, so that a list is admitted whole or not at all.
fn admit(Service { config, budget, .. }: &Service, plan: &Plan) -> Result<Claim, ApiError> {
    let refuse = |status, tokens: usize, why: String| {
        ApiError(status, format!("the prompt and max_tokens come to {tokens} tokens, {why}"))
    };
    let capacities = plan.prompts.iter().map(|prompt| prompt.len().saturating_add(plan.max_tokens));
    if let Some(tokens) = capacities.clone().find(|&tokens| tokens > config.context) {
        let why = format!("over the context of {}", config.context);
        return Err(refuse(StatusCode::PAYLOAD_TOO_LARGE, tokens, why));
    }
    let tokens = capacities.sum();
    budget.claim(tokens).map_err(|refusal| {
        let (need, total) = (budget.bytes_for(tokens), budget.total_bytes());
        let (status, but) = match refusal {
            Refusal::NeverFits => (StatusCode::PAYLOAD_TOO_LARGE, format!("the budget is {total}")),
            Refusal::NotNow => {
                let free = total - budget.claimed_bytes();
                (StatusCode::TOO_MANY_REQUESTS, format!("{free} are free now"))
            }
        };
        refuse(status, tokens, format!("which need {need} bytes of cache, but {but}"))
    })
}
