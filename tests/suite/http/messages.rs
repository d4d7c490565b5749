use super::{CHAT, chat, joined, with};
use crate::support::scripted::{ARGUMENTS, HERMES, saying, schema, server, thinker};
use crate::support::server::Server;
use serde_json::{Value, json};

const MESSAGES: &str = "/v1/messages";

#[test]
fn each_block_opens_grows_and_closes() {
    let options = json!({
        "tools": [{"name": "weather", "input_schema": schema()}],
        "tool_choice": {"type": "auto", "disable_parallel_tool_use": true},
        "thinking": {"type": "enabled", "budget_tokens": 1024},
    });
    let steering = saying(&[("a", 100), ("</think>", 85), ("b", 70), ("<tool_call>", 50)]);
    let (server, call) = (thinker(), chat("Hi", with(steering, options)));
    let events = server.post(MESSAGES, &with(call.clone(), json!({"stream": true}))).events();
    let mut kinds = Vec::from_iter(events.iter().map(|event| event["type"].as_str().unwrap()));
    kinds.dedup();
    let blocks = "content_block_start content_block_delta content_block_stop ".repeat(3);
    assert_eq!(kinds.join(" "), format!("message_start {blocks}message_delta message_stop"));
    assert_eq!(joined(&events, "/delta/partial_json"), ARGUMENTS);
    assert_eq!(joined(&events, "/delta/stop_reason"), "tool_use");

    let message = server.post(MESSAGES, &call).ok();
    assert_eq!(message["content"][0]["thinking"], joined(&events, "/delta/thinking"));
    assert_eq!(message["content"][1]["text"], joined(&events, "/delta/text"));
    assert_eq!(message["content"][2]["input"], ARGUMENTS.parse::<Value>().unwrap());
    let count = |field| message["usage"][field].as_u64().unwrap();
    let input = count("input_tokens") + count("cache_read_input_tokens");
    assert!(count("cache_read_input_tokens") > 0);
    assert_eq!(events[0]["message"]["usage"]["input_tokens"], input);
    assert_eq!(server.post("/v1/messages/count_tokens", &call).ok()["input_tokens"], input);
}

#[test]
fn thinking_ends_with_its_budget_and_the_answer_follows() {
    let endless = [("<think>", 100), ("a", 90), ("<|im_end|>", 60)];
    let thinking = json!({"thinking": {"type": "enabled", "budget_tokens": 6}});
    let opened = saying(&endless[1..]);
    for (server, steering) in [(thinker(), opened), (server(HERMES, ""), saying(&endless))] {
        let message = server.post(MESSAGES, &chat("Hi", with(steering, thinking.clone()))).ok();
        assert_eq!(message["content"][0]["thinking"], "aaaaaa", "{message}");
        assert!(message["content"][1]["text"].as_str().unwrap().starts_with("aa"), "{message}");
        assert_eq!(message["stop_reason"], "end_turn");
    }
    let brief = saying(&[("a", 100), ("</think>", 95), ("<|im_end|>", 85)]);
    let message = thinker().post(MESSAGES, &chat("Hi", with(brief, thinking))).ok();
    assert!((2..6).contains(&message["content"][0]["thinking"].as_str().unwrap().len()));
    assert_eq!(message["stop_reason"], "end_turn");
}

#[test]
fn blocks_make_the_prompt_that_chat_does() {
    let server = thinker();
    let function = json!({"name": "f", "arguments": "{\"a\":1}"});
    let messages = json!([
        {"role": "system", "content": "A"},
        {"role": "user", "content": "B"},
        {"role": "assistant", "reasoning": "C", "tool_calls": [{"id": "1", "function": function}]},
        {"role": "tool", "tool_call_id": "1", "content": "Error: D"},
        {"role": "user", "content": "E"},
    ]);
    let call = chat("", json!({"messages": messages, "reasoning_effort": "none"}));
    let expected = server.post(CHAT, &call).ok()["choices"][0]["message"]["content"].take();
    let text = |text| json!({"type": "text", "text": text, "cache_control": {"type": "ephemeral"}});
    let call = json!({
        "system": [text("x-anthropic-billing-header: cch=1"), text("A")],
        "messages": [
            {"role": "user", "content": "B"},
            {"role": "assistant", "content": [
                {"type": "thinking", "thinking": "C", "signature": ""},
                {"type": "tool_use", "id": "1", "name": "f", "input": {"a": 1}},
            ]},
            {"role": "user", "content": [
                {"type": "tool_result", "tool_use_id": "1", "content": [text("D")], "is_error": true},
                text("E"),
            ]},
        ],
        "metadata": {"user_id": "me"},
    });
    let message = server.post(MESSAGES, &chat("", call)).ok();
    assert_eq!(message["content"], json!([{"type": "text", "text": expected}]));
}

#[test]
fn a_message_says_why_it_stopped() {
    let server = Server::tiny(&["--max-total-tokens", "64", "--max-input-tokens", "32"]);
    let steering = saying(&[("a", 100), ("b", 80)]);
    for (options, reason, sequence) in [
        (json!({"max_tokens": 2}), "max_tokens", None),
        (json!({"max_tokens": 32_000}), "model_context_window_exceeded", None),
        (json!({"stop_sequences": ["c", "", "ab", "ba"]}), "stop_sequence", Some("ab")),
    ] {
        let message = server.post(MESSAGES, &chat("Hi", with(steering.clone(), options))).ok();
        assert_eq!(message["stop_reason"], reason);
        assert_eq!(message["stop_sequence"].as_str(), sequence);
    }
    let long = chat(&"a".repeat(99), json!({}));
    server.post(MESSAGES, &long).assert_refused(400, "prompt is too long: 118 tokens > 32");
    assert_eq!(server.post("/v1/messages/count_tokens", &long).ok()["input_tokens"], 118);
}

#[test]
fn a_refusal_has_anthropics_shape_and_status() {
    let server = Server::tiny(&[]);
    let image = json!([{"role": "user", "content": [{"type": "image", "source": {}}]}]);
    for (name, value, cause) in [
        ("max_tokens", Value::Null, "`max_tokens`"),
        ("messages", json!([]), "`messages`"),
        ("messages", image, "messages[0].content[0]"),
        ("messages", json!([{"role": "tool", "content": ""}]), "messages[0].role"),
        ("tools", json!([{"type": "bash_20250124", "name": "bash"}]), "tools[0].type"),
        ("tool_choice", json!({"type": "any"}), "`tool_choice`"),
        ("mcp_servers", json!([{}]), "`mcp_servers`"),
        ("thinking", json!({"type": "enabled", "budget_tokens": 0}), "thinking"),
        ("temperature", json!(-1), "`temperature`"),
    ] {
        let answer = server.post(MESSAGES, &chat("Hi", json!({name: value, "stream": true})));
        answer.assert_refused(400, cause);
        assert_eq!(answer.json()["type"], "error");
        assert_eq!(answer.json()["error"]["type"], "invalid_request_error");
    }
}

#[test]
fn too_many_stop_sequences_are_named() {
    let call = super::chat("Hi", json!({"stop_sequences": vec!["a"; 33]}));
    Server::tiny(&[]).post("/v1/messages", &call).assert_refused(400, "`stop_sequences`");
}
