//! What is particular to `/v1/chat/completions`.

use super::reply::Piece;
use super::{Endpoint, Part};
use crate::backend::Token;
use crate::decode::Logprobs;
use crate::engine::{self, Engine, Message, Prompt};
use crate::router::body::{self, Unsupported};
use crate::router::failure::Failure;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use std::borrow::Cow;

const UNSUPPORTED_IN_MESSAGE: &Unsupported =
    &[("tool_calls", &[]), ("tool_call_id", &[]), ("function_call", &[]), ("audio", &[])];

#[derive(Deserialize)]
struct Call {
    messages: Vec<WireMessage>,
    #[serde(default)]
    chat_template_kwargs: Map<String, Value>,
    #[serde(default)]
    logprobs: bool,
    #[serde(default)]
    top_logprobs: usize,
}

#[derive(Deserialize)]
#[serde(expecting = "an object with `role` and `content`")]
struct WireMessage {
    role: String,
    content: Content,
    name: Option<String>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string, or an array of parts that each have a `type`")]
enum Content {
    Text(String),
    Parts(Vec<ContentPart>),
}

#[derive(Deserialize)]
struct ContentPart {
    r#type: String,
    text: Option<String>,
}

impl Content {
    fn text(self) -> Result<String, Failure> {
        let text = |part: ContentPart| match part.r#type.as_str() {
            "text" => part.text.ok_or_else(|| Failure::invalid("a text part has no `text`")),
            other => Err(Failure::unsupported(other)),
        };
        match self {
            Content::Text(text) => Ok(text),
            Content::Parts(parts) => parts.into_iter().map(text).collect(),
        }
    }
}

/// Templates know `developer` as `system`, and most allow only one such message in a row.
fn conversation(wire: Vec<WireMessage>) -> Result<Vec<Message>, Failure> {
    let has_developer = wire.iter().any(|message| message.role == "developer");
    let mut messages = Vec::<Message>::new();
    for WireMessage { role, content, name } in wire {
        let role = if role == "developer" { "system".into() } else { role };
        let content = content.text()?;
        match messages.last_mut() {
            Some(last) if has_developer && role == "system" && last.role == role => {
                last.content.extend(["\n\n", &content]);
            }
            _ => messages.push(Message { role, content, name }),
        }
    }
    Ok(messages)
}

#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
enum Said<'a> {
    Message {
        role: &'static str,
        content: &'a str,
    },
    Delta {
        #[serde(skip_serializing_if = "Option::is_none")]
        role: Option<&'static str>,
        content: &'a str,
    },
}

#[derive(Serialize)]
struct Scores<'a> {
    content: Vec<Score<'a>>,
}

#[derive(Serialize)]
struct Score<'a> {
    token: Cow<'a, str>,
    bytes: &'a [u8],
    logprob: Option<f32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    top_logprobs: Option<Vec<Score<'a>>>,
}

pub struct Chat;

impl Endpoint for Chat {
    const ID_PREFIX: &str = "chatcmpl";
    const WHOLE: &str = "chat.completion";
    const CHUNK: &str = "chat.completion.chunk";

    fn read(json: &Value) -> Result<(Vec<Prompt>, Logprobs), Failure> {
        for message in json["messages"].as_array().into_iter().flatten() {
            body::refuse(message, UNSUPPORTED_IN_MESSAGE)?;
        }
        let call: Call = body::parse(json)?;
        if call.messages.is_empty() {
            return Err(Failure::invalid("`messages` cannot be empty"));
        }
        let logprobs = match (call.logprobs, call.top_logprobs) {
            (true, top) => Logprobs::Model { top },
            (false, 0) => Logprobs::None,
            (false, _) => return Err(Failure::invalid("`top_logprobs` needs `logprobs: true`")),
        };
        let (messages, variables) = (conversation(call.messages)?, call.chat_template_kwargs);
        Ok((vec![Prompt::Chat(engine::Chat { messages, variables })], logprobs))
    }

    fn text(content: &str, part: Part) -> impl Serialize {
        let role = "assistant";
        match part {
            Part::Whole => Said::Message { role, content },
            Part::Chunk { names_role } => Said::Delta { role: names_role.then_some(role), content },
        }
    }

    fn logprobs<'a>(engine: &'a Engine, piece: Piece<'a>) -> impl Serialize {
        let score = |id, logprob, top_logprobs| Score {
            token: engine.spell(id),
            bytes: engine.vocab().bytes(id),
            logprob,
            top_logprobs,
        };
        let chosen = |token: &Token| {
            let top = token.top.iter().map(|other| score(other.id, Some(other.logprob), None));
            score(token.id, token.logprob, Some(top.collect()))
        };
        Scores { content: piece.tokens.iter().map(chosen).collect() }
    }
}
