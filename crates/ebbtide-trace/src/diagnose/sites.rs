//! Which line of the program an allocation is charged to.

use foldhash::HashMap;

use super::frames::{Layer, Native, Phase, layer};
use crate::names::{Frame, FrameId, Name, Names, RUST_SYMBOL, Stack};
use crate::recording::Origin;

pub(super) const UNKNOWN: &str = "(no stack)";
const OLDER: &str = "(older than the history)";
/// The most frames that a finding shows.
const MOST_FRAMES: usize = 24;

/// A call site: the most telling frame of a stack, and the tag in force.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) struct Site {
    place: Place,
    tag: Name,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
enum Place {
    #[default]
    Unknown,
    BeforeHistory,
    Line(Frame),
    /// The first function seen that has this [`Native`] meaning, so that overloads are one site.
    Native(Name),
}

impl Site {
    pub fn is_known(self) -> bool {
        !self.tag.is_empty() || !matches!(self.place, Place::Unknown | Place::BeforeHistory)
    }
}

/// What one frame says.
#[derive(Clone, Copy)]
struct Clue<'a> {
    frame: Frame,
    layer: Layer,
    native: Option<Native<'a>>,
    phase: Phase,
}

pub(crate) struct Sites<'a> {
    names: &'a Names,
    stacks: HashMap<Stack, (Place, Phase)>,
    clues: HashMap<FrameId, Clue<'a>>,
    natives: HashMap<Native<'a>, Name>,
}

impl<'a> Sites<'a> {
    pub fn new(names: &'a Names) -> Self {
        let stacks = [(Stack::BEFORE_HISTORY, (Place::BeforeHistory, Phase::Unknown))];
        let stacks = stacks.into_iter().collect();
        Self { names, stacks, clues: HashMap::default(), natives: HashMap::default() }
    }

    pub(super) fn of(&mut self, origin: Origin) -> Site {
        Site { place: self.judge(origin.stack).0, tag: origin.tag }
    }

    pub(super) fn phase(&mut self, origin: Origin) -> Phase {
        self.judge(origin.stack).1
    }

    fn clues(&mut self, stack: Stack) -> Vec<Clue<'a>> {
        let names = self.names;
        let read = |&id: &FrameId| {
            let frame = names[id];
            let function = &names[frame.function];
            let layer = layer(function, &names[frame.file], frame.line);
            Clue { frame, layer, native: Native::of(function), phase: Phase::of(function) }
        };
        names[stack].iter().map(|&id| *self.clues.entry(id).or_insert_with_key(read)).collect()
    }

    fn judge(&mut self, stack: Stack) -> (Place, Phase) {
        if let Some(&judged) = self.stacks.get(&stack) {
            return judged;
        }
        let clues = self.clues(stack);
        let phase = clues.iter().map(|clue| clue.phase).fold(Phase::Unknown, Phase::within);
        let judged = (self.place(&clues), phase);
        self.stacks.insert(stack, judged);
        judged
    }

    fn place(&mut self, clues: &[Clue<'a>]) -> Place {
        // Whatever called the engine is the same for a whole backward pass, and tells nothing.
        let autograd = |clue: &Clue| matches!(clue.native, Some(Native::Node(_) | Native::Engine));
        let clues = clues.split_inclusive(autograd).next().unwrap_or_default();
        let lines = clues.iter().filter(|clue| clue.layer != Layer::Runtime);
        if let Some(best) = lines.min_by_key(|clue| clue.layer) {
            return Place::Line(best.frame);
        }
        match clues.iter().rev().find_map(|clue| Some((clue.native?, clue.frame.function))) {
            Some((native, name)) => Place::Native(*self.natives.entry(native).or_insert(name)),
            None => Place::Unknown,
        }
    }

    pub(super) fn label(&self, site: Site) -> String {
        let place = match site.place {
            Place::Unknown => None,
            Place::BeforeHistory => Some(OLDER.into()),
            Place::Line(frame) => Some(self.frame_label(frame)),
            Place::Native(function) => Native::of(&self.names[function]).map(Native::label),
        };
        match (place, &self.names[site.tag]) {
            (None, "") => UNKNOWN.into(),
            (None, tag) => tag.into(),
            (Some(place), "") => place,
            (Some(place), tag) => format!("{tag}: {place}"),
        }
    }

    /// The site as `file:line`, or by name if it is native.
    pub fn brief_label(&mut self, stack: Stack) -> Option<String> {
        match self.judge(stack).0 {
            Place::Unknown => None,
            Place::Line(frame) if &self.names[frame.file] != RUST_SYMBOL => {
                Some(format!("{}:{}", &self.names[frame.file], frame.line))
            }
            place => Some(self.label(Site { place, tag: Name::default() })),
        }
    }

    fn frame_label(&self, frame: Frame) -> String {
        let (file, line) = (&self.names[frame.file], frame.line);
        match &self.names[frame.function] {
            "" => format!("{file}:{line}"),
            function if file == RUST_SYMBOL => function.into(),
            function => format!("{function} ({file}:{line})"),
        }
    }

    /// A stack's lines of source and autograd nodes, innermost first.
    pub(super) fn stack_labels(&mut self, stack: Stack) -> Vec<String> {
        let labels = self.clues(stack).into_iter().filter_map(|clue| match clue.native {
            Some(node @ Native::Node(_)) => Some(node.label()),
            _ => (clue.layer != Layer::Runtime).then(|| self.frame_label(clue.frame)),
        });
        labels.take(MOST_FRAMES).collect()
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

    #[test]
    fn a_rust_site_lies_above_cudarc_and_candle_with_or_without_debug_information() {
        let symbols = [
            "cudarc::driver::safe::core::CudaStream::alloc",
            "<M as candle_core::cuda_backend::Map1>::map",
            "<alloc::vec::Vec<T> as core::iter::FromIterator<T>>::from_iter",
            "<candle_nn::linear::Linear as candle_core::Module>::forward",
            "<server::Mlp as candle_core::Module>::forward",
            "server::main",
        ];
        assert_eq!(site_of(&symbols.map(|function| (function, RUST_SYMBOL))), symbols[4]);
        let lines = [
            ("alloc<f32>", "/h/.cargo/registry/src/index/cudarc-0.19.10/src/driver/safe/core.rs"),
            ("matmul", "/h/.cargo/git/checkouts/candle-0a/1b/candle-core/src/tensor.rs"),
            ("step", "/h/.cargo/registry/src/index/server-1.0.0/src/model.rs"),
        ];
        assert!(site_of(&lines).starts_with("step "));
    }
}
