//! Virtual memory as CUDA has it, made of one sparse memory file.
//!
//! A page is a range of the file, so it can be mapped at several addresses, and releasing it
//! punches a hole. Offsets are never reused: the file can grow to 2^63 bytes.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd};

use crate::backend::PageHandle;
use crate::{Error, Result};

pub(super) const GRANULARITY: u64 = 2 << 20;

const UNBACKED: i32 = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;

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

fn check(call: &'static str, succeeded: bool) -> Result<()> {
    match succeeded {
        true => Ok(()),
        false => Err(os_error(call, io::Error::last_os_error())),
    }
}

fn refused(problem: &str, address: u64, bytes: u64) -> Error {
    Error::InvalidArgument(format!("{bytes} bytes at {address:#x}: {problem}"))
}

pub(super) fn physical_bytes() -> Result<u64> {
    // SAFETY: `sysconf` only reads system constants.
    let [pages, size] =
        [libc::_SC_PHYS_PAGES, libc::_SC_PAGESIZE].map(|n| unsafe { libc::sysconf(n) });
    check("sysconf", pages > 0 && size > 0)?;
    Ok(pages as u64 * size as u64 / GRANULARITY * GRANULARITY)
}

/// # Safety
/// The range must be ours, and no longer in use.
unsafe fn give_back(address: u64, bytes: u64) -> Result<()> {
    // SAFETY: the caller's promise.
    check("munmap", bytes == 0 || unsafe { libc::munmap(address as _, bytes as usize) } == 0)
}

impl MemoryFile {
    pub fn new(capacity: u64) -> Result<Self> {
        // SAFETY: the name is a C string.
        let fd = unsafe { libc::memfd_create(c"ebbtide".as_ptr(), libc::MFD_CLOEXEC) };
        check("memfd_create", fd >= 0)?;
        Ok(Self {
            // SAFETY: the descriptor is new, and nothing else owns it.
            file: unsafe { File::from_raw_fd(fd) },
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
            libc::mmap(std::ptr::null_mut(), padded as usize, libc::PROT_NONE, UNBACKED, -1, 0)
        };
        check("mmap", start != libc::MAP_FAILED)?;
        let start = start as u64;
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
        let mode = libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE;
        // SAFETY: the file is open, and nothing maps this part of it.
        let status =
            unsafe { libc::fallocate(self.file.as_raw_fd(), mode, offset as _, page.bytes as _) };
        check("fallocate", status == 0)?;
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
        let (flags, fd) = (libc::MAP_SHARED | libc::MAP_FIXED, self.file.as_raw_fd());
        // SAFETY: the range lies in a reservation of ours, so no Rust object is replaced.
        let mapped = unsafe {
            libc::mmap(address as _, bytes as usize, libc::PROT_NONE, flags, fd, offset as _)
        };
        check("mmap", mapped != libc::MAP_FAILED)?;
        page.holders += 1;
        self.mappings.insert(address, offset);
        Ok(())
    }

    pub fn grant_access(&self, address: u64, bytes: u64) -> Result<()> {
        self.check_reserved(address, bytes)?;
        let access = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: the range lies in a reservation of ours.
        let status = unsafe { libc::mprotect(address as _, bytes as usize, access) };
        check("mprotect", status == 0)
    }

    pub fn unmap(&mut self, address: u64, bytes: u64) -> Result<()> {
        let offset = self.mappings.get(&address).copied();
        let Some(offset) = offset.filter(|o| self.pages.get(o).is_some_and(|p| p.bytes == bytes))
        else {
            return Err(refused("not one whole mapping", address, bytes));
        };
        let flags = UNBACKED | libc::MAP_FIXED;
        // SAFETY: the range is a mapping of ours. Mapping over it keeps the addresses reserved.
        let mapped =
            unsafe { libc::mmap(address as _, bytes as usize, libc::PROT_NONE, flags, -1, 0) };
        check("mmap", mapped != libc::MAP_FAILED)?;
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
