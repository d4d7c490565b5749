//! What one reply may be made of. Its grammar and its parser are both made from this.

use super::Tools;
use super::syntax::{Syntax, Thinking};
use crate::TokenId;
use crate::llama::Vocab;

/// Reasoning, then text, then calls. The default is text alone.
#[derive(Clone, Debug, Default)]
pub struct Layout {
    /// `None` if the reply cannot reason.
    pub thinking: Option<&'static Thinking>,
    /// Whether the prompt has opened the reasoning.
    pub is_thinking: bool,
    /// `None` if the reply cannot call.
    pub syntax: Option<&'static Syntax>,
    /// Whether calls come only in the place of text, and not after it.
    pub anchored: bool,
    pub tools: Tools,
    /// The special tokens that the model has for parts of all this, with their spellings.
    pub specials: Vec<(TokenId, String)>,
}

impl Layout {
    pub fn find_specials(&mut self, vocab: &Vocab) {
        let thinking = self.thinking.iter().flat_map(|thinking| [thinking.open, thinking.close]);
        let calls = self.syntax.iter().flat_map(|syntax| {
            syntax.markers().chain([syntax.before_name, syntax.after_name, syntax.end])
        });
        let tokens = thinking.chain(calls).flat_map(|text| vocab.tokenize(text, false, true));
        let spelled = |token| (token, String::from_utf8_lossy(vocab.bytes(token)).into_owned());
        self.specials = tokens.filter(|&token| vocab.is_special(token)).map(spelled).collect();
    }
}
