//! Saved states, the cache's routes and context shift.

use super::adapters::lora;
use super::{CHAT, COMPLETIONS, chat, generate, with};
use crate::support::server::{Answer, JSON, Server, tokenloom};
use crate::support::tiny::{Kind, Tiny};
use serde_json::{Value, json};
use std::fs;
use std::path::Path;
use tempfile::tempdir;

const PROMPT: &str = "Forty bytes are forty tokens for a tiny.";

fn serve(states: &Path, flags: &[&str]) -> Server {
    Server::tiny(&[&["--state-dir", states.to_str().unwrap()], flags].concat())
}

fn call(inputs: &str, fields: Value) -> Value {
    with(generate(inputs, json!({"details": true})), fields)
}

fn details(server: &Server, inputs: &str, fields: Value) -> Value {
    server.post("/generate", &call(inputs, fields)).ok()["details"].take()
}

fn names(answer: Answer) -> Vec<Value> {
    answer.ok()["states"].as_array().unwrap().iter().map(|state| state["name"].clone()).collect()
}

#[test]
fn a_state_is_saved_listed_restored_and_deleted() {
    let states = tempdir().unwrap();
    let server = serve(states.path(), &[]);
    let saved = details(&server, PROMPT, json!({"save_state": "b"}));
    let streamed = chat("Hi", json!({"save_state": "a.1", "stream": true}));
    assert!(!server.post(CHAT, &streamed).events().is_empty());
    // A reply's end means that its state is on the disk.
    drop(server);

    let server = serve(states.path(), &[]);
    assert_eq!(names(server.get("/states")), ["a.1", "b"]);
    let state = server.get("/states/b").ok();
    assert_eq!((&state["tokens"], &state["has_cells"]), (&json!(48), &json!(true)));
    assert_eq!(state["bytes"], fs::metadata(states.path().join("b.state")).unwrap().len());
    assert!(state["text"].as_str().unwrap().starts_with(PROMPT));
    assert_eq!(state["ids"][47], saved["tokens"][7]["id"]);

    let restored = details(&server, PROMPT, json!({"restore_state": "b"}));
    assert_eq!((&restored["cached_tokens"], &restored["tokens"]), (&json!(39), &saved["tokens"]));
    assert_eq!(details(&server, PROMPT, json!({}))["cached_tokens"], 32);
    for (route, body) in [
        (COMPLETIONS, json!({"prompt": "", "max_tokens": 1})),
        (CHAT, chat("More", json!({}))),
        ("/v1/responses", json!({"input": "More", "max_output_tokens": 1})),
        ("/v1/messages", chat("More", json!({"model": "any"}))),
    ] {
        server.post(route, &with(body, json!({"continue_state": "b", "save_state": "c"}))).ok();
        let ids = server.get("/states/c").ok()["ids"].take();
        assert_eq!(ids.as_array().unwrap()[..48], state["ids"].as_array().unwrap()[..], "{route}");
        assert_eq!(server.bodiless("DELETE", "/states/c", &[]).status, 204);
    }
    server.get("/states/c").assert_refused(404, "no state named `c`");
    server.bodiless("DELETE", "/states/c", &[]).assert_refused(404, "no state named `c`");
    let missing = call("", json!({"continue_state": "c"}));
    server.post("/generate", &missing).assert_refused(404, "no state named `c`");
}

#[test]
fn the_routes_need_the_flag_and_the_key() {
    let server = Server::tiny(&["--api-key", "k"]);
    let key = [("x-api-key", "k")];
    for (method, path) in [("GET", "/states"), ("GET", "/states/a"), ("DELETE", "/states/a")] {
        server.bodiless(method, path, &[]).assert_refused(401, "API key");
        server.bodiless(method, path, &key).assert_refused(404, "--state-dir");
    }
    for method in ["GET", "DELETE"] {
        server.bodiless(method, "/cache", &[]).assert_refused(401, "API key");
        server.bodiless(method, "/cache", &key).ok();
    }
    let body = call("a", json!({"save_state": "a"})).to_string();
    let answer = Answer::from(server.send("/generate", &[JSON, key[0]], &body));
    answer.assert_refused(422, "--state-dir");

    let file = Tiny::new(Kind::Llama).path();
    let ended = tokenloom()
        .arg("--model-gguf")
        .arg(&file)
        .arg("--state-dir")
        .arg(&file)
        .args(["-p", "0"])
        .output();
    assert!(String::from_utf8_lossy(&ended.unwrap().stderr).contains("cannot be saved there"));
}

#[test]
fn callers_share_no_name_and_no_cache() {
    let states = tempdir().unwrap();
    let server = serve(states.path(), &[]);
    let callers = [(None, ""), (Some("k"), ""), (None, "k"), (Some("k"), "s")];
    for (key, salt) in callers {
        let key = Vec::from_iter(key.map(|key| ("authorization", key)));
        let get = |path| server.bodiless("GET", &format!("{path}?cache_salt={salt}"), &key);
        let post = |field: &str| {
            let body = call(PROMPT, json!({field: "a", "cache_salt": salt})).to_string();
            Answer::from(server.send("/generate", &[&[JSON], &key[..]].concat(), &body))
        };
        assert!(names(get("/states")).is_empty());
        assert_eq!(get("/cache").ok()["cached_tokens"], 0);
        post("restore_state").assert_refused(404, "no state");
        post("save_state").ok();
        assert_eq!(post("restore_state").ok()["details"]["cached_tokens"], 32);
    }
    assert_eq!(server.bodiless("DELETE", "/cache", &[]).ok()["cached_tokens"], 0);
    assert_eq!(server.get("/cache?cache_salt=k").ok()["cached_tokens"], 32);
    // A key is the same in either header, and in both.
    for bearer in ["Bearer k", ""] {
        let both = [("authorization", bearer), ("x-api-key", "k")];
        server.bodiless("GET", "/states/a", &both).ok();
        assert_eq!(names(server.bodiless("GET", "/states?cache_salt=s", &both)), ["a"]);
    }
    server.get("/states?salt=k").assert_refused(422, "cache_salt");

    // Every release must look for a caller's states in the same place.
    let narrow = |scope: [u8; 32], key: &&str| blake3::keyed_hash(&scope, key.as_bytes()).into();
    for keys in [&["k"][..], &["", "k"], &["k", "", "s"]] {
        let folder = blake3::hash(&keys.iter().fold([0; 32], narrow)).to_hex();
        assert!(states.path().join(&folder[..32]).join("a.state").is_file(), "{keys:?}");
    }
}

#[test]
fn cells_are_restored_only_for_their_adapter() {
    let (states, file) = (tempdir().unwrap(), lora(1, 0.4, 256));
    let server =
        serve(states.path(), &["--lora-adapters", &format!("one={}", file.path().display())]);
    let adapted = json!({"adapter_id": "one", "max_new_tokens": 8, "details": true});
    details(&server, PROMPT, json!({"save_state": "a", "parameters": adapted}));
    assert_eq!(server.bodiless("DELETE", "/cache", &[]).ok()["cached_sequences"], 0);
    assert_eq!(details(&server, PROMPT, json!({"restore_state": "a"}))["cached_tokens"], 0);
    let restored = details(&server, PROMPT, json!({"restore_state": "a", "parameters": adapted}));
    assert_eq!(restored["cached_tokens"], 39);
}

#[test]
fn a_request_can_bypass_the_cache() {
    let server = Server::tiny(&["--max-batch-total-tokens", "512"]);
    let cached = |uses: bool| {
        details(&server, PROMPT, json!({"cache_prompt": uses}))["cached_tokens"].take()
    };
    assert_eq!([false, true, false, true].map(cached), [0, 0, 0, 32]);
    let status = json!({
        "pool_tokens": 512,
        "running_sequences": 0,
        "running_tokens": 0,
        "cached_sequences": 1,
        "cached_tokens": 32,
    });
    assert_eq!(server.get("/cache").ok(), status);
    server.bodiless("DELETE", "/cache", &[]).ok();
    assert_eq!(cached(true), 0);
}

#[test]
fn bad_input_is_named_and_changes_nothing() {
    let root = tempdir().unwrap();
    let states = root.path().join("new");
    let server = serve(&states, &["--max-state-bytes", "80000", "--max-total-tokens", "100"]);
    details(&server, PROMPT, json!({"save_state": "a"}));
    details(&server, PROMPT, json!({"save_state": "a"}));
    let stored = fs::read(states.join("a.state")).unwrap();

    for name in ["../a", "/tmp/a", "a/b", "a\\b", "..", ".a", "", "a\0", "é", &"a".repeat(129)] {
        for field in ["save_state", "restore_state", "continue_state"] {
            server
                .post("/generate", &call("a", json!({field: name})))
                .assert_refused(422, "not a path");
        }
    }
    for path in ["/states/..%2Fa", "/states/a/b", "/states/%FF"] {
        server.get(path).assert_refused(422, "not a path");
        server.bodiless("DELETE", path, &[]).assert_refused(422, "not a path");
    }
    let shift = |shift: Value| json!({"context_shift": shift});
    for (fields, cause) in [
        (json!({"save_state": "b"}), "over the limit of 80000"),
        (json!({"save_state": "a", "continue_state": "a"}), "over the limit of 80000"),
        (json!({"restore_state": "a", "continue_state": "a"}), "not both"),
        (json!({"save_state": 1}), "save_state"),
        (json!({"parameters": {"save_state": "a"}}), "belongs beside the prompt"),
        (json!({"save_state": "a", "parameters": {"best_of": 2, "do_sample": true}}), "one reply"),
        (json!({"continue_state": "a", "parameters": {"truncate": 9}}), "truncated"),
        (json!({"continue_state": "a", "inputs": PROMPT.repeat(2)}), "Given: 128"),
        (shift(json!({"n_keep": 1})), "n_keep"),
        (shift(json!({"drop": 0})), "at least 1"),
        (shift(json!({"keep": 90, "drop": 10})), "add up to 99"),
        (shift(json!({"keep": u64::MAX})), "add up to 99"),
        (shift(json!({"keep": 30, "drop": 10, "now": true})), "add up to 39"),
        (
            with(shift(json!({"drop": 1})), json!({"parameters": {"max_new_tokens": 125}})),
            "124 tokens",
        ),
    ] {
        server.post("/generate", &call(PROMPT, fields)).assert_refused(422, cause);
    }
    assert!(fs::read(states.join("a.state")).unwrap() == stored);
    assert_eq!([root.path(), &states].map(|folder| fs::read_dir(folder).unwrap().count()), [1, 1]);

    fs::write(states.join("cut.state"), &stored[..500]).unwrap();
    server.get("/states/cut").assert_refused(422, "damaged");
    assert!(server.get("/states").ok()["states"][1]["error"].as_str().unwrap().contains("damaged"));
}

#[test]
fn the_limit_on_files_counts_all_callers_and_nothing_else() {
    let states = tempdir().unwrap();
    for (folder, count) in [("0".repeat(32), 9_999), ("games".into(), 1)] {
        let folder = states.path().join(folder);
        fs::create_dir(&folder).unwrap();
        (0..count).for_each(|name| fs::write(folder.join(format!("{name}.state")), "").unwrap());
    }
    let server = serve(states.path(), &[]);
    let save = |name| server.post("/generate", &call("a", json!({"save_state": name})));
    save("a").ok();
    save("b").assert_refused(422, "10001 states");
    save("a").ok();
}

#[test]
fn a_context_shifts_only_on_request() {
    let server = Server::tiny(&["--max-total-tokens", "64"]);
    let long = json!({"parameters": {"max_new_tokens": 200, "details": true}});
    server.post("/generate", &call(PROMPT, long.clone())).assert_refused(422, "<= 64");
    let shifted = details(&server, PROMPT, with(long, json!({"context_shift": {}})));
    assert_eq!(shifted["generated_tokens"], 200);

    let now =
        details(&server, PROMPT, json!({"context_shift": {"keep": 6, "drop": 10, "now": true}}));
    assert_eq!(
        now["tokens"],
        details(&server, "Forty forty tokens for a tiny.", json!({}))["tokens"]
    );
}

#[test]
fn a_count_of_tokens_includes_the_state_that_is_continued() {
    let states = tempdir().unwrap();
    let server = serve(states.path(), &[]);
    server.post(CHAT, &chat(PROMPT, json!({"save_state": "a"}))).ok();
    let call = chat("And then?", json!({"continue_state": "a"}));
    let counted = server.post("/v1/messages/count_tokens", &call).ok();
    assert_eq!(counted["input_tokens"], server.post(CHAT, &call).ok()["usage"]["prompt_tokens"]);
    server.post("/next_token", &with(call.clone(), json!({"temperature": 1}))).ok();
    for path in ["/tokenize", "/chat_tokenize", "/apply-template"] {
        server.post(path, &call).assert_refused(422, "`continue_state` is not supported");
    }
}
