//! Admission: a request claims all the cache that it could ever need before it starts, so none
//! runs out halfway.

use std::sync::Arc;

use anyhow::{Result, ensure};
use candle_core::DType;
use ebbtide::BackendKind;
use ebbtide_launch::Rank;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::Args;
use crate::model::{Config, cache_shape, scratch_elements};

const CPU_DEFAULT_BYTES: u64 = 1 << 30;

/// The KV cache that each rank can hold, counted in tokens.
pub struct Budget {
    free_tokens: Arc<Semaphore>,
    total_tokens: usize,
    token_bytes: u64,
}

/// Returns to the budget when dropped.
pub type Claim = OwnedSemaphorePermit;

pub enum Refusal {
    NeverFits,
    NotNow,
}

impl Budget {
    /// Called by every rank once the model is loaded. The rank with the least room decides.
    pub fn agree(rank: &Rank, args: &Args, config: &Config, dtype: DType) -> Result<Self> {
        let bytes = |elements: usize| elements.saturating_mul(dtype.size_in_bytes()) as u64;
        let token_bytes = bytes(cache_shape(config, rank.world(), 1).iter().product());
        let (tokens, sequences) = (args.step_tokens.get(), args.max_batch.get());
        let scratch = bytes(scratch_elements(config, rank.world(), tokens, sequences));
        let total = if rank.runtime().device().backend == BackendKind::Cuda {
            let room = least_room(rank)?.saturating_sub(scratch);
            // A tenth is left for the parts of pages that lie between caches.
            let usable = room / 10 * 9;
            let wanted = args.cache_budget.unwrap_or(usable);
            ensure!(wanted <= usable, "--cache-budget is too large: {usable} bytes are left");
            wanted
        } else {
            args.cache_budget.unwrap_or(CPU_DEFAULT_BYTES)
        };
        let total_tokens = (total / token_bytes).min(u32::MAX.into()) as usize;
        ensure!(
            total_tokens >= 2,
            "{total} bytes of cache hold no request: each token takes {token_bytes}. Raise \
             --cache-budget, or make room with a lower --step-tokens or --max-context"
        );
        Ok(Self { free_tokens: Arc::new(Semaphore::new(total_tokens)), total_tokens, token_bytes })
    }

    pub fn claim(&self, tokens: usize) -> Result<Claim, Refusal> {
        if tokens > self.total_tokens {
            return Err(Refusal::NeverFits);
        }
        self.free_tokens.clone().try_acquire_many_owned(tokens as u32).or(Err(Refusal::NotNow))
    }

    pub fn bytes_for(&self, tokens: usize) -> u64 {
        tokens as u64 * self.token_bytes
    }

    pub fn total_tokens(&self) -> usize {
        self.total_tokens
    }

    pub fn total_bytes(&self) -> u64 {
        self.bytes_for(self.total_tokens)
    }

    pub fn claimed_bytes(&self) -> u64 {
        self.bytes_for(self.total_tokens - self.free_tokens.available_permits())
    }
}

fn least_room(rank: &Rank) -> Result<u64> {
    // Ranks that share a GPU must all have loaded before any of them looks.
    rank.gather(&())?;
    let sharers = if rank.shares_gpu() { rank.world() as u64 } else { 1 };
    let room = rank.runtime().budget()?.available_bytes / sharers;
    Ok(rank.gather(&room)?.into_iter().min().unwrap_or(room))
}
