//! The grammar of a reply that may reason or call tools, in llguidance's Lark.
//!
//! Reasoning and text are free. A marker is the end of a lazy lexeme, which wins over free text as
//! soon as it matches, so a reply is constrained only once the model has opened a call.

use super::layout::Layout;
use super::syntax::{ARGUMENTS_END, KEY, Syntax, VALUE, VALUE_END, is_text};
use super::{Tool, ToolChoice};
use crate::decode::GrammarSource;
use crate::engine::Invalid;
use crate::engine::schema::close_object;
use serde_json::{Value, json};
use std::collections::HashSet;

const TERMINALS: &str = "TEXT: /(?s:.*)/\nSPACE: /\\s*/\nGAP: /\\n{1,2}/\n";
/// What bare text is not held to.
const TEXT_KEYWORDS: [&str; 5] = ["pattern", "format", "minLength", "maxLength", "const"];

/// How far the schemas of tools that are not strict are enforced.
#[derive(Clone, Copy, PartialEq)]
pub enum Schemas {
    /// But for the keywords that cannot be.
    Enforced,
    Skipped,
}

impl Layout {
    /// `answer` is the caller's grammar for the text.
    pub fn grammar(
        &self,
        answer: Option<GrammarSource>,
        schemas: Schemas,
    ) -> Result<Option<GrammarSource>, Invalid> {
        if self.syntax.is_none() && (self.thinking.is_none() || answer.is_none()) {
            return Ok(answer);
        }
        let mut lark = Lark { layout: self, schemas, rules: Vec::new(), parts: Vec::new() };
        let start = lark.reply(answer)?;
        let rules = format!("start: {start}\n{}{TERMINALS}", lark.rules.concat());
        Ok(Some(GrammarSource::Lark { rules, parts: lark.parts }))
    }
}

/// Each method returns an expression, and adds the rules and parts that it names.
struct Lark<'a> {
    layout: &'a Layout,
    schemas: Schemas,
    rules: Vec<String>,
    parts: Vec<GrammarSource>,
}

impl Lark<'_> {
    fn reply(&mut self, answer: Option<GrammarSource>) -> Result<String, Invalid> {
        let Layout { thinking, is_thinking, syntax, anchored, tools, .. } = self.layout;
        let is_free = answer.is_none() && !tools.must_call();
        let mut bodies = Vec::new();
        if let Some(syntax) = syntax {
            let markers = syntax.markers().map(|marker| match is_free {
                true => self.through(if *anchored { "SPACE" } else { "TEXT" }, marker),
                false => self.literal(marker),
            });
            let markers = Vec::from_iter(markers).join(" | ");
            bodies.push(format!("({markers}) {}", self.calls(syntax)?));
        }
        if !tools.must_call() {
            if answer.is_some() && syntax.is_some_and(|syntax| syntax.anchored) {
                let cause = "this model's calls look like JSON, so `tools` rules out a format";
                return Err(Invalid::Tools(cause.into()));
            }
            bodies.push(answer.map_or("TEXT".into(), |answer| self.part(answer)));
        }

        let body = bodies.join(" | ");
        let Some(thinking) = thinking else { return Ok(body) };
        let (open, gap) = match is_free {
            true => (self.through("SPACE", thinking.open), ""),
            false => (self.literal(thinking.open), "GAP?"),
        };
        let rest = format!("{} {gap}", self.through("TEXT", thinking.close));
        Ok(if *is_thinking {
            format!("{rest} ({body})")
        } else {
            format!("({open} {rest})? ({body})")
        })
    }

    fn calls(&mut self, syntax: &Syntax) -> Result<String, Invalid> {
        let tools = &self.layout.tools;
        let mut each = Vec::new();
        for tool in tools.callable() {
            let arguments = if syntax.tagged { self.tagged(tool)? } else { self.object(tool) };
            let name = self.literal(&[&tool.name, syntax.after_name].concat());
            each.push(format!("{name} {arguments}"));
        }
        let call = self.rule("", &each.join(" | "));
        let is_single = tools.single || matches!(tools.choice, ToolChoice::Named(_));
        let between = syntax.between.filter(|_| !is_single);
        let more =
            between.map_or(String::new(), |text| format!("({} {call})*", self.literal(text)));
        Ok(format!(
            "{} {call} {more} {}",
            self.literal(syntax.before_name),
            self.literal(syntax.end)
        ))
    }

    fn object(&mut self, tool: &Tool) -> String {
        let mut schema = tool.parameters.clone();
        schema.insert("type".into(), "object".into());
        if tool.parameters.is_empty() {
            schema.insert("properties".into(), json!({}));
        }
        close_object(&mut schema);
        self.json(tool, schema.into(), json!({"type": "object"}))
    }

    fn tagged(&mut self, tool: &Tool) -> Result<String, Invalid> {
        let listed = |keyword| tool.parameters.get(keyword).unwrap_or(&Value::Null);
        let required = listed("required").as_array().into_iter().flatten();
        let required: HashSet<_> = required.filter_map(Value::as_str).collect();
        let (mut arguments, end) = (String::new(), quote(VALUE_END));
        for (key, schema) in listed("properties").as_object().into_iter().flatten() {
            // A reference would point outside of this one argument's schema.
            let refers = schema.to_string().contains("\"$ref\"");
            let is_loose = is_text(schema) && TEXT_KEYWORDS.iter().any(|k| !schema[k].is_null());
            if tool.strict && (refers || is_loose) {
                let cause = format!("this model's syntax cannot hold `{key}` to a `strict` schema");
                return Err(Invalid::Tools(cause));
            }
            let words = schema["enum"].as_array().into_iter().flatten().filter_map(Value::as_str);
            let words = Vec::from_iter(words.map(|word| quote(&[word, VALUE_END].concat())));
            let value = if !is_text(schema) {
                let schema = if refers { json!({}) } else { schema.clone() };
                format!("{} {end}", self.json(tool, schema, json!({})))
            } else if words.is_empty() {
                self.through("TEXT", VALUE_END)
            } else {
                format!("({})", words.join(" | "))
            };
            let times = if required.contains(key.as_str()) { "" } else { "?" };
            arguments += &format!("({} {value}){times} ", quote(&[KEY, key, VALUE].concat()));
        }
        Ok(arguments + &quote(ARGUMENTS_END))
    }

    fn json(&mut self, tool: &Tool, schema: Value, loose: Value) -> String {
        self.part(match (tool.strict, self.schemas) {
            (true, _) => GrammarSource::JsonSchema(schema),
            (false, Schemas::Enforced) => GrammarSource::LenientJsonSchema(schema),
            (false, Schemas::Skipped) => GrammarSource::JsonSchema(loose),
        })
    }

    /// The terminal `lead`, up to and with the first `marker`, be it a special token or spelled.
    fn through(&mut self, lead: &str, marker: &str) -> String {
        let spelled = self.rule("[lazy]", &format!("{lead} {}", quote(marker)));
        match self.layout.specials.iter().find(|(_, spelling)| spelling == marker) {
            Some((id, _)) => format!("({spelled} | {lead} <[{id}]>)"),
            None => spelled,
        }
    }

    fn literal(&self, text: &str) -> String {
        let split = self.layout.specials.iter().find_map(|(id, spelling)| {
            let (before, after) = text.split_once(spelling)?;
            Some(format!("{} <[{id}]> {}", self.literal(before), self.literal(after)))
        });
        split.unwrap_or_else(|| quote(text))
    }

    fn rule(&mut self, options: &str, body: &str) -> String {
        let name = format!("rule{}", self.rules.len());
        self.rules.push(format!("{name}{options}: {body}\n"));
        name
    }

    fn part(&mut self, part: GrammarSource) -> String {
        self.parts.push(part);
        format!("@part{}", self.parts.len() - 1)
    }
}

fn quote(text: &str) -> String {
    Value::from(text).to_string()
}
