//! Real NCCL ranks: the transport, stuck calls, splitting, and peers that are not ebbtide.

use std::thread;
use std::time::Duration;

use ebbtide::cudarc::nccl::{self, ReduceOp};
use ebbtide::{
    CommId, Communicator, Error, FailureCause, PoolOptions, Reduce, Registration, Runtime,
};

use crate::processes::{in_processes, uses_p2p};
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
        let runtime = process.open()?;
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
fn a_split_reorders_ranks() -> Outcome {
    in_processes(2, &[], |process| {
        let runtime = process.open()?;
        let (stream, comm) = (runtime.stream()?, process.join(&runtime, "id")?);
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

#[test]
#[ignore = "needs a GPU"]
fn the_ranks_use_the_transport_that_the_tests_were_asked_for() -> Outcome {
    let folder = tempfile::tempdir()?;
    let log = folder.path().join("nccl.%p");
    let variables = [("NCCL_DEBUG", "INFO".as_ref()), ("NCCL_DEBUG_FILE", log.as_os_str())];
    in_processes(2, &variables, |process| {
        let runtime = process.open()?;
        let comm = process.join(&runtime, "id")?;
        assert_eq!(count_ranks(&runtime, &comm)?, 2);
        comm.shutdown()?;
        let log = std::env::var("NCCL_DEBUG_FILE")?.replace("%p", &std::process::id().to_string());
        let log = std::fs::read_to_string(log)?;
        assert_eq!(log.contains("via NET/Socket"), !uses_p2p());
        // GPUs that cannot reach each other go through shared memory.
        assert_eq!(log.contains("via P2P") || log.contains("via SHM"), uses_p2p());
        Ok(())
    })
}

/// Ranks 0 and 1 are ebbtide's, and rank 2 calls NCCL itself. Either kind may make the id.
#[test]
#[ignore = "needs a GPU"]
fn a_peer_that_is_not_ebbtide_can_join() -> Outcome {
    in_processes(3, &[], |process| {
        let runtime = process.open()?;
        ebbtide::cuda::load(ebbtide::cuda::Library::Nccl)?;
        let nccl_failed = |error| format!("{error:?}");
        for (name, maker) in [("ours", 0), ("theirs", 2)] {
            if process.rank == maker {
                let theirs = || nccl::Id::new().map(|id| id.internal().map(|byte| byte as u8));
                let id = match maker {
                    0 => CommId::new(&runtime)?.to_bytes(),
                    _ => theirs().map_err(nccl_failed)?,
                };
                process.post(name, &id)?;
            }
            let id: [u8; 128] = process.fetch(name)?[..].try_into()?;
            if process.rank < 2 {
                let comm = Communicator::join(&runtime, CommId::from_bytes(id), process.rank, 3)?;
                assert_eq!(count_ranks(&runtime, &comm)?, 3);
                process.meet(&format!("{name}-done"))?;
                comm.abort();
                continue;
            }
            let stream = runtime.cuda_context()?.new_stream()?;
            let id = nccl::Id::uninit(id.map(|byte| byte as _));
            let comm = nccl::Comm::from_rank(stream.clone(), 2, 3, id).map_err(nccl_failed)?;
            let mut ones = stream.clone_htod(&[1u32; 256])?;
            comm.all_reduce_in_place(&mut ones, &ReduceOp::Sum).map_err(nccl_failed)?;
            assert_eq!(stream.clone_dtoh(&ones)?, [3; 256]);
            process.meet(&format!("{name}-done"))?;
        }
        Ok(())
    })
}

#[test]
#[ignore = "needs a GPU"]
fn where_nccl_would_register_pages_only_a_registered_pool_can_be_captured() -> Outcome {
    in_processes(2, &[("NCCL_GRAPH_REGISTER", "1".as_ref())], |process| {
        let runtime = process.open()?;
        let (stream, comm) = (runtime.stream()?, process.join(&runtime, "id")?);
        let pool = runtime.pool(PoolOptions::new("fixed").registered(2 * MIB))?;
        comm.register(&pool, Registration::Buffers)?;
        let (mut movable, mut fixed) = (stream.alloc::<u32>(256)?, pool.alloc(&stream, 256)?);
        comm.all_reduce(&stream, &mut fixed, Reduce::Sum)?.synchronize()?;

        let capture = |data| {
            let reduce = || comm.all_reduce(&stream, data, Reduce::Sum).map(drop);
            stream.capture(&runtime.graph_pool(), reduce)
        };
        assert!(capture(&mut movable).unwrap_err().to_string().contains("NCCL_GRAPH_REGISTER=0"));
        let (graph, ()) = capture(&mut fixed)?;
        stream.fill(&mut fixed, 1)?;
        graph.launch(&stream)?;
        assert_eq!(stream.read(&fixed)?, [2; 256]);
        drop(graph);
        Ok(comm.shutdown()?)
    })
}

#[test]
fn nccl_is_told_from_the_start_not_to_register_captured_buffers() -> Outcome {
    assert_eq!(std::env::var("NCCL_GRAPH_REGISTER")?, "0");
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn an_average_over_one_rank_keeps_its_last_elements() -> Outcome {
    in_processes(1, &[], |process| {
        let runtime = process.open()?;
        let (stream, comm) = (runtime.stream()?, process.join(&runtime, "id")?);
        let (x, y) = (stream.upload(&[3f32; 262_145])?, stream.upload(&[0f32; 262_145])?);
        let y = comm.all_reduce_into(&stream, &x, y, Reduce::Average)?.synchronize()?;
        assert!(stream.read(&y)?.iter().all(|&value| value == 3.0));
        Ok(())
    })
}
