//! History, and snapshots as arrays that C can read.

use std::ffi::c_char;
use std::time::{Duration, SystemTime};

use ebbtide::{Action, Error, HistoryOptions};
use ebbtide_trace::Recording;

use crate::pools::Owner;
use crate::runtime::{RuntimeHandle, lock, shared};
use crate::status::{Out, Status, destroy, guarded, present, returning, text};

/// `ebbtide_snapshot`, followed by what C does not see.
#[repr(C)]
pub struct Snapshot {
    blocks: *const Block,
    block_count: usize,
    events: *const Event,
    event_count: usize,
    arrays: (Vec<Block>, Vec<Event>),
    block_owners: Vec<Owner>,
    event_owners: Vec<Owner>,
}

/// `ebbtide_block`
#[repr(C)]
struct Block {
    address: u64,
    bytes: u64,
    requested_bytes: u64,
    state: BlockState,
}

#[repr(C)]
enum BlockState {
    Live,
    Pending,
    Free,
}

/// `ebbtide_event`
#[repr(C)]
struct Event {
    address: u64,
    bytes: u64,
    stream: u64,
    microseconds: u64,
    kind: EventKind,
}

#[repr(C)]
enum EventKind {
    Allocated,
    FreeRequested,
    FreeCompleted,
    Mapped,
    Unmapped,
    OutOfMemory,
}

#[unsafe(no_mangle)]
pub extern "C" fn ebbtide_record_history(
    runtime: Option<&RuntimeHandle>,
    max_events: usize,
) -> Status {
    guarded(|| {
        let shared = shared(runtime)?;
        *lock(&shared.history_began) = SystemTime::now();
        shared.runtime.record_history((max_events > 0).then(|| HistoryOptions::new(max_events)));
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ebbtide_snapshot_take(
    runtime: Option<&RuntimeHandle>,
    snapshot: Out<Box<Snapshot>>,
) -> Status {
    returning(snapshot, || {
        let shared = shared(runtime)?;
        let taken = shared.runtime.snapshot();
        let began =
            lock(&shared.history_began).duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        let blocks: Vec<_> =
            taken.segments.iter().flat_map(|segment| &segment.blocks).map(block_for_c).collect();
        let mut events = Vec::with_capacity(taken.events.len());
        taken.events.iter().for_each(|event| push_event(&mut events, event, began));
        let block_owners = taken.segments.iter().flat_map(|segment| {
            let silo = shared.pools.owner_of_pool(&segment.pool);
            let unpooled =
                |block: &ebbtide::Block| Owner { stream: block.stream, ..Owner::default() };
            segment.blocks.iter().map(move |block| silo.unwrap_or(unpooled(block)))
        });
        let event_owners = events.iter_mut().map(|event| {
            let owner = shared.pools.owner_of_stream(event.stream);
            event.stream = owner.stream;
            owner
        });
        Ok(Box::new(Snapshot {
            block_owners: block_owners.collect(),
            event_owners: event_owners.collect(),
            blocks: blocks.as_ptr(),
            block_count: blocks.len(),
            events: events.as_ptr(),
            event_count: events.len(),
            arrays: (blocks, events),
        }))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ebbtide_snapshot_owners(
    snapshot: Option<&Snapshot>,
    of_blocks: Out<*const Owner>,
    of_events: Out<*const Owner>,
) -> Status {
    returning(of_blocks, || {
        let snapshot = present(snapshot, "the snapshot")?;
        present(of_events, "the result pointer")?.write(snapshot.event_owners.as_ptr());
        Ok(snapshot.block_owners.as_ptr())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ebbtide_snapshot_destroy(snapshot: Option<Box<Snapshot>>) {
    destroy(snapshot);
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbtide_snapshot_save(
    runtime: Option<&RuntimeHandle>,
    path: *const c_char,
) -> Status {
    guarded(|| {
        // SAFETY: the crate's contract on strings.
        let path = present(unsafe { text(path, "the path") }?, "the path")?;
        let recording = Recording::from(&shared(runtime)?.runtime.snapshot());
        recording
            .save(path)
            .map_err(|error| Error::Unavailable(format!("cannot write {path}: {error}")))
    })
}

fn block_for_c(block: &ebbtide::Block) -> Block {
    let state = match block.state {
        ebbtide::BlockState::Free => BlockState::Free,
        ebbtide::BlockState::Pending => BlockState::Pending,
        _ => BlockState::Live,
    };
    Block {
        address: block.address,
        bytes: block.bytes,
        requested_bytes: block.requested_bytes,
        state,
    }
}

fn push_event(events: &mut Vec<Event>, event: &ebbtide::Event, began: Duration) {
    let microseconds = (began + event.time).as_micros() as u64;
    let mut push = |kind, address| {
        events.push(Event {
            address,
            bytes: event.bytes,
            stream: event.stream,
            microseconds,
            kind,
        });
    };
    match event.action {
        Action::Alloc => push(EventKind::Allocated, event.address),
        Action::FreeRequested(_) => push(EventKind::FreeRequested, event.address),
        Action::FreeCompleted => push(EventKind::FreeCompleted, event.address),
        Action::PageCreated => push(EventKind::Mapped, event.address),
        Action::PageReleased => push(EventKind::Unmapped, event.address),
        Action::PageMoved(from) => {
            push(EventKind::Unmapped, from);
            push(EventKind::Mapped, event.address);
        }
        Action::OutOfMemory(device_free_bytes) => push(EventKind::OutOfMemory, device_free_bytes),
        // The C interface has no collectives.
        _ => {}
    }
}
