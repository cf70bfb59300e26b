//! Writes a Llama model with random weights, whose tokens are the words `t0`, `t1` and so on.

use ebbtide::bf16;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Map, Value, json};
use tempfile::TempDir;

#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub layers: usize,
    pub hidden: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub intermediate: usize,
    pub vocabulary: usize,
    pub context: usize,
}

impl Shape {
    /// Two and three ranks divide its heads, but neither its MLP nor its vocabulary.
    pub const TINY: Self = Self {
        layers: 2,
        hidden: 48,
        heads: 12,
        kv_heads: 6,
        intermediate: 67,
        vocabulary: 101,
        context: 8192,
    };

    pub fn write(&self) -> TempDir {
        self.write_with(json!({}))
    }

    /// `changes` replaces fields of config.json.
    pub fn write_with(&self, changes: Value) -> TempDir {
        let folder = tempfile::tempdir().unwrap();
        let mut config = json!({
            "model_type": "llama",
            "num_hidden_layers": self.layers,
            "hidden_size": self.hidden,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "intermediate_size": self.intermediate,
            "vocab_size": self.vocabulary,
            "max_position_embeddings": self.context,
            "rms_norm_eps": 1e-5,
        });
        config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        let words: Map<_, _> =
            (0..self.vocabulary).map(|id| (format!("t{id}"), id.into())).collect();
        let tokenizer = json!({
            "pre_tokenizer": { "type": "WhitespaceSplit" },
            "model": { "type": "WordLevel", "vocab": words, "unk_token": "t0" },
        });
        for (name, content) in [("config.json", config), ("tokenizer.json", tokenizer)] {
            std::fs::write(folder.path().join(name), content.to_string()).unwrap();
        }

        let mut random = SmallRng::seed_from_u64(1);
        let weights: Vec<_> = (self.weights().into_iter())
            .map(|(name, shape)| (name + ".weight", random_bytes(&shape, &mut random), shape))
            .collect();
        let views = weights.iter().map(|(name, bytes, shape)| {
            (name, TensorView::new(Dtype::BF16, shape.clone(), bytes).unwrap())
        });
        safetensors::serialize_to_file(views, None, &folder.path().join("model.safetensors"))
            .unwrap();
        folder
    }

    /// A prompt that depends only on its length and on `seed`.
    pub fn prompt(&self, len: usize, seed: u64) -> Vec<u32> {
        let mut random = SmallRng::seed_from_u64(seed);
        (0..len).map(|_| random.random_range(0..self.vocabulary as u32)).collect()
    }

    fn weights(&self) -> Vec<(String, Vec<usize>)> {
        let &Self { hidden, intermediate, vocabulary, .. } = self;
        let keys = hidden / self.heads * self.kv_heads;
        let mut weights = vec![
            ("model.embed_tokens".to_owned(), vec![vocabulary, hidden]),
            ("model.norm".to_owned(), vec![hidden]),
            ("lm_head".to_owned(), vec![vocabulary, hidden]),
        ];
        for layer in 0..self.layers {
            let parts = [
                ("input_layernorm", vec![hidden]),
                ("self_attn.q_proj", vec![hidden, hidden]),
                ("self_attn.k_proj", vec![keys, hidden]),
                ("self_attn.v_proj", vec![keys, hidden]),
                ("self_attn.o_proj", vec![hidden, hidden]),
                ("post_attention_layernorm", vec![hidden]),
                ("mlp.gate_proj", vec![intermediate, hidden]),
                ("mlp.up_proj", vec![intermediate, hidden]),
                ("mlp.down_proj", vec![hidden, intermediate]),
            ];
            weights
                .extend(parts.map(|(part, shape)| (format!("model.layers.{layer}.{part}"), shape)));
        }
        weights
    }
}

/// Scaled so that every layer has a say in the result.
fn random_bytes(shape: &[usize], random: &mut SmallRng) -> Vec<u8> {
    let (middle, spread) = match *shape {
        [_, inputs] => (0., (3. / inputs as f32).sqrt()),
        _ => (1., 0.2),
    };
    let mut draw = || bf16::from_f32(middle + random.random_range(-spread..spread));
    (0..shape.iter().product()).flat_map(|_| draw().to_le_bytes()).collect()
}
