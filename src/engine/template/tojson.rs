//! `tojson` as Python's `json.dumps`, whose spacing models were trained on.

use super::failure;
use crate::engine::tokenizer::CUT;
use minijinja::Error;
use minijinja::value::{Kwargs, Value};
use serde_json::Value as Json;

pub fn filter(value: &Value, options: Kwargs) -> Result<String, Error> {
    let flag = |name| options.get::<Option<bool>>(name).map(Option::unwrap_or_default);
    let (ensure_ascii, sort_keys) = (flag("ensure_ascii")?, flag("sort_keys")?);
    let indent: Option<usize> = options.get("indent")?;
    let [comma, colon] = match options.get::<Option<Vec<String>>>("separators")? {
        Some(given) => given.try_into().or(Err(failure("`separators` must be a pair")))?,
        None => [if indent.is_some() { "," } else { ", " }, ": "].map(String::from),
    };
    options.assert_all_used()?;

    let mut json = serde_json::to_value(value).map_err(failure)?;
    if sort_keys {
        json.sort_all_objects();
    }
    let text = Layout { indent, comma, colon }.write(&json, 0);
    // A cut is no part of the text, and must reach the tokenizer as it is.
    let escape = |part: &str| String::from_iter(part.encode_utf16().map(ascii));
    Ok(if ensure_ascii { Vec::from_iter(text.split(CUT).map(escape)).join(CUT) } else { text })
}

/// With the default options.
pub fn dumps(json: &Json) -> String {
    Layout { indent: None, comma: ", ".into(), colon: ": ".into() }.write(json, 0)
}

struct Layout {
    indent: Option<usize>,
    comma: String,
    colon: String,
}

impl Layout {
    fn write(&self, json: &Json, depth: usize) -> String {
        let child = |item| self.write(item, depth + 1);
        let (open, items, close): (_, Vec<_>, _) = match json {
            Json::Array(items) if !items.is_empty() => {
                ('[', items.iter().map(child).collect(), ']')
            }
            Json::Object(fields) if !fields.is_empty() => {
                let fields = fields.iter().map(|(key, item)| {
                    format!("{}{}{}", Json::from(key.as_str()), self.colon, child(item))
                });
                ('{', fields.collect(), '}')
            }
            leaf => return leaf.to_string(),
        };
        let [outer, inner] = [depth, depth + 1].map(|depth| {
            self.indent.map_or(String::new(), |width| format!("\n{}", " ".repeat(width * depth)))
        });
        format!("{open}{inner}{}{outer}{close}", items.join(&format!("{}{inner}", self.comma)))
    }
}

fn ascii(unit: u16) -> String {
    if unit < 0x7F { char::from(unit as u8).into() } else { format!("\\u{unit:04x}") }
}
