//! A device with no bytes, which checks the order of every access.
//!
//! The checker compares clocks, not outcomes, so it finds a race whether or not a particular
//! timing would have exposed it.

mod link;
mod machine;
mod memory;
pub mod public;
mod report;
mod shadow;
#[cfg(test)]
mod tests;
mod timeline;

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use self::link::SimLink;
use self::machine::{Machine, SimEvent, SimStream, Work, refusal, span, unknown};
use self::public::{CallKind, Calls, Schedule, Sim, Violation, ViolationKind};
use self::timeline::{Clock, Obstacle};
use super::AccessKind::{self, Read, Write};
use super::{
    Backend, Graphs, Joined, Links, Memory, Move, Opaque, PageHandle, RawEvent, RawGraph,
    RawStream, Streams, Transfers,
};
use crate::{BackendKind, CommId, Device, Error, Result};

pub(crate) struct SimBackend {
    device: Device,
    machine: Arc<Machine>,
}

struct Gate {
    machine: Arc<Machine>,
    obstacle: Obstacle,
}

impl Drop for Gate {
    fn drop(&mut self) {
        let state = &self.machine.state;
        state.update(|state| state.timeline.clear(self.obstacle));
    }
}

/// Pinned memory has real bytes, for the host to use. No copy changes them.
struct Slab {
    machine: Arc<Machine>,
    range: Range<u64>,
    _memory: Opaque,
}

impl Drop for Slab {
    fn drop(&mut self) {
        let mut state = self.machine.state.lock();
        state.check_pinned("a free", self.range.clone(), Write, None);
        state.pinned.forget(self.range.clone());
    }
}

struct Offloaded {
    pages: Vec<(u64, u64)>,
}

fn unique_id() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

impl SimBackend {
    pub fn open(Sim { machine }: Sim) -> Result<Self> {
        let (total_bytes, granularity) = (machine.capacity, machine.granularity);
        if !granularity.is_power_of_two() || !(256..=total_bytes).contains(&granularity) {
            return Err(Error::InvalidArgument(format!(
                "a simulated device's granularity must be a power of two from 256 up to its \
                 capacity of {total_bytes} bytes, not {granularity}"
            )));
        }
        let device = Device {
            backend: BackendKind::Sim,
            name: "simulated device".into(),
            ordinal: 0,
            total_bytes,
            granularity,
        };
        Ok(Self { device, machine })
    }
}

impl Backend for SimBackend {
    fn device(&self) -> &Device {
        &self.device
    }

    fn context_id(&self) -> usize {
        Arc::as_ptr(&self.machine).addr()
    }
}

impl Memory for SimBackend {
    fn free_bytes(&self) -> Result<u64> {
        self.machine.call(CallKind::FreeBytes, |state| Ok(state.memory.free_bytes()))
    }

    fn reserve_addresses(&self, bytes: u64) -> Result<u64> {
        let kind = CallKind::ReserveAddresses;
        let address = self.machine.call(kind, |s| s.memory.reserve(bytes))?;
        address.ok_or_else(|| refusal(kind, "the addresses have run out"))
    }

    fn free_addresses(&self, address: u64, bytes: u64) -> Result<()> {
        let range = span(address, bytes);
        self.machine.call(CallKind::FreeAddresses, |s| s.memory.unreserve(range))
    }

    fn create_page(&self, bytes: u64, exportable: bool) -> Result<Option<PageHandle>> {
        self.machine.call(CallKind::CreatePage, |state| state.memory.create_page(bytes, exportable))
    }

    fn release_page(&self, page: PageHandle) -> Result<()> {
        self.machine.call(CallKind::ReleasePage, |s| s.memory.release_page(page))
    }

    fn map(&self, address: u64, bytes: u64, page: PageHandle) -> Result<()> {
        let range = span(address, bytes);
        self.machine.call(CallKind::Map, |s| s.memory.map(range, page))
    }

    fn grant_access(&self, address: u64, bytes: u64) -> Result<()> {
        let range = span(address, bytes);
        self.machine.call(CallKind::GrantAccess, |s| s.memory.grant_access(range))
    }

    fn unmap(&self, address: u64, bytes: u64) -> Result<()> {
        let range = span(address, bytes);
        self.machine.call(CallKind::Unmap, |s| s.unmap(range))
    }
}

impl Streams for SimBackend {
    fn create_stream(&self, _urgent: bool) -> Result<RawStream> {
        self.machine.call(CallKind::CreateStream, |state| {
            let (lane, capture) = (state.timeline.open_lane(), None);
            Ok(RawStream(state.streams.insert(SimStream { lane, capture })))
        })
    }

    fn destroy_stream(&self, RawStream(handle): RawStream) {
        self.machine.destroy(CallKind::DestroyStream, |state| {
            let stream = state.streams.remove(handle);
            let SimStream { lane, capture } = stream.ok_or_else(|| unknown("stream", handle))?;
            state.timeline.retire(lane);
            let unfinished = capture.and_then(|(id, _)| state.close_capture(id));
            state.discarded.extend(unfinished);
            Ok(())
        });
    }

    fn hold(&self, stream: RawStream) -> Result<Opaque> {
        let obstacle = self.machine.call(CallKind::Hold, |state| {
            let lane = state.lane_for("a hold", stream)?;
            let tick = state.timeline.tick(lane);
            state.timeline.obstruct(tick, Obstacle::Gate(tick));
            Ok(Obstacle::Gate(tick))
        })?;
        let machine = Arc::clone(&self.machine);
        Ok(Box::new(Gate { machine, obstacle }))
    }

    fn create_event(&self) -> Result<RawEvent> {
        self.machine.call(CallKind::CreateEvent, |state| {
            Ok(RawEvent(state.events.insert(SimEvent::After(Clock::default()))))
        })
    }

    fn destroy_event(&self, event: RawEvent) {
        self.machine.destroy(CallKind::DestroyEvent, |state| {
            state.event(event)?;
            state.events.remove(event.0);
            Ok(())
        });
    }

    fn record(&self, event: RawEvent, stream: RawStream) -> Result<()> {
        self.machine.call(CallKind::Record, |state| state.record(event, stream))
    }

    fn record_everywhere(&self, event: RawEvent) -> Result<()> {
        self.machine.call(CallKind::Record, |state| {
            if !state.captures.is_empty() {
                return Err(Violation::misuse("a fence over every stream ruined a capture"));
            }
            *state.event(event)? = SimEvent::After(state.timeline.everything());
            Ok(())
        })
    }

    fn wait(&self, stream: RawStream, event: RawEvent) -> Result<()> {
        self.machine.call(CallKind::Wait, |state| state.wait(stream, event))
    }

    fn finished(&self, event: RawEvent, timeout: Duration) -> Result<bool> {
        let kind = match timeout.is_zero() {
            true => CallKind::Query,
            false => CallKind::Synchronize,
        };
        let point = self.machine.call(kind, |state| match state.event(event)? {
            SimEvent::After(point) => Ok(point.clone()),
            SimEvent::Captured(..) => {
                Err(Violation::misuse("the host asked after a captured event"))
            }
        })?;
        self.machine.await_point(&point, timeout)
    }
}

impl Transfers for SimBackend {
    fn announce(&self, stream: RawStream, address: u64, bytes: u64, kind: AccessKind) {
        let work = Work::Access("a kernel", span(address, bytes), kind);
        // A misuse has been reported, and there is no caller to tell.
        let _ = self.machine.checked(|state| state.queue(stream, work));
    }

    fn fill(&self, stream: RawStream, address: u64, pattern: &[u8], count: u64) -> Result<()> {
        let range = span(address, count.saturating_mul(pattern.len() as u64));
        let work = Work::Access("a fill", range, Write);
        self.machine.call(CallKind::Fill, |s| s.queue(stream, work))
    }

    fn copy(&self, stream: RawStream, from: u64, to: u64, bytes: u64) -> Result<()> {
        self.machine.call(CallKind::Copy, |state| {
            state.queue(stream, Work::Access("a copy", span(from, bytes), Read))?;
            state.queue(stream, Work::Access("a copy", span(to, bytes), Write))
        })
    }

    fn upload(&self, stream: RawStream, from: &[u8], to: u64, _timeout: Duration) -> Result<()> {
        let work = Work::Access("an upload", span(to, from.len() as u64), Write);
        self.machine.call(CallKind::Upload, |state| {
            let lane = state.lane_for("an upload", stream)?;
            state.run(lane, work);
            Ok(())
        })
    }

    fn download(
        &self,
        stream: RawStream,
        from: u64,
        to: &mut [u8],
        timeout: Duration,
    ) -> Result<()> {
        let work = Work::Access("a download", span(from, to.len() as u64), Read);
        let point = self.machine.call(CallKind::Download, |state| {
            let lane = state.lane_for("a download", stream)?;
            state.run(lane, work);
            Ok(state.timeline.clock(lane).clone())
        })?;
        if !self.machine.await_point(&point, timeout)? {
            return Err(Error::Timeout { what: "a copy to the host", after: timeout });
        }
        to.fill(0);
        Ok(())
    }

    fn allocate_pinned(&self, bytes: u64) -> Result<(u64, Opaque)> {
        self.machine.count(CallKind::AllocatePinned)?;
        let (address, memory) = super::host::anonymous(bytes)?;
        Ok((
            address,
            Box::new(Slab {
                machine: self.machine.clone(),
                range: span(address, bytes),
                _memory: memory,
            }),
        ))
    }

    fn copy_to_host(&self, stream: RawStream, moves: &[Move]) -> Result<()> {
        self.machine.call(CallKind::Download, |state| {
            moves.iter().try_for_each(|&Move { from, to, bytes }| {
                state.queue(stream, Work::Access("a download", span(from, bytes), Read))?;
                state.queue(stream, Work::Pinned("a download", span(to, bytes), Write))
            })
        })
    }

    fn copy_from_host(&self, stream: RawStream, moves: &[Move]) -> Result<()> {
        self.machine.call(CallKind::Upload, |state| {
            moves.iter().try_for_each(|&Move { from, to, bytes }| {
                state.queue(stream, Work::Pinned("an upload", span(from, bytes), Read))?;
                state.queue(stream, Work::Access("an upload", span(to, bytes), Write))
            })
        })
    }

    fn announce_on_host(&self, address: u64, bytes: u64, kind: AccessKind) {
        self.machine.state.lock().check_pinned(
            "the host's access",
            span(address, bytes),
            kind,
            None,
        );
    }

    fn offload(&self, pages: &[(u64, u64)], _timeout: Duration) -> Result<Opaque> {
        self.machine.call(CallKind::Offload, |state| {
            for &(address, bytes) in pages {
                state.host_access("an offload", span(address, bytes), Read);
            }
            Ok(Box::new(Offloaded { pages: pages.to_vec() }) as Opaque)
        })
    }

    fn restore(&self, saved: &Opaque, _timeout: Duration) -> Result<()> {
        self.machine.call(CallKind::Restore, |state| {
            let saved = saved.downcast_ref::<Offloaded>();
            let saved = saved.ok_or_else(|| Violation::misuse("a restore of no offload"))?;
            for &(address, bytes) in &saved.pages {
                state.host_access("a restore", span(address, bytes), Write);
            }
            Ok(())
        })
    }
}

impl Graphs for SimBackend {
    fn begin_capture(&self, stream: RawStream) -> Result<()> {
        self.machine.call(CallKind::BeginCapture, |s| s.begin_capture(stream))
    }

    fn end_capture(&self, stream: RawStream) -> Result<RawGraph> {
        let graph = self.machine.checked(|state| state.end_capture(stream))?;
        if let Err(error) = self.machine.count(CallKind::EndCapture) {
            self.machine.checked(|state| state.destroy_graph(graph))?;
            return Err(error);
        }
        Ok(graph)
    }

    fn launch(&self, graph: RawGraph, stream: RawStream) -> Result<()> {
        self.machine.call(CallKind::Launch, |s| s.launch(graph, stream))
    }

    fn destroy_graph(&self, graph: RawGraph) {
        self.machine.destroy(CallKind::DestroyGraph, |state| {
            state.destroy_graph(graph)?;
            let stall = "a graph was destroyed beside a stuck send or receive, which stalls a GPU";
            if state.timeline.has_stuck_transfer() { Err(Violation::misuse(stall)) } else { Ok(()) }
        });
    }

    fn capture_id(&self, stream: RawStream) -> Result<Option<u64>> {
        self.machine.call(CallKind::CaptureId, |state| {
            Ok(state.stream(stream)?.capture.as_ref().map(|(id, _)| *id))
        })
    }

    fn tie_to_capture(&self, stream: RawStream, token: Opaque) -> Result<()> {
        // Borrowed, so that a refused token is dropped outside the lock.
        let mut token = Some(token);
        self.machine.call(CallKind::TieToCapture, |state| {
            let capture = state.recording(stream)?;
            let (recording, _) = capture.ok_or_else(|| Violation::misuse("a tie to no capture"))?;
            recording.tokens.extend(token.take());
            Ok(())
        })
    }
}

impl Links for SimBackend {
    fn new_comm_id(&self) -> Result<CommId> {
        self.machine.count(CallKind::NewCommId)?;
        let mut bytes = [0; 128];
        bytes[..8].copy_from_slice(&unique_id().to_le_bytes());
        Ok(CommId::from_bytes(bytes))
    }

    fn join(&self, _id: &CommId, rank: usize, world: usize, _timeout: Duration) -> Result<Joined> {
        self.machine.count(CallKind::Join)?;
        Ok(SimLink::join(&self.machine, rank, world))
    }
}
