//! The assistant's message, or a chunk of it.

use crate::engine::{Part, Section};
use crate::router::openai::reply::Piece;
use serde::Serialize;

#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Said<'a> {
    Message(Message<'a>),
    Delta(Message<'a>),
}

#[derive(Default, Serialize)]
pub struct Message<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    role: Option<&'static str>,
    content: Option<&'a str>,
    #[serde(flatten)]
    reasoning: Option<Reasoning<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    /// `Some(None)` is the `null` that TGI's client needs.
    tool_calls: Option<Option<Vec<Call<'a>>>>,
}

/// Clients know it by one name or the other.
#[derive(Serialize)]
struct Reasoning<'a> {
    reasoning: &'a str,
    reasoning_content: &'a str,
}

#[derive(Serialize)]
struct Call<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    index: Option<usize>,
    #[serde(flatten)]
    identity: Option<Identity<'a>>,
    function: Function<'a>,
}

#[derive(Serialize)]
struct Identity<'a> {
    id: &'a str,
    r#type: &'static str,
}

#[derive(Serialize)]
struct Function<'a> {
    name: Option<&'a str>,
    arguments: &'a str,
}

impl<'a> Said<'a> {
    pub fn new(Piece { parts, chunk, .. }: Piece<'a>) -> Said<'a> {
        let role = chunk.is_none_or(|chunk| chunk.names_role).then_some("assistant");
        let mut message = Message { role, ..Message::default() };
        let (mut calls, is_for_tgi) = (Vec::new(), chunk.is_some_and(|chunk| chunk.is_for_tgi));
        for Part { section, text } in parts {
            match section {
                Section::Reasoning => {
                    message.reasoning =
                        Some(Reasoning { reasoning: text, reasoning_content: text });
                }
                Section::Answer => message.content = Some(text),
                Section::Call { index, id, name } => {
                    let is_new = chunk.is_none_or(|chunk| *index >= chunk.named_calls);
                    let has_id = is_new || is_for_tgi;
                    calls.push(Call {
                        index: chunk.map(|_| *index),
                        identity: has_id.then_some(Identity { id, r#type: "function" }),
                        function: Function { name: is_new.then_some(name), arguments: text },
                    });
                }
            }
        }
        if calls.is_empty() {
            message.content.get_or_insert("");
            message.tool_calls = is_for_tgi.then_some(None);
        } else {
            message.tool_calls = Some(Some(calls));
        }
        if chunk.is_some() { Said::Delta(message) } else { Said::Message(message) }
    }
}
