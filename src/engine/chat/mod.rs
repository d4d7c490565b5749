//! Conversations, in each model's own words: a prompt from its template, a grammar for its calls,
//! and a parser that splits its reply.

mod context;
mod grammar;
mod layout;
mod parse;
mod parts;
mod request;
mod style;
mod syntax;

pub use grammar::Schemas;
pub use layout::Layout;
pub use parse::{Part, ReplyParser, Section};
pub use request::{Call, Chat, Ending, Message, Template, Tool, ToolChoice, Tools};

use super::Error;
use super::template::{Jinja, Sandbox};
use crate::llama::Vocab;
use context::{CONTINUE_HERE, context};
use parts::Parts;
use style::{Renders, Style};

/// From a template's variables to its text, or to why it has none.
type Render = dyn Fn(&serde_json::Value) -> Result<String, String> + Send + Sync;

pub struct ChatTemplate {
    pub source: String,
    render: Box<Render>,
    style: Style,
    parts: Parts,
}

impl ChatTemplate {
    pub fn of(template: &Template, vocab: &Vocab) -> Result<ChatTemplate, String> {
        let [bos, eos] = [vocab.bos(), vocab.eos()]
            .map(|token| token.map(|token| String::from_utf8_lossy(vocab.bytes(token))));
        ChatTemplate::new(template.clone(), bos.as_deref(), eos.as_deref())
    }

    fn new(
        Template { source, sandbox }: Template,
        bos: Option<&str>,
        eos: Option<&str>,
    ) -> Result<ChatTemplate, String> {
        let render: Box<Render> = if let Some(program) = sandbox {
            let sandbox = Sandbox::new(program, &source, bos, eos);
            Box::new(move |context| sandbox.render(context))
        } else {
            let jinja = Jinja::new(&source, bos, eos).map_err(|error| error.to_string())?;
            Box::new(move |context| jinja.render(context).map_err(|error| error.to_string()))
        };
        Ok(ChatTemplate {
            style: Style::of(&source, &render),
            parts: Parts::of(&render),
            source,
            render,
        })
    }

    /// Whether the model has a syntax for calls that we cannot read, and is taught another.
    pub fn has_unknown_syntax(&self) -> bool {
        self.style.renders == Renders::Unreadable
    }

    /// The prompt for the next reply, and what may follow it. Every string of the caller's goes
    /// through `shield`.
    pub fn render(
        &self,
        chat: Chat,
        shield: &dyn Fn(&str) -> String,
    ) -> Result<(String, Layout), Error> {
        chat.tools.check()?;
        let text = self.parts.render(&self.render, context(&chat, &self.style, shield));
        let mut text = text.map_err(Error::Template)?;
        if chat.is_continued() {
            let dropped = || Error::Template("it drops the last message".into());
            text.truncate(text.rfind(CONTINUE_HERE).ok_or_else(dropped)?);
        }

        let Style { thinking, syntax, .. } = self.style;
        let mut opened = thinking.filter(|thinking| text.trim_end().ends_with(thinking.open));
        // Some templates open the reasoning whatever they are told.
        if let Some(thinking) = opened.take_if(|_| chat.think == Some(false)) {
            text.extend([thinking.close, "\n\n"]);
        }
        let channels = thinking.and_then(|thinking| thinking.channels.as_ref());
        let channels = channels.filter(|_| chat.opens_reply());
        let may_open = thinking.filter(|thinking| match channels {
            Some(_) => chat.think != Some(false),
            None => chat.opens_reply() && !text.trim_end().ends_with(thinking.close),
        });
        // A template with channels has no switch, so the reasoning is over before it begins.
        if let Some(thinking) = thinking.filter(|_| channels.is_some() && may_open.is_none()) {
            text.extend([thinking.open, thinking.close]);
        }
        let layout = Layout {
            thinking: opened.or(may_open),
            is_thinking: opened.is_some(),
            budget: chat.think_budget,
            channels,
            syntax: (!chat.tools.shown().is_empty()).then_some(syntax),
            anchored: syntax.anchored,
            tools: chat.tools,
            ..Layout::default()
        };
        Ok((text, layout))
    }
}

#[cfg(test)]
mod tests;
