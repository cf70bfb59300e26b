//! A stream-ordered GPU allocator and NCCL collectives that share one lifetime tracker.
