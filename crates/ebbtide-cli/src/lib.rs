//! The ebbtide command.
