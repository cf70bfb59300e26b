//! Upper bounds on reserved over live bytes, on the simulator with default settings.
//!
//! Each bound is the measured ratio, rounded up to three decimals. Lower it when the ratio falls;
//! `-- --nocapture` prints them all. `8_threads` has none, since its peak depends on the scheduler.

use std::path::Path;

use clap::ValueEnum;
use ebbtide::{BackendKind, Runtime};
use ebbtide_benches::Workload;
use ebbtide_benches::allocators::Ours;
use ebbtide_benches::footprint::reserved_over_live;
use ebbtide_benches::workloads::Family;

const PASSES: usize = 10;

macro_rules! bounds {
    ($($test:ident: $workload:expr => $first:literal, $settled:literal;)*) => {$(
        #[test]
        fn $test() {
            assert_at_most(&$workload, $first, $settled);
        }
    )*};
}

// After the first pass, and after all of them.
bounds! {
    dynamic_batching: trace("dynamic_batching") => 1.006, 1.006;
    gpt2_checkpointing: trace("gpt2_checkpointing") => 1.035, 1.044;
    kv_churn: trace("kv_churn") => 1.016, 1.019;
    llama8b_serve: trace("llama8b_serve") => 1.007, 1.007;
    moe_serve: trace("moe_serve") => 1.011, 1.011;
    resnet50_batches: trace("resnet50_batches") => 1.005, 1.008;
    rl_episode: trace("rl_episode") => 1.011, 1.012;
    hf_llama_generate: trace("extra/hf_llama_generate") => 1.007, 1.008;
    beam_search: trace("held_out/beam_search") => 1.015, 1.015;
    gnn_subgraphs: trace("held_out/gnn_subgraphs") => 1.007, 1.007;
    recommender: trace("held_out/recommender") => 1.014, 1.017;
    unet_denoise: trace("held_out/unet_denoise") => 1.016, 1.018;
    vit_finetune: trace("held_out/vit_finetune") => 1.016, 1.017;
    four_streams: generated("4_streams") => 1.004, 1.004;
    hand_over: generated("hand_over") => 1.081, 1.095;
    few_holes: generated("100_holes") => 4.098, 4.098;
    many_holes: generated("100000_holes") => 1.038, 1.038;
    survivors: generated("survivors") => 1.013, 1.013;
    mixed_survivors: generated("mixed_survivors") => 1.003, 1.003;
    random_lifetimes: generated("random_lifetimes") => 1.141, 1.144;
}

fn trace(name: &str) -> Workload {
    Workload::from_trace(Path::new(&format!("traces/{name}.pickle.gz"))).unwrap()
}

fn generated(name: &str) -> Workload {
    let mut all = Family::value_variants().iter().flat_map(|&family| Workload::generated(family));
    all.find(|workload| workload.name == name).unwrap()
}

fn assert_at_most(workload: &Workload, first_bound: f64, settled_bound: f64) {
    let runtime = Runtime::builder().backend(BackendKind::Sim).open().unwrap();
    let ratios =
        reserved_over_live(workload, Ours::new(runtime, workload).unwrap(), PASSES).unwrap();
    let (first, settled) = (ratios[0], ratios[PASSES - 1]);
    println!("{}: {first:.5} at first, {settled:.5} after {PASSES} passes", workload.name);
    assert!(first >= 1.0, "less was reserved than was live");
    assert!(first <= first_bound, "the first pass is over {first_bound}");
    assert!(settled <= settled_bound, "a later pass is over {settled_bound}");
}
