//! The application's handle on a simulated device.

pub use crate::backend::sim::public::{
    CallKind, Calls, ForeignGraph, Resources, Schedule, Sim, SimBuilder, Violation, ViolationKind,
};
use crate::{Result, Stream};

impl Sim {
    /// Captures what `record` queues on `stream` without telling the runtime, as another library
    /// would. The stream must be of a runtime on this device.
    pub fn foreign_capture<R>(
        &self,
        stream: &Stream,
        record: impl FnOnce() -> R,
    ) -> Result<(ForeignGraph, R)> {
        stream.inner.watch_for_captures();
        self.capture_raw(stream.inner.raw, record)
    }
}

impl ForeignGraph {
    /// Replays the graph on `stream`, again without telling the runtime.
    pub fn launch(&self, stream: &Stream) -> Result<()> {
        self.launch_raw(stream.inner.raw)
    }
}
