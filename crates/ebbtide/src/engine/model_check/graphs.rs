//! Launches and captures against other threads.

use super::{PAGE, both, explore, unless_captured, written};
use crate::Error;

#[test]
fn a_launch_with_no_buffers_stays_out_of_a_capture_that_begins() {
    explore(|runtime, sim| {
        let (a, b, pool) = (runtime.stream()?, runtime.stream()?, runtime.graph_pool());
        let scratch = || a.fill(&mut a.alloc::<u8>(PAGE)?, 1);
        let (graph, ()) = a.capture(&runtime.graph_pool(), scratch)?;
        let (_, captured) = both(
            || unless_captured(graph.launch(&a)),
            || unless_captured(a.capture(&pool, scratch)),
        );
        // If the new graph had the launch, these would race for the old one's scratch.
        graph.launch(&a)?;
        captured.iter().try_for_each(|(graph, ())| graph.launch(&b))?;
        assert_eq!(sim.violations(), []);
        Ok(())
    });
}

#[test]
fn a_launch_and_an_access_to_its_buffer_take_turns() {
    explore(|runtime, sim| {
        let (a, b) = (runtime.stream()?, runtime.stream()?);
        let (mut x, mut copy) = (written(&a, 1).unwrap(), written(&b, 1).unwrap());
        let (graph, ()) = a.capture(&runtime.graph_pool(), || a.fill(&mut x, 2))?;
        let (launched, accessed) = both(
            || (0..2).try_for_each(|_| graph.launch(&a)),
            || b.copy(&x, &mut copy).and_then(|()| b.fill(&mut x, 3)),
        );
        // Either may give up on the other, if a busy machine makes it wait long enough.
        for outcome in [&launched, &accessed] {
            assert!(matches!(outcome, Ok(()) | Err(Error::Unavailable(_))), "{outcome:?}");
        }
        assert_eq!(sim.violations(), []);
        launched.or(accessed)
    });
}

#[test]
fn a_fence_is_never_recorded_in_a_capture_that_begins_and_ends() {
    explore(|runtime, sim| {
        let (a, b, pool) = (runtime.stream()?, runtime.stream()?, runtime.graph_pool());
        let mut x = written(&a, 1).unwrap();
        both(
            || unless_captured(b.wait_for(&a)),
            || unless_captured(a.capture(&pool, || a.alloc::<u8>(1).map(drop))),
        );
        // A fence that never fires must not stand for the first write.
        b.fill(&mut x, 2)?;
        assert_eq!(sim.violations(), []);
        Ok(())
    });
}

#[test]
fn a_wait_is_never_queued_in_a_capture_that_begins() {
    explore(|runtime, sim| {
        let (a, b, pool) = (runtime.stream()?, runtime.stream()?, runtime.graph_pool());
        let mut x = written(&b, 1).unwrap();
        both(
            || unless_captured(a.fill(&mut x, 2)),
            || unless_captured(a.capture(&pool, || a.alloc::<u8>(1).map(drop))),
        );
        a.fill(&mut x, 3)?;
        assert_eq!(sim.violations(), []);
        Ok(())
    });
}
