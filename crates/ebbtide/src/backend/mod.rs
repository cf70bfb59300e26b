//! What the runtime needs from a device.
//!
//! A backend only carries out orders: it knows nothing of blocks, clocks or pools, so one
//! allocator serves all three. Every method may be called from any thread, with no lock of the
//! allocator's held, and reports trouble as an error, never a panic.

pub(crate) mod books;
pub(crate) mod cuda;
pub(crate) mod host;
pub(crate) mod sim;

mod branches;
mod handles;
mod link;
mod monitor;

use std::any::Any;
use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::CudaStream;
pub(crate) use ebbtide_core::{AccessKind, PageHandle};
pub(crate) use link::{Call, Joined, Link, Operation};

use crate::{CommId, Device, Error, Result};

/// The backend's own name for a stream. Values may be reused after a stream is destroyed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct RawStream(pub u64);

/// The backend's own name for an event.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct RawEvent(pub u64);

/// The backend's own name for an instantiated graph.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct RawGraph(pub u64);

/// Something a backend hands out or keeps alive, whose drop is all that matters.
pub(crate) type Opaque = Box<dyn Any + Send + Sync>;

pub(crate) trait Backend:
    Memory + Streams + Transfers + Graphs + Links + Send + Sync
{
    fn device(&self) -> &Device;

    /// The same for backends whose calls can hold each other up.
    fn context_id(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    fn as_cuda(&self) -> Option<&cuda::CudaBackend> {
        None
    }

    /// Its view of memory outside the allocator. Only CUDA has any.
    fn meter(&self) -> Option<&Arc<cuda::Meter>> {
        None
    }
}

/// Addresses, and the physical pages that are mapped at them.
pub(crate) trait Memory {
    /// Bytes that no process has taken.
    fn free_bytes(&self) -> Result<u64>;

    /// Reserves addresses aligned to the device's granularity.
    fn reserve_addresses(&self, bytes: u64) -> Result<u64>;
    fn free_addresses(&self, address: u64, bytes: u64) -> Result<()>;

    /// Makes physical memory, or `None` if the device is full. NCCL can register an
    /// `exportable` page.
    fn create_page(&self, bytes: u64, exportable: bool) -> Result<Option<PageHandle>>;
    /// The memory returns to the device once its last mapping has gone too.
    fn release_page(&self, page: PageHandle) -> Result<()>;
    /// Maps a whole page. A page may be mapped at several addresses at once.
    fn map(&self, address: u64, bytes: u64, page: PageHandle) -> Result<()>;
    /// Makes a run of adjacent mappings usable.
    fn grant_access(&self, address: u64, bytes: u64) -> Result<()>;
    /// Removes exactly one mapping. It does not wait for work in flight.
    fn unmap(&self, address: u64, bytes: u64) -> Result<()>;
}

/// Queues of work, and the events that order them.
pub(crate) trait Streams {
    /// An `urgent` stream's kernels are scheduled ahead of others'.
    fn create_stream(&self, urgent: bool) -> Result<RawStream>;
    /// Does not block. Also ends the backend's hold on a stream of the application's.
    fn destroy_stream(&self, stream: RawStream);

    /// The same stream, for cudarc's calls.
    fn cuda_stream(&self, _stream: RawStream) -> Option<Arc<CudaStream>> {
        None
    }

    /// Queues a closure as a kernel. If it panics, so that its output is not to be trusted, every
    /// later event of the stream reports an error.
    fn enqueue(&self, _stream: RawStream, _kernel: Arc<dyn Fn() + Send + Sync>) -> Result<()> {
        Err(Error::Unsupported("only the host backend runs closures as kernels".into()))
    }

    /// Stops the stream at this point until the result is dropped.
    fn hold(&self, stream: RawStream) -> Result<Opaque>;

    fn create_event(&self) -> Result<RawEvent>;
    fn destroy_event(&self, event: RawEvent);
    /// Recording again replaces the earlier record, but not for waits already queued.
    fn record(&self, event: RawEvent, stream: RawStream) -> Result<()>;
    /// As [`Streams::record`], after the work of every stream, whoever made it. It orders none of
    /// them, and ruins any capture that is open.
    fn record_everywhere(&self, event: RawEvent) -> Result<()>;
    /// Queues a device-side wait for the event's present record.
    fn wait(&self, stream: RawStream, event: RawEvent) -> Result<()>;
    /// Whether the event has finished, waiting at most `timeout`. Zero only asks. Legal while
    /// any other stream is capturing.
    fn finished(&self, event: RawEvent, timeout: Duration) -> Result<bool>;
}

/// One of several copies. It has at least a byte.
#[derive(Clone, Copy)]
pub(crate) struct Move {
    pub from: u64,
    pub to: u64,
    pub bytes: u64,
}

/// Reads and writes of mapped memory.
pub(crate) trait Transfers {
    /// Told of work that the application is about to queue itself. The methods below and
    /// [`Link::submit`] are not announced this way.
    fn announce(&self, _stream: RawStream, _address: u64, _bytes: u64, _kind: AccessKind) {}

    /// Queues `count` repeats of `pattern`, which is 1, 2, 4 or 8 bytes long.
    fn fill(&self, stream: RawStream, address: u64, pattern: &[u8], count: u64) -> Result<()>;
    fn copy(&self, stream: RawStream, from: u64, to: u64, bytes: u64) -> Result<()>;
    /// Queues a copy of `from`, which is not read after the call returns. Waits, at most
    /// `timeout`, only if staging memory runs out. Never called during a capture.
    fn upload(&self, stream: RawStream, from: &[u8], to: u64, timeout: Duration) -> Result<()>;
    /// Copies after the stream's earlier work, and waits at most `timeout` for that. `to` is
    /// not written after the call returns. Never called during a capture.
    fn download(
        &self,
        stream: RawStream,
        from: u64,
        to: &mut [u8],
        timeout: Duration,
    ) -> Result<()>;

    /// Returns the address of initialised host memory that copies need no staging for, and what
    /// keeps it.
    fn allocate_pinned(&self, bytes: u64) -> Result<(u64, Opaque)>;
    /// Queues copies into one piece of pinned memory, in any order, and does not wait. Never called
    /// during a capture.
    fn copy_to_host(&self, stream: RawStream, moves: &[Move]) -> Result<()>;
    /// The same, out of it.
    fn copy_from_host(&self, stream: RawStream, moves: &[Move]) -> Result<()>;
    /// Told that the host is about to use pinned memory.
    fn announce_on_host(&self, _address: u64, _bytes: u64, _kind: AccessKind) {}

    /// Copies memory that no stream is using into pinned host memory, and waits at most
    /// `timeout` for each page, which is an address and a size.
    fn offload(&self, pages: &[(u64, u64)], timeout: Duration) -> Result<Opaque>;
    /// Copies back what [`Transfers::offload`] saved, to the same addresses, and waits likewise.
    fn restore(&self, saved: &Opaque, timeout: Duration) -> Result<()>;
}

/// Capturing a stream's work, and launching it.
pub(crate) trait Graphs {
    /// From here on the stream's work is recorded, not run. An event that is recorded on it never
    /// fires: a stream that waits for it joins the capture, and this one must wait for that stream's
    /// last work before the end.
    fn begin_capture(&self, stream: RawStream) -> Result<()>;
    /// Ends the capture even when it returns an error.
    fn end_capture(&self, stream: RawStream) -> Result<RawGraph>;
    fn launch(&self, graph: RawGraph, stream: RawStream) -> Result<()>;
    /// Does not block; launches already queued still run.
    fn destroy_graph(&self, graph: RawGraph);
    /// The process-wide id of the capture that the stream is in, whoever began it. Cheap.
    fn capture_id(&self, stream: RawStream) -> Result<Option<u64>>;
    /// Keeps `token` until the graph being captured on `stream`, its instances and their
    /// launches are all gone. Dropping the token makes no device call.
    fn tie_to_capture(&self, stream: RawStream, token: Opaque) -> Result<()>;
}

/// The making of communicators.
pub(crate) trait Links {
    fn new_comm_id(&self) -> Result<CommId>;
    /// Waits for every rank, but returns [`crate::Error::Timeout`] after `timeout`.
    fn join(&self, id: &CommId, rank: usize, world: usize, timeout: Duration) -> Result<Joined>;
}
