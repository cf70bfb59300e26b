//! Pickle opcodes, under the names that Python's `pickletools` gives them.

pub const MARK: u8 = 0x28;
pub const EMPTY_TUPLE: u8 = 0x29;
pub const STOP: u8 = 0x2e;
pub const POP: u8 = 0x30;
pub const POP_MARK: u8 = 0x31;
pub const DUP: u8 = 0x32;
pub const BINBYTES: u8 = 0x42;
pub const SHORT_BINBYTES: u8 = 0x43;
pub const BINFLOAT: u8 = 0x47;
pub const BININT: u8 = 0x4a;
pub const BININT1: u8 = 0x4b;
pub const BININT2: u8 = 0x4d;
pub const NONE: u8 = 0x4e;
pub const BINSTRING: u8 = 0x54;
pub const SHORT_BINSTRING: u8 = 0x55;
pub const BINUNICODE: u8 = 0x58;
pub const EMPTY_LIST: u8 = 0x5d;
pub const APPEND: u8 = 0x61;
pub const DICT: u8 = 0x64;
pub const APPENDS: u8 = 0x65;
pub const BINGET: u8 = 0x68;
pub const LONG_BINGET: u8 = 0x6a;
pub const LIST: u8 = 0x6c;
pub const BINPUT: u8 = 0x71;
pub const LONG_BINPUT: u8 = 0x72;
pub const SETITEM: u8 = 0x73;
pub const TUPLE: u8 = 0x74;
pub const SETITEMS: u8 = 0x75;
pub const EMPTY_DICT: u8 = 0x7d;
pub const PROTO: u8 = 0x80;
pub const TUPLE1: u8 = 0x85;
pub const TUPLE2: u8 = 0x86;
pub const TUPLE3: u8 = 0x87;
pub const NEWTRUE: u8 = 0x88;
pub const NEWFALSE: u8 = 0x89;
pub const LONG1: u8 = 0x8a;
pub const LONG4: u8 = 0x8b;
pub const SHORT_BINUNICODE: u8 = 0x8c;
pub const BINUNICODE8: u8 = 0x8d;
pub const BINBYTES8: u8 = 0x8e;
pub const EMPTY_SET: u8 = 0x8f;
pub const ADDITEMS: u8 = 0x90;
pub const FROZENSET: u8 = 0x91;
pub const MEMOIZE: u8 = 0x94;
pub const FRAME: u8 = 0x95;
pub const BYTEARRAY8: u8 = 0x96;

/// The opcode's name, if it imports or calls something.
pub fn runs_code(opcode: u8) -> Option<&'static str> {
    Some(match opcode {
        0x63 => "GLOBAL",
        0x93 => "STACK_GLOBAL",
        0x52 => "REDUCE",
        0x62 => "BUILD",
        0x69 => "INST",
        0x6f => "OBJ",
        0x81 => "NEWOBJ",
        0x92 => "NEWOBJ_EX",
        0x82 => "EXT1",
        0x83 => "EXT2",
        0x84 => "EXT4",
        0x50 => "PERSID",
        0x51 => "BINPERSID",
        _ => return None,
    })
}
