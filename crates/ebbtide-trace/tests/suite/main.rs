//! One test binary, so that the crate is linked once.

mod diagnosis;
mod fuzz;
mod job;
mod leaks;
mod own_runs;
mod pages;
mod reading;
mod recordings;
mod released;
mod runs;
mod sites;
mod warnings;

use std::path::PathBuf;

use ebbtide_trace::Recording;

const MIB: u64 = 1 << 20;

fn fixture_path(name: &str) -> PathBuf {
    format!("{}/tests/snapshots/{name}.pickle.gz", env!("CARGO_MANIFEST_DIR")).into()
}

fn fixture(name: &str) -> Recording {
    Recording::open(fixture_path(name)).unwrap()
}

/// A fixture's pickle, as Python wrote it.
fn unzipped(name: &str) -> Vec<u8> {
    let mut pickle = Vec::new();
    let file = std::fs::File::open(fixture_path(name)).unwrap();
    std::io::copy(&mut flate2::read::GzDecoder::new(file), &mut pickle).unwrap();
    pickle
}

fn json_of(recording: &Recording) -> serde_json::Value {
    serde_json::to_value(recording.inspect()).unwrap()
}
