//! The keys of `PYTORCH_CUDA_ALLOC_CONF`, which people carry over to `EBBTIDE_CONF`.

const ALWAYS_EXPANDS: &str = "ebbtide always maps pages as it grows, so leave it out";
const NO_SEGMENTS: &str = "ebbtide makes a block of several holes if need be, so leave it out";
const NO_COUNTERPART: &str = "ebbtide has nothing like it, so leave it out";
const PINNED: &str = "it is for PyTorch's pinned memory, so keep it in PYTORCH_CUDA_ALLOC_CONF";

/// From PyTorch's `AllocatorConfig.cpp` and `CUDAAllocatorConfig.cpp`. The one that is missing,
/// `roundup_power2_divisions`, is ours too.
const KEYS: [(&str, &str); 21] = [
    ("backend", "a program chooses ebbtide's backend, with `Builder::backend` or `--backend`"),
    ("expandable_segments", ALWAYS_EXPANDS),
    ("expandable_segments_reserve", ALWAYS_EXPANDS),
    ("expandable_segments_reserve_by_class", ALWAYS_EXPANDS),
    ("garbage_collection_threshold", "use `idle_release`, which takes a time such as 30s"),
    ("graph_capture_record_stream_reuse", NO_COUNTERPART),
    ("large_segment_size_mb", "use `page_size`, which takes a size such as 32MiB"),
    ("max_non_split_rounding_mb", NO_SEGMENTS),
    ("max_split_size_mb", NO_SEGMENTS),
    ("per_process_memory_fraction", "use `limit`, which takes a size such as 70GiB"),
    ("pinned_free_catch_all", PINNED),
    ("pinned_max_cached_size_mb", PINNED),
    ("pinned_max_round_threshold_mb", PINNED),
    ("pinned_num_register_threads", PINNED),
    ("pinned_reserve_segment_size_mb", PINNED),
    ("pinned_use_background_threads", PINNED),
    ("pinned_use_cuda_host_register", PINNED),
    ("pinned_use_hip_host_register", PINNED),
    ("release_lock_on_cudamalloc", NO_COUNTERPART),
    ("release_lock_on_hipmalloc", NO_COUNTERPART),
    ("throw_on_cudamalloc_oom", NO_COUNTERPART),
];

/// What to tell someone who wrote `name`, if that is one of PyTorch's keys or a slip for one.
pub(super) fn advice(name: &str) -> Option<String> {
    let (_, key, remedy) = (KEYS.iter())
        .map(|(key, remedy)| (strsim::normalized_damerau_levenshtein(name, key), key, remedy))
        .filter(|(likeness, ..)| *likeness > 0.8)
        .max_by(|a, b| a.0.total_cmp(&b.0))?;
    Some(format!("`{key}` is PyTorch's key: {remedy}"))
}
