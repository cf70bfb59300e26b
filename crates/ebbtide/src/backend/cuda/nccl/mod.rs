//! A [`Link`] over NCCL. cudarc's safe `Comm` has no abort, no errors after launch and no `Send`.

mod calls;
mod comm;
mod graph_registration;
mod id;

use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use cudarc::nccl::sys;

use self::calls::{check, grouped, issue};
use self::comm::{Comm, Registration};
pub(super) use self::id::new_id;
use super::context::{Context, during};
use super::public::Library;
use super::timeout::{timed_out, within};
use super::{Meter, loader, lock};
use crate::backend::books::NCCL;
use crate::backend::{Call, Joined, Link, Opaque, RawStream};
use crate::notices::tcp::Joining;
use crate::{CommId, Error, Result};

/// How long an abort waits for NCCL to free the communicator. The work ends sooner than that.
const FREEING: Duration = Duration::from_secs(3);
const SPLIT_NO_COLOR: i32 = -1;
const WINDOW_SYMMETRIC: i32 = 1;
/// Earlier versions' window kernels never look at the abort flag.
const ABORTABLE_WINDOWS: [u32; 3] = [2, 29, 7];
/// The first version with fp8, and the first generation of GPU on which it reduces it.
const FP8_VERSION: [u32; 3] = [2, 24, 0];
const FP8_GENERATION: i32 = 9;

fn is_before(version: &str, first: [u32; 3]) -> bool {
    version.split('.').map_while(|part| part.parse::<u32>().ok()).lt(first)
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
        timeout: Duration,
    ) -> Result<Joined> {
        loader::load(Library::Nccl)?;
        let ranks = i32::try_from(world)
            .map_err(|_| Error::InvalidArgument(format!("NCCL cannot join {world} ranks")))?;
        let began = Instant::now();
        let unreachable = |error| id::unreachable(error, timeout);
        let joining = id::invitation(id, world).map(|to| to.accept(rank, world, timeout));
        let joining = joining.transpose().map_err(unreachable)?;

        let id = sys::ncclUniqueId { internal: bytemuck::cast(id.to_bytes()) };
        let comm = Comm::new(context, meter);
        let link = Self { comm: Arc::clone(&comm), rank };
        let join = move || comm.join(id, rank as i32, ranks);
        let joined = match within("joining", timeout.saturating_sub(began.elapsed()), join) {
            Ok(()) => joining.map(Joining::finish).transpose().map_err(unreachable),
            Err(Error::Timeout { what, .. }) => Err(timed_out(what, timeout)),
            Err(error) => Err(error),
        };
        let wires = joined.inspect_err(|_| link.abort())?;
        Ok(Joined { link: Arc::new(link), wires })
    }
}

impl Link for NcclLink {
    fn submit(&self, stream: RawStream, calls: &[Call], new: bool) -> Result<()> {
        let turn = self.comm.turn()?;
        let raw = turn.visit.raw;
        let _charged = new.then(|| self.comm.meter.charge(NCCL));
        // SAFETY: it is our turn, and the runtime has checked the ranges and keeps them mapped.
        unsafe {
            let progress = match calls {
                [call] => issue(raw, stream, call)?,
                _ => grouped(|| (calls.iter()).try_for_each(|c| issue(raw, stream, c).map(drop)))?,
            };
            self.comm.settle("ncclGroupEnd", raw, progress)
        }
    }

    fn check_reduces_fp8(&self) -> Result<()> {
        let version = &loader::load(Library::Nccl)?.version;
        let capability = self.comm.context.cudarc().compute_capability();
        let (major, minor) = capability.map_err(during("cuDeviceGetAttribute"))?;
        if major >= FP8_GENERATION && !is_before(version, FP8_VERSION) {
            return Ok(());
        }
        Err(Error::Unsupported(format!(
            "reducing fp8 needs NCCL 2.24 and compute capability 9.0, and this rank has NCCL \
             {version} and {major}.{minor}; reduce in a wider type"
        )))
    }

    fn fault(&self) -> Option<String> {
        let visit = self.comm.visit()?;
        // SAFETY: we are visiting.
        match unsafe { comm::state("NCCL", visit.raw) }.err()? {
            Error::Driver { message, .. } => Some(format!("NCCL reports: {message}")),
            other => Some(other.to_string()),
        }
    }

    fn interrupt(&self) {
        self.comm.interrupt();
    }

    fn abort(&self) {
        if let Some(freed) = self.comm.start_abort() {
            _ = freed.recv_timeout(FREEING);
        }
    }

    fn close(&self, timeout: Duration) -> Result<()> {
        let comm = Arc::clone(&self.comm);
        within("shutdown", timeout, move || comm.destroy()).inspect_err(|_| self.abort())
    }

    fn split(&self, members: &[usize], timeout: Duration) -> Result<Option<Arc<dyn Link>>> {
        let rank = members.iter().position(|&member| member == self.rank);
        // Groups do not overlap, so the first member tells them apart.
        let color = rank.map_or(SPLIT_NO_COLOR, |_| members[0] as i32);
        let parent = Arc::clone(&self.comm);
        let child = Comm::new(&parent.context, &parent.meter);
        let link = Self { comm: Arc::clone(&child), rank: rank.unwrap_or(0) };
        let key = link.rank as i32;
        within("splitting", timeout, move || {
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
        })?;
        Ok(rank.map(|_| Arc::new(link) as _))
    }

    fn register(&self, address: u64, bytes: u64, window: bool) -> Result<Opaque> {
        let library = loader::load(Library::Nccl)?;
        if window && is_before(&library.version, ABORTABLE_WINDOWS) {
            return Err(Error::Unsupported(format!(
                "windows need NCCL 2.29.7 or later, since before that a collective on one cannot \
                 be aborted, and this is {}; use `Registration::Buffers`",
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
        let registration = Registration { handle: handle as usize, window };
        // NCCL gives no handle where it chose not to register.
        lock(&self.comm.registrations).extend((!handle.is_null()).then_some(registration));
        Ok(Box::new(Registered { comm: Arc::clone(&self.comm), registration }))
    }

    fn registers_in_captures(&self) -> bool {
        graph_registration::is_on()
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

struct Registered {
    comm: Arc<Comm>,
    registration: Registration,
}

impl Drop for Registered {
    fn drop(&mut self) {
        // Once the communicator is ending, that ends what is still listed.
        if self.comm.visit().is_none() {
            return;
        }
        let (Ok(_relaxed), Ok(turn)) = (self.comm.context.enter_relaxed(), self.comm.turn()) else {
            return;
        };
        let _charged = self.comm.meter.charge(NCCL);
        let mut listed = lock(&self.comm.registrations);
        if let Some(place) = listed.iter().position(|&known| known == self.registration) {
            listed.swap_remove(place);
            drop(listed);
            // SAFETY: it is our turn, and we took it off this communicator's list.
            unsafe { self.registration.end(turn.visit.raw) };
        }
    }
}
