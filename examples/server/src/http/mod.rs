//! The HTTP side, on a thread of its own so that it answers even while the ranks are stuck.

mod chat;
mod completions;
mod connections;
mod error;
mod generation;
mod request;
mod status;
mod text;

use std::sync::atomic::AtomicU64;
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{bail, ensure};
use axum::Router;
use axum::http::{Method, StatusCode, Uri};
use axum::routing::{get, post};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;

use self::error::ApiError;
use crate::budget::Budget;
use crate::model::Config;
use crate::prompt::{ChatTemplate, Tokenizer};
use crate::scheduler::Command;

/// How many requests are tokenized at once, which bounds the memory that this takes.
const TOKENIZERS: usize = 4;

pub struct Service {
    pub name: String,
    pub started: u64,
    pub idle_timeout: Duration,
    pub config: Config,
    pub tokenizer: Tokenizer,
    /// A model that cannot chat can still complete.
    pub template: anyhow::Result<ChatTemplate>,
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
    sequences: AtomicU64,
    refused: AtomicU64,
    prompt_tokens: AtomicU64,
    generated_tokens: AtomicU64,
}

impl Service {
    fn checked_prompt(&self, tokens: Vec<u32>) -> anyhow::Result<Vec<u32>> {
        ensure!(!tokens.is_empty(), "the prompt is empty");
        let known = self.config.vocab_size;
        if let Some(odd) = tokens.iter().find(|&&token| token as usize >= known) {
            bail!("token {odd} is outside the vocabulary of {known}");
        }
        Ok(tokens)
    }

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
        let executor = tokio::runtime::Builder::new_current_thread()
            .max_blocking_threads(TOKENIZERS)
            .enable_all()
            .build()?;
        let entered = executor.enter();
        listener.set_nonblocking(true)?;
        let listener = tokio::net::TcpListener::from_std(listener)?;
        let mut interrupt = signal(SignalKind::interrupt())?;
        let mut terminate = signal(SignalKind::terminate())?;
        drop(entered);

        let signalled = service.clone();
        let stop = async move {
            tokio::select! {
                _ = interrupt.recv() => signalled.close("the server is stopping".into()),
                _ = terminate.recv() => signalled.close("the server was told to stop, or a rank died".into()),
                _ = signalled.closed() => {}
            }
            let _ = signalled.commands.send(Command::Stop);
        };
        let serve =
            connections::serve(listener, routes(service.clone()), service.idle_timeout, stop);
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

fn routes(service: Arc<Service>) -> Router {
    Router::new()
        .route("/v1/completions", post(completions::complete))
        .route("/v1/chat/completions", post(chat::complete))
        .route("/v1/models", get(status::models))
        .route("/v1/models/{*name}", get(status::model))
        .route("/health", get(status::health))
        .route("/memory", get(status::memory))
        .route("/metrics", get(status::metrics))
        .fallback(async |uri: Uri| {
            ApiError(StatusCode::NOT_FOUND, format!("there is no route {}", uri.path()))
        })
        .method_not_allowed_fallback(async |method: Method, uri: Uri| {
            let message = format!("{} does not take {method}", uri.path());
            ApiError(StatusCode::METHOD_NOT_ALLOWED, message)
        })
        .with_state(service)
}

pub fn unix_time() -> u64 {
    UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}
