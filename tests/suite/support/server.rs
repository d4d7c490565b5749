//! The real binary on a free port, and a client for it.

use super::models::smollm;
use super::tiny::{Kind, Tiny};
use serde_json::Value;
use std::io::{BufRead, BufReader, Read};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex, Weak};
use std::thread::{self, JoinHandle};
use std::time::Duration;
use ureq::http::{HeaderMap, Request, Response};
use ureq::{Agent, Body};

/// The binary, with none of the variables that it reads.
pub fn tokenloom() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_tokenloom"));
    command.env_clear();
    command
}

pub fn signal(process: &Child, name: &str) {
    let kill = format!("kill -{name} {}", process.id());
    assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
}

/// Killed when dropped.
pub struct Server {
    pub address: String,
    process: Child,
    log: Option<JoinHandle<String>>,
    agent: Agent,
}

impl Server {
    pub fn start(gguf: &Path, flags: &[&str]) -> Server {
        Server::spawn(tokenloom().arg("--model-gguf").arg(gguf).args(flags))
    }

    /// A model for which a byte is a token, and that never ends a greedy reply.
    pub fn tiny(flags: &[&str]) -> Server {
        Server::start(&Tiny::new(Kind::Llama).path(), flags)
    }

    /// A model that makes sense, shared by the tests that run at the same time.
    pub fn smollm() -> Arc<Server> {
        static SHARED: Mutex<Weak<Server>> = Mutex::new(Weak::new());
        let mut shared = SHARED.lock().unwrap();
        shared.upgrade().unwrap_or_else(|| {
            let server = Server::start(&smollm("q8_0"), &["--max-batch-total-tokens", "2048"]);
            let server = Arc::new(server);
            *shared = Arc::downgrade(&server);
            server
        })
    }

    /// Returns once it is ready.
    pub fn spawn(command: &mut Command) -> Server {
        Server::spawn_until(command, "Listening on http://")
    }

    /// Returns once the port is open, while the model is still to come.
    pub fn loading(command: &mut Command) -> Server {
        Server::spawn_until(command, "Answering probes on http://")
    }

    fn spawn_until(command: &mut Command, before_address: &str) -> Server {
        let command = command.env("PORT", "0").env("N_THREADS", "1").stderr(Stdio::piped());
        let mut process = command.env("SHUTDOWN_DELAY", "0").spawn().unwrap();
        let (mut stderr, mut log) = (BufReader::new(process.stderr.take().unwrap()), String::new());
        let address = loop {
            assert!(stderr.read_line(&mut log).unwrap() > 0, "the server ended:\n{log}");
            if let Some((_, address)) = log.split_once(before_address) {
                break address.split_whitespace().next().unwrap().to_owned();
            }
        };
        let log = thread::spawn(move || stderr.read_to_string(&mut log).map(|_| log).unwrap());
        Server::new(address, process, log)
    }

    /// For a command whose log goes elsewhere, and so cannot tell its port.
    pub fn unlogged(command: &mut Command) -> Server {
        let address = TcpListener::bind("127.0.0.1:0").and_then(|free| free.local_addr()).unwrap();
        command.env("PORT", address.port().to_string()).env("N_THREADS", "1");
        let process = command.env("SHUTDOWN_DELAY", "0").spawn().unwrap();
        let mut server = Server::new(address.to_string(), process, thread::spawn(String::new));
        while TcpStream::connect(address).is_err() || server.get("/health").status != 200 {
            assert_eq!(server.process.try_wait().unwrap(), None);
            thread::sleep(Duration::from_millis(10));
        }
        server
    }

    fn new(address: String, process: Child, log: JoinHandle<String>) -> Server {
        // An idle connection may be closed at any time, and the client would not try again.
        let agent = Agent::config_builder().max_idle_connections(0);
        let agent = agent.http_status_as_error(false).proxy(None).build().into();
        Server { address, process, log: Some(log), agent }
    }

    pub fn get(&self, path: &str) -> Answer {
        self.bodiless("GET", path, &[])
    }

    pub fn bodiless(&self, method: &str, path: &str, headers: &[(&str, &str)]) -> Answer {
        let request =
            Request::builder().method(method).uri(format!("http://{}{path}", self.address));
        let request = headers.iter().fold(request, |all, &(name, value)| all.header(name, value));
        self.agent.run(request.body(()).unwrap()).unwrap().into()
    }

    pub fn post(&self, path: &str, body: &Value) -> Answer {
        self.open(path, body).into()
    }

    /// Returns as soon as the headers are in.
    pub fn open(&self, path: &str, body: &Value) -> Response<Body> {
        self.send(path, &[JSON], &body.to_string())
    }

    pub fn send(&self, path: &str, headers: &[(&str, &str)], body: &str) -> Response<Body> {
        let request = self.agent.post(format!("http://{}{path}", self.address));
        let request = headers.iter().fold(request, |all, &(name, value)| all.header(name, value));
        request.send(body).unwrap()
    }

    /// What a browser asks before a page of `origin` may post with a key.
    pub fn preflight(&self, path: &str, origin: &str) -> Answer {
        let request = self.agent.options(format!("http://{}{path}", self.address));
        let request = request.header("access-control-request-headers", "authorization");
        let request = request.header("access-control-request-method", "POST");
        request.header("origin", origin).call().unwrap().into()
    }

    pub fn metric(&self, series: &str) -> Option<f64> {
        let metrics = self.get("/metrics").text;
        metrics.lines().find_map(|line| line.strip_prefix(series)?.strip_prefix(' ')?.parse().ok())
    }

    pub fn wait_for_metric(&self, series: &str, value: f64) {
        let reached = (0..6000).any(|_| {
            thread::sleep(Duration::from_millis(10));
            self.metric(series) == Some(value)
        });
        assert!(reached, "{series} stays at {:?}", self.metric(series));
    }

    /// A file of the process under `/proc`.
    pub fn proc(&self, name: &str) -> String {
        std::fs::read_to_string(format!("/proc/{}/{name}", self.process.id())).unwrap()
    }

    /// Stops the server, and returns its log.
    pub fn log(self) -> String {
        self.signal("TERM");
        self.wait().1
    }

    pub fn signal(&self, name: &str) {
        signal(&self.process, name);
    }

    /// Waits for the process to end, and returns its exit code and its log.
    pub fn wait(mut self) -> (Option<i32>, String) {
        (self.process.wait().unwrap().code(), self.log.take().unwrap().join().unwrap())
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

pub const JSON: (&str, &str) = ("content-type", "application/json");

#[derive(Debug)]
pub struct Answer {
    pub status: u16,
    pub headers: HeaderMap,
    pub text: String,
}

impl From<Response<Body>> for Answer {
    fn from(response: Response<Body>) -> Answer {
        let (head, mut body) = response.into_parts();
        let text = body.read_to_string().unwrap();
        Answer { status: head.status.as_u16(), headers: head.headers, text }
    }
}

impl Answer {
    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.text).unwrap_or_else(|_| panic!("not JSON: {self:?}"))
    }

    /// The body of a success.
    #[track_caller]
    pub fn ok(&self) -> Value {
        assert_eq!(self.status, 200, "{}", self.text);
        self.json()
    }

    /// A stream's events, without `[DONE]`.
    #[track_caller]
    pub fn events(&self) -> Vec<Value> {
        assert_eq!(self.headers["content-type"], "text/event-stream", "{}", self.text);
        let data = self.text.lines().filter_map(|line| line.strip_prefix("data: "));
        data.filter(|&data| data != "[DONE]").map(|d| serde_json::from_str(d).unwrap()).collect()
    }

    #[track_caller]
    pub fn assert_refused(&self, status: u16, cause: &str) {
        assert!(self.status == status && self.text.contains(cause), "no `{cause}` in {self:?}");
    }
}
