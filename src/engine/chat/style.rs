//! Finds out what a template knows of reasoning and tools, by rendering a made-up round trip.

use super::syntax::{HERMES, Ids, SYNTAXES, Syntax, THINKING, Thinking};
use super::{Call, Render};
use serde_json::{Value, json};
use std::slice;

#[derive(Debug, PartialEq, Eq)]
pub struct Style {
    pub thinking: Option<&'static Thinking>,
    pub syntax: &'static Syntax,
    pub renders: Renders,
}

/// How much of a round trip the template writes. We write the rest into the messages' text.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Renders {
    Everything,
    ToolsAndResults,
    Results,
    Nothing,
    /// It has a syntax that we cannot read, so it is left to write nothing.
    Unreadable,
}

impl Style {
    pub fn of(source: &str, render: &Render) -> Style {
        let thinking = THINKING.iter().find(|Thinking { open, close, channels }| {
            source.contains(if channels.is_some() { open } else { close })
        });
        let (syntax, renders) = probe(source, render).unwrap_or((&HERMES, Renders::Nothing));
        Style { thinking, syntax, renders }
    }
}

fn probe(source: &str, render: &Render) -> Option<(&'static Syntax, Renders)> {
    let call = Call::new("123456789".into(), "probe_call".into(), json!({"key": "value"}));
    // Some templates fail on a call, as those do that change a list in place.
    let text = round_trip(render, Some(&call)).or_else(|| round_trip(render, None))?;
    if !text.contains("probe_result") {
        return None;
    }
    // Some of Mistral's templates show an id that their models do not write.
    let text = text.replace(&format!("[CALL_ID]{}", call.id), "");
    let shows_tools = text.contains("probe_tool");
    let without_calls = if shows_tools { Renders::ToolsAndResults } else { Renders::Results };

    if let Some(syntax) = written(&text, &call) {
        // DeepSeek's templates show no tools, and garble a call that has text beside it.
        Some((syntax, if shows_tools { Renders::Everything } else { Renders::Results }))
    } else if text.contains(&call.name) {
        Some((&HERMES, Renders::Unreadable))
    } else {
        let is_known = |syntax: &&Syntax| {
            let mut words = syntax.texts().flat_map(|text| text.split(['<', '>', '\n']));
            // Many templates hold the tags of Hermes, also for other purposes.
            let is_in_source = syntax.marker != HERMES.marker
                && source.contains(syntax.marker)
                && words.all(|word| source.contains(word));
            is_in_source || text.contains(syntax.marker)
        };
        Some((SYNTAXES.iter().filter(|syntax| !syntax.anchored).find(is_known)?, without_calls))
    }
}

/// The syntax that `text` has `call` in: to the letter, or else up to its arguments and spaces.
fn written(text: &str, call: &Call) -> Option<&'static Syntax> {
    let text = text.replace(&call.id, &Ids::Counted.of(call, 0));
    let squeeze = |text: &str| String::from_iter(text.split_whitespace());
    let is_exact = |syntax: &&Syntax| text.contains(&syntax.write(slice::from_ref(call), 0));
    let is_close = |syntax: &&Syntax| {
        let start = if syntax.after_name.is_empty() { syntax.arguments.start() } else { "" };
        squeeze(&text).contains(&squeeze(&(syntax.head(&call.name) + start)))
    };
    SYNTAXES.iter().find(is_exact).or_else(|| SYNTAXES.iter().find(is_close))
}

fn round_trip(render: &Render, call: Option<&Call>) -> Option<String> {
    let function = |function: Value| json!({"type": "function", "function": function});
    let key = json!({"type": "string", "description": "A key"});
    let parameters = json!({"type": "object", "properties": {"key": key}, "required": ["key"]});
    let tool = json!({"name": "probe_tool", "description": "A tool", "parameters": parameters});
    let mut messages = json!([
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": ""},
        {"role": "tool", "content": "probe_result"},
    ]);
    if let Some(Call { id, name, arguments }) = call {
        let mut call = function(json!({"name": name, "arguments": arguments}));
        call["id"] = json!(id);
        messages[1]["tool_calls"] = json!([call]);
        messages[2]["tool_call_id"] = json!(id);
    }
    let context =
        json!({"messages": messages, "tools": [function(tool)], "add_generation_prompt": true});
    render(&context).ok()
}
