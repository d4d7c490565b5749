use super::{CHAT, COMPLETIONS, chat, generate, joined, with};
use crate::support::server::{Answer, JSON, Server};
use serde_json::{Value, json};

const CONTENT: &str = "/choices/0/message/content";
const DELTA: &str = "/choices/0/delta/content";

fn content(server: &Server, call: &Value) -> String {
    joined(&[server.post(CHAT, call).ok()], CONTENT)
}

#[test]
fn a_chat_ends_by_itself_and_streams_the_same() {
    let server = Server::smollm();
    let call = chat("Hi", json!({"max_tokens": 40, "model": "mine"}));
    let whole = server.post(CHAT, &call).ok();
    let text = whole.pointer(CONTENT).unwrap().as_str().unwrap();
    assert!(text.starts_with("Hello") && !text.contains("<|"), "{text}");
    assert_eq!((&whole["object"], &whole["model"]), (&json!("chat.completion"), &json!("mine")));

    let options = json!({"stream": true, "stream_options": {"include_usage": true}});
    let stream = server.post(CHAT, &with(call, options));
    let chunks = stream.events();
    assert!(stream.text.ends_with("data: [DONE]\n\n"));
    assert_eq!(joined(&chunks, DELTA), text);
    assert_eq!(joined(&chunks, "/choices/0/finish_reason"), "stop");
    let last = chunks.last().unwrap();
    assert_eq!(last["choices"], json!([]));
    assert_eq!(last["usage"]["total_tokens"], whole["usage"]["total_tokens"]);
}

#[test]
fn only_tgis_client_gets_the_role_in_every_chunk() {
    let server = Server::tiny(&[]);
    for (model, times) in [("tgi", 8), ("other", 1)] {
        let options = json!({"model": model, "stream": true, "logit_bias": {"65": 100}});
        let chunks = server.post(CHAT, &chat("Hi", options)).events();
        assert_eq!(joined(&chunks, "/choices/0/delta/role"), "assistant".repeat(times));
    }
}

#[test]
fn a_stop_string_is_withheld() {
    let options = json!({"stop": "of Fra", "stream": true});
    let stream = Server::smollm().post(CHAT, &chat("What is the capital of France?", options));
    assert_eq!(joined(&stream.events(), DELTA), "The capital ");
    assert_eq!(joined(&stream.events(), "/choices/0/finish_reason"), "stop");
}

#[test]
fn logprobs_are_the_models_own() {
    let server = Server::tiny(&[]);
    let scores = |options| {
        let call = with(chat("Hi", json!({"logprobs": true, "top_logprobs": 2})), options);
        server.post(CHAT, &call).ok()["choices"][0]["logprobs"]["content"].take()
    };
    let greedy = scores(json!({}));
    assert_eq!(greedy[0]["top_logprobs"][0]["bytes"], greedy[0]["bytes"]);
    for only_the_best in [json!({"top_k": 1}), json!({"min_p": 1}), json!({"top_p": 0})] {
        assert_eq!(scores(with(only_the_best, json!({"temperature": 2}))), greedy);
    }
    let biased = scores(json!({"logit_bias": {"65": 100}}));
    assert_eq!(biased[0]["token"], "A");
    assert_eq!(biased[0]["top_logprobs"], greedy[0]["top_logprobs"]);
}

#[test]
fn seeds_and_penalties_take_effect() {
    let server = Server::tiny(&[]);
    let say = |options| content(&server, &with(chat("Hi", json!({"max_tokens": 64})), options));
    let seeded = |seed: i64| say(json!({"temperature": 1, "seed": seed}));
    assert_eq!(seeded(-7), seeded(-7));
    assert_ne!(seeded(1), seeded(1 + (1 << 32)));
    for penalty in ["presence_penalty", "frequency_penalty", "repetition_penalty"] {
        assert_ne!(say(json!({penalty: 2})), say(json!({})), "{penalty}");
    }
}

#[test]
fn options_that_change_nothing_are_accepted() {
    let server = Server::tiny(&[]);
    let messages =
        json!([{"role": "system", "content": "A\n\nB"}, {"role": "user", "content": "Hi"}]);
    let typed = json!({
        "messages": [
            {"role": "system", "content": "A"},
            {"role": "developer", "content": "B", "tool_calls": null},
            {"role": "user", "content": [{"type": "text", "text": "H"}, {"type": "text", "text": "i"}]},
        ],
        "max_tokens": null, "max_completion_tokens": 8, "n": 1, "top_p": 1, "top_k": -1,
        "presence_penalty": 0, "stop": [], "stream": null, "stream_options": null, "tools": [],
        "tool_choice": "auto", "logit_bias": [], "response_format": {"type": "text"}, "user": "me",
        "add_generation_prompt": true, "continue_final_message": false, "skip_special_tokens": true,
    });
    let clean = content(&server, &chat("", json!({"messages": messages})));
    assert_eq!(content(&server, &chat("", typed)), clean);
}

#[test]
fn a_refusal_has_a_real_status_and_names_its_cause() {
    let server = Server::tiny(&[]);
    let image = json!([{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]);
    let called = json!([{"role": "assistant", "content": null, "tool_calls": [{"id": "1"}]}]);
    for (name, value, cause) in [
        ("n", json!(0), "n: invalid value"),
        ("n", json!(33), "`n` may be up to 32"),
        ("echo", json!(true), "`echo`"),
        ("messages", image, "`image_url`"),
        ("messages", called, "messages[0].tool_calls[0]"),
        ("messages", json!([]), "`messages`"),
        ("messages", json!([{"role": "user", "content": 1}]), "messages[0].content"),
        ("temperature", json!(-1), "`temperature`"),
        ("presence_penalty", json!(3), "`presence_penalty`"),
        ("max_tokens", json!(0), "`max_tokens`"),
        ("max_tokens", json!(99_999), "context_length_exceeded"),
        ("top_logprobs", json!(2), "`logprobs: true`"),
        ("logit_bias", json!({"288": 1}), "`logit_bias`, token id 288"),
        ("logit_bias", json!([1.5]), "logit_bias"),
        ("add_generation_prompt", json!(false), "`add_generation_prompt`"),
        ("continue_final_message", json!(true), "`continue_final_message`"),
        ("prompt_logprobs", json!(0), "`prompt_logprobs`"),
        ("bad_words", json!(["a"]), "`bad_words`"),
        ("include_stop_str_in_output", json!(true), "`include_stop_str_in_output`"),
        ("skip_special_tokens", json!(false), "`skip_special_tokens`"),
        ("max_new_tokens", json!(2), "`max_new_tokens`"),
        ("stop", json!(1), "stop: expected a string"),
    ] {
        let answer = server.post(CHAT, &chat("Hi", json!({name: value, "stream": true})));
        answer.assert_refused(422, cause);
        assert_eq!(answer.json()["error"]["type"], "invalid_request_error");
    }
    let malformed = Answer::from(server.send(CHAT, &[JSON], "{"));
    assert!(malformed.status == 400 && malformed.json()["error"]["message"].is_string());
}

#[test]
fn the_cache_is_shared_only_within_a_key_and_a_salt() {
    let server = Server::tiny(&[]);
    let prompt = "x".repeat(40);
    let cached = |key, salt| {
        let call = json!({"prompt": prompt, "max_tokens": 1, "cache_salt": salt}).to_string();
        let answer = Answer::from(server.send(COMPLETIONS, &[JSON, ("authorization", key)], &call));
        answer.ok()["usage"]["prompt_tokens_details"]["cached_tokens"].take()
    };
    for expected in [0, 32] {
        for (key, salt) in [("a", ""), ("b", ""), ("a", "b"), ("ab", "")] {
            assert_eq!(cached(key, salt), expected, "{key} {salt}");
        }
        let native = server.post("/generate", &generate(&prompt, json!({"details": true})));
        assert_eq!(native.ok()["details"]["cached_tokens"], expected);
    }
}

#[test]
fn switches_must_agree_that_an_assistants_message_is_continued() {
    let server = Server::tiny(&[]);
    let call = chat("", json!({"messages": [{"role": "assistant", "content": "A"}]}));
    for (name, fact) in [("add_generation_prompt", false), ("continue_final_message", true)] {
        server.post(CHAT, &with(call.clone(), json!({name: fact}))).ok();
        server.post(CHAT, &with(call.clone(), json!({name: !fact}))).assert_refused(422, name);
    }
}

#[test]
fn an_unknown_route_has_openais_shape() {
    let answer = Server::tiny(&[]).post("/v1/moderations", &json!({}));
    answer.assert_refused(404, "POST /v1/moderations");
    assert_eq!(answer.json()["error"]["type"], "invalid_request_error");
}
