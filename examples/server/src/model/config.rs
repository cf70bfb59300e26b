//! The model's shape, from Hugging Face's `config.json`.

use std::f32::consts::TAU;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;

/// Far above any real model's sizes, and low enough that products of three cannot overflow.
const MAX_DIMENSION: usize = 1 << 20;

#[derive(Clone, Deserialize)]
pub struct Config {
    model_type: String,
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    #[serde(rename = "num_hidden_layers")]
    pub layers: usize,
    #[serde(rename = "num_attention_heads")]
    pub heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    #[serde(rename = "max_position_embeddings")]
    pub context: usize,
    pub rms_norm_eps: f32,
    #[serde(default)]
    pub tie_word_embeddings: bool,
    eos_token_id: Option<OneOrMany<u32>>,
    rope_theta: Option<f32>,
    rope_scaling: Option<Rope>,
    /// Where transformers 5 writes the two fields above.
    rope_parameters: Option<Rope>,
    hidden_act: Option<String>,
    #[serde(default)]
    attention_bias: bool,
    #[serde(default)]
    mlp_bias: bool,
}

#[derive(Clone, Deserialize)]
#[serde(untagged, expecting = "expected one value or a list of them")]
pub enum OneOrMany<T> {
    One(T),
    Many(Vec<T>),
}

impl<T> OneOrMany<T> {
    pub fn as_slice(&self) -> &[T] {
        match self {
            Self::One(one) => std::slice::from_ref(one),
            Self::Many(many) => many,
        }
    }
}

#[derive(Clone, Deserialize)]
struct Rope {
    rope_theta: Option<f32>,
    #[serde(flatten)]
    scaling: Scaling,
}

#[derive(Clone, Deserialize)]
#[serde(tag = "rope_type", rename_all = "lowercase")]
enum Scaling {
    Default,
    Llama3 {
        factor: f32,
        low_freq_factor: f32,
        high_freq_factor: f32,
        original_max_position_embeddings: f32,
    },
}

impl Config {
    pub fn read(folder: &Path, max_context: usize) -> Result<Self> {
        let path = folder.join("config.json");
        let read = || {
            let mut config: Self = serde_json::from_str(&super::read_text(&path)?)?;
            config.context = config.context.min(max_context);
            config.check()?;
            anyhow::Ok(config)
        };
        read().with_context(|| path.display().to_string())
    }

    fn check(&self) -> Result<()> {
        let Self { model_type, .. } = self;
        ensure!(model_type == "llama", "model_type is {model_type:?}; only \"llama\" is supported");
        ensure!(!self.attention_bias && !self.mlp_bias, "biases are not supported");
        ensure!(
            self.hidden_act.as_ref().is_none_or(|act| act == "silu"),
            "hidden_act must be silu"
        );
        for (name, size) in [
            ("vocab_size", self.vocab_size),
            ("hidden_size", self.hidden_size),
            ("intermediate_size", self.intermediate_size),
            ("num_hidden_layers", self.layers),
            ("num_attention_heads", self.heads),
            ("num_key_value_heads", self.kv_heads()),
            ("head_dim", self.head_dim()),
            ("max_position_embeddings", self.context),
        ] {
            ensure!(
                (1..=MAX_DIMENSION).contains(&size),
                "{name} must be from 1 to {MAX_DIMENSION}"
            );
        }
        ensure!(self.head_dim().is_multiple_of(2), "head_dim must be even");
        ensure!(
            self.heads.is_multiple_of(self.kv_heads()),
            "num_key_value_heads must divide num_attention_heads"
        );
        ensure!(self.frequencies().iter().all(|f| f.is_finite()), "the rope settings are invalid");
        Ok(())
    }

    pub fn check_ranks(&self, world: usize) -> Result<()> {
        let heads = self.kv_heads();
        if !heads.is_multiple_of(world) {
            let fitting: Vec<_> = (1..=heads).filter(|&n| heads.is_multiple_of(n)).collect();
            bail!(
                "{world} ranks do not divide {heads} key-value heads; --ranks may be {fitting:?}"
            );
        }
        Ok(())
    }

    pub fn kv_heads(&self) -> usize {
        self.num_key_value_heads.unwrap_or(self.heads)
    }

    pub fn head_dim(&self) -> usize {
        self.head_dim.unwrap_or(self.hidden_size / self.heads.max(1))
    }

    pub fn end_tokens(&self) -> &[u32] {
        self.eos_token_id.as_ref().map_or(&[], OneOrMany::as_slice)
    }

    /// Radians for each position, for each pair of a head's channels.
    pub fn frequencies(&self) -> Vec<f32> {
        let rope = self.rope_parameters.as_ref().or(self.rope_scaling.as_ref());
        let theta = rope.and_then(|rope| rope.rope_theta).or(self.rope_theta).unwrap_or(10_000.);
        let scale = |frequency: f32| match rope.map(|rope| &rope.scaling) {
            Some(&Scaling::Llama3 {
                factor,
                low_freq_factor: low,
                high_freq_factor: high,
                original_max_position_embeddings: trained,
            }) => {
                let kept = ((trained * frequency / TAU - low) / (high - low)).clamp(0., 1.);
                frequency * (kept + (1. - kept) / factor)
            }
            _ => frequency,
        };
        let width = self.head_dim();
        (0..width).step_by(2).map(|i| scale(1. / theta.powf(i as f32 / width as f32))).collect()
    }
}
