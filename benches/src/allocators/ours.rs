//! ebbtide, through its public interface alone.

use anyhow::Result;
use ebbtide::{BackendKind, Buffer, Runtime, Stream};

use super::{Allocator, Reserved};
use crate::Workload;
use crate::script::{Kind, Operation};

/// A runtime and a workload's streams.
pub struct Ours {
    runtime: Runtime,
    streams: Vec<Stream>,
}

impl Ours {
    /// Makes the streams that `workload` needs.
    pub fn new(runtime: Runtime, workload: &Workload) -> Result<Self> {
        let streams: Vec<_> =
            (0..workload.streams()).map(|_| runtime.stream()).collect::<Result<_, _>>()?;
        if runtime.device().backend == BackendKind::Cuda {
            // A program needs the handle to launch kernels, and allocation costs more once it has it.
            streams.iter().try_for_each(|stream| stream.cuda_stream().map(drop))?;
        }
        Ok(Self { runtime, streams })
    }
}

impl Allocator for Ours {
    type Slot = Option<Buffer<u8>>;

    unsafe fn play(&self, operations: &[Operation], slots: &mut [Self::Slot]) -> Result<()> {
        for operation in operations {
            let slot = &mut slots[operation.slot as usize];
            let stream = || &self.streams[usize::from(operation.stream)];
            match operation.kind {
                Kind::Allocate => *slot = Some(stream().alloc(operation.bytes as usize)?),
                Kind::Free => *slot = None,
                Kind::HandOver => {
                    if let Some(buffer) = slot {
                        drop(buffer.write_on(stream())?);
                    }
                }
            }
        }
        Ok(())
    }

    fn reserved(&self) -> Result<Reserved> {
        let stats = self.runtime.stats();
        Ok(Reserved { now: stats.reserved_bytes, peak: stats.peak_reserved_bytes })
    }

    fn synchronize(&self) -> Result<()> {
        Ok(self.runtime.synchronize()?)
    }

    fn close(self) -> Result<()> {
        self.runtime.synchronize()?;
        self.runtime.trim()?;
        Ok(())
    }
}
