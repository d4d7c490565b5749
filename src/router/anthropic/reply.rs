//! A reply as a message, or as the events that build one.

use super::error::Error;
use super::request;
use crate::backend::FinishReason;
use crate::engine::{GenerateRequest, Part, Section};
use crate::router::failure::Failure;
use crate::router::transcript::{Dialect, Step, Transcript};
use serde_json::{Map, Value, json};

pub struct Messages {
    max_tokens: Option<usize>,
    stops: Vec<String>,
}

impl Dialect for Messages {
    const NUMBERS_EVENTS: bool = false;

    fn read(json: &Value, request: &mut GenerateRequest) -> Result<Messages, Failure> {
        request::read(json, request)?;
        Ok(Messages { max_tokens: request.max_new_tokens, stops: request.stops.strings.clone() })
    }

    fn whole(&self, reply: &Transcript) -> Value {
        let (stop_reason, stop_sequence) = self.ending(reply);
        json!({
            "id": format!("msg_{}", reply.id),
            "type": "message",
            "role": "assistant",
            "model": reply.model,
            "content": Value::from_iter(reply.parts.iter().map(block)),
            "stop_reason": stop_reason,
            "stop_sequence": stop_sequence,
            "usage": usage(reply),
        })
    }

    fn events(&self, reply: &Transcript, step: Step) -> Vec<Value> {
        let index = reply.parts.len().saturating_sub(1);
        vec![match step {
            Step::Begin => json!({"type": "message_start", "message": self.whole(reply)}),
            Step::Open(part) => {
                json!({"type": "content_block_start", "index": index, "content_block": block(part)})
            }
            Step::Grow(part, text) => {
                let delta = match part.section {
                    Section::Reasoning => json!({"type": "thinking_delta", "thinking": text}),
                    Section::Answer => json!({"type": "text_delta", "text": text}),
                    Section::Call { .. } => {
                        json!({"type": "input_json_delta", "partial_json": text})
                    }
                };
                json!({"type": "content_block_delta", "index": index, "delta": delta})
            }
            Step::Close(_) => json!({"type": "content_block_stop", "index": index}),
            Step::End => {
                let (stop_reason, stop_sequence) = self.ending(reply);
                let delta = json!({"stop_reason": stop_reason, "stop_sequence": stop_sequence});
                return vec![
                    json!({"type": "message_delta", "delta": delta, "usage": usage(reply)}),
                    json!({"type": "message_stop"}),
                ];
            }
            Step::Fail(failure) => Error::from(failure).json(),
        }]
    }
}

impl Messages {
    /// `stop_reason` and `stop_sequence`.
    fn ending(&self, reply: &Transcript) -> (Option<&'static str>, Option<&String>) {
        let Some(summary) = reply.summary else { return (None, None) };
        let is_spent = Some(summary.generated_tokens) == self.max_tokens;
        match summary.finish_reason {
            FinishReason::Length if is_spent => (Some("max_tokens"), None),
            FinishReason::Length => (Some("model_context_window_exceeded"), None),
            _ if reply.parser.has_called() => (Some("tool_use"), None),
            FinishReason::EndOfGeneration => (Some("end_turn"), None),
            FinishReason::StopString => (Some("stop_sequence"), self.first_stop(reply)),
        }
    }

    /// The text leaves the stop string out, but the tokens spell it.
    fn first_stop(&self, reply: &Transcript) -> Option<&String> {
        let bytes = reply.tokens.iter().flat_map(|&token| reply.engine.vocab().bytes(token));
        let bytes = Vec::from_iter(bytes.copied());
        let text = String::from_utf8_lossy(&bytes);
        let stops = self.stops.iter().filter(|stop| !stop.is_empty());
        let found = stops.filter_map(|stop| text.find(stop).map(|at| (at + stop.len(), at, stop)));
        found.min().map(|(.., stop)| stop)
    }
}

fn block(Part { section, text }: &Part) -> Value {
    match section {
        Section::Reasoning => json!({"type": "thinking", "thinking": text, "signature": ""}),
        Section::Answer => json!({"type": "text", "text": text}),
        Section::Call { id, name, .. } => {
            // It is empty if the call has only begun, or was cut.
            let input: Map<_, _> = serde_json::from_str(text).unwrap_or_default();
            json!({"type": "tool_use", "id": id, "name": name, "input": input})
        }
    }
}

/// Anthropic counts cached tokens apart from the input.
fn usage(reply: &Transcript) -> Value {
    let cached = reply.summary.map_or(0, |summary| summary.cached_tokens);
    json!({
        "input_tokens": reply.prompt_tokens - cached,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": cached,
        "output_tokens": reply.tokens.len(),
    })
}
