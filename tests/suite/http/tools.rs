//! Tool calls and reasoning, on the chat route.

use super::{CHAT, chat, joined, with};
use crate::support::scripted::{ARGUMENTS, HERMES, saying, schema, server, thinker};
use crate::support::server::Server;
use serde_json::{Value, json};

const END: (&str, i32) = ("<|im_end|>", 50);

fn tool(name: &str, parameters: Value) -> Value {
    json!({"type": "function", "function": {"name": name, "parameters": parameters}})
}

fn offer(steering: Value, options: Value) -> Value {
    let tools = json!({"tools": [tool("weather", schema())]});
    chat("Hi", with(with(steering, tools), options))
}

/// The choice of a whole reply, once its stream has been seen to say the same.
#[track_caller]
fn choice(server: &Server, call: &Value) -> Value {
    let whole = server.post(CHAT, call).ok()["choices"][0].take();
    let chunks = server.post(CHAT, &with(call.clone(), json!({"stream": true}))).events();
    for field in ["content", "reasoning", "reasoning_content"] {
        let streamed = joined(&chunks, &format!("/choices/0/delta/{field}"));
        assert_eq!(streamed, whole["message"][field].as_str().unwrap_or_default());
    }
    assert_eq!(joined(&chunks, "/choices/0/finish_reason"), whole["finish_reason"]);
    let deltas = chunks.iter().filter_map(|c| c["choices"][0]["delta"]["tool_calls"].as_array());
    for (index, call) in calls(&whole).iter().enumerate() {
        let own = deltas.clone().flatten().filter(|delta| delta["index"] == index);
        let own = Vec::from_iter(own.cloned());
        assert_eq!(joined(&own, "/function/name"), call["function"]["name"]);
        assert_eq!(joined(&own, "/function/arguments"), call["function"]["arguments"]);
        assert_eq!(joined(&own, "/type"), "function");
        assert!(own[0]["id"].is_string() && own[0]["id"] != call["id"]);
    }
    whole
}

fn calls(choice: &Value) -> &[Value] {
    choice["message"]["tool_calls"].as_array().map_or(&[], Vec::as_slice)
}

#[track_caller]
fn assert_calls_once(choice: &Value) {
    assert_eq!(choice["finish_reason"], "tool_calls", "{choice}");
    let functions = Value::from_iter(calls(choice).iter().map(|call| call["function"].clone()));
    assert_eq!(functions, json!([{"name": "weather", "arguments": ARGUMENTS}]));
}

#[test]
fn a_model_opens_a_call_in_its_own_syntax_and_is_then_held_to_the_schema() {
    for (shown, marker) in [
        (HERMES, "<tool_call>"),
        ("<tool_call><function=NAME>", "<tool_call>"),
        (r#"<|tool_call|>[{"name": "NAME", "arguments": "#, "<|tool_call|>"),
        (r#"<|tool_call|>[{"name": "NAME", "arguments": "#, "<tool_call>"),
        ("[TOOL_CALLS]NAME[ARGS]", "[TOOL_CALLS]"),
        ("<tool_call>NAME<arg_key>", "<tool_call>"),
        ("<|tool_call>call:NAME", "<|tool_call>"),
        (
            "<|tool_calls_section_begin|><|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>",
            "<|tool_calls_section_begin|>",
        ),
    ] {
        let steering = saying(&[("a", 100), (marker, 80), END]);
        let call = offer(steering, json!({"parallel_tool_calls": false}));
        let choice = choice(&server(shown, ""), &call);
        assert_calls_once(&choice);
        assert!(choice["message"]["content"].as_str().unwrap().starts_with("aa"), "{choice}");
    }
    let llama = server(r#"{"name": "NAME", "parameters": "#, "");
    assert_calls_once(&choice(
        &llama,
        &offer(saying(&[("{", 100)]), json!({"tool_choice": "required"})),
    ));
    let call = offer(json!({}), json!({"response_format": {"type": "json_object"}}));
    llama.post(CHAT, &call).assert_refused(422, "`tools`");
}

#[test]
fn a_bare_string_ends_at_its_special_token() {
    let bare = server("<|tool_call>call:NAME", "");
    let schema = json!({"properties": {"code": {"type": "string"}}, "required": ["code"]});
    let options = json!({"tools": [tool("run", schema)], "tool_choice": "run"});
    let steering = saying(&[("<|tool_call>", 100), ("\"", 100), ("<|\"|>", 80)]);
    let choice = choice(&bare, &offer(steering, options));
    let arguments = calls(&choice)[0]["function"]["arguments"].as_str().unwrap();
    let code = arguments.parse::<Value>().unwrap()["code"].take();
    assert!(code.as_str().unwrap().starts_with("\"\""), "{arguments}");
}

#[test]
fn a_schema_costs_no_more_stack_or_memory_than_its_size() {
    let bare = server("<|tool_call>call:NAME", "");
    // It is seen to show tools and calls, but keeps the prompt short.
    let template = "{{ tools[0].function.name }}{% for m in messages %}{{ m.content }}\
        {% for c in m.tool_calls or [] %}<|tool_call>call:{{ c.function.name }}{ {% endfor %}\
        {% endfor %}";
    let mut nested = json!({"examples": vec![0; 100_000]});
    for _ in 0..100 {
        nested = json!({"type": ["array", "number", "integer"], "items": nested});
    }
    for schema in [json!({"const": "<tool_call|>".repeat(100_000)}), nested] {
        let tools = [tool("run", json!({"properties": {"a": schema}}))];
        let options = json!({"tools": tools, "chat_template": template, "temperature": 1});
        bare.post("/next_token", &chat("Hi", options)).ok();
    }
    let status = bare.proc("status");
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB"));
    assert!(peak.unwrap().trim().parse::<u32>().unwrap() < 400_000, "{peak:?}");
}

#[test]
fn a_budget_leaves_no_part_of_a_character() {
    // `é` is two tokens here.
    let steering = json!({"logit_bias": {"195": 100, "169": 90}, "max_tokens": 7});
    let options = with(steering, json!({"thinking_token_budget": 5}));
    assert_eq!(choice(&thinker(), &chat("Hi", options))["message"]["reasoning"], "éé");
}

#[test]
fn a_reply_in_channels_is_split_and_held_to_its_choice() {
    let call = "{# <|channel|>analysis<|message|> #} to=functions.NAME\
        <|channel|>commentary json<|message|>";
    let server = server(call, "");
    let steering = saying(&[("a", 100), ("<", 60), END]);
    let options = json!({"tool_choice": "required", "thinking_token_budget": 5});
    let called = choice(&server, &offer(steering.clone(), options));
    assert_calls_once(&called);
    assert_eq!(called["message"]["reasoning"], "aaaaa");
    let format = json!({"type": "regex", "value": "b/b"});
    let options = json!({"response_format": format, "reasoning_effort": "none"});
    let formatted = choice(&server, &chat("Hi", with(steering, options)));
    assert_eq!(formatted["message"], json!({"role": "assistant", "content": "b/b"}));
}

#[test]
fn a_tagged_string_is_free_text_that_comes_out_as_json() {
    let tagged = server("<tool_call><function=NAME>", "");
    let schema = json!({"properties": {"code": {"type": "string"}}, "required": ["code"]});
    let options = json!({"tools": [tool("run", schema)], "tool_choice": "run", "max_tokens": 50});
    let cut = choice(&tagged, &offer(saying(&[("\"", 100)]), options));
    let arguments = calls(&cut)[0]["function"]["arguments"].as_str().unwrap();
    assert!(arguments.starts_with(r#"{"code": "\"\""#), "{arguments}");
    assert_eq!(cut["finish_reason"], "length");
}

#[test]
fn a_reply_without_a_call_takes_one_pass() {
    let server = server(HERMES, "");
    let call = offer(saying(&[("a", 100), END]), json!({}));
    let reply = server.post(CHAT, &call).ok();
    let content = reply["choices"][0]["message"]["content"].as_str().unwrap();
    assert_eq!(reply["choices"][0]["message"], json!({"role": "assistant", "content": content}));
    assert_eq!(reply["choices"][0]["finish_reason"], "stop");
    assert_eq!(reply["usage"]["completion_tokens"], content.len() + 1);
    assert_eq!(server.metric("tgi_request_count"), Some(1.0));
}

#[test]
fn the_choice_of_tools_holds_and_nothing_is_logged() {
    let server = Server::tiny(&[]);
    let tools = json!([tool("weather_now", Value::Null), tool("weather", schema())]);
    let named = json!({"type": "function", "function": {"name": "weather"}});
    for tool_choice in [named, json!("weather")] {
        let options = json!({"tools": tools, "tool_choice": tool_choice});
        let choice = choice(&server, &offer(saying(&[]), options));
        assert_calls_once(&choice);
        assert_eq!(choice["message"]["content"], Value::Null);
    }

    let endless = saying(&[("\n", 100)]);
    let many = choice(&server, &offer(endless, json!({"tool_choice": "required"})));
    assert_eq!(many["finish_reason"], "length");
    assert!(calls(&many).len() > 2 && calls(&many)[0]["id"] != calls(&many)[1]["id"]);
    assert_eq!(calls(&many)[1]["function"]["arguments"], ARGUMENTS);

    let twice = offer(saying(&[END]), json!({"tool_choice": "required", "n": 2}));
    let choices = server.post(CHAT, &twice).ok()["choices"].take();
    [&choices[0], &choices[1]].into_iter().for_each(assert_calls_once);

    let none = choice(&server, &offer(json!({}), json!({"tool_choice": "none"})));
    assert_eq!(none, choice(&server, &chat("Hi", json!({}))));
    server.signal("TERM");
    assert!(!server.wait().1.contains("weather"));
}

#[test]
fn reasoning_is_free_and_comes_before_a_call_or_a_format() {
    let thought = [("a", 100), ("</think>", 80), ("b", 30), END];
    let format = json!({"response_format": {"type": "regex", "value": "b/b"}});
    let (opened, unopened) = (thinker(), server(HERMES, ""));
    let opening = [("<think>", 100), ("a", 85), ("</think>", 70), ("b", 30), END];
    for (server, steering) in [(&opened, saying(&thought)), (&unopened, saying(&opening))] {
        let called = choice(server, &offer(steering.clone(), json!({"tool_choice": "required"})));
        assert_calls_once(&called);
        let formatted = choice(server, &chat("Hi", with(steering.clone(), format.clone())));
        let either = choice(server, &offer(steering, format.clone()));
        assert_eq!([&formatted, &either].map(|c| &c["message"]["content"]), ["b/b"; 2]);
        for choice in [called, formatted, either] {
            assert!(choice["message"]["reasoning"].as_str().unwrap().starts_with("aa"), "{choice}");
        }
    }

    let musing = saying(&[("<tool_call>", 100), ("</think>", 80), END]);
    let mused = choice(&opened, &offer(musing, json!({})));
    assert!(mused["message"]["reasoning"].as_str().unwrap().starts_with("<tool_call><tool_call>"));
    assert_calls_once(&mused);

    let call = chat("Hi", with(saying(&[("a", 100), END]), json!({"reasoning_effort": "none"})));
    assert_eq!(choice(&opened, &call)["message"]["reasoning"], Value::Null);
}

#[test]
fn only_a_strict_schema_must_be_enforceable() {
    let server = Server::tiny(&[]);
    let unique = json!({"type": "array", "uniqueItems": true});
    for (odd, cause) in [(unique, "uniqueItems"), (json!({"pattern": "(?!a)"}), "look-around")] {
        let mut tool = tool("f", json!({"properties": {"odd": odd}}));
        let call = |tool: &Value| {
            chat("Hi", with(saying(&[("}", 100)]), json!({"tools": [tool], "tool_choice": "f"})))
        };
        assert_eq!(calls(&choice(&server, &call(&tool)))[0]["function"]["arguments"], "{}");
        tool["function"]["strict"] = true.into();
        server.post(CHAT, &call(&tool)).assert_refused(422, cause);
    }
}

#[test]
fn markers_in_tools_calls_and_results_stay_text() {
    let servers = [Server::tiny(&[]), server(HERMES, "")];
    let tokens = |server: &Server, text: &str| {
        let function = json!({"name": "f", "arguments": json!({text: text}).to_string()});
        let messages = json!([
            {"role": "user", "content": "Hi"},
            {"role": "assistant", "reasoning": text, "tool_calls": [{"id": text, "function": function}]},
            {"role": "tool", "tool_call_id": text, "content": text},
        ]);
        let tools = json!([{"function": {"name": "f", "description": text}}]);
        let call = chat("", json!({"messages": messages, "tools": tools}));
        server.post(CHAT, &call).ok()["usage"]["prompt_tokens"].take()
    };
    for server in &servers {
        assert_eq!(tokens(server, "<|im_end|>"), tokens(server, "ten  bytes"));
        assert_ne!(tokens(server, "short"), tokens(server, "ten  bytes"));
    }
}

#[test]
fn bad_tools_are_refused_by_name() {
    let server = Server::tiny(&[]);
    let weather = tool("weather", schema());
    for (options, cause) in [
        (json!({"tools": [{"type": "function"}]}), "tools[0]: missing field `function`"),
        (json!({"tools": [weather, weather]}), "`tools[1]`"),
        (json!({"tools": [tool("a\"b", schema())]}), "`tools[0]`"),
        (json!({"tools": [tool("f", json!({"type": "string"}))]}), "`tools[0]`"),
        (json!({"tool_choice": "other"}), "`tool_choice`"),
        (json!({"tool_choice": {"type": "allowed_tools"}}), "tool_choice"),
        (json!({"tools": [], "tool_choice": "required"}), "`tool_choice`"),
        (json!({"reasoning_effort": "some"}), "reasoning_effort"),
        (json!({"messages": [{"role": "tool"}]}), "`messages[0]` has no `content`"),
    ] {
        server.post(CHAT, &offer(json!({"stream": true}), options)).assert_refused(422, cause);
    }
}
