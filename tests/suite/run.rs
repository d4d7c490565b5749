//! `tokenloom run`, in scripts and pipes. What needs a terminal is in `tests/clients`.

use crate::support::models::smollm;
use crate::support::server::tokenloom;
use crate::support::tiny::{Kind, Tiny};
use serde_json::{Value, json};
use std::io::{Read, Write};
use std::path::Path;
use std::process::{Child, Stdio};
use tempfile::NamedTempFile;

fn spawn(gguf: &Path, arguments: &[&str]) -> Child {
    let mut command = tokenloom();
    command.args(["run", "--n-threads", "1", "--model-gguf"]).arg(gguf).args(arguments);
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
}

#[derive(Debug)]
struct Outcome {
    code: Option<i32>,
    out: String,
    err: String,
}

fn finish(process: Child) -> Outcome {
    let output = process.wait_with_output().unwrap();
    let [out, err] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    Outcome { code: output.status.code(), out, err }
}

fn tiny(arguments: &[&str], input: &[u8]) -> Outcome {
    let mut process = spawn(&Tiny::new(Kind::Llama).path(), arguments);
    // A process that has failed reads nothing.
    let _ = process.stdin.take().unwrap().write_all(input);
    finish(process)
}

/// What a short run prints.
fn said(arguments: &[&str], input: &str) -> String {
    let outcome = tiny(&[arguments, &["-n", "30"]].concat(), input.as_bytes());
    assert_eq!(outcome.code, Some(0), "{outcome:?}");
    outcome.out
}

fn file(text: &str) -> (NamedTempFile, String) {
    let mut file = NamedTempFile::new().unwrap();
    file.write_all(text.as_bytes()).unwrap();
    let path = file.path().to_str().unwrap().to_owned();
    (file, path)
}

#[test]
fn the_reply_goes_to_stdout_and_one_line_of_timings_to_stderr() {
    let run = |arguments: &[&str]| finish(spawn(&smollm("q8_0"), arguments));
    let chat = run(&["-n", "7", "What", "is the capital of France?"]);
    assert_eq!((chat.code, &*chat.out), (Some(0), "The capital of France is Paris.\n"));
    assert_eq!(chat.err.lines().count(), 1, "{}", chat.err);
    for figure in ["load ", "first token ", "sampling ", "7 generated at ", "tokens/s"] {
        assert!(chat.err.contains(figure), "{}", chat.err);
    }
    let raw = run(&["--raw", "--stop", ".", "--top-n-tokens", "2", "The capital of France is"]);
    assert_eq!(raw.out, " Paris\n");
    assert!(raw.err.lines().next().unwrap().contains(r#"" Paris" 0."#), "{}", raw.err);
}

#[test]
fn a_prompt_is_the_same_from_any_place_and_editor() {
    let clean = said(&["one\ntwo three"], "");
    let saved = "\u{FEFF}one\r\ntwo three\r\n";
    assert_eq!(said(&[], saved), clean);
    assert_eq!(said(&["--file", &file(saved).1], ""), clean);
    assert_eq!(said(&["-", "three"], "one\ntwo\n"), clean);
    assert_ne!(said(&["--raw"], saved), clean);
}

#[test]
fn debug_shows_the_templated_prompt() {
    let Outcome { err, .. } = tiny(&["--debug", "--system", "Be brief", "-n", "1", "Hi"], b"");
    let turns = r"system\nBe brief<|im_end|>\n<|im_start|>user\nHi<|im_end|>";
    assert!(err.contains(turns) && err.contains("llama.cpp"), "{err}");
    assert!(err.contains("a KV pool of 4096 tokens"), "{err}");
}

#[test]
fn it_is_greedy_unless_told_to_sample() {
    let greedy = said(&["Hi"], "");
    assert_eq!(said(&["Hi", "--temp", "0"], ""), greedy);
    assert_eq!(said(&["Hi", "--top-k", "1"], ""), greedy);
    assert_ne!(said(&["Hi", "--seed", "1"], ""), greedy);
    assert_eq!(
        said(&["Hi", "--logit-bias", "65=100", "--presence-penalty", "-1"], "").trim(),
        "A".repeat(30)
    );

    let random = tiny(&["Hi", "-n", "30", "--mirostat", "2"], b"");
    let seed = random.err.rsplit_once("seed ").unwrap().1.trim();
    assert_eq!(said(&["Hi", "--mirostat", "2", "--seed", seed], ""), random.out);
}

#[test]
fn formats_are_enforced() {
    let schema = "\u{FEFF}{\"properties\": {\"n\": {\"const\": 7}},\r\n\"required\": [\"n\"],\r\n\
        \"additionalProperties\": false}\r\n";
    let reply: Value = said(&["--schema", &file(schema).1, "Hi"], "").parse().unwrap();
    assert_eq!(reply, json!({"n": 7}));
    let rules = "\u{FEFF}root ::= \"a\" more # one\r\nmore ::= \"b\"\r\n";
    assert_eq!(said(&["--grammar", &file(rules).1, "Hi"], ""), "ab\n");
    assert!(said(&["--json", "Hi"], "").starts_with('{'));
    assert_eq!(said(&["--regex", "🦀{2}", "Hi"], ""), "🦀🦀\n");
}

#[test]
fn a_mistake_is_named() {
    let (_kept, not_json) = file("{\"type\": }");
    for (arguments, input, cause) in [
        (&[][..], &b"\n"[..], "the prompt is empty"),
        (&[], b"\xFF\xFEH\0i\0", "standard input: it must be UTF-8"),
        (&["--file", "absent.txt"], b"", "cannot read absent.txt"),
        (&["--schema", &not_json, "Hi"], b"", "is not JSON: expected value at line 1"),
        (&["--regex", "(?=a)", "Hi"], b"", "grammar is not valid"),
        (&["--tfs-z", "2", "Hi"], b"", "`tfs_z` must be"),
        (&["--max-total-tokens", "8", "Hi"], b"", "up to 7 tokens"),
        (&["--max-input-tokens", "5", "Hi"], b"", "up to 5 tokens"),
    ] {
        let outcome = tiny(arguments, input);
        assert!(outcome.code == Some(1) && outcome.out.is_empty(), "{outcome:?}");
        assert!(outcome.err.starts_with("error: ") && outcome.err.contains(cause), "{outcome:?}");
    }
    assert!(tiny(&["--max-total-tokens", "8", "--raw", "Hi"], b"").err.contains("was cut at 8"));
}

#[test]
fn a_flag_that_could_have_no_effect_is_refused() {
    for (flags, other) in [
        (&["--mirostat-tau", "3"][..], "--mirostat <"),
        (&["--mirostat-eta", "1"], "--mirostat <"),
        (&["--dynatemp-exponent", "2"], "--dynatemp-range"),
    ] {
        let outcome = tiny(flags, b"Hi");
        assert!(outcome.code == Some(2) && outcome.err.contains(other), "{outcome:?}");
    }
}

#[test]
fn a_closed_pipe_ends_it_in_silence() {
    // So long a reply that it cannot end first.
    let mut process = spawn(&smollm("q8_0"), &["--regex", "[a-z ]{30000}", "Hi"]);
    process.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    drop(process.stdout.take());
    let outcome = finish(process);
    assert_eq!((outcome.code, &*outcome.err), (Some(0), ""));

    let mut process = spawn(&smollm("q8_0"), &["--debug", "-n", "2", "Hi"]);
    drop(process.stderr.take());
    assert_eq!(finish(process).code, Some(0));
}

#[test]
fn a_state_carries_a_chat_to_the_next_run() {
    assert!(tiny(&["--state", "a", "--image", "a.png"], b"").err.contains("cannot be used with"));
    let folder = tempfile::tempdir().unwrap();
    let run = |name, prompt| {
        let state = ["--state", name, "--state-dir", folder.path().to_str().unwrap()];
        tiny(&[&state[..], &["--system", "Hm", "--regex", "[a-z]{9}", prompt]].concat(), b"")
    };
    let (first, second) = (run("a", "One"), run("a", "Two"));
    let turn = |role, text: &str| format!("<|im_start|>{role}\n{}<|im_end|>\n", text.trim());
    let turns = [("system", "Hm"), ("user", "One"), ("assistant", &first.out), ("user", "Two")];
    let whole = turns.map(|(role, text)| turn(role, text)).concat() + "<|im_start|>assistant\n";
    assert_eq!(second.out, said(&["--raw", "--regex", "[a-z]{9}", &whole], ""));
    assert!(!second.err.contains(" 0 cached"), "{}", second.err);

    let refused = run("../a", "One");
    assert!(refused.code == Some(1) && refused.err.contains("not a path"), "{refused:?}");
}
