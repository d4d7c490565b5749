//! A conversation as the variables of one model's template.

use super::style::{Renders, Style};
use super::syntax::MISTRAL_NEMO;
use super::{Call, Chat, Message, Tool};
use crate::engine::template::dumps;
use serde_json::{Value, json};
use std::collections::HashMap;

/// Follows a message that the reply continues, to find its end in what the template makes of it.
pub const CONTINUE_HERE: char = '\u{FDD1}';

type Shield<'a> = &'a dyn Fn(&str) -> String;

/// Every string of the caller's goes through `shield`, and none of ours does.
pub fn context(chat: &Chat, style: &Style, shield: Shield) -> Value {
    let tools =
        Vec::from_iter(chat.tools.shown().iter().map(|tool| shielded(&describe(tool), shield)));
    let mut messages =
        join_instructions(chat.messages.iter().map(|m| shield_message(m, shield)).collect());
    if let Some(last) = messages.last_mut().filter(|_| chat.is_continued()) {
        // A space at the end belongs to the next token.
        last.content = format!("{}{CONTINUE_HERE}", last.content.trim_end());
    }
    if style.renders != Renders::Everything {
        for message in messages.iter_mut().filter(|message| !message.calls.is_empty()) {
            let calls = style.syntax.write(&std::mem::take(&mut message.calls));
            message.add_paragraph(&calls);
        }
    }

    let mut context = json!({});
    if let Some(think) = chat.think {
        context = json!({"enable_thinking": think, "thinking": think});
    }
    for (name, value) in &chat.variables {
        context[name] = shielded(value, shield);
    }
    if style.renders == Renders::Nothing {
        messages = teach(&tools, messages);
    } else if !tools.is_empty() {
        context["tools"] = tools.into();
    }
    context["messages"] = structured(&messages, style);
    context["add_generation_prompt"] = (!chat.is_continued()).into();
    context
}

fn describe(Tool { name, description, parameters, .. }: &Tool) -> Value {
    let none = || json!({"type": "object", "properties": {}});
    let parameters = if parameters.is_empty() { none() } else { json!(parameters) };
    let function = json!({"name": name, "description": description, "parameters": parameters});
    json!({"type": "function", "function": function})
}

/// Templates know `developer` as `system`, and most allow only one such message in a row.
fn join_instructions(given: Vec<Message>) -> Vec<Message> {
    let has_developer = given.iter().any(|message| message.role == "developer");
    let mut messages = Vec::<Message>::new();
    for mut message in given {
        if message.role == "developer" {
            message.role = "system".into();
        }
        match messages.last_mut() {
            Some(last) if has_developer && message.role == "system" && last.role == "system" => {
                last.add_paragraph(&message.content);
            }
            _ => messages.push(message),
        }
    }
    messages
}

/// Puts the tools in the first message and their results in the user's, as any template allows.
fn teach(tools: &[Value], given: Vec<Message>) -> Vec<Message> {
    let (mut messages, mut follows_result) = (Vec::<Message>::new(), false);
    for mut message in given {
        let is_result = message.role == "tool";
        if is_result {
            let content = format!("<tool_response>\n{}\n</tool_response>", message.content);
            message = Message::new("user", content);
        }
        match messages.last_mut() {
            Some(last) if follows_result && message.role == "user" => {
                last.add_paragraph(&message.content);
            }
            _ => messages.push(message),
        }
        follows_result = is_result;
    }
    if let Some(first) = messages.first_mut().filter(|_| !tools.is_empty()) {
        let tools = Vec::from_iter(tools.iter().map(|tool| dumps(&tool["function"]))).join("\n");
        first.content = format!(
            "You can call these tools:\n{tools}\n\nTo call one, write:\n<tool_call>\n\
             {{\"name\": \"the tool's name\", \"arguments\": {{...}}}}\n</tool_call>\n\
             Its result will come in <tool_response> tags. If you need no tool, just answer.\n\n{}",
            first.content
        );
    }
    messages
}

/// The messages in OpenAI's shape, with parsed arguments.
fn structured(messages: &[Message], style: &Style) -> Value {
    let id = |id: &str| match style.syntax.marker == MISTRAL_NEMO.marker {
        // Mistral's templates insist on nine letters or digits.
        true => blake3::hash(id.as_bytes()).to_hex()[..9].to_owned(),
        false => id.to_owned(),
    };
    let call = |call: &Call| {
        let function = json!({"name": call.name, "arguments": call.arguments});
        json!({"id": id(&call.id), "type": "function", "function": function})
    };
    let mut called = HashMap::new();
    let each = messages.iter().map(|message| {
        let Message { role, content, name, reasoning, calls, call_id } = message;
        called.extend(calls.iter().map(|call| (&call.id, &call.name)));
        let name = name.as_ref().or_else(|| called.get(call_id.as_ref()?).copied());
        let reasoning = (!reasoning.is_empty()).then_some(reasoning);
        let mut json = json!({
            "role": role,
            "content": content,
            "name": name,
            "reasoning_content": reasoning,
            "reasoning": reasoning,
            "tool_calls": (!calls.is_empty()).then(|| Value::from_iter(calls.iter().map(call))),
            "tool_call_id": call_id.as_deref().map(id),
        });
        json.as_object_mut().into_iter().for_each(|json| json.retain(|_, value| !value.is_null()));
        json
    });
    each.collect()
}

fn shield_message(message: &Message, shield: Shield) -> Message {
    let call = |Call { id, name, arguments }: &Call| Call {
        id: shield(id),
        name: shield(name),
        arguments: shielded(arguments, shield),
    };
    Message {
        role: shield(&message.role),
        content: shield(&message.content),
        name: message.name.as_deref().map(shield),
        reasoning: shield(&message.reasoning),
        calls: message.calls.iter().map(call).collect(),
        call_id: message.call_id.as_deref().map(shield),
    }
}

fn shielded(value: &Value, shield: Shield) -> Value {
    match value {
        Value::String(text) => shield(text).into(),
        Value::Array(items) => items.iter().map(|item| shielded(item, shield)).collect(),
        Value::Object(fields) => {
            fields.iter().map(|(key, item)| (shield(key), shielded(item, shield))).collect()
        }
        other => other.clone(),
    }
}
