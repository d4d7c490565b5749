//! Splits a reply into reasoning, text and calls as it grows, however tokens cut it.

use super::layout::Layout;
use super::request::MAX_NAME_BYTES;
use super::syntax::{ARGUMENTS_END, KEY, Syntax, VALUE, VALUE_END, is_text};
use crate::backend::Token;
use serde_json::Value;
use std::mem::take;

/// From a marker to the first arguments.
const MAX_HEAD_BYTES: usize = MAX_NAME_BYTES + 128;

/// A stretch of a reply.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Part {
    pub section: Section,
    /// For a call, the JSON of its arguments.
    pub text: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Section {
    Reasoning,
    Answer,
    /// `index` counts the reply's calls, and `id` is unique among all.
    Call {
        index: usize,
        id: String,
        name: String,
    },
}

impl Part {
    /// Adds this to the last of `parts` if that is of the same section, or else after it.
    pub fn join(self, parts: &mut Vec<Part>) {
        match parts.last_mut() {
            Some(last) if last.section == self.section => last.text += &self.text,
            _ => parts.push(self),
        }
    }
}

/// The text of a reply that can neither reason nor call is passed on as it comes.
pub struct ReplyParser {
    layout: Layout,
    state: State,
    section: Section,
    calls: usize,
    reasoning_tokens: usize,
    /// What may be the start of a marker.
    unread: String,
    /// White space that is text only if more text follows. `None` while a section has no text.
    space: Option<String>,
    parts: Vec<Part>,
}

enum State {
    /// Before the answer.
    Start,
    Reasoning(&'static str),
    Answer,
    /// After this marker, or between calls.
    Name(&'static str),
    Json(Nesting),
    /// Between tagged arguments.
    Tags {
        first: bool,
    },
    Key(String),
    Value {
        is_text: bool,
    },
    AfterCall,
}

impl ReplyParser {
    pub(in crate::engine) fn new(layout: Layout) -> ReplyParser {
        let mut parser = ReplyParser {
            layout,
            state: State::Start,
            section: Section::Answer,
            calls: 0,
            reasoning_tokens: 0,
            unread: String::new(),
            space: Some(String::new()),
            parts: Vec::new(),
        };
        if parser.layout.is_thinking {
            parser.state = parser.begin_reasoning().unwrap_or(State::Start);
        }
        parser
    }

    /// What the reply grows by with its next `tokens`, in one part for each section. If they are
    /// the `last`, nothing is held back.
    pub fn parse(&mut self, tokens: &[Token], last: bool) -> Vec<Part> {
        for (index, token) in tokens.iter().enumerate() {
            self.reasoning_tokens += usize::from(self.section == Section::Reasoning);
            let special = self.layout.specials.iter().find(|(id, _)| *id == token.id);
            let text = take(&mut self.unread) + &token.text + special.map_or("", |(_, text)| text);
            let mut rest = text.as_str();
            while let Some(state) = self.read(&mut rest, last && index + 1 == tokens.len()) {
                self.state = state;
            }
            self.unread = rest.to_owned();
        }
        take(&mut self.parts)
    }

    /// How many calls have begun.
    pub fn calls(&self) -> usize {
        self.calls
    }

    pub fn reasoning_tokens(&self) -> usize {
        self.reasoning_tokens
    }

    /// Whether the reply so far ends with a call that is complete.
    pub fn has_called(&self) -> bool {
        matches!(self.state, State::AfterCall)
    }

    /// Takes from `rest` what belongs to this state. Returns the next, unless it needs more text.
    fn read(&mut self, rest: &mut &str, last: bool) -> Option<State> {
        let syntax = self.layout.syntax;
        match &mut self.state {
            State::Start => self.start(rest, last),
            State::Reasoning(close) => {
                let (text, closed) = until(rest, [*close], last);
                self.say(text);
                closed.map(|_| self.enter(Section::Answer, State::Start))
            }
            State::Answer => {
                let syntax = syntax.filter(|_| !self.layout.anchored);
                let (text, marker) =
                    until(rest, syntax.into_iter().flat_map(Syntax::markers), last);
                self.say(text);
                if syntax.is_none() || last && marker.is_none() {
                    let space = self.space.replace(String::new());
                    self.emit(&space.unwrap_or_default());
                }
                marker.map(State::Name)
            }
            &mut State::Name(marker) => self.name(syntax?, marker, rest, last),
            State::Json(nesting) => {
                let end = rest.bytes().position(|byte| nesting.ends_with(byte));
                let text;
                (text, *rest) = rest.split_at(end.map_or(rest.len(), |end| end + 1));
                self.emit(text);
                end.map(|_| State::AfterCall)
            }
            &mut State::Tags { first } => {
                if eat(rest, KEY) {
                    self.emit(if first { "" } else { ", " });
                    return Some(State::Key(String::new()));
                }
                eat(rest, ARGUMENTS_END).then_some(())?;
                self.emit("}");
                Some(State::AfterCall)
            }
            State::Key(key) => {
                let (text, found) = until(rest, [VALUE], false);
                *key += text;
                let key = found.map(|_| take(key))?;
                let is_text = self.schema(&key).is_none_or(is_text);
                self.emit(&format!("{}: {}", Value::from(key), if is_text { "\"" } else { "" }));
                Some(State::Value { is_text })
            }
            &mut State::Value { is_text } => {
                let (text, found) = until(rest, [VALUE_END], false);
                let quoted = Value::from(text).to_string();
                self.emit(if is_text {
                    &quoted[1..quoted.len() - usize::from(found.is_none())]
                } else {
                    text
                });
                found.and(Some(State::Tags { first: false }))
            }
            State::AfterCall => until(rest, syntax?.between, last).1.map(State::Name),
        }
    }

    fn start(&mut self, rest: &mut &str, last: bool) -> Option<State> {
        let Layout { thinking, syntax, .. } = self.layout;
        if thinking.is_none() && syntax.is_none() && self.space.is_some() {
            return Some(State::Answer);
        }
        let open = thinking.map(|thinking| thinking.open);
        let markers = syntax.into_iter().flat_map(Syntax::markers);
        let space;
        (space, *rest) = rest.split_at(rest.len() - rest.trim_start().len());
        self.say(space);
        if open.is_some_and(|open| eat(rest, open)) {
            self.begin_reasoning()
        } else if let Some(marker) = markers.clone().find(|marker| eat(rest, marker)) {
            Some(State::Name(marker))
        } else {
            let may_open = rest.is_empty() || markers.chain(open).any(|m| m.starts_with(*rest));
            (last || !may_open).then_some(State::Answer)
        }
    }

    fn begin_reasoning(&mut self) -> Option<State> {
        let thinking = self.layout.thinking.take()?;
        Some(self.enter(Section::Reasoning, State::Reasoning(thinking.close)))
    }

    /// What follows a marker is text after all, unless it names a tool.
    fn name(
        &mut self,
        syntax: &Syntax,
        marker: &str,
        rest: &mut &str,
        last: bool,
    ) -> Option<State> {
        let window = &rest[..rest.floor_char_boundary(MAX_HEAD_BYTES)];
        let head = window.split_once(syntax.after_name).map(|(head, _)| head);
        if head.is_none() && !last && window.len() == rest.len() {
            return None;
        }
        let lead = if self.calls == 0 { syntax.before_name.trim_start() } else { "" };
        let name = head.and_then(|head| head.trim_start().strip_prefix(lead));
        let is_tool = |name: &&str| self.layout.tools.callable().any(|tool| tool.name == *name);
        let Some((head, name)) = head.zip(name.filter(is_tool)) else {
            if self.calls > 0 {
                return Some(State::AfterCall);
            }
            self.say(marker);
            return Some(State::Answer);
        };
        *rest = &rest[head.len() + syntax.after_name.len()..];

        let id = format!("call_{:024x}", rand::random::<u128>() >> 32);
        self.section = Section::Call { index: self.calls, id, name: name.to_owned() };
        self.calls += 1;
        let (text, state) = match syntax.tagged {
            true => ("{", State::Tags { first: true }),
            false => ("", State::Json(Nesting::default())),
        };
        self.parts.push(Part { section: self.section.clone(), text: text.into() });
        Some(state)
    }

    /// That of an argument of the call that is being read.
    fn schema(&self, key: &str) -> Option<&Value> {
        let Section::Call { name, .. } = &self.section else { return None };
        let tool = self.layout.tools.callable().find(|tool| tool.name == *name)?;
        tool.parameters.get("properties")?.get(key)
    }

    fn enter(&mut self, section: Section, state: State) -> State {
        (self.section, self.space) = (section, None);
        state
    }

    /// Emits prose, but for the white space at the ends of its section.
    fn say(&mut self, text: &str) {
        let text = if self.space.is_none() { text.trim_start() } else { text };
        let words = text.trim_end();
        if !words.is_empty() {
            let space = self.space.replace(String::new());
            self.emit(&(space.unwrap_or_default() + words));
        }
        if let Some(space) = &mut self.space {
            *space += &text[words.len()..];
        }
    }

    fn emit(&mut self, text: &str) {
        if !text.is_empty() {
            Part { section: self.section.clone(), text: text.into() }.join(&mut self.parts);
        }
    }
}

fn eat(rest: &mut &str, marker: &str) -> bool {
    rest.strip_prefix(marker).map(|after| *rest = after).is_some()
}

/// Takes the text before the first of `markers`, and that marker. Leaves what may begin one.
fn until<'a>(
    rest: &mut &'a str,
    markers: impl IntoIterator<Item = &'static str> + Clone,
    last: bool,
) -> (&'a str, Option<&'static str>) {
    let text = take(rest);
    for (at, _) in text.char_indices() {
        *rest = &text[at..];
        let found = markers.clone().into_iter().find(|marker| eat(rest, marker));
        if found.is_some() || !last && markers.clone().into_iter().any(|m| m.starts_with(*rest)) {
            return (&text[..at], found);
        }
    }
    *rest = "";
    (text, None)
}

/// How deep a JSON object's text has got.
#[derive(Default)]
struct Nesting {
    depth: usize,
    in_string: bool,
    escaped: bool,
}

impl Nesting {
    fn ends_with(&mut self, byte: u8) -> bool {
        match byte {
            _ if self.escaped => self.escaped = false,
            b'\\' => self.escaped = true,
            b'"' => self.in_string = !self.in_string,
            b'{' if !self.in_string => self.depth += 1,
            b'}' if !self.in_string => {
                self.depth = self.depth.saturating_sub(1);
                return self.depth == 0;
            }
            _ => {}
        }
        false
    }
}

#[cfg(test)]
mod tests;
