//! Virtual memory as CUDA has it, made of one sparse memory file.
//!
//! A page is a range of the file, so it can be mapped at several addresses, and releasing it
//! punches a hole. Offsets are never reused: the file can grow to 2^63 bytes.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io;

use rustix::fs::{self, FallocateFlags, MemfdFlags};
use rustix::io::Errno;
use rustix::mm::{self, MapFlags, MprotectFlags, ProtFlags};

use crate::backend::{Opaque, PageHandle};
use crate::{Error, Result};

pub(super) const GRANULARITY: u64 = 2 << 20;

const UNBACKED: MapFlags = MapFlags::PRIVATE.union(MapFlags::NORESERVE);
const NO_ACCESS: ProtFlags = ProtFlags::empty();

struct Page {
    bytes: u64,
    /// The handle, until it is released, and each mapping.
    holders: usize,
}

pub(super) struct MemoryFile {
    file: File,
    file_bytes: u64,
    free_bytes: u64,
    /// By offset in the file, which is also the handle.
    pages: HashMap<u64, Page>,
    /// Each mapping's page, by address.
    mappings: HashMap<u64, u64>,
    /// Each reservation's end, by address.
    reservations: BTreeMap<u64, u64>,
}

pub(super) fn os_error(call: &'static str, error: io::Error) -> Error {
    Error::Driver { call, code: error.raw_os_error().unwrap_or(-1), message: error.to_string() }
}

fn during(call: &'static str) -> impl FnOnce(Errno) -> Error {
    move |errno| os_error(call, errno.into())
}

fn refused(problem: &str, address: u64, bytes: u64) -> Error {
    Error::InvalidArgument(format!("{bytes} bytes at {address:#x}: {problem}"))
}

/// Zeroed memory of the process's own, and what keeps it.
pub(crate) fn anonymous(bytes: u64) -> Result<(u64, Opaque)> {
    struct Mapped(u64, u64);
    impl Drop for Mapped {
        fn drop(&mut self) {
            // SAFETY: the range was mapped below, and its owner has finished with it.
            let _ = unsafe { give_back(self.0, self.1) };
        }
    }
    let access = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: without MAP_FIXED, the kernel picks addresses that nothing uses.
    let start =
        unsafe { mm::mmap_anonymous(std::ptr::null_mut(), bytes as usize, access, UNBACKED) };
    let start = start.map_err(during("mmap"))? as u64;
    Ok((start, Box::new(Mapped(start, bytes))))
}

pub(crate) fn physical_bytes() -> u64 {
    let system = rustix::system::sysinfo();
    system.totalram * u64::from(system.mem_unit) / GRANULARITY * GRANULARITY
}

/// # Safety
/// The range must be ours, and no longer in use.
unsafe fn give_back(address: u64, bytes: u64) -> Result<()> {
    if bytes == 0 {
        return Ok(());
    }
    // SAFETY: the caller's promise.
    unsafe { mm::munmap(address as _, bytes as usize) }.map_err(during("munmap"))
}

impl MemoryFile {
    pub fn new(capacity: u64) -> Result<Self> {
        let file =
            fs::memfd_create(c"ebbtide", MemfdFlags::CLOEXEC).map_err(during("memfd_create"))?;
        Ok(Self {
            file: file.into(),
            file_bytes: 0,
            free_bytes: capacity,
            pages: HashMap::new(),
            mappings: HashMap::new(),
            reservations: BTreeMap::new(),
        })
    }

    pub fn free_bytes(&self) -> u64 {
        self.free_bytes
    }

    pub fn reserve(&mut self, bytes: u64) -> Result<u64> {
        let padded = bytes.saturating_add(GRANULARITY);
        // SAFETY: without MAP_FIXED, the kernel picks addresses that nothing uses.
        let start = unsafe {
            mm::mmap_anonymous(std::ptr::null_mut(), padded as usize, NO_ACCESS, UNBACKED)
        };
        let start = start.map_err(during("mmap"))? as u64;
        let address = start.next_multiple_of(GRANULARITY);
        // SAFETY: both ranges are padding of the mapping just made.
        unsafe {
            give_back(start, address - start)?;
            give_back(address + bytes, start + GRANULARITY - address)?;
        }
        self.reservations.insert(address, address + bytes);
        Ok(address)
    }

    pub fn unreserve(&mut self, address: u64, bytes: u64) -> Result<()> {
        if self.reservations.get(&address) != Some(&address.wrapping_add(bytes)) {
            return Err(refused("not a reservation", address, bytes));
        }
        let range = address..address + bytes;
        if self.mappings.keys().any(|mapped| range.contains(mapped)) {
            return Err(refused("still mapped", address, bytes));
        }
        // SAFETY: the range is a reservation of ours with nothing mapped in it.
        unsafe { give_back(address, bytes) }?;
        self.reservations.remove(&address);
        Ok(())
    }

    pub fn create_page(&mut self, bytes: u64) -> Result<Option<PageHandle>> {
        if bytes > self.free_bytes {
            return Ok(None);
        }
        let offset = self.file_bytes;
        let grown = self.file.set_len(offset + bytes);
        grown.map_err(|error| os_error("ftruncate", error))?;
        self.file_bytes += bytes;
        self.free_bytes -= bytes;
        self.pages.insert(offset, Page { bytes, holders: 1 });
        Ok(Some(PageHandle(offset)))
    }

    /// Takes one holder from the page, and frees it with the last.
    pub fn let_go(&mut self, PageHandle(offset): PageHandle) -> Result<()> {
        let Some(page) = self.pages.get_mut(&offset) else {
            return Err(Error::InvalidArgument(format!("no page {offset:#x}")));
        };
        if page.holders > 1 {
            page.holders -= 1;
            return Ok(());
        }
        let mode = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        fs::fallocate(&self.file, mode, offset, page.bytes).map_err(during("fallocate"))?;
        self.free_bytes += page.bytes;
        self.pages.remove(&offset);
        Ok(())
    }

    fn check_reserved(&self, address: u64, bytes: u64) -> Result<()> {
        match self.reservations.range(..=address).next_back() {
            Some((_, &end)) if address.saturating_add(bytes) <= end => Ok(()),
            _ => Err(refused("outside every reservation", address, bytes)),
        }
    }

    pub fn map(&mut self, address: u64, bytes: u64, PageHandle(offset): PageHandle) -> Result<()> {
        self.check_reserved(address, bytes)?;
        if self.mappings.contains_key(&address) {
            return Err(refused("already mapped", address, bytes));
        }
        let Some(page) = self.pages.get_mut(&offset).filter(|p| p.bytes == bytes) else {
            return Err(refused("not one whole page", address, bytes));
        };
        let flags = MapFlags::SHARED | MapFlags::FIXED;
        // SAFETY: the range lies in a reservation of ours, so no Rust object is replaced.
        unsafe { mm::mmap(address as _, bytes as usize, NO_ACCESS, flags, &self.file, offset) }
            .map_err(during("mmap"))?;
        page.holders += 1;
        self.mappings.insert(address, offset);
        Ok(())
    }

    pub fn grant_access(&self, address: u64, bytes: u64) -> Result<()> {
        self.check_reserved(address, bytes)?;
        let access = MprotectFlags::READ | MprotectFlags::WRITE;
        // SAFETY: the range lies in a reservation of ours.
        unsafe { mm::mprotect(address as _, bytes as usize, access) }.map_err(during("mprotect"))
    }

    pub fn unmap(&mut self, address: u64, bytes: u64) -> Result<()> {
        let offset = self.mappings.get(&address).copied();
        let Some(offset) = offset.filter(|o| self.pages.get(o).is_some_and(|p| p.bytes == bytes))
        else {
            return Err(refused("not one whole mapping", address, bytes));
        };
        let flags = UNBACKED | MapFlags::FIXED;
        // SAFETY: the range is a mapping of ours. Mapping over it keeps the addresses reserved.
        unsafe { mm::mmap_anonymous(address as _, bytes as usize, NO_ACCESS, flags) }
            .map_err(during("mmap"))?;
        self.mappings.remove(&address);
        self.let_go(PageHandle(offset))
    }
}

/// A range of the device's memory, as a stream's work sees it.
#[derive(Clone, Copy)]
pub(super) struct Span {
    pub address: u64,
    pub bytes: usize,
}

impl Span {
    pub fn new(address: u64, bytes: u64) -> Self {
        let bytes = bytes as usize;
        Self { address, bytes }
    }

    pub fn part(self, offset: usize, bytes: usize) -> Self {
        let address = self.address + offset as u64;
        Self { address, bytes }
    }

    /// # Safety
    /// The range must be mapped, and not be written while the slice lives.
    pub unsafe fn get<'a>(self) -> &'a [u8] {
        match self.bytes {
            0 => &[],
            // SAFETY: the caller's promise.
            _ => unsafe { std::slice::from_raw_parts(self.address as _, self.bytes) },
        }
    }

    /// # Safety
    /// The range must be mapped, and not be used in any other way while the slice lives.
    pub unsafe fn get_mut<'a>(self) -> &'a mut [u8] {
        match self.bytes {
            0 => &mut [],
            // SAFETY: the caller's promise.
            _ => unsafe { std::slice::from_raw_parts_mut(self.address as _, self.bytes) },
        }
    }

    /// # Safety
    /// As [`Span::get`] for `self` and [`Span::get_mut`] for `to`, but the two may overlap.
    pub unsafe fn copy_to(self, to: u64) {
        if self.bytes > 0 && self.address != to {
            // SAFETY: the caller's promise.
            unsafe { std::ptr::copy(self.address as *const u8, to as *mut u8, self.bytes) }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use super::*;

    #[test]
    fn a_page_shows_at_both_addresses_and_returns_with_its_last_mapping() -> Result<()> {
        let mut memory = MemoryFile::new(GRANULARITY)?;
        let first = memory.reserve(2 * GRANULARITY)?;
        let second = first + GRANULARITY;
        let page = memory.create_page(GRANULARITY)?.expect("one page fits");
        assert!(memory.create_page(GRANULARITY)?.is_none());
        memory.map(first, GRANULARITY, page)?;
        memory.map(second, GRANULARITY, page)?;
        memory.grant_access(first, 2 * GRANULARITY)?;
        // SAFETY: mapped above, and only this thread uses it.
        unsafe { Span::new(first, GRANULARITY).get_mut() }.fill(7);

        memory.let_go(page)?;
        memory.unmap(first, GRANULARITY)?;
        // SAFETY: the second mapping remains.
        assert_eq!(unsafe { Span::new(second, 4).get() }, [7; 4]);
        assert_eq!(memory.free_bytes(), 0);
        assert!(memory.file.metadata().unwrap().blocks() > 0);

        memory.unmap(second, GRANULARITY)?;
        assert_eq!(memory.free_bytes(), GRANULARITY);
        assert_eq!(memory.file.metadata().unwrap().blocks(), 0);
        memory.unreserve(first, 2 * GRANULARITY)
    }
}
