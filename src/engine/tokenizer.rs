//! Prompts to tokens, with no more work than the limit on their length calls for.

use super::{Count, Invalid, stitch};
use crate::TokenId;
use crate::llama::Model;
use aho_corasick::AhoCorasick;
use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

/// Marks a place in a rendered chat that no token may span. Doubled, it stands for itself. Unicode
/// keeps this code point for a program's own use.
pub const CUT: &str = "\u{FDD0}";
/// More than the end of a window can differ by from the same text in its whole.
const EDGE_TOKENS: usize = 256;
/// Above what prose takes, so that a prompt that fits is nearly always tokenized only once.
const BYTES_PER_TOKEN: usize = 8;

pub struct Tokenizer {
    model: Arc<Model>,
    /// A `tokenizer.json`, which is preferred to the GGUF vocabulary.
    json: Option<tokenizers::Tokenizer>,
    /// The spellings of tokens that can open or close a turn.
    markers: AhoCorasick,
    /// The signs that they begin with.
    openers: Vec<char>,
}

/// Where a text comes from.
#[derive(Clone, Copy, PartialEq)]
pub enum Origin {
    Caller,
    /// A caller who wants nothing added around the text.
    Fragment,
    /// The chat template, whose inputs were [shielded](Tokenizer::shield). It writes its own BOS.
    Template,
}

/// What to do with a prompt that has more than so many tokens.
#[derive(Clone, Copy)]
pub enum Overflow {
    Refuse(usize),
    KeepLast(usize),
    /// The markers that close it stay, and count.
    KeepFirst(usize),
}

impl Overflow {
    /// For a text to embed or to score.
    pub fn of_text(limit: usize, truncate: bool) -> Overflow {
        if truncate { Overflow::KeepFirst(limit) } else { Overflow::Refuse(limit) }
    }
}

impl Tokenizer {
    pub fn new(model: Arc<Model>, json: Option<tokenizers::Tokenizer>) -> Tokenizer {
        let vocab = model.vocab();
        let markers = (0..vocab.size() as TokenId).filter_map(|token| {
            let text = str::from_utf8(vocab.bytes(token)).ok()?;
            // llama.cpp makes ordinary tokens of some models' markers, so that replies show them.
            let inner = text.strip_prefix('<').and_then(|text| text.strip_suffix('>'));
            let is_barred = inner.is_some_and(|inner| inner.trim_matches('|') != inner);
            let is_marker = vocab.is_special(token) || is_barred;
            (is_marker && text.chars().count() > 1).then_some(text)
        });
        let openers = markers.clone().filter_map(|marker| marker.chars().next());
        let openers = openers.filter(|c| !c.is_alphanumeric() && !c.is_whitespace());
        let openers = Vec::from_iter(BTreeSet::from_iter(openers));
        let markers = AhoCorasick::new(markers).expect("a vocabulary has under 2 GiB of text");
        Tokenizer { model, json, markers, openers }
    }

    /// Cuts each marker in a message after its first character, so that it stays text.
    pub fn shield(&self, text: &str) -> String {
        let text = text.replace(CUT, &CUT.repeat(2));
        cut_after(&text, self.marker_starts(&text))
    }

    fn marker_starts(&self, text: &str) -> impl Iterator<Item = usize> {
        self.markers.find_overlapping_iter(text).map(|marker| marker.start())
    }

    /// Whether a template could make a marker of `text`, by removing a part or joining it to more.
    pub fn could_open_marker(&self, text: &str) -> bool {
        text.contains(&self.openers[..])
    }

    /// Cuts after every sign that could begin a marker, which changes the tokens of plain text too.
    pub fn shield_fully(&self, text: &str) -> String {
        let text = text.replace(CUT, &CUT.repeat(2));
        let starts = text.match_indices(&self.openers[..]).map(|(start, _)| start);
        cut_after(&text, starts.chain(self.marker_starts(&text)))
    }

    pub fn count_markers(&self, text: &str) -> usize {
        self.markers.find_iter(text).count()
    }

    /// Reads ever larger windows of the text, until one holds all of it or enough to overflow.
    pub fn encode(
        &self,
        text: &str,
        origin: Origin,
        overflow: Overflow,
    ) -> Result<Vec<TokenId>, Invalid> {
        let (Overflow::Refuse(limit) | Overflow::KeepLast(limit) | Overflow::KeepFirst(limit)) =
            overflow;
        let enough = limit + EDGE_TOKENS;
        let mut bytes = enough * BYTES_PER_TOKEN;
        loop {
            let window = match overflow {
                Overflow::Refuse(_) | Overflow::KeepFirst(_) => {
                    &text[..text.floor_char_boundary(bytes)]
                }
                Overflow::KeepLast(_) => {
                    &text[text.floor_char_boundary(text.len().saturating_sub(bytes))..]
                }
            };
            let (tokens, exact) = (self.encode_all(window, origin)?, window.len() == text.len());
            if exact || tokens.len() > enough {
                return self.fit(tokens, exact, overflow);
            }
            bytes *= 4;
        }
    }

    /// Holds `tokens` to their limit. They are `exact` if they are the whole prompt's.
    pub fn fit(
        &self,
        mut tokens: Vec<TokenId>,
        exact: bool,
        overflow: Overflow,
    ) -> Result<Vec<TokenId>, Invalid> {
        match overflow {
            Overflow::Refuse(limit) if tokens.len() > limit => {
                let given = Count { tokens: tokens.len(), exact };
                return Err(Invalid::PromptLength { limit, given });
            }
            Overflow::KeepLast(limit) => drop(tokens.drain(self.excess(&tokens, limit))),
            Overflow::KeepFirst(limit) if tokens.len() > limit => {
                let (_, closing) = self.model.vocab().frame();
                let kept = if tokens.ends_with(&closing) { closing.len().min(limit) } else { 0 };
                tokens.drain(limit - kept..tokens.len() - kept);
            }
            Overflow::Refuse(_) | Overflow::KeepFirst(_) => {}
        }
        Ok(tokens)
    }

    /// The tokens to drop so that `limit` are left: the first, but for BOS.
    pub fn excess(&self, tokens: &[TokenId], limit: usize) -> Range<usize> {
        let has_bos = self.model.vocab().bos().is_some_and(|bos| tokens.starts_with(&[bos]));
        let start = usize::from(has_bos);
        start..start + tokens.len().saturating_sub(limit)
    }

    /// Reads no special token that `text` spells.
    pub fn encode_as_text(&self, text: &str, add_special: bool) -> Result<Vec<TokenId>, Invalid> {
        self.model.vocab().tokenize_parts([text], add_special, false).ok_or_else(unspellable)
    }

    fn encode_all(&self, text: &str, origin: Origin) -> Result<Vec<TokenId>, Invalid> {
        let vocab = self.model.vocab();
        if origin != Origin::Template || !text.contains(CUT) {
            self.encode_uncut(text, origin == Origin::Caller)
        } else if vocab.is_word_piece() {
            // It begins a new word after every sign, cut or not.
            let each = parts(text).map(|part| self.encode_uncut(part, false));
            Ok(each.collect::<Result<Vec<_>, _>>()?.concat())
        } else {
            // Only the GGUF vocabulary can go on from the middle of a text.
            vocab.tokenize_parts(parts(text), false, true).ok_or_else(unspellable)
        }
    }

    fn encode_uncut(&self, text: &str, add_special: bool) -> Result<Vec<TokenId>, Invalid> {
        let vocab = self.model.vocab();
        let mut tokens = match &self.json {
            None => vocab.tokenize_parts([text], add_special, true).ok_or_else(unspellable)?,
            Some(json) => stitch::encode(json, text, add_special)
                .map_err(|error| Invalid::Tokenizer(error.to_string()))?,
        };
        // A caller who has applied the chat template has spelled BOS already.
        if add_special && vocab.bos().is_some_and(|bos| tokens.starts_with(&[bos, bos])) {
            tokens.remove(0);
        }
        Ok(tokens)
    }
}

fn unspellable() -> Invalid {
    Invalid::Tokenizer("the model has no token for a character of the prompt".into())
}

/// Puts a cut after the character at each of `starts`.
fn cut_after(text: &str, starts: impl Iterator<Item = usize>) -> String {
    let cuts = BTreeSet::from_iter(starts.map(|start| text.ceil_char_boundary(start + 1)));
    let mut text_with_cuts = String::with_capacity(text.len() + cuts.len() * CUT.len());
    let rest = cuts.into_iter().fold(0, |start, end| {
        text_with_cuts.extend([&text[start..end], CUT]);
        end
    });
    text_with_cuts + &text[rest..]
}

/// The text between cuts.
pub fn parts(text: &str) -> impl Iterator<Item = &str> {
    let mut rest = Some(text);
    std::iter::from_fn(move || {
        let text = rest.take()?;
        let Some((part, after)) = text.split_once(CUT) else { return Some(text) };
        let doubled = after.strip_prefix(CUT);
        rest = doubled.or(Some(after));
        Some(doubled.map_or(part, |_| &text[..part.len() + CUT.len()]))
    })
}
