//! A disk that fills up, and a process that dies in the middle of a file.
//!
//! `ulimit -f` stages both, at a chosen byte and without privileges: the write that passes it kills
//! the process, or fails if that signal is ignored.

use super::{Raw, after, beside_a_bystander, tiny_after};
use crate::http::{generate, with};
use crate::models::checkpoint::Checkpoint;
use crate::models::hub::MockHub;
use crate::support::server::{Server, tokenloom};
use crate::support::tiny::{Kind, Tiny};
use serde_json::{Value, json};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use tempfile::tempdir;

fn dying_at(bytes: usize) -> String {
    format!("ulimit -f {}", bytes / 512)
}

fn full_at(bytes: usize) -> String {
    format!("trap '' XFSZ; {}", dying_at(bytes))
}

/// At any depth.
fn files(folder: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    paths.flat_map(|path| if path.is_dir() { files(&path) } else { vec![path] }).collect()
}

/// A token takes a kilobyte.
fn saving(tokens: usize) -> Value {
    with(generate(&"a".repeat(tokens), json!({})), json!({"save_state": "a"}))
}

#[test]
fn a_save_on_a_full_disk_fails_alone_and_the_old_state_stays() {
    let states = tempdir().unwrap();
    let server = tiny_after(&full_at(100_000), &["--state-dir", states.path().to_str().unwrap()]);
    let path = states.path().join("a.state");
    server.post("/generate", &saving(20)).ok();
    let old = fs::read(&path).unwrap();
    beside_a_bystander(&server, || {
        for _ in 0..10 {
            server.post("/generate", &saving(500)).assert_refused(424, "cannot save the state");
        }
    });
    assert!(fs::read(&path).unwrap() == old && files(states.path()) == [path]);
    server.post("/generate", &saving(30)).ok();
}

#[test]
fn a_death_in_a_save_leaves_the_old_state_and_no_pile() {
    let states = tempdir().unwrap();
    let flags = ["--state-dir", states.path().to_str().unwrap()];
    Server::tiny(&flags).post("/generate", &saving(20)).ok();
    for bytes in [0, 1024, 300_000] {
        let server = tiny_after(&dying_at(bytes), &flags);
        assert_eq!(Raw::posting(&server, "/generate", &saving(500)).rest(), "");
        assert_eq!((server.wait().0, files(states.path()).len()), (None, 2));
    }
    let state = Server::tiny(&flags).get("/states/a").ok();
    assert_eq!((&state["tokens"], files(states.path()).len()), (&json!(28), 1));
}

#[test]
fn a_conversion_that_fails_or_dies_leaves_the_old_file_and_no_pile() {
    let (checkpoint, folder) = (Checkpoint::new().write(), tempdir().unwrap());
    let out = folder.path().join("model.gguf");
    let convert = |mut command: Command| {
        command.arg("convert").arg(checkpoint.path()).arg(&out);
        command.args(["--quantize", "f32"]).output().unwrap()
    };
    assert!(convert(tokenloom()).status.success());
    let (old, count) = (fs::read(&out).unwrap(), || fs::read_dir(&folder).unwrap().count());
    // In the vocabulary, in the exact weights, and early and late in the wider ones made of them.
    for bytes in [512, old.len() / 4, old.len() * 3 / 4, old.len() - 1] {
        assert_eq!((convert(after(&dying_at(bytes))).status.code(), count()), (None, 2));
        let failed = convert(after(&full_at(bytes)));
        let said = String::from_utf8_lossy(&failed.stderr);
        assert!(failed.status.code() == Some(1) && said.contains("File too large"), "{said}");
        assert!(fs::read(&out).unwrap() == old && count() == 1);
    }
}

#[test]
fn a_download_on_a_full_disk_gives_its_room_back() {
    let repository = tempdir().unwrap();
    fs::copy(Tiny::new(Kind::Llama).path(), repository.path().join("tiny-Q8_0.gguf")).unwrap();
    let (hub, cache) = (MockHub::serving(repository.path()), tempdir().unwrap());
    let run = |mut command: Command| {
        command.args(["run", "--n-threads", "1", "--model-id", "owner/model", "-n", "1", "Hi"]);
        hub.direct(&mut command).env("HF_HOME", cache.path()).output().unwrap()
    };
    let failed = run(after(&full_at(100_000)));
    let said = String::from_utf8_lossy(&failed.stderr);
    assert!(said.contains("cannot be written: File too large"), "{said}");
    assert!(files(cache.path()).iter().all(|file| file.metadata().unwrap().len() == 0));
    assert_eq!(run(after(&dying_at(100_000))).status.code(), None);
    assert!(run(tokenloom()).status.success());

    // The next commit cannot be recorded, and the last must still serve without the hub.
    hub.commit();
    run(after(&full_at(0)));
    assert!(run(after("export HF_HUB_OFFLINE=1")).status.success());
}

#[test]
fn a_log_on_a_full_disk_stops_nothing() {
    let mut command = after("exec 2>/dev/full");
    command.env("MODEL_GGUF", Tiny::new(Kind::Llama).path()).env("LOG_LEVEL", "debug");
    let server = Server::unlogged(&mut command);
    beside_a_bystander(&server, || {
        server.post("/generate", &json!({})).assert_refused(422, "inputs")
    });
    server.signal("TERM");
    assert_eq!(server.wait().0, Some(0));
}

#[test]
fn output_to_a_full_disk_is_an_error() {
    let gguf = Tiny::new(Kind::Llama).path();
    for words in [&["inspect"][..], &["run", "--n-threads", "1", "-n", "9", "Hi", "--model-gguf"]] {
        let output = after("exec >/dev/full").args(words).arg(&gguf).output().unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(1) && said.contains("No space left"), "{said}");
    }
}
