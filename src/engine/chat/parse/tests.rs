use super::*;
use crate::engine::Call;
use crate::engine::chat::syntax::{HERMES, SYNTAXES};
use crate::engine::chat::tests::{ARGUMENTS, EXAMPLES, layout, syntax, thinking};
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;

/// Each part's section, or its tool's name, and its text.
fn parse(layout: &Layout, cut: &[&str]) -> Vec<(String, String)> {
    let token = |text: &&str| Token {
        id: 0,
        text: text.to_string(),
        special: false,
        logprob: None,
        top: Vec::new(),
    };
    let tokens = Vec::from_iter(cut.iter().map(token));
    let parts = ReplyParser::new(layout.clone()).parse(&tokens, true);
    Vec::from_iter(parts.into_iter().map(|Part { section, text }| match section {
        Section::Reasoning => ("reasoning".into(), text),
        Section::Answer => ("answer".into(), text),
        Section::Call { name, .. } => (name, text),
    }))
}

/// Checks every cut in two, and a token for each character.
#[track_caller]
fn assert_parses(layout: &Layout, reply: &str, expected: &[(&str, &str)]) {
    let halves = reply.char_indices().map(|(at, _)| vec![&reply[..at], &reply[at..]]);
    for cut in halves.chain([reply.split("").collect()]) {
        let parts = parse(layout, &cut);
        assert_eq!(Vec::from_iter(parts.iter().map(|(a, b)| (&**a, &**b))), expected, "{cut:?}");
    }
}

#[test]
fn every_example_gives_its_calls() {
    for example in EXAMPLES {
        let (syntax, calls) = (syntax(example), [("get", ARGUMENTS), ("now", "{}")]);
        assert_parses(
            &layout(syntax),
            example,
            &calls[..1 + usize::from(syntax.between.is_some())],
        );
    }
}

#[test]
fn reasoning_prose_and_awkward_arguments_come_apart_in_every_syntax() {
    let json = r#"{"n": [{"a:b": null, "c": ["]"]}, -1.5], "s": "}\"é\\\n</tool_call>,"}"#;
    let call = [Call::new(String::new(), "get".into(), json.into())];
    for syntax in &SYNTAXES {
        let (layout, thought) = (layout(syntax), "Is <tool_call> it?\n\nYes.");
        let thinking = layout.thinking.unwrap();
        let mut expected = vec![("reasoning", thought)];
        let mut reply = format!("\n{}\n{thought}\n{}\n\n", thinking.open, thinking.close);
        if !syntax.anchored {
            reply += "A <tool 🦀.\n";
            expected.push(("answer", "A <tool 🦀."));
        }
        expected.push(("get", json));
        assert_parses(&layout, &(reply + &syntax.write(&call, 12)), &expected);
    }
}

#[test]
fn a_thought_channel_is_reasoning() {
    let layout =
        Layout { thinking: Some(thinking("<|channel>")), ..layout(syntax("<|tool_call>")) };
    let reply = "<|channel>thought\nHm.\n<channel|>Hi<|tool_call>call:get{n:None}<tool_call|>";
    assert_parses(
        &layout,
        reply,
        &[("reasoning", "Hm."), ("answer", "Hi"), ("get", r#"{"n": null}"#)],
    );
}

#[test]
fn headers_of_messages_are_no_text() {
    let with_tools = layout(syntax(" to=functions."));
    let without = Layout { syntax: None, ..with_tools.clone() };
    let reply = |messages: &[(&str, &str)]| {
        let each =
            messages.iter().map(|(header, text)| format!("<|channel|>{header}<|message|>{text}"));
        Vec::from_iter(each).join("<|end|><|start|>assistant")
    };
    let call = ("commentary to=functions.now <|constrain|>json", "{}");
    assert_parses(
        &with_tools,
        &reply(&[("analysis", "Hm"), ("commentary", "Wait"), call]),
        &[("reasoning", "Hm"), ("answer", "Wait"), ("now", "{}")],
    );
    for layout in [&with_tools, &without] {
        let twice = [("analysis", "a"), ("analysis", "b"), ("commentary", "c"), ("final", "d ")];
        assert_parses(layout, &reply(&twice), &[("reasoning", "ab"), ("answer", "c\n\nd ")]);
        assert_parses(layout, &reply(&[("final <|constrain|>json", "{}")]), &[("answer", "{}")]);
        assert_parses(layout, "<|channel|>fin", &[]);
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
    let quoted = format!("[{}{{}}]", HERMES.head("get"));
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
    assert_parses(&layout(&HERMES), &(HERMES.head("get") + "{\"s"), &[("get", "{\"s")]);
}

const SCRAPS: &str = "<think> </think> <|channel|> <|message|> <|end|> \n \\ \" { } [ ] < > , : 🦀";

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(0),
        cases: 5000,
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_garbled_reply_does_not_depend_on_how_tokens_cut_it(
        example in select(&EXAMPLES[..]),
        // Stretches of the example, half of them from its start, and scraps between them.
        stretches in prop::collection::vec(
            (any::<Option<Index>>(), any::<Index>(), select(Vec::from_iter(SCRAPS.split(' ').chain([" ", "", ""])))),
            1..5,
        ),
        is_thinking in prop::bool::weighted(0.2),
    ) {
        let characters = Vec::from_iter(example.chars());
        let reply = String::from_iter(stretches.iter().map(|(start, length, scrap)| {
            let rest = &characters[start.map_or(0, |start| start.index(characters.len()))..];
            String::from_iter(&rest[..length.index(rest.len() + 1)]) + scrap
        }));
        let layout = Layout { is_thinking, ..layout(syntax(example)) };
        let single = Vec::from_iter(reply.split(""));
        prop_assert_eq!(parse(&layout, &[&reply]), parse(&layout, &single), "{:?}", reply);
    }
}
