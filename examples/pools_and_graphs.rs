//! A server's memory in small: weights in a pool that can sleep, a KV cache sized by the budget,
//! and decode steps captured as graphs that share one pool. Runs with or without a GPU.

use ebbtide::{CommId, Communicator, Error, PoolOptions, Reduce, Runtime, Sleep};

const HIDDEN: usize = 4096;
const BATCHES: [usize; 3] = [64, 8, 1];

fn main() -> anyhow::Result<()> {
    let runtime = Runtime::builder().limit("256MiB").open()?;
    let stream = runtime.stream()?;
    let comm = Communicator::join(&runtime, CommId::new(&runtime)?, 0, 1)?;
    comm.warm_up()?;

    let weights_pool = runtime.pool(PoolOptions::new("weights"))?;
    let mut weights = weights_pool.alloc::<f32>(&stream, BATCHES[0] * HIDDEN)?;
    stream.fill(&mut weights, 0.5)?;
    let mut output = stream.alloc::<f32>(weights.len())?;

    // Largest first, so that the smaller graphs fit in the memory that it leaves.
    let graph_pool = runtime.graph_pool();
    let mut graphs = Vec::new();
    for batch in BATCHES {
        let len = batch * HIDDEN;
        let (graph, ()) = stream.capture(&graph_pool, || {
            let mut y = stream.alloc::<f32>(len)?;
            stream.copy(&weights.slice(..len)?, &mut y)?; // stands for the layer's GEMM
            let y = comm.all_reduce(&stream, y, Reduce::Sum)?.wait(&stream)?;
            stream.copy(&y, &mut output.slice_mut(..len)?)
        })?;
        graphs.push(graph);
    }

    let cache_bytes = runtime.budget()?.bytes / 2;
    let cache_pool = runtime.pool(PoolOptions::new("KV cache").cap(cache_bytes))?;
    match cache_pool.alloc::<u8>(&stream, 2 * cache_bytes as usize) {
        Err(Error::OutOfMemory(report)) => println!("refused, and nothing is lost:\n{report}\n"),
        other => anyhow::bail!("the cap did not hold: {other:?}"),
    }
    let _cache = cache_pool.alloc::<u8>(&stream, cache_bytes as usize / 2)?;

    // Lend the device to someone else for a while. Addresses stay, so the graphs stay valid.
    weights_pool.sleep(Sleep::Offload)?;
    cache_pool.sleep(Sleep::Discard)?;
    println!("asleep:\n{}", runtime.account()?);
    weights_pool.wake()?;
    cache_pool.wake()?;

    for (graph, batch) in graphs.iter().zip(BATCHES) {
        stream.fill(&mut output, 0.0)?;
        graph.launch(&stream)?;
        let sum: f32 = stream.read(&output)?.iter().sum();
        assert_eq!(sum, 0.5 * (batch * HIDDEN) as f32);
    }
    println!("awake:\n{}", runtime.account()?);
    Ok(())
}

#[test]
fn runs() -> anyhow::Result<()> {
    main()
}
