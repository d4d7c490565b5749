//! The model as data: what its file says, and what it makes of tokens without writing a reply.

use super::images::MARK;
use super::tokenizer::parts;
use super::{Chat, Engine, Error, GenerateRequest, Invalid, Loaded};
use crate::TokenId;
use crate::decode::{Logprobs, Scored};
use crate::llama::{self, gguf::Header};
use serde_json::{Map, Value};
use std::path::Path;

/// Above the lists that have an item for each layer, and below any real vocabulary.
const MAX_METADATA_ITEMS: usize = 256;
const MAX_DETOKENIZED_BYTES: usize = 16 << 20;

/// llama.cpp keeps no arrays, and rounds small numbers to zero.
pub(super) fn read_metadata(gguf: &Path) -> Result<Map<String, Value>, llama::Error> {
    let header = Header::read(gguf);
    let header = header.map_err(|cause| llama::Error::Load { path: gguf.to_owned(), cause })?;
    let is_short = |value: &Value| value.as_array().is_none_or(|it| it.len() <= MAX_METADATA_ITEMS);
    Ok(header.metadata().filter(|(_, value)| is_short(value)).collect())
}

impl Loaded {
    /// The source of the template that chats are rendered with.
    pub fn chat_template(&self) -> Option<&str> {
        self.template.as_ref().ok().map(|template| template.source.as_str())
    }
}

impl GenerateRequest {
    /// For a reply of one token, which comes with the `top` likeliest in its place.
    pub fn for_next_tokens(self, top: usize) -> GenerateRequest {
        GenerateRequest { max_new_tokens: Some(1), logprobs: Logprobs::Model { top }, ..self }
    }
}

impl Engine {
    /// The bytes of `tokens`, one after the other. They may begin or end inside a character.
    pub fn detokenize(&self, tokens: &[TokenId], skip_special: bool) -> Result<Vec<u8>, Error> {
        self.loaded.check_ids(tokens)?;
        let vocab = self.vocab();
        let shown = tokens.iter().filter(|&&token| !(skip_special && vocab.is_special(token)));
        let pieces = shown.map(|&token| vocab.bytes(token));
        if pieces.clone().map(<[u8]>::len).sum::<usize>() > MAX_DETOKENIZED_BYTES {
            return Err(Invalid::Range { name: "tokens", rule: "16 MiB of text at most" }.into());
        }
        Ok(pieces.flatten().copied().collect())
    }

    /// The prompt that a chat becomes, with `<image>` for each image.
    pub async fn render(&self, chat: Chat) -> Result<String, Error> {
        let (permit, turn) = (self.permit()?, self.turn(&chat).await);
        let rendered = self.work(permit, move |loaded, _permit| {
            let _turn = turn;
            loaded.render(chat)
        });
        let (text, _) = rendered.await?;
        Ok(String::from_iter(parts(&text)).replace(MARK.as_str(), "<image>"))
    }

    /// The `top` likeliest tokens after the request's prompt, best first, with the model's own
    /// log-probabilities. How the request would sample and stop has no bearing on them.
    pub async fn next_tokens(
        &self,
        request: GenerateRequest,
        top: usize,
    ) -> Result<Vec<Scored>, Error> {
        let token = self.generate(request.for_next_tokens(top)).await?.next().await.transpose()?;
        Ok(token.map_or(Vec::new(), |token| token.top))
    }
}
