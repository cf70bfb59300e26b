//! Typed access to a pickle's values, with a bound on how often shared ones are visited.

use foldhash::HashMap;

use crate::error::{Error, Result};
use crate::limits::Limits;
use crate::names::{Frame, FrameId, Name, Names, Stack};
use crate::pickle::{Document, Value};

/// One key of a dict. A key that is absent has the value `None`.
#[derive(Clone, Copy)]
pub(super) struct Field {
    key: &'static str,
    pub value: Value,
}

impl Field {
    pub fn is_absent(self) -> bool {
        self.value == Value::NONE
    }

    pub fn is_not(self, what: &str) -> Error {
        let key = self.key;
        Error::Invalid(match self.is_absent() {
            true => format!("`{key}` is missing"),
            false => format!("`{key}` is not {what}"),
        })
    }
}

pub(super) struct Reader<'a> {
    pub document: &'a Document,
    pub names: Names,
    visits_left: u64,
    frames: HashMap<Value, FrameId>,
    /// Only long stacks: most short ones are never shared, and cost less to read again.
    long_stacks: HashMap<Value, Stack>,
    scratch: Vec<FrameId>,
}

impl<'a> Reader<'a> {
    pub fn new(document: &'a Document) -> Self {
        Self {
            document,
            names: Names::default(),
            visits_left: document.item_count() * Limits::EXPANSION,
            frames: HashMap::default(),
            long_stacks: HashMap::default(),
            scratch: Vec::new(),
        }
    }

    fn visit(&mut self, count: usize) -> Result<()> {
        self.visits_left = self.visits_left.checked_sub(count as u64).ok_or_else(|| {
            let limit = Limits::EXPANSION;
            Error::TooLarge(format!(
                "its shared values expand past the limit of {limit} times the file's contents"
            ))
        })?;
        Ok(())
    }

    /// Picks the given keys out of a dict in one pass, ignoring all others.
    #[inline]
    pub fn fields<const N: usize>(
        &mut self,
        dict: Value,
        keys: [&'static str; N],
    ) -> Result<[Field; N]> {
        let pairs =
            self.document.dict(dict).ok_or_else(|| Error::Invalid("expected a dict".into()))?;
        self.visit(pairs.len())?;
        let mut fields = keys.map(|key| Field { key, value: Value::NONE });
        for &[key, value] in pairs {
            if let Some(key) = self.document.text(key)
                && let Some(at) = keys.iter().position(|wanted| wanted.as_bytes() == key)
            {
                fields[at].value = value;
            }
        }
        Ok(fields)
    }

    /// An absent list is an empty one.
    pub fn list(&mut self, field: Field) -> Result<&'a [Value]> {
        if field.is_absent() {
            return Ok(&[]);
        }
        self.items(field.value).and_then(|items| items.ok_or_else(|| field.is_not("a list")))
    }

    pub fn items(&mut self, list: Value) -> Result<Option<&'a [Value]>> {
        let items = self.document.list(list);
        self.visit(items.map_or(0, <[Value]>::len))?;
        Ok(items)
    }

    pub fn required(&self, field: Field) -> Result<u64> {
        self.optional(field).ok_or_else(|| field.is_not("an integer from 0 to 2^64"))
    }

    pub fn optional(&self, field: Field) -> Option<u64> {
        u64::try_from(self.document.integer(field.value)?).ok()
    }

    /// An identifier, such as a stream's handle, which may have been saved as signed.
    pub fn handle(&self, value: Value) -> u64 {
        self.document.integer(value).unwrap_or(0) as u64
    }

    pub fn text(&self, field: Field) -> &'a [u8] {
        self.document.text(field.value).unwrap_or_default()
    }

    pub fn name(&mut self, field: Field) -> Name {
        match self.text(field) {
            [] => Name::default(),
            text => self.names.name(text),
        }
    }

    pub fn stack(&mut self, field: Field) -> Result<Stack> {
        let long = self.document.list(field.value).is_some_and(|frames| frames.len() > 32);
        if long && let Some(&stack) = self.long_stacks.get(&field.value) {
            return Ok(stack);
        }
        self.scratch.clear();
        for &frame in self.list(field)? {
            let frame = match self.frames.get(&frame) {
                Some(&known) => known,
                None => self.frame(frame)?,
            };
            self.scratch.push(frame);
        }
        let stack = self.names.stack(&self.scratch);
        if long {
            self.long_stacks.insert(field.value, stack);
        }
        Ok(stack)
    }

    fn frame(&mut self, dict: Value) -> Result<FrameId> {
        // In a file that shares no frames, the cache would only grow.
        const MOST_CACHED: usize = 1 << 16;
        let [function, file, line] = self.fields(dict, ["name", "filename", "line"])?;
        let frame = Frame {
            function: self.name(function),
            file: self.name(file),
            line: self.optional(line).and_then(|line| line.try_into().ok()).unwrap_or(0),
        };
        let id = self.names.frame(frame);
        if self.frames.len() == MOST_CACHED {
            self.frames.clear();
        }
        self.frames.insert(dict, id);
        Ok(id)
    }
}
