//! Tensor-parallel workloads and the collective modes that ebbtide compares.
