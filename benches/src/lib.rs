//! Benchmarks of ebbtide beside its peers.
