//! Every GPU from one process: a runtime and a thread for each. With no GPU, two ranks on the CPU.

use ebbtide::{BackendKind, CommId, Communicator, Reduce, Runtime};

fn main() -> anyhow::Result<()> {
    let runtimes: Vec<Runtime> = match ebbtide::cuda::why_no_gpu()? {
        None => (0..ebbtide::cuda::device_count()?)
            .map(|gpu| Runtime::builder().backend(BackendKind::Cuda).device(gpu).open())
            .collect::<Result<_, _>>()?,
        Some(_) => (0..2)
            .map(|_| Runtime::builder().backend(BackendKind::Host).open())
            .collect::<Result<_, _>>()?,
    };
    let (id, world) = (CommId::new(&runtimes[0])?, runtimes.len());

    // Joining waits for every rank, so each needs a thread of its own.
    std::thread::scope(|scope| {
        let ranks: Vec<_> = (runtimes.iter().enumerate())
            .map(|(rank, runtime)| scope.spawn(move || run_rank(runtime, id, rank, world)))
            .collect();
        ranks.into_iter().try_for_each(|rank| rank.join().expect("a rank panicked"))
    })
}

fn run_rank(runtime: &Runtime, id: CommId, rank: usize, world: usize) -> anyhow::Result<()> {
    let comm = Communicator::join(runtime, id, rank, world)?;
    let stream = runtime.stream()?;

    let mine = stream.upload(&[rank as u32 + 1; 4])?;
    let sum = comm.all_reduce(&stream, mine, Reduce::Sum)?.synchronize()?;
    let sum = stream.read(&sum)?;
    assert_eq!(sum, [(1..=world as u32).sum::<u32>(); 4]);
    println!("rank {rank} of {world} on {}: {sum:?}", runtime.device().name);
    Ok(comm.shutdown()?)
}

#[test]
fn runs() -> anyhow::Result<()> {
    main()
}
