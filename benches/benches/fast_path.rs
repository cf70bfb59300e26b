//! The cost of a warm allocation and its free. Runs on a GPU if there is one, and else on the host backend.

use std::hint::black_box;

use criterion::{BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};
use ebbtide::{Buffer, HistoryOptions, Runtime, Stream};

/// Sizes that fall in different bins, so that blocks are split and merged.
const SIZES: [usize; 8] = [512, 9000, 1300, 4096, 700, 16_000, 2500, 6100];

fn open() -> Stream {
    Runtime::builder().open().and_then(|runtime| runtime.stream()).expect("a runtime and a stream")
}

fn allocate(stream: &Stream, bytes: usize) -> Buffer<u8> {
    stream.alloc(black_box(bytes)).expect("enough memory")
}

/// Eight allocations and eight frees.
fn burst(stream: &Stream) -> [Buffer<u8>; 8] {
    SIZES.map(|bytes| allocate(stream, bytes))
}

fn one_block(criterion: &mut Criterion) {
    let stream = open();
    let mut group = criterion.benchmark_group("one_block");
    group.throughput(Throughput::Elements(2));
    for bytes in [512, 8 << 10, 64 << 20] {
        group.bench_function(BenchmarkId::from_parameter(bytes), |b| {
            b.iter(|| allocate(&stream, bytes))
        });
    }
}

fn holes(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("holes");
    group.throughput(Throughput::Elements(2 * SIZES.len() as u64));
    for count in [100, 100_000] {
        let stream = open();
        let pair = |&bytes| (allocate(&stream, bytes), allocate(&stream, 512));
        let (holes, _walls): (Vec<_>, Vec<_>) = SIZES.iter().cycle().take(count).map(pair).unzip();
        drop(holes);
        group.bench_function(BenchmarkId::from_parameter(count), |b| b.iter(|| burst(&stream)));
    }
}

fn history(criterion: &mut Criterion) {
    let stream = open();
    let mut group = criterion.benchmark_group("history");
    group.throughput(Throughput::Elements(2 * SIZES.len() as u64));
    let events = || HistoryOptions::new(100_000);
    for (name, options) in
        [("off", None), ("on", Some(events())), ("backtraces", Some(events().backtraces(true)))]
    {
        stream.runtime().record_history(options);
        group.bench_function(name, |b| b.iter(|| burst(&stream)));
    }
}

criterion_group!(fast_path, one_block, holes, history);
criterion_main!(fast_path);
