//! What the dialects' conversations have in common on the wire.

use super::failure::Failure;
use crate::engine::{Chat, Tool};
use serde::de::value::SeqAccessDeserializer;
use serde::de::{self, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::{Map, Value, json};
use std::fmt;
use std::marker::PhantomData;

/// An array, or a string that is short for one item. An untagged enum would hide which item is bad.
pub struct Items<T>(pub Vec<T>);

impl<'de, T: Deserialize<'de> + From<String>> Deserialize<'de> for Items<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Items<T>, D::Error> {
        struct Either<T>(PhantomData<T>);

        impl<'de, T: Deserialize<'de> + From<String>> Visitor<'de> for Either<T> {
            type Value = Vec<T>;

            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str("a string or an array")
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<Vec<T>, E> {
                Ok(vec![text.to_owned().into()])
            }

            fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<Vec<T>, A::Error> {
                Vec::deserialize(SeqAccessDeserializer::new(items))
            }
        }

        deserializer.deserialize_any(Either(PhantomData)).map(Items)
    }
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case", expecting = "an object with a `type`")]
pub enum TextPart {
    #[serde(alias = "input_text", alias = "output_text")]
    #[serde(alias = "reasoning_text", alias = "summary_text")]
    Text { text: String },
}

impl From<String> for TextPart {
    fn from(text: String) -> TextPart {
        TextPart::Text { text }
    }
}

/// Where no image can be.
pub type Texts = Option<Items<TextPart>>;

pub fn texts(content: Texts) -> impl Iterator<Item = String> {
    content.into_iter().flat_map(|parts| parts.0).map(|TextPart::Text { text }| text)
}

/// The last message decides what other servers have these switches for. They may only agree.
pub fn check_ending(json: &Value, chat: &Chat) -> Result<(), Failure> {
    let continues = chat.is_continued();
    for (name, fact) in
        [("add_generation_prompt", !continues), ("continue_final_message", continues)]
    {
        if !json[name].is_null() && json[name] != fact {
            return Err(Failure::invalid(format!(
                "`{name}` must be {fact} here: a reply continues the last message if, and only \
                 if, that is the assistant's and calls no tool"
            )));
        }
    }
    Ok(())
}

#[derive(Deserialize)]
#[serde(expecting = "an object with a `name`")]
pub struct Function {
    pub name: String,
    description: Option<String>,
    /// `arguments` is TGI's name for it, and `input_schema` Anthropic's.
    #[serde(alias = "arguments", alias = "input_schema")]
    parameters: Option<Map<String, Value>>,
    strict: Option<bool>,
}

impl From<Function> for Tool {
    fn from(Function { name, description, parameters, strict }: Function) -> Tool {
        Tool {
            name,
            description: description.unwrap_or_default(),
            parameters: parameters.unwrap_or_default(),
            strict: strict.unwrap_or_default(),
        }
    }
}

/// How hard to think. Only a template that reads `reasoning_effort` tells one degree from another.
#[derive(Clone, Copy, Deserialize, serde::Serialize, PartialEq)]
#[serde(rename_all = "lowercase")]
pub enum Effort {
    None,
    Minimal,
    Low,
    Medium,
    High,
    Xhigh,
    Max,
}

impl Effort {
    /// Yields to what `chat` says already.
    pub fn apply(self, chat: &mut Chat) {
        if *chat.think.get_or_insert(self != Effort::None) {
            chat.variables.entry("reasoning_effort").or_insert(json!(self));
        }
    }
}
