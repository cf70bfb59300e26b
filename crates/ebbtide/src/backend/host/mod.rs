//! The host as a device: real bytes, real threads, and therefore real races.
//!
//! Work on a stream reaches memory through raw addresses. That is sound because the runtime
//! keeps a range mapped until the host has seen its last use finish, and orders conflicting
//! uses; the safety comments below call this the runtime's promise.

mod collectives;
mod graphs;
mod link;
mod memory;
mod reduce;
mod threads;
mod transport;
mod worker;

use std::sync::{Arc, Mutex, Weak, mpsc};
use std::time::{Duration, Instant};

pub(crate) use link::link_over;
pub(crate) use memory::{anonymous, physical_bytes};
pub use transport::Transport;

use self::graphs::{Capture, Recording};
use self::memory::{GRANULARITY, MemoryFile, Span};
use self::threads::Threads;
use self::worker::{Mark, Worker};
use super::handles::Handles;
use super::monitor::Monitor;
use super::{
    Backend, Graphs, Joined, Links, Memory, Move, Opaque, PageHandle, RawEvent, RawGraph,
    RawStream, Streams, Transfers,
};
use crate::lock;
use crate::{BackendKind, CommId, Device, Error, Result};

/// Uploads wait while this much is queued already.
const STAGING_BYTES: usize = 1 << 30;

pub(crate) struct HostBackend {
    device: Device,
    memory: Mutex<MemoryFile>,
    /// A stream's worker lasts until it has run what was queued.
    workers: Mutex<Vec<Weak<Worker>>>,
    events: Mutex<Handles<Event>>,
    graphs: Mutex<Handles<Arc<Recording>>>,
    staged_bytes: Arc<Monitor<usize>>,
}

#[derive(Clone)]
enum Event {
    After(Vec<Mark>),
    /// A capture and a point in it.
    Captured(Arc<Capture>, usize),
}

/// An upload's copy of its source, counted while it lives.
struct Staged {
    data: Vec<u8>,
    total: Arc<Monitor<usize>>,
}

impl Drop for Staged {
    fn drop(&mut self) {
        self.total.update(|total| *total -= self.data.len());
    }
}

fn unknown(kind: &str, handle: u64) -> Error {
    Error::InvalidArgument(format!("no host {kind} {handle}"))
}

fn all_reached(marks: &[Mark], timeout: Duration) -> Result<bool> {
    let began = Instant::now();
    marks.iter().try_fold(true, |so_far, mark| {
        Ok(so_far && mark.reached(timeout.saturating_sub(began.elapsed()))?)
    })
}

/// Doubles what is filled, which is fast even in a build that is not optimised.
fn repeat(pattern: &[u8], into: &mut [u8]) {
    let mut filled = pattern.len().min(into.len());
    into[..filled].copy_from_slice(&pattern[..filled]);
    while filled < into.len() {
        let bytes = filled.min(into.len() - filled).min(64 << 10);
        into.copy_within(..bytes, filled);
        filled += bytes;
    }
}

impl HostBackend {
    pub fn open() -> Result<Self> {
        let total_bytes = physical_bytes();
        Ok(Self {
            device: Device {
                backend: BackendKind::Host,
                name: "host memory".into(),
                ordinal: 0,
                total_bytes,
                granularity: GRANULARITY,
            },
            memory: Mutex::new(MemoryFile::new(total_bytes)?),
            workers: Mutex::default(),
            events: Mutex::default(),
            graphs: Mutex::default(),
            staged_bytes: Arc::default(),
        })
    }

    fn event(&self, event: RawEvent) -> Result<Event> {
        lock(&self.events).get(event.0).cloned().ok_or_else(|| unknown("event", event.0))
    }

    fn set_event(&self, event: RawEvent, to: Event) -> Result<()> {
        *lock(&self.events).get_mut(event.0).ok_or_else(|| unknown("event", event.0))? = to;
        Ok(())
    }
}

impl Backend for HostBackend {
    fn device(&self) -> &Device {
        &self.device
    }
}

impl Memory for HostBackend {
    /// Counts this backend's pages alone, because the kernel backs a page only once it is used.
    fn free_bytes(&self) -> Result<u64> {
        Ok(lock(&self.memory).free_bytes())
    }

    fn reserve_addresses(&self, bytes: u64) -> Result<u64> {
        lock(&self.memory).reserve(bytes)
    }

    fn free_addresses(&self, address: u64, bytes: u64) -> Result<()> {
        lock(&self.memory).unreserve(address, bytes)
    }

    fn create_page(&self, bytes: u64, _exportable: bool) -> Result<Option<PageHandle>> {
        lock(&self.memory).create_page(bytes)
    }

    fn release_page(&self, page: PageHandle) -> Result<()> {
        lock(&self.memory).let_go(page)
    }

    fn map(&self, address: u64, bytes: u64, page: PageHandle) -> Result<()> {
        lock(&self.memory).map(address, bytes, page)
    }

    fn grant_access(&self, address: u64, bytes: u64) -> Result<()> {
        lock(&self.memory).grant_access(address, bytes)
    }

    fn unmap(&self, address: u64, bytes: u64) -> Result<()> {
        lock(&self.memory).unmap(address, bytes)
    }
}

impl Streams for HostBackend {
    fn create_stream(&self, _urgent: bool) -> Result<RawStream> {
        let (stream, mut workers) = (Worker::start()?, lock(&self.workers));
        workers.retain(|worker| worker.strong_count() > 0);
        workers.push(Arc::downgrade(&Worker::of(stream)?));
        Ok(stream)
    }

    fn destroy_stream(&self, stream: RawStream) {
        Worker::stop(stream);
    }
    fn enqueue(&self, stream: RawStream, kernel: Arc<dyn Fn() + Send + Sync>) -> Result<()> {
        Worker::of(stream)?.submit_fn(move || kernel());
        Ok(())
    }

    fn hold(&self, stream: RawStream) -> Result<Opaque> {
        let (gate, opened) = mpsc::channel::<()>();
        let wait = move || {
            // Nothing is ever sent: this returns when the gate drops.
            let _ = opened.recv();
            Ok(())
        };
        Worker::of(stream)?.submit_once("a hold", Box::new(wait))?;
        Ok(Box::new(gate))
    }

    fn create_event(&self) -> Result<RawEvent> {
        Ok(RawEvent(lock(&self.events).insert(Event::After(Vec::new()))))
    }

    fn destroy_event(&self, event: RawEvent) {
        lock(&self.events).remove(event.0);
    }

    fn record(&self, event: RawEvent, stream: RawStream) -> Result<()> {
        let worker = Worker::of(stream)?;
        let Some((capture, branch)) = worker.capture() else {
            return self.set_event(event, Event::After(vec![worker.mark()?]));
        };
        let point = capture.change(|recording| recording.steps.record(branch))?;
        self.set_event(event, Event::Captured(capture, point))
    }

    fn record_everywhere(&self, event: RawEvent) -> Result<()> {
        let workers: Vec<_> = lock(&self.workers).iter().filter_map(Weak::upgrade).collect();
        let busy = workers.into_iter().map(Worker::mark).filter(|mark| {
            // A mark keeps its worker listed.
            !mark.as_ref().is_ok_and(|mark| matches!(mark.reached(Duration::ZERO), Ok(true)))
        });
        self.set_event(event, Event::After(busy.collect::<Result<_>>()?))
    }

    fn wait(&self, stream: RawStream, event: RawEvent) -> Result<()> {
        let marks = match self.event(event)? {
            Event::After(marks) => marks,
            Event::Captured(capture, point) => return Worker::of(stream)?.wait_in(&capture, point),
        };
        let wait = move || {
            while !all_reached(&marks, Duration::from_secs(3600))? {}
            Ok(())
        };
        Worker::of(stream)?.submit_once("a wait for an event", Box::new(wait))
    }

    fn finished(&self, event: RawEvent, timeout: Duration) -> Result<bool> {
        match self.event(event)? {
            Event::After(marks) => all_reached(&marks, timeout),
            Event::Captured(..) => Err(Error::Capture("a captured event never fires".into())),
        }
    }
}

impl Transfers for HostBackend {
    fn fill(&self, stream: RawStream, address: u64, pattern: &[u8], count: u64) -> Result<()> {
        let span = Span::new(address, count * pattern.len() as u64);
        let pattern = Arc::<[u8]>::from(pattern);
        // SAFETY: the runtime's promise.
        Worker::of(stream)?.submit_fn(move || repeat(&pattern, unsafe { span.get_mut() }));
        Ok(())
    }

    fn copy(&self, stream: RawStream, from: u64, to: u64, bytes: u64) -> Result<()> {
        // SAFETY: the runtime's promise.
        Worker::of(stream)?.submit_fn(move || unsafe { Span::new(from, bytes).copy_to(to) });
        Ok(())
    }

    fn upload(&self, stream: RawStream, from: &[u8], to: u64, timeout: Duration) -> Result<()> {
        let has_room = |staged: &usize| *staged < STAGING_BYTES;
        let mut total = self.staged_bytes.wait_for(timeout, has_room);
        if !has_room(&total) {
            return Err(Error::Timeout { what: "an earlier upload", after: timeout });
        }
        *total += from.len();
        drop(total);
        let staged = Staged { data: from.to_vec(), total: Arc::clone(&self.staged_bytes) };
        let copy = move || {
            let span = Span::new(to, staged.data.len() as u64);
            // SAFETY: the runtime's promise.
            unsafe { span.get_mut() }.copy_from_slice(&staged.data);
            Ok(())
        };
        Worker::of(stream)?.submit_once("an upload", Box::new(copy))
    }

    fn download(
        &self,
        stream: RawStream,
        from: u64,
        to: &mut [u8],
        timeout: Duration,
    ) -> Result<()> {
        if !Worker::of(stream)?.mark()?.reached(timeout)? {
            return Err(Error::Timeout { what: "a copy to the host", after: timeout });
        }
        // SAFETY: earlier writes have finished, and the caller borrows the buffer, so that no
        // later one can have been queued.
        to.copy_from_slice(unsafe { Span::new(from, to.len() as u64).get() });
        Ok(())
    }

    fn allocate_pinned(&self, bytes: u64) -> Result<(u64, Opaque)> {
        anonymous(bytes)
    }

    fn copy_to_host(&self, stream: RawStream, moves: &[Move]) -> Result<()> {
        let moves = moves.to_vec();
        Worker::of(stream)?.submit_fn(move || {
            for &Move { from, to, bytes } in &moves {
                // SAFETY: the runtime's promise.
                unsafe { Span::new(from, bytes).copy_to(to) };
            }
        });
        Ok(())
    }

    fn copy_from_host(&self, stream: RawStream, moves: &[Move]) -> Result<()> {
        self.copy_to_host(stream, moves)
    }

    fn offload(&self, pages: &[(u64, u64)], _timeout: Duration) -> Result<Opaque> {
        let save = |&(address, bytes): &(u64, u64)| {
            let mut contents = Vec::<u8>::new();
            contents
                .try_reserve_exact(bytes as usize)
                .map_err(|error| memory::os_error("malloc", error.into()))?;
            // SAFETY: the range is mapped, and no stream is using it.
            contents.extend_from_slice(unsafe { Span::new(address, bytes).get() });
            Ok((address, contents))
        };
        Ok(Box::new(pages.iter().map(save).collect::<Result<Vec<_>>>()?))
    }

    fn restore(&self, saved: &Opaque, _timeout: Duration) -> Result<()> {
        let saved = saved.downcast_ref::<Vec<(u64, Vec<u8>)>>().ok_or_else(|| {
            Error::InvalidArgument("these contents were saved by another backend".to_owned())
        })?;
        for (address, contents) in saved {
            let page = Span::new(*address, contents.len() as u64);
            // SAFETY: the range is mapped again, and no stream is using it yet.
            unsafe { page.get_mut() }.copy_from_slice(contents);
        }
        Ok(())
    }
}

impl Graphs for HostBackend {
    fn begin_capture(&self, stream: RawStream) -> Result<()> {
        Worker::of(stream)?.begin_capture()
    }

    fn end_capture(&self, stream: RawStream) -> Result<RawGraph> {
        let recording = Arc::new(Worker::of(stream)?.end_capture()?);
        Ok(RawGraph(lock(&self.graphs).insert(recording)))
    }

    fn launch(&self, graph: RawGraph, stream: RawStream) -> Result<()> {
        let recording = lock(&self.graphs).get(graph.0).cloned();
        let recording = recording.ok_or_else(|| unknown("graph", graph.0))?;
        Worker::of(stream)?.submit(Box::new(move || recording.launch()));
        Ok(())
    }

    fn destroy_graph(&self, graph: RawGraph) {
        // Named, so that what it keeps alive is dropped after the lock.
        let _recording = lock(&self.graphs).remove(graph.0);
    }

    fn capture_id(&self, stream: RawStream) -> Result<Option<u64>> {
        Ok(Worker::of(stream)?.capture().map(|(capture, _)| capture.id))
    }

    fn tie_to_capture(&self, stream: RawStream, token: Opaque) -> Result<()> {
        Worker::of(stream)?.tie_to_capture(token)
    }
}

impl Links for HostBackend {
    fn new_comm_id(&self) -> Result<CommId> {
        Ok(threads::new_id())
    }

    fn join(&self, id: &CommId, rank: usize, world: usize, timeout: Duration) -> Result<Joined> {
        Threads::join(id, rank, world, timeout).map(link::between_threads)
    }
}
