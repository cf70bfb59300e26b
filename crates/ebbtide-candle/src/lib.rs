//! ebbtide's collectives and allocator for candle.
