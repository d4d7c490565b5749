//! Damaged input for the parsers that we wrote. `PROPTEST_CASES` and `PROPTEST_RNG_SEED` try more.
//!
//! Those of replies, stop strings and cells are fuzzed beside their source.

use super::{CAPS, after, beside_a_bystander, seeing, tiny_after};
use crate::http::{CHAT, COMPLETIONS, chat, generate, with};
use crate::support::images::{data_url, pattern};
use crate::support::server::{Answer, JSON};
use crate::support::tiny::{Kind, Tiny};
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};
use std::fs;
use tokenloom::llama::gguf::Header;

fn cases(cases: u32) -> ProptestConfig {
    let rng_seed = RngSeed::Fixed(0);
    ProptestConfig { cases, rng_seed, failure_persistence: None, ..ProptestConfig::default() }
}

/// `sound`, with a few stretches among its `first` bytes replaced by any byte or one of the `words`.
fn damaged(
    sound: Vec<u8>,
    first: usize,
    words: &[&[u8]],
) -> impl Strategy<Value = Vec<u8>> + use<> {
    let words = select(Vec::from_iter(words.iter().map(|word| word.to_vec())));
    let word = prop_oneof![1 => any::<u8>().prop_map(|byte| vec![byte]), 3 => words];
    // Most keep the length, so that what follows is still in its place.
    let edit = (any::<Index>(), word, prop::option::weighted(0.3, 0..8usize));
    prop::collection::vec(edit, 1..4).prop_map(move |edits| {
        let mut bytes = sound.clone();
        for (at, word, cut) in edits {
            let at = at.index(first.min(bytes.len()) + 1);
            bytes.splice(at..bytes.len().min(at + cut.unwrap_or(word.len())), word);
        }
        bytes
    })
}

/// The `words` are separated by spaces.
fn damaged_text(sound: &str, words: &str) -> impl Strategy<Value = String> + use<> {
    let words =
        Vec::from_iter(words.split(' ').chain(["", " ", "\n", "\0", "🦀"]).map(str::as_bytes));
    damaged(sound.into(), usize::MAX, &words).prop_map(|text| String::from_utf8_lossy(&text).into())
}

/// Counts and sizes, as files hold them.
const NUMBERS: &[&[u8]] =
    &[&[0], &[1], &[9], &[0; 4], &[255; 4], &[255, 255, 255, 127], &[0, 0, 0, 128], &[255; 8]];

/// A caller's mistake is never the server's failure, in a stream or out of it.
fn is_no_failure(answer: &Answer) -> bool {
    let failures = ["\"generation\"", "incomplete_generation", "server_error", "api_error"];
    [200, 400, 404, 422].contains(&answer.status)
        && !failures.iter().any(|failure| answer.text.contains(failure))
}

/// Calls that succeed, and between them have nearly every field.
fn sound_calls() -> Vec<(&'static str, Value)> {
    let url = data_url(&pattern(0, 16, 8));
    let schema = json!({"type": "object", "required": ["a"], "properties": {
        "a": {"type": "array", "items": {"type": "integer", "minimum": 1, "multipleOf": 2}, "maxItems": 2},
        "b": {"anyOf": [{"enum": ["x", 1]}, {"$ref": "#"}, {"type": "string", "pattern": "a+"}]}}});
    let function = json!({"name": "f", "description": "d", "parameters": schema});
    let samplers = json!({
        "temperature": 0.7, "top_k": 5, "top_p": 0.9, "min_p": 0.1, "typical_p": 0.9, "tfs_z": 0.9,
        "repetition_penalty": 1.1, "frequency_penalty": 0.5, "presence_penalty": 0.5, "seed": 1,
        "repeat_last_n": 8, "dynatemp_range": 0.2, "dynatemp_exponent": 1, "mirostat": 2,
        "mirostat_tau": 5, "mirostat_eta": 0.1, "logit_bias": {"97": 2}, "stop": ["ab"]});
    let called =
        json!([{"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}]);
    let messages = json!([
        {"role": "system", "content": "s"},
        {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url, "detail": "low"}}]},
        {"role": "assistant", "content": "c", "reasoning_content": "r", "tool_calls": called},
        {"role": "tool", "tool_call_id": "1", "content": [{"type": "text", "text": "t"}]}]);
    let blocks = json!([
        {"role": "user", "content": [{"type": "image", "source": {"type": "url", "url": url}}]},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "f", "input": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "t"}]}]);
    let items = json!([
        {"role": "user", "content": [{"type": "input_text", "text": "t"}]},
        {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "1", "output": "o"}]);
    let anthropic = json!({"system": "s", "messages": blocks, "max_tokens": 4, "stream": true,
        "tools": [{"name": "f", "input_schema": schema}], "tool_choice": {"type": "any"}});
    let format = json!({"type": "json_schema", "json_schema": {"schema": schema}});
    let tgi =
        json!({"truncate": 9, "details": true, "decoder_input_details": true, "top_n_tokens": 2});
    vec![
        ("/generate", generate("Hi", with(samplers.clone(), tgi))),
        (
            "/",
            with(
                generate("Hi", json!({})),
                json!({"stream": true, "context_shift": {"keep": 1, "drop": 2}}),
            ),
        ),
        (
            "/vertex",
            json!({"instances": [generate("Hi", json!({"best_of": 2, "do_sample": true}))]}),
        ),
        (
            COMPLETIONS,
            with(
                samplers,
                json!({"prompt": [[1, 2], [3]], "max_tokens": 4, "echo": true, "logprobs": 2, "n": 2}),
            ),
        ),
        (
            CHAT,
            chat(
                "",
                json!({"messages": messages, "tools": [{"type": "function", "function": function}], "tool_choice": "required"}),
            ),
        ),
        (
            CHAT,
            chat(
                "Hi",
                json!({"response_format": format, "stream": true, "logprobs": true, "top_logprobs": 2}),
            ),
        ),
        (
            "/v1/responses",
            json!({"input": items, "max_output_tokens": 4, "tools": [with(function, json!({"type": "function"}))]}),
        ),
        ("/v1/messages", anthropic.clone()),
        ("/v1/messages/count_tokens", anthropic),
        (
            "/v1/embeddings",
            json!({"input": ["a", "b"], "dimensions": 4, "encoding_format": "base64"}),
        ),
        ("/tokenize", json!({"content": "Hi", "add_special": true, "with_pieces": true})),
        ("/detokenize", json!({"tokens": [1, 257], "with_bytes": true})),
        ("/apply-template", json!({"messages": messages, "add_generation_prompt": false})),
        ("/next_token", json!({"prompt": [1, 2], "n_probs": 3})),
    ]
}

/// The JSON pointers to all that is in `value`.
fn places(value: &Value) -> Vec<String> {
    let inner: Vec<(String, &Value)> = match value {
        Value::Array(items) => {
            items.iter().enumerate().map(|(i, it)| (i.to_string(), it)).collect()
        }
        Value::Object(fields) => fields.iter().map(|(key, it)| (key.clone(), it)).collect(),
        _ => Vec::new(),
    };
    let below = inner
        .iter()
        .flat_map(|(key, it)| places(it).into_iter().map(move |p| format!("/{key}{p}")));
    below.chain([String::new()]).collect()
}

#[test]
fn request_bodies() {
    let (server, calls) = (seeing(&["--max-total-tokens", "1280"]), sound_calls());
    for (path, call) in &calls {
        assert_eq!(server.post(path, call).status, 200, "{path} {}", server.post(path, call).text);
    }
    let odd = json!([
        null, true, false, 0, 1, -1, 0.5, 288, 1e-38, 1e38, -1e38, 1e308, u32::MAX, i64::MIN, u64::MAX,
        "", " ", "\0", "🦀", "<|im_end|>", "\u{FDD0}\u{FDEF}", "assistant", "![](data:)", [], [[]],
        [null], [""], {}, {"": {}}, {"type": "text"}
    ]);
    // A place gets an odd value, or what belongs to another place.
    let edit = (
        any::<Index>(),
        prop::option::weighted(0.8, select(odd.as_array().unwrap().clone())),
        any::<Index>(),
    );
    let edits = prop::collection::vec(edit, 1..3);
    beside_a_bystander(&server, || {
        proptest!(cases(400), |((path, mut call) in select(calls.clone()), edits in &edits)| {
            for (to, odd, from) in edits {
                let places = places(&call);
                let other = call.pointer(from.get::<String>(&places)).cloned();
                *call.pointer_mut(to.get::<String>(&places)).unwrap() = odd.or(other).unwrap();
            }
            let answer = server.post(path, &call);
            prop_assert!(is_no_failure(&answer), "{path} {call} {answer:?}");
        });
        let body = damaged_text(&calls[5].1.to_string(), r#"" \ \u \ud800 [ { ] } , : 1e999 -"#);
        proptest!(cases(100), |(body in body)| {
            let answer = Answer::from(server.send(CHAT, &[JSON], &body));
            prop_assert!(is_no_failure(&answer), "{answer:?}");
        });
    });
}

#[test]
fn data_urls() {
    let server = seeing(&["--image-max-tokens", "16", "--max-total-tokens", "1280"]);
    let sound = format!("a ![]({}) b", data_url(&pattern(0, 3, 2)));
    let text = damaged_text(&sound, "![]( ) data: DATA: , ; base64 = - _ / A %20");
    beside_a_bystander(&server, || {
        proptest!(cases(200), |(text in text, path in select(&["/generate", "/tokenize"]))| {
            let answer = server.post(path, &generate(&text, json!({"max_new_tokens": 1})));
            prop_assert!(is_no_failure(&answer), "{answer:?}");
        });
    });
}

#[test]
fn gbnf() {
    let server = tiny_after(CAPS, &[]);
    let sound = "root ::= \"(\" a{1,3} (root | b)? \")\" # c\na ::= [^x-z\\n] | \"\\u00e9\" b*\nb ::= <[97]> | . a+";
    let words =
        r#"" [ ] [^ ( ) | * + ? { } {0} {9,} {99999} \ \x \U - < > <[ ! ::= root a b # "" [] ."#;
    let grammar = damaged_text(sound, words);
    beside_a_bystander(&server, || {
        proptest!(cases(400), |(grammar in grammar, seed: u32)| {
            let options = json!({"grammar": grammar, "temperature": 2, "seed": seed});
            let answer = server.post(CHAT, &chat("Hi", options));
            prop_assert!(is_no_failure(&answer), "{answer:?}");
        });
    });
}

/// Gives a state's file the checksums of what it now holds, as `docs/state.md` places them.
fn reseal(file: &mut [u8]) -> Option<()> {
    let count = |at| Some(u32::from_le_bytes(*file.get(at..)?.first_chunk()?) as usize);
    let length = 156 + count(12)? + 4 * count(16)?;
    let (head, rest) = file.split_at_mut_checked(length)?;
    let (checksum, cells) = rest.split_at_mut_checked(32)?;
    head[20..28].copy_from_slice(&(cells.len() as u64).to_le_bytes());
    head[92..124].copy_from_slice(blake3::hash(cells).as_bytes());
    checksum.copy_from_slice(blake3::hash(head).as_bytes());
    Some(())
}

#[test]
fn state_files() {
    let states = tempfile::tempdir().unwrap();
    let server = tiny_after(CAPS, &["--state-dir", states.path().to_str().unwrap()]);
    let call =
        |field: &str| with(generate("abc", json!({"max_new_tokens": 2})), json!({field: "a"}));
    server.post("/generate", &call("save_state")).ok();
    let path = states.path().join("a.state");
    let sound = fs::read(&path).unwrap();
    let files =
        prop_oneof![damaged(sound.clone(), 500, NUMBERS), damaged(sound, usize::MAX, NUMBERS)];
    beside_a_bystander(&server, || {
        proptest!(cases(300), |(mut file in files, is_forged in prop::bool::weighted(0.8))| {
            is_forged.then(|| reseal(&mut file));
            fs::write(&path, file).unwrap();
            let answer = server.post("/generate", &call("continue_state"));
            // Forged cells can be no numbers.
            prop_assert!(is_no_failure(&answer) || answer.text.contains("not numbers"), "{answer:?}");
            prop_assert!(is_no_failure(&server.get("/states")));
        });
    });
}

#[test]
fn gguf_headers() {
    let (gguf, file) = (Tiny::new(Kind::Llama).path(), tempfile::NamedTempFile::new().unwrap());
    let (sound, length) = (fs::read(&gguf).unwrap(), Header::read(&gguf).unwrap().data_offset());
    let header = damaged(sound[..length as usize].into(), usize::MAX, NUMBERS);
    proptest!(cases(150), |(header in header)| {
        fs::write(&file, header).and(file.as_file().set_len(sound.len() as u64)).unwrap();
        let output = after(CAPS).args(["inspect", "--full"]).arg(file.path()).output().unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        prop_assert!(matches!(output.status.code(), Some(0 | 1)), "{}: {said}", output.status);
    });
}
