//! A model's dimensions, from a preset or a Hugging Face `config.json`.

use std::path::Path;

use serde::Serialize;
use serde_json::{Map, Value};

use super::{fold_name, parse_file};
use crate::error::choose;
use crate::{Error, Result};

/// The dimensions of a Llama-style transformer.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Model {
    /// The preset's name, or the file's path.
    pub name: String,
    /// The width of the residual stream.
    pub hidden: usize,
    /// The width of the MLP.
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
}

/// Hidden, intermediate, layers, heads and key-value heads.
const PRESETS: [(&str, [usize; 5]); 5] = [
    ("small", [128, 384, 6, 8, 4]),
    ("llama-3.2-1b", [2048, 8192, 16, 32, 8]),
    ("llama-3.1-8b", [4096, 14336, 32, 32, 8]),
    ("llama-3.1-70b", [8192, 28672, 80, 64, 8]),
    ("llama-3.1-405b", [16384, 53248, 126, 128, 8]),
];
const NORM_EPSILON: f32 = 1e-5;

impl Model {
    /// A built-in model: `small`, `llama-3.2-1b`, or `llama-3.1-8b`, `-70b` or `-405b`.
    pub fn preset(name: &str) -> Result<Self> {
        let [hidden, intermediate, layers, heads, kv_heads] = choose("model", name, PRESETS)?;
        let (name, head_width) = (name.trim().to_ascii_lowercase(), hidden / heads);
        let norm_epsilon = NORM_EPSILON;
        Ok(Self { name, hidden, intermediate, layers, heads, kv_heads, head_width, norm_epsilon })
    }

    /// A preset, a `config.json` of at most 16 MiB, or a folder that holds one.
    pub fn load(name: &str) -> Result<Self> {
        let path = Path::new(name);
        let read = |path: &Path| parse_file(path, 16, |text| Self::parse(name, text));
        match Self::preset(name) {
            Ok(model) => Ok(model),
            Err(_) if path.is_dir() => read(&path.join("config.json")),
            Err(_) if path.exists() || name.contains('/') || name.ends_with(".json") => read(path),
            Err(unknown) => Err(Error::Input(format!("{unknown}, or give a config.json"))),
        }
    }

    fn parse(name: &str, text: &str) -> Result<Self, String> {
        let root: Value =
            serde_json::from_str(text).map_err(|error| format!("not JSON: {error}"))?;
        let mut config = Config(root.as_object().ok_or("not a JSON object")?);
        // Models that also take images keep the language model's keys one level down.
        if let Some(Value::Object(inner)) = config.get("text_config")?
            && Config(inner).get("hidden_size")?.is_some()
        {
            config = Config(inner);
        }
        let hidden = config.count("hidden_size", None)?;
        let heads = config.count("num_attention_heads", None)?;
        let even_width = hidden.is_multiple_of(heads).then_some(hidden / heads);
        let norm_epsilon = config.number("rms_norm_eps")?.map_or(NORM_EPSILON, |eps| eps as f32);
        if !(0.0..1.0).contains(&norm_epsilon) {
            return Err(format!("\"rms_norm_eps\" must be from 0 to 1, not {norm_epsilon}"));
        }
        Ok(Self {
            name: name.to_owned(),
            hidden,
            intermediate: config.count("intermediate_size", None)?,
            layers: config.count("num_hidden_layers", None)?,
            heads,
            kv_heads: config.count("num_key_value_heads", Some(heads))?,
            head_width: config.count("head_dim", even_width)?,
            norm_epsilon,
        })
    }
}

struct Config<'a>(&'a Map<String, Value>);

impl<'a> Config<'a> {
    fn get(&self, key: &str) -> Result<Option<&'a Value>, String> {
        let wanted = fold_name(key);
        let mut found =
            self.0.iter().filter(|(name, value)| fold_name(name) == wanted && !value.is_null());
        let Some((first, value)) = found.next() else {
            return Ok(None);
        };
        match found.find(|(_, other)| *other != value) {
            Some((second, _)) => Err(format!("the keys {first:?} and {second:?} disagree")),
            None => Ok(Some(value)),
        }
    }

    fn number(&self, key: &str) -> Result<Option<f64>, String> {
        let Some(value) = self.get(key)? else {
            return Ok(None);
        };
        let number = value.as_f64().or_else(|| value.as_str()?.trim().parse().ok());
        number
            .map(Some)
            .ok_or_else(|| format!("{key:?} is not a number: {:.40}", value.to_string()))
    }

    fn count(&self, key: &str, default: Option<usize>) -> Result<usize, String> {
        match self.number(key)? {
            None => default.ok_or_else(|| format!("the key {key:?} is missing")),
            Some(n) if n.fract() == 0.0 && (1.0..=f64::from(u32::MAX)).contains(&n) => {
                Ok(n as usize)
            }
            Some(n) => {
                Err(format!("{key:?} must be a whole number from 1 to {}, not {n:?}", u32::MAX))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LLAMA: &str = r#"{"hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 128256,
        "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8}"#;

    #[test]
    fn every_spelling_of_a_config_gives_the_preset() {
        for text in [
            LLAMA.to_owned(),
            LLAMA.to_uppercase(),
            LLAMA.replace("4096", "\"4096\""),
            LLAMA.replace("4096", "4096.0, \"head_dim\": null"),
            format!(r#"{{"hidden_size": 1, "text_config": {LLAMA}}}"#),
        ] {
            let model = Model::parse("llama-3.1-8b", &text);
            assert_eq!(model.unwrap(), Model::preset("llama-3.1-8b").unwrap(), "{text}");
        }
    }

    #[test]
    fn a_bad_config_names_the_key() {
        for (from, to, cause) in [
            ("hidden_size", "n_embd", "\"hidden_size\" is missing"),
            ("14336", "-1", "\"intermediate_size\" must be a whole number"),
            ("14336", "1e30", "\"intermediate_size\" must be a whole number"),
            ("4096", "[4096]", "\"hidden_size\" is not a number"),
            ("4096", "4097", "\"head_dim\" is missing"),
            ("vocab_size", "Hidden_Size", "disagree"),
            ("}", "", "not JSON"),
        ] {
            let error = Model::parse("", &LLAMA.replace(from, to)).unwrap_err();
            assert!(error.contains(cause), "{error}");
        }
    }
}
