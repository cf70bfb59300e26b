//! The life of an `ncclComm_t`, which any thread may end while others are inside NCCL.
//!
//! The communicator is blocking, because a non-blocking one starts a thread for each collective.
//! `ncclCommAbort` raises a flag that makes stuck calls return, and then frees the communicator
//! under them. Inside a group those are two steps: the call raises the flag, and the end of the
//! group frees. Between the two we wait until every other thread has left.
//!
//! NCCL crashes if it has to end a buffer's registration itself: it frees its proxy first.

use std::ptr;
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, RwLock, RwLockReadGuard};

use cudarc::nccl::{result, sys};

use super::calls::{Progress, check, grouped};
use crate::backend::books::NCCL;
use crate::backend::cuda::context::{Context, Entered};
use crate::backend::cuda::{Meter, lock, timeout};
use crate::background::InsideNccl;
use crate::{Error, Result};

pub(super) struct Comm {
    pub context: Context,
    pub meter: Arc<Meter>,
    /// Null before NCCL has made it. Whoever swaps it for null must free it.
    raw: AtomicPtr<sys::ncclComm>,
    /// Set first by whoever ends the communicator, which may be before it exists.
    ended: AtomicBool,
    /// Read-locked by each thread that uses `raw`.
    visitors: RwLock<()>,
    /// NCCL takes one call at a time, apart from asking for errors and aborting.
    turn: Mutex<()>,
    /// Whoever takes one out must end it.
    pub registrations: Mutex<Vec<Registration>>,
    aborting: Mutex<Option<Aborting>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Registration {
    pub handle: usize,
    pub window: bool,
}

/// An abort whose thread has raised the flag, or is about to.
struct Aborting {
    /// Dropping it lets the thread go on and free the communicator.
    _hold: Sender<()>,
    freed: Receiver<()>,
}

impl Registration {
    /// # Safety
    ///
    /// It must be `raw`'s and not yet ended, and no other thread may be making calls on `raw`.
    pub unsafe fn end(self, raw: sys::ncclComm_t) {
        // SAFETY: the caller's promise.
        let code = unsafe {
            match self.window {
                true => sys::ncclCommWindowDeregister(raw, self.handle as _),
                false => sys::ncclCommDeregister(raw, self.handle as _),
            }
        };
        if let Err(error) = check("ncclCommDeregister", code.result()) {
            tracing::warn!(%error, "NCCL kept a registration");
        }
    }
}

/// Keeps the communicator from being freed.
pub(super) struct Visit<'a> {
    pub raw: sys::ncclComm_t,
    _visiting: RwLockReadGuard<'a, ()>,
}

/// The right to make calls on the communicator.
pub(super) struct Turn<'a> {
    pub visit: Visit<'a>,
    _held: MutexGuard<'a, ()>,
    _entered: Entered,
}

impl Comm {
    pub fn new(context: &Context, meter: &Arc<Meter>) -> Arc<Self> {
        Arc::new(Self {
            context: context.clone(),
            meter: Arc::clone(meter),
            raw: AtomicPtr::default(),
            ended: AtomicBool::new(false),
            visitors: RwLock::default(),
            turn: Mutex::default(),
            registrations: Mutex::default(),
            aborting: Mutex::default(),
        })
    }

    /// Blocks until every rank has arrived, or another thread aborts.
    pub fn join(self: &Arc<Self>, id: sys::ncclUniqueId, rank: i32, world: i32) -> Result<()> {
        let _entered = self.context.enter_relaxed()?;
        let _charged = self.meter.charge(NCCL);
        let _visiting = self.visitors.read().unwrap_or_else(PoisonError::into_inner);
        // NCCL writes here again when it has finished, perhaps from a thread of its own.
        let mut raw = ptr::null_mut();
        let slot = &raw mut raw;
        // In a group the handle comes at once and the waiting later, so an abort can reach it.
        let progress = grouped(|| {
            // SAFETY: the slot outlives the group, and NCCL has not started its thread yet.
            unsafe {
                _ = check("ncclCommInitRank", result::comm_init_rank(slot, world, id, rank))?;
                self.own(*slot);
            }
            Ok(())
        })?;
        // SAFETY: `_visiting` keeps the communicator.
        unsafe { self.settle("ncclCommInitRank", *slot, progress) }
    }

    /// Takes charge of a new communicator.
    pub fn own(self: &Arc<Self>, raw: sys::ncclComm_t) {
        self.raw.store(raw, Ordering::SeqCst);
        if self.ended.load(Ordering::SeqCst) {
            self.start_abort();
        }
    }

    /// Never blocks. `None` once the communicator has ended.
    #[inline]
    pub fn visit(&self) -> Option<Visit<'_>> {
        let visiting = self.visitors.try_read().ok()?;
        let raw = self.raw.load(Ordering::SeqCst);
        (!raw.is_null()).then_some(Visit { raw, _visiting: visiting })
    }

    #[inline]
    pub fn turn(&self) -> Result<Turn<'_>> {
        let _held = lock(&self.turn);
        Ok(Turn { visit: self.visit().ok_or_else(ended)?, _held, _entered: self.context.enter()? })
    }

    /// Waits until NCCL has finished a call that it left in progress.
    ///
    /// # Safety
    ///
    /// The caller must be visiting `raw`.
    #[inline]
    pub unsafe fn settle(
        &self,
        call: &'static str,
        raw: sys::ncclComm_t,
        mut progress: Progress,
    ) -> Result<()> {
        while progress == Progress::Working {
            if self.ended.load(Ordering::SeqCst) {
                return Err(ended());
            }
            std::thread::yield_now();
            // SAFETY: the caller's promise.
            progress = unsafe { state(call, raw) }?;
        }
        Ok(())
    }

    /// Flushes and frees the communicator. It blocks while a graph refers to it, and until the
    /// ranks on this machine have begun to end theirs.
    pub fn destroy(&self) -> Result<()> {
        let _inside = InsideNccl::enter();
        let _entered = self.context.enter_relaxed()?;
        let _charged = self.meter.charge(NCCL);
        let Ok(turn) = self.turn() else { return Ok(()) };
        let registrations = std::mem::take(&mut *lock(&self.registrations));
        // SAFETY: it is our turn.
        unsafe {
            registrations.into_iter().for_each(|registration| registration.end(turn.visit.raw));
            let progress = check("ncclCommFinalize", result::comm_finalize(turn.visit.raw))?;
            self.settle("ncclCommFinalize", turn.visit.raw, progress)?;
        }
        let raw = self.claim();
        drop(turn);
        let Some(raw) = raw else { return Ok(()) };
        drop(self.visitors.write());
        // SAFETY: we claimed it, and the last visitor has left.
        check("ncclCommDestroy", unsafe { result::comm_destroy(raw) }).map(drop)
    }

    /// Raises the abort flag, on a thread of its own, and frees nothing yet.
    pub fn interrupt(self: &Arc<Self>) {
        let mut aborting = lock(&self.aborting);
        let Some(address) = self.claim().map(|raw| raw as usize) else { return };
        let (comm, (_hold, held)) = (Arc::clone(self), mpsc::channel());
        let abort = move || comm.abort_claimed(address as _, &held);
        match timeout::in_background("ebbtide-abort", abort) {
            Ok(freed) => *aborting = Some(Aborting { _hold, freed }),
            Err(error) => tracing::error!(%error, "cannot abort a communicator"),
        }
    }

    /// Aborts, and reports when the communicator has been freed. `None` if there is nothing to
    /// wait for.
    pub fn start_abort(self: &Arc<Self>) -> Option<Receiver<()>> {
        self.interrupt();
        lock(&self.aborting).take().map(|aborting| aborting.freed)
    }

    fn abort_claimed(&self, raw: sys::ncclComm_t, held: &Receiver<()>) {
        let _inside = InsideNccl::enter();
        let _entered = self.context.enter_relaxed();
        let mut charged = None;
        let aborted = grouped(|| {
            // SAFETY: we claimed it, and nothing is freed until the group ends.
            let flagged = check("ncclCommAbort", unsafe { result::comm_abort(raw) });
            _ = held.recv();
            drop(self.visitors.write());
            charged = Some(self.meter.charge(NCCL));
            // NCCL does end a window itself, and only once its kernels have gone.
            let registrations = std::mem::take(&mut *lock(&self.registrations));
            for buffer in registrations.into_iter().filter(|registration| !registration.window) {
                // SAFETY: we claimed it, and the last visitor has left.
                unsafe { buffer.end(raw) };
            }
            flagged.map(drop)
        });
        if let Err(error) = aborted {
            tracing::warn!(%error, "NCCL did not free an aborted communicator");
        }
    }

    fn claim(&self) -> Option<sys::ncclComm_t> {
        self.ended.store(true, Ordering::SeqCst);
        Some(self.raw.swap(ptr::null_mut(), Ordering::SeqCst)).filter(|raw| !raw.is_null())
    }
}

/// The communicator's asynchronous state, with an error named after `call`.
///
/// # Safety
///
/// The caller must be visiting `raw`.
pub(super) unsafe fn state(call: &'static str, raw: sys::ncclComm_t) -> Result<Progress> {
    let mut state = sys::ncclResult_t::ncclSuccess;
    // SAFETY: the caller's promise.
    _ = check(call, unsafe { sys::ncclCommGetAsyncError(raw, &mut state) }.result())?;
    check(call, state.result())
}

#[cold]
fn ended() -> Error {
    Error::Unavailable("the communicator has been aborted or shut down".to_owned())
}
