//! ebbtide through its C interface, which finds blocks by address as the peers must.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr;

use anyhow::{Result, bail};
use ebbtide::BackendKind;
// Nothing else names the crate that defines the functions below.
use ebbtide_ffi as _;

use super::{Allocator, Reserved};
use crate::Workload;
use crate::script::{Kind, Operation};

type Handle = *mut c_void;

/// `ebbtide_stats`
#[derive(Default)]
#[repr(C)]
struct Stats {
    _bytes_by_state: [u64; 4],
    reserved_bytes: u64,
    _other_peaks: [u64; 2],
    peak_reserved_bytes: u64,
    _counters: [u64; 7],
}

// As in `ebbtide.h`. Each returns zero on success.
unsafe extern "C" {
    safe fn ebbtide_last_error() -> *const c_char;
    fn ebbtide_open(
        backend: *const c_char,
        device: usize,
        settings: *const c_char,
        runtime: &mut Handle,
    ) -> c_int;
    fn ebbtide_close(runtime: Handle);
    fn ebbtide_synchronize(runtime: Handle) -> c_int;
    fn ebbtide_trim(runtime: Handle) -> c_int;
    fn ebbtide_get_stats(runtime: Handle, stats: &mut Stats) -> c_int;
    fn ebbtide_stream_create(runtime: Handle, stream: &mut Handle) -> c_int;
    fn ebbtide_stream_destroy(stream: Handle);
    fn ebbtide_stream_handle(stream: Handle, cuda_stream: &mut Handle) -> c_int;
    fn ebbtide_stream_wait_for(stream: Handle, earlier: Handle) -> c_int;
    fn ebbtide_alloc(stream: Handle, bytes: usize, block: &mut usize) -> c_int;
    fn ebbtide_record_stream(stream: Handle, block: usize) -> c_int;
    fn ebbtide_free(runtime: Handle, block: usize) -> c_int;
}

/// The handles of a runtime and of a workload's streams. They stay open until this is dropped.
pub struct CInterface {
    runtime: Handle,
    streams: Vec<Handle>,
}

// SAFETY: the header allows any call on any thread.
unsafe impl Sync for CInterface {}

impl CInterface {
    /// Opens a runtime on the first device, with the streams that `workload` needs.
    pub fn open(backend: BackendKind, workload: &Workload) -> Result<Self> {
        let name = CString::new(backend.to_string())?;
        let mut opened = Self { runtime: ptr::null_mut(), streams: Vec::new() };
        // SAFETY: the name ends in a null, and the settings may be null.
        check(unsafe { ebbtide_open(name.as_ptr(), 0, ptr::null(), &mut opened.runtime) })?;
        for _ in 0..workload.streams() {
            let mut stream = ptr::null_mut();
            // SAFETY: the runtime is open.
            check(unsafe { ebbtide_stream_create(opened.runtime, &mut stream) })?;
            opened.streams.push(stream);
            if backend == BackendKind::Cuda {
                // SAFETY: the stream is open. `Ours::new` says why its handle is taken.
                check(unsafe { ebbtide_stream_handle(stream, &mut ptr::null_mut()) })?;
            }
        }
        Ok(opened)
    }
}

impl Allocator for CInterface {
    type Slot = usize;

    unsafe fn play(&self, operations: &[Operation], slots: &mut [usize]) -> Result<()> {
        let stream = |index: u8| self.streams[usize::from(index)];
        for operation in operations {
            let block = &mut slots[operation.slot as usize];
            // SAFETY: the handles are open, and a block is only looked up.
            check(unsafe {
                match operation.kind {
                    Kind::Allocate => {
                        ebbtide_alloc(stream(operation.stream), operation.bytes as usize, block)
                    }
                    Kind::Free => ebbtide_free(self.runtime, *block),
                    Kind::HandOver => {
                        let user = stream(operation.stream);
                        check(ebbtide_stream_wait_for(user, stream(operation.previous_stream)))?;
                        ebbtide_record_stream(user, *block)
                    }
                }
            })?;
        }
        Ok(())
    }

    fn reserved(&self) -> Result<Reserved> {
        let mut stats = Stats::default();
        // SAFETY: the runtime is open, and `Stats` has the header's layout.
        check(unsafe { ebbtide_get_stats(self.runtime, &mut stats) })?;
        Ok(Reserved { now: stats.reserved_bytes, peak: stats.peak_reserved_bytes })
    }

    fn synchronize(&self) -> Result<()> {
        // SAFETY: the runtime is open.
        check(unsafe { ebbtide_synchronize(self.runtime) })
    }

    fn close(self) -> Result<()> {
        self.synchronize()?;
        // SAFETY: the runtime is open.
        check(unsafe { ebbtide_trim(self.runtime) })
    }
}

impl Drop for CInterface {
    fn drop(&mut self) {
        // SAFETY: each handle is open or null, and this is its last use.
        unsafe {
            self.streams.iter().for_each(|&stream| ebbtide_stream_destroy(stream));
            ebbtide_close(self.runtime);
        }
    }
}

fn check(status: c_int) -> Result<()> {
    if status == 0 {
        return Ok(());
    }
    // SAFETY: the text ends in a null, and lasts until this thread's next failure.
    bail!("{}", unsafe { CStr::from_ptr(ebbtide_last_error()) }.to_string_lossy())
}
