//! Chat templates, rendered as `transformers` renders them.

mod sandbox;
mod tojson;

pub use sandbox::{SANDBOX_COMMAND, Sandbox, run_sandbox};
pub use tojson::dumps;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Serde, Value};
use minijinja::{Environment, Error, ErrorKind};
use regex::Regex;

const NAME: &str = "chat template";
/// Instructions for one rendering: enough for thousands of messages, and spent within a second.
const FUEL: u64 = 10_000_000;

pub struct Jinja(Environment<'static>);

impl Jinja {
    pub fn new(source: &str, bos: Option<&str>, eos: Option<&str>) -> Result<Jinja, Error> {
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
        Ok(Jinja(jinja))
    }

    pub fn render(&self, context: &serde_json::Value) -> Result<String, Error> {
        self.0.get_template(NAME)?.render(Serde(context))
    }
}

fn failure(cause: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, cause.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    fn render(source: &str) -> Result<String, Error> {
        Jinja::new(source, Some("<s>"), None)?.render(&json!({
            "messages": [{"role": "user", "content": " Hi "}],
            "add_generation_prompt": true,
            "extra": {"b": [1, 2.5, "é<\n"], "a": {}},
        }))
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
            ("{{ extra | string }}", r"{'b': [1, 2.5, 'é<\n'], 'a': {}}"),
            ("{{ 'é\u{FDD0}' | tojson(ensure_ascii=true) }}", "\"\\u00e9\u{FDD0}\""),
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
            assert_eq!(render(source).unwrap(), expected, "{source}");
        }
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
            let error = render(source).unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }
}
