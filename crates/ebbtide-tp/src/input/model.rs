//! A model's dimensions, from a preset or a Hugging Face `config.json`.

use std::path::{Path, PathBuf};

use serde::Serialize;

use super::{config, explained, parse_file, read_start};
use crate::error::choose;
use crate::{Error, Result};

const MAX_FILE_MIB: u64 = 16;

/// The dimensions of a transformer.
///
/// A config may lack those that only [`Workload::Block`](crate::Workload::Block) uses. They are
/// then 0, and that workload is refused with the key's name.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Model {
    /// The preset's name, or the file's path.
    pub name: String,
    /// The width of the residual stream.
    pub hidden: usize,
    /// The width of the MLP, in the layers that have no experts.
    pub intermediate: usize,
    /// The number of layers.
    pub layers: usize,
    /// The number of query heads.
    pub heads: usize,
    /// The number of key and value heads.
    pub kv_heads: usize,
    /// The width of one head.
    pub head_width: usize,
    /// What RMSNorm adds to the mean square.
    pub norm_epsilon: f32,
    /// Whether an MLP has a gate, as Llama's does, or only two matrices, as GPT-2's.
    pub gated: bool,
    /// `None` for a dense model.
    pub experts: Option<Experts>,
    #[serde(skip)]
    pub(crate) source: Source,
}

/// The MLPs of a mixture of experts.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Experts {
    /// The routed experts in a layer.
    pub count: usize,
    /// How many of them each token goes to.
    pub per_token: usize,
    /// The width of each.
    pub intermediate: usize,
    /// The total width of the experts that every token goes to, or 0.
    pub shared_intermediate: usize,
    /// The layers that have one ordinary MLP instead, counted from 0.
    pub dense_layers: Vec<usize>,
}

/// What a config says beyond the dimensions.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Source {
    pub file: Option<PathBuf>,
    /// Why the keys that only `block` uses could not be read.
    pub block_error: Option<String>,
    /// What changes the memory, and is not modelled.
    pub warnings: Vec<String>,
    /// The key that gives the number of experts, in quotes.
    pub experts_key: Option<String>,
    /// The key that gives the weights' type, in quotes, and that type's size.
    pub element: Option<(String, usize)>,
}

/// Hidden, intermediate, layers, heads and key-value heads; then any other keys of the config.
const PRESETS: [(&str, ([usize; 5], &str)); 7] = [
    ("small", ([128, 384, 6, 8, 4], "")),
    ("llama-3.2-1b", ([2048, 8192, 16, 32, 8], "")),
    ("llama-3.1-8b", ([4096, 14336, 32, 32, 8], "")),
    ("llama-3.1-70b", ([8192, 28672, 80, 64, 8], "")),
    ("llama-3.1-405b", ([16384, 53248, 126, 128, 8], "")),
    ("mixtral-8x7b", ([4096, 14336, 32, 32, 8], r#""model_type": "mixtral","#)),
    (
        "deepseek-v3",
        ([7168, 18432, 61, 128, 128], r#""model_type": "deepseek_v3", "kv_lora_rank": 512,"#),
    ),
];

impl Model {
    /// A built-in model: `small`, `llama-3.2-1b`, `llama-3.1-8b`, `-70b` or `-405b`,
    /// `mixtral-8x7b` or `deepseek-v3`.
    pub fn preset(name: &str) -> Result<Self> {
        let ([hidden, intermediate, layers, heads, kv_heads], rest) =
            choose("model", name, PRESETS)?;
        let text = format!(
            r#"{{{rest} "hidden_size": {hidden}, "intermediate_size": {intermediate},
            "num_hidden_layers": {layers}, "num_attention_heads": {heads},
            "num_key_value_heads": {kv_heads}}}"#
        );
        config::parse(&name.trim().to_ascii_lowercase(), &text).map_err(Error::Input)
    }

    /// A preset, a `config.json` of at most 16 MiB, or a folder that holds one.
    pub fn load(name: &str) -> Result<Self> {
        let path = Path::new(name);
        match Self::preset(name) {
            Ok(model) => Ok(model),
            Err(_) if path.is_dir() => Self::read(name, &path.join("config.json")),
            Err(_) if path.exists() || name.contains('/') || name.ends_with(".json") => {
                Self::read(name, path)
            }
            Err(unknown) => Err(Error::Input(format!("{unknown}, or give a config.json"))),
        }
    }

    /// The file that [`Self::load`] read. `None` for a preset.
    pub fn file(&self) -> Option<&Path> {
        self.source.file.as_deref()
    }

    fn read(name: &str, path: &Path) -> Result<Self> {
        let mut model = parse_file(path, |text| {
            let bytes = read_start(text, (MAX_FILE_MIB << 20) + 1)?;
            if bytes.len() as u64 > MAX_FILE_MIB << 20 {
                return Err(format!("the file is over the limit of {MAX_FILE_MIB} MiB"));
            }
            // All that matters is ASCII, so text in a legacy encoding may be garbled.
            config::parse(name, &String::from_utf8_lossy(&bytes))
                .map_err(|cause| explained(cause, &bytes))
        })?;
        model.source.file = Some(path.to_owned());
        Ok(model)
    }
}
