use super::{CHAT, chat, joined, with};
use crate::support::scripted::{ARGUMENTS, saying, schema, thinker};
use crate::support::server::Server;
use serde_json::{Value, json};

const RESPONSES: &str = "/v1/responses";

#[test]
fn each_item_opens_grows_and_closes() {
    let tools = json!([{"type": "function", "name": "weather", "parameters": schema()}]);
    let options =
        json!({"input": "Hi", "tools": tools, "parallel_tool_calls": false, "stream": true});
    let steering = saying(&[("a", 100), ("</think>", 85), ("b", 70), ("<tool_call>", 50)]);
    let stream = thinker().post(RESPONSES, &with(steering, options));
    assert!(stream.text.starts_with("event: response.created\ndata: "));
    let events = stream.events();
    assert!(events.iter().enumerate().all(|(index, event)| event["sequence_number"] == index));
    let mut kinds = Vec::from_iter(events.iter().map(|e| &e["type"].as_str().unwrap()[9..]));
    kinds.dedup();
    assert_eq!(
        kinds.join(" "),
        "created in_progress output_item.added content_part.added reasoning_text.delta \
         reasoning_text.done content_part.done output_item.done output_item.added \
         content_part.added output_text.delta output_text.done content_part.done output_item.done \
         output_item.added function_call_arguments.delta function_call_arguments.done \
         output_item.done completed"
    );

    let response = &events.last().unwrap()["response"];
    let output = response["output"].as_array().unwrap();
    let done = events.iter().filter(|event| event["type"] == "response.output_item.done");
    assert!(done.map(|event| &event["item"]).eq(output));
    assert_eq!(joined(&events, "/delta"), joined(output, "/content/0/text") + ARGUMENTS);
    let thought = joined(&output[..1], "/content/0/text");
    assert_eq!(response["usage"]["output_tokens_details"]["reasoning_tokens"], thought.len() + 1);
}

#[test]
fn items_make_the_prompt_that_messages_do() {
    let server = thinker();
    let function = json!({"name": "f", "arguments": "{\"a\":1}"});
    let messages = json!([
        {"role": "system", "content": "A\n\nB"},
        {"role": "user", "content": "C"},
        {"role": "assistant", "reasoning": "D", "content": "E", "tool_calls": [{"id": "1", "function": function}]},
        {"role": "tool", "tool_call_id": "1", "content": "F"},
    ]);
    let expected = server.post(CHAT, &chat("", json!({"messages": messages}))).ok();
    let call = json!({
        "instructions": "A",
        "input": [
            {"role": "developer", "content": "B"},
            {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "C"}]},
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "D"}], "content": null},
            {"role": "assistant", "content": [{"type": "output_text", "text": "E"}]},
            with(function, json!({"type": "function_call", "call_id": "1"})),
            {"type": "function_call_output", "call_id": "1", "output": "F"},
        ],
        "temperature": 0, "max_output_tokens": 8, "store": true, "prompt_cache_key": "k",
        "include": ["reasoning.encrypted_content"], "reasoning": {"summary": "auto"},
    });
    let response = server.post(RESPONSES, &call).ok();
    assert_eq!(response["usage"]["input_tokens"], expected["usage"]["prompt_tokens"]);
    let thought = &response["output"][0]["content"][0]["text"];
    assert_eq!(thought, &expected["choices"][0]["message"]["reasoning"]);
    assert_eq!(response["incomplete_details"]["reason"], "max_output_tokens");
    assert_eq!(response["store"], false);
}

#[test]
fn state_and_hosted_tools_are_refused() {
    let server = Server::tiny(&[]);
    let image = json!([{"role": "user", "content": [{"type": "input_image"}]}]);
    for (name, value, cause) in [
        ("previous_response_id", json!("resp_1"), "`previous_response_id`"),
        ("truncation", json!("auto"), "`truncation`"),
        ("tools", json!([{"type": "web_search"}]), "`web_search`"),
        ("input", json!([{"type": "item_reference"}]), "`item_reference`"),
        ("input", json!([{"type": "function_call"}]), "`input[0]` has no `call_id`"),
        ("input", image, "input[0].content[0]"),
        ("input", Value::Null, "`input`"),
        ("max_output_tokens", json!(0), "max_output_tokens"),
        ("text", json!({"verbosity": "low"}), "`verbosity`"),
        ("n", json!(2), "`n`"),
    ] {
        let call = with(json!({"input": "Hi", "stream": true}), json!({name: value}));
        let answer = server.post(RESPONSES, &call);
        answer.assert_refused(422, cause);
        assert_eq!(answer.json()["error"]["type"], "invalid_request_error");
    }
}
