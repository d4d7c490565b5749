//! A conversation, and the tools that its next reply may call.

use crate::engine::images::MARK;
use crate::engine::{Image, Invalid};
use serde_json::{Map, Value, json};
use std::collections::HashSet;
use std::num::NonZeroUsize;
use std::path::PathBuf;

pub(super) const MAX_NAME_BYTES: usize = 128;

#[derive(Clone, Debug, Default)]
pub struct Chat {
    pub messages: Vec<Message>,
    /// `None` continues the last message if that is the assistant's and calls no tool, and else
    /// opens a reply.
    pub ending: Option<Ending>,
    /// In place of the model's.
    pub template: Option<Template>,
    pub tools: Tools,
    /// Whether a model that can reason is to. `None` leaves that to its template.
    pub think: Option<bool>,
    /// The reasoning is closed after so many tokens, and the answer follows.
    pub think_budget: Option<NonZeroUsize>,
    /// More for the template.
    pub variables: Map<String, Value>,
}

/// Where a conversation's prompt stops.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// After the opening of a reply.
    Reply,
    /// After the last message.
    Closed,
    /// Inside the last message.
    Continued,
}

/// A chat template, in Jinja.
#[derive(Clone, Debug)]
pub struct Template {
    pub source: String,
    /// A program to render it in, such as the `tokenloom` binary, which answers
    /// [`SANDBOX_COMMAND`](crate::engine::SANDBOX_COMMAND). Without one it must be trusted: it can
    /// end this process.
    pub sandbox: Option<PathBuf>,
}

impl From<String> for Template {
    fn from(source: String) -> Template {
        Template { source, sandbox: None }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Message {
    pub role: String,
    pub content: String,
    /// [`add_image`](Message::add_image) marks the place of each in the content.
    pub images: Vec<Image>,
    pub name: Option<String>,
    /// What the assistant thought before it wrote this.
    pub reasoning: String,
    pub calls: Vec<Call>,
    /// The call that a `tool` message answers.
    pub call_id: Option<String>,
}

/// A call in an earlier reply.
#[derive(Clone, Debug)]
pub struct Call {
    pub id: String,
    pub name: String,
    pub arguments: Value,
}

#[derive(Clone, Debug, Default)]
pub struct Tools {
    pub offered: Vec<Tool>,
    pub choice: ToolChoice,
    /// Whether a reply is held to one call.
    pub single: bool,
}

#[derive(Clone, Debug)]
pub struct Tool {
    pub name: String,
    pub description: String,
    /// The JSON Schema of the arguments.
    pub parameters: Map<String, Value>,
    /// Whether a schema that cannot be enforced in full is refused.
    pub strict: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum ToolChoice {
    #[default]
    Auto,
    None,
    Required,
    /// One call, of this tool.
    Named(String),
}

impl Chat {
    /// The last message, which is a new one unless it has this role.
    pub fn turn(&mut self, role: &str) -> &mut Message {
        let open = self.messages.pop_if(|last| last.role == role);
        self.messages.push_mut(open.unwrap_or_else(|| Message::new(role, "")))
    }

    /// Whether the reply continues the last message, and opens no turn of its own.
    pub fn is_continued(&self) -> bool {
        let is_open = |last: &Message| last.role == "assistant" && last.calls.is_empty();
        let by_default = self.messages.last().is_some_and(is_open);
        self.ending.map_or(by_default, |ending| ending == Ending::Continued)
    }

    pub(super) fn opens_reply(&self) -> bool {
        !self.is_continued() && self.ending != Some(Ending::Closed)
    }
}

impl Message {
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Message {
        Message { role: role.into(), content: content.into(), ..Message::default() }
    }

    /// What a tool answered.
    pub fn result(call_id: String, content: String) -> Message {
        Message { call_id: Some(call_id), ..Message::new("tool", content) }
    }

    pub fn add_paragraph(&mut self, text: &str) {
        let is_at_image = self.content.ends_with(&*MARK) || text.starts_with(&*MARK);
        self.content
            .extend([if self.content.is_empty() || is_at_image { "" } else { "\n\n" }, text]);
    }

    /// Puts an image after the content so far.
    pub fn add_image(&mut self, image: Image) {
        self.content += &MARK;
        self.images.push(image);
    }
}

impl Call {
    /// Arguments that are not JSON, as those of a reply that was cut, stay a string.
    pub fn new(id: String, name: String, arguments: Value) -> Call {
        let arguments = match arguments {
            Value::Null => json!({}),
            Value::String(text) if text.is_empty() => json!({}),
            Value::String(text) => serde_json::from_str(&text).unwrap_or(text.into()),
            parsed => parsed,
        };
        Call { id, name, arguments }
    }
}

impl Tools {
    /// Those that the model is told of.
    pub fn shown(&self) -> &[Tool] {
        if self.choice == ToolChoice::None { &[] } else { &self.offered }
    }

    pub(super) fn callable(&self) -> impl Iterator<Item = &Tool> {
        self.shown().iter().filter(|tool| match &self.choice {
            ToolChoice::Named(name) => *name == tool.name,
            _ => true,
        })
    }

    pub(super) fn must_call(&self) -> bool {
        matches!(self.choice, ToolChoice::Required | ToolChoice::Named(_))
    }

    pub(super) fn check(&self) -> Result<(), Invalid> {
        let mut names = HashSet::new();
        for (index, Tool { name, parameters, .. }) in self.offered.iter().enumerate() {
            let is_plain = name.chars().all(|c| c.is_alphanumeric() || "_-.:/ ".contains(c));
            let fault = if !is_plain || !(1..=MAX_NAME_BYTES).contains(&name.len()) {
                "must have a name of 1 to 128 letters, digits, spaces and `_-.:/`"
            } else if !names.insert(name) {
                "has the name of an earlier tool"
            } else if parameters.get("type").is_some_and(|kind| kind != "object") {
                "must have a schema of type `object`"
            } else {
                continue;
            };
            return Err(Invalid::Tools(format!("`tools[{index}]` {fault}")));
        }
        if self.must_call() && self.callable().next().is_none() {
            return Err(Invalid::Tools("`tool_choice` needs a tool that is not in `tools`".into()));
        }
        Ok(())
    }
}
