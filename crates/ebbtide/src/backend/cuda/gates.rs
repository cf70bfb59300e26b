//! Holding a stream: it waits for a counter in host memory to reach a value.
//!
//! A blocked host callback would stall every other stream's callbacks, NCCL's among them, and a
//! spinning kernel would need a module and take an SM.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};

use cudarc::driver::sys;

use super::context::{Context, driver};
use super::lock;
use super::pinned::Pinned;
use crate::Result;
use crate::backend::{Opaque, RawStream};

const COUNTERS_AT_A_TIME: usize = 1024;

pub(super) struct Gates {
    context: Context,
    /// Counters only rise, so one can be used again before its last stream has looked at it.
    idle: Mutex<Vec<usize>>,
    memory: Mutex<Pinned>,
}

struct Gate {
    gates: Arc<Gates>,
    address: usize,
}

impl Gates {
    pub fn new(context: &Context) -> Arc<Self> {
        Arc::new(Self {
            context: context.clone(),
            idle: Mutex::default(),
            memory: Mutex::new(Pinned::new(context)),
        })
    }

    pub fn hold(self: &Arc<Self>, stream: RawStream) -> Result<Opaque> {
        let _entered = self.context.enter_relaxed()?;
        let gate = Gate { address: self.take_counter()?, gates: Arc::clone(self) };
        let open = gate.counter().load(Ordering::Relaxed).wrapping_add(1);
        let at_least = sys::CUstreamWaitValue_flags::CU_STREAM_WAIT_VALUE_GEQ as u32;
        // SAFETY: the counter is mapped on the device, and is not freed under a waiting stream.
        unsafe {
            driver!(cuStreamWaitValue32_v2(stream.cuda(), gate.address as u64, open, at_least))
        }?;
        Ok(Box::new(gate))
    }

    fn take_counter(&self) -> Result<usize> {
        if let Some(address) = lock(&self.idle).pop() {
            return Ok(address);
        }
        let bytes = COUNTERS_AT_A_TIME * size_of::<u32>();
        let mut memory = Pinned::new(&self.context);
        let first = memory.allocate(bytes)?;
        // SAFETY: the memory is new, and that long.
        unsafe { std::ptr::write_bytes(first as *mut u8, 0, bytes) };
        lock(&self.memory).absorb(memory);
        lock(&self.idle).extend((first..first + bytes).step_by(size_of::<u32>()).skip(1));
        Ok(first)
    }
}

impl Gate {
    fn counter(&self) -> &AtomicU32 {
        // SAFETY: the counter is aligned and initialised, `self.gates` keeps it, and the device
        // only reads it.
        unsafe { AtomicU32::from_ptr(self.address as _) }
    }
}

impl Drop for Gate {
    fn drop(&mut self) {
        self.counter().fetch_add(1, Ordering::SeqCst);
        lock(&self.gates.idle).push(self.address);
    }
}
