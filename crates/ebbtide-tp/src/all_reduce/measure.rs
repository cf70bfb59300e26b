//! Times and checks one size.

use std::time::Instant;

use ebbtide::{BackendKind, Buffer, Reduce, Stream};
use ebbtide_launch::Rank;

use super::values::{Data, Number};
use super::{Benchmark, DTYPES, OPS, Row, Timing, name_of, raw};
use crate::Result;
use crate::measure::median;

pub(super) fn row<T: Number>(
    benchmark: &Benchmark,
    rank: &Rank,
    stream: &Stream,
    count: usize,
    op: Reduce,
) -> Result<Row> {
    let (runtime, world) = (rank.runtime(), rank.world());
    let comm = rank.communicator();
    let comm = if benchmark.same_stream { comm.inline() } else { comm.clone() };
    let bytes = (count * size_of::<T>()) as u64;
    runtime.synchronize()?;
    runtime.trim()?;
    runtime.reset_peaks();
    let (mut input, mut output) = (stream.alloc::<T>(count)?, stream.alloc::<T>(count)?);

    let mut measure = |in_place: bool| -> Result<Timing> {
        let call = |input: &mut Buffer<T>, output: &mut Buffer<T>| -> Result<()> {
            match in_place {
                true => comm.all_reduce(stream, input, op)?.wait(stream)?,
                false => comm.all_reduce_into(stream, &*input, output, op)?.wait(stream)?,
            };
            Ok(())
        };
        stream.fill(&mut input, T::from_f64(0.0))?;
        let timing = time(benchmark, rank, bytes, || call(&mut input, &mut output))?;
        let mut wrong = 0;
        for round in 0..benchmark.checks {
            let data = Data { op, world, round: 2 * round + usize::from(in_place) };
            stream.write(&data.input(rank.index(), count), &mut input)?;
            call(&mut input, &mut output)?;
            wrong += data.count_wrong(&stream.read(if in_place { &input } else { &output })?);
        }
        let wrong = rank.gather(&wrong)?.into_iter().sum();
        Ok(Timing { wrong: (benchmark.checks > 0).then_some(wrong), ..timing })
    };
    let (out_of_place, in_place) = (measure(false)?, measure(true)?);

    let (mut raw_nccl, mut raw_nccl_with_events) = (None, None);
    if runtime.device().backend == BackendKind::Cuda {
        stream.fill(&mut input, T::from_f64(0.0))?;
        // SAFETY: `time` makes no other use of either, and waits for the calls before it returns.
        let call = unsafe { raw::all_reduce(&comm, stream, &input, op) }?;
        raw_nccl = Some(time(benchmark, rank, bytes, call)?);
        let own = if benchmark.same_stream { stream.clone() } else { runtime.stream()? };
        // SAFETY: as above.
        let call = unsafe { raw::all_reduce(&comm, &own, &input, op) }?;
        let call = raw::with_events(stream, &own, call)?;
        raw_nccl_with_events = Some(time(benchmark, rank, bytes, call)?);
    }
    let peaks = rank.gather(&runtime.stats().peak_reserved_bytes)?;
    Ok(Row {
        size_bytes: bytes,
        count,
        dtype: name_of(T::DTYPE, &DTYPES),
        op: name_of(op, &OPS),
        out_of_place,
        in_place,
        raw_nccl,
        raw_nccl_with_events,
        peak_reserved_bytes: peaks.into_iter().max().unwrap_or(0),
    })
}

/// Queues the calls back to back and waits once, as nccl-tests does, and averages over the ranks.
fn time(
    benchmark: &Benchmark,
    rank: &Rank,
    bytes: u64,
    mut call: impl FnMut() -> Result<()>,
) -> Result<Timing> {
    (0..benchmark.warm_ups).try_for_each(|_| call())?;
    rank.runtime().synchronize()?;
    rank.gather(&())?;
    let mut host_times = Vec::with_capacity(benchmark.iterations);
    let began = Instant::now();
    let mut last = began;
    for _ in 0..benchmark.iterations {
        call()?;
        let now = Instant::now();
        host_times.push((now - std::mem::replace(&mut last, now)).as_secs_f64() * 1e6);
    }
    rank.runtime().synchronize()?;
    let time_us = began.elapsed().as_secs_f64() * 1e6 / benchmark.iterations as f64;
    rank.communicator().check()?;

    let all = rank.gather(&[time_us, median(&mut host_times)])?;
    let world = rank.world() as f64;
    let [time_us, host_us] =
        [0, 1].map(|which| all.iter().map(|rank| rank[which]).sum::<f64>() / world);
    let algbw_gb_s = bytes as f64 / time_us / 1e3;
    let busbw_gb_s = algbw_gb_s * 2.0 * (world - 1.0) / world;
    Ok(Timing { time_us, host_us, algbw_gb_s, busbw_gb_s, wrong: None })
}
