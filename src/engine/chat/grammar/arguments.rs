//! The grammar of a call's arguments, where they are JSON or in tags.

use super::{Lark, Schemas};
use crate::decode::GrammarSource;
use crate::engine::chat::syntax::{Arguments, Tags, is_text};
use crate::engine::schema::close_object;
use crate::engine::{Invalid, Tool};
use serde_json::{Value, json};
use std::collections::HashSet;

/// What bare text is not held to.
const TEXT_KEYWORDS: [&str; 5] = ["pattern", "format", "minLength", "maxLength", "const"];

impl Lark<'_> {
    pub(super) fn arguments(&mut self, tool: &Tool, form: &Arguments) -> Result<String, Invalid> {
        let mut schema = tool.parameters.clone();
        schema.insert("type".into(), "object".into());
        if tool.parameters.is_empty() {
            schema.insert("properties".into(), json!({}));
        }
        close_object(&mut schema);
        match form {
            Arguments::Json => Ok(self.json(tool, schema.into(), json!({"type": "object"}))),
            Arguments::Tagged(tags) => self.tagged(tool, &schema.into(), tags),
            Arguments::Bare { quote } => self.bare(tool, &schema.into(), quote),
        }
    }

    fn tagged(&mut self, tool: &Tool, schema: &Value, tags: &Tags) -> Result<String, Invalid> {
        let (mut arguments, required) = (String::new(), required(schema));
        for (key, schema) in schema["properties"].as_object().into_iter().flatten() {
            // A reference would point outside of this one argument's schema.
            let refers = schema.to_string().contains("\"$ref\"");
            let is_loose = is_text(schema) && TEXT_KEYWORDS.iter().any(|k| !schema[k].is_null());
            if tool.strict && (refers || is_loose) {
                return Err(too_strict(key));
            }
            let words = schema["enum"].as_array().into_iter().flatten().filter_map(Value::as_str);
            let words = words.map(|word| self.literal(&[word, tags.after_value].concat()));
            let words = Vec::from_iter(words);
            let (before, value) = if !is_text(schema) {
                let schema = if refers { json!({}) } else { schema.clone() };
                let json = self.json(tool, schema, json!({}));
                (tags.before_json, format!("{json} {}", self.literal(tags.after_value)))
            } else if words.is_empty() {
                (tags.before_text, self.through("TEXT", tags.after_value))
            } else {
                (tags.before_text, format!("({})", words.join(" | ")))
            };
            let times = if required.contains(key.as_str()) { "" } else { "?" };
            let key = self.literal(&[tags.key, key, before].concat());
            arguments += &format!("({key} {value}){times} ");
        }
        Ok(arguments + &self.literal(tags.end))
    }

    /// JSON of this `schema`, or of the `loose` one if schemas are skipped.
    pub(super) fn json(&mut self, tool: &Tool, schema: Value, loose: Value) -> String {
        self.part(match (tool.strict, self.schemas) {
            (true, _) => GrammarSource::JsonSchema(schema),
            (false, Schemas::Enforced) => GrammarSource::LenientJsonSchema(schema),
            (false, Schemas::Skipped) => GrammarSource::JsonSchema(loose),
        })
    }
}

pub fn required(schema: &Value) -> HashSet<&str> {
    schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str).collect()
}

pub fn too_strict(what: &str) -> Invalid {
    Invalid::Tools(format!("this model's syntax cannot enforce `{what}` in a `strict` tool"))
}
