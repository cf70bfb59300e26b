//! Fills and copies. The context must be current for each of these.
//!
//! A copy to or from ordinary host memory may wait for the stream inside the driver, with no
//! deadline. So every such copy goes through pinned slots, and all the waiting is ours.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use super::context::{Context, driver};
use super::pinned::Pinned;
use super::timeout::{poll, timed_out};
use super::{lock, streams};
use crate::backend::{Opaque, RawEvent, RawStream};
use crate::{Error, Result};

/// Staging memory grows by this much at a time.
const SLAB: usize = 4 << 20;

pub(super) fn fill(stream: RawStream, address: u64, pattern: &[u8], count: u64) -> Result<()> {
    if count == 0 {
        return Ok(());
    }
    let (raw, repeats) = (stream.cuda(), count as usize);
    // SAFETY: the runtime passes a mapped range of `count` patterns, aligned to the pattern.
    unsafe {
        match *pattern {
            [a] => driver!(cuMemsetD8Async(address, a, repeats, raw)),
            [a, b] => driver!(cuMemsetD16Async(address, u16::from_ne_bytes([a, b]), repeats, raw)),
            [a, b, c, d] => {
                let word = u32::from_ne_bytes([a, b, c, d]);
                driver!(cuMemsetD32Async(address, word, repeats, raw))
            }
            _ => fill_wide(stream, address, pattern, count),
        }
    }
}

/// The driver has no 64-bit fill: write one element, then double what is written.
fn fill_wide(stream: RawStream, address: u64, pattern: &[u8], count: u64) -> Result<()> {
    let ([low, high], []) = pattern.as_chunks::<4>() else {
        let message = format!("cannot fill with a pattern of {} bytes", pattern.len());
        return Err(Error::InvalidArgument(message));
    };
    if low == high {
        return fill(stream, address, low, 2 * count);
    }
    fill(stream, address, low, 1)?;
    fill(stream, address + 4, high, 1)?;
    let (mut done, bytes) = (8, 8 * count);
    while done < bytes {
        copy(stream, address, address + done, done.min(bytes - done))?;
        done *= 2;
    }
    Ok(())
}

pub(super) fn copy(stream: RawStream, from: u64, to: u64, bytes: u64) -> Result<()> {
    if bytes == 0 {
        return Ok(());
    }
    // SAFETY: the runtime passes two mapped ranges of `bytes`.
    unsafe { driver!(cuMemcpyDtoDAsync_v2(to, from, bytes as usize, stream.cuda())) }
}

/// Pinned memory, and the event behind the last copy that used it.
struct Slot {
    address: usize,
    event: RawEvent,
}

/// Slots of one size.
struct Shelf {
    slot_bytes: usize,
    most_slabs: usize,
    stock: Mutex<Stock>,
}

struct Stock {
    /// Those that no host thread is using, the longest unused first.
    slots: VecDeque<Slot>,
    slabs: usize,
    memory: Pinned,
}

pub(super) struct Staging {
    context: Context,
    small: Shelf,
    large: Shelf,
}

impl Staging {
    pub fn new(context: &Context) -> Self {
        let shelf = |slot_bytes, most_slabs| Shelf {
            slot_bytes,
            most_slabs,
            stock: Mutex::new(Stock {
                slots: VecDeque::new(),
                slabs: 0,
                memory: Pinned::new(context),
            }),
        };
        Self { context: context.clone(), small: shelf(64 << 10, 16), large: shelf(SLAB, 64) }
    }

    pub fn upload(&self, stream: RawStream, from: &[u8], to: u64, timeout: Duration) -> Result<()> {
        for (part, to) in from.chunks(SLAB).zip((to..).step_by(SLAB)) {
            self.with_slot(part.len(), timeout, |slot| {
                // SAFETY: the slot is idle and large enough, and the device range is mapped.
                unsafe {
                    std::ptr::copy_nonoverlapping(part.as_ptr(), slot.address as _, part.len());
                    driver!(cuMemcpyHtoDAsync_v2(to, slot.address as _, part.len(), stream.cuda()))
                }?;
                streams::record(slot.event, stream)
            })?;
        }
        Ok(())
    }

    pub fn download(
        &self,
        stream: RawStream,
        from: u64,
        to: &mut [u8],
        timeout: Duration,
    ) -> Result<()> {
        for (part, from) in to.chunks_mut(SLAB).zip((from..).step_by(SLAB)) {
            self.with_slot(part.len(), timeout, |slot| {
                // SAFETY: the slot is idle and large enough, and the device range is mapped.
                unsafe {
                    driver!(cuMemcpyDtoHAsync_v2(
                        slot.address as _,
                        from,
                        part.len(),
                        stream.cuda()
                    ))
                }?;
                drain(stream, slot.event, "a copy to the host", timeout)?;
                // SAFETY: the copy has filled that much of the slot, and has finished.
                let landed = unsafe { std::slice::from_raw_parts(slot.address as _, part.len()) };
                part.copy_from_slice(landed);
                Ok(())
            })?;
        }
        Ok(())
    }

    fn with_slot(
        &self,
        bytes: usize,
        timeout: Duration,
        copy: impl FnOnce(&Slot) -> Result<()>,
    ) -> Result<()> {
        let fits_small = bytes <= self.small.slot_bytes;
        let shelf = if fits_small { &self.small } else { &self.large };
        let slot = poll(timeout, || shelf.take(&self.context))?
            .ok_or_else(|| timed_out("an earlier copy between host and device", timeout))?;
        let copied = copy(&slot);
        lock(&shelf.stock).slots.push_back(slot);
        copied
    }
}

impl Shelf {
    /// An idle slot, or `None` if all are busy and no more may be made.
    fn take(&self, context: &Context) -> Result<Option<Slot>> {
        let mut stock = lock(&self.stock);
        for index in 0..stock.slots.len() {
            if streams::finished(stock.slots[index].event, Duration::ZERO)? {
                return Ok(stock.slots.remove(index));
            }
        }
        if stock.slabs >= self.most_slabs {
            return Ok(None);
        }
        drop(stock);

        let mut memory = Pinned::new(context);
        let slab = memory.allocate(SLAB)?;
        let mut stock = lock(&self.stock);
        stock.memory.absorb(memory);
        stock.slabs += 1;
        for address in (slab..slab + SLAB).step_by(self.slot_bytes) {
            let event = streams::create_event()?;
            stock.slots.push_front(Slot { address, event });
        }
        Ok(stock.slots.pop_front())
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        let _entered = self.context.enter_relaxed();
        for shelf in [&self.small, &self.large] {
            for slot in lock(&shelf.stock).slots.drain(..) {
                streams::destroy_event(slot.event);
            }
        }
    }
}

/// The contents of a sleeping pool.
struct Saved {
    pages: Vec<SavedPage>,
    /// One for all the pages, since freeing each takes a thread and may take a wait.
    memory: Pinned,
    /// The last wake gave up on a copy, which may yet run.
    is_in_use: AtomicBool,
}

struct SavedPage {
    device: u64,
    host: usize,
    bytes: usize,
}

impl Drop for Saved {
    fn drop(&mut self) {
        if *self.is_in_use.get_mut() {
            self.memory.leak();
        }
    }
}

pub(super) fn offload(
    context: &Context,
    stream: RawStream,
    pages: &[(u64, u64)],
    timeout: Duration,
) -> Result<Opaque> {
    let mut saved =
        Saved { pages: Vec::new(), memory: Pinned::new(context), is_in_use: false.into() };
    for &(device, bytes) in pages {
        let (mut page, bytes) = (Pinned::new(context), bytes as usize);
        let host = page.allocate(bytes)?;
        // SAFETY: both ranges hold `bytes`, and the host's is not freed under the copy.
        unsafe { driver!(cuMemcpyDtoHAsync_v2(host as _, device, bytes, stream.cuda())) }?;
        drain_once(stream, "offloading a pool", timeout).inspect_err(|_| page.leak())?;
        saved.memory.absorb(page);
        saved.pages.push(SavedPage { device, host, bytes });
    }
    Ok(Box::new(saved))
}

pub(super) fn restore(stream: RawStream, saved: &Opaque, timeout: Duration) -> Result<()> {
    let saved: &Saved = saved.downcast_ref().ok_or_else(|| {
        Error::InvalidArgument("these contents were saved by another backend".to_owned())
    })?;
    let restored = saved.pages.iter().try_for_each(|&SavedPage { device, host, bytes }| {
        // SAFETY: both ranges hold `bytes`, and the host's is not freed under the copy.
        unsafe { driver!(cuMemcpyHtoDAsync_v2(device, host as _, bytes, stream.cuda())) }?;
        drain_once(stream, "restoring a pool", timeout)
    });
    saved.is_in_use.store(restored.is_err(), Ordering::Relaxed);
    restored
}

fn drain(stream: RawStream, event: RawEvent, what: &'static str, timeout: Duration) -> Result<()> {
    streams::record(event, stream)?;
    match streams::finished(event, timeout)? {
        true => Ok(()),
        false => Err(timed_out(what, timeout)),
    }
}

fn drain_once(stream: RawStream, what: &'static str, timeout: Duration) -> Result<()> {
    let event = streams::create_event()?;
    let drained = drain(stream, event, what, timeout);
    streams::destroy_event(event);
    drained
}
