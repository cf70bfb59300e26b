//! Memory snapshots for ebbtide and PyTorch: reading, writing, replay, diagnosis and reports.
