//! Reads a model's dimensions from the text of a `config.json`, as transformers would.

mod experts;
mod families;
mod keys;
#[cfg(test)]
mod tests;
mod unmodelled;

use families::Family;
use jiter::JsonValue;
use keys::{Keys, Names, items, word};

use super::model::Source;
use super::{number, shown};
use crate::Model;

/// Where a model that also takes images or sound keeps its language model.
const INNER: Names = &["text_config", "llm_config", "language_config", "thinker_config"];
const HIDDEN: Names = &["hidden_size", "n_embd", "n_embed", "d_model", "model_dim", "dim"];
const LAYERS: Names = &[
    "num_hidden_layers",
    "n_layer",
    "n_layers",
    "num_layers",
    "num_transformer_layers",
    "decoder_layers",
];
const INTERMEDIATE: Names = &[
    "intermediate_size",
    "n_inner",
    "ffn_hidden_size",
    "ffn_config.ffn_hidden_size",
    "ffn_dim",
    "decoder_ffn_dim",
    "d_ff",
    "inter_dim",
    "hidden_dim",
];
const HEADS: Names = &[
    "num_attention_heads",
    "n_head",
    "n_heads",
    "num_heads",
    "attention_heads",
    "decoder_attention_heads",
];
const KV_HEADS: Names = &[
    "num_key_value_heads",
    "num_kv_heads",
    "n_head_kv",
    "n_kv_heads",
    "attn_config.kv_n_heads",
    "num_attention_groups",
    "num_query_groups",
];
const HEAD_WIDTH: Names = &["head_dim", "attention_head_dim", "kv_channels", "d_kv", "d_head"];
const NORM_EPSILON: f32 = 1e-5;

pub(super) fn parse(name: &str, text: &str) -> Result<Model, String> {
    // Python writes `Infinity` and `NaN`, which strict JSON lacks.
    let root = JsonValue::parse(text.as_bytes(), true)
        .map_err(|error| format!("not JSON: {}", error.description(text.as_bytes())))?;
    let mut levels = Vec::new();
    let (mut keys, family) = language_model(&root, &mut levels)?;
    let layer_kinds = keys.find(&["layer_types", "layers_block_type"])?;
    let mut model = Model {
        name: name.to_owned(),
        hidden: keys.require(HIDDEN, None)?,
        layers: keys.require(LAYERS, layer_kinds.map(|(_, kinds)| items(kinds).len()))?,
        norm_epsilon: norm_epsilon(&mut keys)?,
        intermediate: 0,
        heads: 0,
        kv_heads: 0,
        head_width: 0,
        gated: family.is_gated(),
        experts: None,
        source: Source::default(),
    };
    let mlp = read_mlp(&mut keys, &family, &mut model);
    let attention = read_attention(&mut keys, &mut model);
    model.source.block_error = mlp.and(attention).err();
    let says_dense = model.experts.is_none() && keys.mentions(experts::COUNT);
    levels.push(keys);
    model.source.element = levels.iter_mut().rev().find_map(element);
    model.source.warnings = unmodelled::warnings(&levels, model.head_width, says_dense);
    Ok(model)
}

/// The language model's keys, with its family's defaults. The levels around it go to `outer`.
fn language_model<'a>(
    root: &'a JsonValue<'a>,
    outer: &mut Vec<Keys<'a>>,
) -> Result<(Keys<'a>, Family), String> {
    let mut keys = Keys::of(root).ok_or("not a JSON object")?;
    let mut family = Family(keys.word(&["model_type"])?.unwrap_or_default());
    while let Some(mut inner) = keys.find(INNER)?.and_then(|(_, inner)| Keys::of(inner)) {
        // Some configs have the sizes at the top, and only a stub further in.
        if !inner.mentions(HIDDEN) && keys.mentions(HIDDEN) && keys.mentions(LAYERS) {
            break;
        }
        let implied = if family.0.contains("llava") { "llama".into() } else { family.0 };
        family = Family(inner.word(&["model_type"])?.unwrap_or(implied));
        outer.push(std::mem::replace(&mut keys, inner));
    }
    if family.0.is_empty() && keys.find(&["n_embd"])?.is_some() {
        family.0 = "gpt2".into();
    }
    keys.defaults.extend(family.defaults());
    keys.defaults.extend(family.main_sizes().filter(|_| !outer.is_empty()).into_iter().flatten());
    Ok((keys, family))
}

fn norm_epsilon(keys: &mut Keys<'_>) -> Result<f32, String> {
    let Some((name, value)) = keys.find(&["rms_norm_eps"])? else {
        return Ok(NORM_EPSILON);
    };
    let epsilon = number(value).map(|epsilon| epsilon as f32).filter(|e| (0.0..1.0).contains(e));
    epsilon.ok_or_else(|| format!("{name} must be from 0 to 1, not {}", shown(value)))
}

fn read_mlp(keys: &mut Keys<'_>, family: &Family, model: &mut Model) -> Result<(), String> {
    model.gated |= keys.flag(&["is_gated_act"])? == Some(true);
    let ratio = keys.find(&["expansion_ratio", "mlp_ratio", "intermediate_multiple_size"])?;
    let ratio = ratio.and_then(|(_, ratio)| number(ratio)).or((!model.gated).then_some(4.0));
    let implied = ratio.map(|ratio| (ratio * model.hidden as f64) as u32 as usize);
    // Two families count the gate and the up projection together.
    let halves = if family.is_one_of("qwen moshi") { 2 } else { 1 };
    let width = keys.size(INTERMEDIATE)?.map(|width| width / halves).or(implied);

    model.experts = experts::read(keys, model.layers, width)?;
    let Some(experts) = &model.experts else {
        model.intermediate = width.map_or_else(|| keys.require(INTERMEDIATE, None), Ok)?;
        return Ok(());
    };
    let count_key = keys.find(experts::COUNT)?;
    model.source.experts_key = Some(count_key.map_or("\"model_type\"".into(), |(name, _)| name));
    let unused = experts.dense_layers.is_empty().then_some(experts.intermediate);
    let dense = keys.size(experts::DENSE_WIDTH)?.or(width).or(unused);
    model.intermediate = dense.map_or_else(|| keys.require(INTERMEDIATE, None), Ok)?;
    Ok(())
}

fn read_attention(keys: &mut Keys<'_>, model: &mut Model) -> Result<(), String> {
    let heads = keys.require(HEADS, None)?;
    model.heads = heads;
    // A default that is meant for more heads than these would not load in transformers either.
    keys.defaults.retain(|(key, value)| *key != KV_HEADS[0] || heads.is_multiple_of(*value));
    // Falcon's newer layers ignore `multi_query`.
    let has_one = keys.flag(&["multi_query"])? == Some(true)
        && keys.flag(&["new_decoder_architecture"])? != Some(true);
    model.kv_heads = match keys.flag(&["multi_query_attention"])? {
        Some(true) => keys.require(&["multi_query_group_num"], Some(1))?,
        _ if has_one => 1,
        _ => keys.require(KV_HEADS, Some(heads))?,
    };
    let even = model.hidden.is_multiple_of(heads).then_some(model.hidden / heads);
    let otherwise = even.or(keys.size(&["v_head_dim"])?);
    model.head_width = keys.require(HEAD_WIDTH, otherwise)?;
    Ok(())
}

fn element(keys: &mut Keys<'_>) -> Option<(String, usize)> {
    let (name, value) = keys.find(&["dtype", "torch_dtype"]).ok()??;
    let size = match word(value)?.trim_start_matches("torch") {
        "float32" | "fp32" => 4,
        "bfloat16" | "float16" | "bf16" | "fp16" => 2,
        other if other.starts_with("float8") || other == "fp8" => 1,
        _ => return None,
    };
    Some((name, size))
}
