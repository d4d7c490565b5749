//! The images of one prompt: finding them, and putting their tokens between those of the text.

use super::{Downloads, Image, ImageError, MARK, MAX_IMAGES};
use crate::TokenId;
use crate::backend::{CacheScope, Shown, is_stand_in};
use crate::engine::tokenizer::{Origin, Overflow};
use crate::engine::{
    Chat, Count, Error, GenerateRequest, Invalid, Loaded, Prompt, Start, StateOptions,
};
use std::mem;

impl Loaded {
    /// Whether the model has a projector.
    pub fn takes_images(&self) -> bool {
        self.images.is_some()
    }

    /// Takes the images out of a request's prompt, which keeps a [`MARK`] for each.
    pub(in crate::engine) async fn take_images(
        &self,
        request: &mut GenerateRequest,
        downloads: &mut Downloads,
    ) -> Result<Vec<Shown>, Error> {
        let images = match &mut request.prompt {
            Prompt::Text(text) => Image::extract(text, self.takes_images()),
            Prompt::Chat(chat) => chat.take_images(),
            Prompt::Tokens(_) => Vec::new(),
        };
        let StateOptions { start, save, bypasses_cache, shift } = &request.state;
        let unsupported = [
            (request.score_prompt, "scored or echoed"),
            (shift.is_some(), "shifted"),
            (save.is_some(), "saved as a state"),
            (matches!(start, Some(Start::Continue(_))), "added to a state"),
        ];
        if let Some(&(_, what)) = unsupported.iter().find(|(is_asked, _)| *is_asked)
            && !images.is_empty()
        {
            return Err(Invalid::from(ImageError::Unsupported(what)).into());
        }
        let scope = (!bypasses_cache).then_some(request.cache_scope);
        self.read_images(images, scope, self.fit.max_input_tokens, downloads).await
    }

    /// Stops as soon as they have more tokens than the `limit`.
    pub(in crate::engine) async fn read_images(
        &self,
        images: Vec<Image>,
        scope: Option<CacheScope>,
        limit: usize,
        downloads: &mut Downloads,
    ) -> Result<Vec<Shown>, Error> {
        let reader = match (&self.images, images.len()) {
            (_, 0) => return Ok(Vec::new()),
            (None, _) => Err(ImageError::NoProjector),
            (Some(reader), ..=MAX_IMAGES) => Ok(reader),
            (_, count) => Err(ImageError::Count(count)),
        };
        let reader = reader.map_err(Invalid::from)?;
        let (mut all, mut bytes_left, mut tokens) = (Vec::new(), reader.max_bytes, 0);
        for image in (1..).zip(images) {
            let shown = reader.read(image, scope, &mut bytes_left, downloads).await?;
            tokens += shown.picture.tokens().len();
            if tokens > limit {
                return Err(Invalid::PromptLength {
                    limit,
                    given: Count { tokens, exact: false },
                })?;
            }
            all.push(shown);
        }
        Ok(all)
    }

    /// The tokens of a text that has a [`MARK`] for each of `images`.
    pub(in crate::engine) fn encode_around(
        &self,
        images: &[Shown],
        text: &str,
        origin: Origin,
        overflow: Overflow,
    ) -> Result<Vec<TokenId>, Error> {
        let stretches = self.stretches(images, text, origin, overflow)?;
        let tokens = Vec::from_iter(stretches.into_iter().flat_map(|(_, tokens)| tokens));
        let rows = |tokens: &[TokenId]| tokens.iter().filter(|&&id| is_stand_in(id)).count();
        let all_rows = rows(&tokens);
        let tokens = self.tokenizer.fit(tokens, true, overflow)?;
        if rows(&tokens) < all_rows {
            return Err(Invalid::from(ImageError::Unsupported("truncated into an image")).into());
        }
        Ok(tokens)
    }

    /// The same tokens, for each stretch of the text and each image in turn. An image has no text.
    pub(in crate::engine) fn stretches<'a>(
        &self,
        images: &[Shown],
        text: &'a str,
        origin: Origin,
        overflow: Overflow,
    ) -> Result<Vec<(&'a str, Vec<TokenId>)>, Error> {
        let texts = Vec::from_iter(text.split(MARK.as_str()));
        if texts.len() != images.len() + 1 {
            return Err(Error::Template("it drops or repeats a message that has an image".into()));
        }
        let mut all = vec![(texts[0], self.tokenizer.encode(texts[0], origin, overflow)?)];
        // Only the start of a prompt gets BOS.
        let origin = if origin == Origin::Caller { Origin::Fragment } else { origin };
        for (image, &text) in images.iter().zip(&texts[1..]) {
            all.push(("", image.picture.tokens().into()));
            all.push((text, self.tokenizer.encode(text, origin, overflow)?));
        }
        Ok(all)
    }
}

impl Chat {
    pub(in crate::engine) fn take_images(&mut self) -> Vec<Image> {
        self.messages.iter_mut().flat_map(|message| mem::take(&mut message.images)).collect()
    }
}
