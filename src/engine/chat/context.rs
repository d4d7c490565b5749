//! A conversation as the variables of one model's template.

use super::style::{Renders, Style};
use super::syntax::{Arguments, Ids, Syntax};
use super::{Call, Chat, Message, Tool};
use crate::engine::template::dumps;
use serde_json::{Value, json};
use std::collections::HashMap;
use std::iter;
use std::mem::{replace, take};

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
    identify_calls(&mut messages, style.syntax.ids);
    if style.syntax.between.is_none() {
        messages = one_call_each(messages);
    }
    let mut earlier = 0;
    for message in messages.iter_mut().filter(|message| !message.calls.is_empty()) {
        if style.renders != Renders::Everything {
            let calls = take(&mut message.calls);
            message.add_paragraph(&style.syntax.write(&calls, earlier));
            earlier += calls.len();
        } else if !style.syntax.keeps_text {
            let texts = [take(&mut message.reasoning), take(&mut message.content)];
            message.reasoning = texts.join("\n\n").trim().to_owned();
        }
    }

    let mut context = json!({});
    if let Some(think) = chat.think {
        context = json!({"enable_thinking": think, "thinking": think});
    }
    for (name, value) in &chat.variables {
        context[name] = shielded(value, shield);
    }
    match style.renders {
        Renders::Nothing | Renders::Unreadable => {
            messages = results_as_text(messages);
            teach(&tools, style.syntax, "in <tool_response> tags", &mut messages);
        }
        Renders::Results => teach(&tools, style.syntax, "back to you", &mut messages),
        _ if tools.is_empty() => {}
        _ => context["tools"] = tools.into(),
    }
    context["messages"] = messages.iter().map(structured).collect();
    context["add_generation_prompt"] = chat.opens_reply().into();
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

/// Gives calls the ids that the template wants, and results the ids and names of their calls.
fn identify_calls(messages: &mut [Message], ids: Ids) {
    let (mut called, mut earlier) = (HashMap::new(), 0);
    for Message { calls, call_id, name, .. } in messages {
        for call in calls {
            let id = ids.of(call, earlier);
            called.insert(replace(&mut call.id, id.clone()), (id, call.name.clone()));
            earlier += 1;
        }
        if let Some((id, tool)) = call_id.as_ref().and_then(|id| called.get(id)) {
            *call_id = Some(id.clone());
            name.get_or_insert_with(|| tool.clone());
        }
    }
}

/// Makes a message of each of several calls, followed by its result.
fn one_call_each(given: Vec<Message>) -> Vec<Message> {
    let (mut messages, mut given) = (Vec::new(), given.into_iter().peekable());
    while let Some(mut message) = given.next() {
        if message.calls.len() < 2 {
            messages.push(message);
            continue;
        }
        let calls = take(&mut message.calls);
        let places: HashMap<_, _> =
            calls.iter().map(|call| Some(call.id.clone())).zip(0..).collect();
        let mut results =
            Vec::from_iter(iter::from_fn(|| given.next_if(|next| next.role == "tool")));
        results.sort_by_key(|result| places.get(&result.call_id).copied().unwrap_or(usize::MAX));
        let mut results = results.into_iter().peekable();
        for call in calls {
            let result = results.next_if(|result| result.call_id.as_ref() == Some(&call.id));
            let rest = replace(&mut message, Message::new("assistant", ""));
            messages.push(Message { calls: vec![call], ..rest });
            messages.extend(result);
        }
        messages.extend(results);
    }
    messages
}

/// Puts results in the user's messages, as any template allows.
fn results_as_text(given: Vec<Message>) -> Vec<Message> {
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
    messages
}

/// Puts the tools in the first message, with how to call one and where its `result` comes.
fn teach(tools: &[Value], syntax: &Syntax, result: &str, messages: &mut [Message]) {
    let Some(first) = messages.first_mut().filter(|_| !tools.is_empty()) else { return };
    let tools = Vec::from_iter(tools.iter().map(|tool| dumps(&tool["function"]))).join("\n");
    let arguments = match syntax.arguments {
        Arguments::Json => "{...}".into(),
        _ => syntax.arguments.write(&json!({"key": "value"})),
    };
    first.content = format!(
        "You can call these tools:\n{tools}\n\nTo call one, write:\n{}{arguments}{}\n\
         Its result will come {result}. If you need no tool, just answer.\n\n{}",
        syntax.head("the tool's name"),
        syntax.end,
        first.content
    );
}

/// A message in OpenAI's shape, with parsed arguments.
fn structured(Message { role, content, name, reasoning, calls, call_id, .. }: &Message) -> Value {
    let call = |call: &Call| {
        let function = json!({"name": call.name, "arguments": call.arguments});
        json!({"id": call.id, "type": "function", "function": function})
    };
    let reasoning = (!reasoning.is_empty()).then_some(reasoning);
    let mut json = json!({
        "role": role,
        "content": content,
        "name": name,
        "reasoning_content": reasoning,
        "reasoning": reasoning,
        "thinking": reasoning,
        "tool_calls": (!calls.is_empty()).then(|| Value::from_iter(calls.iter().map(call))),
        "tool_call_id": call_id,
    });
    json.as_object_mut().into_iter().for_each(|json| json.retain(|_, value| !value.is_null()));
    json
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
        images: Vec::new(),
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
