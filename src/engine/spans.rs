//! A prompt's tokens, each with the part of the text that it stands for.

use super::images::Downloads;
use super::tokenizer::{Origin, Overflow, parts};
use super::{Chat, Engine, Error, Image, Invalid, Loaded};
use crate::TokenId;
use crate::backend::{Shown, is_stand_in};
use crate::llama::Vocab;
use std::ops::Range;

/// How far ahead a token is looked for, where the tokenizer has dropped or changed some text.
const REACH: usize = 64;

pub struct Tokenized {
    /// After the chat template, and without images.
    pub text: String,
    /// Ranges are bytes, widened to whole characters. One that the text does not spell is empty.
    pub tokens: Vec<(TokenId, Range<usize>)>,
}

/// What becomes of special tokens.
#[derive(Clone, Copy, Debug)]
pub struct Specials {
    /// Whether those that the model wants around a prompt, such as BOS, are added.
    pub add: bool,
    /// Whether those that the text spells are read as such.
    pub parse: bool,
}

impl Engine {
    /// The tokens that [`Prompt::Text`](super::Prompt::Text) would have, even if they are too many.
    pub async fn tokenize(
        &self,
        text: String,
        truncate: Option<usize>,
    ) -> Result<Tokenized, Error> {
        let (permit, mut text) = (self.permit()?, text);
        let images = Image::extract(&mut text, self.loaded.takes_images());
        let images = self.loaded.measure_images(images).await?;
        self.work(permit, move |loaded, _permit| {
            let mut prompt = loaded.spans(&images, &text, Origin::Caller)?;
            let ids = Vec::from_iter(prompt.tokens.iter().map(|&(id, _)| id));
            match truncate {
                Some(given @ 0) => {
                    Err(Invalid::Truncate { limit: loaded.fit.max_input_tokens, given })?
                }
                Some(limit) => drop(prompt.tokens.drain(loaded.tokenizer.excess(&ids, limit))),
                None => {}
            }
            Ok(prompt)
        })
        .await
    }

    /// The same, with a say in special tokens.
    pub async fn tokenize_with(
        &self,
        text: String,
        specials: Specials,
    ) -> Result<Tokenized, Error> {
        self.admit(move |loaded, _permit| {
            let origin = if specials.add { Origin::Caller } else { Origin::Fragment };
            let (tokenizer, limit) = (&loaded.tokenizer, loaded.listing_limit());
            let ids = match specials.parse {
                true => tokenizer.encode(&text, origin, limit)?,
                false => {
                    tokenizer.fit(tokenizer.encode_as_text(&text, specials.add)?, true, limit)?
                }
            };
            Ok(Tokenized { tokens: align(&text, &ids, loaded.vocab()), text })
        })
        .await
    }

    /// The same for a chat.
    pub async fn tokenize_chat(&self, mut chat: Chat) -> Result<Tokenized, Error> {
        let permit = self.permit()?;
        let images = self.loaded.measure_images(chat.take_images()).await?;
        let turn = self.turn(&chat).await;
        self.work(permit, move |loaded, _permit| {
            let _turn = turn;
            loaded.spans(&images, &loaded.render(chat)?.0, Origin::Template)
        })
        .await
    }
}

impl Loaded {
    pub(super) fn listing_limit(&self) -> Overflow {
        Overflow::Refuse(self.limits.max_listed_tokens.max(self.fit.max_total_tokens))
    }

    async fn measure_images(&self, images: Vec<Image>) -> Result<Vec<Shown>, Error> {
        self.read_images(images, None, usize::MAX, &mut Downloads::default()).await
    }

    fn spans(&self, images: &[Shown], text: &str, origin: Origin) -> Result<Tokenized, Error> {
        let mut all = Tokenized { text: String::new(), tokens: Vec::new() };
        for (text, ids) in self.stretches(images, text, origin, self.listing_limit())? {
            let start = all.text.len();
            match origin {
                Origin::Caller | Origin::Fragment => all.text += text,
                Origin::Template => all.text.extend(parts(text)),
            }
            let spans = align(&all.text[start..], &ids, self.model.vocab()).into_iter();
            all.tokens.extend(spans.map(|(id, span)| (id, start + span.start..start + span.end)));
        }
        Ok(all)
    }
}

/// llama.cpp reports no offsets, so they are found by spelling the tokens out along the text.
fn align(text: &str, ids: &[TokenId], vocab: &Vocab) -> Vec<(TokenId, Range<usize>)> {
    let mut end = 0;
    let place = |&id: &TokenId| {
        let (start, spelled) = (end, if is_stand_in(id) { &[] } else { vocab.bytes(id) });
        let rest = &text.as_bytes()[start..];
        // SentencePiece puts a space before a text.
        let word = spelled.strip_prefix(b" ").unwrap_or(spelled);
        if rest.starts_with(spelled) {
            end += spelled.len();
        } else if start > 0 || Some(id) != vocab.bos() {
            let skipped = (0..rest.len().min(REACH)).find(|&at| rest[at..].starts_with(word));
            end += skipped.map_or(0, |skipped| skipped + word.len());
        }
        (id, text.floor_char_boundary(start)..text.ceil_char_boundary(end))
    };
    ids.iter().map(place).collect()
}
