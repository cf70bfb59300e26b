//! Warnings for whatever in a config changes the memory, and is not in a [`Model`](crate::Model).

use jiter::JsonValue;

use super::keys::{Entry, Keys, items, truth, word};
use crate::input::{fold_name, number, whole_number};

const MOST_KEYS_NAMED: usize = 6;

/// What is done instead, and the keys that call for the warning. `*` stands for any ending.
const KNOWN: [(&str, &str); 8] = [
    (
        "the weights are held unquantized",
        "quantization* compression_config quant_config quantize_config load_in_4bit load_in_8bit",
    ),
    ("latent attention runs as ordinary attention", "kv_lora_rank q_lora_rank o_lora_rank use_mla"),
    (
        "state-space, convolution and linear-attention layers run as ordinary ones",
        "layer_types layers_block_type block_types hybrid_override_pattern attn_type_list \
         full_attention_interval full_attn_idxs attn_layer_period attn_layer_indices \
         layer_group_size linear_attn_config linear_num_value_heads mamba_d_state ssm_state_size \
         state_size ssm_cfg",
    ),
    (
        "every layer is given the same plain attention and MLP",
        "block_configs per_layer_config ffn_multipliers block_auto_adjust_ff_dim \
         use_double_wide_mlp num_attention_heads_per_layer num_key_value_heads_per_layer \
         global_head_dim num_global_key_value_heads swa_head_dim swa_num* num_kv_shared_layers \
         attention_k_eq_v attn_output_gate v_head_dim share_q_dim index_n_heads index_num_heads \
         indexer_n_heads use_residual num_layers_per_stack model_type",
    ),
    (
        "the layers that predict further tokens are left out",
        "num_nextn_predict_layers num_mtp_layers num_mtp_modules mtp_num_hidden_layers",
    ),
    ("the embeddings of each layer are left out", "hidden_size_per_layer_input"),
    (
        "only one stack of layers runs, with no cross-attention",
        "is_encoder_decoder add_cross_attention cross_attention_layers",
    ),
    (
        "only the language model runs",
        "vision_config vision_encoder* visual vit_config mm_vision_tower img_processor \
         audio_config audio_processor speech_config talker_config",
    ),
];

/// A size under a name with one of these words may belong to a family that we do not know,
const EXPERT_WORDS: [&str; 4] = ["expert", "moe", "dense", "mlponly"];
/// unless it is about routing or training.
const HARMLESS_WORDS: [&str; 9] =
    ["loss", "group", "scal", "limit", "capacity", "rout", "norm", "parallel", "window"];

/// `levels` are the config and those inside it, down to the language model's, all read already.
/// A config that `says_dense` may keep the other keys of its family's experts, to no effect.
pub(super) fn warnings(levels: &[Keys<'_>], head_width: usize, says_dense: bool) -> Vec<String> {
    let entries = || levels.iter().flat_map(|keys| &keys.entries);
    let entries = || entries().filter(|entry| is_on(entry, head_width));
    let known = KNOWN.iter().filter_map(|(instead, patterns)| {
        let patterns: Vec<_> =
            patterns.split_whitespace().map(|key| (fold_name(key), key.ends_with('*'))).collect();
        let matches = |entry: &&Entry<'_>| {
            let is = |(key, is_prefix): &(String, bool)| {
                entry.folded.strip_prefix(key).is_some_and(|rest| *is_prefix || rest.is_empty())
            };
            patterns.iter().any(is)
        };
        warning(entries().filter(matches).map(|entry| &entry.name), instead)
    });
    let uneven = levels.iter().flat_map(|keys| &keys.uneven);
    let uneven = warning(uneven, "the layers differ, and each is given the largest value");
    let language_model = levels.last().filter(|_| !says_dense);
    let language_model = language_model.into_iter().flat_map(|keys| &keys.entries);
    let unknown = language_model.filter(|entry| is_unknown_size(entry)).map(|entry| &entry.name);
    known.chain(uneven).chain(warning(unknown, "the experts' memory may differ")).collect()
}

fn warning<'a>(names: impl Iterator<Item = &'a String>, instead: &str) -> Option<String> {
    let mut distinct: Vec<&str> = Vec::new();
    for name in names {
        if distinct.len() < MOST_KEYS_NAMED && !distinct.contains(&&**name) {
            distinct.push(name);
        }
    }
    let verb = if distinct.len() == 1 { "is" } else { "are" };
    (!distinct.is_empty())
        .then(|| format!("{} {verb} not modelled: {instead}", distinct.join(", ")))
}

/// Whether the value asks for anything. Configs also list the features that they turn off.
fn is_on(entry: &Entry<'_>, head_width: usize) -> bool {
    const ORDINARY: [&str; 4] =
        ["fullattention", "slidingattention", "chunkedattention", "attention"];
    match (&*entry.folded, entry.value) {
        ("layertypes" | "layersblocktype", kinds) => {
            items(kinds).iter().filter_map(word).any(|kind| !ORDINARY.contains(&&*kind))
        }
        // Its attention has experts too, and no other key says so.
        ("modeltype", family) => word(family).is_some_and(|family| family == "jetmoe"),
        ("vheaddim", width) => whole_number(width).is_some_and(|width| width != head_width),
        (_, JsonValue::Null) => false,
        (_, JsonValue::Array(items)) => !items.is_empty(),
        (_, JsonValue::Object(keys)) => !keys.is_empty(),
        (_, value) => truth(value) != Some(false) && number(value) != Some(0.0),
    }
}

fn is_unknown_size(entry: &Entry<'_>) -> bool {
    let name = entry.folded.replace("routed", "");
    let has = |words: &[&str]| words.iter().any(|word| name.contains(word));
    let is_size =
        |value: &JsonValue<'_>| matches!(value, JsonValue::Int(1..) | JsonValue::Object(_));
    !entry.was_read
        && has(&EXPERT_WORDS)
        && !has(&HARMLESS_WORDS)
        && items(entry.value).iter().any(is_size)
}
