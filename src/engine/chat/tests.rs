use super::*;
use serde_json::json;

const TURNS: &str = "{% for m in messages %}<{{ m.role }}>{{ m.content | trim }}{% endfor %}";
const TOOLS: &str = "{% for t in tools or [] %}{{ t.function.name }} {% endfor %}";

/// The shield turns `x` into `X`.
fn render(source: &str, chat: Chat) -> (String, Layout) {
    ChatTemplate::new(source, None, None)
        .unwrap()
        .render(chat, &|text| text.replace('x', "X"))
        .unwrap()
}

fn chat(turns: &[(&str, &str)]) -> Chat {
    let messages = turns.iter().map(|&(role, text)| Message::new(role, text)).collect();
    Chat { messages, ..Chat::default() }
}

fn round_trip() -> Chat {
    let mut chat = chat(&[("user", "x")]);
    let (name, description, parameters) = ("f".into(), "x".into(), Default::default());
    chat.tools.offered.push(Tool { name, description, parameters, strict: false });
    chat.turn("assistant").reasoning += "x";
    chat.turn("assistant").calls.push(Call::new("1".into(), "f".into(), json!(r#"{"x": "x"}"#)));
    chat.messages.extend([Message::result("1".into(), "x".into()), Message::new("user", "x")]);
    chat
}

#[test]
fn a_template_that_knows_calls_gets_them_structured() {
    let source = TOOLS.to_owned()
        + "{% for m in messages %}{% for c in m.tool_calls or [] %}{{ m.reasoning_content }}\
        <tool_call><function={{ c.function.name }}>{{ c.id }}{{ c.function.arguments.X }}\
        {% endfor %}{% if m.role == 'tool' %} {{ m.name }}{{ m.tool_call_id }}{{ m.content }}\
        {% endif %}{% endfor %}";
    let (text, layout) = render(&source, round_trip());
    assert_eq!(text, "f X<tool_call><function=f>1X f1X");
    assert!(layout.syntax.unwrap().tagged);
}

#[test]
fn calls_that_a_template_leaves_out_are_written_as_the_model_would() {
    let (text, _) = render(&[TOOLS, "Use <|tool_call|>.", TURNS].concat(), round_trip());
    let call = r#"<|tool_call|>[{"name": "f", "arguments": {"X": "X"}}]"#;
    assert_eq!(text, format!("f Use <|tool_call|>.<user>X<assistant>{call}<tool>X<user>X"));
}

#[test]
fn a_model_without_tools_is_taught_them_unless_it_may_call_none() {
    let mut chat = round_trip();
    let history = "X<assistant><tool_call>\n{\"name\": \"f\", \"arguments\": {\"X\": \"X\"}}\n\
        </tool_call><user><tool_response>\nX\n</tool_response>\n\nX";
    let (text, _) = render(TURNS, chat.clone());
    assert!(text.contains(r#"{"name": "f", "description": "X""#) && text.ends_with(history));
    chat.tools.choice = ToolChoice::None;
    let (text, layout) = render(TURNS, chat);
    assert_eq!((text, layout.syntax), (format!("<user>{history}"), None));
}

#[test]
fn instructions_are_joined_and_a_last_message_of_the_assistant_is_left_open() {
    let turns = [("system", "a"), ("developer", "b"), ("user", "c"), ("assistant", "c ")];
    let (text, _) = render(&[TURNS, "<end>"].concat(), chat(&turns));
    assert_eq!(text, "<system>a\n\nb<user>c<assistant>c");
}

#[test]
fn the_end_of_the_prompt_tells_whether_a_reply_reasons() {
    let switched = "{% if enable_thinking is false %}<think></think>{% endif %}";
    let always = "{# </think> #}<think>\n\n";
    for (source, think, end, may_think, is_thinking) in [
        (TURNS, Some(true), "a", false, false),
        (switched, None, "", true, false),
        (switched, Some(false), "</think>", false, false),
        (always, None, "<think>\n", true, true),
        (always, Some(false), "<think>\n</think>\n\n", false, false),
    ] {
        let (text, layout) = render(source, Chat { think, ..chat(&[("user", "a")]) });
        assert!(text.ends_with(end), "{text}");
        assert_eq!((layout.thinking.is_some(), layout.is_thinking), (may_think, is_thinking));
    }
}
