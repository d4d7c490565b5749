//! The grammar of [bare](Arguments::Bare) arguments. llguidance compiles schemas only for JSON, so
//! it is left the numbers, and their structure is compiled here.

use super::arguments::{required, too_strict};
use super::{Lark, Schemas};
use crate::engine::chat::syntax::{Arguments, sorted};
use crate::engine::{Invalid, Tool};
use serde_json::{Value, json};
use std::slice;

/// The parser takes these for structure.
const NOT_IN_KEYS: [char; 6] = [',', '{', '}', '[', ']', '<'];
const ANY_KEY: &str = r"/[^,{}\[\]<:\s][^,{}\[\]<:\n]{0,127}:/";
const ANY_NUMBER: &str = r"/-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?/";
/// Templates print it as Python does.
const NULL: &str = r#""null" | "None""#;
const KINDS: [&str; 7] = ["object", "array", "string", "number", "integer", "boolean", "null"];
/// What a strict schema may have, unless it is a number's.
const KEYWORDS: [&str; 13] = [
    "type",
    "enum",
    "const",
    "anyOf",
    "items",
    "properties",
    "required",
    "additionalProperties",
    "title",
    "description",
    "default",
    "examples",
    "$schema",
];

struct Bare<'a, 'b> {
    lark: &'a mut Lark<'b>,
    tool: &'a Tool,
    quote: &'static str,
}

impl Lark<'_> {
    pub(super) fn bare(
        &mut self,
        tool: &Tool,
        schema: &Value,
        quote: &'static str,
    ) -> Result<String, Invalid> {
        if !self.rules.iter().any(|rule| rule.starts_with("any:")) {
            let (open, rest) = (self.literal(quote), self.through("TEXT", quote));
            self.rules.push(format!(
                "any: any_object | \"[\" {} \"]\" | any_text | {ANY_NUMBER} | \"true\" | \"false\" \
                 | {NULL}\nany_object: \"{{\" {} \"}}\"\nany_text: {open} {rest}\n",
                list("any"),
                list(&format!("{ANY_KEY} any")),
            ));
        }
        if self.schemas == Schemas::Skipped && !tool.strict {
            return Ok("any_object".into());
        }
        let mut bare = Bare { lark: self, tool, quote };
        bare.check(schema)?;
        bare.object(schema)
    }
}

impl Bare<'_, '_> {
    fn value(&mut self, schema: &Value) -> Result<String, Invalid> {
        let listed = |keyword| schema.get(keyword).and_then(Value::as_array).map(Vec::as_slice);
        let kinds = listed("type").or(schema.get("type").map(slice::from_ref)).unwrap_or_default();
        let kinds = Vec::from_iter(KINDS.into_iter().filter(|kind| kinds.contains(&json!(kind))));
        if !matches!(kinds[..], ["number" | "integer"] | ["number" | "integer", "null"]) {
            self.check(schema)?;
        }
        let choices =
            match (schema.get("const").map(slice::from_ref).or(listed("enum")), listed("anyOf")) {
                (Some(values), _) => values.iter().map(|value| self.constant(value)).collect(),
                (_, Some(schemas)) => {
                    schemas.iter().map(|one| self.value(one)).collect::<Result<_, _>>()?
                }
                _ => kinds
                    .iter()
                    .map(|kind| self.of_kind(kind, schema))
                    .collect::<Result<Vec<_>, _>>()?,
            };
        Ok(if choices.is_empty() { "any".into() } else { self.lark.rule("", &choices.join(" | ")) })
    }

    fn of_kind(&mut self, kind: &str, schema: &Value) -> Result<String, Invalid> {
        Ok(match kind {
            "object" => self.object(schema)?,
            "array" => format!("\"[\" {} \"]\"", list(&self.value(&schema["items"])?)),
            "string" => "any_text".into(),
            "boolean" => "\"true\" | \"false\"".into(),
            "null" => NULL.into(),
            _ => {
                // A copy of the inner schemas at every level would multiply the request's size.
                let own = schema.as_object().into_iter().flatten();
                let own = own.filter(|(key, _)| !["properties", "items"].contains(&key.as_str()));
                let mut number = Value::from_iter(own.map(|(key, value)| (key, value.clone())));
                number["type"] = kind.into();
                self.lark.json(self.tool, number, json!({"type": kind}))
            }
        })
    }

    fn object(&mut self, schema: &Value) -> Result<String, Invalid> {
        let (properties, required) = (&schema["properties"], required(schema));
        let others = &schema["additionalProperties"];
        let is_odd = |key: &str| key.contains(NOT_IN_KEYS);
        let lists_all = properties.is_object()
            && required.iter().all(|key| properties.get(key).is_some())
            && (others.is_null() || others == false);
        if !lists_all || sorted(properties).any(|(key, _)| is_odd(key)) {
            let says_more = properties.is_object() || !required.is_empty() || others.is_object();
            return match self.tool.strict && says_more {
                true => Err(too_strict("properties")),
                false => Ok("any_object".into()),
            };
        }
        // From the last property back: what may come first, and what may follow another.
        let (mut first, mut later) = (String::from("\"}\""), String::from("\"}\""));
        for (key, schema) in sorted(properties).rev() {
            let field =
                format!("{} {}", self.lark.literal(&format!("{key}:")), self.value(schema)?);
            let (or_first, times) = match required.contains(key.as_str()) {
                true => (String::new(), ""),
                false => (format!(" | {first}"), "?"),
            };
            first = self.lark.rule("", &format!("{field} {later}{or_first}"));
            later = self.lark.rule("", &format!("(\",\" {field}){times} {later}"));
        }
        Ok(format!("\"{{\" {first}"))
    }

    fn constant(&self, value: &Value) -> String {
        let text = Arguments::Bare { quote: self.quote }.write(value);
        // The lexer never goes back, so the quote must not commit it to this string.
        match text.strip_prefix(self.quote) {
            Some(rest) => format!("{} {}", self.lark.literal(self.quote), self.lark.literal(rest)),
            None => self.lark.literal(&text),
        }
    }

    fn check(&self, schema: &Value) -> Result<(), Invalid> {
        let mut keywords = schema.as_object().into_iter().flat_map(|schema| schema.keys());
        let unknown = keywords.find(|keyword| !KEYWORDS.contains(&keyword.as_str()));
        unknown.filter(|_| self.tool.strict).map_or(Ok(()), |keyword| Err(too_strict(keyword)))
    }
}

fn list(item: &str) -> String {
    format!("({item} (\",\" {item})*)?")
}
