//! What `ebbtide-ffi` needs in order to stand in for PyTorch's allocator. It is not part of the
//! public interface, and can change in any release.

use crate::backend::AccessKind;
pub use crate::engine::Pause;
use crate::{Buffer, Result, Runtime, Settings, Stream, engine};

/// Memory for one stream that stays mapped in place and serves nothing else, even while it is free.
///
/// Once the silo is dropped, its free memory goes elsewhere behind a fence over every stream. Its
/// buffers outlive it.
pub struct Silo(engine::Silo);

impl Silo {
    /// `name` is given the silo's [`id`](Silo::id), and names its pool in errors and snapshots.
    pub fn new(stream: &Stream, name: impl FnOnce(u64) -> String) -> Self {
        Self(engine::Silo::new(&stream.inner, name))
    }

    /// The number that stands for its stream in snapshots.
    pub fn id(&self) -> u64 {
        self.0.stream.serial
    }

    /// Allocates in the same way whether or not the stream is being captured.
    #[track_caller]
    pub fn alloc(&self, len: usize) -> Result<Buffer<u8>> {
        Ok(Buffer::new(self.0.allocate(len)?, len))
    }

    /// Allocates where an earlier buffer was. Fails unless those bytes are free.
    #[track_caller]
    pub fn alloc_at(&self, address: u64, len: usize) -> Result<Buffer<u8>> {
        Ok(Buffer::new(self.0.allocate_at(address, len)?, len))
    }

    /// The address and the length of each live buffer.
    pub fn live(&self) -> Vec<(u64, u64)> {
        self.0.live()
    }

    /// Whether some of its memory might not be free at once if all its buffers were dropped.
    pub fn may_hold_back(&self) -> bool {
        self.0.may_hold_back()
    }
}

/// Says that a capture may begin on any stream, known or not, until the result is dropped.
pub fn pause(runtime: &Runtime) -> Pause {
    Pause::new(&runtime.engine)
}

/// Whether the stream is being captured now.
pub fn is_capturing(stream: &Stream) -> Result<bool> {
    Ok(stream.engine().backend.capture_id(stream.inner.raw)?.is_some())
}

/// A buffer's size after rounding.
#[inline]
pub fn block_bytes(buffer: &Buffer<u8>) -> u64 {
    buffer.stream().engine().sizes::<u8>(buffer.len()).map_or(0, |(_, bytes)| bytes)
}

/// The `limit` setting.
pub fn limit(settings: &Settings) -> Option<u64> {
    settings.limit
}

/// What opening a runtime with these settings would log as warnings, or why it would refuse them.
pub fn warnings(settings: Settings) -> Result<Vec<String>> {
    let mut warnings = Settings::misspelt_variables();
    warnings.extend(settings.under_env()?.warnings().into_iter().map(str::to_owned));
    Ok(warnings)
}

/// On the simulator, a kernel that writes these bytes and that the runtime is not told of.
pub fn write_unseen(stream: &Stream, address: u64, bytes: u64) {
    stream.engine().backend.announce(stream.inner.raw, address, bytes, AccessKind::Write);
}
