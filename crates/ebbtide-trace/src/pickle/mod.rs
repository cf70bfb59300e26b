//! The data-only part of Python's pickle format, protocols 2 to 5.
//!
//! PyTorch shares frames and frame lists through the pickle's memo, which `serde-pickle` takes
//! for recursion and rejects. Here a shared value stays shared: it is an index into flat arrays,
//! so neither parsing nor dropping recurses, and a reference costs four bytes.

mod document;
mod input;
mod opcode;
mod read;
mod write;

pub(crate) use document::{Document, Value};
pub(crate) use read::read;
pub(crate) use write::{Memo, Writer};
