//! Graph captures, kept apart from the calls that would break them.
//!
//! Making or destroying a cuBLAS handle may synchronise the device, which CUDA forbids while any
//! thread of the process is capturing, in whatever mode. Driver 580 then crashes.

use std::sync::{PoisonError, RwLock};

use ebbtide::{Graph, GraphPool, Stream};

use crate::Result;

static CAPTURES: RwLock<()> = RwLock::new(());

pub(crate) fn graph(
    stream: &Stream,
    pool: &GraphPool,
    record: impl FnOnce() -> Result<()>,
) -> Result<Graph> {
    let _capturing = CAPTURES.read().unwrap_or_else(PoisonError::into_inner);
    Ok(stream.capture(pool, record)?.0)
}

/// Runs `call` at a time when no thread is inside [`graph`].
pub(crate) fn between_captures<R>(call: impl FnOnce() -> R) -> R {
    let _alone = CAPTURES.write().unwrap_or_else(PoisonError::into_inner);
    call()
}
