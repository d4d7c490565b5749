//! TGI's routes besides those that generate.

use super::{CHAT, COMPLETIONS, chat, generate, joined, with};
use crate::support::server::Server;
use serde_json::{Value, json};

fn spans(tokens: &Value) -> Value {
    let tokens = tokens.as_array().unwrap().iter();
    tokens.map(|token| json!([token["text"], token["start"], token["stop"]])).collect()
}

#[test]
fn tokens_have_byte_offsets_that_cover_whole_characters() {
    let server = Server::smollm();
    let tokenize = |parameters| server.post("/tokenize", &generate("Grüß 🦀", parameters));
    let tokens = tokenize(json!({})).ok();
    let expected = json!([
        ["Gr", 0, 2],
        ["ü", 2, 4],
        ["ß", 4, 6],
        [" 🦀", 6, 11],
        ["🦀", 7, 11],
        ["🦀", 7, 11]
    ]);
    assert_eq!((spans(&tokens), &tokens[0]["id"]), (expected, &json!(27302)));
    assert_eq!(tokenize(json!({"truncate": 4})).ok(), json!(tokens.as_array().unwrap()[2..]));
    tokenize(json!({"truncate": 0})).assert_refused(422, "`truncate`");
}

#[test]
fn a_text_may_be_counted_when_it_is_too_long_to_continue() {
    let server = Server::tiny(&["--max-total-tokens", "16"]);
    for length in [0, 10_000] {
        let tokens = server.post("/tokenize", &json!({"inputs": "a".repeat(length)})).ok();
        assert_eq!(tokens.as_array().unwrap().len(), length);
    }
}

#[test]
fn a_chat_has_the_tokens_that_the_chat_route_counts() {
    let server = Server::tiny(&[]);
    let call = chat("<|im_end|>", json!({}));
    let reply = server.post("/chat_tokenize", &call).ok();
    let (text, tokens) = (&reply["templated_text"], reply["tokenize_response"].as_array().unwrap());
    assert_eq!(text, "<|im_start|>user\n<|im_end|><|im_end|>\n<|im_start|>assistant\n");
    assert_eq!(*text, joined(tokens, "/text"));
    assert_eq!(tokens.iter().filter(|token| token["id"] == 257).count(), 1);
    assert_eq!(server.post(CHAT, &call).ok()["usage"]["prompt_tokens"], tokens.len());
    server.post("/chat_tokenize", &json!({"messages": []})).assert_refused(422, "`messages`");
}

#[test]
fn an_invocation_is_answered_by_the_route_that_it_fits() {
    let server = Server::tiny(&[]);
    let completion = json!({"prompt": "a", "temperature": 0, "max_tokens": 4});
    for (path, call, text) in [
        ("/", generate("a", json!({})), "/0/generated_text"),
        (CHAT, chat("a", json!({})), "/choices/0/message/content"),
        (COMPLETIONS, completion, "/choices/0/text"),
    ] {
        let [direct, invoked] = [path, "/invocations"].map(|path| server.post(path, &call).ok());
        assert_eq!(invoked.pointer(text).unwrap(), direct.pointer(text).unwrap());
        assert!(
            server.post("/invocations", &with(call, json!({"stream": true}))).events().len() > 1
        );
    }
    server.post("/invocations", &json!({})).assert_refused(422, "`inputs`");
}

#[test]
fn vertex_honours_parameters_and_bounds_its_instances() {
    let server = Server::tiny(&["--max-client-batch-size", "2", "--max-input-tokens", "50"]);
    let predict = |instances: &[&Value]| server.post("/vertex", &json!({"instances": instances}));
    let grammar = json!({"type": "regex", "value": "abcdef"});
    let (plain, talk) =
        (generate("a", json!({"grammar": grammar, "stop": ["c"]})), chat("a", json!({})));
    let said = server.post(CHAT, &talk).ok()["choices"][0]["message"]["content"].take();
    assert_eq!(predict(&[&plain, &talk]).ok(), json!({"predictions": ["abc", said]}));

    predict(&[]).assert_refused(422, "`instances`");
    predict(&[&plain; 3]).assert_refused(422, "from 1 to 2 instances. Given: 3");
    predict(&[&plain, &generate(&"a".repeat(51), json!({}))]).assert_refused(422, "Given: 51");
    predict(&[&with(talk, json!({"stream": true}))]).assert_refused(422, "`stream`");
}

#[test]
fn the_page_of_the_api_needs_no_other_host() {
    let server = Server::tiny(&[]);
    let page = server.get("/docs").text;
    assert!(page.contains("'/api-doc/openapi.json'") && !page.contains("//"), "{page}");
    for asset in ["/docs/swagger-ui-bundle.js", "/docs/swagger-ui.css"] {
        assert!(page.contains(asset) && server.get(asset).status == 200);
    }
}

#[test]
fn more_replies_than_are_ever_admitted_are_no_overload() {
    let server = Server::tiny(&["--max-concurrent-requests", "2", "--max-best-of", "3"]);
    let best_of = |n: usize| generate("a", json!({"best_of": n, "do_sample": true}));
    server.post("/generate", &best_of(3)).assert_refused(422, "<= 2");
    for (instances, cause) in [(vec![best_of(1); 3], "1 to 2"), (vec![best_of(2); 2], "`best_of`")]
    {
        server.post("/vertex", &json!({"instances": instances})).assert_refused(422, cause);
    }
}

#[test]
fn foreign_parameters_are_refused_unless_they_change_nothing() {
    let server = Server::tiny(&[]);
    for (name, value, harmless) in [
        ("ignore_eos", json!(true), json!(false)),
        ("min_tokens", json!(2), json!(0)),
        ("guided_json", json!({"type": "object"}), json!(null)),
        ("dry_multiplier", json!(0.5), json!(0.0)),
        ("response_format", json!({"type": "text"}), json!({})),
    ] {
        server.post("/generate", &generate("a", json!({name: value}))).assert_refused(422, name);
        server.post("/generate", &generate("a", json!({name: harmless}))).ok();
    }
}
