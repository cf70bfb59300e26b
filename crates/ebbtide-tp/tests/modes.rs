//! Each mode's results on the host backend, and its memory on the simulator.

use std::sync::{Arc, Mutex};

use ebbtide::sim::{Schedule, Sim};
use ebbtide::{Action, BackendKind};
use ebbtide_launch::{Job, Launch};
use ebbtide_tp::{Comparison, Mode, ModeReport, Model, Precision, Report, Workload};

const MIB: u64 = 1 << 20;

fn job(backend: BackendKind, ranks: usize) -> Job {
    Launch::new().backend(backend).ranks(Some(ranks)).plan().unwrap()
}

fn run(job: Job, comparison: &Comparison) -> Report {
    job.run(|rank| comparison.run(rank, &|_| {})).unwrap().unwrap()
}

/// Its token counts are a decode step, and one that neither ranks nor chunks divide.
fn tiny(workload: Workload) -> Comparison {
    let mut model = Model::preset("small").unwrap();
    (model.hidden, model.intermediate, model.layers) = (36, 60, 2);
    (model.heads, model.kv_heads, model.head_width) = (12, 2, 4);
    let mut comparison = Comparison::new(model, vec![1, 37]);
    comparison.workload = workload;
    comparison
}

/// A dense layer, then two with a shared expert and 19 routed ones, of which a token takes two.
fn tiny_mixture() -> Comparison {
    let mut comparison = tiny(Workload::Block);
    let mut experts = Model::preset("deepseek-v3").unwrap().experts.unwrap();
    (experts.count, experts.per_token, experts.dense_layers) = (19, 2, vec![0]);
    (experts.intermediate, experts.shared_intermediate) = (12, 20);
    (comparison.model.experts, comparison.model.layers) = (Some(experts), 3);
    comparison
}

fn llama_8b() -> Comparison {
    Comparison::new(Model::preset("llama-3.1-8b").unwrap(), vec![32768])
}

fn row(report: &Report, mode: Mode) -> &ModeReport {
    report.modes.iter().find(|row| row.name == mode.name()).unwrap()
}

#[test]
fn every_mode_matches_the_unsharded_reference() {
    for (workload, precision, ranks) in [
        (Workload::Projection, Precision::Bf16, 1),
        (Workload::Projection, Precision::F32, 3),
        (Workload::Block, Precision::F16, 2),
        (Workload::Block, Precision::F32, 4),
    ] {
        let mut comparison = tiny(workload);
        comparison.precision = precision;
        let report = run(job(BackendKind::Host, ranks), &comparison);
        assert_eq!(report.modes.len(), 9);
        for mode in &report.modes {
            assert_eq!(mode.wrong, Some(0), "{report}");
            assert_eq!(mode.resident_bytes, report.modes[0].resident_bytes, "{report}");
        }
    }
}

fn experts_match_the_unsharded_reference_on(backend: BackendKind, ranks: [usize; 3]) {
    let variants =
        [(Precision::F32, true, 20), (Precision::Bf16, true, 0), (Precision::F16, false, 20)];
    for ((precision, gated, shared), ranks) in variants.into_iter().zip(ranks) {
        let mut comparison = tiny_mixture();
        (comparison.precision, comparison.model.gated) = (precision, gated);
        comparison.model.experts.as_mut().unwrap().shared_intermediate = shared;
        let report = run(job(backend, ranks), &comparison);
        assert!(report.modes.len() >= 9);
        assert!(report.modes.iter().all(|mode| mode.wrong == Some(0)), "{report}");
    }
}

#[test]
fn experts_match_the_unsharded_reference() {
    experts_match_the_unsharded_reference_on(BackendKind::Host, [4, 2, 1]);
}

#[test]
#[ignore = "needs a GPU"]
fn experts_match_the_unsharded_reference_on_a_gpu() {
    experts_match_the_unsharded_reference_on(BackendKind::Cuda, [1; 3]);
}

#[test]
fn each_rank_holds_its_part_of_every_expert() {
    // Weights in a layer: attention, then the MLPs. DeepSeek's first three layers are dense.
    let mixtral = 32 * (4096 * (2 * 4096 + 2 * 1024) + 8 * 3 * 4096 * 14336);
    let deepseek = 4 * 4 * 7168 * 7168 + 3 * 3 * 7168 * 18432 + (256 + 1) * 3 * 7168 * 2048;
    for (name, layers, weights) in [("mixtral-8x7b", 32, mixtral), ("deepseek-v3", 4, deepseek)] {
        let mut comparison = Comparison::new(Model::preset(name).unwrap(), vec![8]);
        (comparison.workload, comparison.modes) = (Workload::Block, vec![Mode::Inplace]);
        comparison.model.layers = layers;
        let resident = run(job(BackendKind::Sim, 8), &comparison).modes[0].resident_bytes;
        // The rest is the GEMM workspace, and a few rows of activations.
        assert_eq!((resident - 2 * weights / 8) / (2 * MIB), 16, "{name}");
    }
}

fn modes_on_request_match_the_unsharded_reference_on(
    backend: BackendKind,
    modes: &[Mode],
    ranks: [usize; 4],
) {
    // The last has fewer experts than ranks.
    let variants = [
        (Precision::F32, true, 20, 19),
        (Precision::Bf16, true, 0, 19),
        (Precision::F16, false, 20, 8),
        (Precision::F32, true, 0, 3),
    ];
    for ((precision, gated, shared, count), ranks) in variants.into_iter().zip(ranks) {
        let mut comparison = tiny_mixture();
        (comparison.precision, comparison.model.gated) = (precision, gated);
        let experts = comparison.model.experts.as_mut().unwrap();
        (experts.shared_intermediate, experts.count) = (shared, count);
        (comparison.modes, comparison.tokens) = (modes.to_vec(), vec![1, 101]);
        let [eager, replayed] = [false, true].map(|graph| {
            comparison.graph = graph;
            run(job(backend, ranks), &comparison)
        });
        assert_eq!(eager.modes.len(), modes.len());
        for (eager, replayed) in eager.modes.iter().zip(&replayed.modes) {
            assert_eq!(eager.wrong, Some(0), "{} with {count} experts on {ranks}", eager.name);
            assert_eq!(eager.checksum, replayed.checksum, "{}", eager.name);
        }
    }
}

#[test]
fn modes_on_request_match_the_unsharded_reference() {
    modes_on_request_match_the_unsharded_reference_on(
        BackendKind::Host,
        Mode::ON_REQUEST,
        [4, 2, 1, 4],
    );
}

#[test]
#[ignore = "needs a GPU"]
fn expert_parallelism_matches_the_unsharded_reference_on_a_gpu() {
    modes_on_request_match_the_unsharded_reference_on(
        BackendKind::Cuda,
        &[Mode::ExpertParallel],
        [1; 4],
    );
}

#[test]
fn whole_experts_weigh_the_same_and_need_no_buffer_for_every_token() {
    let mut comparison = Comparison::new(Model::preset("mixtral-8x7b").unwrap(), vec![8 * 7 * 512]);
    (comparison.workload, comparison.model.layers) = (Workload::Block, 2);
    comparison.modes = vec![Mode::Inplace, Mode::ExpertParallel];
    let report = run(job(BackendKind::Sim, 8), &comparison);
    let [in_parts, whole] = &report.modes[..] else { panic!("{report}") };
    assert_eq!(in_parts.resident_bytes, whole.resident_bytes);
    // The busiest expert gets two tokens in seven: their rows, then gate, up and their product.
    let rows = 8 * 2 * 512;
    assert_eq!(whole.peak_live_bytes - whole.resident_bytes, rows * (4096 + 3 * 14336) * 2);
}

#[test]
fn a_window_is_one_buffer_and_is_gone_before_the_next_mode() {
    for graph in [false, true] {
        let mut comparison = llama_8b();
        (comparison.model.layers, comparison.graph) = (2, graph);
        comparison.modes = vec![Mode::Inplace, Mode::Window, Mode::Inplace, Mode::Window];
        let report = run(job(BackendKind::Sim, 2), &comparison);
        let peaks: Vec<_> =
            report.modes.iter().map(ModeReport::peak_bytes_above_resident).collect();
        assert_eq!(peaks[..2], peaks[2..], "{report}");
        assert_eq!(peaks[1] / (32 * MIB), 8, "{report}");
    }
}

fn graphs_give_the_same_bits_on(backend: BackendKind, ranks: usize) {
    let mut comparison = tiny_mixture();
    comparison.tokens = vec![8, 37, 8];
    let eager = run(job(backend, ranks), &comparison);
    comparison.graph = true;
    let replayed = run(job(backend, ranks), &comparison);
    assert_eq!(replayed.modes.len(), 5);
    for (eager, replayed) in eager.modes.iter().zip(&replayed.modes) {
        assert_eq!(
            (replayed.wrong, &replayed.checksum),
            (Some(0), &eager.checksum),
            "{}",
            eager.name
        );
    }
}

#[test]
fn graphs_give_the_same_bits() {
    graphs_give_the_same_bits_on(BackendKind::Host, 2);
}

#[test]
#[ignore = "needs a GPU"]
fn graphs_give_the_same_bits_on_a_gpu() {
    graphs_give_the_same_bits_on(BackendKind::Cuda, 1);
}

#[test]
fn a_graph_of_overlap_holds_a_quarter_of_a_buffer_with_collectives_on_their_own_stream() {
    // A buffer of 16 MiB, so that a chunk is a page.
    let mut comparison = tiny(Workload::Projection);
    (comparison.model.hidden, comparison.model.layers) = (16, 1);
    (comparison.tokens, comparison.precision) = (vec![1 << 18], Precision::F32);
    (comparison.modes, comparison.graph, comparison.snapshots) = (vec![Mode::Overlap], true, true);
    let job = job(BackendKind::Host, 2).configure(|builder| builder.set("page_size", "2MiB"));
    let report = run(job, &comparison);
    let overlap = &report.modes[0];
    assert_eq!(overlap.wrong, Some(0));
    // What is resident ends in a partly used page.
    assert_eq!(overlap.peak_bytes_above_resident() / (2 * MIB), 2, "{report}");

    let snapshot = overlap.snapshot.as_ref().unwrap();
    let is_all_reduce =
        |action: &Action| matches!(action, Action::Collective(id) if id.operation == "all-reduce");
    let calls = snapshot.events.iter().filter(|event| is_all_reduce(&event.action));
    let compute = snapshot.streams.iter().find(|stream| stream.name == "compute").unwrap();
    let beside: Vec<_> = calls.map(|event| event.stream != compute.id).collect();
    assert_eq!(beside, [true; 16]);
}

#[test]
fn our_peaks_do_not_depend_on_how_far_ahead_the_host_runs() {
    let report = run(job(BackendKind::Sim, 2), &llama_8b());
    let buffer = report.buffer_bytes;
    assert_eq!((buffer, report.collectives), (256 * MIB, 64));
    for (mode, least, most) in [
        (Mode::Inplace, buffer, buffer),
        (Mode::OutOfPlace, 2 * buffer, 2 * buffer),
        (Mode::Overlap, buffer / 4, buffer / 2),
        (Mode::ReduceScatter, buffer, 3 * buffer / 2),
        (Mode::Detached, buffer, 2 * buffer),
        (Mode::LeakyInplace, 64 * buffer, 64 * buffer),
        (Mode::RecordStream, 64 * buffer, 64 * buffer),
        (Mode::HoldUntilWait, buffer, buffer),
        (Mode::SameStream, 2 * buffer, 2 * buffer),
    ] {
        let row = row(&report, mode);
        assert!(
            (least..=most + 32 * MIB).contains(&row.peak_bytes_above_resident()),
            "{mode}: {report}"
        );
        assert_eq!((row.step_ms, row.wrong), (None, None));
    }
}

#[test]
fn no_mode_races_under_any_schedule() {
    for (schedule, graph) in
        [(Schedule::HostAhead, false), (Schedule::Seeded(1), false), (Schedule::HostAhead, true)]
    {
        let devices = Arc::new(Mutex::new(Vec::new()));
        let opened = Arc::clone(&devices);
        let job = job(BackendKind::Sim, 2).configure(move |builder| {
            let sim = Sim::builder().schedule(schedule).build();
            opened.lock().unwrap().push(sim.clone());
            builder.sim(sim)
        });
        let mut comparison = llama_8b();
        comparison.model.experts = tiny_mixture().model.experts;
        (comparison.model.layers, comparison.workload) = (3, Workload::Block);
        (comparison.tokens, comparison.graph) = (vec![4097, 8, 20000], graph);
        let runs = |mode: &&Mode| **mode != Mode::DriverPool && !(graph && mode.is_baseline());
        comparison.modes.extend(Mode::ALL.iter().chain(Mode::ON_REQUEST).filter(runs));
        run(job, &comparison);
        let violations: Vec<_> = devices.lock().unwrap().iter().map(Sim::violations).collect();
        assert_eq!(violations, [[], []]);
    }
}

#[test]
fn a_baseline_that_runs_out_of_memory_on_one_rank_is_a_row_and_hangs_nobody() {
    let mut comparison = tiny(Workload::Projection);
    (comparison.model.hidden, comparison.model.layers) = (2, 12);
    (comparison.tokens, comparison.precision) = (vec![4096], Precision::F32);
    comparison.modes = vec![Mode::LeakyInplace, Mode::Inplace];
    let report = job(BackendKind::Host, 2)
        .configure(|builder| builder.limit("4MiB").set("page_size", "2MiB"))
        .run(|rank| {
            // This leaves rank 1 room for about half of the 24 buffers.
            let ballast = rank.runtime().stream()?.alloc::<u8>(rank.index() * (7 << 19))?;
            let report = comparison.run(rank, &|_| {});
            drop(ballast);
            report
        });
    let report = report.unwrap().unwrap();
    let outcomes: Vec<_> =
        report.modes.iter().map(|mode| (mode.out_of_memory, mode.wrong)).collect();
    assert_eq!(outcomes, [(true, None), (false, Some(0))]);
    assert!(report.to_string().contains("out of memory"));
}
