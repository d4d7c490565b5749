//! Servers whose tiny model has the markers of reasoning and of calls, for biases to steer.

use super::server::Server;
use super::tiny::{END, Kind, Tiny, VOCABULARY, byte_tokens};
use serde_json::{Value, json};
use tempfile::NamedTempFile;
use tokenloom::TokenId;
use tokenloom::llama::gguf;

/// They follow the bytes. All but the last are special tokens.
const MARKERS: [&str; 15] = [
    "<|im_start|>",
    "<|im_end|>",
    "<think>",
    "</think>",
    "<|tool_call|>",
    "[TOOL_CALLS]",
    "[ARGS]",
    "<|tool_calls_section_begin|>",
    "<|tool_call_begin|>",
    "<|tool_call_argument_begin|>",
    "<|tool_call_end|>",
    "<|tool_call>",
    "<tool_call|>",
    "<|\"|>",
    "<tool_call>",
];

/// Its template shows a call as `call`, in which `NAME` stands for the name. `prompt` ends it.
pub fn server(call: &str, prompt: &str) -> Server {
    let call = call.replace("NAME", "{{ c.function.name }}");
    let reasoning = if call.contains("analysis") { "" } else { "</think>" };
    let template = format!(
        "{{# {reasoning} #}}{{{{ tools | tojson }}}}{{% for m in messages %}}<|im_start|>\
         {{{{ m.role }}}}:{{{{ m.reasoning_content }}}}{{{{ m.content }}}}\
         {{% for c in m.tool_calls or [] %}}{call}{{{{ c.function.arguments | tojson }}}}\
         {{% endfor %}}{{% endfor %}}<|im_start|>{prompt}"
    );
    let spare = (0..).map(|number| format!("<|spare_{number}|>"));
    let tokens = byte_tokens().chain(MARKERS.map(String::from)).chain(spare).take(VOCABULARY);
    let tokens = Vec::from_iter(tokens);
    let kinds = tokens.iter().enumerate().map(|(id, token)| match token.as_str() {
        _ if id < 256 => 1,
        "<tool_call>" => 4,
        _ => 3,
    });

    let (mut metadata, tensors) = Tiny::new(Kind::Llama).contents();
    metadata.set("tokenizer.ggml.tokens", Vec::from_iter(tokens.iter().map(String::as_str)));
    metadata.set("tokenizer.ggml.token_type", Vec::<i32>::from_iter(kinds));
    metadata.set("tokenizer.chat_template", template.as_str());
    let file = NamedTempFile::new().unwrap();
    gguf::write(file.path(), &metadata, tensors).unwrap();
    Server::start(file.path(), &[])
}

/// A server whose prompts open the reasoning.
pub fn thinker() -> Server {
    server(HERMES, "<think>")
}

pub const HERMES: &str = r#"<tool_call>{"name": "NAME", "arguments": "#;

/// Options that bias tokens, each a byte or a marker. A bias falls by 2 whenever its token is said,
/// so the model repeats one until the next is likelier.
pub fn saying(tokens: &[(&str, i32)]) -> Value {
    let id = |token: &str| match MARKERS.iter().position(|marker| *marker == token) {
        Some(index) => END - 1 + index as TokenId,
        None => token.as_bytes()[0].into(),
    };
    let biases = tokens.iter().map(|&(token, bias)| (id(token).to_string(), json!(bias)));
    let biases = Value::from_iter(biases);
    json!({"logit_bias": biases, "frequency_penalty": 2, "temperature": 0, "max_tokens": 300})
}

/// The schema of a tool that takes only [`ARGUMENTS`].
pub fn schema() -> Value {
    let properties = json!({"city": {"enum": ["Ås \"N\""]}, "days": {"const": [1, 2]}});
    json!({"type": "object", "properties": properties, "required": ["city", "days"]})
}

pub const ARGUMENTS: &str = r#"{"city": "Ås \"N\"", "days": [1, 2]}"#;
