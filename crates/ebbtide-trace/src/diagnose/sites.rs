//! Which line of the program an allocation is charged to.

use foldhash::HashMap;

use crate::names::{Frame, Name, Names, Stack};
use crate::recording::Origin;

pub(super) const UNKNOWN: &str = "(no stack)";
/// The most frames that a finding shows.
const MOST_FRAMES: usize = 24;

/// A call site: the most telling frame of a stack, and the tag in force.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) struct Site {
    frame: Option<Frame>,
    tag: Name,
}

impl Site {
    pub fn is_known(self) -> bool {
        self != Self::default()
    }
}

/// Whose code a frame is in, from the most telling to the least.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Layer {
    Program,
    Library,
    Framework,
    Runtime,
}

/// How far a stack says that the program was setting itself up.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Setup {
    #[default]
    No,
    /// Inside a constructor, which may build a model or may run in every step.
    Perhaps,
    /// Loading weights, or making optimizer state or a cache: memory that is meant to stay.
    Yes,
}

pub(super) struct Sites<'a> {
    pub names: &'a Names,
    stacks: HashMap<Stack, (Option<Frame>, Setup)>,
    frames: HashMap<Frame, (Layer, Setup)>,
}

impl<'a> Sites<'a> {
    pub fn new(names: &'a Names) -> Self {
        Self { names, stacks: HashMap::default(), frames: HashMap::default() }
    }

    pub fn of(&mut self, origin: Origin) -> Site {
        Site { frame: self.judge(origin.stack).0, tag: origin.tag }
    }

    pub fn setup(&mut self, origin: Origin) -> Setup {
        self.judge(origin.stack).1
    }

    fn judge(&mut self, stack: Stack) -> (Option<Frame>, Setup) {
        let names = self.names;
        *self.stacks.entry(stack).or_insert_with(|| {
            let mut most_setup = Setup::No;
            let best = names[stack].iter().map(|&id| names[id]).min_by_key(|&frame| {
                let (function, file) = (&names[frame.function], &names[frame.file]);
                let judged = *self
                    .frames
                    .entry(frame)
                    .or_insert_with(|| (layer(function, file), setup(function)));
                most_setup = most_setup.max(judged.1);
                judged.0
            });
            (best, most_setup)
        })
    }

    pub fn label(&self, site: Site) -> String {
        match (site.frame.map(|frame| self.frame_label(frame)), &self.names[site.tag]) {
            (None, "") => UNKNOWN.into(),
            (None, tag) => tag.into(),
            (Some(frame), "") => frame,
            (Some(frame), tag) => format!("{tag}: {frame}"),
        }
    }

    fn frame_label(&self, frame: Frame) -> String {
        let (file, line) = (&self.names[frame.file], frame.line);
        match &self.names[frame.function] {
            "" => format!("{file}:{line}"),
            function => format!("{function} ({file}:{line})"),
        }
    }

    /// A stack from its innermost frame above the language runtime.
    pub fn stack_labels(&self, stack: Stack) -> Vec<String> {
        let frames = self.names[stack].iter().map(|&id| self.names[id]);
        frames
            .filter(|frame| {
                layer(&self.names[frame.function], &self.names[frame.file]) != Layer::Runtime
            })
            .take(MOST_FRAMES)
            .map(|frame| self.frame_label(frame))
            .collect()
    }
}

fn layer(function: &str, file: &str) -> Layer {
    const NATIVE: [&str; 8] = [".c", ".cc", ".cpp", ".cu", ".h", ".hpp", ".S", ".so"];
    const RUST_RUNTIME: [&str; 5] = ["std::", "core::", "alloc::", "ebbtide::", "ebbtide_core::"];
    const FRAMEWORKS: [&str; 4] = ["torch", "torchvision", "functorch", "triton"];
    const INSTALLED: [&str; 4] =
        ["site-packages/", "dist-packages/", ".cargo/registry/", ".cargo/git/"];

    let file = file.replace('\\', "/");
    let installed = INSTALLED.iter().find_map(|folder| Some(file.rsplit_once(folder)?.1));
    let package = installed.unwrap_or(&file).split_once('/').map_or("", |(package, _)| package);
    let path = function.trim_start_matches('<');
    let launcher = file == "<string>"
        || (file.contains("/bin/") && !file.ends_with(".py") && !file.ends_with(".rs"));
    if matches!(&*file, "" | "??" | "???")
        || NATIVE.iter().any(|ending| file.ends_with(ending))
        || file.contains(".so.")
        || file.starts_with("/rustc/")
        || RUST_RUNTIME.iter().any(|root| path.starts_with(root))
    {
        Layer::Runtime
    } else if FRAMEWORKS.contains(&package)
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

fn setup(function: &str) -> Setup {
    const LASTING: [&str; 14] = [
        "_apply",
        "_init_group",
        "__deepcopy__",
        "reset_parameters",
        "from_pretrained",
        "from_config",
        "load_state_dict",
        "load_checkpoint",
        "load_file",
        "load_model",
        "load_weights",
        "create_weights",
        "initialize_kv_cache",
        "allocate_kv_cache",
    ];
    match function.rsplit("::").next().unwrap_or(function) {
        name if LASTING.contains(&name) => Setup::Yes,
        "__init__" | "new" | "load" => Setup::Perhaps,
        _ => Setup::No,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn site_of(frames: &[(&str, &str)]) -> String {
        let mut names = Names::default();
        let frames: Vec<_> = (frames.iter())
            .map(|(function, file)| {
                let frame =
                    Frame { function: names.name(function), file: names.name(file), line: 1 };
                names.frame(frame)
            })
            .collect();
        let stack = names.stack(&frames);
        let mut sites = Sites::new(&names);
        let site = sites.of(Origin { stack, ..Origin::default() });
        sites.label(site)
    }

    #[test]
    fn the_site_is_the_innermost_frame_of_the_most_telling_layer() {
        let stack = [
            ("torch::unwind::unwind()", "??"),
            ("malloc", "CUDACachingAllocator.cpp"),
            ("linear", r"C:\env\Lib\site-packages\torch\nn\functional.py"),
            ("run", "/usr/lib/python3.12/threading.py"),
            ("forward", "/env/lib/python3.12/site-packages/vllm/llama.py"),
            ("<module>", "/env/bin/vllm"),
            ("step", "/home/me/torch/train.py"),
            ("main", "/home/me/torch/train.py"),
        ];
        assert!(site_of(&stack).starts_with("step "));
        assert!(site_of(&stack[..6]).starts_with("forward "));
        assert!(site_of(&stack[..4]).starts_with("linear "));
        assert_eq!(site_of(&[]), "(no stack)");
    }
}
