//! Causal attention over each sequence's own cache.

use candle_core::{DType, Device, Result, Tensor};
use candle_nn::ops::softmax_last_dim;
use candle_nn::rotary_emb::rope_thd;

use super::{Chunk, Config};

/// Queries are scored this many at a time, which bounds the size of the scores.
pub const QUERY_BLOCK: usize = 256;

/// The tables that all layers share.
pub struct Attention {
    cos: Tensor,
    sin: Tensor,
    /// Row `i` hides the columns after `context + i`. Every block's mask is a window on it.
    mask: Tensor,
    context: usize,
}

/// The rotation for each token of a step.
pub struct Angles {
    cos: Tensor,
    sin: Tensor,
}

impl Angles {
    /// `x` is `(tokens, heads, head_dim)`.
    pub fn rotate(&self, x: &Tensor) -> Result<Tensor> {
        rope_thd(&x.unsqueeze(0)?, &self.cos, &self.sin)?.squeeze(0)
    }
}

impl Attention {
    pub fn new(config: &Config, dtype: DType, device: &Device) -> Result<Self> {
        let context = config.context;
        let positions = Tensor::arange(0., context as f32, &Device::Cpu)?.unsqueeze(1)?;
        let angles = positions.broadcast_mul(&Tensor::new(config.frequencies(), &Device::Cpu)?)?;
        let width = context + QUERY_BLOCK;
        let hide = |at: usize| {
            if at % width > context + at / width { f32::NEG_INFINITY } else { 0. }
        };
        let mask = Tensor::from_iter((0..QUERY_BLOCK * width).map(hide), &Device::Cpu)?;
        let place = |table: Tensor| table.to_dtype(dtype)?.to_device(device);
        Ok(Self {
            cos: place(angles.cos()?)?,
            sin: place(angles.sin()?)?,
            mask: place(mask.reshape((QUERY_BLOCK, width))?)?,
            context,
        })
    }

    pub fn angles(&self, chunks: &[Chunk]) -> Result<Angles> {
        let each = chunks.iter().flat_map(|chunk| chunk.past..chunk.past + chunk.tokens.len());
        let positions = Tensor::from_iter(each.map(|at| at as u32), self.cos.device())?;
        Ok(Angles {
            cos: self.cos.index_select(&positions, 0)?,
            sin: self.sin.index_select(&positions, 0)?,
        })
    }

    /// Stores the step's keys and values, then attends. Each input is `(tokens, heads, head_dim)`.
    pub fn attend(&self, layer: usize, chunks: &[Chunk], [q, k, v]: [Tensor; 3]) -> Result<Tensor> {
        let mut outputs = Vec::new();
        let mut row = 0;
        for chunk in chunks {
            let len = chunk.tokens.len();
            let store = |slot, new: &Tensor| {
                let cached = chunk.cache.get(slot)?;
                cached.slice_set(&heads_first(new, row, len)?, 1, chunk.past)?;
                candle_core::Result::Ok(cached)
            };
            let (keys, values) = (store(2 * layer, &k)?, store(2 * layer + 1, &v)?);
            for done in (0..len).step_by(QUERY_BLOCK) {
                let queries = heads_first(&q, row + done, QUERY_BLOCK.min(len - done))?;
                outputs.push(self.attend_block(&queries, &keys, &values, chunk.past + done)?);
            }
            row += len;
        }
        Tensor::cat(&outputs, 0)
    }

    fn attend_block(
        &self,
        q: &Tensor,
        keys: &Tensor,
        values: &Tensor,
        past: usize,
    ) -> Result<Tensor> {
        let (heads, len, head_dim) = q.dims3()?;
        let (kv_heads, seen) = (keys.dim(0)?, past + len);
        // Query heads that share a key head become extra rows, so that no key is copied.
        let grouped = q.reshape((kv_heads, (), head_dim))?;
        let mut scores = grouped.matmul(&keys.narrow(1, 0, seen)?.t()?)?;
        if len > 1 {
            let mask = self.mask.narrow(0, 0, len)?.narrow(1, self.context - past, seen)?;
            let masked = scores.reshape((heads, len, seen))?.broadcast_add(&mask)?;
            scores = masked.reshape(scores.shape())?;
        }
        let mixed = softmax_last_dim(&scores)?.matmul(&values.narrow(1, 0, seen)?)?;
        mixed.reshape((heads, len, head_dim))?.transpose(0, 1)?.reshape((len, ()))
    }
}

fn heads_first(x: &Tensor, row: usize, len: usize) -> Result<Tensor> {
    x.narrow(0, row, len)?.transpose(0, 1)?.contiguous()
}
