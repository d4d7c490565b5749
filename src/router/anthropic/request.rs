//! A call to Messages as a request.

use crate::engine::{Call, Chat, GenerateRequest, Message, Prompt, ToolChoice, Tools};
use crate::router::body::{self, Unsupported};
use crate::router::content::{self, Content, Source};
use crate::router::conversation::{Effort, Function, Items, Texts, check_ending, texts};
use crate::router::failure::Failure;
use crate::router::grammar::Format;
use serde::Deserialize;
use serde_json::Value;
use std::num::NonZeroUsize;

const UNSUPPORTED: &Unsupported = &[("mcp_servers", &[]), ("container", &[])];
/// Claude Code's first system block. It changes with each call, so no prefix would be cached.
const BILLING_HEADER: &str = "x-anthropic-billing-header";

#[derive(Deserialize)]
struct Conversation {
    system: Texts,
    messages: Vec<Turn>,
    #[serde(default)]
    tools: Vec<Tool>,
    tool_choice: Option<Choice>,
    thinking: Option<Thinking>,
    output_config: Option<Output>,
}

#[derive(Deserialize)]
struct Limits {
    max_tokens: NonZeroUsize,
    #[serde(default)]
    stop_sequences: Vec<String>,
    output_config: Option<Output>,
    output_format: Option<Format>,
}

#[derive(Deserialize)]
#[serde(expecting = "an object with `role` and `content`")]
struct Turn {
    role: Role,
    content: Items<Block>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Role {
    User,
    Assistant,
    System,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case", expecting = "an object with a `type`")]
enum Block {
    Text { text: String },
    Image { source: Source },
    Thinking { thinking: String },
    RedactedThinking {},
    ToolUse { id: String, name: String, input: Value },
    ToolResult { tool_use_id: String, content: Content, is_error: Option<bool> },
}

impl From<String> for Block {
    fn from(text: String) -> Block {
        Block::Text { text }
    }
}

#[derive(Deserialize)]
#[serde(expecting = "an object with a `name`")]
struct Tool {
    /// Those that Anthropic defines or runs have other types.
    #[serde(rename = "type")]
    _type: Option<Custom>,
    #[serde(flatten)]
    function: Function,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Custom {
    Custom,
}

#[derive(Deserialize)]
#[serde(expecting = "an object with a `type`")]
struct Choice {
    #[serde(flatten)]
    kind: ChoiceKind,
    disable_parallel_tool_use: Option<bool>,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum ChoiceKind {
    Auto,
    None,
    Any,
    Tool { name: String },
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case", expecting = "an object with a `type`")]
enum Thinking {
    #[serde(alias = "adaptive")]
    Enabled {
        budget_tokens: Option<NonZeroUsize>,
    },
    Disabled,
}

#[derive(Deserialize)]
#[serde(expecting = "an object")]
struct Output {
    effort: Option<Effort>,
    format: Option<Format>,
}

pub fn read(json: &Value, request: &mut GenerateRequest) -> Result<(), Failure> {
    let Limits { max_tokens, stop_sequences, output_config, output_format } = body::parse(json)?;
    request.prompt = Prompt::Chat(conversation(json)?);
    request.max_new_tokens = Some(max_tokens.get());
    // The field is required, so clients send what their largest model could write.
    request.shortens_reply = true;
    request.stops.strings.extend(stop_sequences);
    if let Some(format) = output_config.and_then(|output| output.format).or(output_format) {
        format.apply(&mut request.grammar)?;
    }
    Ok(())
}

pub fn conversation(json: &Value) -> Result<Chat, Failure> {
    body::refuse(json, UNSUPPORTED)?;
    let call: Conversation = body::parse(json)?;
    if call.messages.is_empty() {
        return Err(Failure::invalid("`messages` cannot be empty"));
    }
    let (think, think_budget) = match call.thinking {
        Some(Thinking::Enabled { budget_tokens }) => (true, budget_tokens),
        Some(Thinking::Disabled) | None => (false, None),
    };
    let mut chat = Chat {
        tools: tools(call.tools, call.tool_choice),
        think: Some(think),
        think_budget,
        ..Chat::default()
    };
    if let Some(effort) = call.output_config.and_then(|output| output.effort) {
        effort.apply(&mut chat);
    }
    for text in texts(call.system).filter(|text| !text.starts_with(BILLING_HEADER)) {
        add(&mut chat, Role::System, text.into());
    }
    for Turn { role, content } in call.messages {
        content.0.into_iter().for_each(|block| add(&mut chat, role, block));
    }
    check_ending(json, &chat)?;
    Ok(chat)
}

fn add(chat: &mut Chat, role: Role, block: Block) {
    let role = match role {
        Role::User => "user",
        Role::Assistant => "assistant",
        Role::System => "system",
    };
    match block {
        Block::Text { text } => chat.turn(role).add_paragraph(&text),
        Block::Image { source } => chat.turn(role).add_image(source.into()),
        Block::Thinking { thinking } => chat.turn(role).reasoning += &thinking,
        Block::RedactedThinking {} => {}
        Block::ToolUse { id, name, input } => {
            chat.turn(role).calls.push(Call::new(id, name, input));
        }
        Block::ToolResult { tool_use_id, content, is_error } => {
            let label = if is_error == Some(true) { "Error: " } else { "" };
            let Message { content, images, .. } = content::read(content, Message::add_paragraph);
            let result = Message::result(tool_use_id, format!("{label}{content}"));
            chat.messages.push(Message { images, ..result });
        }
    }
}

fn tools(tools: Vec<Tool>, choice: Option<Choice>) -> Tools {
    Tools {
        offered: tools.into_iter().map(|tool| tool.function.into()).collect(),
        single: choice.as_ref().is_some_and(|c| c.disable_parallel_tool_use == Some(true)),
        choice: match choice.map(|choice| choice.kind) {
            None | Some(ChoiceKind::Auto) => ToolChoice::Auto,
            Some(ChoiceKind::None) => ToolChoice::None,
            Some(ChoiceKind::Any) => ToolChoice::Required,
            Some(ChoiceKind::Tool { name }) => ToolChoice::Named(name),
        },
    }
}
