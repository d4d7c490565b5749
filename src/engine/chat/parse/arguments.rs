//! A call's arguments as JSON, piece by piece, whatever the model writes them in.

use super::{eat, until};
use crate::engine::Tool;
use crate::engine::chat::syntax::{Arguments, Tags, is_text};
use serde_json::Value;
use std::mem::take;

/// How far one call's arguments have been read.
#[derive(Default)]
pub struct Reader {
    /// Of objects and arrays.
    depth: usize,
    place: Place,
    /// A key or a scalar, as far as it has come.
    word: String,
    has_any: bool,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Place {
    #[default]
    Outside,
    Key,
    Text,
    /// After a backslash in text.
    Escape,
    Json,
}

impl Reader {
    /// Moves what it can from `rest` to `json`. Returns `None` while the arguments go on.
    pub fn read(
        &mut self,
        form: &Arguments,
        tool: &Tool,
        rest: &mut &str,
        json: &mut String,
    ) -> Option<()> {
        match form {
            Arguments::Json => {
                let end = rest.bytes().position(|byte| self.ends_with(byte));
                let text;
                (text, *rest) = rest.split_at(end.map_or(rest.len(), |end| end + 1));
                *json += text;
                end.map(drop)
            }
            Arguments::Tagged(tags) => self.tagged(tags, tool, rest, json),
            Arguments::Bare { quote } => self.bare(quote, rest, json),
        }
    }

    fn ends_with(&mut self, byte: u8) -> bool {
        match (self.place, byte) {
            (Place::Escape, _) | (Place::Outside, b'"') => self.place = Place::Text,
            (Place::Text, b'\\') => self.place = Place::Escape,
            (Place::Text, b'"') => self.place = Place::Outside,
            (Place::Outside, b'{') => self.depth += 1,
            (Place::Outside, b'}') => return self.close(),
            _ => {}
        }
        false
    }

    fn tagged(
        &mut self,
        tags: &Tags,
        tool: &Tool,
        rest: &mut &str,
        json: &mut String,
    ) -> Option<()> {
        loop {
            self.place = match self.place {
                Place::Outside if eat(rest, tags.key) => Place::Key,
                Place::Outside => {
                    eat(rest, tags.end).then_some(())?;
                    *json += if self.has_any { "}" } else { "{}" };
                    return Some(());
                }
                Place::Key => {
                    let (text, before) = until(rest, [tags.before_text, tags.before_json], false);
                    self.word += text;
                    let (before, key) = (before?, take(&mut self.word));
                    let schema = tool.parameters.get("properties").and_then(|all| all.get(&key));
                    let is_text = match tags.before_text == tags.before_json {
                        true => schema.is_none_or(is_text),
                        false => before == tags.before_text,
                    };
                    *json += if self.has_any { ", " } else { "{" };
                    *json += &format!("{}: {}", Value::from(key), if is_text { "\"" } else { "" });
                    self.has_any = true;
                    if is_text { Place::Text } else { Place::Json }
                }
                Place::Json => {
                    let (text, end) = until(rest, [tags.after_value], false);
                    *json += text;
                    end.and(Some(Place::Outside))?
                }
                Place::Text | Place::Escape => raw_text(rest, tags.after_value, json)?,
            };
        }
    }

    fn bare(&mut self, quote: &'static str, rest: &mut &str, json: &mut String) -> Option<()> {
        loop {
            if self.place == Place::Text {
                self.place = raw_text(rest, quote, json)?;
            }
            let (text, sign) = until(rest, [quote, ",", "{", "}", "[", "]"], false);
            self.word += text;
            let (sign, word) = (sign?, take(&mut self.word));
            // A key may hold a colon, and a scalar cannot.
            let scalar = word.rsplit_once(':').map_or(word.as_str(), |(key, scalar)| {
                *json += &format!("{}: ", Value::from(key));
                scalar
            });
            *json += if scalar == "None" { "null" } else { scalar };
            *json += if sign == quote { "\"" } else { sign };
            match sign {
                "," => *json += " ",
                "{" | "[" => self.depth += 1,
                "}" | "]" if self.close() => return Some(()),
                "}" | "]" => {}
                _ => self.place = Place::Text,
            }
        }
    }

    /// Leaves an object or array, and returns whether that was the outermost.
    fn close(&mut self) -> bool {
        self.depth = self.depth.saturating_sub(1);
        self.depth == 0
    }
}

/// Escapes the text up to `end`, and closes the string once that has come.
fn raw_text(rest: &mut &str, end: &'static str, json: &mut String) -> Option<Place> {
    let (text, end) = until(rest, [end], false);
    let quoted = Value::from(text).to_string();
    *json += &quoted[1..quoted.len() - usize::from(end.is_none())];
    end.and(Some(Place::Outside))
}
