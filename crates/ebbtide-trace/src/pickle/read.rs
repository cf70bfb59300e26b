//! The pickle stack machine, without the opcodes that import or call.

use std::io::Read;

use super::document::{Document, Value};
use super::input::Input;
use super::opcode as op;
use crate::error::{Error, Result};
use crate::limits::Limits;
use crate::units::{Bytes, Count};

/// Parses one pickle, and returns it with its outermost value.
pub(crate) fn read(source: &mut dyn Read, limits: Limits) -> Result<(Document, Value)> {
    let mut input = Input::new(source, limits);
    check_header(input.peek(8)?)?;
    let mut machine = Machine {
        input,
        document: Document::new(limits.parsed_bytes),
        stack: Vec::new(),
        marks: Vec::new(),
        memo: Vec::new(),
    };
    let root = machine.run()?;
    machine.input.drain()?;
    Ok((machine.document, root))
}

fn check_header(header: &[u8]) -> Result<()> {
    let cause = match header {
        [op::PROTO, 2..=5, ..] => return Ok(()),
        [op::PROTO] => return Err(Error::CutOff),
        [op::PROTO, version, ..] => &format!("it has pickle protocol {version}, not 2 to 5"),
        [] => "the file is empty",
        [b'P', b'K', ..] => "it is a zip archive, such as `torch.save` writes",
        [0x1f, 0x8b, ..] => "it is gzipped twice; unpack it once",
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0xfd, b'7', b'z', ..] | [b'B', b'Z', b'h', ..] => {
            "it is compressed with something other than gzip; unpack it first"
        }
        [b'{' | b'[', ..] => "it looks like JSON, and a snapshot is a pickle",
        b"version " => "it looks like a Git LFS pointer; fetch the file with `git lfs pull`",
        [b'<', ..] => "it looks like HTML, and a snapshot is a pickle",
        _ => "it is not a pickle of protocol 2 to 5, plain or gzipped",
    };
    Err(Error::Foreign(cause.into()))
}

struct Machine<'a> {
    input: Input<'a>,
    document: Document,
    stack: Vec<Value>,
    /// The stack's height at each open `MARK`.
    marks: Vec<usize>,
    memo: Vec<Value>,
}

impl Machine<'_> {
    fn run(&mut self) -> Result<Value> {
        loop {
            let opcode = self.input.take(1)?[0];
            if let Some(value) = self.load(opcode)? {
                if self.stack.len() >= Limits::LOOSE_VALUES {
                    let limit = Count(Limits::LOOSE_VALUES as u64);
                    return Err(Error::TooLarge(format!(
                        "over the limit of {limit} values outside any container"
                    )));
                }
                self.stack.try_reserve(1)?;
                self.stack.push(value);
            } else if opcode == op::STOP {
                return self.top();
            } else {
                self.rearrange(opcode)?;
            }
        }
    }

    /// Runs an opcode that makes a value. Returns `None` for every other opcode.
    #[inline]
    fn load(&mut self, opcode: u8) -> Result<Option<Value>> {
        let value = match opcode {
            op::BINGET => self.recall::<1>(),
            op::LONG_BINGET => self.recall::<4>(),
            op::NONE => Ok(Value::NONE),
            op::NEWTRUE => self.document.add_integer(1),
            op::NEWFALSE => self.document.add_integer(0),
            op::BININT1 => self.document.add_integer(self.input.unsigned::<1>()?.into()),
            op::BININT2 => self.document.add_integer(self.input.unsigned::<2>()?.into()),
            op::BININT => self.document.add_integer((self.input.unsigned::<4>()? as i32).into()),
            op::LONG1 => self.long::<1>(),
            op::LONG4 => self.long::<4>(),
            op::BINFLOAT => {
                self.document.add_float(f64::from_bits(self.input.unsigned::<8>()?.swap_bytes()))
            }
            op::SHORT_BINUNICODE | op::SHORT_BINSTRING => {
                self.document.add_text(counted::<1>(&mut self.input)?)
            }
            op::BINUNICODE | op::BINSTRING => {
                self.document.add_text(counted::<4>(&mut self.input)?)
            }
            op::BINUNICODE8 => self.document.add_text(counted::<8>(&mut self.input)?),
            op::SHORT_BINBYTES => counted::<1>(&mut self.input).map(|_| Value::OPAQUE),
            op::BINBYTES => counted::<4>(&mut self.input).map(|_| Value::OPAQUE),
            op::BINBYTES8 | op::BYTEARRAY8 => counted::<8>(&mut self.input).map(|_| Value::OPAQUE),
            op::EMPTY_DICT => self.document.add_dict(),
            op::EMPTY_LIST | op::EMPTY_TUPLE | op::EMPTY_SET => self.document.add_list(),
            op::TUPLE1 | op::TUPLE2 | op::TUPLE3 => {
                let from = self.last((opcode - op::TUPLE1 + 1).into())?;
                self.collect(from, Document::add_list, Document::append)
            }
            op::LIST | op::TUPLE | op::FROZENSET => {
                let from = self.close_mark()?;
                self.collect(from, Document::add_list, Document::append)
            }
            op::DICT => {
                let from = self.close_mark()?;
                self.collect(from, Document::add_dict, Document::set_items)
            }
            op::DUP => self.top(),
            _ => return Ok(None),
        };
        value.map(Some)
    }

    /// Runs an opcode that makes no value.
    #[inline]
    fn rearrange(&mut self, opcode: u8) -> Result<()> {
        match opcode {
            op::MARK if self.marks.len() == Limits::NESTING => {
                let limit = Limits::NESTING;
                return Err(Error::TooLarge(format!(
                    "its nesting is deeper than the limit of {limit} levels"
                )));
            }
            op::MARK => self.marks.push(self.stack.len()),
            op::MEMOIZE => self.remember(self.memo.len())?,
            op::BINPUT => self.input.unsigned::<1>().and_then(|at| self.remember(at as usize))?,
            op::LONG_BINPUT => {
                self.input.unsigned::<4>().and_then(|at| self.remember(at as usize))?
            }
            op::APPEND => self.fill(self.last(1)?, Document::append)?,
            op::SETITEM => self.fill(self.last(2)?, Document::set_items)?,
            op::APPENDS | op::ADDITEMS => {
                self.close_mark().and_then(|from| self.fill(from, Document::append))?
            }
            op::SETITEMS => {
                self.close_mark().and_then(|from| self.fill(from, Document::set_items))?
            }
            op::POP => self.stack.truncate(self.last(1)?),
            op::POP_MARK => self.close_mark().map(|from| self.stack.truncate(from))?,
            op::PROTO => drop(self.input.take(1)?),
            op::FRAME => drop(self.input.take(8)?),
            _ => {
                return Err(match op::runs_code(opcode) {
                    Some(name) => Error::RunsCode(name),
                    None => self.corrupt(&format!("unknown pickle opcode {opcode:#04x}")),
                });
            }
        }
        Ok(())
    }

    #[cold]
    fn corrupt(&self, what: &str) -> Error {
        Error::Corrupt(format!("{what} at byte {}", self.input.position()))
    }

    /// Where the top `count` values start. They must all lie above the innermost mark.
    fn last(&self, count: usize) -> Result<usize> {
        let floor = self.marks.last().copied().unwrap_or(0);
        (self.stack.len().checked_sub(count))
            .filter(|&from| from >= floor)
            .ok_or_else(|| self.corrupt("the pickle's stack runs out"))
    }

    fn top(&self) -> Result<Value> {
        Ok(self.stack[self.last(1)?])
    }

    fn close_mark(&mut self) -> Result<usize> {
        self.marks.pop().ok_or_else(|| self.corrupt("a container ends that never began"))
    }

    /// Moves the values from `from` upwards into the container beneath them.
    fn fill(&mut self, from: usize, put: Put) -> Result<()> {
        let below = from.checked_sub(1).ok_or_else(|| self.corrupt("items have no container"))?;
        put(&mut self.document, self.stack[below], &self.stack[from..])?;
        self.stack.truncate(from);
        Ok(())
    }

    /// Moves the values from `from` upwards into a new container.
    fn collect(
        &mut self,
        from: usize,
        make: fn(&mut Document) -> Result<Value>,
        put: Put,
    ) -> Result<Value> {
        let container = make(&mut self.document)?;
        put(&mut self.document, container, &self.stack[from..])?;
        self.stack.truncate(from);
        Ok(container)
    }

    fn remember(&mut self, at: usize) -> Result<()> {
        // Picklers number the memo densely, so a far-off index is damage, not a reason to grow.
        const LARGEST_GAP: usize = 256;
        let value = self.top()?;
        if let Some(gap) = at.checked_sub(self.memo.len()) {
            if gap > LARGEST_GAP {
                return Err(self.corrupt("a memo index is out of sequence"));
            }
            self.document.charge((gap + 1) * size_of::<Value>())?;
            self.memo.try_reserve(gap + 1)?;
            self.memo.resize(at + 1, Value::OPAQUE);
        }
        self.memo[at] = value;
        Ok(())
    }

    #[inline]
    fn recall<const N: usize>(&mut self) -> Result<Value> {
        let at = self.input.unsigned::<N>()? as usize;
        (self.memo.get(at).copied())
            .ok_or_else(|| self.corrupt("a memo entry is used before it is set"))
    }

    fn long<const N: usize>(&mut self) -> Result<Value> {
        let digits = counted::<N>(&mut self.input)?;
        let negative = digits.last().is_some_and(|&top| top >= 0x80);
        let mut bytes = [if negative { 0xff } else { 0 }; 16];
        let Some(low) = bytes.get_mut(..digits.len()) else {
            return Ok(Value::OPAQUE);
        };
        low.copy_from_slice(digits);
        self.document.add_integer(i128::from_le_bytes(bytes))
    }
}

type Put = fn(&mut Document, Value, &[Value]) -> Result<()>;

/// Bytes that follow their own count, which is `N` bytes wide.
fn counted<'a, const N: usize>(input: &'a mut Input<'_>) -> Result<&'a [u8]> {
    let count = input.unsigned::<N>()?;
    if count > Limits::STRING_BYTES {
        let (count, limit) = (Count(count), Bytes(Limits::STRING_BYTES));
        return Err(Error::TooLarge(format!(
            "a string of {count} bytes exceeds the limit of {limit}"
        )));
    }
    input.take(count as usize)
}
