//! A [`Link`] over NCCL. cudarc's safe `Comm` has no abort, no errors after launch and no `Send`.

mod calls;
mod comm;

use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;
use std::time::Duration;

use cudarc::nccl::{result, sys};

use self::calls::{check, failure, grouped, issue};
use self::comm::Comm;
use super::context::Context;
use super::patience::within;
use super::public::Library;
use super::{Meter, loader};
use crate::account::books::NCCL;
use crate::backend::{Call, Link, Opaque, RawStream};
use crate::{CommId, Error, Result};

/// How long an abort waits for NCCL to free the communicator. The work ends sooner than that.
const FREEING: Duration = Duration::from_secs(3);
const SPLIT_NO_COLOR: i32 = -1;
const WINDOW_SYMMETRIC: i32 = 1;

pub(super) fn new_id(context: &Context) -> Result<CommId> {
    loader::load(Library::Nccl)?;
    let _entered = context.enter_relaxed()?;
    let id = result::get_uniqueid().map_err(|error| failure("ncclGetUniqueId", error.0))?;
    Ok(CommId::from_bytes(bytemuck::cast(id.internal)))
}

pub(super) struct NcclLink {
    comm: Arc<Comm>,
    rank: usize,
}

impl NcclLink {
    pub fn join(
        context: &Context,
        meter: &Arc<Meter>,
        id: &CommId,
        rank: usize,
        world: usize,
        patience: Duration,
    ) -> Result<Arc<dyn Link>> {
        loader::load(Library::Nccl)?;
        let ranks = i32::try_from(world)
            .map_err(|_| Error::InvalidArgument(format!("NCCL cannot join {world} ranks")))?;
        let id = sys::ncclUniqueId { internal: bytemuck::cast(id.to_bytes()) };
        let comm = Comm::new(context, meter);
        let link = Self { comm: Arc::clone(&comm), rank };
        within("joining", patience, move || comm.join(id, rank as i32, ranks))
            .inspect_err(|_| link.abort())?;
        Ok(Arc::new(link))
    }
}

impl Link for NcclLink {
    fn submit(&self, stream: RawStream, calls: &[Call]) -> Result<()> {
        let mut turn = self.comm.turn()?;
        let raw = turn.visit.raw;
        let _charged = turn.seen.has_news(calls).then(|| self.comm.meter.charge(NCCL));
        // SAFETY: it is our turn, and the runtime has checked the ranges and keeps them mapped.
        unsafe {
            let progress = match calls {
                [call] => issue(raw, stream, call)?,
                _ => grouped(|| (calls.iter()).try_for_each(|c| issue(raw, stream, c).map(drop)))?,
            };
            self.comm.settle("ncclGroupEnd", raw, progress)
        }
    }

    fn fault(&self) -> Option<String> {
        let visit = self.comm.visit()?;
        // SAFETY: we are visiting.
        match unsafe { comm::state("NCCL", visit.raw) }.err()? {
            Error::Driver { message, .. } => Some(format!("NCCL reports: {message}")),
            other => Some(other.to_string()),
        }
    }

    fn abort(&self) {
        if let Some(freed) = self.comm.start_abort() {
            _ = freed.recv_timeout(FREEING);
        }
    }

    fn close(&self, patience: Duration) -> Result<()> {
        let comm = Arc::clone(&self.comm);
        within("shutdown", patience, move || comm.destroy()).inspect_err(|_| self.abort())
    }

    fn split(&self, members: &[usize], patience: Duration) -> Result<Option<Arc<dyn Link>>> {
        let rank = members.iter().position(|&member| member == self.rank);
        // Groups do not overlap, so the first member tells them apart.
        let color = rank.map_or(SPLIT_NO_COLOR, |_| members[0] as i32);
        let parent = Arc::clone(&self.comm);
        let child = Comm::new(&parent.context, &parent.meter);
        let link = Self { comm: Arc::clone(&child), rank: rank.unwrap_or(0) };
        let key = link.rank as i32;
        within("splitting", patience, move || {
            let turn = parent.turn()?;
            let _charged = parent.meter.charge(NCCL);
            let mut made = ptr::null_mut();
            let (raw, slot) = (turn.visit.raw, &raw mut made);
            // SAFETY: it is our turn, and NCCL has finished with the slot once the call settles.
            unsafe {
                let code = sys::ncclCommSplit(raw, color, key, slot, ptr::null_mut());
                let split = check("ncclCommSplit", code.result())
                    .and_then(|progress| parent.settle("ncclCommSplit", raw, progress));
                child.own(*slot);
                split
            }
        })
        // Nothing else brings back a thread that is waiting for a peer.
        .inspect_err(|_| self.abort())?;
        Ok(rank.map(|_| Arc::new(link) as _))
    }

    fn register(&self, address: u64, bytes: u64, window: bool) -> Result<Opaque> {
        let library = loader::load(Library::Nccl)?;
        if window && library.handle.address(c"ncclCommWindowRegister").is_none() {
            return Err(Error::Unsupported(format!(
                "windows need NCCL 2.27 or later, and this is {}",
                library.version
            )));
        }
        let turn = self.comm.turn()?;
        let _charged = self.comm.meter.charge(NCCL);
        let (raw, memory, bytes) = (turn.visit.raw, address as _, bytes as usize);
        let mut handle: *mut c_void = ptr::null_mut();
        let slot = &raw mut handle;
        // SAFETY: it is our turn, and the runtime keeps the page mapped while it is registered.
        unsafe {
            let (call, code) = if window {
                let flags = WINDOW_SYMMETRIC;
                let code = sys::ncclCommWindowRegister(raw, memory, bytes, slot.cast(), flags);
                ("ncclCommWindowRegister", code)
            } else {
                ("ncclCommRegister", sys::ncclCommRegister(raw, memory, bytes, slot))
            };
            self.comm.settle(call, raw, check(call, code.result())?)?;
        }
        Ok(Box::new(Registration { comm: Arc::clone(&self.comm), handle: handle as usize, window }))
    }

    fn nccl_handle(&self) -> Option<u64> {
        self.comm.visit().map(|visit| visit.raw as u64)
    }
}

impl Drop for NcclLink {
    fn drop(&mut self) {
        self.comm.start_abort();
    }
}

struct Registration {
    comm: Arc<Comm>,
    /// Zero where NCCL chose not to register.
    handle: usize,
    window: bool,
}

impl Drop for Registration {
    fn drop(&mut self) {
        // A communicator that has ended took its registrations with it.
        let (1.., Ok(turn)) = (self.handle, self.comm.turn()) else {
            return;
        };
        // SAFETY: it is our turn, and the handle is this communicator's.
        let code = unsafe {
            if self.window {
                sys::ncclCommWindowDeregister(turn.visit.raw, self.handle as _)
            } else {
                sys::ncclCommDeregister(turn.visit.raw, self.handle as _)
            }
        };
        if let Err(error) = check("ncclCommDeregister", code.result()) {
            tracing::warn!(%error, "NCCL kept a registration");
        }
    }
}
