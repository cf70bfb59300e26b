//! The start of an engine: its policy, and the addresses that all its buffers will lie in.

use std::ops::Range;
use std::sync::{Arc, mpsc};

use ebbtide_core::{Heap, Policy, Rounding};

use super::{Engine, State, StateLock};
use crate::backend::Backend;
use crate::locks::{Rank, Ranked, Unlocked};
use crate::{BackendKind, Error, Result, Settings, lock};

/// Addresses reserved for each byte of the device. Views need their own, and so does each pool.
const ADDRESSES_PER_BYTE: u64 = 16;
/// With less address space than this, a runtime's threads would fail to start.
const FEWEST_ADDRESSES: u64 = 256 << 20;

impl Engine {
    pub fn open(
        backend: Arc<dyn Backend>,
        backend_reason: String,
        settings: Settings,
    ) -> Result<Arc<Self>> {
        let device = backend.device();
        tracing::info!(backend = %device.backend, device = device.name, backend_reason, "opening");
        let policy = Policy {
            granularity: device.granularity,
            page_size: settings.page_size.map(|bytes| {
                bytes.min(device.total_bytes).max(1).next_multiple_of(device.granularity)
            }),
            limit: settings.limit.unwrap_or(u64::MAX).min(device.total_bytes),
            pending_budget: settings.pending_budget.unwrap_or(u64::MAX),
        };
        let addresses = reserve_addresses(&*backend, policy.limit)?;
        let (stop, stopped) = mpsc::channel();
        let engine = Arc::new(Self {
            state: StateLock::new(State::new(Heap::new(addresses.clone(), policy), settings.limit)),
            rounding: Rounding {
                multiple: settings.round_to,
                divisions: settings.roundup_power2_divisions,
            },
            communicators: Default::default(),
            any_failure: false.into(),
            backtraces: false.into(),
            pauses: Default::default(),
            hooks: Ranked::new(Rank::Leaf, Default::default()),
            wakers: Ranked::new(Rank::Leaf, Default::default()),
            discarded: Default::default(),
            _idle_release: stop,
            backend: Unlocked::new(backend),
            settings,
            addresses,
            backend_reason,
        });
        if let Some(period) = engine.settings.idle_release {
            Self::start_idle_release(&engine, period, stopped)?;
        }
        Ok(engine)
    }
}

/// Settles for fewer addresses where the process is short of them. The heap can hold `capacity`.
fn reserve_addresses(backend: &dyn Backend, capacity: u64) -> Result<Range<u64>> {
    // Ranks open at once, and each must see what the others have taken.
    static TURN: Ranked<()> = Ranked::new(Rank::Leaf, ());
    let _turn = lock(&TURN);
    let device = backend.device();
    let mut bytes = device.total_bytes.saturating_mul(ADDRESSES_PER_BYTE);
    // A simulated device's addresses are only numbers.
    if let Some(left) = addresses_left().filter(|_| device.backend != BackendKind::Sim) {
        let shortage = format!("`ulimit -v` leaves {} MiB of address space", left >> 20);
        if left < FEWEST_ADDRESSES {
            let message = format!("{shortage}; a runtime needs {} MiB", FEWEST_ADDRESSES >> 20);
            return Err(Error::Driver { call: "mmap", code: libc::ENOMEM, message });
        }
        // Threads, `malloc` and other runtimes need theirs, so over half is only for a full heap.
        let full = if capacity <= left - left / 8 { capacity } else { 0 };
        bytes = bytes.min(full.max(left / 2));
        if bytes < capacity {
            tracing::warn!("{shortage}, so this runtime can hold only {} MiB", bytes >> 20);
        }
    }
    let mut pages = (bytes / device.granularity).max(1);
    loop {
        let bytes = pages * device.granularity;
        match backend.reserve_addresses(bytes) {
            Ok(start) => return Ok(start..start + bytes),
            Err(error) if bytes <= device.total_bytes / 4 || pages == 1 => return Err(error),
            Err(_) => pages /= 2,
        }
    }
}

/// What `ulimit -v` still allows this process, if it is set.
fn addresses_left() -> Option<u64> {
    let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: 0 };
    // SAFETY: `limit` is valid for the call to write.
    unsafe { libc::getrlimit(libc::RLIMIT_AS, &mut limit) };
    if limit.rlim_cur == libc::RLIM_INFINITY {
        return None;
    }
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let size = status.lines().find_map(|line| line.strip_prefix("VmSize:"))?;
    Some(limit.rlim_cur.saturating_sub(crate::parse_size(size).ok()?))
}
