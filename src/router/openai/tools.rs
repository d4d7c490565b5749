//! The tools of a call to chat or to Responses.

use crate::engine::{ToolChoice, Tools};
use crate::router::body;
use crate::router::conversation::Function;
use crate::router::failure::Failure;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

#[derive(Deserialize)]
struct Offer<T> {
    #[serde(default = "Vec::new")]
    tools: Vec<T>,
    tool_choice: Option<Choice>,
    parallel_tool_calls: Option<bool>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected `auto`, `none`, `required` or one function")]
enum Choice {
    Word(String),
    Nested { function: Function },
    Flat(Function),
}

/// `T` is a tool as the route spells it.
pub fn read<T: DeserializeOwned>(
    json: &Value,
    function: impl Fn(T) -> Function,
) -> Result<Tools, Failure> {
    let Offer { tools, tool_choice, parallel_tool_calls } = body::parse(json)?;
    let choice = match tool_choice {
        None => ToolChoice::Auto,
        Some(Choice::Word(word)) => match word.as_str() {
            "auto" => ToolChoice::Auto,
            "none" => ToolChoice::None,
            "required" => ToolChoice::Required,
            // As in TGI.
            _ => ToolChoice::Named(word),
        },
        Some(Choice::Nested { function } | Choice::Flat(function)) => {
            ToolChoice::Named(function.name)
        }
    };
    let offered = tools.into_iter().map(|tool| function(tool).into()).collect();
    Ok(Tools { offered, choice, single: parallel_tool_calls == Some(false) })
}
