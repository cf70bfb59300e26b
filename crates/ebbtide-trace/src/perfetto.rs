//! A history as a Chrome trace, which ui.perfetto.dev opens.

use std::collections::BTreeSet;
use std::io::{self, Write};

use foldhash::HashMap;
use serde_json::{Value, json};

use crate::Recording;
use crate::diagnose::Sites;
use crate::ledger::Ledger;
use crate::recording::{Action, Device, Event};
use crate::units::Bytes;

const VERSION: u32 = 1;
/// Stream tracks are numbered from 1, because stream handles are too wide for a thread id.
const ALLOCATOR_TRACK: usize = 0;

impl Recording {
    /// Writes the history as Chrome trace JSON: a process for each device, with memory counters,
    /// a track for each stream, and a slice for each block while it is withheld.
    pub fn write_perfetto(&self, out: &mut dyn Write) -> io::Result<()> {
        write!(out, r#"{{"otherData":{{"ebbtide_version":{VERSION}}},"traceEvents":["#)?;
        let first_times =
            self.devices.values().filter_map(|device| Some(device.events.first()?.time_us));
        let epoch = first_times.min().unwrap_or(0);
        let mut separator = "\n";
        for (&ordinal, device) in &self.devices {
            let emit = &mut |mut entry: Value| {
                entry["pid"] = (ordinal + 1).into();
                write!(out, "{}{entry}", std::mem::replace(&mut separator, ",\n"))
            };
            let name = format!("device {ordinal} ({})", self.producer());
            emit(json!({"ph": "M", "name": "process_name", "args": {"name": name}}))?;
            Tracks::new(self, device, epoch).write(emit)?;
        }
        out.write_all(b"\n]}\n")
    }
}

type Emit<'a> = &'a mut dyn FnMut(Value) -> io::Result<()>;

struct Tracks<'a> {
    recording: &'a Recording,
    ledger: Ledger<'a>,
    by_stream: HashMap<u64, usize>,
    epoch: u64,
}

impl<'a> Tracks<'a> {
    fn new(recording: &'a Recording, device: &'a Device, epoch: u64) -> Self {
        let of_collectives = device
            .collectives
            .iter()
            .filter_map(|collective| Some(collective.call.as_ref()?.stream));
        let on_streams = device.events.iter().filter(|event| is_on_stream(event));
        let streams: BTreeSet<_> =
            on_streams.map(|event| event.origin.stream).chain(of_collectives).collect();
        Self {
            recording,
            ledger: Ledger::new(device),
            by_stream: streams.into_iter().zip(1..).collect(),
            epoch,
        }
    }

    /// Microseconds since the first event. A history without times gets one for each event.
    fn time(&self, moment: u32) -> u64 {
        let events = &self.ledger.device.events;
        match events.get((moment as usize).clamp(1, events.len().max(1)) - 1) {
            Some(event) if events[events.len() - 1].time_us > 0 => {
                event.time_us.saturating_sub(self.epoch)
            }
            _ => moment.min(self.ledger.end()).into(),
        }
    }

    fn write(&self, emit: Emit<'_>) -> io::Result<()> {
        let mut labels: Vec<_> = self
            .by_stream
            .iter()
            .map(|(&stream, &track)| (track, self.recording.stream_label(stream)))
            .collect();
        labels.push((ALLOCATOR_TRACK, "allocator".into()));
        labels.sort();
        for (track, name) in labels {
            emit(
                json!({"ph": "M", "name": "thread_name", "tid": track + 1, "args": {"name": name}}),
            )?;
        }
        let mut sites = Sites::new(&self.recording.names);
        for (level, event) in self.ledger.levels() {
            let time = self.time(level.moment);
            let bytes = json!({"live": level.in_use, "pending": level.withheld, "reserved": level.reserved});
            emit(json!({"ph": "C", "name": "bytes", "ts": time, "args": bytes}))?;
            if let Some(event) = event {
                emit(self.instant(event, time, &mut sites))?;
            }
        }
        self.write_collectives(emit)?;
        self.write_withheld(emit)
    }

    fn instant(&self, event: &Event, time: u64, sites: &mut Sites<'_>) -> Value {
        let name = match event.action {
            Action::Allocate => "alloc",
            Action::FreeRequested => "free requested",
            Action::FreeCompleted => "free completed",
            Action::SegmentAllocate | Action::Map => "reserve",
            Action::SegmentFree | Action::Unmap => "release",
            Action::MoveIn => "page moved in",
            Action::MoveOut => "page moved out",
            Action::OutOfMemory => "out of memory",
        };
        let names = &self.recording.names;
        let mut args = json!({"bytes": event.size});
        match event.action {
            Action::OutOfMemory => args["device_free"] = event.address.into(),
            _ => args["address"] = format!("{:#x}", event.address).into(),
        }
        if !event.origin.tag.is_empty() {
            args["tag"] = names[event.origin.tag].into();
        }
        if let Some(site) = sites.brief_label(event.origin.stack) {
            args["frame"] = site.into();
        }
        let track = if is_on_stream(event) {
            self.by_stream[&event.origin.stream]
        } else {
            ALLOCATOR_TRACK
        };
        json!({"ph": "i", "s": "t", "name": name, "tid": track + 1, "ts": time, "args": args})
    }

    fn write_collectives(&self, emit: Emit<'_>) -> io::Result<()> {
        self.ledger.device.collectives.iter().try_for_each(|collective| {
            let (track, args) = collective.call.as_ref().map_or((ALLOCATOR_TRACK, json!({})), |call| {
                (self.by_stream[&call.stream], json!({"sequence": call.sequence, "bytes": call.bytes}))
            });
            let name = &self.recording.names[collective.operation];
            let time = collective.time_us.saturating_sub(self.epoch);
            emit(json!({"ph": "i", "s": "t", "name": name, "tid": track + 1, "ts": time, "args": args}))
        })
    }

    fn write_withheld(&self, emit: Emit<'_>) -> io::Result<()> {
        for (index, life) in self.ledger.lives.iter().enumerate() {
            if life.dropped == life.ended {
                continue;
            }
            let holder =
                self.ledger.holders.get(&index).map(|holder| self.recording.holder_label(holder));
            let args = json!({"size": Bytes(life.size).to_string(), "held_by": holder.as_deref().unwrap_or("another stream")});
            for (phase, moment) in [("b", life.dropped), ("e", life.ended)] {
                let (id, time) = (json!({"local": format!("{index:#x}")}), self.time(moment));
                emit(
                    json!({"ph": phase, "cat": "memory", "name": "withheld", "id2": id, "ts": time, "args": args}),
                )?;
            }
        }
        Ok(())
    }
}

fn is_on_stream(event: &Event) -> bool {
    !event.action.adds_range() && !event.action.removes_range()
}
