//! Writes protocol 2, using only opcodes that PyTorch's browser viewer knows.

use std::io::{self, Write};

use foldhash::HashMap;

use super::opcode as op;

/// The viewer spreads each batch into one JavaScript call, so batches stay small.
const BATCH: usize = 1000;

/// A value that was written earlier.
#[derive(Clone, Copy)]
pub(crate) struct Memo(u32);

pub(crate) struct Writer<'a> {
    out: &'a mut dyn Write,
    strings: HashMap<Box<str>, Memo>,
    memo_len: u32,
}

impl<'a> Writer<'a> {
    pub fn start(out: &'a mut dyn Write) -> io::Result<Self> {
        out.write_all(&[op::PROTO, 2])?;
        Ok(Self { out, strings: HashMap::default(), memo_len: 0 })
    }

    pub fn finish(self) -> io::Result<()> {
        self.out.write_all(&[op::STOP])
    }

    fn put(&mut self, opcode: u8, argument: &[u8]) -> io::Result<()> {
        self.out.write_all(&[opcode])?;
        self.out.write_all(argument)
    }

    pub fn boolean(&mut self, value: bool) -> io::Result<()> {
        self.put(if value { op::NEWTRUE } else { op::NEWFALSE }, &[])
    }

    pub fn integer(&mut self, value: u64) -> io::Result<()> {
        if let Ok(byte) = u8::try_from(value) {
            return self.put(op::BININT1, &[byte]);
        }
        if let Ok(word) = i32::try_from(value) {
            return self.put(op::BININT, &word.to_le_bytes());
        }
        // As few bytes as leave the sign bit clear: the viewer turns nine into a BigInt.
        let width = (value.ilog2() + 1) / 8 + 1;
        self.put(op::LONG1, &[width as u8])?;
        self.out.write_all(&u128::from(value).to_le_bytes()[..width as usize])
    }

    pub fn text(&mut self, text: &str) -> io::Result<()> {
        if let Some(&memo) = self.strings.get(text) {
            return self.recall(memo);
        }
        let len = u32::try_from(text.len()).map_err(io::Error::other)?;
        self.put(op::BINUNICODE, &len.to_le_bytes())?;
        self.out.write_all(text.as_bytes())?;
        let memo = self.remember()?;
        self.strings.insert(text.into(), memo);
        Ok(())
    }

    pub fn pair(&mut self, first: u64, second: u64) -> io::Result<()> {
        self.integer(first)?;
        self.integer(second)?;
        self.put(op::TUPLE2, &[])
    }

    /// Opens a dict. Write keys and values in turn, then call [`Self::end_dict`].
    pub fn begin_dict(&mut self) -> io::Result<()> {
        self.put(op::EMPTY_DICT, &[op::MARK])
    }

    pub fn end_dict(&mut self) -> io::Result<()> {
        self.put(op::SETITEMS, &[])
    }

    pub fn integer_field(&mut self, key: &str, value: u64) -> io::Result<()> {
        self.text(key)?;
        self.integer(value)
    }

    pub fn text_field(&mut self, key: &str, value: &str) -> io::Result<()> {
        self.text(key)?;
        self.text(value)
    }

    pub fn list<T>(
        &mut self,
        items: impl IntoIterator<Item = T>,
        mut write: impl FnMut(&mut Self, T) -> io::Result<()>,
    ) -> io::Result<()> {
        self.put(op::EMPTY_LIST, &[])?;
        let mut items = items.into_iter().peekable();
        while items.peek().is_some() {
            self.put(op::MARK, &[])?;
            items.by_ref().take(BATCH).try_for_each(|item| write(self, item))?;
            self.put(op::APPENDS, &[])?;
        }
        Ok(())
    }

    /// Lets the value that was just written be shared.
    pub fn remember(&mut self) -> io::Result<Memo> {
        let memo = Memo(self.memo_len);
        self.memo_len += 1;
        self.put_index(op::BINPUT, op::LONG_BINPUT, memo)?;
        Ok(memo)
    }

    pub fn recall(&mut self, memo: Memo) -> io::Result<()> {
        self.put_index(op::BINGET, op::LONG_BINGET, memo)
    }

    fn put_index(&mut self, short: u8, long: u8, Memo(index): Memo) -> io::Result<()> {
        match u8::try_from(index) {
            Ok(byte) => self.put(short, &[byte]),
            Err(_) => self.put(long, &index.to_le_bytes()),
        }
    }
}
