//! Times and checks one size.

use std::time::{Duration, Instant};

use ebbtide::{BackendKind, Buffer, Pool, Reduce, Stream};
use ebbtide_launch::Rank;

use super::values::{Data, Number};
use super::{Benchmark, DTYPES, OPS, Row, Timing, name_of, raw};
use crate::measure::median;
use crate::{Result, capture};

pub(super) fn row<T: Number>(
    benchmark: &Benchmark,
    rank: &Rank,
    (stream, pool): (&Stream, Option<&Pool>),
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
    let alloc = || pool.map_or_else(|| stream.alloc::<T>(count), |pool| pool.alloc(stream, count));
    let (mut input, mut output) = (alloc()?, alloc()?);

    let mut measure = |in_place: bool| -> Result<Timing> {
        let call = |input: &mut Buffer<T>, output: &mut Buffer<T>| -> Result<()> {
            match in_place {
                true => comm.all_reduce(stream, input, op)?.wait(stream)?,
                false => comm.all_reduce_into(stream, &*input, output, op)?.wait(stream)?,
            };
            Ok(())
        };
        stream.fill(&mut input, T::from_f64(0.0))?;
        let timing = time(benchmark, rank, stream, bytes, || call(&mut input, &mut output))?;
        let mut wrong = 0;
        for round in 0..benchmark.checks {
            let data = Data { op, world, round: 2 * round + usize::from(in_place) };
            stream.write(&data.input(rank.index(), count), &mut input)?;
            let mut once = || call(&mut input, &mut output);
            match benchmark.graph_launches {
                0 => once()?,
                _ => capture::graph(stream, &runtime.graph_pool(), once)?.launch(stream)?,
            }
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
        raw_nccl = Some(time(benchmark, rank, stream, bytes, call)?);
    }
    if raw_nccl.is_some() && benchmark.graph_launches == 0 {
        let own = if benchmark.same_stream { stream.clone() } else { runtime.stream()? };
        // SAFETY: as above.
        let call = unsafe { raw::all_reduce(&comm, &own, &input, op) }?;
        let call = raw::with_events(stream, &own, call)?;
        raw_nccl_with_events = Some(time(benchmark, rank, stream, bytes, call)?);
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
    stream: &Stream,
    bytes: u64,
    mut call: impl FnMut() -> Result<()>,
) -> Result<Timing> {
    let Benchmark { iterations, graph_launches, .. } = *benchmark;
    let is_captured = graph_launches > 0;
    // NCCL connects the ranks at a size's first call, which is best kept out of a capture.
    (0..benchmark.warm_ups.max(is_captured.into())).try_for_each(|_| call())?;
    rank.runtime().synchronize()?;
    let all_calls = || (0..iterations).try_for_each(|_| call());
    let graph =
        is_captured.then(|| capture::graph(stream, &rank.runtime().graph_pool(), all_calls));
    let graph = graph.transpose()?;
    let (rounds, calls_in_each) =
        if is_captured { (graph_launches, iterations) } else { (iterations, 1) };
    let us_a_call = |round: Duration| round.as_secs_f64() * 1e6 / calls_in_each as f64;

    rank.gather(&())?;
    let mut host_times = Vec::with_capacity(rounds);
    let began = Instant::now();
    let mut last = began;
    for _ in 0..rounds {
        match &graph {
            Some(graph) => graph.launch(stream)?,
            None => call()?,
        }
        let now = Instant::now();
        host_times.push(us_a_call(now - std::mem::replace(&mut last, now)));
    }
    rank.runtime().synchronize()?;
    let time_us = us_a_call(began.elapsed()) / rounds as f64;
    rank.communicator().check()?;

    let all = rank.gather(&[time_us, median(&mut host_times)])?;
    let world = rank.world() as f64;
    let [time_us, host_us] =
        [0, 1].map(|which| all.iter().map(|rank| rank[which]).sum::<f64>() / world);
    let algbw_gb_s = bytes as f64 / time_us / 1e3;
    let busbw_gb_s = algbw_gb_s * 2.0 * (world - 1.0) / world;
    Ok(Timing { time_us, host_us, algbw_gb_s, busbw_gb_s, wrong: None })
}
