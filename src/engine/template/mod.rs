//! Chat templates, rendered as `transformers` renders them.

mod tojson;

use super::Chat;
use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Serde, Value};
use minijinja::{Environment, Error, ErrorKind};
use regex::Regex;
use serde_json::json;

const NAME: &str = "chat template";
/// Instructions for one rendering: enough for thousands of messages, and spent within a second.
const FUEL: u64 = 10_000_000;
/// Follows a message that the reply continues, to find its end in what the template makes of it.
const CONTINUE_HERE: char = '\u{FDD1}';

pub struct ChatTemplate(Environment<'static>);

impl ChatTemplate {
    pub fn new(source: &str, bos: Option<&str>, eos: Option<&str>) -> Result<ChatTemplate, Error> {
        let mut jinja = Environment::new();
        jinja.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        jinja.set_fuel(Some(FUEL));
        jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        jinja.add_filter("tojson", tojson::filter);
        jinja.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
        jinja.add_function("raise_exception", |message: &str| Err::<(), _>(failure(message)));
        jinja.add_function("strftime_now", |format: &str| {
            jiff::fmt::strtime::format(format, &jiff::ZonedDateTime::now()).map_err(failure)
        });
        for (name, token) in [("bos_token", bos), ("eos_token", eos)] {
            jinja.add_global(name, token.map_or(Value::UNDEFINED, Value::from));
        }
        for unused in ["tools", "documents"] {
            jinja.add_global(unused, ());
        }

        // These tags mark the assistant's text for training, and render only what they hold.
        let generation = Regex::new(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})");
        let source = generation.expect("a valid pattern").replace_all(source, "${1}with${2}");
        jinja.add_template_owned(NAME, source.replace("\r\n", "\n"))?;
        Ok(ChatTemplate(jinja))
    }

    /// The prompt for the next reply. Every string of the caller's goes through `shield`.
    pub fn render(&self, chat: Chat, shield: &impl Fn(&str) -> String) -> Result<String, Error> {
        let Chat { mut messages, mut variables } = chat;
        let unfinished = messages.last_mut().filter(|last| last.role == "assistant");
        let continues = unfinished.is_some();
        if let Some(message) = unfinished {
            // A space at the end belongs to the next token.
            message.content = format!("{}{CONTINUE_HERE}", message.content.trim_end());
        }
        variables.insert("messages".into(), json!(messages));
        variables.insert("add_generation_prompt".into(), json!(!continues));

        let context = map_strings(variables.into(), shield);
        let mut text = self.0.get_template(NAME)?.render(Serde(&context))?;
        if continues {
            let end = text.rfind(CONTINUE_HERE);
            text.truncate(end.ok_or_else(|| failure("it drops the last message"))?);
        }
        Ok(text)
    }
}

fn map_strings(value: serde_json::Value, change: &impl Fn(&str) -> String) -> serde_json::Value {
    use serde_json::Value::{Array, Object, String};
    match value {
        String(text) => String(change(&text)),
        Array(items) => items.into_iter().map(|item| map_strings(item, change)).collect(),
        Object(fields) => fields
            .into_iter()
            .map(|(key, item)| (change(&key), map_strings(item, change)))
            .collect(),
        other => other,
    }
}

fn failure(cause: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, cause.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::Message;

    fn render(source: &str, turns: &[(&str, &str)]) -> Result<String, Error> {
        let messages = turns.iter().map(|&(role, text)| Message::new(role, text)).collect();
        let variables = json!({"extra": {"b": [1, 2.5, "é<\n"], "a": {}}});
        let chat = Chat { messages, variables: variables.as_object().unwrap().clone() };
        ChatTemplate::new(source, Some("<s>"), None)?.render(chat, &str::to_owned)
    }

    #[test]
    fn the_dialect_is_that_of_transformers() {
        for (source, expected) in [
            ("  {% if true %}\r\na\r\n  {% endif %}\nb\n", "a\nb"),
            ("{{ bos_token }}{{ eos_token }}{{ add_generation_prompt }}", "<s>True"),
            ("{{ tools is none }} {{ tools is iterable }}", "True False"),
            ("{{ messages[0].content.strip().split('i')[0] }}", "H"),
            ("a {%- generation %}\nb{% endgeneration -%} c", "abc"),
            ("{% for n in [1, 2] %}{{ n }}{% break %}{% endfor %}", "1"),
            ("{{ strftime_now('%Y') | int > 2000 }}", "True"),
            ("{{ extra | tojson }}", r#"{"b": [1, 2.5, "é<\n"], "a": {}}"#),
            (
                "{{ extra | tojson(ensure_ascii=true, sort_keys=true, separators=(',', ':')) }}",
                r#"{"a":{},"b":[1,2.5,"\u00e9<\n"]}"#,
            ),
            (
                "{{ {'a': [1], 'b': []} | tojson(indent=1) }}",
                "{\n \"a\": [\n  1\n ],\n \"b\": []\n}",
            ),
        ] {
            assert_eq!(render(source, &[("user", " Hi ")]).unwrap(), expected, "{source}");
        }
    }

    #[test]
    fn a_last_message_of_the_assistant_is_left_open() {
        let source = "{% for m in messages %}<{{ m.role }}>{{ m.content | trim }}<end>{% endfor %}";
        let text = render(source, &[("user", "end"), ("assistant", "end ")]).unwrap();
        assert_eq!(text, "<user>end<end><assistant>end");
    }

    #[test]
    fn a_template_that_fails_says_why() {
        for (source, cause) in [
            ("{% if %}", "syntax error"),
            ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
            (
                "{% for a in range(9999) %}{% for b in range(9999) %}{{ '' }}{% endfor %}{% endfor %}",
                "fuel",
            ),
            ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ] {
            let error = render(source, &[("user", "Hi")]).unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }
}
