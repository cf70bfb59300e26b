//! The model's own chat template, found and rendered as Hugging Face's transformers does.

use std::io::ErrorKind::NotFound;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::Kwargs;
use minijinja::{Environment, Error, ErrorKind, context};
use serde_json::Value as Json;

use super::{Message, Tokenizer};

const NAME: &str = "chat template";
const MAX_SOURCE_BYTES: usize = 1 << 20;
const MAX_OUTPUT_BYTES: usize = 4 << 20;
const MAX_RECURSION: usize = 100;
/// A unit pays for one instruction, or for 64 bytes that the template makes.
const FUEL: u64 = 4_000_000;

pub struct ChatTemplate {
    environment: Environment<'static>,
    /// What ends a reply, which config.json often leaves out.
    pub end_tokens: Vec<u32>,
}

impl ChatTemplate {
    pub fn read(folder: &Path, tokenizer: &Tokenizer) -> Result<Self> {
        let config = read_json(folder, "tokenizer_config.json")?;
        let own_file = read_if_there(folder, "chat_template.jinja")?;
        let source = own_file.as_deref().or_else(|| default_template(&config["chat_template"]));
        let mut environment = compile(source.context(
            "the model has no chat template in chat_template.jinja or tokenizer_config.json",
        )?)?;

        let mut end_tokens = Vec::new();
        for file in [read_json(folder, "special_tokens_map.json")?, config] {
            for (name, token) in file.as_object().into_iter().flatten() {
                let text = token.as_str().or(token["content"].as_str());
                let Some(text) = text.filter(|_| name.ends_with("_token")) else { continue };
                environment.add_global(name.clone(), text);
                if name == "eos_token" {
                    end_tokens = Vec::from_iter(tokenizer.inner.token_to_id(text));
                }
            }
        }
        let ends = &read_json(folder, "generation_config.json")?["eos_token_id"];
        let ends = ends.as_array().map_or(std::slice::from_ref(ends), Vec::as_slice);
        end_tokens.extend(ends.iter().filter_map(|id| u32::try_from(id.as_u64()?).ok()));
        Ok(Self { environment, end_tokens })
    }

    /// The prompt after which the model writes the assistant's reply.
    pub fn prompt(&self, messages: &[Message], tokenizer: &Tokenizer) -> Result<Vec<u32>> {
        let messages = messages.iter().map(|message| message.for_template(tokenizer));
        tokenizer.encode_chat(&render(&self.environment, messages.collect::<Result<_>>()?)?)
    }
}

fn read_if_there(folder: &Path, name: &'static str) -> Result<Option<String>> {
    match crate::model::read_text(&folder.join(name)) {
        Err(error) if error.kind() == NotFound => Ok(None),
        text => text.map(Some).context(name),
    }
}

fn read_json(folder: &Path, name: &'static str) -> Result<Json> {
    let text = read_if_there(folder, name)?;
    text.map_or(Ok(Json::Null), |text| serde_json::from_str(&text).context(name))
}

fn default_template(entry: &Json) -> Option<&str> {
    match entry.as_array() {
        Some(named) => named.iter().find(|one| one["name"] == "default")?["template"].as_str(),
        None => entry.as_str(),
    }
}

fn compile(source: &str) -> Result<Environment<'static>> {
    ensure!(source.len() <= MAX_SOURCE_BYTES, "the {NAME} is over {MAX_SOURCE_BYTES} bytes");
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_fuel(Some(FUEL));
    environment.set_recursion_limit(MAX_RECURSION);
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_function("raise_exception", |message: String| Err::<(), _>(failure(message)));
    environment.add_function("strftime_now", |format: &str| {
        jiff::fmt::strtime::format(format, &jiff::ZonedDateTime::now()).map_err(failure)
    });
    environment.add_filter("tojson", to_json);
    // transformers' own tag, which only marks the text to train on.
    let tag = |name| regex::Regex::new(&format!(r"(\{{%[-+]?\s*){name}(\s*[-+]?%\}})"));
    let source = tag("generation")?.replace_all(source, "${1}with$2");
    let source = tag("endgeneration")?.replace_all(&source, "${1}endwith$2");
    environment.add_template_owned(NAME, source.into_owned())?;
    Ok(environment)
}

fn render(environment: &Environment, messages: Vec<minijinja::Value>) -> Result<String> {
    let inputs = context! { messages, add_generation_prompt => true, tools => (), documents => () };
    let text =
        environment.get_template(NAME)?.render(inputs).map_err(|error| match error.kind() {
            ErrorKind::OutOfFuel => anyhow!("the {NAME} takes too much time or memory"),
            _ => anyhow!("{error}"),
        })?;
    ensure!(text.len() <= MAX_OUTPUT_BYTES, "the {NAME} made over {MAX_OUTPUT_BYTES} bytes");
    Ok(text)
}

/// Jinja's own filter escapes for HTML, and the one in transformers does not.
fn to_json(value: &minijinja::Value, options: Kwargs) -> Result<String, Error> {
    let indent = options.get::<Option<u8>>("indent")?.map(Into::into);
    if options.get::<Option<bool>>("ensure_ascii")? == Some(true) {
        return Err(failure("tojson does not support ensure_ascii"));
    }
    let json = minijinja::filters::tojson(value, indent, options)?.to_string();
    let unescape = |part: &str| {
        let undo = |part: String, c| part.replace(&format!(r"\u{:04x}", c as u8), &String::from(c));
        "<>&'".chars().fold(part.to_owned(), undo)
    };
    Ok(json.split(r"\\").map(unescape).collect::<Vec<_>>().join(r"\\"))
}

fn failure(message: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rendered(source: &str) -> Result<String> {
        render(&compile(source)?, Vec::new())
    }

    #[test]
    fn templates_render_as_in_transformers() {
        for (source, expected) in [
            ("  {% if tools is none %}\n<a>\n  {% endif %}\n", "<a>\n"),
            ("a {%- generation %}\n b {% endgeneration -%} c", "a b c"),
            ("{% for n in [1, 2] %}{{ n }}{% break %}{% endfor %}", "1"),
            ("{{ ' A</t>b\n'.split('</t>')[-1].rstrip('\n').startswith(('a', 'b')) }}", "True"),
            (r"{{ {'z': '<é>', 'a': '\\u003c'} | tojson }}", r#"{"z": "<é>", "a": "\\u003c"}"#),
            ("{{ [1] | tojson(indent=1, ensure_ascii=false) }}", "[\n 1\n]"),
            ("{{ strftime_now('%Y-%m-%d') | length }}", "10"),
        ] {
            assert_eq!(rendered(source).unwrap(), expected, "{source}");
        }
    }

    #[test]
    fn a_template_cannot_take_the_server_down() {
        let doubling = "{% set n = namespace(s='ab') %}
            {% for _ in range(99) %}{% set n.s = n.s ~ n.s %}{% endfor %}";
        for (source, cause) in [
            (doubling, "too much time or memory"),
            ("{{ 'a' * 5000000 }}", "made over"),
            ("{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", "recursion"),
            (&format!("{{{{ {} }}}}", "(".repeat(10_000)), "recursion"),
            (&" ".repeat(MAX_SOURCE_BYTES + 1), "is over"),
            ("{% include 'config.json' %}", "not found"),
            ("{{ strftime_now('%') }}", "invalid operation"),
        ] {
            let message = rendered(source).unwrap_err().to_string();
            assert!(message.contains(cause), "{cause}: {message}");
        }
    }
}
