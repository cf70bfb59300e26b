//! Programs that know nothing of ebbtide, run under the library.

mod harness;
mod loading;
mod rust_programs;
mod scenarios;
