//! A parsed pickle, in flat arrays.

use crate::error::{Error, Result};
use crate::units::Bytes;

const KIND_BITS: u32 = 3;
const INDEX_LIMIT: usize = 1 << (32 - KIND_BITS);

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    /// `None`, and data that no snapshot field uses: bytes and integers beyond 64 bits.
    Nothing,
    Small,
    Signed,
    Unsigned,
    Float,
    Text,
    List,
    Dict,
}

/// A kind and an index (or a small integer) in one word. Equal values are the same object.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Value(u32);

impl Value {
    pub const NONE: Self = Self::new(Kind::Nothing, 0);
    pub(super) const OPAQUE: Self = Self::new(Kind::Nothing, 1);

    const fn new(kind: Kind, index: usize) -> Self {
        Self((index as u32) << KIND_BITS | kind as u32)
    }

    fn index_if(self, kind: Kind) -> Option<usize> {
        (self.0 & ((1 << KIND_BITS) - 1) == kind as u32).then_some((self.0 >> KIND_BITS) as usize)
    }
}

/// Where a container's items are.
#[derive(Clone, Copy)]
struct Span {
    /// An index into `items`, or into `grown` when `len` is [`Span::GROWN`].
    start: u32,
    len: u32,
}

impl Span {
    const GROWN: u32 = u32::MAX;
}

pub(crate) struct Document {
    numbers: Vec<u64>,
    text: Vec<u8>,
    strings: Vec<Span>,
    containers: Vec<Span>,
    /// The items of containers that were filled in one go, which is nearly all of them.
    items: Vec<Value>,
    grown: Vec<Vec<Value>>,
    item_count: u64,
    used_bytes: u64,
    limit_bytes: u64,
}

impl Document {
    pub(super) fn new(limit_bytes: u64) -> Self {
        Self {
            numbers: Vec::new(),
            text: Vec::new(),
            strings: Vec::new(),
            containers: Vec::new(),
            items: Vec::new(),
            grown: Vec::new(),
            item_count: 0,
            used_bytes: 0,
            // Under this bound, every index fits its field.
            limit_bytes: limit_bytes.min(u64::from(u32::MAX)),
        }
    }

    /// Counts memory against the limit.
    #[inline]
    pub(super) fn charge(&mut self, bytes: usize) -> Result<()> {
        self.used_bytes += bytes as u64;
        if self.used_bytes > self.limit_bytes {
            return Err(self.over_limit());
        }
        Ok(())
    }

    #[cold]
    fn over_limit(&self) -> Error {
        let limit = Bytes(self.limit_bytes);
        Error::TooLarge(format!("its contents exceed the limit of {limit} in memory"))
    }

    fn add_number(&mut self, kind: Kind, bits: u64) -> Result<Value> {
        self.charge(size_of::<u64>())?;
        self.numbers.try_reserve(1)?;
        self.numbers.push(bits);
        Ok(Value::new(kind, self.numbers.len() - 1))
    }

    #[inline]
    pub(super) fn add_integer(&mut self, integer: i128) -> Result<Value> {
        if (0..INDEX_LIMIT as i128).contains(&integer) {
            Ok(Value::new(Kind::Small, integer as usize))
        } else if let Ok(unsigned) = u64::try_from(integer) {
            self.add_number(Kind::Unsigned, unsigned)
        } else if let Ok(signed) = i64::try_from(integer) {
            self.add_number(Kind::Signed, signed as u64)
        } else {
            Ok(Value::OPAQUE)
        }
    }

    pub(super) fn add_float(&mut self, float: f64) -> Result<Value> {
        self.add_number(Kind::Float, float.to_bits())
    }

    pub(super) fn add_text(&mut self, text: &[u8]) -> Result<Value> {
        self.charge(size_of::<Span>() + text.len())?;
        self.strings.try_reserve(1)?;
        self.text.try_reserve(text.len())?;
        self.strings.push(Span { start: self.text.len() as u32, len: text.len() as u32 });
        self.text.extend_from_slice(text);
        Ok(Value::new(Kind::Text, self.strings.len() - 1))
    }

    fn add_container(&mut self, kind: Kind) -> Result<Value> {
        self.charge(size_of::<Span>())?;
        self.containers.try_reserve(1)?;
        self.containers.push(Span { start: 0, len: 0 });
        Ok(Value::new(kind, self.containers.len() - 1))
    }

    /// An empty list. Tuples and sets are lists too.
    pub(super) fn add_list(&mut self) -> Result<Value> {
        self.add_container(Kind::List)
    }

    pub(super) fn add_dict(&mut self) -> Result<Value> {
        self.add_container(Kind::Dict)
    }

    pub(super) fn append(&mut self, list: Value, items: &[Value]) -> Result<()> {
        match list.index_if(Kind::List) {
            Some(index) => self.extend(index, items),
            None => {
                Err(Error::Corrupt("the pickle appends to something that is not a list".into()))
            }
        }
    }

    pub(super) fn set_items(&mut self, dict: Value, keys_and_values: &[Value]) -> Result<()> {
        match dict.index_if(Kind::Dict) {
            Some(index) if keys_and_values.len().is_multiple_of(2) => {
                self.extend(index, keys_and_values)
            }
            _ => Err(Error::Corrupt(
                "the pickle sets an item without a dict or without a value".into(),
            )),
        }
    }

    fn extend(&mut self, container: usize, items: &[Value]) -> Result<()> {
        self.charge(size_of_val(items))?;
        self.item_count += items.len() as u64;
        let Span { start, len } = self.containers[container];
        if len == 0 {
            self.containers[container] =
                Span { start: self.items.len() as u32, len: items.len() as u32 };
            self.items.try_reserve(items.len())?;
            self.items.extend_from_slice(items);
        } else if len == Span::GROWN {
            self.grown[start as usize].try_reserve(items.len())?;
            self.grown[start as usize].extend_from_slice(items);
        } else {
            let mut all = Vec::new();
            all.try_reserve_exact(len as usize + items.len())?;
            all.extend(self.contents(container).iter().chain(items));
            self.grown.try_reserve(1)?;
            self.charge(2 * size_of::<Vec<Value>>() + size_of_val(&all[..]))?;
            self.containers[container] = Span { start: self.grown.len() as u32, len: Span::GROWN };
            self.grown.push(all);
        }
        Ok(())
    }

    fn contents(&self, container: usize) -> &[Value] {
        match self.containers[container] {
            Span { start, len: Span::GROWN } => &self.grown[start as usize],
            Span { start, len } => &self.items[start as usize..][..len as usize],
        }
    }

    /// How many items all containers hold together.
    pub fn item_count(&self) -> u64 {
        self.item_count
    }

    /// An integer, or a float without its fraction.
    #[inline]
    pub fn integer(&self, value: Value) -> Option<i128> {
        let bits = |kind| value.index_if(kind).map(|index| self.numbers[index]);
        (value.index_if(Kind::Small).map(|small| small as i128))
            .or_else(|| bits(Kind::Unsigned).map(i128::from))
            .or_else(|| bits(Kind::Signed).map(|bits| i128::from(bits as i64)))
            .or_else(|| {
                let float = f64::from_bits(bits(Kind::Float)?);
                float.is_finite().then_some(float as i128)
            })
    }

    #[inline]
    pub fn text(&self, value: Value) -> Option<&[u8]> {
        let Span { start, len } = self.strings[value.index_if(Kind::Text)?];
        Some(&self.text[start as usize..][..len as usize])
    }

    pub fn list(&self, value: Value) -> Option<&[Value]> {
        Some(self.contents(value.index_if(Kind::List)?))
    }

    /// Keys and values in the order they were set, so the last of equal keys counts.
    pub fn dict(&self, value: Value) -> Option<&[[Value; 2]]> {
        Some(self.contents(value.index_if(Kind::Dict)?).as_chunks().0)
    }
}
