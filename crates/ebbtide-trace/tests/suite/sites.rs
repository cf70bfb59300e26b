//! Which call site a block is charged to.

use serde_json::{Value, json};

use crate::MIB;
use crate::job::{Job, read};

type Frame<'a> = (&'a str, &'a str, u32);

fn frames(stack: &[Frame<'_>]) -> Value {
    let frame = |(name, file, line): &Frame| json!({"name": name, "filename": file, "line": line});
    stack.iter().map(frame).collect()
}

fn allocated_from(stacks: &[&[Frame<'_>]]) -> Value {
    let event =
        |(at, stack)| json!({"action": "alloc", "addr": at, "size": MIB, "frames": frames(stack)});
    json!({"device_traces": [stacks.iter().copied().enumerate().map(event).collect::<Value>()]})
}

/// Each site with its MiB at the peak.
fn ranking(snapshot: &Value) -> Vec<String> {
    let sites = read(snapshot).inspect().devices.remove(0).sites.into_iter();
    sites.map(|usage| format!("{} {}", usage.site, usage.bytes_at_peak / MIB)).collect()
}

const ALLOCATOR: [Frame; 2] = [
    ("torch::unwind::unwind()", "??", 0),
    ("c10::cuda::CUDACachingAllocator::Native::NativeCachingAllocator::allocate()", "", 0),
];

/// As each of PyTorch's ways to symbolise gives them, with and without debug information.
const NATIVE: [Frame; 10] = [
    ("execute_native_thread_routine", "thread48.o", 0),
    ("execute_native_thread_routine", "/opt/conda/lib/libstdc++.so.6", 901_715),
    ("start_thread", "./nptl/pthread_create.c", 442),
    ("clone3", "../sysdeps/unix/sysv/linux/x86_64/clone3.S", 81),
    ("_M_run", "/usr/include/c++/11/thread", 211),
    ("void at::native::gpu_kernel<float>()", "Loops.cuh", 117),
    ("_PyEval_EvalFrameDefault", "Python/generated_cases.c.h", 813),
    ("Py_RunMain", "python3.12", 1_204_101),
    ("_start", "python", 1_204_101),
    ("PyObject_Call", "", 0),
];

#[test]
fn a_backward_allocation_is_charged_to_its_autograd_node() {
    for (function, site) in [
        (
            "torch::autograd::generated::MmBackward0::apply(std::vector<at::Tensor>&&)",
            "MmBackward0",
        ),
        ("torch::autograd::generated::GeluBackward0_apply_functional(bool)", "GeluBackward0"),
        ("torch::autograd::AccumulateGrad::apply(std::vector<at::Tensor>&&)", "AccumulateGrad"),
        ("torch::autograd::CppNode<vision::ops::RoiAlign>::apply()", "vision::ops::RoiAlign"),
        ("torch::autograd::InputBuffer::add(unsigned long)", "autograd engine"),
    ] {
        let inner = [
            ("at::_ops::mm::call(at::Tensor const&)", "??", 0),
            ("torch::autograd::generated::details::mm_mat1_backward()", "??", 0),
            (function, "Functions_2.cpp", 0),
            ("torch::autograd::Engine::evaluate_function()", "??", 0),
        ];
        let on_its_own_thread = [&ALLOCATOR[..], &inner, &NATIVE].concat();
        let on_the_callers = [&ALLOCATOR[..], &inner, &[("main", "train.py", 3)]].concat();
        let snapshot = allocated_from(&[&on_its_own_thread, &on_the_callers]);
        assert_eq!(ranking(&snapshot), [format!("{site} 2")]);
    }
}

#[test]
fn no_native_frame_comes_before_a_line_of_source() {
    for (source, site) in [
        (("backward", "ops.py", 9), "backward (ops.py:9) 1"),
        (("<module>", "<ipython-input-3-1f>", 2), "<module> (<ipython-input-3-1f>:2) 1"),
        (("main", "/home/me/train", 4), "main (/home/me/train:4) 1"),
        (("relu", "torch/nn/functional.py", 5), "relu (torch/nn/functional.py:5) 1"),
    ] {
        let node = ("torch::autograd::PyNode::apply()", "??", 0);
        let stack = [&ALLOCATOR[..], &NATIVE, &[source, node], &NATIVE].concat();
        assert_eq!(ranking(&allocated_from(&[&stack])), [site]);
    }
}

#[test]
fn a_native_thread_outside_autograd_is_charged_to_its_operator() {
    let operators =
        [("at::_ops::empty_strided::call()", "??", 0), ("at::_ops::cat::call()", "??", 0)];
    let stacks = [[&ALLOCATOR[..], &operators, &NATIVE].concat(), NATIVE.into()];
    assert_eq!(
        ranking(&allocated_from(&[&stacks[0], &stacks[0], &stacks[1]])),
        ["aten::cat 2", "(no stack) 1"]
    );
}

#[test]
fn the_timeline_names_the_call_site_too() {
    let stack = [&ALLOCATOR[..], &[("forward", "net.py", 12)]].concat();
    let mut out = Vec::new();
    read(&allocated_from(&[&stack])).write_perfetto(&mut out).unwrap();
    assert!(String::from_utf8(out).unwrap().contains(r#""frame":"net.py:12""#));
}

/// A history that begins after a cache and some weights were made, and sees the cache cleared.
fn begun_late() -> Job {
    let mut job = Job::default();
    let cache = job.alloc_many("fill", 6, 100 * MIB);
    job.alloc("build", 50 * MIB);
    job.alloc("", 7 * MIB);
    job.events.clear();
    job.temporary("forward", 20 * MIB);
    let before = job.events.len();
    cache.into_iter().for_each(|block| job.free(block));
    for event in &mut job.events[before..] {
        event["frames"] = frames(&[("clear_cache", "cleanup.py", 5)]);
    }
    job
}

#[test]
fn blocks_older_than_the_history_are_not_charged_to_the_line_that_freed_them() {
    assert_eq!(
        ranking(&begun_late().snapshot()),
        ["(older than the history) 607", "build (train.py:7) 50", "forward (train.py:7) 20"]
    );
}

#[test]
fn a_block_does_not_grow_by_becoming_older_than_the_history() {
    let mut job = begun_late();
    let later = read(&job.snapshot());
    job.events.clear();
    assert!(later.inspect_since(&read(&job.snapshot())).growth.unwrap().sites.is_empty());
}

#[test]
fn pytorch_2_0_keeps_a_blocks_stack_and_size_in_its_history() {
    let used_by = |name, size: u64| json!([{"addr": 0, "real_size": size * MIB, "frames": frames(&[(name, "net.py", 3)])}]);
    let blocks = json!([
        {"size": 20 * MIB, "state": "active_allocated", "history": used_by("build", 19)},
        {"size": 10 * MIB, "state": "inactive", "history": used_by("gone", 10)},
        {"size": 4 * MIB, "state": "active_allocated", "history": [{"real_size": 3 * MIB}]},
        {"size": 2 * MIB, "state": "active_allocated", "history": []},
    ]);
    let segments = json!([{"address": 0, "total_size": 36 * MIB, "blocks": blocks}]);
    for snapshot in [json!({"segments": segments, "device_traces": [[]]}), segments] {
        assert_eq!(ranking(&snapshot), ["build (net.py:3) 19", "(no stack) 5"]);
    }
}
