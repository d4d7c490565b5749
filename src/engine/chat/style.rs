//! Finds out what a template knows of reasoning and tools, by rendering a made-up round trip.

use super::syntax::{HERMES, SYNTAXES, Syntax, THINKING, Thinking};
use crate::engine::template::Jinja;
use serde_json::{Value, json};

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
    /// Or it has a syntax that we cannot read.
    Nothing,
}

impl Style {
    pub fn of(source: &str, jinja: &Jinja) -> Style {
        let thinking = THINKING.iter().find(|thinking| source.contains(thinking.close));
        let (syntax, renders) = probe(jinja).unwrap_or((&HERMES, Renders::Nothing));
        Style { thinking, syntax, renders }
    }
}

fn probe(jinja: &Jinja) -> Option<(&'static Syntax, Renders)> {
    let function = |function: Value| json!({"type": "function", "function": function});
    let key = json!({"type": "string", "description": "A key"});
    let parameters = json!({"type": "object", "properties": {"key": key}, "required": ["key"]});
    let tool = json!({"name": "probe_tool", "description": "A tool", "parameters": parameters});
    let mut call = function(json!({"name": "probe_call", "arguments": {"key": "value"}}));
    call["id"] = "123456789".into();
    let messages = json!([
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "probe_result", "tool_call_id": call["id"]},
    ]);
    let context =
        json!({"messages": messages, "tools": [function(tool)], "add_generation_prompt": true});
    // Some of Mistral's templates show an id that their models do not write.
    let text = jinja.render(&context).ok()?.replace("[CALL_ID]123456789", "");

    let squeeze = |text: &str| String::from_iter(text.split_whitespace());
    if !text.contains("probe_tool") || !text.contains("probe_result") {
        None
    } else if text.contains("probe_call") {
        let is_used =
            |syntax: &&Syntax| squeeze(&text).contains(&squeeze(&syntax.head("probe_call")));
        Some((SYNTAXES.iter().find(is_used)?, Renders::Everything))
    } else {
        let is_asked_for = |syntax: &&Syntax| !syntax.anchored && text.contains(syntax.marker);
        Some((SYNTAXES.iter().find(is_asked_for)?, Renders::ToolsAndResults))
    }
}
