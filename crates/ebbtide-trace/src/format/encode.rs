//! From a [`Recording`] to a pickle that PyTorch's tools accept.

use std::io::{self, Write};

use foldhash::HashMap;

use super::VERSION;
use crate::names::{FrameId, Stack};
use crate::pickle::{Memo, Writer};
use crate::recording::{
    Action, Collective, EbbtideDetails, Event, Holder, Origin, Recording, Segment,
};

/// PyTorch calls segments up to this size small.
const SMALL_SEGMENT: u64 = 2 << 20;

pub(super) fn encode(recording: &Recording, out: &mut dyn Write) -> io::Result<()> {
    let mut encoder = Encoder { recording, frames: HashMap::default(), stacks: HashMap::default() };
    let devices = &recording.devices;
    let mut out = Writer::start(out)?;
    out.begin_dict()?;
    out.text("segments")?;
    let segments = devices
        .iter()
        .flat_map(|(&ordinal, device)| device.segments.iter().map(move |s| (ordinal, s)));
    out.list(segments, |out, (ordinal, segment)| encoder.segment(out, ordinal, segment))?;
    out.text("device_traces")?;
    out.list(0..=devices.keys().last().copied().unwrap_or(0), |out, ordinal| {
        let events = devices.get(&ordinal).map_or(&[][..], |device| &device.events);
        out.list(events, |out, event| encoder.event(out, event))
    })?;
    out.text("external_annotations")?;
    let collectives = devices
        .iter()
        .flat_map(|(&ordinal, device)| device.collectives.iter().map(move |c| (ordinal, c)));
    out.list(collectives, |out, (ordinal, collective)| {
        encoder.collective(out, ordinal, collective)
    })?;
    if let Some(details) = &recording.ebbtide {
        out.text("ebbtide")?;
        encoder.details(&mut out, details)?;
    }
    out.end_dict()?;
    out.finish()
}

/// Frames and stacks are shared. Nothing else may be, because the viewer changes the rest in place.
struct Encoder<'a> {
    recording: &'a Recording,
    frames: HashMap<FrameId, Memo>,
    stacks: HashMap<Stack, Memo>,
}

impl Encoder<'_> {
    fn details(&self, out: &mut Writer<'_>, details: &EbbtideDetails) -> io::Result<()> {
        let names = &self.recording.names;
        out.begin_dict()?;
        out.integer_field("version", VERSION)?;
        out.integer_field("page_size", details.page_bytes)?;
        if let Some(budget) = details.pending_budget {
            out.integer_field("pending_budget", budget)?;
        }
        out.text("streams")?;
        out.list(&details.stream_names, |out, (&id, &name)| {
            out.begin_dict()?;
            out.integer_field("id", id)?;
            out.text_field("name", &names[name])?;
            out.end_dict()
        })?;
        out.end_dict()
    }

    fn segment(&mut self, out: &mut Writer<'_>, device: u32, segment: &Segment) -> io::Result<()> {
        let in_use = || segment.blocks.iter().filter(|block| !block.pending);
        out.begin_dict()?;
        out.integer_field("device", device.into())?;
        out.integer_field("address", segment.address)?;
        out.integer_field("total_size", segment.size)?;
        out.integer_field("allocated_size", in_use().map(|block| block.size).sum())?;
        out.integer_field("active_size", segment.blocks.iter().map(|block| block.size).sum())?;
        out.integer_field("requested_size", in_use().map(|block| block.requested).sum())?;
        out.integer_field("stream", segment.stream)?;
        out.text_field(
            "segment_type",
            if segment.size <= SMALL_SEGMENT { "small" } else { "large" },
        )?;
        out.text("segment_pool_id")?;
        out.pair(segment.pool.0, segment.pool.1)?;
        out.text("is_expandable")?;
        out.boolean(segment.paged)?;
        self.stack(out, Stack::default())?;

        // The blocks must cover the segment exactly, so each gap becomes an inactive one.
        let (mut pieces, mut next) = (Vec::new(), segment.address);
        for block in &segment.blocks {
            pieces.push((next, block.address.saturating_sub(next), None));
            pieces.push((block.address, block.size, Some(block)));
            next = block.address.saturating_add(block.size);
        }
        pieces.push((
            next,
            segment.address.saturating_add(segment.size).saturating_sub(next),
            None,
        ));
        pieces.retain(|&(_, size, block)| size > 0 || block.is_some());
        out.text("blocks")?;
        out.list(pieces, |out, (address, size, block)| {
            out.begin_dict()?;
            out.integer_field("address", address)?;
            out.integer_field("size", size)?;
            out.integer_field("requested_size", block.map_or(0, |block| block.requested))?;
            if let Some(block) = block {
                out.text_field(
                    "state",
                    if block.pending { "active_pending_free" } else { "active_allocated" },
                )?;
                self.origin(out, block.origin, block.holder.as_deref())?;
            } else {
                out.text_field("state", "inactive")?;
                self.stack(out, Stack::default())?;
            }
            out.end_dict()
        })?;
        out.end_dict()
    }

    fn event(&mut self, out: &mut Writer<'_>, event: &Event) -> io::Result<()> {
        let action = match event.action {
            Action::Allocate => "alloc",
            Action::FreeRequested => "free_requested",
            Action::FreeCompleted => "free_completed",
            Action::SegmentAllocate => "segment_alloc",
            Action::SegmentFree => "segment_free",
            Action::Map | Action::MoveIn => "segment_map",
            Action::Unmap | Action::MoveOut => "segment_unmap",
            Action::OutOfMemory => "oom",
        };
        out.begin_dict()?;
        out.text_field("action", action)?;
        out.integer_field(
            if event.action == Action::OutOfMemory { "device_free" } else { "addr" },
            event.address,
        )?;
        out.integer_field("size", event.size)?;
        out.integer_field("time_us", event.time_us)?;
        if matches!(event.action, Action::MoveIn | Action::MoveOut) {
            out.text("moved")?;
            out.boolean(true)?;
        }
        self.origin(out, event.origin, event.holder.as_deref())?;
        out.end_dict()
    }

    fn origin(
        &mut self,
        out: &mut Writer<'_>,
        origin: Origin,
        holder: Option<&Holder>,
    ) -> io::Result<()> {
        let names = &self.recording.names;
        out.integer_field("stream", origin.stream)?;
        self.stack(out, origin.stack)?;
        let tag = &names[origin.tag];
        if !tag.is_empty() {
            out.text_field("tag", tag)?;
        }
        // `user_metadata` is what PyTorch's viewer shows; the other keys are for programs.
        let Some(holder) = holder else {
            return out.text_field("user_metadata", tag);
        };
        let shown = format!("{tag} held by {}", self.recording.holder_label(holder));
        out.text_field("user_metadata", shown.trim_start())?;
        out.text("held_by")?;
        out.begin_dict()?;
        out.integer_field("stream", holder.stream)?;
        if !holder.collective.is_empty() {
            out.text_field("collective", &names[holder.collective])?;
            out.integer_field("sequence", holder.sequence)?;
        }
        out.end_dict()
    }

    fn stack(&mut self, out: &mut Writer<'_>, stack: Stack) -> io::Result<()> {
        out.text("frames")?;
        if let Some(&memo) = self.stacks.get(&stack) {
            return out.recall(memo);
        }
        let names = &self.recording.names;
        out.list(&names[stack], |out, &id| {
            if let Some(&memo) = self.frames.get(&id) {
                return out.recall(memo);
            }
            out.begin_dict()?;
            out.text_field("name", &names[names[id].function])?;
            out.text_field("filename", &names[names[id].file])?;
            out.integer_field("line", names[id].line.into())?;
            out.end_dict()?;
            self.frames.insert(id, out.remember()?);
            Ok(())
        })?;
        self.stacks.insert(stack, out.remember()?);
        Ok(())
    }

    /// Collectives go where PyTorch puts its own, since its viewer knows no action for them.
    fn collective(
        &self,
        out: &mut Writer<'_>,
        device: u32,
        collective: &Collective,
    ) -> io::Result<()> {
        let operation = self.recording.names[collective.operation].replace('-', "_");
        out.begin_dict()?;
        out.text_field("stage", "START")?;
        out.text_field("name", &format!("nccl:{operation}"))?;
        out.integer_field("device", device.into())?;
        out.integer_field("time_us", collective.time_us)?;
        out.integer_field("position", collective.position as u64)?;
        if let Some(call) = &collective.call {
            out.integer_field("stream", call.stream)?;
            out.integer_field("sequence", call.sequence)?;
            out.integer_field("addr", call.address)?;
            out.integer_field("size", call.bytes)?;
        }
        out.end_dict()
    }
}
