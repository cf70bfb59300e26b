//! Each allocation's stack, kept once however many share it.
//!
//! The runtime's own backtraces take kilobytes for each allocation, and are resolved one by one.
//! Here an allocation carries only a tag, which stands for its stack until a snapshot is written.

use std::backtrace::Backtrace;
use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};

use ebbtide::{Snapshot, Tag};
use rustc_hash::FxHashMap;

/// The innermost frames, by which stacks are told apart.
const DEPTH: usize = 128;
const MOST_STACKS: usize = 50_000;

#[derive(Default)]
struct Stacks {
    tags: FxHashMap<Box<[usize]>, &'static str>,
    backtraces: FxHashMap<&'static str, Arc<Backtrace>>,
}

fn stacks() -> MutexGuard<'static, Stacks> {
    static STACKS: LazyLock<Mutex<Stacks>> = LazyLock::new(Mutex::default);
    STACKS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Tags this thread's allocations with the present stack.
pub(crate) fn tag_this_one() -> Tag {
    let mut frames = [ptr::null_mut::<c_void>(); DEPTH];
    // SAFETY: the buffer has that many places.
    let depth = unsafe { libc::backtrace(frames.as_mut_ptr(), DEPTH as c_int) };
    let frames = &frames.map(<*mut c_void>::addr)[..depth as usize];
    {
        let stacks = stacks();
        let is_full = stacks.tags.len() >= MOST_STACKS;
        if let Some(tag) = stacks.tags.get(frames).copied().or(is_full.then_some("")) {
            return ebbtide::tag(tag);
        }
    }
    // Unwinding may take the loader's lock, so ours is not held.
    let backtrace = Arc::new(Backtrace::force_capture());
    let Stacks { tags, backtraces } = &mut *stacks();
    ebbtide::tag(tags.entry(frames.into()).or_insert_with(|| {
        let tag = &*backtraces.len().to_string().leak();
        backtraces.insert(tag, backtrace);
        tag
    }))
}

/// Replaces each tag with its stack.
pub(crate) fn restore(snapshot: &mut Snapshot) {
    let backtraces = stacks().backtraces.clone();
    let blocks = snapshot.segments.iter_mut().flat_map(|segment| &mut segment.blocks);
    let events = snapshot.events.iter_mut().map(|event| &mut event.origin);
    for slot in blocks.map(|block| &mut block.origin).chain(events) {
        // With no stack, the site would be a line of ours.
        *slot = slot.take().and_then(|mut origin| {
            origin.backtrace = Some(backtraces.get(std::mem::take(&mut origin.tag))?.clone());
            Some(origin)
        });
    }
}
