//! What an allocator reserves for a workload, pass by pass. It reads no clock, so tests can pin it.

use anyhow::{Result, bail};

use crate::Workload;
use crate::allocators::Allocator;

/// The peak of reserved over the peak of live bytes, after each of `passes` passes.
pub fn reserved_over_live<A: Allocator>(
    workload: &Workload,
    allocator: A,
    passes: usize,
) -> Result<Vec<f64>> {
    let [script] = &workload.scripts[..] else {
        bail!("the peak of {} depends on how its threads are scheduled", workload.name);
    };
    let mut slots: Vec<_> = (0..script.slots).map(|_| A::Slot::default()).collect();
    // SAFETY: the setup, whole passes and the teardown are played in that order, up to an error.
    let mut play = |operations| unsafe { allocator.play(operations, &mut slots) };

    play(&script.setup)?;
    let mut ratios = Vec::new();
    for _ in 0..passes {
        play(&script.pass)?;
        allocator.synchronize()?;
        ratios.push(allocator.reserved()?.peak as f64 / script.peak_live_bytes as f64);
    }
    play(&script.teardown)?;
    allocator.close()?;
    Ok(ratios)
}
