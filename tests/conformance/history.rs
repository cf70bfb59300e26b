//! Snapshots, and the history that explains them.

use ebbtide::{Action, BlockState, HistoryOptions, Reduce, Result};

use crate::harness::{Bench, open};

suite!(Plan::ranks(1), [sim, host, cuda]: history_names_the_collective_that_withholds_a_block);
suite!(Plan::ranks(1), [sim, host, cuda]: history_is_bounded_and_can_be_turned_off);

fn history_names_the_collective_that_withholds_a_block(t: &Bench) -> Result<()> {
    let (runtime, a) = t.open()?;
    let comm = t.join_warm(&a, 1000)?;
    runtime.record_history(Some(HistoryOptions::new(100)));
    let _tag = ebbtide::tag("logits");
    let (y, line) = (a.alloc::<u32>(1000)?, line!());
    let (address, gate) = (y.address(), comm.stream().hold()?);
    drop(comm.all_reduce(&a, y, Reduce::Sum)?);

    let snapshot = runtime.snapshot();
    let blocks = || snapshot.segments.iter().flat_map(|segment| &segment.blocks);
    assert_eq!(blocks().map(|block| block.bytes).sum::<u64>(), snapshot.stats.reserved_bytes);
    let block = blocks().find(|block| block.address == address).unwrap();
    assert_eq!((block.state, block.requested_bytes), (BlockState::Pending, 4000));
    let (origin, holder) = (block.origin.as_ref().unwrap(), block.holders[0]);
    assert_eq!((origin.tag, origin.site.line()), ("logits", line));
    let collective = holder.collective.unwrap();
    assert_eq!((holder.stream, collective.operation), (comm.stream().id(), "all-reduce"));

    drop(gate);
    runtime.synchronize()?;
    let events = runtime.snapshot().events;
    assert!(events.is_sorted_by_key(|event| event.time));
    let ours = events.iter().filter(|event| event.address == address);
    assert_eq!(
        ours.map(|event| event.action).collect::<Vec<_>>(),
        [
            Action::PageCreated,
            Action::Alloc,
            Action::Collective(collective),
            Action::FreeRequested(Some(holder)),
            Action::FreeCompleted,
        ]
    );
    Ok(())
}

fn history_is_bounded_and_can_be_turned_off(t: &Bench) -> Result<()> {
    let (runtime, a) = open(t.builder().history(HistoryOptions::new(6).backtraces(true)))?;
    (1..=20).try_for_each(|bytes| a.alloc::<u8>(bytes).map(drop))?;
    let snapshot = runtime.snapshot();
    let sizes: Vec<u64> = snapshot.events.iter().map(|event| event.bytes).collect();
    assert_eq!(sizes, [19, 19, 19, 20, 20, 20]);
    assert_eq!(snapshot.overwritten_events, 3 * 18 + snapshot.stats.pages_created);
    assert!(snapshot.events[0].origin.as_ref().unwrap().backtrace.is_some());

    runtime.record_history(None);
    drop(a.alloc::<u8>(1)?);
    assert!(runtime.snapshot().events.is_empty());
    Ok(())
}
