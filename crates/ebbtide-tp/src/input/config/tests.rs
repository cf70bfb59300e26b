use super::*;
use crate::Experts;

const LLAMA: &str = r#"{"hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 128256,
    "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8}"#;

/// A model of six layers, with `keys` added.
fn with(keys: &str) -> Model {
    let sizes = r#""hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 6,
        "num_attention_heads": 8"#;
    let model = parse("", &format!("{{{sizes}, {keys}}}")).unwrap();
    assert_eq!(model.source.block_error, None, "{keys}");
    model
}

#[test]
fn every_spelling_of_a_config_gives_the_preset() {
    for text in [
        LLAMA.to_owned(),
        LLAMA.to_uppercase(),
        LLAMA.replace("4096", "\"4096\""),
        LLAMA.replace("4096", "4096.0, \"head_dim\": null"),
        LLAMA.replace("4096", "1, \"hidden_size\": 4096"),
        LLAMA.replace("14336", "[14336, 14336]"),
        LLAMA.replace("128256", "[0.0, Infinity, -Infinity, NaN, 18446744073709551616]"),
        format!(r#"{{"hidden_size": 1, "text_config": {LLAMA}}}"#),
        format!(r#"{{"llm_config": {LLAMA}}}"#),
        format!(r#"{{"thinker_config": {{"text_config": {LLAMA}}}}}"#),
        LLAMA.replace("128256", r#"1, "text_config": {"model_type": "gemma"}"#),
        r#"{"model_type": "llava", "text_config": {"model_type": "mistral"}}"#.into(),
    ] {
        assert_eq!(
            parse("llama-3.1-8b", &text),
            Ok(Model::preset("llama-3.1-8b").unwrap()),
            "{text}"
        );
    }
}

#[test]
fn each_family_has_its_own_names_and_defaults() {
    // Hidden, intermediate, layers, heads, key-value heads and their width; then the gate.
    for (keys, sizes, gated) in [
        (
            r#""model_type": "gemma3", "text_config": {"model_type": "gemma3_text",
            "hidden_size": 1920, "intermediate_size": 7680, "num_hidden_layers": 6}"#,
            [1920, 7680, 6, 8, 4, 256],
            true,
        ),
        (r#""model_type": "llava", "text_config": {}"#, [4096, 11008, 32, 32, 32, 128], true),
        (
            r#""model_type": "gpt2", "n_embd": 512, "n_head": 8, "n_layer": 6, "n_inner": null"#,
            [512, 2048, 6, 8, 8, 64],
            false,
        ),
        (
            r#""model_type": "falcon", "hidden_size": 64, "n_head": 8, "n_layer": 2,
            "num_kv_heads": 8"#,
            [64, 256, 2, 8, 1, 8],
            false,
        ),
        (
            r#""model_type": "falcon", "hidden_size": 64, "n_head": 8, "n_layer": 2,
            "num_kv_heads": 2, "multi_query": true, "new_decoder_architecture": true"#,
            [64, 256, 2, 8, 2, 8],
            false,
        ),
        (
            r#""model_type": "mpt", "d_model": 64, "n_heads": 8, "n_layers": 2,
            "expansion_ratio": 3, "attn_config": {"kv_n_heads": 4}"#,
            [64, 192, 2, 8, 4, 8],
            false,
        ),
        (
            r#""model_type": "chatglm", "hidden_size": 64, "ffn_hidden_size": 80, "num_layers": 3,
            "num_attention_heads": 8, "kv_channels": 16, "multi_query_attention": true,
            "multi_query_group_num": 2"#,
            [64, 80, 3, 8, 2, 16],
            true,
        ),
        (
            r#""model_type": "mistral", "dim": 64, "hidden_dim": 80, "n_layers": 3, "n_heads": 16,
            "n_kv_heads": null"#,
            [64, 80, 3, 16, 16, 4],
            true,
        ),
    ] {
        let m = parse("", &format!("{{{keys}}}")).unwrap();
        let read = [m.hidden, m.intermediate, m.layers, m.heads, m.kv_heads, m.head_width];
        assert_eq!((read, m.gated, m.source), (sizes, gated, Source::default()), "{keys}");
    }
    assert_eq!(with(r#""model_type": "qwen""#).intermediate, 48);
}

#[test]
fn experts_are_found_under_each_familys_names() {
    // The experts, those for each token, their width, the shared width, and the dense width.
    for (keys, sizes, dense_layers) in [
        (r#""num_local_experts": 16, "num_experts_per_tok": 2"#, [16, 2, 96, 0, 96], &[][..]),
        (r#""num_local_experts": 32, "experts_per_token": 4"#, [32, 4, 96, 0, 96], &[]),
        (r#""model_type": "mixtral""#, [8, 2, 96, 0, 96], &[]),
        (
            r#""n_routed_experts": 64, "num_experts_per_tok": 6, "moe_intermediate_size": 8,
            "n_shared_experts": 2, "first_k_dense_replace": 1, "moe_layer_freq": 2, "n_group": 8"#,
            [64, 6, 8, 16, 96],
            &[0, 1, 3, 5],
        ),
        (
            r#""num_experts": 60, "num_experts_per_tok": 4, "moe_intermediate_size": 8,
            "shared_expert_intermediate_size": 40, "decoder_sparse_step": 2,
            "mlp_only_layers": [5]"#,
            [60, 4, 8, 40, 96],
            &[0, 2, 4, 5],
        ),
        (
            r#""model_type": "llama4_text", "intermediate_size_mlp": 192, "moe_layers": [1, 3, 5],
            "interleave_moe_layer_step": 2"#,
            [16, 1, 96, 96, 192],
            &[0, 2, 4],
        ),
        (
            r#""model_type": "jamba", "expert_layer_period": 3, "expert_layer_offset": 1"#,
            [16, 2, 96, 0, 96],
            &[0, 2, 3, 5],
        ),
        (
            r#""moe_num_experts": 4, "moe_k": 2, "moe_layer_start_index": 1,
            "moe_layer_end_index": 4"#,
            [4, 2, 96, 0, 96],
            &[0, 5],
        ),
        (
            r#""num_experts": 4, "moe_topk": [2, 2], "num_shared_expert": [1, 1],
            "moe_layer_freq": [0, 1, 1, 1, 0, 1]"#,
            [4, 2, 96, 96, 96],
            &[0, 4],
        ),
        (
            r#""ffn_config": {"moe_num_experts": 4, "moe_top_k": 2}, "moe_layers_enum": "2,3,4""#,
            [4, 2, 96, 0, 96],
            &[0, 1, 5],
        ),
        (
            r#""enable_moe_block": true, "num_experts": 4, "top_k_experts": 2,
            "moe_intermediate_size": 8, "mlp_layer_types": ["dense", "sparse"]"#,
            [4, 2, 8, 96, 96],
            &[0],
        ),
    ] {
        let [count, per_token, intermediate, shared_intermediate, dense] = sizes;
        let dense_layers = dense_layers.to_vec();
        let experts = Experts { count, per_token, intermediate, shared_intermediate, dense_layers };
        let model = with(keys);
        let read = (model.experts, model.intermediate, model.source.warnings);
        assert_eq!(read, (Some(experts), dense, vec![]), "{keys}");
    }
}

#[test]
fn what_is_turned_off_or_takes_no_memory_is_no_warning() {
    for keys in [
        r#""num_experts": 1, "num_experts_per_tok": 1, "expert_layer_period": 2"#,
        r#""model_type": "mixtral", "num_local_experts": null, "num_experts_per_tok": 2"#,
        r#""is_moe": false, "num_experts": 16384, "num_experts_per_tok": 64"#,
        r#""quantization_config": null, "quantization_bit": 0, "is_encoder_decoder": false"#,
        r#""layer_types": ["full_attention", "sliding_attention"], "v_head_dim": 8"#,
        r#""router_aux_loss_coef": 1, "num_expert_group": 8, "sliding_window": 4096"#,
    ] {
        let model = with(keys);
        assert_eq!((model.experts, model.source.warnings), (None, vec![]), "{keys}");
    }
}

#[test]
fn what_is_not_modelled_is_named() {
    for (key, value) in [
        ("quantization_config", r#"{"quant_method": "awq", "bits": 4}"#),
        ("quantization", r#"{"bits": 4}"#),
        ("kv_lora_rank", "512"),
        ("layer_types", r#"["linear_attention", "full_attention"]"#),
        ("hybrid_override_pattern", r#""M-M*""#),
        ("num_nextn_predict_layers", "1"),
        ("vision_config", r#"{"hidden_size": 8}"#),
        ("is_encoder_decoder", "true"),
        ("model_type", r#""jetmoe""#),
        ("num_key_value_heads", "[2, 4]"),
        ("routed_expert_total", "64"),
        ("moe_intermediate_size", "8"),
    ] {
        let warnings = with(&format!("{key:?}: {value}")).source.warnings;
        assert!(matches!(&warnings[..], [one] if one.contains(key)), "{key}: {warnings:?}");
    }
    let outer = format!(r#"{{"quantization_config": {{"bits": 4}}, "text_config": {LLAMA}}}"#);
    assert!(parse("", &outer).unwrap().source.warnings[0].contains("quantization_config"));
}

#[test]
fn a_bad_config_names_the_key() {
    for (from, to, cause) in [
        ("hidden_size", "width", "\"hidden_size\" is missing"),
        ("\"hidden_size\": 4096", "\"model_type\": \"llama\"", "\"hidden_size\" is missing"),
        ("4096", "0", "\"hidden_size\" cannot be 0"),
        ("4096", "NaN", "not NaN"),
        ("4096", "{}", "\"hidden_size\" must be a whole number"),
        ("vocab_size", "Hidden_Size", "disagree"),
        ("vocab_size", "rms_norm_eps", "\"rms_norm_eps\" must be from 0 to 1"),
        ("}", "", "not JSON"),
        ("4096", &"[".repeat(100_000), "recursion limit"),
    ] {
        let error = parse("", &LLAMA.replace(from, to)).unwrap_err();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn a_key_that_only_block_uses_stops_only_that() {
    for (from, to, cause) in [
        ("intermediate_size", "other", "\"intermediate_size\" is missing"),
        ("num_attention_heads", "other", "\"num_attention_heads\" is missing"),
        ("14336", "-1", "\"intermediate_size\" must be a whole number"),
        ("14336", "1e30", "\"intermediate_size\" must be a whole number"),
        ("heads\": 32", "heads\": 24", "\"head_dim\" is missing"),
        ("vocab_size", "num_experts", "\"num_experts_per_tok\" is missing"),
    ] {
        let model = parse("", &LLAMA.replace(from, to)).unwrap();
        assert_eq!((model.hidden, model.layers), (4096, 32));
        let error = model.source.block_error.unwrap();
        assert!(error.contains(cause), "{error}");
    }
}
