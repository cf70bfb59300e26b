//! Real NCCL ranks: ending calls that are stuck, splitting, and registered pools.

use std::thread;
use std::time::Duration;

use ebbtide::{
    CommId, Communicator, Error, FailureCause, PoolOptions, Reduce, Registration, Runtime,
};

use crate::processes::in_processes;
use crate::{MIB, Outcome, on_gpu};

fn cause<T>(outcome: ebbtide::Result<T>) -> FailureCause {
    match outcome {
        Err(Error::Collective(failure)) => failure.cause,
        Err(other) => panic!("not a collective's error: {other}"),
        Ok(_) => panic!("the call succeeded"),
    }
}

fn count_ranks(runtime: &Runtime, comm: &Communicator) -> ebbtide::Result<u32> {
    let stream = runtime.stream()?;
    let ones = stream.upload(&[1u32; 256])?;
    let sums = comm.all_reduce(&stream, ones, Reduce::Sum)?.synchronize()?;
    Ok(stream.read(&sums)?[255])
}

#[test]
#[ignore = "needs a GPU"]
fn a_join_that_a_rank_never_reaches_ends_and_the_next_one_works() -> Outcome {
    in_processes(1, &[], |process| {
        let runtime = on_gpu().open()?;
        let hasty = on_gpu().set("join_deadline", "2s").open()?;
        let lonely = Communicator::join(&hasty, CommId::new(&hasty)?, 0, 2);
        assert_eq!(cause(lonely), FailureCause::Deadline(Duration::from_secs(2)));
        assert_eq!(count_ranks(&runtime, &process.join(&runtime, "id")?)?, 1);
        Ok(())
    })
}

/// NCCL connects the ranks inside the first collective, so without its peer that call is stuck.
#[test]
#[ignore = "needs a GPU"]
fn an_abort_frees_a_thread_that_is_stuck_inside_nccl() -> Outcome {
    in_processes(2, &[], |process| {
        let runtime = on_gpu().open()?;
        let comm = process.join(&runtime, "first")?;
        if process.rank == 0 {
            let stuck = thread::scope(|scope| {
                scope.spawn(|| {
                    thread::sleep(Duration::from_millis(500));
                    comm.abort();
                });
                count_ranks(&runtime, &comm)
            });
            assert_eq!(cause(stuck), FailureCause::Aborted);
        }
        process.meet("aborted")?;
        comm.abort();

        let comm = process.join(&runtime, "second")?;
        assert_eq!(count_ranks(&runtime, &comm)?, 2);
        Ok(comm.shutdown()?)
    })
}

#[test]
#[ignore = "needs a GPU"]
fn registered_pools_reduce_correctly_and_a_split_reorders_ranks() -> Outcome {
    in_processes(2, &[], |process| {
        let runtime = on_gpu().open()?;
        let (stream, comm) = (runtime.stream()?, process.join(&runtime, "id")?);
        for how in [Registration::Buffers, Registration::Window] {
            let pool = runtime.pool(PoolOptions::new(format!("{how:?}")).registered(32 * MIB))?;
            comm.register(&pool, how)?;
            let (mut x, y) = (pool.alloc(&stream, 1 << 20)?, pool.alloc(&stream, 1 << 20)?);
            stream.fill(&mut x, 1.5f32)?;
            let y = comm.all_reduce_into(&stream, &x, y, Reduce::Sum)?.synchronize()?;
            let sum = 1.5 * process.world as f32;
            assert!(stream.read(&y)?.iter().all(|&value| value == sum), "{how:?}");
        }

        let last = process.world - 1;
        let reversed = comm.split(Some(0), (last - process.rank).try_into()?)?.ok_or("left out")?;
        assert_eq!(reversed.rank(), last - process.rank);
        let mine = stream.upload(&[process.rank as u8])?;
        let roots = reversed.broadcast(&stream, mine, 0)?.synchronize()?;
        assert_eq!(stream.read(&roots)?, [last as u8]);
        reversed.shutdown()?;
        Ok(comm.shutdown()?)
    })
}
