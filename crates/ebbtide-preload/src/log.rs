//! Warnings on standard error. The program's own logger cannot see this library's `tracing`.
//!
//! `tracing-subscriber` formats in a thread-local buffer, which is gone when a thread ends.

use std::fmt::{self, Write as _};
use std::io::{self, Write as _};

use ebbtide::cudarc::driver::sys::CUresult;
use ebbtide_interpose::Error;
use tracing::field::Field;
use tracing::{Event, Level, Metadata, Subscriber, span};

use crate::Code;

pub(crate) fn to_standard_error() {
    // This library has its own copy of the global, which nothing else sets.
    _ = tracing::subscriber::set_global_default(Warnings);
}

/// Says why a call failed, since the program sees only the code that this returns.
pub(crate) fn failure(error: &Error) -> Code {
    match error {
        Error::Runtime(ebbtide::Error::OutOfMemory(report)) => {
            let mut report = report.clone();
            // Each would name the same line of ours.
            report.largest.clear();
            tracing::error!("{report}");
        }
        // Destructors often free after the driver has shut down.
        _ if error.code() == CUresult::CUDA_ERROR_DEINITIALIZED as Code => {}
        _ => tracing::error!("{error}"),
    }
    error.code()
}

struct Warnings;

impl Subscriber for Warnings {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        // That module has only the out-of-memory report, which `failure` prints.
        metadata.is_event()
            && *metadata.level() <= Level::WARN
            && metadata.target() != "ebbtide::engine::pressure"
    }

    fn event(&self, event: &Event<'_>) {
        let mut line = String::from("ebbtide:");
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            _ = match field.name() {
                "message" => write!(line, " {value:?}"),
                name => write!(line, " ({name}: {value:?})"),
            };
        });
        line.push('\n');
        _ = io::stderr().write_all(line.as_bytes());
    }

    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}
