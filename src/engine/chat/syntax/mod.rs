//! How models spell their reasoning and their calls. Prompts, grammars and parsers all read this.

mod table;

pub use table::{HERMES, SYNTAXES, THINKING};

use super::Call;
use crate::engine::template::dumps;
use serde_json::Value;

/// The markers around reasoning.
#[derive(Debug, PartialEq, Eq)]
pub struct Thinking {
    pub open: &'static str,
    pub close: &'static str,
    /// Present if reasoning is one of several messages that make up a reply.
    pub channels: Option<Channels>,
}

/// Text comes in messages `open CHANNEL body TEXT`, with `next` before any that follows.
#[derive(Debug, PartialEq, Eq)]
pub struct Channels {
    pub open: &'static str,
    pub body: &'static str,
    pub next: &'static str,
    /// The channel of the answer.
    pub answer: &'static str,
    /// That of what is said before a call.
    pub aside: &'static str,
}

/// Calls are `marker before_name NAME after_name ARGUMENTS (between NAME after_name ARGUMENTS)* end`.
#[derive(Debug, PartialEq, Eq)]
pub struct Syntax {
    /// Tells calls from text.
    pub marker: &'static str,
    /// Whether the marker counts only at the start of a message, since text may well hold it.
    pub anchored: bool,
    pub before_name: &'static str,
    pub after_name: &'static str,
    pub arguments: Arguments,
    /// `None` if a reply has one call at most.
    pub between: Option<&'static str>,
    pub end: &'static str,
    /// What models also write. It differs only in what comes before the arguments.
    pub also: Option<&'static Syntax>,
    pub ids: Ids,
    /// Whether templates have a place for text before calls. If not, it goes back as reasoning.
    pub keeps_text: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Arguments {
    Json,
    Tagged(Tags),
    /// JSON without spaces, whose keys are bare and sorted, and whose strings are raw.
    Bare {
        quote: &'static str,
    },
}

/// Arguments are `(key NAME (before_text TEXT | before_json JSON) after_value)* end`.
#[derive(Debug, PartialEq, Eq)]
pub struct Tags {
    pub key: &'static str,
    pub before_text: &'static str,
    /// Where this is the same, only the schema tells text from JSON.
    pub before_json: &'static str,
    pub after_value: &'static str,
    pub end: &'static str,
}

/// What templates want the ids of earlier calls to be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ids {
    Any,
    /// Nine letters or digits.
    Nine,
    /// `functions.NAME:N`, where `N` counts a conversation's calls. A name is followed by `:N` too.
    Counted,
}

impl Syntax {
    /// This, and what models also write.
    pub fn forms(&'static self) -> impl Iterator<Item = &'static Syntax> + Clone {
        std::iter::successors(Some(self), |form| form.also)
    }

    /// Every fixed text of a call.
    pub fn texts(&self) -> impl Iterator<Item = &'static str> {
        let inner = match self.arguments {
            Arguments::Json => vec![],
            Arguments::Tagged(Tags { key, before_text, before_json, after_value, end }) => {
                vec![key, before_text, before_json, after_value, end]
            }
            Arguments::Bare { quote } => vec![quote],
        };
        [self.marker, self.before_name, self.after_name, self.end].into_iter().chain(inner)
    }

    /// A conversation's first call, up to its arguments.
    pub fn head(&self, name: &str) -> String {
        [self.marker, self.before_name, &self.name(name, 0)].concat()
    }

    /// Calls as the model would write them, after so many `earlier` ones.
    pub fn write(&self, calls: &[Call], earlier: usize) -> String {
        let calls = calls.iter().zip(earlier..).map(|(call, number)| {
            self.name(&call.name, number) + &self.arguments.write(&call.arguments)
        });
        let calls = Vec::from_iter(calls).join(self.between.unwrap_or_default());
        [self.marker, self.before_name, &calls, self.end].concat()
    }

    fn name(&self, name: &str, number: usize) -> String {
        match self.ids {
            Ids::Counted => format!("{name}:{number}{}", self.after_name),
            Ids::Any | Ids::Nine => [name, self.after_name].concat(),
        }
    }
}

impl Arguments {
    /// What they begin with, unless there are none.
    pub fn start(&self) -> &'static str {
        match self {
            Arguments::Json | Arguments::Bare { .. } => "{",
            Arguments::Tagged(tags) => tags.key,
        }
    }

    pub fn write(&self, value: &Value) -> String {
        match (self, value) {
            (Arguments::Tagged(tags), _) => {
                let tagged = value.as_object().into_iter().flatten().map(|(key, value)| {
                    let value = match value {
                        Value::String(text) => [tags.before_text, text].concat(),
                        _ => [tags.before_json, &dumps(value)].concat(),
                    };
                    [tags.key, key, &value, tags.after_value].concat()
                });
                String::from_iter(tagged) + tags.end
            }
            (Arguments::Bare { quote }, Value::String(text)) => [quote, &**text, quote].concat(),
            (Arguments::Bare { .. }, Value::Array(items)) => {
                format!("[{}]", Vec::from_iter(items.iter().map(|item| self.write(item))).join(","))
            }
            (Arguments::Bare { .. }, Value::Object(_)) => {
                let fields = sorted(value).map(|(key, item)| format!("{key}:{}", self.write(item)));
                format!("{{{}}}", Vec::from_iter(fields).join(","))
            }
            _ => dumps(value),
        }
    }
}

impl Ids {
    /// The id for a call that has so many `earlier` ones.
    pub fn of(self, call: &Call, earlier: usize) -> String {
        match self {
            Ids::Any => call.id.clone(),
            Ids::Nine => blake3::hash(call.id.as_bytes()).to_hex()[..9].to_owned(),
            Ids::Counted => format!("functions.{}:{earlier}", call.name),
        }
    }
}

/// An object's fields, in the order of Jinja's `dictsort`.
pub fn sorted(object: &Value) -> impl DoubleEndedIterator<Item = (&String, &Value)> {
    let mut fields = Vec::from_iter(object.as_object().into_iter().flatten());
    fields.sort_by_cached_key(|(key, _)| key.to_lowercase());
    fields.into_iter()
}

/// Whether a tagged argument with this schema is written as text.
pub fn is_text(schema: &Value) -> bool {
    let among = |keyword| schema[keyword].as_array().into_iter().flatten();
    schema["type"] == "string"
        || among("type").any(|kind| kind == "string")
        || among("anyOf").any(|branch| branch["type"] == "string")
        || among("enum").next().is_some() && among("enum").all(Value::is_string)
}
