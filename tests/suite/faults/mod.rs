//! Faults, each beside a bystander who must not notice. `make faults` runs them for longer, and
//! shows their figures.

mod clients;
mod disk;
mod fuzz;
mod limits;
mod overload;
mod soak;

use crate::http::{COMPLETIONS, generate};
use crate::support::images::Sight;
use crate::support::server::Server;
use crate::support::tiny::{Kind, Tiny};
use serde_json::{Value, json};
use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::process::Command;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{env, thread};

/// What keeps a test from hanging. Nothing is expected to come near it.
const NEVER: Duration = Duration::from_secs(120);
/// Two gigabytes of address space for data, and five minutes of the CPU.
const CAPS: &str = "ulimit -d 2000000; ulimit -t 300";

/// `long` under `make faults`.
fn scale(quick: usize, long: usize) -> usize {
    if env::var_os("FAULTS_LONG").is_some() { long } else { quick }
}

/// The binary, after a shell has run `setup`.
fn after(setup: &str) -> Command {
    let mut command = Command::new("/bin/sh");
    let script = format!("set -e; ulimit -c 0; {setup}; exec \"$0\" \"$@\"");
    command.env_clear().args(["-c", &script, env!("CARGO_BIN_EXE_tokenloom")]);
    command
}

fn tiny_after(setup: &str, flags: &[&str]) -> Server {
    Server::spawn(after(setup).env("MODEL_GGUF", Tiny::new(Kind::Llama).path()).args(flags))
}

/// A tiny model that takes images, under the [`CAPS`].
fn seeing(flags: &[&str]) -> Server {
    let mut command = after(CAPS);
    command.env("MODEL_GGUF", Sight::Qwen.model()).arg("--mmproj").arg(Sight::Qwen.projector());
    Server::spawn(command.args(flags))
}

/// Repeats one request before, during and after `fault`. Every bit of every reply must be the same.
fn beside_a_bystander<T>(server: &Server, fault: impl FnOnce() -> T) -> T {
    let options = json!({"max_new_tokens": 24, "do_sample": true, "seed": 1, "details": true});
    let call = generate("I am only passing by, and want no trouble.", options);
    let ask = || server.post("/generate", &call).ok()["details"]["tokens"].take();
    let (alone, (running, ended)) = (ask(), mpsc::channel::<()>());
    let name = thread::current().name().unwrap_or_default().to_owned();
    let outcome = thread::scope(|scope| {
        let (_running, ask, alone) = (running, &ask, &alone);
        scope.spawn(move || {
            let (mut replies, mut slowest) = (0, Duration::ZERO);
            while ended.recv_timeout(Duration::from_millis(30)) == Err(RecvTimeoutError::Timeout) {
                let began = Instant::now();
                assert_eq!(ask(), *alone);
                (replies, slowest) = (replies + 1, slowest.max(began.elapsed()));
            }
            println!(
                "{name}: {replies} equal replies to a bystander, the slowest in {slowest:.0?}"
            );
        });
        fault()
    });
    assert_eq!(ask(), alone);
    outcome
}

/// Nothing is left running, and one call can have every permit.
fn assert_all_is_free(server: &Server) {
    server.wait_for_metric("tgi_queue_size", 0.0);
    server.wait_for_metric("tgi_batch_current_size", 0.0);
    assert_eq!(server.get("/cache").ok()["running_tokens"], 0);
    let n = &server.get("/info").ok()["max_concurrent_requests"];
    server.post(COMPLETIONS, &json!({"prompt": "a", "max_tokens": 1, "n": n})).ok();
}

/// A call for completions that would take a tiny model a minute.
fn endless(stream: bool) -> Value {
    json!({"prompt": "a", "temperature": 0, "max_tokens": 130_000, "context_shift": {}, "stream": stream})
}

/// A field of the server's `/proc/PID/status`, in MiB.
fn mebibytes(server: &Server, field: &str) -> usize {
    let status = server.proc("status");
    let line = status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
    line.unwrap().trim().trim_end_matches(" kB").parse::<usize>().unwrap() >> 10
}

/// A client that does what it likes.
struct Raw(TcpStream);

impl Raw {
    fn sending(server: &Server, bytes: &str) -> Raw {
        let socket = TcpStream::connect(&server.address).unwrap();
        socket.set_read_timeout(Some(NEVER)).and(socket.set_write_timeout(Some(NEVER))).unwrap();
        let mut client = Raw(socket);
        client.send(bytes);
        client
    }

    fn posting(server: &Server, path: &str, body: &Value) -> Raw {
        let body = body.to_string();
        Raw::sending(server, &(Raw::head(path, body.len()) + &body))
    }

    fn head(path: &str, length: usize) -> String {
        format!(
            "POST {path} HTTP/1.1\r\nhost: test\r\nconnection: close\r\n\
             content-type: application/json\r\ncontent-length: {length}\r\n\r\n"
        )
    }

    /// Says whether the server still listens.
    fn send(&mut self, bytes: &str) -> bool {
        self.0.write_all(bytes.as_bytes()).is_ok()
    }

    /// Waits for the start of a reply.
    fn status(&mut self) -> u16 {
        let mut start = [0; "HTTP/1.1 200".len()];
        self.0.read_exact(&mut start).unwrap();
        str::from_utf8(&start[9..]).unwrap().parse().unwrap()
    }

    /// All that comes until the server closes the connection.
    fn rest(mut self) -> String {
        let mut bytes = Vec::new();
        if let Err(error) = self.0.read_to_end(&mut bytes) {
            assert_eq!(error.kind(), ErrorKind::ConnectionReset);
        }
        String::from_utf8_lossy(&bytes).into()
    }
}
