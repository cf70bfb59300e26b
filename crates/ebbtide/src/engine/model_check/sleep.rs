//! A pool that falls asleep while another thread uses it.

use super::{PAGE, both, explore};
use crate::{Buffer, Error, Pool, PoolOptions, Result, Sleep, Stream};

/// Gets a buffer of the pool's that another stream wrote. Returns how it fared, and what it keeps.
type Use = fn(&Pool, &Stream, Buffer<u8>) -> (Result<()>, Vec<Buffer<u8>>);

fn against_a_sleep(meanwhile: Use) {
    explore(move |runtime, sim| {
        let (a, b) = (runtime.stream()?, runtime.stream()?);
        let pool = runtime.pool(PoolOptions::new("weights"))?;
        let mut x = pool.alloc(&a, PAGE)?;
        a.fill(&mut x, 1)?;
        let (slept, (used, mut kept)) =
            both(|| pool.sleep(Sleep::Offload), || meanwhile(&pool, &b, x));
        for outcome in [&slept, &used] {
            assert!(matches!(outcome, Ok(()) | Err(Error::Unavailable(_))), "{outcome:?}");
        }
        assert!(slept.is_ok() || used.is_ok(), "each refused the other");
        assert_eq!(pool.stats().asleep, slept.is_ok());
        assert!(slept.is_err() || sim.physical_bytes() == 0, "a sleeping pool holds memory");
        runtime.check_invariants().unwrap();

        pool.wake()?;
        kept.iter_mut().try_for_each(|buffer| a.fill(buffer, 3))
    });
}

#[test]
fn an_allocation_comes_wholly_before_a_sleep_or_is_refused() {
    against_a_sleep(|pool, b, x| match pool.alloc(b, 2 * PAGE) {
        Ok(new) => (Ok(()), vec![x, new]),
        Err(error) => (Err(error), vec![x]),
    });
}

#[test]
fn an_access_comes_wholly_before_a_sleep_or_is_refused() {
    against_a_sleep(|_, b, mut x| (b.fill(&mut x, 2), vec![x]));
}

#[test]
fn a_buffer_can_be_dropped_while_its_pool_falls_asleep() {
    against_a_sleep(|_, b, mut x| {
        let filled = b.fill(&mut x, 2);
        drop(x);
        (filled, Vec::new())
    });
}
