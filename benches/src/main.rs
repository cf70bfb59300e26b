//! The command that measures ebbtide beside its peers.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use clap::{Parser, ValueEnum};
use ebbtide::{BackendKind, Runtime};
use ebbtide_benches::Workload;
use ebbtide_benches::allocators::{CInterface, Contender, Ours, PeerLibrary};
use ebbtide_benches::measure::{Effort, measure};
use ebbtide_benches::report::{Machine, Report, Row};
use ebbtide_benches::workloads::Family;
use tempfile::NamedTempFile;

/// Plays traces and generated workloads through ebbtide and its peers on the first GPU.
///
/// ebbtide takes its settings from EBBTIDE_CONF. The exit status is 1 if an allocator failed on a workload.
#[derive(Parser)]
#[command(name = "peers", version)]
struct Arguments {
    /// PyTorch memory snapshots, or folders of them.
    #[arg(default_value = "benches/traces")]
    traces: Vec<PathBuf>,
    /// The allocators to measure [default: all]
    #[arg(long, value_delimiter = ',')]
    allocators: Vec<Contender>,
    /// The workloads to play [default: all]
    #[arg(long, value_delimiter = ',')]
    workloads: Vec<Family>,
    /// Of those, the ones with these names in the report [default: all]
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    only: Vec<String>,
    /// ebbtide's backend. The peers need cuda.
    #[arg(long, default_value = "cuda")]
    backend: BackendKind,
    /// The folder that benches/peers/build.sh filled.
    #[arg(long, value_name = "FOLDER", default_value = "target/peers")]
    peers: PathBuf,
    /// How many times each workload is played on an empty allocator.
    #[arg(long, value_name = "COUNT", default_value_t = 3, value_parser = clap::value_parser!(u8).range(1..))]
    first_passes: u8,
    /// After how many passes the settled peak of memory is read.
    #[arg(long, value_name = "COUNT", default_value_t = 10, value_parser = clap::value_parser!(u8).range(1..))]
    passes: u8,
    /// How long to repeat warm passes, for each allocator and workload.
    #[arg(long, value_name = "MS", default_value_t = 100)]
    warm_ms: u64,
    /// How many turns the allocators take at each workload. Each one's fastest turn is reported,
    /// which leaves out the spells in which a shared host is slow.
    #[arg(long, value_name = "COUNT", default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..))]
    rounds: u8,
    /// Also writes the report as JSON.
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
}

fn main() -> ExitCode {
    run(&Arguments::parse()).unwrap_or_else(|error| {
        let _ = writeln!(io::stderr(), "error: {error:#}");
        ExitCode::from(2)
    })
}

fn run(arguments: &Arguments) -> Result<ExitCode> {
    let json =
        arguments.json.as_deref().map(|path| anyhow::Ok((draft_of(path)?, path))).transpose()?;
    let report = measure_all(arguments)?;
    match write!(io::stdout(), "{report}") {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => return Err(error.into()),
        _ => {}
    }
    if let Some((mut draft, path)) = json {
        writeln!(draft, "{}", serde_json::to_string_pretty(&report)?)?;
        draft.persist(path).with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(ExitCode::from(u8::from(report.failures().count() > 0)))
}

fn measure_all(arguments: &Arguments) -> Result<Report> {
    let open_runtime = || Runtime::builder().backend(arguments.backend).open();
    // This runtime keeps the context alive, so that no allocator is charged for making it.
    let idle = open_runtime()?;
    let context = idle.cuda_context().ok();
    let free_bytes = || {
        Ok(context.map(|context| context.mem_get_info()).transpose()?.map(|(free, _)| free as u64))
    };

    let mut contenders = Vec::new();
    for contender in chosen(&arguments.allocators) {
        let is_peer = contender.is_peer();
        ensure!(
            context.is_some() || !is_peer,
            "{} needs the cuda backend; try --allocators ebbtide",
            contender.name()
        );
        contenders.push((
            contender,
            is_peer.then(|| PeerLibrary::load(&arguments.peers, contender)).transpose()?,
        ));
    }

    let effort = |contender: Contender| Effort {
        first_passes: arguments.first_passes.into(),
        warm_time: Duration::from_millis(arguments.warm_ms),
        settled_passes: if contender.is_preset() { 1 } else { arguments.passes.into() },
    };
    let mut rows = Vec::new();
    for workload in workloads(arguments)? {
        let (mut row, start) = (Row::new(&workload), Instant::now());
        for (contender, library) in (0..arguments.rounds).flat_map(|_| &contenders) {
            let effort = effort(*contender);
            let outcome = match library {
                None if *contender == Contender::EbbtideC => {
                    let open = || CInterface::open(idle.device().backend, &workload);
                    measure(&workload, effort, open, free_bytes)
                }
                None => {
                    measure(&workload, effort, || Ours::new(open_runtime()?, &workload), free_bytes)
                }
                Some(library) => measure(&workload, effort, || library.open(&workload), free_bytes),
            };
            row.record(*contender, outcome);
        }
        let _ = writeln!(io::stderr(), "played {} in {:.1?}", workload.name, start.elapsed());
        rows.push(row);
    }

    let version = |library: Option<PeerLibrary>| {
        library.map_or(env!("CARGO_PKG_VERSION").into(), |it| it.version())
    };
    let versions =
        contenders.into_iter().map(|(contender, library)| (contender, version(library))).collect();
    Ok(Report::new(machine(&idle), versions, rows))
}

/// The values that were named, each once, or else all of them.
fn chosen<T: ValueEnum + PartialEq>(named: &[T]) -> impl Iterator<Item = T> {
    T::value_variants().iter().filter(|value| named.is_empty() || named.contains(value)).cloned()
}

fn workloads(arguments: &Arguments) -> Result<Vec<Workload>> {
    let mut workloads = Vec::new();
    for family in chosen(&arguments.workloads) {
        if family == Family::Traces {
            for path in &arguments.traces {
                for file in trace_files(path)? {
                    workloads.push(Workload::from_trace(&file)?);
                }
            }
        }
        workloads.extend(Workload::generated(family));
    }
    for name in &arguments.only {
        ensure!(workloads.iter().any(|it| it.name == *name), "no chosen workload is named {name}");
    }
    workloads.retain(|it| arguments.only.is_empty() || arguments.only.contains(&it.name));
    Ok(workloads)
}

fn trace_files(path: &Path) -> Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let entries = fs::read_dir(path).with_context(|| format!("cannot list {}", path.display()))?;
    let mut files = entries.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    files.retain(|file| {
        file.extension().is_some_and(|extension| extension == "pickle" || extension == "gz")
    });
    files.sort();
    ensure!(!files.is_empty(), "{} has no .pickle or .gz file", path.display());
    Ok(files)
}

/// An empty file beside `path`. Making it first finds a bad path before the run, not after.
fn draft_of(path: &Path) -> Result<NamedTempFile> {
    let absolute = std::path::absolute(path)?;
    let folder = absolute.parent().unwrap_or(&absolute);
    let readable = std::os::unix::fs::PermissionsExt::from_mode(0o666);
    let draft = tempfile::Builder::new().permissions(readable).tempfile_in(folder);
    draft.with_context(|| format!("cannot write {}", path.display()))
}

fn machine(runtime: &Runtime) -> Machine {
    let cpuinfo = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let cpu = cpuinfo.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": "));
    Machine {
        device: runtime.device().name.clone(),
        backend: runtime.device().backend.to_string(),
        cpu: cpu.map_or("an unknown processor", |(_, name)| name).to_owned(),
        cores: thread::available_parallelism().map_or(1, usize::from),
        settings: runtime
            .settings()
            .entries()
            .into_iter()
            .map(|it| (it.key.to_string(), it.value))
            .collect(),
    }
}
