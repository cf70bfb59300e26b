//! Made-up PyTorch jobs, on a small model of its caching allocator.

use ebbtide_trace::{Inspection, Recording};
use serde_json::{Value, json};

use crate::MIB;

/// Pickles JSON, sharing nothing.
pub fn pickle(value: &Value) -> Vec<u8> {
    fn body(value: &Value) -> Vec<u8> {
        let text =
            |text: &str| [b"X", &(text.len() as u32).to_le_bytes()[..], text.as_bytes()].concat();
        match value {
            Value::Null => b"N".into(),
            Value::Bool(value) => vec![0x89 - u8::from(*value)],
            Value::Number(number) => {
                [&b"\x8a\x10"[..], &number.as_i128().unwrap().to_le_bytes()].concat()
            }
            Value::String(string) => text(string),
            Value::Array(items) => {
                [b"](".into(), items.iter().flat_map(body).collect(), vec![b'e']].concat()
            }
            Value::Object(items) => {
                let items = items.iter().flat_map(|(key, value)| [text(key), body(value)].concat());
                [b"}(".into(), items.collect(), vec![b'u']].concat()
            }
        }
    }
    [b"\x80\x02", &body(value)[..], b"."].concat()
}

pub fn read(snapshot: &Value) -> Recording {
    Recording::read(&pickle(snapshot)[..]).unwrap()
}

/// A segment that holds one block at a time.
struct Segment {
    address: u64,
    size: u64,
    state: &'static str,
    requested: u64,
    frames: Value,
}

#[derive(Default)]
pub struct Job {
    segments: Vec<Segment>,
    pub events: Vec<Value>,
    next_address: u64,
}

impl Job {
    fn log(&mut self, action: &str, address: u64, size: u64, frames: &Value) {
        self.events.push(
            json!({"action": action, "addr": address, "size": size, "stream": 0, "frames": frames}),
        );
    }

    /// `stack` is function names, innermost first, between slashes.
    pub fn alloc(&mut self, stack: &str, bytes: u64) -> u64 {
        let frame = |name| json!({"name": name, "filename": "train.py", "line": 7});
        let frames: Value = stack.split_terminator('/').map(frame).collect();
        let fits = self
            .segments
            .iter()
            .enumerate()
            .filter(|(_, s)| s.state == "inactive" && s.size >= bytes);
        let at =
            fits.min_by_key(|(_, segment)| segment.size).map(|(at, _)| at).unwrap_or_else(|| {
                self.next_address += 1 << 36;
                let address = self.next_address;
                self.log("segment_alloc", address, bytes, &frames);
                self.segments.push(Segment {
                    address,
                    size: bytes,
                    state: "",
                    requested: 0,
                    frames: Value::Null,
                });
                self.segments.len() - 1
            });
        let Segment { address, size, .. } = self.segments[at];
        self.log("alloc", address, bytes, &frames);
        self.segments[at] =
            Segment { address, size, state: "active_allocated", requested: bytes, frames };
        address
    }

    pub fn alloc_many(&mut self, stack: &str, count: usize, bytes: u64) -> Vec<u64> {
        (0..count).map(|_| self.alloc(stack, bytes)).collect()
    }

    fn change(&mut self, address: u64, action: &str, state: &'static str) {
        let segment = self.segments.iter_mut().find(|segment| segment.address == address).unwrap();
        segment.state = state;
        let (size, frames) = (segment.requested, segment.frames.clone());
        self.log(action, address, size, &frames);
    }

    pub fn request_free(&mut self, address: u64) {
        self.change(address, "free_requested", "active_pending_free");
    }

    pub fn complete_free(&mut self, address: u64) {
        self.change(address, "free_completed", "inactive");
    }

    pub fn free(&mut self, address: u64) {
        self.request_free(address);
        self.complete_free(address);
    }

    pub fn temporary(&mut self, stack: &str, bytes: u64) {
        let block = self.alloc(stack, bytes);
        self.free(block);
    }

    pub fn empty_cache(&mut self) {
        for segment in
            self.segments.extract_if(.., |segment| segment.state == "inactive").collect::<Vec<_>>()
        {
            self.log("segment_free", segment.address, segment.size, &json!([]));
        }
    }

    pub fn run_out(&mut self, bytes: u64, device_free: u64) {
        self.events.push(json!({"action": "oom", "size": bytes, "device_free": device_free}));
    }

    pub fn snapshot(&self) -> Value {
        let segment = |s: &Segment| {
            let block = json!({"size": s.size, "requested_size": s.requested, "state": s.state, "frames": s.frames});
            json!({"device": 0, "address": s.address, "total_size": s.size, "blocks": [block]})
        };
        json!({"segments": self.segments.iter().map(segment).collect::<Value>(), "device_traces": [self.events]})
    }

    pub fn inspect(&self) -> Inspection {
        read(&self.snapshot()).inspect()
    }

    /// Each finding's kind, function and size in MiB.
    pub fn findings(&self) -> Vec<String> {
        let findings = self.inspect().findings.into_iter();
        findings
            .map(|f| {
                format!(
                    "{} {} {}",
                    f.kind.name(),
                    f.site.replace(" (train.py:7)", ""),
                    f.bytes >> 20
                )
            })
            .collect()
    }

    pub fn leaks(&self) -> Vec<String> {
        self.findings().into_iter().filter(|finding| finding.starts_with("leak ")).collect()
    }
}

pub const NOTHING: [&str; 0] = [];

/// Weights, and optimizer state that is made in the first step.
pub fn training(steps: usize, mut after_step: impl FnMut(&mut Job, usize)) -> Job {
    let mut job = Job::default();
    job.alloc_many("build", 24, 16 * MIB);
    for step in 0..steps {
        job.temporary("batch", 1024);
        for activation in forward(&mut job) {
            job.free(activation);
        }
        if step == 0 {
            job.alloc_many("_init_group/step", 48, 16 * MIB);
        }
        after_step(&mut job, step);
    }
    job
}

pub fn forward(job: &mut Job) -> Vec<u64> {
    let layer = |_| {
        job.temporary("scratch/forward", MIB);
        job.alloc("forward", 8 * MIB)
    };
    (0..12).map(layer).collect()
}
