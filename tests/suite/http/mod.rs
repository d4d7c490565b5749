//! The binary, as its clients and operators meet it.

mod access;
pub mod adapters;
mod completions;
mod data;
mod failures;
mod flags;
mod grammars;
mod images;
mod memory;
mod messages;
mod openai;
mod operations;
mod probes;
mod responses;
mod samplers;
mod states;
mod tgi;
mod tgi_routes;
mod tools;

use serde_json::{Value, json};

pub const CHAT: &str = "/v1/chat/completions";
pub const COMPLETIONS: &str = "/v1/completions";

/// `base`, with the fields of `more`.
pub fn with(mut base: Value, more: Value) -> Value {
    base.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    base
}

/// A short greedy chat.
pub fn chat(content: &str, options: Value) -> Value {
    let messages = json!([{"role": "user", "content": content}]);
    with(json!({"messages": messages, "temperature": 0, "max_tokens": 8}), options)
}

/// A short greedy call to TGI's routes.
pub fn generate(inputs: &str, parameters: Value) -> Value {
    json!({"inputs": inputs, "parameters": with(json!({"max_new_tokens": 8}), parameters)})
}

/// The strings at `pointer` in each of `values`, joined.
fn joined(values: &[Value], pointer: &str) -> String {
    values.iter().filter_map(|value| value.pointer(pointer)?.as_str()).collect()
}
