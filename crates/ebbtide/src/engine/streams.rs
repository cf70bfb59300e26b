//! The stream table, which ties the timeline's streams to the backend's.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use cudarc::driver::CudaStream;
use ebbtide_core::{ListId, PoolId, Stamp, StreamId};

use super::session::Session;
use super::{Engine, State};
use crate::Result;
use crate::backend::{Backend, RawEvent, RawStream};
use crate::locks::{Rank, Ranked, Unlocked};

#[derive(Default)]
pub(super) struct StreamSlot {
    /// `None` once the stream has ended and has its last fence.
    pub device: Option<Arc<DeviceStream>>,
    pub handle: Weak<StreamState>,
    /// Its buffers, which share one reference to it.
    pub buffers: usize,
}

/// Aligned so that threads with their own streams share no cache line but the allocator's.
#[repr(align(64))]
pub(crate) struct StreamState {
    pub engine: Arc<Engine>,
    pub id: StreamId,
    pub(super) list: ListId,
    pub raw: RawStream,
    pub serial: u64,
    /// Whether a capture could be under way, ours or the application's.
    pub(super) may_capture: AtomicBool,
    /// The application has the stream under a handle that we cannot count.
    pub is_borrowed: AtomicBool,
    /// The waits queued on it. Each is counted before anything can rely on it.
    pub waits: AtomicU64,
    pub(super) capture: Ranked<Option<Session>>,
    /// Work that the host has waited for in vain on behalf of an allocation here.
    pub(super) given_up_on: Ranked<Option<Stamp>>,
    /// Dropped before `device`: the backend's last drop leaves the thread's context alone.
    pub cuda: Option<Arc<CudaStream>>,
    pub(super) device: Arc<DeviceStream>,
}

/// The backend's stream, which lasts for as long as any thread might put a fence on it.
pub(super) struct DeviceStream {
    backend: Unlocked<dyn Backend>,
    pub raw: RawStream,
    /// The application has the raw handle, so it can begin a capture without telling us.
    watched: AtomicBool,
    /// Set if this is a second identity of that stream, whose fences cover the whole device.
    owner: Option<Arc<DeviceStream>>,
    /// An event of the application's, whose latest record each fence must follow.
    pub fences_behind: OnceLock<RawEvent>,
}

impl DeviceStream {
    pub fn is_watched(&self) -> bool {
        self.watched.load(Relaxed)
    }

    pub fn fences_device(&self) -> bool {
        self.owner.is_some()
    }
}

impl Drop for DeviceStream {
    fn drop(&mut self) {
        if self.owner.is_none() {
            self.backend.destroy_stream(self.raw);
        }
    }
}

impl Drop for StreamState {
    fn drop(&mut self) {
        let mut state = self.engine.state();
        let work = state.timeline.end_stream(self.id);
        state.unfenced.push(work);
        drop(state);
        self.engine.close_ended_streams();
    }
}

impl Engine {
    pub fn create_stream(self: &Arc<Self>, urgent: bool) -> Result<Arc<StreamState>> {
        self.recycle_streams()?;
        Ok(self.adopt_stream(self.backend.create_stream(urgent)?))
    }

    /// Lets some streams that have drained give up their index, before a new one needs it.
    pub fn recycle_streams(&self) -> Result<()> {
        self.let_go_of_finished_streams();
        let ended: Vec<_> = {
            let timeline = &self.state().timeline;
            // From both ends, since the oldest may be stuck and the newest still busy.
            timeline.ended().take(2).chain(timeline.ended().next_back()).collect()
        };
        self.poll(&ended, Duration::ZERO)
    }

    /// Takes over one hold on a backend stream. One that is known already keeps its identity.
    pub fn adopt_stream(self: &Arc<Self>, raw: RawStream) -> Arc<StreamState> {
        self.track(raw, true, None)
    }

    /// As [`Engine::adopt_stream`], under an identity that nobody else can find and so prolong.
    pub fn adopt_for_one_call(self: &Arc<Self>, raw: RawStream) -> Arc<StreamState> {
        self.track(raw, false, None)
    }

    pub fn find_stream(&self, raw: RawStream) -> Option<Arc<StreamState>> {
        find(&self.state().streams, raw)
    }

    fn track(
        self: &Arc<Self>,
        raw: RawStream,
        findable: bool,
        owner: Option<Arc<DeviceStream>>,
    ) -> Arc<StreamState> {
        let cuda = self.backend.cuda_stream(raw);
        let device = Arc::new(DeviceStream {
            backend: self.backend.clone(),
            raw,
            watched: false.into(),
            owner,
            fences_behind: OnceLock::new(),
        });
        let mut state = self.state();
        if findable && let Some(known) = find(&state.streams, raw) {
            drop(state);
            return known;
        }
        let State { timeline, failures, .. } = &mut *state;
        let id = timeline.add_stream();
        failures.spare_new_stream(timeline.now(id));
        if device.fences_device() {
            timeline.fence_whole_device(id);
        }
        let stream = Arc::new(StreamState {
            engine: self.clone(),
            id,
            list: state.heap.list(PoolId::DEFAULT, Some(id)),
            raw,
            serial: state.timeline.serial(id),
            may_capture: false.into(),
            is_borrowed: false.into(),
            waits: 0.into(),
            capture: Ranked::new(Rank::Session, None),
            given_up_on: Ranked::new(Rank::Leaf, None),
            device: device.clone(),
            cuda,
        });
        let count = state.streams.len().max(id.index() + 1);
        state.streams.resize_with(count, StreamSlot::default);
        let handle = if findable { Arc::downgrade(&stream) } else { Weak::new() };
        let slot = StreamSlot { device: Some(device), handle, buffers: 0 };
        let replaced = std::mem::replace(&mut state.streams[id.index()], slot);
        drop(state);
        drop(replaced);
        stream
    }
}

/// The caller must let go of the lock before it drops the result.
fn find(slots: &[StreamSlot], raw: RawStream) -> Option<Arc<StreamState>> {
    let same = |slot: &&StreamSlot| slot.device.as_ref().is_some_and(|device| device.raw == raw);
    slots.iter().filter(same).find_map(|slot| slot.handle.upgrade())
}

impl StreamState {
    pub fn set_name(&self, name: &str) {
        self.engine.state().timeline.set_name(self.id, name);
    }

    pub fn put_fences_behind(&self, event: RawEvent) {
        _ = self.device.fences_behind.set(event);
    }

    pub fn watch_for_captures(&self) {
        self.device.owner.as_ref().unwrap_or(&self.device).watched.store(true, Relaxed);
        self.may_capture.store(true, Relaxed);
    }

    /// Whether the application could give the stream work with no handle of ours.
    pub(super) fn is_reachable_from_outside(&self) -> bool {
        // The backend has one reference, and we have another.
        let is_shared = |cuda: &Arc<CudaStream>| Arc::strong_count(cuda) > 2;
        self.is_borrowed.load(Relaxed)
            || self.is_for_untracked_use()
            || self.cuda.as_ref().is_some_and(is_shared)
    }

    pub fn for_untracked_use(&self) -> Arc<Self> {
        let stream = self.engine.track(self.raw, false, Some(self.device.clone()));
        stream.may_capture.store(true, Relaxed);
        stream
    }

    #[inline]
    pub(super) fn is_for_untracked_use(&self) -> bool {
        self.device.fences_device()
    }
}
