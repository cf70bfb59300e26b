//! From a parsed pickle to a [`Recording`]. Unknown keys and actions are skipped.

use std::collections::BTreeMap;

use super::VERSION;
use super::fields::{Field, Reader};
use crate::error::{Error, Result};
use crate::limits::Limits;
use crate::pickle::{Document, Value};
use crate::recording::{
    Action, Block, Collective, CollectiveCall, Device, EbbtideDetails, Event, Holder, Origin,
    Recording, Segment,
};
use crate::units::Count;

/// Far more than any machine has, and few enough that a report on each stays small.
const MOST_DEVICES: u64 = 256;

pub(super) fn decode(document: &Document, root: Value, limits: Limits) -> Result<Recording> {
    let mut decoder = Decoder {
        reader: Reader::new(document),
        devices: BTreeMap::new(),
        limits,
        records: 0,
        total_bytes: 0,
    };
    let ebbtide = decoder.root(root)?;
    Ok(Recording { devices: decoder.devices, names: decoder.reader.names, ebbtide })
}

/// Says where in the file an invalid field is.
fn within(place: impl FnOnce() -> String) -> impl FnOnce(Error) -> Error {
    |error| match error {
        Error::Invalid(what) => Error::Invalid(format!("{}: {what}", place())),
        other => other,
    }
}

struct Decoder<'a> {
    reader: Reader<'a>,
    devices: BTreeMap<u32, Device>,
    limits: Limits,
    records: u64,
    total_bytes: u64,
}

impl Decoder<'_> {
    fn root(&mut self, root: Value) -> Result<Option<EbbtideDetails>> {
        let document = self.reader.document;
        // `torch.cuda.memory_snapshot()` returns the segments alone.
        if let Some(segments @ [first, ..]) = document.list(root)
            && self.reader.fields(*first, ["total_size"]).is_ok_and(|[size]| !size.is_absent())
        {
            return self.segments(segments).map(|()| None);
        }
        let keys = ["segments", "device_traces", "external_annotations", "ebbtide"];
        let [segments, traces, annotations, ours] = match document.dict(root) {
            Some(_) => self.reader.fields(root, keys)?,
            None => {
                return Err(Error::Foreign(
                    "the pickle does not hold a dict with `segments`".into(),
                ));
            }
        };
        if segments.is_absent() && traces.is_absent() {
            return Err(Error::Foreign(
                "the pickle has neither `segments` nor `device_traces`".into(),
            ));
        }
        let ours = (!ours.is_absent()).then(|| self.details(ours.value)).transpose();
        let ours = ours.map_err(within(|| "ebbtide".into()))?;
        let segments = self.reader.list(segments)?;
        self.segments(segments)?;
        for (ordinal, &trace) in self.reader.list(traces)?.iter().enumerate() {
            self.history(ordinal, trace)?;
        }
        for &annotation in self.reader.items(annotations.value)?.unwrap_or_default() {
            if document.dict(annotation).is_some() {
                self.annotation(annotation)?;
            }
        }
        for device in self.devices.values_mut() {
            device.collectives.sort_by_key(|collective| collective.position);
            device.frees_name_allocation = ours.is_some();
        }
        Ok(ours)
    }

    fn count(&mut self, records: usize) -> Result<()> {
        self.records += records as u64;
        if self.records > self.limits.records {
            let limit = Count(self.limits.records);
            return Err(Error::TooLarge(format!("over the limit of {limit} events and blocks")));
        }
        Ok(())
    }

    /// Reads a size. Bounding the sum of them all here keeps every later sum from overflowing.
    fn size(&mut self, field: Field) -> Result<u64> {
        let size = self.reader.required(field)?;
        self.total_bytes = self.total_bytes.saturating_add(size);
        match self.total_bytes {
            ..0x1000_0000_0000_0000 => Ok(size),
            _ => Err(Error::Invalid("the sizes add up to more than 1 EiB".into())),
        }
    }

    fn device(&mut self, ordinal: u64) -> Result<&mut Device> {
        if ordinal >= MOST_DEVICES {
            return Err(Error::Invalid(format!(
                "device {ordinal} is past the limit of {MOST_DEVICES} devices"
            )));
        }
        Ok(self.devices.entry(ordinal as u32).or_default())
    }

    fn details(&mut self, dict: Value) -> Result<EbbtideDetails> {
        let keys = ["version", "page_size", "pending_budget", "streams"];
        let [version, page, budget, streams] = self.reader.fields(dict, keys)?;
        let version = self.reader.required(version)?;
        if version > VERSION {
            return Err(Error::Invalid(format!(
                "the file has format version {version}, and this build reads up to {VERSION}; update ebbtide"
            )));
        }
        let mut stream_names = BTreeMap::new();
        for &stream in self.reader.list(streams)? {
            let [id, name] = self.reader.fields(stream, ["id", "name"])?;
            stream_names.insert(self.reader.handle(id.value), self.reader.name(name));
        }
        Ok(EbbtideDetails {
            page_bytes: self.size(page)?,
            pending_budget: self.reader.optional(budget),
            stream_names,
        })
    }

    fn segments(&mut self, segments: &[Value]) -> Result<()> {
        self.count(segments.len())?;
        for (at, &segment) in segments.iter().enumerate() {
            self.segment(segment).map_err(within(|| format!("segments[{at}]")))?;
        }
        Ok(())
    }

    fn segment(&mut self, dict: Value) -> Result<()> {
        let keys = [
            "device",
            "address",
            "total_size",
            "stream",
            "segment_pool_id",
            "is_expandable",
            "blocks",
        ];
        let [device, address, size, stream, pool, paged, blocks] =
            self.reader.fields(dict, keys)?;
        let mut segment = Segment {
            address: self.reader.required(address)?,
            size: self.size(size)?,
            stream: self.reader.handle(stream.value),
            pool: match self.reader.document.list(pool.value) {
                Some(&[first, second]) => (self.reader.handle(first), self.reader.handle(second)),
                _ => (0, 0),
            },
            paged: self.reader.optional(paged) == Some(1),
            blocks: Vec::new(),
        };
        let blocks = self.reader.list(blocks)?;
        self.count(blocks.len())?;
        let mut next = segment.address;
        for (at, &block) in blocks.iter().enumerate() {
            next = self
                .block(block, next, &mut segment)
                .map_err(within(|| format!("blocks[{at}]")))?;
        }
        self.device(self.reader.optional(device).unwrap_or(0))?.segments.push(segment);
        Ok(())
    }

    /// Returns where the block ends, since older PyTorch gives blocks no address.
    fn block(&mut self, dict: Value, start: u64, segment: &mut Segment) -> Result<u64> {
        let keys = [
            "address",
            "size",
            "requested_size",
            "state",
            "frames",
            "stream",
            "tag",
            "held_by",
            "history",
        ];
        let [address, size, mut requested, state, mut frames, stream, tag, holder, history] =
            self.reader.fields(dict, keys)?;
        let (address, size) = (self.reader.optional(address).unwrap_or(start), self.size(size)?);
        let end = address.saturating_add(size);
        let pending = match self.reader.text(state) {
            b"inactive" => return Ok(end),
            b"active_pending_free" | b"active_awaiting_free" => true,
            b"" => return Err(state.is_not("a string")),
            _ => false,
        };
        // Up to PyTorch 2.0, a block lists its tenants. One that is in use has only its own.
        if frames.is_absent()
            && let Some(&tenant) = self.reader.list(history)?.first()
        {
            [requested, frames] = self.reader.fields(tenant, ["real_size", "frames"])?;
        }
        let origin = Origin {
            stream: self.reader.optional(stream).unwrap_or(segment.stream),
            stack: self.reader.stack(frames)?,
            tag: self.reader.name(tag),
        };
        let requested =
            self.reader.optional(requested).map_or(size, |requested| requested.min(size));
        let holder = self.holder(holder)?;
        segment.blocks.push(Block { address, size, requested, pending, origin, holder });
        Ok(end)
    }

    fn holder(&mut self, field: Field) -> Result<Option<Box<Holder>>> {
        if self.reader.document.dict(field.value).is_none() {
            return Ok(None);
        }
        let [stream, collective, sequence] =
            self.reader.fields(field.value, ["stream", "collective", "sequence"])?;
        Ok(Some(Box::new(Holder {
            stream: self.reader.handle(stream.value),
            collective: self.reader.name(collective),
            sequence: self.reader.optional(sequence).unwrap_or(0),
        })))
    }

    fn history(&mut self, ordinal: usize, trace: Value) -> Result<()> {
        let not_a_list = || Error::Invalid(format!("device_traces[{ordinal}] is not a list"));
        let entries = self.reader.items(trace)?.ok_or_else(not_a_list)?;
        self.count(entries.len())?;
        let mut events = Vec::new();
        events.try_reserve_exact(entries.len())?;
        for (at, &entry) in entries.iter().enumerate() {
            events.extend(
                self.event(entry).map_err(within(|| format!("device_traces[{ordinal}][{at}]")))?,
            );
        }
        if !events.is_empty() {
            self.device(ordinal as u64)?.events = events;
        }
        Ok(())
    }

    fn event(&mut self, dict: Value) -> Result<Option<Event>> {
        let keys = [
            "action",
            "addr",
            "size",
            "stream",
            "time_us",
            "frames",
            "device_free",
            "tag",
            "held_by",
            "moved",
        ];
        let [action, address, size, stream, time, frames, device_free, tag, holder, moved] =
            self.reader.fields(dict, keys)?;
        let action = match self.reader.text(action) {
            b"alloc" => Action::Allocate,
            b"free_requested" => Action::FreeRequested,
            b"free_completed" | b"free" => Action::FreeCompleted,
            b"segment_alloc" => Action::SegmentAllocate,
            b"segment_free" => Action::SegmentFree,
            b"segment_map" if moved.is_absent() => Action::Map,
            b"segment_map" => Action::MoveIn,
            b"segment_unmap" if moved.is_absent() => Action::Unmap,
            b"segment_unmap" => Action::MoveOut,
            b"oom" => Action::OutOfMemory,
            b"" => return Err(action.is_not("a string")),
            _ => return Ok(None),
        };
        let (address, size) = match action {
            Action::OutOfMemory => {
                (self.reader.optional(device_free).unwrap_or(0), self.reader.required(size)?)
            }
            _ => (self.reader.required(address)?, self.size(size)?),
        };
        Ok(Some(Event {
            action,
            address,
            size,
            time_us: self.reader.optional(time).unwrap_or(0),
            origin: Origin {
                stream: self.reader.handle(stream.value),
                stack: self.reader.stack(frames)?,
                tag: self.reader.name(tag),
            },
            holder: self.holder(holder)?,
        }))
    }

    /// Keeps the annotations that mark the start of a collective.
    fn annotation(&mut self, dict: Value) -> Result<()> {
        let keys = [
            "stage", "name", "device", "time_us", "position", "stream", "sequence", "addr", "size",
        ];
        let [stage, name, device, time, position, stream, sequence, address, size] =
            self.reader.fields(dict, keys)?;
        let (b"START", Some(operation)) =
            (self.reader.text(stage), self.reader.text(name).strip_prefix(b"nccl:"))
        else {
            return Ok(());
        };
        self.count(1)?;
        let reader = &mut self.reader;
        let ordinal = reader.optional(device).and_then(|ordinal| u32::try_from(ordinal).ok());
        let Some(device) = self.devices.get_mut(&ordinal.unwrap_or(0)) else {
            return Ok(());
        };
        let operation = String::from_utf8_lossy(&operation[..operation.len().min(64)]);
        let operation = reader.names.name(operation.trim_start_matches('_').replace('_', "-"));
        let time_us = reader.optional(time).unwrap_or(0);
        let position = match reader.optional(position) {
            Some(position) => position.min(device.events.len() as u64) as usize,
            None => device.events.partition_point(|event| event.time_us <= time_us),
        };
        let call = reader.optional(sequence).map(|sequence| CollectiveCall {
            stream: reader.handle(stream.value),
            sequence,
            address: reader.optional(address).unwrap_or(0),
            bytes: reader.optional(size).unwrap_or(0),
        });
        device.collectives.push(Collective { operation, position, time_us, call });
        Ok(())
    }
}
