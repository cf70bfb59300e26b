//! What a random program's threads share: the device, what the program may do, and its story.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

use ebbtide::Error;
use ebbtide::sim::Sim;
use fastrand::Rng;

pub struct World {
    pub sim: Sim,
    pub limit: u64,
    /// The most memory that the program can get, under its limit and on its device.
    pub room: u64,
    /// Few programs may hold streams, since waiting behind a gate takes real time.
    pub uses_gates: bool,
    pub uses_failures: bool,
    pub uses_aborts: bool,
    pub uses_threads: bool,
    /// One thread may capture a stream that the other is using.
    pub shares_captures: bool,
    /// Never with threads: a fence over every stream would ruin a capture that begins meanwhile.
    pub uses_untracked: bool,
    /// A forgotten guard rules out captures on its stream, so most programs have none.
    pub forgets_guards: bool,
    pub has_injected: AtomicBool,
    pub has_aborted: AtomicBool,
    pub has_foreign_graphs: AtomicBool,
    pub joins: AtomicU64,
    /// How often a peer has aborted, which dooms every communicator that was open.
    pub peer_aborts: Mutex<u64>,
    /// Reads of a failed call's output, all of which were refused.
    pub refused_reads: AtomicU64,
    story: Mutex<Vec<(&'static str, Option<Error>)>>,
}

impl World {
    pub fn new(sim: Sim, limit: u64, capacity: u64, seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed.rotate_left(32) ^ 1);
        let uses_threads = rng.u8(..5) == 0;
        Self {
            sim,
            limit,
            room: limit.min(capacity),
            uses_gates: rng.u8(..4) == 0,
            uses_failures: rng.u8(..4) == 0,
            uses_aborts: rng.u8(..3) == 0,
            uses_threads,
            shares_captures: uses_threads && rng.bool(),
            uses_untracked: !uses_threads && rng.u8(..4) == 0,
            forgets_guards: rng.u8(..6) == 0,
            has_injected: false.into(),
            has_aborted: false.into(),
            has_foreign_graphs: false.into(),
            joins: 0.into(),
            peer_aborts: 0.into(),
            refused_reads: 0.into(),
            story: Mutex::default(),
        }
    }

    /// Notes a step before it runs, so that the story has the one that panics. Returns its place.
    pub fn begin(&self, name: &'static str) -> usize {
        let mut story = self.story.lock().unwrap();
        story.push((name, None));
        story.len() - 1
    }

    /// Panics if the program has done nothing that could cause this error.
    pub fn fail(&self, place: usize, error: Error) {
        self.story.lock().unwrap()[place].1 = Some(error.clone());
        assert!(self.can_explain(&error), "unexpected {error:?}");
    }

    pub fn story(&self) -> String {
        let line = |(name, error): &(_, Option<Error>)| match error {
            Some(error) => format!("  {name}: {}\n", error.to_string().lines().next().unwrap()),
            None => format!("  {name}\n"),
        };
        self.story.lock().unwrap().iter().map(line).collect()
    }

    /// Whether a failure has been injected or a communicator aborted.
    pub fn is_sabotaged(&self) -> bool {
        self.has_injected.load(SeqCst) || self.has_aborted.load(SeqCst)
    }

    fn can_explain(&self, error: &Error) -> bool {
        match error {
            Error::OutOfMemory(_) | Error::Unavailable(_) | Error::Capture(_) => true,
            Error::Timeout { .. } => self.uses_gates,
            Error::Collective(_) => self.is_sabotaged(),
            Error::Driver { message, .. } => {
                self.has_injected.load(SeqCst) && message == "injected failure"
            }
            _ => false,
        }
    }
}
