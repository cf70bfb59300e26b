//! A config's mixture of experts. Nearly every family names its parts in its own way.

use jiter::JsonValue;

use super::keys::{Keys, Names, counts, items, word};
use crate::Experts;
use crate::input::number;
use crate::limits::MAX_LAYERS;

pub(super) const COUNT: Names = &[
    "num_experts",
    "num_local_experts",
    "n_routed_experts",
    "num_routed_experts",
    "moe_num_experts",
    "n_experts",
    "ffn_config.moe_num_experts",
    "moe.num_experts",
];
const PER_TOKEN: Names = &[
    "num_experts_per_tok",
    "num_experts_per_token",
    "experts_per_token",
    "num_selected_experts",
    "n_activated_experts",
    "top_k_experts",
    "moe_top_k",
    "moe_k",
    "ffn_config.moe_top_k",
    "moe.num_experts_per_tok",
];
const WIDTH: Names = &[
    "moe_intermediate_size",
    "expert_intermediate_size",
    "expert_ffn_hidden_size",
    "moe_ffn_hidden_size",
    "moe_inter_dim",
];
const SHARED_COUNT: Names =
    &["n_shared_experts", "num_shared_experts", "num_shared_expert", "moe_num_shared_experts"];
const SHARED_WIDTH: Names = &[
    "shared_expert_intermediate_size",
    "shared_experts_intermediate_size",
    "moe_shared_expert_intermediate_size",
    "shared_intermediate_size",
    "share_expert_dim",
];
/// For families whose `intermediate_size` is an expert's.
pub(super) const DENSE_WIDTH: Names = &[
    "intermediate_size_mlp",
    "dense_intermediate_size",
    "prefix_dense_intermediate_size",
    "first_dense_intermediate_size",
    "mlp_only_intermediate_size",
];
const FIRST_LAYER: Names = &[
    "first_k_dense_replace",
    "num_dense_layers",
    "num_dense_blocks",
    "n_dense_layers",
    "moe_layer_start_index",
];
/// The last layer of every so many has experts.
const STEP: Names = &[
    "decoder_sparse_step",
    "interleave_moe_layer_step",
    "moe_layer_interval",
    "moe_layer_frequency",
];

/// `intermediate` is the config's ordinary MLP width, if it has one.
pub(super) fn read(
    keys: &mut Keys<'_>,
    layers: usize,
    intermediate: Option<usize>,
) -> Result<Option<Experts>, String> {
    let count = keys.count(COUNT)?.unwrap_or(0);
    // Gemma 4's experts come on top of its ordinary MLP.
    let beside_dense = keys.flag(&["enable_moe_block"])?;
    if count < 2 || beside_dense.or(keys.flag(&["is_moe", "use_moe"])?) == Some(false) {
        return Ok(None);
    }
    let width = keys.require(WIDTH, intermediate)?;
    let shared_intermediate = match (keys.count(SHARED_COUNT)?, keys.count(SHARED_WIDTH)?) {
        (Some(count), shared_width) => count * shared_width.unwrap_or(width),
        (None, shared_width) => shared_width.or(beside_dense.and(intermediate)).unwrap_or(0),
    };
    Ok(Some(Experts {
        count,
        per_token: keys.require(PER_TOKEN, None)?,
        intermediate: width,
        shared_intermediate,
        dense_layers: dense_layers(keys, layers.min(MAX_LAYERS))?,
    }))
}

fn dense_layers(keys: &mut Keys<'_>, layers: usize) -> Result<Vec<usize>, String> {
    let first = keys.count(FIRST_LAYER)?.unwrap_or(0);
    // ERNIE writes -1 for the last layer.
    let last = keys.find(&["moe_layer_end_index"])?.and_then(|(_, value)| number(value));
    let last = last.filter(|last| *last >= 0.0).map_or(layers, |last| last as usize);
    let step = keys.size(STEP)?.unwrap_or(1);
    let period = keys.size(&["expert_layer_period"])?.unwrap_or(1);
    let offset = keys.count(&["expert_layer_offset"])?.unwrap_or(0) % period;
    let by_rule = |layer: usize| {
        (first..=last).contains(&layer)
            && (layer + 1).is_multiple_of(step)
            && layer % period == offset
    };
    let mut routed: Vec<bool> = (0..layers).map(by_rule).collect();

    match keys.find(&["moe_layer_freq"])? {
        Some((name, flags @ JsonValue::Array(_))) => {
            routed.iter_mut().zip(counts(&name, flags)?).for_each(|(has, flag)| *has = flag > 0);
        }
        _ => {
            let every = keys.size(&["moe_layer_freq"])?.unwrap_or(1);
            (0..layers).for_each(|layer| routed[layer] &= layer.is_multiple_of(every));
        }
    }
    if let Some(listed) = layer_list(keys, &["moe_layers", "moe_layers_enum"])? {
        routed = (0..layers).map(|layer| listed.binary_search(&layer).is_ok()).collect();
    }
    if let Some(listed) = layer_list(keys, &["mlp_only_layers"])? {
        (0..layers).for_each(|layer| routed[layer] &= listed.binary_search(&layer).is_err());
    }
    if let Some((_, types)) = keys.find(&["mlp_layer_types"])? {
        for (has, kind) in routed.iter_mut().zip(items(types)) {
            *has = word(kind).is_none_or(|kind| kind != "dense");
        }
    }
    Ok((0..layers).filter(|layer| !routed[*layer]).collect())
}

/// Layers' numbers in order, from a list or from text such as `"4,5,6"`.
fn layer_list(keys: &mut Keys<'_>, names: Names) -> Result<Option<Vec<usize>>, String> {
    let Some((name, value)) = keys.find(names)? else { return Ok(None) };
    let mut listed = match value {
        JsonValue::Str(text) => {
            let parts = text.split(',').map(|part| JsonValue::Str(part.into()));
            counts(&name, &JsonValue::Array(Vec::from_iter(parts).into()))?
        }
        list => counts(&name, list)?,
    };
    listed.sort_unstable();
    Ok(Some(listed))
}
