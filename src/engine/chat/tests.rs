use super::syntax::{Arguments, SYNTAXES, Syntax, THINKING, Thinking};
use super::*;
use serde_json::json;

const TURNS: &str = "{% for m in messages %}<{{ m.role }}>{{ m.content | trim }}{% endfor %}";
const TOOLS: &str = "{% for t in tools or [] %}{{ t.function.name }} {% endfor %}";

/// In each syntax, a call of `get` with [`ARGUMENTS`], and one of `now` if there can be a second.
pub const EXAMPLES: [&str; 20] = [
    "<tool_call>\n{\"name\": \"get\", \"arguments\": {\"n\": [7], \"s\": \"é\"}}\n</tool_call>\n\
     <tool_call>\n{\"name\": \"now\", \"arguments\": {}}\n</tool_call>",
    r#"<|tool_call|>[{"name": "get", "arguments": {"n": [7], "s": "é"}}, {"name": "now", "arguments": {}}]"#,
    r#"<tool_call>[{"name": "get", "arguments": {"n": [7], "s": "é"}}, {"name": "now", "arguments": {}}]"#,
    r#"[TOOL_CALLS][{"name": "get", "arguments": {"n": [7], "s": "é"}}, {"name": "now", "arguments": {}}]"#,
    r#"[TOOL_CALLS]get[ARGS]{"n": [7], "s": "é"}[TOOL_CALLS]now[ARGS]{}"#,
    r#"<TOOLCALL>[{"name": "get", "arguments": {"n": [7], "s": "é"}}, {"name": "now", "arguments": {}}]</TOOLCALL>"#,
    "<tool_call>\n<function=get>\n<parameter=n>\n[7]\n</parameter>\n<parameter=s>\né\n</parameter>\n\
     </function>\n</tool_call>\n<tool_call>\n<function=now>\n</function>\n</tool_call>",
    "<seed:tool_call>\n<function=get>\n<parameter=n>[7]</parameter>\n<parameter=s>é</parameter>\n\
     </function>\n</seed:tool_call>\n<seed:tool_call>\n<function=now>\n</function>\n</seed:tool_call>",
    "<minimax:tool_call>\n<invoke name=\"get\">\n<parameter name=\"n\">[7]</parameter>\n\
     <parameter name=\"s\">é</parameter>\n</invoke>\n<invoke name=\"now\">\n</invoke>\n\
     </minimax:tool_call>",
    "<tool_call>get\n<arg_key>n</arg_key>\n<arg_value>[7]</arg_value>\n<arg_key>s</arg_key>\n\
     <arg_value>é</arg_value>\n</tool_call>\n<tool_call>now\n</tool_call>",
    "<tool_call>get<arg_key>n</arg_key><arg_value>[7]</arg_value><arg_key>s</arg_key>\
     <arg_value>é</arg_value></tool_call><tool_call>now</tool_call>",
    "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>get\n```json\n\
     {\"n\": [7], \"s\": \"é\"}\n```<｜tool▁call▁end｜>\n<｜tool▁call▁begin｜>function\
     <｜tool▁sep｜>now\n```json\n{}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>get<｜tool▁sep｜>{\"n\": [7], \"s\": \"é\"}\
     <｜tool▁call▁end｜><｜tool▁call▁begin｜>now<｜tool▁sep｜>{}<｜tool▁call▁end｜>\
     <｜tool▁calls▁end｜>",
    "<｜DSML｜function_calls>\n<｜DSML｜invoke name=\"get\">\n\
     <｜DSML｜parameter name=\"n\" string=\"false\">[7]</｜DSML｜parameter>\n\
     <｜DSML｜parameter name=\"s\" string=\"true\">é</｜DSML｜parameter>\n</｜DSML｜invoke>\n\
     <｜DSML｜invoke name=\"now\">\n</｜DSML｜invoke>\n</｜DSML｜function_calls>",
    "<｜DSML｜tool_calls>\n<｜DSML｜invoke name=\"get\">\n\
     <｜DSML｜parameter name=\"n\" string=\"false\">[7]</｜DSML｜parameter>\n\
     <｜DSML｜parameter name=\"s\" string=\"true\">é</｜DSML｜parameter>\n</｜DSML｜invoke>\n\
     <｜DSML｜invoke name=\"now\">\n</｜DSML｜invoke>\n</｜DSML｜tool_calls>",
    "<|tool_calls_section_begin|><|tool_call_begin|>functions.get:0<|tool_call_argument_begin|>\
     {\"n\": [7], \"s\": \"é\"}<|tool_call_end|><|tool_call_begin|>functions.now:1\
     <|tool_call_argument_begin|>{}<|tool_call_end|><|tool_calls_section_end|>",
    r#"<|tool_call>call:get{n:[7],s:<|"|>é<|"|>}<tool_call|><|tool_call>call:now{}<tool_call|>"#,
    r#" to=functions.get<|channel|>commentary json<|message|>{"n": [7], "s": "é"}"#,
    r#"<|channel|>commentary to=functions.get <|constrain|>json<|message|>{"n": [7], "s": "é"}"#,
    r#"{"name": "get", "parameters": {"n": [7], "s": "é"}}"#,
];
pub const ARGUMENTS: &str = r#"{"n": [7], "s": "é"}"#;

/// The one that has written `calls`, or else the first whose calls begin so.
pub fn syntax(calls: &str) -> &'static Syntax {
    let get = [Call::new(String::new(), "get".into(), json!(ARGUMENTS))];
    let first_call = |form: &Syntax| form.head("get") + &form.arguments.write(&get[0].arguments);
    let fits = |form| calls.starts_with(&first_call(form)) || form.marker == calls;
    SYNTAXES.iter().find(|syntax| syntax.forms().any(fits)).unwrap()
}

pub fn thinking(open: &str) -> &'static Thinking {
    THINKING.iter().find(|thinking| thinking.open.starts_with(open)).unwrap()
}

/// Of a reply that may reason, and call `get` or `now`.
pub fn layout(syntax: &'static Syntax) -> Layout {
    let tool = |name: &str, properties| Tool {
        name: name.into(),
        description: String::new(),
        parameters: [("properties".into(), properties)].into_iter().collect(),
        strict: false,
    };
    let get = tool("get", json!({"n": {"type": "array"}, "s": {"type": "string"}}));
    let has_channels = syntax.marker.contains("to=");
    let thinking = thinking(if has_channels { "<|channel|>" } else { "<think>" });
    Layout {
        thinking: Some(thinking),
        channels: thinking.channels.as_ref(),
        syntax: Some(syntax),
        anchored: syntax.anchored,
        tools: Tools { offered: vec![get, tool("now", json!({}))], ..Tools::default() },
        ..Layout::default()
    }
}

/// The shield turns `x` into `X`.
fn render(source: &str, chat: Chat) -> (String, Layout) {
    ChatTemplate::new(source.to_owned().into(), None, None)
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
    assert!(matches!(layout.syntax.unwrap().arguments, Arguments::Tagged(_)));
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

#[test]
fn every_syntax_is_written_as_its_example_and_found_in_a_template() {
    let calls = [("get", json!(ARGUMENTS)), ("now", json!({}))];
    let calls = calls.map(|(name, arguments)| Call::new(String::new(), name.into(), arguments));
    let probe = Call::new(String::new(), "probe_call".into(), json!({"key": "value"}));
    for syntax in &SYNTAXES {
        for form in syntax.forms() {
            let written = form.write(&calls[..1 + usize::from(form.between.is_some())], 0);
            assert!(EXAMPLES.contains(&written.as_str()), "{written}");
        }
        let call = syntax.write(std::slice::from_ref(&probe), 0);
        let source = format!("{TOOLS}{TURNS}{{% raw %}}{call}{{% endraw %}}");
        assert_eq!(render(&source, round_trip()).1.syntax, Some(syntax));
    }
    let unknown = "{% for m in messages %}{{ m.tool_calls }}{% endfor %}";
    let template = |source: &str| ChatTemplate::new(source.to_owned().into(), None, None).unwrap();
    assert!(template(&[TOOLS, TURNS, unknown].concat()).has_unknown_syntax());
    assert!(!template(&[TOOLS, TURNS].concat()).has_unknown_syntax());
}

#[test]
fn a_template_that_shows_no_tools_has_them_taught_in_its_own_syntax() {
    let call = "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>NAME<｜tool▁sep｜>ARGUMENTS\
        <｜tool▁call▁end｜><｜tool▁calls▁end｜>";
    let of = |name, arguments| call.replace("NAME", name).replace("ARGUMENTS", arguments);
    let writes = of("{{ c.function.name }}", "{{ c.function.arguments | tojson }}");
    for calls in ["m.tool_calls or []", "[] if m.content is not none else m.tool_calls"] {
        let source = format!(
            "{TURNS}{{% for m in messages %}}{{% for c in ({calls}) %}}{writes}\
             {{% endfor %}}{{% endfor %}}"
        );
        let (text, _) = render(&source, round_trip());
        assert!(text.contains(&of("the tool's name", "{...}")), "{text}");
        assert!(text.ends_with(&format!("<assistant>{}<tool>X<user>X", of("f", r#"{"X": "X"}"#))));
    }
}

#[test]
fn counted_ids_run_through_the_conversation() {
    let source = TOOLS.to_owned()
        + "{% for m in messages %}{% for c in m.tool_calls or [] %}<|tool_calls_section_begin|>\
        <|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>{% endfor %}\
        {% if m.role == 'tool' %} {{ m.tool_call_id }} {{ m.content }}{% endif %}{% endfor %}";
    let mut chat = round_trip();
    chat.messages.extend(round_trip().messages);
    let (text, _) = render(&source, chat);
    assert!(text.ends_with("functions.f:1<|tool_call_argument_begin|> functions.f:1 X"), "{text}");
}

const CHANNELS: &str = "{% for m in messages %}{% if m.thinking %}<|channel|>analysis<|message|>\
    {{ m.thinking }}{% endif %}{% if m.tool_calls %} to=functions.{{ m.tool_calls[0].function.name }}\
    <|channel|>commentary json<|message|>{% endif %}{{ m.content }};{% endfor %}\
    <|end|><|start|>assistant";

#[test]
fn where_a_message_holds_one_call_alone_each_is_followed_by_its_result() {
    let mut chat = round_trip();
    chat.messages[1].content = "said".into();
    chat.messages[1].calls.push(Call::new("2".into(), "g".into(), json!({})));
    chat.messages.insert(2, Message::result("2".into(), "second".into()));
    let (text, _) = render(&[TOOLS, CHANNELS].concat(), chat);
    let text = text.replace("<|channel|>commentary json<|message|>", "");
    let expected = "<|message|>X\n\nsaid to=functions.f;X; to=functions.g;second;X;";
    assert!(text.contains(expected), "{text}");
}

#[test]
fn reasoning_in_channels_is_turned_off_by_an_empty_message() {
    let closed = "assistant<|channel|>analysis<|message|><|end|><|start|>assistant";
    for think in [None, Some(true), Some(false)] {
        let (text, layout) = render(CHANNELS, Chat { think, ..chat(&[("user", "a")]) });
        let is_off = think == Some(false);
        assert_eq!((text.ends_with(closed), layout.thinking.is_none()), (is_off, is_off));
        assert!(layout.channels.is_some());
    }
    let (_, layout) = render(CHANNELS, chat(&[("user", "a"), ("assistant", "b")]));
    assert_eq!((layout.thinking, layout.channels), (None, None));
}
