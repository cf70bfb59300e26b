//! The routes that run no model, and the life of a connection.

mod common;

use std::io::{Read, Write};
use std::net::TcpStream;

use common::{
    PATIENCE, Server, Shape, assert_refused, eventually, greedy_request, status_and_json,
};
use serde_json::json;

const POST: &str = "POST /v1/completions HTTP/1.1\r\nhost: test\r\ncontent-type: application/json";

fn serve(options: &str) -> Server {
    Server::on_cpu(Shape::TINY.write().path(), &format!("--ranks 1 {options}"))
}

#[test]
fn health_and_the_model_can_be_asked_for() {
    let server = serve("--max-context 64");
    let get = |path: &str| status_and_json(server.call("GET", path, ""));
    assert_eq!(get("/health"), (200, json!({ "status": "ok" })));
    let model = get("/v1/models").1["data"][0].take();
    assert!(model["created"].is_u64() && model["owned_by"].is_string(), "{model}");
    assert_eq!(get(&format!("/v1/models/{}", model["id"].as_str().unwrap())), (200, model));
    assert_refused(get("/v1/models/someone/else"), 404, "someone/else");
    assert_refused(get("/v1/models/%ff"), 400, "UTF-8");
}

#[test]
fn an_unknown_route_or_method_gets_a_json_error() {
    let server = serve("--max-context 64");
    assert_refused(status_and_json(server.call("POST", "/v1/embeddings", "")), 404, "/v1/embed");
    let response = server.call("GET", "/v1/completions", "");
    assert_eq!(response.headers()["allow"], "POST");
    assert_refused(status_and_json(response), 405, "GET");
}

#[test]
fn idle_connections_are_closed_and_a_busy_one_is_not() {
    let server = serve("--idle-timeout 1");
    let mut busy = server.stream(greedy_request(&[1], 8000));
    let cases = [
        (String::new(), ""),
        (POST.to_owned(), ""),
        (format!("{POST}\r\ncontent-length: 9\r\n\r\n{{"), "HTTP/1.1 408"),
        ("GET /health HTTP/1.1\r\nhost: test\r\n\r\n".to_owned(), "HTTP/1.1 200"),
    ];
    let clients = cases.map(|(sent, expected)| {
        let mut client = TcpStream::connect(&server.address).unwrap();
        client.set_read_timeout(Some(PATIENCE)).unwrap();
        client.write_all(sent.as_bytes()).unwrap();
        (client, expected)
    });
    std::thread::scope(|scope| {
        let closing = scope.spawn(|| {
            for (mut client, expected) in clients {
                let mut answer = String::new();
                client.read_to_string(&mut answer).expect("the server closes it");
                assert!(answer.starts_with(expected), "{answer}");
            }
        });
        // A stream that was cut would panic here.
        while !closing.is_finished()
            && let Some(event) = busy.next()
        {
            assert!(event["error"].is_null(), "{event}");
        }
    });
}

#[test]
fn a_client_that_stops_reading_is_disconnected() {
    // Its logits are more than the sockets' buffers hold.
    let model = Shape { vocabulary: 20_000, layers: 1, ..Shape::TINY }.write();
    let server = Server::on_cpu(model.path(), "--ranks 1 --max-context 64 --idle-timeout 1");
    let body = json!({ "prompt": [1], "max_tokens": 32, "return_logits": true }).to_string();
    let mut client = TcpStream::connect(&server.address).unwrap();
    let length = body.len();
    write!(client, "{POST}\r\ncontent-length: {length}\r\n\r\n{body}").unwrap();
    eventually("the server closes it", || client.write_all(b"\n").err());
}
