//! What a `model_type` implies. The values are those of transformers' configuration classes.

use crate::input::fold_name;

/// transformers writes these four at the top of every config. For a language model that is part of
/// a larger one, it may write only those that differ from the family's.
const MAIN_KEYS: [&str; 4] =
    ["hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"];
const MAIN_SIZES: [(&str, [usize; 4]); 13] = [
    ("llama granite olmo2 aria_text", [4096, 11008, 32, 32]),
    ("mistral mixtral mllama_text_model", [4096, 14336, 32, 32]),
    ("ministral3", [4096, 14336, 34, 32]),
    ("llama4_text", [5120, 8192, 48, 40]),
    ("gemma", [3072, 24576, 28, 16]),
    ("gemma2 gemma3_text", [2304, 9216, 26, 8]),
    ("qwen2 qwen3 qwen3_vl_text", [4096, 22016, 32, 32]),
    ("qwen2_vl_text qwen2_5_vl_text", [8192, 29568, 80, 64]),
    ("cohere cohere2", [8192, 22528, 40, 64]),
    ("phi", [2048, 8192, 24, 32]),
    ("phi3", [3072, 8192, 32, 32]),
    ("persimmon", [4096, 16384, 36, 64]),
    ("opt", [768, 3072, 12, 12]),
];

/// A key, and for each of its defaults the families that have it.
const DEFAULTS: [(&str, &[(usize, &str)]); 10] = [
    (
        "head_dim",
        &[
            (64, "gpt_oss"),
            (
                128,
                "qwen3 qwen3_vl_text llama4_text ministral3 glm glm4 ernie4_5 helium seed_oss \
                 minimax_m2 nemotron_h afmoe solar_open",
            ),
            (
                256,
                "gemma gemma2 gemma3_text gemma3n_text gemma4_text vaultgemma qwen3_next \
                 qwen3_5_text qwen3_5_moe_text",
            ),
        ],
    ),
    (
        "num_key_value_heads",
        &[
            (2, "gemma3n_text glm glm4 glm4v_text ernie4_5 starcoder2 qwen3_next qwen3_5_moe_text"),
            (4, "gemma2 gemma3_text gemma4_text vaultgemma qwen3_moe qwen3_5_text smollm3"),
            (
                8,
                "mistral ministral ministral3 mixtral llama4_text mllama_text_model gpt_oss phimoe \
                 jamba glm4_moe minimax minimax_m2 seed_oss qwen2_vl_text qwen2_5_vl_text",
            ),
            (16, "gemma qwen2_moe"),
            (32, "qwen2 qwen3 qwen3_vl_text"),
        ],
    ),
    ("multi_query", &[(1, "falcon gpt_bigcode")]),
    (
        "num_experts",
        &[
            (8, "mixtral aria_text granitemoe"),
            (16, "llama4_text phimoe jamba"),
            (60, "qwen2_moe"),
            (64, "olmoe"),
            (128, "gpt_oss qwen3_moe glm4_moe"),
            (256, "deepseek_v3 qwen3_5_moe_text"),
            (512, "qwen3_next"),
        ],
    ),
    (
        "num_experts_per_tok",
        &[
            (1, "llama4_text"),
            (2, "mixtral aria_text granitemoe phimoe jamba"),
            (4, "gpt_oss qwen2_moe"),
            (8, "deepseek_v3 qwen3_moe qwen3_5_moe_text glm4_moe olmoe"),
            (10, "qwen3_next"),
        ],
    ),
    (
        "moe_intermediate_size",
        &[
            (512, "qwen3_next qwen3_5_moe_text"),
            (768, "qwen3_moe"),
            (1408, "qwen2_moe glm4_moe"),
            (2048, "deepseek_v3"),
        ],
    ),
    (
        "n_shared_experts",
        &[(1, "deepseek_v3 glm4_moe llama4_text hunyuan_v1_moe"), (2, "aria_text")],
    ),
    (
        "shared_expert_intermediate_size",
        &[(512, "qwen3_next qwen3_5_moe_text"), (5632, "qwen2_moe")],
    ),
    ("first_k_dense_replace", &[(1, "glm4_moe"), (3, "deepseek_v3")]),
    ("intermediate_size_mlp", &[(16384, "llama4_text")]),
];

/// An MLP of two matrices, four times as wide as the model unless the config says.
const UNGATED: &str = "openai-gpt gpt2 gptj gpt_neo gpt_neox gpt_neox_japanese gpt_bigcode codegen \
    ctrl bloom falcon RefinedWeb RefinedWebModel mpt opt xglm biogpt phi phi-msft starcoder2 \
    persimmon fuyu nemotron nemotron_h arcee apertus apertus1p5_text jais2 nanochat ergo bert \
    bert-generation megatron-bert distilbert camembert rembert roc_bert roberta \
    roberta-prelayernorm xlm-roberta xlm-roberta-xl deberta deberta-v2 mpnet electra ernie \
    big_bird data2vec-text roformer xmod bart mbart whisper t5";

/// A `model_type`, folded. It is empty if the config has none.
pub(super) struct Family(pub String);

impl Family {
    /// A model that also takes images stands for its language model too.
    pub fn is_one_of(&self, families: &str) -> bool {
        let is_ours =
            |family: String| family == self.0 || family.strip_suffix("text") == Some(&self.0);
        families.split_whitespace().map(fold_name).any(is_ours)
    }

    pub fn is_gated(&self) -> bool {
        !self.is_one_of(UNGATED)
    }

    pub fn main_sizes(&self) -> Option<impl Iterator<Item = (&'static str, usize)>> {
        let (_, sizes) = MAIN_SIZES.iter().find(|(families, _)| self.is_one_of(families))?;
        Some(MAIN_KEYS.into_iter().zip(*sizes))
    }

    pub fn defaults(&self) -> impl Iterator<Item = (&'static str, usize)> {
        DEFAULTS.iter().filter_map(|(key, values)| {
            let (value, _) = values.iter().find(|(_, families)| self.is_one_of(families))?;
            Some((*key, *value))
        })
    }
}
