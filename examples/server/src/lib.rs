//! A tensor-parallel Llama server on candle and ebbtide.
