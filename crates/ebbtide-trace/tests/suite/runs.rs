//! Short PyTorch runs with its default settings, from `snapshots/runs/record.py`.

use ebbtide_trace::{FindingKind, Inspection};

use crate::{MIB, fixture};

fn inspect(run: &str) -> Inspection {
    fixture(&format!("runs/{run}")).inspect()
}

/// The function that each leak is charged to, and its MiB.
fn leaks(inspection: &Inspection) -> Vec<(&str, u64)> {
    let leaks = inspection.findings.iter().filter(|finding| finding.kind == FindingKind::Leak);
    leaks.map(|leak| (leak.site.split(" (").next().unwrap(), leak.bytes / MIB)).collect()
}

#[test]
fn whole_healthy_steps_get_neither_a_finding_nor_a_warning() {
    for run in ["three_steps", "wrapped", "replaced_state", "window", "begun_late", "pipeline"] {
        let inspection = inspect(run);
        assert!(inspection.findings.is_empty() && inspection.warnings.is_empty(), "{inspection}");
    }
}

#[test]
fn less_than_a_step_gets_only_a_warning() {
    for (run, words) in [
        ("first_pass", "whole steps"),
        ("checkpointed_pass", "whole steps"),
        ("state_only", "No history"),
    ] {
        let inspection = inspect(run);
        assert!(inspection.findings.is_empty(), "{inspection}");
        assert!(inspection.warnings.concat().contains(words), "{inspection}");
    }
}

#[test]
fn each_planted_leak_is_found() {
    for (run, site, planted_mib) in [
        ("leak_outputs", "leaky", 10 * 8),
        ("leak_graph", "leaky", 8 * 7 * 8),
        ("leak_gradients", "AddmmBackward0", 16 * 4),
        ("leak_weights", "leaky", 6 * 16),
        ("leak_concatenated", "leaky", 12 * 8),
        ("leak_models", "mlp", 5 * 16),
        ("leak_in_the_model", "forward", 8 * 8),
        ("leak_without_stacks", "(no stack)", 12 * 8),
    ] {
        let inspection = inspect(run);
        let (found, mib) = leaks(&inspection)[0];
        // The site may also hold cuBLAS's workspaces, of 33 MiB.
        assert!(found == site && (planted_mib..=planted_mib + 33).contains(&mib), "{inspection}");
    }
}

#[test]
fn every_site_is_a_line_of_the_program_or_a_part_of_the_backward_pass() {
    // PyTorch symbolised these in its three ways: addr2line, fast and dladdr.
    for run in ["three_steps", "replaced_state", "window"] {
        let inspection = inspect(run);
        let sites = || inspection.devices[0].sites.iter().map(|usage| usage.site.as_str());
        let expected = |site: &str| {
            site.contains("(record.py:")
                || site.ends_with("Backward0")
                || matches!(site, "autograd engine" | "(older than the history)")
        };
        assert!(
            sites().all(expected) && sites().any(|site| site == "AddmmBackward0"),
            "{inspection}"
        );
    }
}
