//! Blocks that another runtime's streams use, as when one GPU reads another's memory.
//!
//! A runtime knows only its own streams. So such a block is kept from it after its free, until the
//! host has seen the other streams pass that point.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use ebbtide::{Buffer, Fence, Result, Stream};
use foldhash::HashMap;

use crate::runtime::lock;

#[derive(Default)]
pub struct Peers {
    /// Until a block has had such a user, allocations and frees take no lock here.
    ever_used: AtomicBool,
    /// By the address of a live block.
    users: Mutex<HashMap<u64, Vec<Stream>>>,
    /// Oldest first.
    freed: Mutex<VecDeque<Freed>>,
}

struct Freed {
    _buffer: Buffer<u8>,
    /// A stream that is being captured gets its fence later.
    users: Vec<(Stream, Option<Fence>)>,
}

impl Peers {
    pub fn note_use(&self, address: u64, stream: &Stream) {
        self.ever_used.store(true, Relaxed);
        let name = |stream: &Stream| (stream.runtime().address_range().start, stream.id());
        let mut users = lock(&self.users);
        let users = users.entry(address).or_default();
        if !users.iter().any(|known| name(known) == name(stream)) {
            users.push(stream.clone());
        }
    }

    #[inline]
    pub fn free(&self, buffer: Buffer<u8>) {
        if !self.ever_used.load(Relaxed) {
            return;
        }
        let Some(users) = lock(&self.users).remove(&buffer.address()) else { return };
        let users = users.into_iter().map(|stream| (stream.clone(), stream.fence().ok())).collect();
        lock(&self.freed).push_back(Freed { _buffer: buffer, users });
    }

    /// Gives the runtime the oldest freed blocks whose work has finished.
    #[inline]
    pub fn collect(&self) {
        if self.ever_used.load(Relaxed) {
            // A stream that cannot be asked now is asked again next time.
            let _ = self.release_while(Fence::is_finished);
        }
    }

    /// Waits for the work on every freed block. Returns whether there was one.
    pub fn wait(&self) -> Result<bool> {
        self.release_while(|fence| fence.synchronize().map(|()| true))
    }

    /// Waits for the work so far on a live block, which can then be freed at once.
    pub fn end_uses(&self, address: u64) -> Result<()> {
        let users = lock(&self.users).get(&address).cloned().unwrap_or_default();
        users.iter().try_for_each(Stream::synchronize)?;
        let ended = lock(&self.users).remove(&address);
        drop(ended);
        Ok(())
    }

    fn release_while(&self, has_passed: impl Fn(&Fence) -> Result<bool>) -> Result<bool> {
        let mut released = false;
        loop {
            let Some(mut oldest) = lock(&self.freed).pop_front() else { return Ok(released) };
            let outcome = oldest.is_over(&has_passed);
            if !matches!(outcome, Ok(true)) {
                lock(&self.freed).push_front(oldest);
                return outcome.map(|_| released);
            }
            released = true;
        }
    }
}

impl Freed {
    fn is_over(&mut self, has_passed: impl Fn(&Fence) -> Result<bool>) -> Result<bool> {
        for (stream, fence) in &mut self.users {
            let fence = match fence {
                Some(fence) => fence,
                None => fence.insert(stream.fence()?),
            };
            if !has_passed(fence)? {
                return Ok(false);
            }
        }
        Ok(true)
    }
}
