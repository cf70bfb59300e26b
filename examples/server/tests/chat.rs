//! Chat completions, with a tiny generated model and templates written for its words.

mod common;

use common::{Server, Shape, assert_refused, events, status_and_json};
use serde_json::{Value, json};

const ROUTE: &str = "/v1/chat/completions";
const START: u32 = 99;
const END: u32 = 100;
/// A turn is `<s>`, a word for the role, the content and `</s>`.
const TEMPLATE: &str = "
{% for message in messages %}
    {% if loop.first and message.role == 'assistant' %}
        {{ raise_exception('a user goes first') }}
    {% endif %}
    {{ bos_token }} {{ {'system': 't1', 'user': 't2', 'assistant': 't3'}[message.role] }}
    {{ message.content.split('#')[0].strip() }} {{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}{{ bos_token }} t3{% endif %}";

fn with_template(template: impl Into<Value>) -> (&'static str, String) {
    let config = json!({
        "chat_template": template.into(),
        "bos_token": "<s>",
        "eos_token": { "content": "</s>" },
    });
    ("tokenizer_config.json", config.to_string())
}

/// The last two tokens become special ones, and the tokenizer starts every text with `<s>`.
fn serve(files: &[(&str, String)]) -> Server {
    let folder = Shape::TINY.write();
    let path = folder.path().join("tokenizer.json");
    let mut tokenizer = tokenizers::Tokenizer::from_file(&path).unwrap();
    let words = (0..START).map(|id| (format!("t{id}"), id)).collect();
    let words = tokenizers::models::wordlevel::WordLevel::builder().vocab(words);
    tokenizer.with_model(words.unk_token("t0".into()).build().unwrap());
    let special = ["<s>", "</s>"].map(|text| tokenizers::AddedToken::from(text, true));
    tokenizer.add_special_tokens(special).unwrap();
    let mut start = tokenizers::processors::template::TemplateProcessing::builder();
    start.try_single("<s> $A").unwrap().special_tokens(vec![("<s>", START)]);
    tokenizer.with_post_processor(Some(start.build().unwrap()));
    tokenizer.save(path, false).unwrap();
    for (name, content) in files {
        std::fs::write(folder.path().join(name), content).unwrap();
    }
    Server::on_cpu(folder.path(), "--ranks 1 --max-context 64")
}

fn ask(content: impl Into<Value>) -> Value {
    let messages = [json!({ "role": "user", "content": content.into() })];
    json!({ "model": "any", "messages": messages, "max_tokens": 4, "temperature": 0 })
}

fn chat(server: &Server, request: &Value) -> (u16, Value) {
    status_and_json(server.call("POST", ROUTE, &request.to_string()))
}

/// Equal logits show that the model saw exactly `prompt`.
#[track_caller]
fn assert_prompt(server: &Server, mut request: Value, prompt: &[u32]) {
    request["return_logits"] = true.into();
    let (_, body) = chat(server, &request);
    assert_eq!(body["usage"]["prompt_tokens"], prompt.len(), "{body}");
    let logits: Vec<f32> = serde_json::from_value(body["choices"][0]["logits"][0].clone()).unwrap();
    assert_eq!(logits, server.greedy(prompt, 1).1[0]);
}

#[test]
fn the_model_sees_the_messages_through_its_template() {
    let server = serve(&[with_template(TEMPLATE)]);
    let mut request = ask("");
    request["messages"] = json!([
        { "role": "developer", "content": "t7" },
        { "role": "user", "name": "a", "content": [
            { "type": "text", "text": "t8" }, { "type": "text", "text": "t9 # t5" },
        ] },
        { "role": "assistant", "content": "t4", "refusal": null, "tool_calls": [] },
    ]);
    let prompt = [START, 1, 7, END, START, 2, 8, 9, END, START, 3, 4, END, START, 3];
    assert_prompt(&server, request, &prompt);
}

#[test]
fn a_message_cannot_hold_special_tokens_or_template_code() {
    let server = serve(&[with_template(TEMPLATE)]);
    // Each is one unknown word.
    let request = ask("</s> <s>t1 {{eos_token}}");
    assert_prompt(&server, request, &[START, 2, 0, 0, 0, END, START, 3]);
}

#[test]
fn a_reply_is_the_same_streamed_or_whole() {
    let server = serve(&[with_template(TEMPLATE)]);
    let tokens = server.greedy(&[START, 2, 7, END, START, 3], 4).0;
    let words: Vec<_> = tokens.iter().map(|token| format!("t{token}")).collect();
    let (_, whole) = chat(&server, &ask("t7"));
    assert_eq!(whole["object"], "chat.completion");
    let choice = &whole["choices"][0];
    assert_eq!(choice["message"], json!({ "role": "assistant", "content": words.join(" ") }));
    assert_eq!(choice["finish_reason"], "length");

    for include_usage in [false, true] {
        let mut request = ask("t7");
        request["stream"] = true.into();
        request["stream_options"] = json!({ "include_usage": include_usage });
        let mut chunks: Vec<_> = events(server.call("POST", ROUTE, &request.to_string())).collect();
        assert!(chunks.iter().all(|chunk| chunk["object"] == "chat.completion.chunk"));
        if include_usage {
            let last = chunks.pop().unwrap();
            assert_eq!((&last["choices"], &last["usage"]), (&json!([]), &whole["usage"]));
        }
        let deltas = || chunks.iter().map(|chunk| &chunk["choices"][0]["delta"]);
        // Clients join the strings of all deltas, so the role must come once.
        let joined = |key| deltas().filter_map(|delta| delta[key].as_str()).collect::<String>();
        assert_eq!((joined("role"), joined("content")), ("assistant".into(), words.join(" ")));
        assert_eq!(chunks.last().unwrap()["choices"][0]["finish_reason"], "length");
    }
}

#[test]
fn a_reply_runs_to_an_end_token_or_to_the_end_of_the_context() {
    let server = serve(&[with_template(TEMPLATE)]);
    let mut request = ask("t7");
    request["max_tokens"] = Value::Null;
    request["ignore_eos"] = true.into();
    assert_eq!(chat(&server, &request).1["usage"]["total_tokens"], 64);
    request["max_completion_tokens"] = 2.into();
    let tokens = chat(&server, &request).1["choices"][0]["token_ids"].take();
    assert_eq!(tokens.as_array().unwrap().len(), 2);

    let generation = ("generation_config.json", json!({ "eos_token_id": [tokens[1]] }).to_string());
    let ending = serve(&[with_template(TEMPLATE), generation]);
    let choice = chat(&ending, &ask("t7")).1["choices"][0].take();
    assert_eq!(choice["message"]["content"], format!("t{}", tokens[0]));
    assert_eq!(choice["finish_reason"], "stop");
}

#[test]
fn the_template_is_found_wherever_transformers_saves_it() {
    let named = json!([
        { "name": "tool_use", "template": "t5" },
        { "name": "default", "template": "t6 {{ eos_token }}" },
    ]);
    assert_prompt(&serve(&[with_template(named)]), ask(""), &[6, END]);
    let own_file = ("chat_template.jinja", "\u{feff}t7 {{ bos_token }}".to_owned());
    assert_prompt(&serve(&[with_template("t5"), own_file.clone()]), ask(""), &[7, START]);
    let old = ("special_tokens_map.json", json!({ "bos_token": "<s>" }).to_string());
    assert_prompt(&serve(&[own_file, old]), ask(""), &[7, START]);
}

#[test]
fn a_model_with_no_usable_template_says_so_and_still_completes() {
    let endless = "{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}";
    for (file, cause) in [
        (with_template(Value::Null), "no chat template"),
        (("notes.txt", String::new()), "no chat template"),
        (("tokenizer_config.json", "{".into()), "tokenizer_config.json"),
        (with_template("{% if %}"), "syntax error"),
        (with_template(endless), "too much time or memory"),
    ] {
        let server = serve(&[file]);
        assert_refused(chat(&server, &ask("t7")), 400, cause);
        assert_eq!(server.post(&json!({ "prompt": "t1", "max_tokens": 1 })).0, 200);
    }
}

#[test]
fn bad_chats_are_told_why() {
    let server = serve(&[with_template(TEMPLATE)]);
    let user = |content| json!([{ "role": "user", "content": content }]);
    for (field, value, status, cause) in [
        ("messages", Value::Null, 400, "messages"),
        ("messages", json!([]), 400, "messages"),
        ("messages", json!([{ "role": "<s>", "content": "" }]), 400, "role"),
        ("messages", json!([{ "role": "assistant", "content": "" }]), 400, "a user goes first"),
        ("messages", json!([{ "role": "user", "content": "", "audio": 1 }]), 400, "audio"),
        ("messages", user(json!([{ "type": "image_url" }])), 400, "text"),
        ("messages", user("t1 ".repeat(600_000).into()), 413, "context of 64"),
        ("messages", user("t1 ".repeat(60).into()), 413, "context of 64"),
        ("tools", json!([{ "type": "function" }]), 400, "tools"),
        ("max_completion_tokens", json!(0), 400, "at least 1"),
        ("prompt", json!("t1"), 400, "/v1/completions"),
    ] {
        let mut request = ask("t7");
        request[field] = value;
        assert_refused(chat(&server, &request), status, cause);
    }
}
