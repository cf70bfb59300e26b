//! A peer allocator, in a shared library built from `peers/`.

use std::ffi::{CStr, c_char, c_void};
use std::path::Path;
use std::ptr;

use anyhow::{Context, Result, bail};
use libloading::Library;

use super::{Allocator, Contender, Reserved};
use crate::Workload;
use crate::script::Operation;

/// Null, or the text of an error.
type Failure = *const c_char;

#[repr(C)]
struct Options {
    preset_bytes: u64,
    streams: u32,
    expandable_segments: bool,
}

/// The functions of `peers/exports.hpp`.
#[derive(Clone, Copy)]
pub struct PeerLibrary {
    contender: Contender,
    version: extern "C" fn() -> *const c_char,
    bind_thread: extern "C" fn() -> Failure,
    synchronize: extern "C" fn() -> Failure,
    open: extern "C" fn(&Options, &mut *mut c_void) -> Failure,
    play: unsafe extern "C" fn(*mut c_void, *const Operation, usize, *mut usize) -> Failure,
    reserved: unsafe extern "C" fn(*mut c_void, &mut Reserved) -> Failure,
    close: unsafe extern "C" fn(*mut c_void) -> Failure,
}

impl PeerLibrary {
    /// Loads the library of `contender` from `folder`, for the life of the process.
    pub fn load(folder: &Path, contender: Contender) -> Result<Self> {
        let path = folder.join(match contender {
            Contender::Ebbtide | Contender::EbbtideC => bail!("ebbtide is not a peer"),
            Contender::Pytorch | Contender::PytorchExpandable => "libpeer_pytorch.so",
            Contender::CudaAsync => "libpeer_cuda_async.so",
            Contender::RmmPool => "libpeer_rmm.so",
            Contender::RmmArena => "libpeer_rmm_arena.so",
        });
        // SAFETY: the file is built from `peers/`, whose initialisers have no preconditions.
        let library = unsafe { Library::new(&path) }.with_context(|| {
            format!("cannot load {}; benches/peers/build.sh builds it", path.display())
        })?;
        let library = Box::leak(Box::new(library));
        // SAFETY: each field has the type that `peers/exports.hpp` declares, and the library is never unloaded.
        unsafe {
            Ok(Self {
                contender,
                version: *library.get("peer_version")?,
                bind_thread: *library.get("peer_bind_thread")?,
                synchronize: *library.get("peer_synchronize")?,
                open: *library.get("peer_open")?,
                play: *library.get("peer_play")?,
                reserved: *library.get("peer_reserved")?,
                close: *library.get("peer_close")?,
            })
        }
    }

    /// The peer's own version.
    pub fn version(&self) -> String {
        text((self.version)())
    }

    /// Opens the allocator with the streams that `workload` needs.
    pub fn open(&self, workload: &Workload) -> Result<Peer> {
        let options = Options {
            // Enough that RMM's pool never has to grow.
            preset_bytes: workload.peak_live_bytes().saturating_mul(3) / 2 + (1 << 30),
            streams: workload.streams().try_into()?,
            expandable_segments: self.contender == Contender::PytorchExpandable,
        };
        let mut session = ptr::null_mut();
        check((self.bind_thread)())?;
        check((self.open)(&options, &mut session))?;
        Ok(Peer { library: *self, session })
    }
}

/// An open peer allocator.
pub struct Peer {
    library: PeerLibrary,
    session: *mut c_void,
}

// SAFETY: every peer is thread-safe, and a session's own fields do not change while it is open.
unsafe impl Sync for Peer {}

impl Allocator for Peer {
    type Slot = usize;

    fn bind_thread(&self) -> Result<()> {
        check((self.library.bind_thread)())
    }

    unsafe fn play(&self, operations: &[Operation], slots: &mut [usize]) -> Result<()> {
        // SAFETY: the session is open, and the caller vouches for the slots.
        check(unsafe {
            (self.library.play)(
                self.session,
                operations.as_ptr(),
                operations.len(),
                slots.as_mut_ptr(),
            )
        })
    }

    fn reserved(&self) -> Result<Reserved> {
        let mut reserved = Reserved::default();
        // SAFETY: the session is open.
        check(unsafe { (self.library.reserved)(self.session, &mut reserved) })?;
        Ok(reserved)
    }

    fn synchronize(&self) -> Result<()> {
        check((self.library.synchronize)())
    }

    fn close(self) -> Result<()> {
        // SAFETY: the session is open, and `self` is consumed.
        check(unsafe { (self.library.close)(self.session) })
    }
}

fn check(failure: Failure) -> Result<()> {
    if failure.is_null() { Ok(()) } else { bail!("{}", text(failure)) }
}

fn text(from_peer: *const c_char) -> String {
    // SAFETY: a peer's strings end in a null, and last until this thread's next call.
    unsafe { CStr::from_ptr(from_peer) }.to_string_lossy().into_owned()
}
