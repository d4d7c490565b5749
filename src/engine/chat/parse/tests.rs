use super::*;
use crate::engine::chat::syntax::{HERMES, SYNTAXES, THINKING};
use crate::engine::{Tool, Tools};
use serde_json::json;

fn layout(syntax: &'static Syntax) -> Layout {
    let properties = json!({"s": {"type": "string"}, "n": {"type": "array"}});
    let parameters = [("properties".into(), properties)].into_iter().collect();
    let tool = Tool { name: "f".into(), description: String::new(), parameters, strict: false };
    Layout {
        thinking: Some(&THINKING[0]),
        syntax: Some(syntax),
        anchored: syntax.anchored,
        tools: Tools { offered: vec![tool], ..Tools::default() },
        ..Layout::default()
    }
}

/// Checks every cut in two, and a token for each character.
#[track_caller]
fn assert_parses(layout: &Layout, reply: &str, expected: &[(&str, &str)]) {
    let halves = reply.char_indices().map(|(at, _)| vec![&reply[..at], &reply[at..]]);
    for cut in halves.chain([reply.split("").collect()]) {
        let token = |text: &&str| Token {
            id: 0,
            text: text.to_string(),
            special: false,
            logprob: None,
            top: Vec::new(),
        };
        let tokens = Vec::from_iter(cut.iter().map(token));
        let parts = ReplyParser::new(layout.clone()).parse(&tokens, true);
        let parts = parts.iter().map(|Part { section, text }| match section {
            Section::Reasoning => ("reasoning", text.as_str()),
            Section::Answer => ("answer", text.as_str()),
            Section::Call { name, .. } => (name.as_str(), text.as_str()),
        });
        assert_eq!(Vec::from_iter(parts), expected, "{cut:?}");
    }
}

#[test]
fn reasoning_prose_and_calls_come_apart_in_every_syntax() {
    let json = r#"{"s": "}\"é\\\n</tool_call>", "n": [{}, 1]}"#;
    let tagged = "<parameter=s>\n}\"é\\\n</tool_call>\n</parameter>\n\
        <parameter=n>\n[{}, 1]\n</parameter>\n</function>";
    for syntax in &SYNTAXES {
        let (full, empty) = if syntax.tagged { (tagged, "</function>") } else { (json, "{}") };
        let mut expected = vec![("reasoning", "Is <tool_call> it?\n\nYes.")];
        let mut reply = "\n<think>\nIs <tool_call> it?\n\nYes.\n</think>\n\n".to_owned();
        if !syntax.anchored {
            reply += "A <tool 🦀.\n";
            expected.push(("answer", "A <tool 🦀."));
        }
        reply.extend([&syntax.head("f"), full]);
        expected.push(("f", json));
        if let Some(between) = syntax.between {
            reply.extend([between, "f", syntax.after_name, empty]);
            expected.push(("f", "{}"));
        }
        assert_parses(&layout(syntax), &(reply + syntax.end), &expected);
    }
}

#[test]
fn what_is_no_call_is_text() {
    let long = format!("<tool_call>{}", "x".repeat(300));
    for reply in [
        " Plain, with <think> and spaces. \n",
        "<thin",
        "Cut <tool_c",
        "Cut\n<tool_call>\n{\"name\": \"f",
        "<tool_call>\n{\"name\": \"unknown\", \"arguments\": {}}\n</tool_call>",
        &long,
    ] {
        assert_parses(&layout(&HERMES), reply, &[("answer", reply)]);
    }
    let quoted = format!("[{}{{}}]", HERMES.head("f"));
    assert_parses(&Layout { anchored: true, ..layout(&HERMES) }, &quoted, &[("answer", &quoted)]);
    let reply = " <think>a</think> ";
    assert_parses(&Layout::default(), reply, &[("answer", reply)]);
}

#[test]
fn the_prompt_may_open_the_reasoning_and_a_limit_may_cut_anything() {
    let thinking = Layout { is_thinking: true, syntax: None, ..layout(&HERMES) };
    assert_parses(
        &thinking,
        "a\n</think>\n\nb <think> ",
        &[("reasoning", "a"), ("answer", "b <think> ")],
    );
    assert_parses(&thinking, "\n</think>\nb", &[("answer", "b")]);
    assert_parses(&thinking, "a </thi", &[("reasoning", "a </thi")]);
    assert_parses(&layout(&HERMES), &(HERMES.head("f") + "{\"s"), &[("f", "{\"s")]);
}
