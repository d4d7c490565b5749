//! A call to Responses as a request.

use crate::engine::{Call, Chat, GenerateRequest, Message, Prompt};
use crate::router::body::{self, Unsupported};
use crate::router::content::{self, Content};
use crate::router::conversation::{Effort, Function, Items, Texts, check_ending, texts};
use crate::router::failure::Failure;
use crate::router::grammar::Format;
use crate::router::openai::tools;
use serde::Deserialize;
use serde_json::Value;
use std::num::NonZeroUsize;

const UNSUPPORTED: &Unsupported = &[
    // Nothing is stored.
    ("previous_response_id", &[]),
    ("conversation", &[]),
    ("prompt", &[]),
    ("background", &[]),
    ("context_management", &[]),
    ("truncation", &["disabled"]),
    ("top_logprobs", &[]),
    ("include", &["reasoning.encrypted_content"]),
];

#[derive(Deserialize)]
struct Create {
    instructions: Option<String>,
    input: Items<Item>,
    max_output_tokens: Option<NonZeroUsize>,
    text: Option<Text>,
    reasoning: Option<Reasoning>,
}

#[derive(Deserialize)]
#[serde(expecting = "an object")]
struct Text {
    format: Option<Format>,
}

#[derive(Deserialize)]
#[serde(expecting = "an object")]
struct Reasoning {
    effort: Option<Effort>,
}

/// The fields of every kind, since a message may leave its `type` out.
#[derive(Default, Deserialize)]
#[serde(default, expecting = "an object")]
struct Item {
    r#type: Option<Kind>,
    role: Option<String>,
    content: Content,
    summary: Texts,
    call_id: Option<String>,
    name: Option<String>,
    arguments: Value,
    output: Content,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Kind {
    Message,
    Reasoning,
    FunctionCall,
    FunctionCallOutput,
}

impl From<String> for Item {
    fn from(text: String) -> Item {
        Item {
            role: Some("user".into()),
            content: Some(Items(vec![text.into()])),
            ..Item::default()
        }
    }
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case", expecting = "an object with a `type`")]
enum Tool {
    Function(Function),
}

pub fn read(json: &Value, request: &mut GenerateRequest) -> Result<(), Failure> {
    body::refuse(json, UNSUPPORTED)?;
    body::refuse(&json["text"], &[("verbosity", &["medium"])])?;
    let Create { instructions, input, max_output_tokens, text, reasoning } = body::parse(json)?;
    if input.0.is_empty() {
        return Err(Failure::invalid("`input` cannot be empty"));
    }
    let mut chat = Chat {
        messages: Vec::from_iter(instructions.map(|text| Message::new("developer", text))),
        tools: tools::read(json, |Tool::Function(function)| function)?,
        ..Chat::default()
    };
    if let Some(effort) = reasoning.and_then(|reasoning| reasoning.effort) {
        effort.apply(&mut chat);
    }
    for (index, item) in input.0.into_iter().enumerate() {
        let missing = |field| Failure::invalid(format!("`input[{index}]` has no `{field}`"));
        add(&mut chat, item).map_err(missing)?;
    }

    check_ending(json, &chat)?;
    request.prompt = Prompt::Chat(chat);
    request.max_new_tokens = max_output_tokens.map(NonZeroUsize::get).or(request.max_new_tokens);
    if let Some(format) = text.and_then(|text| text.format) {
        format.apply(&mut request.grammar)?;
    }
    Ok(())
}

/// Items of one role in a row make one message. Fails with the name of a field that is missing.
fn add(chat: &mut Chat, item: Item) -> Result<(), &'static str> {
    match item.r#type.unwrap_or(Kind::Message) {
        Kind::Message => {
            let said = content::joined(Some(item.content.ok_or("content")?));
            let message = chat.turn(&item.role.ok_or("role")?);
            message.add_paragraph(&said.content);
            message.images.extend(said.images);
        }
        Kind::Reasoning => {
            let parts = item.content.into_iter().flat_map(|parts| parts.0);
            let text =
                parts.map(|part| part.text().ok_or("text")).collect::<Result<String, _>>()?;
            let text = if text.is_empty() { texts(item.summary).collect() } else { text };
            chat.turn("assistant").reasoning += &text;
        }
        Kind::FunctionCall => {
            let (id, name) = (item.call_id.ok_or("call_id")?, item.name.ok_or("name")?);
            chat.turn("assistant").calls.push(Call::new(id, name, item.arguments));
        }
        Kind::FunctionCallOutput => {
            let id = item.call_id.ok_or("call_id")?;
            let Message { content, images, .. } = content::joined(item.output);
            chat.messages.push(Message { images, ..Message::result(id, content) });
        }
    }
    Ok(())
}
