//! A message of a chat, as the client sends it and as a template sees it.

use anyhow::{Result, ensure};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::Tokenizer;

#[derive(Deserialize)]
pub struct Message {
    role: Role,
    content: Option<Content>,
    name: Option<String>,
    #[serde(flatten)]
    others: Map<String, Value>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Role {
    #[serde(alias = "developer")]
    System,
    User,
    Assistant,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "content must be a string or a list of text parts")]
enum Content {
    Text(String),
    Parts(Vec<Part>),
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "lowercase")]
enum Part {
    Text { text: String },
}

impl Message {
    pub(super) fn for_template(&self, tokenizer: &Tokenizer) -> Result<minijinja::Value> {
        // Clients send earlier replies back with their empty fields.
        for (name, value) in &self.others {
            let empty = value.is_null() || *value == json!([]);
            ensure!(empty, "the field {name:?} of a message is not supported");
        }
        let role = match self.role {
            Role::System => "system",
            Role::User => "user",
            Role::Assistant => "assistant",
        };
        let lines = match &self.content {
            None => Vec::new(),
            Some(Content::Text(text)) => vec![text.as_str()],
            Some(Content::Parts(parts)) => {
                parts.iter().map(|Part::Text { text }| &**text).collect()
            }
        };
        let fields = [("role", role.to_owned()), ("content", tokenizer.escape(&lines.join("\n")))];
        let name = self.name.as_ref().map(|name| ("name", tokenizer.escape(name)));
        Ok(minijinja::Value::from_pairs(fields.into_iter().chain(name)))
    }
}
