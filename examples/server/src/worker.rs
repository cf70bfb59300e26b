//! What every rank does: run rank 0's orders on its slice of the model.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use anyhow::{Context, Result};
use candle_core::{DType, Tensor};
use ebbtide_candle::Collectives;
use ebbtide_launch::Rank;
use serde::{Deserialize, Serialize};

use crate::Args;
use crate::memory::{Memory, RankReport};
use crate::model::{Chunk, Config, Model};

/// One sequence's part in a step.
#[derive(Clone, Serialize, Deserialize)]
pub struct Piece {
    pub sequence: u64,
    /// The most tokens that the sequence will have.
    pub capacity: usize,
    pub past: usize,
    pub tokens: Vec<u32>,
}

#[derive(Clone, Serialize, Deserialize)]
enum Order {
    Step { ended: Vec<u64>, pieces: Vec<Piece> },
    Report,
    Unload,
}

pub struct Worker<'a> {
    rank: &'a Rank,
    memory: Memory,
    model: Option<Model>,
    caches: HashMap<u64, Tensor>,
}

impl<'a> Worker<'a> {
    pub fn load(rank: &'a Rank, args: &Args, config: &Config, dtype: DType) -> Result<Self> {
        let memory = Memory::open(rank.runtime(), args.allocator)?;
        // NCCL allocates at its first collectives. That must come before the budget is set.
        rank.communicator().warm_up()?;
        let ranks = Collectives::new(rank.runtime(), rank.communicator(), memory.device())?;
        let _tag = ebbtide::tag("weights");
        let model = Model::load(&args.model, config, dtype, ranks).map_err(Memory::explain)?;
        Ok(Self { rank, memory, model: Some(model), caches: HashMap::new() })
    }

    /// The life of every rank but the first.
    pub fn follow(&mut self) -> Result<()> {
        loop {
            match self.exchange(None)? {
                Order::Step { ended, pieces } => drop(self.run_step(&ended, &pieces)?),
                Order::Report => drop(self.gather_reports()?),
                Order::Unload => return self.run_unload().map(drop),
            }
        }
    }

    /// Frees the `ended` sequences, then gives a row of logits for each piece, if there are any.
    pub fn step(&mut self, ended: &[u64], pieces: &[Piece]) -> Result<Option<Tensor>> {
        self.exchange(Some(Order::Step { ended: ended.to_vec(), pieces: pieces.to_vec() }))?;
        self.run_step(ended, pieces)
    }

    pub fn report(&mut self) -> Result<Vec<RankReport>> {
        self.exchange(Some(Order::Report))?;
        self.gather_reports()
    }

    /// Drops the model on every rank, and reports what is left.
    pub fn unload(&mut self) -> Result<Vec<RankReport>> {
        self.exchange(Some(Order::Unload))?;
        self.run_unload()
    }

    /// Orders travel outside the communicator, so that an idle rank keeps no kernel spinning.
    fn exchange(&self, order: Option<Order>) -> Result<Order> {
        self.rank.gather(&order)?.swap_remove(0).context("rank 0 sent no order")
    }

    fn run_step(&mut self, ended: &[u64], pieces: &[Piece]) -> Result<Option<Tensor>> {
        let model = self.model.as_ref().context("the model is unloaded")?;
        for sequence in ended {
            self.caches.remove(sequence);
        }
        for piece in pieces {
            if let Entry::Vacant(slot) = self.caches.entry(piece.sequence) {
                let _tag = ebbtide::tag("kv cache");
                slot.insert(model.new_cache(piece.capacity).map_err(Memory::explain)?);
            }
        }
        let chunks: Vec<_> = (pieces.iter())
            .map(|Piece { sequence, past, tokens, .. }| Chunk {
                tokens,
                past: *past,
                cache: &self.caches[sequence],
            })
            .collect();
        (!chunks.is_empty()).then(|| model.forward(&chunks).map_err(Memory::explain)).transpose()
    }

    fn run_unload(&mut self) -> Result<Vec<RankReport>> {
        self.caches.clear();
        self.model = None;
        self.memory.trim()?;
        self.gather_reports()
    }

    fn gather_reports(&self) -> Result<Vec<RankReport>> {
        let bytes = |cache: &Tensor| (cache.elem_count() * cache.dtype().size_in_bytes()) as u64;
        let report = RankReport {
            rank: self.rank.index(),
            pid: std::process::id(),
            cache_bytes: self.caches.values().map(bytes).sum(),
            allocator: self.memory.usage()?,
        };
        Ok(self.rank.gather(&report)?)
    }
}
