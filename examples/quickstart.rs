//! One all-reduce, on a GPU if there is one and on the CPU if not.

use ebbtide::{CommId, Communicator, Reduce, Runtime};

fn main() -> anyhow::Result<()> {
    let runtime = Runtime::builder().limit("1GiB").open()?;
    let compute = runtime.stream()?;
    let (rank, world) = (0, 1); // with more ranks, send every rank the same id
    let comm = Communicator::join(&runtime, CommId::new(&runtime)?, rank, world)?;

    let y = compute.upload(&[1.0f32, 2.0, 3.0])?;
    let reducing = comm.all_reduce(&compute, y, Reduce::Sum)?; // takes y, so nothing can touch it
    let y = reducing.wait(&compute)?; // the stream waits; the host goes on
    assert_eq!(compute.read(&y)?, [1.0, 2.0, 3.0]);

    println!("{}\n{}", runtime.backend_reason(), runtime.account()?);
    Ok(())
}

#[test]
fn runs() -> anyhow::Result<()> {
    main()
}
