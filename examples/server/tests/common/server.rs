//! Starts the server's binary on a free loopback port, and is its client.

use std::io::{BufRead, BufReader, Lines};
use std::path::Path;
use std::process::{Child, ChildStdout, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use ureq::Body;
use ureq::http::{Request, Response};

pub const BINARY: &str = env!("CARGO_BIN_EXE_ebbtide-server");
/// Only a hang takes this long.
pub const PATIENCE: Duration = Duration::from_secs(180);

pub struct Server {
    process: Child,
    output: Lines<BufReader<ChildStdout>>,
    pub address: String,
    agent: ureq::Agent,
}

impl Server {
    pub fn on_cpu(model: &Path, options: &str) -> Self {
        Self::start(Command::new(BINARY), model, &format!("--backend host {options}"))
    }

    pub fn start(mut command: Command, model: &Path, options: &str) -> Self {
        command.arg("--model").arg(model).args(["--listen", "127.0.0.1:0"]);
        command.args(options.split_whitespace()).stdin(Stdio::null()).stdout(Stdio::piped());
        let mut process = command.spawn().unwrap();
        let output = BufReader::new(process.stdout.take().unwrap()).lines();
        let client = ureq::Agent::config_builder().proxy(None).http_status_as_error(false);
        let agent = client.timeout_global(Some(PATIENCE)).build().into();
        let mut server = Self { process, output, address: String::new(), agent };
        let rest = server.line_after("listening on http://");
        server.address = rest.split(' ').next().unwrap().to_owned();
        server
    }

    fn line_after(&mut self, start: &str) -> String {
        let found = self.output.find_map(|line| Some(line.ok()?.strip_prefix(start)?.to_owned()));
        found.unwrap_or_else(|| panic!("the server ended without printing {start:?}"))
    }

    pub fn get(&self, path: &str) -> String {
        let response = self.call("GET", path, "");
        assert_eq!(response.status(), 200);
        response.into_body().read_to_string().unwrap()
    }

    pub fn memory(&self) -> Value {
        serde_json::from_str(&self.get("/memory")).unwrap()
    }

    pub fn call(&self, method: &str, path: &str, body: &str) -> Response<Body> {
        let request =
            Request::builder().method(method).uri(format!("http://{}{path}", self.address));
        self.agent
            .run(request.header("content-type", "application/json").body(body).unwrap())
            .unwrap()
    }

    pub fn send(&self, body: &str) -> Response<Body> {
        self.call("POST", "/v1/completions", body)
    }

    /// The status and the body.
    pub fn post(&self, request: &Value) -> (u16, Value) {
        status_and_json(self.send(&request.to_string()))
    }

    /// The choice in a successful answer.
    pub fn complete(&self, request: &Value) -> Value {
        let (status, mut body) = self.post(request);
        assert_eq!(status, 200, "{body}");
        body["choices"][0].take()
    }

    /// The likeliest tokens after `prompt`, and the logits that chose each.
    pub fn greedy(&self, prompt: &[u32], count: usize) -> (Vec<u32>, Vec<Vec<f32>>) {
        let mut request = greedy_request(prompt, count);
        request["return_logits"] = true.into();
        let choice = self.complete(&request);
        serde_json::from_value(json!([choice["token_ids"], choice["logits"]])).unwrap()
    }

    /// Returns once the request is admitted. Dropping the result disconnects.
    pub fn stream(&self, mut request: Value) -> impl Iterator<Item = Value> + Send + use<> {
        request["stream"] = true.into();
        let response = self.send(&request.to_string());
        assert_eq!(response.status(), 200);
        events(response)
    }

    /// Waits until no rank holds a cache, and gives that report.
    pub fn memory_when_idle(&self) -> Value {
        eventually("every cache is freed", || {
            let report = self.memory();
            let held =
                report["ranks"].as_array().unwrap().iter().any(|rank| rank["cache_bytes"] != 0);
            (!held && report["cache_claimed_bytes"] == 0).then_some(report)
        })
    }

    pub fn signal(&self, rank: usize, signal: i32) {
        let pid = self.memory()["ranks"][rank]["pid"].as_i64().unwrap();
        // SAFETY: `kill` takes no pointer, and the process is a live rank of our own server.
        assert_eq!(unsafe { libc::kill(pid as i32, signal) }, 0);
    }

    pub fn wait(&mut self) -> ExitStatus {
        eventually("the server exits", || self.process.try_wait().unwrap())
    }

    /// Stops the server in order, and gives each rank's report from after unloading.
    pub fn unload(mut self) -> Vec<Value> {
        self.signal(0, libc::SIGINT);
        let mut report: Value =
            serde_json::from_str(&format!("{{{}", self.line_after("{"))).unwrap();
        assert!(self.wait().success());
        serde_json::from_value(report["unloaded"].take()).unwrap()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if let Ok(None) = self.process.try_wait() {
            // SAFETY: `kill` takes no pointer, and the process is our unreaped child. Unlike
            // SIGKILL, this lets mpirun end its ranks.
            unsafe { libc::kill(self.process.id() as i32, libc::SIGTERM) };
            let _ = self.process.wait();
        }
    }
}

pub fn greedy_request(prompt: &[u32], count: usize) -> Value {
    json!({ "prompt": prompt, "max_tokens": count, "temperature": 0, "ignore_eos": true })
}

pub fn status_and_json(response: Response<Body>) -> (u16, Value) {
    let status = response.status().as_u16();
    (status, serde_json::from_reader(BufReader::new(response.into_body().into_reader())).unwrap())
}

/// Checks for an error with this status, whose message holds `cause`.
#[track_caller]
pub fn assert_refused((found, body): (u16, Value), status: u16, cause: &str) {
    let message = body["error"]["message"].as_str().unwrap_or_default();
    assert!(found == status && message.contains(cause), "{cause}: {found} {body}");
}

pub fn events(response: Response<Body>) -> impl Iterator<Item = Value> {
    let body = response.into_body().into_reader();
    let data =
        |line: std::io::Result<String>| Some(line.unwrap().strip_prefix("data: ")?.to_owned());
    let events = BufReader::new(body).lines().filter_map(data).filter(|data| data != "[DONE]");
    events.map(|data| serde_json::from_str(&data).unwrap())
}

pub fn eventually<T>(what: &str, mut poll: impl FnMut() -> Option<T>) -> T {
    let began = Instant::now();
    loop {
        if let Some(found) = poll() {
            return found;
        }
        assert!(began.elapsed() < PATIENCE, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}
