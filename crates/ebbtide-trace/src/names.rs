//! Strings, frames and stacks, each stored once however many events use it.

use std::borrow::Borrow;
use std::hash::Hash;
use std::ops::Index;
use std::sync::Arc;

use foldhash::HashMap;

use crate::limits::Limits;

/// The file of a Rust frame that has a symbol and no debug information.
pub(crate) const RUST_SYMBOL: &str = "<rust>";

/// A string. The default is the empty one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct Name(u32);

impl Name {
    pub fn is_empty(self) -> bool {
        self.0 == 0
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct Frame {
    pub function: Name,
    pub file: Name,
    pub line: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct FrameId(u32);

/// Frames, innermost first. The default has none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Stack(u32);

impl Stack {
    /// Stands for the stack of an allocation that the history no longer has. It has no frames.
    pub const BEFORE_HISTORY: Self = Self(1);

    pub fn is_empty(self) -> bool {
        self == Self::default() || self == Self::BEFORE_HISTORY
    }
}

#[derive(Debug)]
struct Table<T> {
    values: Vec<T>,
    ids: HashMap<T, u32>,
}

impl<T: Clone + Eq + Hash> Table<T> {
    fn new() -> Self {
        Self { values: Vec::new(), ids: HashMap::default() }
    }

    fn intern<K: Eq + Hash + ?Sized>(&mut self, key: &K, own: impl FnOnce(&K) -> T) -> u32
    where
        T: Borrow<K>,
    {
        if let Some(&id) = self.ids.get(key) {
            return id;
        }
        let (id, value) = (self.values.len() as u32, own(key));
        self.values.push(value.clone());
        self.ids.insert(value, id);
        id
    }
}

#[derive(Debug)]
pub(crate) struct Names {
    strings: Table<Arc<str>>,
    frames: Table<Frame>,
    stacks: Table<Arc<[FrameId]>>,
}

impl Default for Names {
    fn default() -> Self {
        let mut names = Self { strings: Table::new(), frames: Table::new(), stacks: Table::new() };
        names.name("");
        names.stack(&[]);
        names.stacks.values.push([].into()); // `Stack::BEFORE_HISTORY`
        names
    }
}

impl Names {
    /// Control characters are replaced, so that a name from a file cannot steer a terminal.
    pub fn name(&mut self, text: impl AsRef<[u8]>) -> Name {
        let bytes = text.as_ref();
        let mut text = String::from_utf8_lossy(&bytes[..bytes.len().min(Limits::NAME_BYTES)]);
        if text.contains(char::is_control) {
            text = text.replace(char::is_control, " ").into();
        }
        Name(self.strings.intern(&*text, |text| text.into()))
    }

    pub fn frame(&mut self, frame: Frame) -> FrameId {
        FrameId(self.frames.intern(&frame, |&frame| frame))
    }

    pub fn stack(&mut self, frames: &[FrameId]) -> Stack {
        Stack(self.stacks.intern(frames, |frames| frames.into()))
    }
}

impl Index<Name> for Names {
    type Output = str;

    fn index(&self, name: Name) -> &str {
        &self.strings.values[name.0 as usize]
    }
}

impl Index<FrameId> for Names {
    type Output = Frame;

    fn index(&self, frame: FrameId) -> &Frame {
        &self.frames.values[frame.0 as usize]
    }
}

impl Index<Stack> for Names {
    type Output = [FrameId];

    fn index(&self, stack: Stack) -> &[FrameId] {
        &self.stacks.values[stack.0 as usize]
    }
}
