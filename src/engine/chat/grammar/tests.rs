use super::*;
use crate::engine::chat::tests::{EXAMPLES, layout, syntax, thinking};
use llguidance::toktrie::ApproximateTokEnv;
use llguidance::{Matcher, ParserFactory};
use serde_json::json;
use std::num::NonZeroUsize;

/// Whether a whole reply is allowed, with a token for each byte.
#[track_caller]
fn allows(layout: &Layout, answer: Option<&str>, reply: &str) -> bool {
    let answer = answer.map(|regex| GrammarSource::Regex(regex.into()));
    let source = layout.grammar(answer, Schemas::Enforced).unwrap().unwrap();
    let grammar = source.translate(&|_| Err("no GBNF here".into())).unwrap();
    let mut factory = ParserFactory::new_simple(&ApproximateTokEnv::single_byte_env()).unwrap();
    let mut matcher = Matcher::new(Ok(factory.quiet().create_parser(grammar).unwrap()));
    let mut take = |byte: u8| {
        matcher.compute_mask().is_ok_and(|mask| mask.is_allowed(byte.into()))
            && matcher.consume_token(byte.into()).is_ok()
    };
    reply.bytes().all(&mut take) && matcher.is_accepting().unwrap()
}

fn with_schema(marker: &str, schema: Value) -> Layout {
    let mut layout = layout(syntax(marker));
    layout.tools.offered[0].parameters = serde_json::from_value(schema).unwrap();
    layout
}

#[test]
fn every_syntax_allows_its_calls_and_keeps_to_the_choice() {
    for (syntax, calls) in EXAMPLES.iter().map(|calls| (syntax(calls), calls)) {
        let mut layout = layout(syntax);
        let text = if layout.channels.is_some() { "<|channel|>final<|message|>Hi" } else { "Hi" };
        assert!(allows(&layout, None, calls) && allows(&layout, None, text), "{calls}");
        assert!(!allows(&layout, None, &calls.replace("get", "got")), "{calls}");
        assert!(!allows(&layout, None, &calls.replace('7', "x")), "{calls}");
        layout.tools.choice = ToolChoice::Required;
        assert!(allows(&layout, None, calls) && !allows(&layout, None, text), "{calls}");
        layout.tools.single = true;
        assert_eq!(allows(&layout, None, calls), syntax.between.is_none(), "{calls}");
        layout.tools.choice = ToolChoice::Named("now".into());
        assert!(!allows(&layout, None, calls), "{calls}");
    }
}

#[test]
fn bare_arguments_are_sorted_and_held_to_their_schema() {
    let inner = json!({"type": "object", "properties": {"x": {"type": ["boolean", "null"]}}});
    let properties = json!({
        "d": {"type": "array", "items": inner},
        "C": {"type": "integer", "maximum": 9},
        "a": {"anyOf": [{"enum": ["on", [1]]}, {"type": "string"}]},
        "b": {"enum": ["on", "off"]},
        "e": {},
    });
    let layout = with_schema("<|tool_call>", json!({"properties": properties, "required": ["C"]}));
    for (arguments, is_allowed) in [
        ("{C:1}", true),
        ("{a:'only',b:'on',C:9,d:[{},{x:null}],e:{k l:[-1.5,'}',{}]}}", true),
        ("{a:[1],C:1}", true),
        ("{}", false),
        ("{,C:1}", false),
        ("{C:10}", false),
        ("{C:1,a:'on'}", false),
        ("{b:'of',C:1}", false),
        ("{C:1,d:[{y:true}]}", false),
        ("{C:1,e:word}", false),
    ] {
        let reply =
            format!("<|tool_call>call:get{}<tool_call|>", arguments.replace('\'', "<|\"|>"));
        assert_eq!(allows(&layout, None, &reply), is_allowed, "{arguments}");
    }
}

#[test]
fn what_bare_arguments_cannot_enforce_is_refused_if_strict() {
    for (schema, cause) in [
        (json!({"properties": {"a": {"type": "string", "pattern": "a"}}}), "`pattern`"),
        (json!({"properties": {"a": {"$ref": "#"}}}), "`$ref`"),
        (json!({"properties": {"a,b": {}}}), "`properties`"),
    ] {
        let mut layout = with_schema("<|tool_call>", schema);
        assert!(allows(&layout, None, "<|tool_call>call:get{a:<|\"|>b<|\"|>}<tool_call|>"));
        layout.tools.offered[0].strict = true;
        let error = layout.grammar(None, Schemas::Enforced).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn text_in_channels_needs_its_header() {
    let layout = layout(syntax(" to=functions."));
    let say = |channel, text| format!("<|channel|>{channel}<|message|>{text}");
    let then = |first: &str, second: &str| format!("{first}<|end|><|start|>assistant{second}");
    let call = "<|channel|>commentary to=functions.now <|constrain|>json<|message|>{}";
    let thought = say("analysis", "Hm");
    for (answer, reply, is_allowed) in [
        (None, then(&thought, &then(&say("commentary", "Wait"), call)), true),
        (None, then(&say("final", "Hi"), " to=functions.other"), false),
        (None, then(&thought, "Hi"), false),
        (Some("a+"), then(&thought, &say("final", "aa")), true),
        (Some("a+"), then(&thought, call), true),
        (Some("a+"), then(&thought, "aa"), false),
    ] {
        assert_eq!(allows(&layout, answer, &reply), is_allowed, "{reply}");
    }
}

#[test]
fn reasoning_ends_with_its_budget() {
    for (open, header) in [("<think>", ""), ("<|channel|>analysis", "<|channel|>final<|message|>")]
    {
        let thinking = thinking(open);
        let (channels, budget) = (thinking.channels.as_ref(), NonZeroUsize::new(40));
        for is_thinking in [false, true] {
            let layout = Layout { thinking: Some(thinking), ..Layout::default() };
            let layout = Layout { channels, budget, is_thinking, ..layout };
            let open = if is_thinking { "" } else { thinking.open };
            let reply = |thought: &str| [open, thought, thinking.close, header, "Hi"].concat();
            for thought in ["", "a", &("a".repeat(40) + "\n")] {
                assert!(allows(&layout, None, &reply(thought)), "{}", reply(thought));
            }
            assert!(!allows(&layout, None, &reply(&"a".repeat(40))));
            assert!(!allows(&layout, None, &reply(&("a".repeat(41) + "\n"))));
        }
    }
}
