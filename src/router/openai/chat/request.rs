//! The conversation in a chat call.

use crate::engine::{Call, Chat, Message};
use crate::router::body::{self, Unsupported};
use crate::router::content::{self, Content};
use crate::router::conversation::{Effort, Function, check_ending};
use crate::router::failure::Failure;
use crate::router::openai::tools;
use serde::Deserialize;
use serde_json::{Map, Value};
use std::num::NonZeroUsize;

const UNSUPPORTED_IN_MESSAGE: &Unsupported = &[("function_call", &[]), ("audio", &[])];

#[derive(Deserialize)]
struct Conversation {
    messages: Vec<WireMessage>,
    #[serde(default)]
    chat_template_kwargs: Map<String, Value>,
    reasoning_effort: Option<Effort>,
    /// vLLM's name, and llama-server's. Below 0 there is no budget.
    #[serde(alias = "thinking_budget_tokens", alias = "reasoning_budget_tokens")]
    thinking_token_budget: Option<isize>,
    /// TGI's.
    #[serde(default)]
    tool_prompt: String,
}

#[derive(Deserialize)]
#[serde(expecting = "an object with `role` and `content`")]
struct WireMessage {
    role: String,
    content: Content,
    name: Option<String>,
    reasoning: Option<String>,
    reasoning_content: Option<String>,
    tool_calls: Option<Vec<WireCall>>,
    tool_call_id: Option<String>,
}

#[derive(Deserialize)]
#[serde(expecting = "an object with `id` and `function`")]
struct WireCall {
    id: String,
    function: Invocation,
}

#[derive(Deserialize)]
#[serde(expecting = "an object with `name` and `arguments`")]
struct Invocation {
    name: String,
    #[serde(default, alias = "parameters")]
    arguments: Value,
}

#[derive(Deserialize)]
#[serde(expecting = "an object with a `function`")]
struct Tool {
    function: Function,
}

pub fn conversation(json: &Value) -> Result<Chat, Failure> {
    for message in json["messages"].as_array().into_iter().flatten() {
        body::refuse(message, UNSUPPORTED_IN_MESSAGE)?;
    }
    let call: Conversation = body::parse(json)?;
    let variables = call.chat_template_kwargs;
    let think = variables.get("enable_thinking").and_then(Value::as_bool);
    let budget = call.thinking_token_budget.and_then(|budget| usize::try_from(budget).ok());
    let mut chat = Chat {
        messages: call.messages.into_iter().enumerate().map(message).collect::<Result<_, _>>()?,
        tools: tools::read(json, |Tool { function }| function)?,
        think: if budget == Some(0) { Some(false) } else { think },
        think_budget: budget.and_then(NonZeroUsize::new),
        variables,
        ..Chat::default()
    };
    let last = chat.messages.last_mut();
    let last = last.ok_or_else(|| Failure::invalid("`messages` cannot be empty"))?;
    if !call.tool_prompt.is_empty() && !chat.tools.shown().is_empty() {
        last.add_paragraph(&call.tool_prompt);
    }
    if let Some(effort) = call.reasoning_effort {
        effort.apply(&mut chat);
    }
    check_ending(json, &chat)?;
    Ok(chat)
}

fn message((index, wire): (usize, WireMessage)) -> Result<Message, Failure> {
    if wire.content.is_none() && wire.role != "assistant" {
        return Err(Failure::invalid(format!("`messages[{index}]` has no `content`")));
    }
    let call = |WireCall { id, function }| Call::new(id, function.name, function.arguments);
    Ok(Message {
        role: wire.role,
        name: wire.name,
        reasoning: wire.reasoning_content.or(wire.reasoning).unwrap_or_default(),
        calls: wire.tool_calls.into_iter().flatten().map(call).collect(),
        call_id: wire.tool_call_id,
        ..content::joined(wire.content)
    })
}
