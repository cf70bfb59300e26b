//! Two models' paged caches under one limit. They grow, share prefixes, evict, and swap to the host
//! while they decode. The load moves from the first model to the second. Runs with or without a GPU.

mod cache;

use std::collections::VecDeque;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, ensure};
use cache::{BLOCK_BYTES, BLOCK_TOKENS, Cache, Key};
use clap::Parser;
use ebbtide::Runtime;
use jiff::civil::DateTime;

const STEPS_PER_SECOND: f64 = 40.0;
/// Each request starts with one of this many system prompts, of this many blocks.
const PROMPTS: [u32; 2] = [8, 8];

#[derive(Parser)]
struct Options {
    /// A CSV file with the columns TIMESTAMP, ContextTokens and GeneratedTokens.
    requests: Option<PathBuf>,
    /// The device memory of both caches together.
    #[arg(long, default_value = "128MiB")]
    limit: String,
}

/// The step at which it arrives, and its prompt's and its answer's tokens.
type Request = (u64, usize, usize);

struct Sequence {
    /// The blocks that it will need, of which it has the first `held`.
    keys: Vec<Key>,
    held: usize,
    tokens: usize,
    last_token: usize,
}

impl Sequence {
    fn new(number: u32, (_, prompt, answer): Request) -> Self {
        let shared = (0..PROMPTS[1]).map(|block| number % PROMPTS[0] * PROMPTS[1] + block);
        let keys = shared.chain((number + 1) << 12..(number + 2) << 12);
        let keys: Vec<_> = keys.take((prompt + answer).div_ceil(BLOCK_TOKENS)).collect();
        let last_token = (prompt + answer).min(keys.len() * BLOCK_TOKENS);
        Self { keys, held: 0, tokens: prompt.min(last_token), last_token }
    }

    fn grow(&mut self, cache: &mut Cache) -> Result<bool> {
        while self.held * BLOCK_TOKENS < self.tokens && cache.take(self.keys[self.held])? {
            self.held += 1;
        }
        Ok(self.held * BLOCK_TOKENS >= self.tokens)
    }

    fn leave(&mut self, cache: &mut Cache, will_return: bool) -> Result<()> {
        let held = &self.keys[..std::mem::take(&mut self.held)];
        let (shared, own) = held.split_at(held.len().min(PROMPTS[1] as usize));
        shared.iter().try_for_each(|&key| cache.give_up(key, true))?;
        match will_return {
            true => Ok(cache.swap_out(own)?),
            false => Ok(own.iter().try_for_each(|&key| cache.give_up(key, false))?),
        }
    }
}

/// Decodes one token of the oldest sequences that fit. Returns how many it swapped out for them.
fn step(cache: &mut Cache, sequences: &mut VecDeque<Sequence>) -> Result<usize> {
    let (mut running, mut swaps) = (0, 0);
    while running < sequences.len() {
        if sequences[running].grow(cache)? {
            running += 1;
        } else if let Some(last) = sequences.range_mut(running + 1..).rfind(|later| later.held > 0)
        {
            last.leave(cache, true)?;
            swaps += 1;
        } else {
            break;
        }
    }
    let tables: Vec<_> = sequences.range(..running).map(|one| &one.keys[..one.held]).collect();
    cache.decode(&tables)?;
    for sequence in sequences.range_mut(..running) {
        sequence.tokens += 1;
        if sequence.tokens > sequence.last_token {
            if let Some(&key) = sequence.keys[..sequence.held].get(sequence.held / 2) {
                ensure!(cache.read(key)? == key, "a block lost its contents");
            }
            sequence.leave(cache, false)?;
        }
    }
    sequences.retain(|sequence| sequence.tokens <= sequence.last_token);
    Ok(swaps)
}

/// Returns the peak of the blocks in use, and the number of swaps.
fn serve(runtime: &Runtime, requests: &[Request]) -> Result<(u64, usize)> {
    let compute = runtime.stream()?;
    let caches =
        [Cache::new(&compute)?, Cache::new(&compute)?].map(|new| Arc::new(Mutex::new(new)));
    // The cache that is asking is locked, and evicts for itself.
    let _evictors = caches.clone().map(|cache| {
        runtime
            .add_evictor(move |_| cache.try_lock().is_ok_and(|mut it| it.evict().unwrap_or(false)))
    });
    let mut queues = [VecDeque::new(), VecDeque::new()];
    let (mut arrived, mut now, mut peak, mut swaps) = (0, 0, 0, 0);
    while arrived < requests.len() || queues.iter().any(|queue| !queue.is_empty()) {
        if queues.iter().all(VecDeque::is_empty) {
            now = requests[arrived].0;
        }
        let (before, tokens) =
            (arrived, |queue: &VecDeque<Sequence>| queue.front().map(|first| first.tokens));
        while let Some(&request) = requests.get(arrived).filter(|request| request.0 <= now) {
            queues[2 * arrived / requests.len()].push_back(Sequence::new(arrived as u32, request));
            arrived += 1;
        }
        // The second model starts nothing while the first is busy, so one of them can always go on.
        let model = usize::from(queues[0].is_empty());
        let (waiting, first) = (queues[model].len(), tokens(&queues[model]));
        let in_use = || caches.each_ref().map(|cache| cache.lock().unwrap().bytes_in_use());
        swaps += step(&mut caches[model].lock().unwrap(), &mut queues[model])?;
        ensure!(
            (queues[model].len(), tokens(&queues[model])) != (waiting, first),
            "a request does not fit"
        );
        (now, peak) = (now + 1, peak.max(in_use().iter().sum()));
        if 8 * arrived / requests.len() > 8 * before / requests.len() {
            let ([first, second], reserved) =
                (in_use().map(|b| b >> 20), runtime.stats().reserved_bytes >> 20);
            println!(
                "{arrived:>6} requests: {first:>5} + {second:>5} MiB of blocks in {reserved:>5} MiB"
            );
        }
    }
    Ok((peak, swaps))
}

fn read(path: PathBuf) -> Result<Vec<Request>> {
    #[derive(serde::Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct Row {
        #[serde(rename = "TIMESTAMP")]
        time: DateTime,
        context_tokens: u32,
        generated_tokens: u32,
    }
    let rows = csv::Reader::from_path(&path).and_then(|mut file| file.deserialize().collect());
    let mut rows: Vec<Row> = rows.with_context(|| format!("cannot read {}", path.display()))?;
    ensure!((1..1 << 19).contains(&rows.len()), "the file must have 1 to 524,287 requests");
    rows.sort_by_key(|row| row.time);
    let step = |row: &Row| row.time.duration_since(rows[0].time).as_secs_f64() * STEPS_PER_SECOND;
    let request =
        |row| (step(row) as u64, row.context_tokens as usize, row.generated_tokens as usize);
    Ok(rows.iter().map(request).collect())
}

/// Bursts of six requests.
fn made_up() -> Vec<Request> {
    (0..48).map(|n| (n as u64 / 6 * 300, 300 + n * 97 % 500, 60 + n * 31 % 120)).collect()
}

fn main() -> Result<()> {
    let options = Options::parse();
    let requests = options.requests.map_or_else(|| Ok(made_up()), read)?;
    let runtime = Runtime::builder().limit(&options.limit).open()?;
    let (peak, swaps) = serve(&runtime, &requests)?;
    let stats = runtime.stats();
    let (blocks, ratio) =
        (peak / BLOCK_BYTES as u64, stats.peak_reserved_bytes as f64 / peak as f64);
    println!("At most {blocks} blocks were in use, and {ratio:.3} times their size was reserved.");
    println!("{swaps} swaps, and {} evictions for the other model.", stats.evictions);
    Ok(())
}

#[test]
fn the_caches_swap_and_trade_memory_and_lose_nothing() -> Result<()> {
    let runtime = Runtime::builder().limit("128MiB").open()?;
    let (peak, swaps) = serve(&runtime, &made_up())?;
    assert!(swaps > 0 && runtime.stats().evictions > 0);
    assert!(runtime.stats().peak_reserved_bytes <= peak + peak / 10);
    Ok(())
}
