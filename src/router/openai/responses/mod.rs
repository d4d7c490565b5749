//! `/v1/responses`: a reply as a response, or as the events that build one.

mod request;

use super::error::Error;
use crate::backend::FinishReason;
use crate::engine::{GenerateRequest, Part, Section};
use crate::router::failure::Failure;
use crate::router::transcript::{Dialect, Step, Transcript};
use serde_json::{Value, json};

pub struct Responses {
    /// The fields that are known from the start.
    settings: Value,
}

impl Dialect for Responses {
    const NUMBERS_EVENTS: bool = true;
    const KEEPS_BODY: bool = true;

    fn read(json: &Value, request: &mut GenerateRequest) -> Result<Responses, Failure> {
        request::read(json, request)?;
        let mut settings = json!({
            "instructions": null, "max_output_tokens": null, "metadata": {}, "reasoning": null,
            "temperature": 1, "top_p": 1, "text": {"format": {"type": "text"}},
            "tools": [], "tool_choice": "auto", "parallel_tool_calls": true,
        });
        for (name, default) in settings.as_object_mut().into_iter().flatten() {
            json.get(name).into_iter().for_each(|given| default.clone_from(given));
        }
        settings["created_at"] = jiff::Timestamp::now().as_second().into();
        Ok(Responses { settings })
    }

    fn whole(&self, reply: &Transcript) -> Value {
        let status = status(reply);
        let items = reply.parts.iter().enumerate().map(|(index, part)| {
            item(
                reply,
                index,
                part,
                if index + 1 == reply.parts.len() { status } else { "completed" },
            )
        });
        let usage = reply.summary.map(|summary| {
            json!({
                "input_tokens": summary.prompt_tokens,
                "input_tokens_details":
                    {"cached_tokens": summary.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": summary.generated_tokens,
                "output_tokens_details": {"reasoning_tokens": reply.parser.reasoning_tokens()},
                "total_tokens": summary.prompt_tokens + summary.generated_tokens,
            })
        });
        let response = json!({
            "id": format!("resp_{}", reply.id),
            "object": "response",
            "model": reply.model,
            "status": status,
            "error": null,
            "incomplete_details":
                (status == "incomplete").then(|| json!({"reason": "max_output_tokens"})),
            "output": Value::from_iter(items),
            "usage": usage,
            "store": false,
        });
        with(response, self.settings.clone())
    }

    fn events(&self, reply: &Transcript, step: Step) -> Vec<Value> {
        let index = reply.parts.len().saturating_sub(1);
        let of_response = |kind: &str, response| event(kind, json!({"response": response}));
        let of_item = |kind, item| event(kind, json!({"output_index": index, "item": item}));
        let of_part = |part: &Part, kind: &str, fields| {
            let mut place = json!({"item_id": item_id(reply, index, part), "output_index": index});
            if !matches!(part.section, Section::Call { .. }) {
                place["content_index"] = 0.into();
            }
            event(kind, with(place, fields))
        };
        let of_content =
            |part, kind| content(part).map(|content| of_part(part, kind, json!({"part": content})));
        let of_text = |part: &Part, stage: &str, text: &str| {
            let (kind, whole, mut fields) = match &part.section {
                Section::Reasoning => ("reasoning_text", "text", json!({})),
                Section::Answer => ("output_text", "text", json!({"logprobs": []})),
                Section::Call { name, .. } => {
                    ("function_call_arguments", "arguments", json!({"name": name}))
                }
            };
            fields[if stage == "delta" { stage } else { whole }] = text.into();
            of_part(part, &format!("{kind}.{stage}"), fields)
        };

        match step {
            Step::Begin => {
                ["created", "in_progress"].map(|kind| of_response(kind, self.whole(reply))).into()
            }
            Step::Open(part) => {
                let mut item = item(reply, index, part, "in_progress");
                item.get_mut("content").into_iter().for_each(|content| *content = json!([]));
                let added = of_item("output_item.added", item);
                [added].into_iter().chain(of_content(part, "content_part.added")).collect()
            }
            Step::Grow(part, text) => vec![of_text(part, "delta", text)],
            Step::Close(part) => {
                let status = reply.summary.map_or("completed", |_| status(reply));
                let done = of_item("output_item.done", item(reply, index, part, status));
                let events = [of_text(part, "done", &part.text)].into_iter();
                events.chain(of_content(part, "content_part.done")).chain([done]).collect()
            }
            Step::End => vec![of_response(status(reply), self.whole(reply))],
            Step::Fail(failure) => {
                let error = Error::from(failure).json()["error"].take();
                let failed = json!({"status": "failed", "error": error});
                vec![of_response("failed", with(self.whole(reply), failed))]
            }
        }
    }
}

fn status(reply: &Transcript) -> &'static str {
    match reply.summary.map(|summary| summary.finish_reason) {
        None => "in_progress",
        Some(FinishReason::Length) => "incomplete",
        Some(_) => "completed",
    }
}

fn item(reply: &Transcript, index: usize, part: &Part, status: &str) -> Value {
    let fields = match &part.section {
        Section::Reasoning => {
            json!({"type": "reasoning", "summary": [], "content": [content(part)]})
        }
        Section::Answer => {
            json!({"type": "message", "role": "assistant", "content": [content(part)]})
        }
        Section::Call { id, name, .. } => {
            json!({"type": "function_call", "call_id": id, "name": name, "arguments": part.text})
        }
    };
    with(json!({"id": item_id(reply, index, part), "status": status}), fields)
}

fn item_id(reply: &Transcript, index: usize, part: &Part) -> String {
    let prefix = match part.section {
        Section::Reasoning => "rs",
        Section::Answer => "msg",
        Section::Call { .. } => "fc",
    };
    format!("{prefix}_{}{index}", reply.id)
}

fn content(Part { section, text }: &Part) -> Option<Value> {
    match section {
        Section::Reasoning => Some(json!({"type": "reasoning_text", "text": text})),
        Section::Answer => Some(json!({"type": "output_text", "text": text, "annotations": []})),
        Section::Call { .. } => None,
    }
}

fn event(kind: &str, fields: Value) -> Value {
    with(json!({"type": format!("response.{kind}")}), fields)
}

fn with(mut object: Value, more: Value) -> Value {
    if let (Value::Object(fields), Value::Object(more)) = (&mut object, more) {
        fields.extend(more);
    }
    object
}
