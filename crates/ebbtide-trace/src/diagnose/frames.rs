//! Whose code one frame is in and what it is doing, going by its function and its file.

/// Whose code a frame is in, from the most telling to the least.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Layer {
    Program,
    Library,
    Framework,
    /// Native code, and the language's own.
    Runtime,
}

pub(super) fn layer(function: &str, file: &str, line: u32) -> Layer {
    const RUST_RUNTIME: [&str; 5] = ["std::", "core::", "alloc::", "ebbtide::", "ebbtide_core::"];
    const FRAMEWORKS: [&str; 4] = ["torch", "torchvision", "functorch", "triton"];
    const RUST_FRAMEWORKS: [(&str, &str); 3] = [
        ("cudarc::", "/cudarc-"),
        ("candle_core::", "/candle-core"),
        ("candle_nn::", "/candle-nn"),
    ];
    const INSTALLED: [&str; 4] =
        ["site-packages/", "dist-packages/", ".cargo/registry/", ".cargo/git/"];

    let file = file.replace('\\', "/");
    let installed = INSTALLED.iter().find_map(|folder| Some(file.rsplit_once(folder)?.1));
    let package = installed.unwrap_or(&file).split_once('/').map_or("", |(package, _)| package);
    // Of `<T as Trait>::method`, the type's path, or the trait's if the type has none.
    let path = function.split(['<', '&', ' ']).find(|part| part.contains("::")).unwrap_or("");
    let launcher = file == "<string>"
        || (file.contains("/bin/") && !file.ends_with(".py") && !file.ends_with(".rs"));
    if !is_source(function, &file, line)
        || file.starts_with("/rustc/")
        || RUST_RUNTIME.iter().any(|root| path.starts_with(root))
    {
        Layer::Runtime
    } else if FRAMEWORKS.contains(&package)
        || RUST_FRAMEWORKS
            .iter()
            .any(|(root, folder)| path.starts_with(root) || file.contains(folder))
        || file.contains("pytorch/torch/")
        || file.contains("/torch/nn/")
        || file.contains("/torchinductor_")
        || file.starts_with("<frozen")
        || file.starts_with("<eval_with_key")
        || launcher
        || (installed.is_none() && file.contains("/lib/python3"))
    {
        Layer::Framework
    } else if installed.is_some() {
        Layer::Library
    } else {
        Layer::Program
    }
}

/// Whether the frame is Python's or Rust's. A native frame's file can be a source, a header, an
/// object, a library, a program or nothing, so it is the others that are recognised.
fn is_source(function: &str, file: &str, line: u32) -> bool {
    let name = file.rsplit('/').next().unwrap_or(file);
    match name.rsplit_once('.') {
        _ if file.starts_with('<') => true,
        Some((_, extension)) => matches!(extension, "py" | "pyw" | "pyx" | "ipynb" | "rs"),
        // A script or a notebook's cell, unless it is the interpreter or a header of C++'s library.
        None => {
            line > 0
                && !matches!(name, "" | "??" | "???")
                && !name.starts_with("python")
                && !file.contains("/include/")
                && !function.contains([':', '('])
        }
    }
}

/// What a native frame of PyTorch's says about the work. Backward passes run on threads of their
/// own, where there is no other kind of frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) enum Native<'a> {
    /// A node of the autograd graph, such as `MmBackward0`.
    Node(&'a str),
    /// The rest of a backward pass, which sums gradients between nodes.
    Engine,
    /// An ATen operator, such as `cat`.
    Operator(&'a str),
}

impl<'a> Native<'a> {
    pub fn of(function: &'a str) -> Option<Self> {
        let path = function.split_once('(').map_or(function, |(path, _)| path);
        if let Some(operator) = path.strip_prefix("at::_ops::") {
            return Some(Self::Operator(operator.split_once("::")?.0));
        }
        let path = path.strip_prefix("torch::autograd::")?;
        if path.starts_with("Engine::") {
            return Some(Self::Engine);
        }
        let node = path.strip_suffix("::apply").or(path.strip_suffix("_apply_functional"))?;
        let custom = node.strip_prefix("CppNode<").and_then(|node| node.strip_suffix('>'));
        Some(Self::Node(custom.unwrap_or(node.trim_start_matches("generated::"))))
    }

    pub fn label(self) -> String {
        match self {
            Self::Node(node) => node.into(),
            Self::Engine => "autograd engine".into(),
            Self::Operator(operator) => format!("aten::{operator}"),
        }
    }
}

/// What the program was doing. Of a stack's frames, the one that is last here decides.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Phase {
    /// There is no stack.
    Unknown,
    Other,
    /// Inside a constructor, which may build a model or may run in every step.
    Constructor,
    /// Inside a `forward` function.
    Forward,
    /// Inside a module, or a `forward` that another called, and so perhaps in one of many layers.
    Layer,
    Backward,
    /// Loading weights, which are meant to stay, but only once.
    Loading,
    /// Making optimizer state or a cache: memory that is meant to stay.
    Lasting,
}

impl Phase {
    pub fn of(function: &str) -> Self {
        if let Some(Native::Node(_) | Native::Engine) = Native::of(function) {
            return Self::Backward;
        }
        match function.rsplit("::").next().unwrap_or(function) {
            "__init__" | "__deepcopy__" | "new" | "load" => Self::Constructor,
            "forward" => Self::Forward,
            "_call_impl" => Self::Layer,
            // The last two run a checkpointed layer again.
            "backward" | "unpack_hook" | "recompute_fn" => Self::Backward,
            "_apply" | "reset_parameters" | "from_pretrained" | "from_config"
            | "load_state_dict" | "load_checkpoint" | "load_file" | "load_model"
            | "load_weights" | "create_weights" => Self::Loading,
            "_init_group" | "initialize_kv_cache" | "allocate_kv_cache" => Self::Lasting,
            _ => Self::Other,
        }
    }

    /// The phase of this one's frames when they are called from `outer`.
    pub fn within(self, outer: Self) -> Self {
        match (self, outer) {
            (Self::Forward, Self::Forward) => Self::Layer,
            _ => self.max(outer),
        }
    }

    pub fn is_forward(self) -> bool {
        matches!(self, Self::Forward | Self::Layer)
    }
}
