//! TGI's `grammar` and OpenAI's `response_format`. Each is accepted in the place of the other.

use super::failure::Failure;
use crate::decode::GrammarSource;
use crate::engine::close_objects;
use serde::{Deserialize, Deserializer, de};
use serde_json::Value;

#[derive(Clone, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case", expecting = "an object with a `type`")]
pub enum Format {
    Text,
    Regex {
        value: String,
    },
    Gbnf {
        value: String,
    },
    #[serde(alias = "json")]
    JsonObject {
        #[serde(alias = "schema")]
        value: Option<Value>,
    },
    JsonSchema {
        json_schema: Option<Named>,
        /// Where TGI has it.
        value: Option<Named>,
        /// Where Responses and Messages have it.
        schema: Option<Value>,
    },
}

#[derive(Clone, Deserialize)]
#[serde(expecting = "an object with a `schema`")]
pub struct Named {
    schema: Value,
}

/// Reads a `grammar`. At llama-server that is a string of GBNF, which is empty for none.
pub fn or_gbnf<'de, D: Deserializer<'de>>(field: D) -> Result<Option<Format>, D::Error> {
    match Value::deserialize(field)? {
        Value::String(value) => Ok((!value.is_empty()).then_some(Format::Gbnf { value })),
        format => Option::deserialize(format).map_err(de::Error::custom),
    }
}

impl Format {
    /// Sets the `grammar` of a request that may have one already.
    pub fn apply(self, grammar: &mut Option<GrammarSource>) -> Result<(), Failure> {
        match self.grammar()?.and_then(|new| grammar.replace(new)) {
            Some(_) => Err(Failure::invalid("a reply may have a `grammar` or a format, not both")),
            None => Ok(()),
        }
    }

    pub fn grammar(self) -> Result<Option<GrammarSource>, Failure> {
        let is_tgis =
            matches!(self, Format::JsonObject { .. } | Format::JsonSchema { value: Some(_), .. });
        let schema = match self {
            Format::Text => return Ok(None),
            Format::Regex { value } => return Ok(Some(GrammarSource::Regex(value))),
            Format::Gbnf { value } => return Ok(Some(GrammarSource::Gbnf(value))),
            Format::JsonObject { value: None } => return Ok(Some(GrammarSource::any_object())),
            Format::JsonObject { value: Some(schema) } => schema,
            Format::JsonSchema { json_schema, value, schema } => {
                let schema = value.or(json_schema).map(|named| named.schema).or(schema);
                schema.ok_or_else(|| Failure::invalid("`json_schema` has no `schema`"))?
            }
        };
        let invalid = |cause| Failure::invalid(format!("grammar is not valid: {cause}"));
        let mut schema = match schema {
            Value::String(text) => {
                serde_json::from_str(&text).map_err(|e| invalid(e.to_string()))?
            }
            schema => schema,
        };
        if !schema.is_object() {
            return Err(invalid("a schema must be a JSON object".into()));
        }
        // TGI allows no key that is not listed. OpenAI's users say so when they mean it.
        if is_tgis {
            close_objects(&mut schema);
        }
        Ok(Some(GrammarSource::JsonSchema(schema)))
    }
}
