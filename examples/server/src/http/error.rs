//! Errors, in the form that OpenAI's clients read.

use axum::Json;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use crate::prompt::TooLong;

pub struct ApiError(pub StatusCode, pub String);

impl ApiError {
    pub fn bad_request(error: anyhow::Error) -> Self {
        let status = match error.is::<TooLong>() {
            true => StatusCode::PAYLOAD_TOO_LARGE,
            false => StatusCode::BAD_REQUEST,
        };
        Self(status, format!("{error:#}"))
    }

    pub fn internal(error: anyhow::Error) -> Self {
        Self(StatusCode::INTERNAL_SERVER_ERROR, format!("{error:#}"))
    }

    pub fn body(&self) -> Value {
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
