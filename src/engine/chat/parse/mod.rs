//! Splits a reply into reasoning, text and calls as it grows, however tokens cut it.

mod arguments;

use super::layout::Layout;
use super::request::MAX_NAME_BYTES;
use super::syntax::{Ids, Syntax};
use crate::backend::Token;
use arguments::Reader;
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
    /// Before the answer, or between messages.
    Start,
    /// Until this marker.
    Reasoning(&'static str),
    /// In a message's header, which ends with this.
    Header(&'static str),
    Answer,
    /// After the marker of this form, or between calls.
    Name(&'static Syntax),
    /// With the tool's place among those that are offered.
    Arguments(&'static Syntax, usize, Reader),
    AfterCall(&'static Syntax),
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
        matches!(self.state, State::AfterCall(_))
    }

    /// Takes from `rest` what belongs to this state. Returns the next, unless it needs more text.
    fn read(&mut self, rest: &mut &str, last: bool) -> Option<State> {
        match &mut self.state {
            State::Start => self.start(rest, last),
            State::Reasoning(close) => {
                let (text, closed) = until(rest, [*close], last);
                self.say(text);
                closed.map(|_| self.enter(Section::Answer, State::Start))
            }
            State::Header(end) => {
                until(rest, [*end], last).1?;
                self.space.get_or_insert_default();
                Some(State::Answer)
            }
            State::Answer => self.answer(rest, last),
            &mut State::Name(form) => self.name(form, rest, last),
            State::Arguments(form, tool, reader) => {
                let (form, tool, mut json) =
                    (*form, &self.layout.tools.offered[*tool], String::new());
                let end = reader.read(&form.arguments, tool, rest, &mut json);
                self.emit(&json);
                end.and(Some(State::AfterCall(form)))
            }
            State::AfterCall(form) => {
                until(rest, form.between, last).1.and(Some(State::Name(form)))
            }
        }
    }

    fn start(&mut self, rest: &mut &str, last: bool) -> Option<State> {
        let Layout { thinking, channels, syntax, .. } = self.layout;
        if thinking.is_none() && channels.is_none() && syntax.is_none() && self.space.is_some() {
            return Some(State::Answer);
        }
        let space;
        (space, *rest) = rest.split_at(rest.len() - rest.trim_start().len());
        self.say(space);
        let open = thinking.map(|thinking| thinking.open);
        if open.is_some_and(|open| eat(rest, open)) {
            return self.begin_reasoning();
        }
        let marker = |form: &Syntax| form.marker.trim_start();
        if let Some(form) = self.layout.forms().find(|form| eat(rest, marker(form))) {
            return Some(State::Name(form));
        }
        let header = channels.map(|channels| channels.open);
        let mut markers = self.layout.forms().map(marker).chain(open).chain(header);
        if !last && (rest.is_empty() || markers.any(|marker| marker.starts_with(*rest))) {
            return None;
        }
        self.layout.thinking = None;
        let channels = channels.filter(|channels| eat(rest, channels.open));
        Some(channels.map_or(State::Answer, |channels| State::Header(channels.body)))
    }

    /// Only a reply in channels may reason again, until it has some text.
    fn begin_reasoning(&mut self) -> Option<State> {
        let close = self.layout.thinking?.close;
        self.layout.thinking.take_if(|thinking| thinking.channels.is_none());
        Some(self.enter(Section::Reasoning, State::Reasoning(close)))
    }

    fn answer(&mut self, rest: &mut &str, last: bool) -> Option<State> {
        let Layout { anchored, channels, .. } = self.layout;
        let mut forms = self.layout.forms().filter(move |_| !anchored);
        let markers = forms.clone().map(|form| form.marker).chain(channels.map(|it| it.next));
        let (text, marker) = until(rest, markers.clone(), last);
        self.say(text);
        if markers.count() == 0 || last && marker.is_none() {
            let space = self.space.replace(String::new());
            self.emit(&space.unwrap_or_default());
        }
        let marker = marker?;
        Some(forms.find(|form| form.marker == marker).map(State::Name).unwrap_or_else(|| {
            self.say("\n\n");
            State::Start
        }))
    }

    /// What follows a marker is text after all, unless it names a tool.
    fn name(&mut self, form: &'static Syntax, rest: &mut &str, last: bool) -> Option<State> {
        let window = &rest[..rest.floor_char_boundary(MAX_HEAD_BYTES)];
        let end = match form.after_name {
            "" => window.find(&form.arguments.start()[..1]),
            after => window.find(after),
        };
        if end.is_none() && !last && window.len() == rest.len() {
            return None;
        }
        let Some((end, tool)) = end.and_then(|end| Some((end, self.tool(form, &window[..end])?)))
        else {
            if self.calls > 0 {
                return Some(State::AfterCall(form));
            }
            self.say(form.marker.trim_start());
            return Some(State::Answer);
        };
        *rest = &rest[end + form.after_name.len()..];

        let id = format!("call_{:024x}", rand::random::<u128>() >> 32);
        let name = self.layout.tools.offered[tool].name.clone();
        self.section = Section::Call { index: self.calls, id, name };
        self.calls += 1;
        self.parts.push(Part { section: self.section.clone(), text: String::new() });
        Some(State::Arguments(form, tool, Reader::default()))
    }

    /// The place of the tool that `head` names, if it may be called.
    fn tool(&self, form: &Syntax, head: &str) -> Option<usize> {
        let lead = if self.calls == 0 { form.before_name.trim_start() } else { "" };
        let mut name = head.trim_start().strip_prefix(lead)?;
        if form.ids == Ids::Counted {
            (name, _) = name.rsplit_once(':')?;
        }
        let tools = &self.layout.tools;
        tools.callable().find(|tool| tool.name == name)?;
        tools.offered.iter().position(|tool| tool.name == name)
    }

    fn enter(&mut self, section: Section, state: State) -> State {
        (self.section, self.space) = (section, None);
        state
    }

    /// Emits prose, but for the white space at the ends of its section, and for the part of a
    /// character that a budget may leave at the end of reasoning.
    fn say(&mut self, text: &str) {
        let text = if self.space.is_none() { text.trim_start() } else { text };
        let is_cut = |c| c == char::REPLACEMENT_CHARACTER && self.section == Section::Reasoning;
        let words = text.trim_end_matches(|c: char| c.is_whitespace() || is_cut(c));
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

#[cfg(test)]
mod tests;
