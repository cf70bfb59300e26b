//! From ebbtide's own snapshot to a [`Recording`].

use std::backtrace::Backtrace;
use std::panic::Location;
use std::path::PathBuf;
use std::sync::Arc;

use ebbtide::{BlockState, Runtime, Snapshot};
use foldhash::HashMap;

use crate::names::{Frame, FrameId, Names, RUST_SYMBOL, Stack};
use crate::recording::{
    Action, Block, Collective, CollectiveCall, Device, EbbtideDetails, Event, Holder, Origin,
    Recording, Segment,
};

/// Has `runtime` write a snapshot to `path` whenever a request runs out of memory.
///
/// Each failure replaces the file. If it cannot be written, a warning is logged through `tracing`.
/// Turn history on as well, to see what led there.
///
/// ```
/// use ebbtide::{BackendKind, HistoryOptions, Runtime};
///
/// let builder = Runtime::builder().backend(BackendKind::Sim).limit("1GiB");
/// let runtime = builder.history(HistoryOptions::new(100_000)).open()?;
/// # let folder = tempfile::tempdir()?;
/// # let path = folder.path().join("oom.pickle");
/// ebbtide_trace::save_on_out_of_memory(&runtime, &path);
/// assert!(runtime.stream()?.alloc::<u8>(2 << 30).is_err());
/// assert!(path.exists());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn save_on_out_of_memory(runtime: &Runtime, path: impl Into<PathBuf>) {
    let path = path.into();
    runtime.on_out_of_memory(move |_, snapshot| match Recording::from(snapshot).save(&path) {
        Ok(()) => tracing::warn!(path = %path.display(), "out of memory; wrote a snapshot"),
        Err(error) => {
            tracing::warn!(path = %path.display(), %error, "out of memory; cannot write a snapshot")
        }
    });
}

impl From<&Snapshot> for Recording {
    fn from(snapshot: &Snapshot) -> Self {
        let mut converter = Converter::default();
        let mut device = Device { frees_name_allocation: true, ..Device::default() };
        for segment in snapshot.segments.iter().filter(|segment| !segment.asleep) {
            device.segments.push(converter.segment(segment));
        }
        for event in &snapshot.events {
            converter.event(event, &mut device);
        }
        let mut names = converter.names;
        let details = EbbtideDetails {
            page_bytes: snapshot.page_bytes,
            pending_budget: snapshot.pending_budget,
            stream_names: snapshot
                .streams
                .iter()
                .map(|stream| (stream.id, names.name(&stream.name)))
                .collect(),
        };
        Self { devices: [(snapshot.device as u32, device)].into(), names, ebbtide: Some(details) }
    }
}

#[derive(Default)]
struct Converter {
    names: Names,
    /// Resolving a backtrace is slow, and a block's three events share one.
    stacks: HashMap<(&'static Location<'static>, Option<*const Backtrace>), Stack>,
}

impl Converter {
    fn segment(&mut self, segment: &ebbtide::Segment) -> Segment {
        let occupied = segment.blocks.iter().filter(|block| block.state != BlockState::Free);
        let block = |block: &ebbtide::Block| Block {
            address: block.address,
            size: block.bytes,
            requested: block.requested_bytes,
            pending: block.state == BlockState::Pending,
            origin: self.origin_of(block),
            holder: block
                .holders
                .iter()
                .max_by_key(|holder| holder.collective.is_some())
                .map(|holder| self.holder(holder)),
        };
        Segment {
            address: segment.address,
            size: segment.bytes,
            // Pages belong to no stream, and PyTorch's viewer joins ranges only if theirs is equal.
            stream: 0,
            pool: (0, segment.pool_id),
            paged: true,
            blocks: occupied.map(block).collect(),
        }
    }

    fn event(&mut self, event: &ebbtide::Event, device: &mut Device) {
        let time_us = event.time.as_micros() as u64;
        let origin = self.origin(event.stream, event.origin.as_ref());
        let position = device.events.len();
        let mut push = |action: Action, address, holder| {
            let stream =
                if action.adds_range() || action.removes_range() { 0 } else { origin.stream };
            let origin = Origin { stream, ..origin };
            // One growth or trim is many pages, and reads better as one event.
            if matches!(action, Action::Map | Action::Unmap)
                && let Some(last) = device.events.last_mut()
                && (last.action, last.address + last.size) == (action, address)
            {
                last.size += event.bytes;
                return;
            }
            device.events.push(Event {
                action,
                address,
                size: event.bytes,
                time_us,
                origin,
                holder,
            });
        };
        match event.action {
            ebbtide::Action::Alloc => push(Action::Allocate, event.address, None),
            ebbtide::Action::FreeRequested(holder) => push(
                Action::FreeRequested,
                event.address,
                holder.map(|holder| self.holder(&holder)),
            ),
            ebbtide::Action::FreeCompleted => push(Action::FreeCompleted, event.address, None),
            ebbtide::Action::PageCreated => push(Action::Map, event.address, None),
            ebbtide::Action::PageReleased => push(Action::Unmap, event.address, None),
            ebbtide::Action::PageMoved(from) => {
                push(Action::MoveOut, from, None);
                push(Action::MoveIn, event.address, None);
            }
            ebbtide::Action::OutOfMemory(device_free) => {
                push(Action::OutOfMemory, device_free, None)
            }
            ebbtide::Action::Collective(id) => device.collectives.push(Collective {
                operation: self.names.name(id.operation),
                position,
                time_us,
                call: Some(CollectiveCall {
                    stream: event.stream,
                    sequence: id.sequence,
                    address: event.address,
                    bytes: event.bytes,
                }),
            }),
            _ => {}
        }
    }

    fn holder(&mut self, holder: &ebbtide::Holder) -> Box<Holder> {
        let (operation, sequence) =
            holder.collective.map_or(("", 0), |id| (id.operation, id.sequence));
        Box::new(Holder { stream: holder.stream, collective: self.names.name(operation), sequence })
    }

    /// A buffer's label stands after its tag.
    fn origin_of(&mut self, block: &ebbtide::Block) -> Origin {
        let origin = self.origin(block.stream, block.origin.as_ref());
        let Some(known) = block.origin.as_ref().filter(|_| !block.label.is_empty()) else {
            return origin;
        };
        let tag = format!("{} {}", known.tag, block.label);
        Origin { tag: self.names.name(tag.trim_start()), ..origin }
    }

    fn origin(&mut self, stream: u64, origin: Option<&ebbtide::Origin>) -> Origin {
        let Some(origin) = origin else {
            return Origin { stream, ..Origin::default() };
        };
        let names = &mut self.names;
        let key = (origin.site, origin.backtrace.as_ref().map(Arc::as_ptr));
        let stack = *self.stacks.entry(key).or_insert_with(|| {
            let backtrace = origin.backtrace.as_ref().map(ToString::to_string).unwrap_or_default();
            let frames =
                frames_from(origin.site, &backtrace).into_iter().map(|(function, file, line)| {
                    let frame =
                        Frame { function: names.name(function), file: names.name(file), line };
                    names.frame(frame)
                });
            let frames: Vec<FrameId> = frames.collect();
            names.stack(&frames)
        });
        Origin { stream, stack, tag: names.name(origin.tag) }
    }
}

/// Function, file and line from the call site outwards.
///
/// The standard library offers a backtrace's frames only as text: a numbered line with the
/// function, then one with `at FILE:LINE:COLUMN` if there is debug information.
fn frames_from<'a>(site: &'a Location<'a>, backtrace: &'a str) -> Vec<(&'a str, &'a str, u32)> {
    let mut frames = Vec::new();
    for line in backtrace.lines().map(str::trim) {
        if let (Some(place), Some((_, file, number))) =
            (line.strip_prefix("at "), frames.last_mut())
        {
            let mut parts = place.rsplitn(3, ':').skip(1);
            *number = parts.next().and_then(|number| number.parse().ok()).unwrap_or(0);
            *file = parts.next().unwrap_or(place);
        } else if let Some((_, function)) = line.split_once(": ") {
            frames.push((function, "", 0));
        }
    }
    // A program that was put on ebbtide from outside has its call site above the driver's function.
    // In a stripped library that frame has no name, and `site` alone tells.
    let entry = frames.iter().rposition(|frame| frame.0.ends_with("cuMemAllocAsync"));
    if entry.is_some() || site.file().contains("ebbtide-interpose") {
        frames.drain(..entry.map_or(0, |entry| entry + 1));
        for (function, file, _) in &mut frames {
            if file.is_empty() && function.contains("::") {
                *file = RUST_SYMBOL;
            }
        }
        return frames;
    }
    let same_file = |file: &str| {
        !file.is_empty()
            && (file.ends_with(site.file()) || site.file().ends_with(file.trim_start_matches("./")))
    };
    match frames.iter().position(|&(_, file, line)| line == site.line() && same_file(file)) {
        Some(caller) => drop(frames.drain(..caller)),
        None => frames.insert(0, ("", "", 0)),
    }
    frames[0] = (frames[0].0, site.file(), site.line());
    frames
}
