//! One rank's slice of a Llama model.
//!
//! Each rank has some of the heads and some of the MLP's width, so a layer needs two all-reduces.
//! It also has some rows of the output projection, so the logits need one all-gather.

mod attention;
mod config;
mod weights;

use std::fs::File;
use std::io;
use std::path::Path;

use anyhow::Result;
use candle_core::{DType, Tensor};
use candle_nn::ops::rms_norm;
use ebbtide::Reduce;
use ebbtide_candle::Collectives;
use encoding_rs_io::DecodeReaderBytes;

use self::attention::{Attention, QUERY_BLOCK};
pub use self::config::{Config, OneOrMany};
use self::weights::Weights;

/// One of a model's text files, which Windows may have saved with a byte-order mark.
pub fn read_text(path: &Path) -> io::Result<String> {
    io::read_to_string(DecodeReaderBytes::new(File::open(path)?))
}

/// The tokens that one sequence adds in a step.
pub struct Chunk<'a> {
    pub tokens: &'a [u32],
    /// How many of the sequence's tokens are in the cache already.
    pub past: usize,
    /// From [`Model::new_cache`].
    pub cache: &'a Tensor,
}

pub struct Model {
    config: Config,
    ranks: Collectives,
    attention: Attention,
    embedding: Tensor,
    layers: Vec<Layer>,
    norm: Tensor,
    output: Tensor,
}

struct Layer {
    attention_norm: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_out: Tensor,
    mlp_norm: Tensor,
    gate: Tensor,
    up: Tensor,
    down: Tensor,
}

impl Layer {
    fn load(weights: &Weights, config: &Config, index: usize) -> Result<Self> {
        let (hidden, wide) = (config.hidden_size, config.intermediate_size);
        let [queries, keys] = [config.heads, config.kv_heads()].map(|n| n * config.head_dim());
        let name = |part: &str| format!("model.layers.{index}.{part}");
        let rows = |part, count| weights.share(&name(part), [count, hidden], 0);
        let columns = |part, count| weights.share(&name(part), [hidden, count], 1);
        Ok(Self {
            attention_norm: weights.whole(&name("input_layernorm"), &[hidden])?,
            query: rows("self_attn.q_proj", queries)?,
            key: rows("self_attn.k_proj", keys)?,
            value: rows("self_attn.v_proj", keys)?,
            attention_out: columns("self_attn.o_proj", queries)?,
            mlp_norm: weights.whole(&name("post_attention_layernorm"), &[hidden])?,
            gate: rows("mlp.gate_proj", wide)?,
            up: rows("mlp.up_proj", wide)?,
            down: columns("mlp.down_proj", wide)?,
        })
    }
}

impl Model {
    pub fn load(folder: &Path, config: &Config, dtype: DType, ranks: Collectives) -> Result<Self> {
        let weights = Weights::open(folder, dtype, &ranks)?;
        let table = [config.vocab_size, config.hidden_size];
        let output = if config.tie_word_embeddings { "model.embed_tokens" } else { "lm_head" };
        Ok(Self {
            embedding: weights.whole("model.embed_tokens", &table)?,
            layers: (0..config.layers)
                .map(|index| Layer::load(&weights, config, index))
                .collect::<Result<_>>()?,
            norm: weights.whole("model.norm", &[config.hidden_size])?,
            output: weights.share(output, table, 0)?,
            attention: Attention::new(config, dtype, ranks.device())?,
            config: config.clone(),
            ranks,
        })
    }

    /// Room for this rank's keys and values of `capacity` tokens, in one allocation.
    pub fn new_cache(&self, capacity: usize) -> Result<Tensor> {
        let shape = cache_shape(&self.config, self.ranks.world(), capacity);
        Ok(Tensor::zeros(&shape, self.norm.dtype(), self.norm.device())?)
    }

    /// The logits after each chunk's last token, a row for each.
    pub fn forward(&self, chunks: &[Chunk]) -> Result<Tensor> {
        let (device, head_dim) = (self.ranks.device(), self.config.head_dim());
        let norm = |x: &Tensor, weight| rms_norm(x, weight, self.config.rms_norm_eps);
        let tokens = chunks.iter().flat_map(|chunk| chunk.tokens).copied();
        let mut x = self.embedding.index_select(&Tensor::from_iter(tokens, device)?, 0)?;
        let angles = self.attention.angles(chunks)?;

        for (index, layer) in self.layers.iter().enumerate() {
            let input = norm(&x, &layer.attention_norm)?;
            let heads = |weight| project(&input, weight)?.reshape((x.dim(0)?, (), head_dim));
            let q = (angles.rotate(&heads(&layer.query)?)? / (head_dim as f64).sqrt())?;
            let k = angles.rotate(&heads(&layer.key)?)?;
            let mixed = self.attention.attend(index, chunks, [q, k, heads(&layer.value)?])?;
            x = (x + self.project_and_sum(mixed, &layer.attention_out)?)?;

            let input = norm(&x, &layer.mlp_norm)?;
            let gate = project(&input, &layer.gate)?.silu()?;
            let wide = (gate * project(&input, &layer.up)?)?;
            x = (x + self.project_and_sum(wide, &layer.down)?)?;
        }

        let last_rows = chunks.iter().scan(0, |end, chunk| {
            *end += chunk.tokens.len() as u32;
            Some(*end - 1)
        });
        let last = x.index_select(&Tensor::from_iter(last_rows, device)?, 0)?;
        let logits =
            self.ranks.all_gather(&project(&norm(&last, &self.norm)?, &self.output)?, 1)?;
        let logits = logits.narrow(1, 0, self.config.vocab_size)?.to_dtype(DType::F32)?;
        self.ranks.synchronize()?;
        Ok(logits)
    }

    fn project_and_sum(&self, x: Tensor, weight: &Tensor) -> Result<Tensor> {
        let partial = project(&x, weight)?;
        self.ranks.all_reduce(&partial, Reduce::Sum)?;
        Ok(partial)
    }
}

fn project(x: &Tensor, weight: &Tensor) -> candle_core::Result<Tensor> {
    x.matmul(&weight.t()?)
}

pub fn cache_shape(config: &Config, world: usize, tokens: usize) -> [usize; 4] {
    [2 * config.layers, config.kv_heads() / world, tokens, config.head_dim()]
}

/// More elements than one rank's temporaries ever hold in a step of this size.
pub fn scratch_elements(config: &Config, world: usize, tokens: usize, sequences: usize) -> usize {
    let heads = config.heads / world;
    let wide = config.intermediate_size.div_ceil(world);
    let each_token = 6 * config.hidden_size + 8 * heads * config.head_dim() + 4 * wide;
    let scores = 3 * heads * QUERY_BLOCK * config.context;
    let logits = 8 * config.vocab_size;
    (tokens.saturating_mul(each_token).saturating_add(scores))
        .saturating_add(sequences.saturating_mul(logits))
}
