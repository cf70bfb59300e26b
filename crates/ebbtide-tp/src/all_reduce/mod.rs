//! An all-reduce benchmark with the flags, columns and formulas of NVIDIA's nccl-tests.
//!
//! ```
//! use ebbtide::BackendKind;
//! use ebbtide_launch::Launch;
//! use ebbtide_tp::all_reduce::{Benchmark, Growth};
//!
//! let benchmark = Benchmark::new(8, 512, Growth::Factor(8))?;
//! let job = Launch::new().backend(BackendKind::Host).plan()?;
//! let report = job.run(|rank| benchmark.run(rank, &|_| {}))?.expect("rank 0 is here");
//! assert_eq!((report.rows.len(), report.wrong()), (3, 0));
//! # Ok::<(), ebbtide_tp::Error>(())
//! ```

mod measure;
mod raw;
mod report;
mod values;

use ebbtide::{BackendKind, DType, Reduce, Registration, bf16, f16};
use ebbtide_launch::Rank;
pub use report::{Report, Row, Timing};

use crate::error::choose;
use crate::{Error, Result, registered};

const MAX_BYTES: u64 = 1 << 40;
const MAX_SIZES: usize = 10_000;
const MAX_CALLS: usize = 1_000_000;

/// nccl-tests' names, then Rust's.
const DTYPES: [(&str, DType); 14] = [
    ("int8", DType::I8),
    ("uint8", DType::U8),
    ("int32", DType::I32),
    ("uint32", DType::U32),
    ("int64", DType::I64),
    ("uint64", DType::U64),
    ("half", DType::F16),
    ("bfloat16", DType::BF16),
    ("float", DType::F32),
    ("double", DType::F64),
    ("f16", DType::F16),
    ("bf16", DType::BF16),
    ("f32", DType::F32),
    ("f64", DType::F64),
];
const OPS: [(&str, Reduce); 5] = [
    ("sum", Reduce::Sum),
    ("prod", Reduce::Product),
    ("min", Reduce::Min),
    ("max", Reduce::Max),
    ("avg", Reduce::Average),
];

/// The types that a name such as `float`, `bfloat16` or `all` stands for.
pub fn parse_dtypes(name: &str) -> Result<Vec<DType>> {
    one_or_all("type", name, &DTYPES)
}

/// The operations that `sum`, `prod`, `min`, `max`, `avg` or `all` stands for.
pub fn parse_ops(name: &str) -> Result<Vec<Reduce>> {
    one_or_all("operation", name, &OPS)
}

fn one_or_all<T: Copy + PartialEq>(
    what: &str,
    name: &str,
    known: &[(&'static str, T)],
) -> Result<Vec<T>> {
    let all = known.iter().filter(|(name, value)| name_of(*value, known) == *name);
    let all = all.map(|(_, value)| *value).collect();
    choose(what, name, known.iter().map(|&(name, value)| (name, vec![value])).chain([("all", all)]))
}

fn name_of<T: PartialEq>(value: T, known: &[(&'static str, T)]) -> &'static str {
    known.iter().find(|(_, known)| *known == value).map_or("", |(name, _)| name)
}

/// How one size leads to the next.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Growth {
    /// By adding this many bytes.
    Step(u64),
    /// By multiplying.
    Factor(u64),
}

/// The sizes, types and operations to time.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Benchmark {
    sizes: Vec<u64>,
    /// The element types.
    pub dtypes: Vec<DType>,
    /// The operations.
    pub ops: Vec<Reduce>,
    /// Timed calls at each size.
    pub iterations: usize,
    /// Untimed calls before those.
    pub warm_ups: usize,
    /// Checked calls after those, each on fresh data.
    pub checks: usize,
    /// Whether collectives run on the caller's stream, not the communicator's own.
    pub same_stream: bool,
    /// How the buffers are registered with NCCL, if they are.
    pub registration: Option<Registration>,
    /// If above 0, the timed calls are captured in a graph, which is launched this many times.
    pub graph_launches: usize,
}

impl Benchmark {
    /// Sums of `float` from `least` to `most` bytes, with nccl-tests' defaults.
    pub fn new(least: u64, most: u64, growth: Growth) -> Result<Self> {
        let next = |size: &u64| match growth {
            Growth::Step(step) => size.checked_add(step),
            Growth::Factor(factor) => size.checked_mul(factor).map(|size| size.max(1)),
        };
        let sizes = std::iter::successors(Some(least), next).take_while(|size| *size <= most);
        let sizes: Vec<_> = sizes.take(MAX_SIZES + 1).collect();
        let problem = if least > most {
            format!("the smallest size ({least}) is above the largest ({most})")
        } else if most > MAX_BYTES {
            format!("the largest size ({most}) is over the limit of 1 TiB")
        } else if matches!(growth, Growth::Step(0) | Growth::Factor(0 | 1)) {
            "sizes must grow: give a step above 0, or a factor above 1".into()
        } else if sizes.len() > MAX_SIZES {
            format!("that makes over {MAX_SIZES} sizes; give a larger step, or a factor")
        } else {
            let (dtypes, ops) = (vec![DType::F32], vec![Reduce::Sum]);
            return Ok(Self {
                sizes,
                dtypes,
                ops,
                iterations: 20,
                warm_ups: 1,
                checks: 1,
                same_stream: false,
                registration: None,
                graph_launches: 0,
            });
        };
        Err(Error::Input(problem))
    }

    /// Says why the benchmark cannot run on this backend, without starting any rank.
    pub fn check(&self, backend: BackendKind) -> Result<()> {
        if backend == BackendKind::Sim {
            return Err(Error::Input("the sim backend has no times; use cuda or host".into()));
        }
        for (what, count, least) in [
            ("iterations", self.iterations, 1),
            ("warm-ups", self.warm_ups, 0),
            ("checks", self.checks, 0),
            ("graph launches", self.graph_launches, 0),
        ] {
            if !(least..=MAX_CALLS).contains(&count) {
                let range = format!("from {least} to {MAX_CALLS}");
                return Err(Error::Input(format!("the {what} must number {range}, not {count}")));
            }
        }
        Ok(())
    }

    /// Runs it. All the ranks must call it. `progress` sees the report before the first row, and
    /// again after each.
    pub fn run(&self, rank: &Rank, progress: &dyn Fn(&Report)) -> Result<Report> {
        self.check(rank.runtime().device().backend)?;
        rank.communicator().warm_up()?;
        let stream = rank.runtime().stream()?;
        let largest = self.sizes.last().copied().unwrap_or(0);
        let pool =
            self.registration.map(|how| registered::pool(rank, 2, largest, how)).transpose()?;
        let mut report = Report::new(self, rank);
        progress(&report);
        for &dtype in &self.dtypes {
            let measure = match dtype {
                DType::I8 => measure::row::<i8>,
                DType::U8 => measure::row::<u8>,
                DType::I32 => measure::row::<i32>,
                DType::U32 => measure::row::<u32>,
                DType::I64 => measure::row::<i64>,
                DType::U64 => measure::row::<u64>,
                DType::F16 => measure::row::<f16>,
                DType::BF16 => measure::row::<bf16>,
                DType::F32 => measure::row::<f32>,
                DType::F64 => measure::row::<f64>,
                _ => return Err(Error::Input(format!("cannot benchmark {}", dtype.name()))),
            };
            for &op in &self.ops {
                for &size in &self.sizes {
                    report.rows.push(measure(
                        self,
                        rank,
                        (&stream, pool.as_ref()),
                        size as usize / dtype.size(),
                        op,
                    )?);
                    progress(&report);
                }
            }
        }
        Ok(report)
    }
}
