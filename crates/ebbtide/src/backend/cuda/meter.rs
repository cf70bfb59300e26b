//! Measures what the process holds on one GPU.
//!
//! NVML's figure covers the whole process, so all runtimes on a GPU share one meter.

use std::collections::HashMap;
use std::ffi::CStr;
use std::ptr;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, Weak};

use cudarc::driver::{result, sys};

use super::context::{Context, driver, during};
use super::lock;
use super::nvml::Nvml;
use crate::backend::PageHandle;
use crate::backend::books::Books;
use crate::{AccountBasis, Error, Result};

pub(crate) struct Meter {
    context: Context,
    source: Source,
    pages: Mutex<HashMap<u64, u64>>,
    page_bytes: AtomicU64,
    books: Mutex<Books>,
}

enum Source {
    Nvml(Nvml),
    DeviceWide { why: String, free_at_start: u64 },
}

/// The process's memory in three parts.
pub(crate) struct Reading {
    /// The pages of every runtime.
    pub pages: u64,
    /// What the driver holds for `cuMemAllocAsync`.
    pub driver_pool: u64,
    /// The rest, which [`Books`] divides.
    pub outside: u64,
}

/// Charges changes to one name until it is dropped.
pub(crate) struct Scope<'a> {
    meter: &'a Meter,
    line: usize,
}

impl Meter {
    pub(super) fn of(context: &Context) -> Result<Arc<Self>> {
        static METERS: Mutex<Vec<(sys::CUdevice, Weak<Meter>)>> = Mutex::new(Vec::new());

        let device = context.cudarc().cu_device();
        let mut meters = lock(&METERS);
        let known = meters.iter().find(|(known, _)| *known == device);
        if let Some(meter) = known.and_then(|(_, meter)| meter.upgrade()) {
            return Ok(meter);
        }
        let meter = Arc::new(Self::new(context)?);
        meters.retain(|(known, _)| *known != device);
        meters.push((device, Arc::downgrade(&meter)));
        Ok(meter)
    }

    fn new(context: &Context) -> Result<Self> {
        let _entered = context.enter_relaxed()?;
        let mut pci_address = [0u8; 32];
        let (text, device) = (pci_address.as_mut_ptr().cast(), context.cudarc().cu_device());
        // SAFETY: the buffer is that long.
        unsafe { driver!(cuDeviceGetPCIBusId(text, pci_address.len() as i32, device)) }?;
        let nvml = Nvml::open(CStr::from_bytes_until_nul(&pci_address).unwrap_or_default());
        let source = match nvml.and_then(|nvml| nvml.own_bytes().map(|_| nvml)) {
            Ok(nvml) => Source::Nvml(nvml),
            Err(why) => Source::DeviceWide {
                why,
                free_at_start: free_bytes()? + driver_pool_bytes(context),
            },
        };
        let meter = Self {
            context: context.clone(),
            source,
            pages: Mutex::default(),
            page_bytes: AtomicU64::new(0),
            books: Mutex::new(Books::new(0)),
        };
        *lock(&meter.books) = Books::new(meter.read()?.outside);
        Ok(meter)
    }

    pub fn basis(&self) -> AccountBasis {
        match &self.source {
            Source::Nvml(_) => AccountBasis::PerProcess,
            Source::DeviceWide { why, .. } => AccountBasis::DeviceWide(why.clone()),
        }
    }

    pub(super) fn page_created(&self, page: PageHandle, bytes: u64) {
        lock(&self.pages).insert(page.0, bytes);
        self.page_bytes.fetch_add(bytes, Ordering::Relaxed);
    }

    /// Call it before the driver can give the handle's value to another page.
    pub(super) fn page_released(&self, page: PageHandle) {
        let bytes = lock(&self.pages).remove(&page.0).unwrap_or(0);
        self.page_bytes.fetch_sub(bytes, Ordering::Relaxed);
    }

    pub fn charge(&self, name: &str) -> Scope<'_> {
        let line = self.current_books().open(name);
        Scope { meter: self, line }
    }

    /// A reading, and the charges that divide its `outside`.
    pub fn statement(&self) -> Result<(Reading, Vec<(String, u64)>)> {
        let mut books = lock(&self.books);
        let reading = self.read()?;
        books.note(reading.outside);
        Ok((reading, books.charges()))
    }

    /// A failed reading must not fail the application's call. The next one makes up for it.
    fn current_books(&self) -> MutexGuard<'_, Books> {
        let mut books = lock(&self.books);
        if let Ok(reading) = self.read() {
            books.note(reading.outside);
        }
        books
    }

    /// Tries again if another thread made or released pages during the reading.
    fn read(&self) -> Result<Reading> {
        let _entered = self.context.enter_relaxed()?;
        let mut tries_left = 4;
        loop {
            let pages = self.page_bytes.load(Ordering::Relaxed);
            let driver_pool = driver_pool_bytes(&self.context);
            let process = match &self.source {
                Source::Nvml(nvml) => nvml.own_bytes().map_err(Error::Unavailable)?,
                Source::DeviceWide { free_at_start, .. } => {
                    free_at_start.saturating_sub(free_bytes()?)
                }
            };
            tries_left -= 1;
            if tries_left == 0 || pages == self.page_bytes.load(Ordering::Relaxed) {
                return Ok(Reading {
                    pages,
                    driver_pool,
                    outside: process.saturating_sub(pages + driver_pool),
                });
            }
        }
    }
}

impl Drop for Scope<'_> {
    fn drop(&mut self) {
        self.meter.current_books().close(self.line);
    }
}

/// The context must be current.
pub(super) fn free_bytes() -> Result<u64> {
    let (free, _) = result::mem_get_info().map_err(during("cuMemGetInfo"))?;
    Ok(free as u64)
}

/// The device's pool, and the one for graphs. A device that has neither refuses, and gives zero.
fn driver_pool_bytes(context: &Context) -> u64 {
    let device = context.cudarc().cu_device();
    let in_pool = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT;
    let for_graphs = sys::CUgraphMem_attribute::CU_GRAPH_MEM_ATTR_RESERVED_MEM_CURRENT;
    let (mut pool, mut pooled, mut graphed) = (ptr::null_mut(), 0u64, 0u64);
    // SAFETY: both attributes are 64-bit counts, and the pool is used only if there is one.
    unsafe {
        if driver!(cuDeviceGetMemPool(&mut pool, device)).is_ok() {
            sys::cuMemPoolGetAttribute(pool, in_pool, (&raw mut pooled).cast());
            sys::cuDeviceGetGraphMemAttribute(device, for_graphs, (&raw mut graphed).cast());
        }
    }
    pooled + graphed
}
