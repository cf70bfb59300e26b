//! The HTTP side, on a thread of its own so that it answers even while the ranks are stuck.

mod completions;
mod request;
mod text;

use std::fmt::Write;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::Duration;

use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use serde_json::{Value, json};
use tokenizers::Tokenizer;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{oneshot, watch};

pub use self::text::read_tokenizer;
use crate::budget::Budget;
use crate::model::Config;
use crate::scheduler::Command;

/// How long clients get to read their last answers.
const LINGER: Duration = Duration::from_secs(2);

pub struct Service {
    pub name: String,
    pub config: Config,
    pub tokenizer: Tokenizer,
    pub budget: Budget,
    pub commands: mpsc::Sender<Command>,
    pub runtime: ebbtide::Runtime,
    pub counters: Counters,
    /// Why the server is going down, once it is.
    pub closing: watch::Sender<Option<String>>,
}

#[derive(Default)]
pub struct Counters {
    admitted: AtomicU64,
    refused: AtomicU64,
    prompt_tokens: AtomicU64,
    generated_tokens: AtomicU64,
}

impl Service {
    fn close(&self, reason: String) {
        self.closing.send_modify(|first| *first = first.take().or(Some(reason)));
    }

    async fn closed(&self) -> ApiError {
        let mut closing = self.closing.subscribe();
        let reason = closing.wait_for(Option::is_some).await.ok().and_then(|why| why.clone());
        ApiError(StatusCode::SERVICE_UNAVAILABLE, reason.unwrap_or_default())
    }

    /// The scheduler's answer, unless the server goes down first.
    async fn answer<T>(&self, answer: impl Future<Output = Option<T>>) -> Result<T, ApiError> {
        tokio::select! {
            biased;
            Some(answer) = answer => Ok(answer),
            error = self.closed() => Err(error),
        }
    }
}

pub struct Server {
    service: Arc<Service>,
    thread: JoinHandle<()>,
}

impl Server {
    pub fn start(listener: std::net::TcpListener, service: Service) -> anyhow::Result<Self> {
        let service = Arc::new(service);
        let executor = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let entered = executor.enter();
        listener.set_nonblocking(true)?;
        let listener = tokio::net::TcpListener::from_std(listener)?;
        let mut interrupt = signal(SignalKind::interrupt())?;
        let mut terminate = signal(SignalKind::terminate())?;
        drop(entered);

        let routes = Router::new()
            .route("/v1/completions", post(completions::complete))
            .route("/v1/models", get(models))
            .route("/memory", get(memory))
            .route("/metrics", get(metrics))
            .with_state(service.clone());
        let (signalled, lingering) = (service.clone(), service.clone());
        let stop = async move {
            tokio::select! {
                _ = interrupt.recv() => signalled.close("the server is stopping".into()),
                _ = terminate.recv() => signalled.close("the server was told to stop, or a rank died".into()),
                _ = signalled.closed() => {}
            }
            let _ = signalled.commands.send(Command::Stop);
        };
        // Tokens are small writes, which Nagle's algorithm would hold back.
        let listener =
            axum::serve::ListenerExt::tap_io(listener, |tcp| drop(tcp.set_nodelay(true)));
        let serve = async move {
            tokio::select! {
                _ = axum::serve(listener, routes).with_graceful_shutdown(stop) => {}
                () = async { lingering.closed().await; tokio::time::sleep(LINGER).await } => {}
            }
        };
        let thread = std::thread::Builder::new().name("http".into());
        Ok(Self { service, thread: thread.spawn(move || executor.block_on(serve))? })
    }

    /// Fails the requests in progress, and waits until their clients have been told.
    pub fn stop(self, failure: Option<&anyhow::Error>) {
        self.service
            .close(failure.map_or(String::new(), |error| format!("a rank failed: {error:#}")));
        let _ = self.thread.join();
    }
}

struct ApiError(StatusCode, String);

impl ApiError {
    fn body(&self) -> Value {
        let kind = match self.0 {
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_client_error() => "invalid_request_error",
            _ => "server_error",
        };
        json!({ "error": { "message": self.1, "type": kind, "code": self.0.as_u16() } })
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let retry =
            (self.0 == StatusCode::TOO_MANY_REQUESTS).then_some([(header::RETRY_AFTER, "1")]);
        (self.0, retry, Json(self.body())).into_response()
    }
}

async fn models(State(service): State<Arc<Service>>) -> Json<Value> {
    Json(json!({ "object": "list", "data": [{ "id": service.name, "object": "model" }] }))
}

async fn memory(State(service): State<Arc<Service>>) -> Result<Json<Value>, ApiError> {
    let (asker, reports) = oneshot::channel();
    let _ = service.commands.send(Command::Report(asker));
    let ranks = service.answer(async { reports.await.ok() }).await?;
    Ok(Json(json!({
        "version": 1,
        "cache_budget_bytes": service.budget.total_bytes(),
        "cache_claimed_bytes": service.budget.claimed_bytes(),
        "cache_bytes_per_token": service.budget.bytes_for(1),
        "ranks": ranks,
    })))
}

async fn metrics(State(service): State<Arc<Service>>) -> String {
    let Service { counters, budget, runtime, .. } = &*service;
    let mut text = runtime.stats().prometheus();
    for (name, value) in [
        ("admitted_requests_total", counters.admitted.load(Relaxed)),
        ("refused_requests_total", counters.refused.load(Relaxed)),
        ("prompt_tokens_total", counters.prompt_tokens.load(Relaxed)),
        ("generated_tokens_total", counters.generated_tokens.load(Relaxed)),
        ("cache_budget_bytes", budget.total_bytes()),
        ("cache_claimed_bytes", budget.claimed_bytes()),
    ] {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        let _ =
            writeln!(text, "# TYPE ebbtide_server_{name} {kind}\nebbtide_server_{name} {value}");
    }
    text
}
