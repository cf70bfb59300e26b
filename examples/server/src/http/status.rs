//! The routes that describe the server.

use std::fmt::Write;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use axum::Json;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use serde_json::{Value, json};
use tokio::sync::oneshot;

use super::{ApiError, Service};
use crate::scheduler::Command;

pub async fn health(State(service): State<Arc<Service>>) -> Result<Json<Value>, ApiError> {
    match service.closing.borrow().clone() {
        Some(reason) => Err(ApiError(StatusCode::SERVICE_UNAVAILABLE, reason)),
        None => Ok(Json(json!({ "status": "ok" }))),
    }
}

pub async fn models(State(service): State<Arc<Service>>) -> Json<Value> {
    Json(json!({ "object": "list", "data": [describe(&service)] }))
}

pub async fn model(
    State(service): State<Arc<Service>>,
    name: Result<Path<String>, PathRejection>,
) -> Result<Json<Value>, ApiError> {
    let Path(name) = name.map_err(|bad| ApiError(bad.status(), bad.body_text()))?;
    if name != service.name {
        let message = format!("there is no model {name:?}; this server has {:?}", service.name);
        return Err(ApiError(StatusCode::NOT_FOUND, message));
    }
    Ok(Json(describe(&service)))
}

fn describe(Service { name, started, .. }: &Service) -> Value {
    json!({ "id": name, "object": "model", "created": started, "owned_by": "ebbtide" })
}

pub async fn memory(State(service): State<Arc<Service>>) -> Result<Json<Value>, ApiError> {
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

pub async fn metrics(State(service): State<Arc<Service>>) -> String {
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
