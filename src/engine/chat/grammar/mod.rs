//! The grammar of a reply that may reason or call tools, in llguidance's Lark.
//!
//! Reasoning and text are free. A marker is the end of a lazy lexeme, which wins over free text as
//! soon as it matches, so a reply is constrained only once the model has opened a call.

mod arguments;
mod bare;

use super::ToolChoice;
use super::layout::Layout;
use super::syntax::{Channels, Ids, Syntax};
use crate::decode::GrammarSource;
use crate::engine::Invalid;
use serde_json::Value;

const TERMINALS: &str = "TEXT: /(?s:.*)/\nSPACE: /\\s*/\nGAP: /\\n{1,2}/\nCOUNT: /[0-9]{1,6}/\n";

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
        let frames_answer =
            answer.is_some() && (self.thinking.is_some() || self.channels.is_some());
        let limits_reasoning = self.thinking.is_some() && self.budget.is_some();
        if self.syntax.is_none() && !frames_answer && !limits_reasoning {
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
        let Layout { thinking, is_thinking, channels, syntax, tools, .. } = self.layout;
        let is_free = answer.is_none() && !tools.must_call() && channels.is_none();
        let is_ambiguous = channels.is_none() && syntax.is_some_and(|syntax| syntax.anchored);
        if is_ambiguous && answer.is_some() && !tools.must_call() {
            let cause = "this model's calls look like JSON, so `tools` rules out a format";
            return Err(Invalid::Tools(cause.into()));
        }
        let mut bodies = syntax.map_or(Ok(Vec::new()), |syntax| self.calls(syntax, is_free))?;
        let mut asides = String::new();
        if !tools.must_call() {
            let answer = answer.map(|answer| self.part(answer));
            let header = match channels {
                Some(channels) if answer.is_some() => self.header(channels, channels.answer),
                Some(channels) => {
                    let names = [channels.answer, channels.aside];
                    let header = names.map(|name| self.header(channels, name)).join(" | ");
                    asides = format!("(({header}) {})*", self.through("TEXT", channels.next));
                    format!("({header})")
                }
                None => String::new(),
            };
            bodies.push(format!("{header} {}", answer.as_deref().unwrap_or("TEXT")));
        }

        let body = format!("{asides} ({})", bodies.join(" | "));
        let Some(thinking) = thinking else { return Ok(body) };
        let open = match is_free {
            true => self.through("SPACE", thinking.open),
            false => self.literal(thinking.open),
        };
        let gap = if is_free || channels.is_some() { "" } else { "GAP?" };
        let rest = format!("{} {gap}", self.reasoning(thinking.close));
        Ok(if *is_thinking { format!("{rest} {body}") } else { format!("({open} {rest})? {body}") })
    }

    /// Text up to and with `close`, which is forced once the budget is spent.
    fn reasoning(&mut self, close: &str) -> String {
        let Some(budget) = self.layout.budget else { return self.through("TEXT", close) };
        let [limit, lazy] = ["", "lazy, "].map(|lazy| format!("[{lazy}max_tokens={budget}]"));
        // At the limit, llguidance ends the lexeme that was named first, so that one is unlike the
        // others. Without a line's end before the marker, a model reasons on in its answer.
        let cut = self.rule(&limit, "/(?s:.+)/");
        // Forced as text, it could be spelled in pieces, which the model would not know for it.
        let forced = match &self.layout.closing[..] {
            [] => self.literal(close),
            tokens => tokens.iter().map(|id| format!("<[{id}]> ")).collect(),
        };
        let (text, special) = (self.rule(&limit, "TEXT"), self.literal(close));
        let spelled = self.rule(&lazy, &format!("TEXT {}", quote(close)));
        format!("({cut} \"\\n\" {forced} | {text} {special} | {spelled})")
    }

    fn header(&self, channels: &Channels, name: &str) -> String {
        self.literal(&[channels.open, name, channels.body].concat())
    }

    /// One expression for each form of the syntax. If the reply `is_free`, text may lead up to it.
    fn calls(&mut self, syntax: &'static Syntax, is_free: bool) -> Result<Vec<String>, Invalid> {
        let Layout { anchored, tools, .. } = self.layout;
        let mut callable = Vec::new();
        for tool in tools.callable() {
            let arguments = self.arguments(tool, &syntax.arguments)?;
            callable.push((&tool.name, self.rule("", &arguments)));
        }
        let is_single = tools.single || matches!(tools.choice, ToolChoice::Named(_));
        let calls = |form: &Syntax| {
            let marker = match is_free {
                true => self.through(if *anchored { "SPACE" } else { "TEXT" }, form.marker),
                false => self.literal(form.marker),
            };
            let each = callable.iter().map(|(name, arguments)| match form.ids {
                Ids::Counted => {
                    let [name, after] =
                        [&format!("{name}:"), form.after_name].map(|t| self.literal(t));
                    format!("{name} COUNT {after} {arguments}")
                }
                _ => format!("{} {arguments}", self.literal(&[name, form.after_name].concat())),
            });
            let each = Vec::from_iter(each).join(" | ");
            let call = self.rule("", &each);
            let between = form.between.filter(|_| !is_single);
            let more = between.map(|text| format!("({} {call})*", self.literal(text)));
            let [before, end] = [form.before_name, form.end].map(|text| self.literal(text));
            format!("{marker} {before} {call} {} {end}", more.unwrap_or_default())
        };
        Ok(syntax.forms().map(calls).collect())
    }

    /// The terminal `lead`, up to and with the first `marker`, be it spelled or in special tokens.
    fn through(&mut self, lead: &str, marker: &str) -> String {
        let spelled = self.rule("[lazy]", &format!("{lead} {}", quote(marker)));
        // No text holds a special token, so `lead` ends there, and takes what comes before it.
        match self.layout.specials.iter().filter_map(|(_, text)| marker.find(text)).min() {
            Some(start) => format!("({spelled} | {lead} {})", self.literal(&marker[start..])),
            None => spelled,
        }
    }

    /// The text may be a caller's, so this recurses for each kind of token, and not for each token.
    fn literal(&self, text: &str) -> String {
        let special = self.layout.specials.iter().find(|(_, spelling)| text.contains(spelling));
        let Some((id, spelling)) = special else { return quote(text) };
        let pieces = text.split(spelling).map(|piece| self.literal(piece));
        Vec::from_iter(pieces).join(&format!(" <[{id}]> "))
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

#[cfg(test)]
mod tests;
