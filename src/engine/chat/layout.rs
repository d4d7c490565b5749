//! What one reply may be made of. Its grammar and its parser are both made from this.

use super::Tools;
use super::syntax::{Channels, Syntax, Thinking};
use crate::TokenId;
use crate::llama::Vocab;
use std::num::NonZeroUsize;

/// Reasoning, then text, then calls. The default is text alone.
#[derive(Clone, Debug, Default)]
pub struct Layout {
    /// `None` if the reply cannot reason.
    pub thinking: Option<&'static Thinking>,
    /// Whether the prompt has opened the reasoning.
    pub is_thinking: bool,
    /// The most tokens of reasoning.
    pub budget: Option<NonZeroUsize>,
    /// Present if text needs a header.
    pub channels: Option<&'static Channels>,
    /// `None` if the reply cannot call.
    pub syntax: Option<&'static Syntax>,
    /// Whether calls come only in the place of text, and not after it.
    pub anchored: bool,
    pub tools: Tools,
    /// The special tokens that the model has for parts of all this, with their spellings.
    pub specials: Vec<(TokenId, String)>,
    /// The tokens that close the reasoning, special or not. Empty if they are unknown.
    pub closing: Vec<TokenId>,
}

impl Layout {
    pub fn find_specials(&mut self, vocab: &Vocab) {
        let thinking = self.thinking.iter().flat_map(|thinking| [thinking.open, thinking.close]);
        let channels = self.channels.iter().flat_map(|it| [it.open, it.body, it.next]);
        let texts = thinking.chain(channels).chain(self.forms().flat_map(Syntax::texts));
        let tokens = texts.flat_map(|text| vocab.tokenize(text, false, true));
        let spelled = |token| (token, String::from_utf8_lossy(vocab.bytes(token)).into_owned());
        self.specials = tokens.filter(|&token| vocab.is_special(token)).map(spelled).collect();

        let close = self.thinking.map_or("", |thinking| thinking.close);
        let closing = vocab.tokenize(close, false, true);
        // SentencePiece puts a space before a marker that is no token.
        if closing.iter().flat_map(|&token| vocab.bytes(token)).eq(close.as_bytes()) {
            self.closing = closing;
        }
    }

    /// The ways to write a call.
    pub(super) fn forms(&self) -> impl Iterator<Item = &'static Syntax> + Clone + use<> {
        self.syntax.into_iter().flat_map(Syntax::forms)
    }
}
