//! The C interface of ebbtide, and the PyTorch plug-in built on it.
