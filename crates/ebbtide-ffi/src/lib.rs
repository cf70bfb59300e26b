//! The C interface of ebbtide. `include/ebbtide.h` declares it and documents each function.
//!
//! # Safety
//!
//! Every function asks the same of its caller: each pointer is null or valid for its type, each string ends in a null
//! byte, and no handle is used after it has been destroyed. Blocks are looked up, never dereferenced, so a wrong
//! block is an error and not undefined behaviour.

mod blocks;
mod figures;
mod peers;
mod pools;
mod runtime;
mod snapshot;
mod status;
mod stream;
mod table;
