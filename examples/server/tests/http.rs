//! The server as a client sees it, on the CPU with a tiny generated model.

mod common;

use std::io::Write;
use std::net::TcpStream;
use std::process::Command;

use common::{
    BINARY, Server, Shape, assert_refused, eventually, greedy_request, relative_difference,
};
use serde_json::{Value, json};

const TINY: Shape = Shape::TINY;
/// Keeps a request running for far longer than any test.
const ENDLESS: usize = 7000;
/// On each of two ranks: keys and values, 2 layers, 3 heads, 4 channels, 4 bytes.
const TOKEN_BYTES: usize = 2 * 2 * 3 * 4 * 4;

fn serve(options: &str) -> Server {
    Server::on_cpu(TINY.write().path(), options)
}

fn joined_text(events: impl Iterator<Item = Value>) -> String {
    events.map(|event| event["choices"][0]["text"].as_str().unwrap().to_owned()).collect()
}

#[test]
fn ranks_and_step_sizes_do_not_change_the_result() {
    // Longer than one block of queries.
    let prompt = TINY.prompt(270, 1);
    let (tokens, logits) = serve("--ranks 1 --max-context 300").greedy(&prompt, 8);
    for options in ["--ranks 2 --max-context 300", "--ranks 3 --max-context 300 --step-tokens 41"] {
        let found = serve(options).greedy(&prompt, 8);
        assert_eq!(found.0, tokens, "{options}");
        assert!(relative_difference(&logits, &found.1) < 1e-4, "{options}");
    }
}

#[test]
fn requests_that_share_steps_get_what_they_get_alone() {
    let server = serve("--ranks 2 --max-context 64 --max-batch 3 --step-tokens 16");
    let requests: Vec<_> =
        (1..7).map(|n| greedy_request(&TINY.prompt(7 * n, n as u64), 20 - 3 * n)).collect();
    let streams: Vec<_> = requests.iter().map(|request| server.stream(request.clone())).collect();
    let together: Vec<_> = streams.into_iter().map(joined_text).collect();
    for (request, text) in requests.iter().zip(together) {
        assert_eq!(server.complete(request)["text"], text);
    }
}

#[test]
fn text_goes_in_and_out_with_usage_and_metrics() {
    let server = serve("--ranks 1 --max-context 64");
    let tokens = server.greedy(&[5, 6, 7], 4).0;
    let request = json!({ "prompt": "t5 t6 t7", "max_tokens": 4, "temperature": 0, "n": 1 });
    let (_, body) = server.post(&request);
    let words: Vec<_> = tokens.iter().map(|token| format!(" t{token}")).collect();
    assert_eq!(body["choices"][0]["text"], words.concat());
    assert_eq!(body["choices"][0]["finish_reason"], "length");
    assert_eq!(
        body["usage"],
        json!({ "prompt_tokens": 3, "completion_tokens": 4, "total_tokens": 7 })
    );

    let mut streamed = request;
    streamed["stream"] = true.into();
    let raw = server.send(&streamed.to_string()).into_body().read_to_string().unwrap();
    assert_eq!(raw.matches("data: ").count(), 5);
    assert!(raw.ends_with("data: [DONE]\n\n"), "{raw}");

    let metrics = server.get("/metrics");
    assert!(metrics.contains("\nebbtide_server_generated_tokens_total 12\n"), "{metrics}");
    assert!(metrics.contains("ebbtide_reserved_bytes"), "{metrics}");
    assert!(server.get("/v1/models").contains(body["model"].as_str().unwrap()));
}

#[test]
fn an_end_token_or_a_stop_string_ends_the_completion() {
    let plain = serve("--ranks 1 --max-context 64");
    let tokens = plain.greedy(&[1, 2], 8).0;
    let mut request = greedy_request(&[1, 2], 8);
    request["stop"] = format!("t{} t{}", tokens[1], tokens[2]).into();
    let choice = plain.complete(&request);
    assert_eq!(choice["text"], format!(" t{} ", tokens[0]));
    assert_eq!(choice["finish_reason"], "stop");

    let model = TINY.write_with(json!({ "eos_token_id": [tokens[0]] }));
    let ending = Server::on_cpu(model.path(), "--ranks 1 --max-context 64");
    let choice = ending.complete(&json!({ "prompt": [1, 2], "temperature": 0 }));
    assert_eq!(
        (&choice["token_ids"], &choice["finish_reason"]),
        (&json!([tokens[0]]), &json!("stop"))
    );
}

#[test]
fn each_prompt_of_a_list_gets_what_it_gets_alone() {
    let server = serve("--ranks 1 --max-context 64");
    // Ends one of them early.
    let stop = format!("t{}", server.greedy(&[1, 2], 2).0[1]);
    let ask = |prompt| json!({ "prompt": prompt, "max_tokens": 6, "temperature": 0, "stop": stop });
    let alone = ["t1 t2", "t3"].map(|prompt| server.complete(&ask(json!(prompt))));
    let generated: usize = alone.iter().map(|one| one["token_ids"].as_array().unwrap().len()).sum();
    for list in [json!(["t1 t2", "t3"]), json!([[1, 2], [3]])] {
        let body = server.post(&ask(list.clone())).1;
        let events: Vec<_> = server.stream(ask(list)).collect();
        for (index, mut expected) in alone.clone().into_iter().enumerate() {
            expected["index"] = index.into();
            assert_eq!(body["choices"][index], expected);
            let own = events.iter().filter(|event| event["choices"][0]["index"] == index);
            assert_eq!(joined_text(own.cloned()), expected["text"]);
        }
        assert_eq!(body["usage"]["total_tokens"], 3 + generated);
        let usages: Vec<_> = events.iter().filter(|event| !event["usage"].is_null()).collect();
        assert_eq!((usages.len(), &usages[0]["usage"]), (1, &body["usage"]));
    }
}

#[test]
fn a_list_is_admitted_whole_or_not_at_all() {
    let server = serve(&format!("--ranks 2 --cache-budget {}", 20 * TOKEN_BYTES));
    let ask = |prompts| server.post(&json!({ "prompt": vec!["t1"; prompts], "max_tokens": 9 }));
    assert_refused(ask(3), 413, "30 tokens");
    assert!(server.get("/metrics").contains("admitted_requests_total 0\n"));
    assert_eq!([ask(2).0, ask(2).0], [200, 200]);
}

#[test]
fn an_oversized_prompt_is_refused_before_its_end_is_tokenized() {
    // With no token for unknown words, the tokenizer fails if it sees one.
    let model = TINY.write();
    let path = model.path().join("tokenizer.json");
    let tokenizer = std::fs::read_to_string(&path).unwrap();
    std::fs::write(path, tokenizer.replace(r#""unk_token":"t0""#, r#""unk_token":"none""#))
        .unwrap();
    let server = Server::on_cpu(model.path(), "--ranks 1 --max-context 64");
    let ask = |prompt: String| server.post(&json!({ "prompt": prompt, "max_tokens": 1 }));
    assert_refused(ask("t1 unknown".into()), 400, "cannot tokenize");
    assert_refused(ask("t1 ".repeat(600_000) + "unknown"), 413, "context of 64");
    assert!(server.get("/metrics").contains("refused_requests_total 1\n"));
    // Many bytes can be few tokens.
    assert_eq!(ask(format!("t1{:300}", "").repeat(63)).0, 200);
}

#[test]
fn a_seed_repeats_a_sample() {
    let server = serve("--ranks 1 --max-context 64");
    let sample =
        |seed: i64| server.complete(&json!({ "prompt": "t1", "seed": seed }))["text"].take();
    assert_eq!(sample(-1), sample(-1));
    assert_ne!(sample(-1), sample(2));
}

#[test]
fn a_request_that_does_not_fit_is_refused_and_the_next_succeeds() {
    let server = serve(&format!("--ranks 2 --cache-budget {}", (ENDLESS + 20) * TOKEN_BYTES));
    assert_eq!(server.memory()["cache_bytes_per_token"], TOKEN_BYTES);
    let status = |count| server.post(&greedy_request(&[1], count)).0;
    assert_eq!([status(ENDLESS + 20), status(usize::MAX), status(2)], [413, 413, 200]);

    let mut running = server.stream(greedy_request(&[1], ENDLESS - 1));
    running.next().unwrap();
    assert_eq!(server.memory()["ranks"][1]["cache_bytes"], ENDLESS * TOKEN_BYTES);
    let refusal = server.send(&greedy_request(&[1], 20).to_string());
    assert_eq!(refusal.status(), 429);
    assert!(refusal.headers().contains_key("retry-after"));
    assert_eq!([status(19), status(19)], [200, 200]);

    drop(running);
    server.memory_when_idle();
    assert_eq!(status(20), 200);
}

#[test]
fn a_client_that_leaves_frees_its_cache_streaming_or_not() {
    let server = serve("--ranks 2");
    for stream in [true, false] {
        let mut request = greedy_request(&[1], ENDLESS);
        request["stream"] = stream.into();
        let body = request.to_string();
        let mut client = TcpStream::connect(&server.address).unwrap();
        let head = "POST /v1/completions HTTP/1.1\r\nhost: test\r\ncontent-type: application/json";
        write!(client, "{head}\r\ncontent-length: {}\r\n\r\n{body}", body.len()).unwrap();
        eventually("it runs", || (server.memory()["ranks"][1]["cache_bytes"] != 0).then_some(()));
        drop(client);
        server.memory_when_idle();
    }
    // Two requests that had run to their ends would have needed a step for each token.
    let metrics = server.get("/metrics");
    let collectives =
        metrics.lines().find_map(|line| line.strip_prefix("ebbtide_collectives_total "));
    assert!(collectives.unwrap().parse::<usize>().unwrap() < ENDLESS, "{metrics}");
}

#[test]
fn stopping_answers_the_clients_and_returns_the_memory() {
    let server = serve("--ranks 2");
    let mut running = server.stream(greedy_request(&[1], ENDLESS));
    running.next().unwrap();
    for rank in server.unload() {
        assert_eq!(rank["cache_bytes"], 0);
        assert_eq!(rank["allocator"]["reserved_bytes"], 0);
    }
    assert_eq!(running.last().unwrap()["error"]["code"], 503);
}

#[test]
fn bad_requests_are_told_why() {
    let server = serve("--ranks 1 --max-context 64");
    for (request, cause) in [
        (json!({}), "prompt"),
        (json!({ "prompt": "" }), "empty"),
        (json!({ "prompt": ["t1", 2] }), "a string"),
        (json!({ "prompt": ["t1", ""] }), "prompt 1: the prompt is empty"),
        (json!({ "prompt": vec!["t1"; 129] }), "at most 128"),
        (
            json!({ "prompt": ["t1", "t2"], "return_logits": true, "max_tokens": 17 }),
            "return_logits",
        ),
        (json!({ "prompt": "t1", "messages": [] }), "/v1/chat/completions"),
        (json!({ "prompt": [101] }), "vocabulary"),
        (json!({ "prompt": "t1", "max_tokens": 0 }), "max_tokens"),
        (json!({ "prompt": "t1", "max_tokens": -1 }), "max_tokens"),
        (json!({ "prompt": "t1", "temperature": -1 }), "temperature"),
        (json!({ "prompt": "t1", "top_p": 2 }), "top_p"),
        (json!({ "prompt": "t1", "stop": "" }), "stop"),
        (json!({ "prompt": "t1", "n": 2 }), "\"n\""),
        (json!({ "prompt": "t1", "max_token": 2 }), "max_token"),
        (json!({ "prompt": "t1", "return_logits": true, "max_tokens": 33 }), "return_logits"),
    ] {
        assert_refused(server.post(&request), 400, cause);
    }
    assert_eq!(server.send("{").status(), 400);
    assert_eq!(server.send(&format!("{{\"x\":{}", "[".repeat(100_000))).status(), 400);
    assert_eq!(server.post(&json!({ "prompt": "t1" })).0, 200);
}

#[test]
fn a_model_saved_on_windows_gives_the_same_tokens() {
    let folder = TINY.write();
    let [config, tokenizer] =
        ["config.json", "tokenizer.json"].map(|name| folder.path().join(name));
    let marked = |path| format!("\u{feff}{}", std::fs::read_to_string(path).unwrap());
    let utf16: Vec<u8> = marked(&config).encode_utf16().flat_map(u16::to_le_bytes).collect();
    std::fs::write(&tokenizer, marked(&tokenizer)).unwrap();
    std::fs::write(&config, utf16).unwrap();
    let tokens = |server: Server| server.greedy(&TINY.prompt(3, 1), 2).0;
    assert_eq!(tokens(Server::on_cpu(folder.path(), "--ranks 1")), tokens(serve("--ranks 1")));
}

#[test]
fn bad_models_and_options_exit_with_status_2() {
    for (changes, missing, options, cause) in [
        (json!({}), "config.json", "", "config.json"),
        (json!({}), "tokenizer.json", "", "tokenizer.json"),
        (json!({}), "model.safetensors", "", "no .safetensors"),
        (json!({ "model_type": "gpt2" }), "", "", "gpt2"),
        (json!({ "num_attention_heads": 0 }), "", "", "num_attention_heads"),
        (json!({ "num_hidden_layers": 3 }), "", "", "model.layers.2"),
        (json!({ "intermediate_size": 68 }), "", "", "shape [67, 48]"),
        (json!({ "rope_scaling": { "rope_type": "yarn" } }), "", "", "yarn"),
        (json!({}), "", "--ranks 4", "[1, 2, 3, 6]"),
        (json!({}), "", "--cache-budget 100", "--cache-budget"),
        (json!({}), "", "--dtype bf16", "--dtype f32"),
    ] {
        let model = TINY.write_with(changes);
        if !missing.is_empty() {
            std::fs::remove_file(model.path().join(missing)).unwrap();
        }
        let options =
            format!("--backend host --listen 127.0.0.1:0 --max-context 64 {options} --model");
        let mut command = Command::new(BINARY);
        let output = command.args(options.split_whitespace()).arg(model.path()).output().unwrap();
        let message = String::from_utf8_lossy(&output.stderr);
        assert_eq!(output.status.code(), Some(2), "{message}");
        assert!(message.contains(cause), "{message}");
    }
}
