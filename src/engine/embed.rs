//! Texts to vectors.

use super::tokenizer::{Origin, Overflow};
use super::{Engine, Error, Invalid, Loaded, Task};
use crate::TokenId;
use crate::backend::{EncodeRequest, Encoded, GenerationError};
use crate::llama::{Text, normalize};
use std::time::Instant;

/// Texts in one request, as at OpenAI.
const MAX_TEXTS: usize = 2048;

#[derive(Clone, Debug, Default)]
pub struct EmbedRequest {
    pub inputs: Vec<Input>,
    /// Keeps the start of a text that is too long. Without it, such a text is refused.
    pub truncate: bool,
    /// Keeps only so many of a vector's first values, which suits a model that was trained for it.
    pub dimensions: Option<usize>,
}

impl EmbedRequest {
    pub fn new(texts: impl IntoIterator<Item = impl Into<String>>) -> EmbedRequest {
        let inputs = texts.into_iter().map(|text| Input::Text(text.into())).collect();
        EmbedRequest { inputs, ..EmbedRequest::default() }
    }
}

#[derive(Clone, Debug)]
pub enum Input {
    /// Special tokens that it spells are read as such, and those that the model wants are added.
    Text(String),
    Tokens(Vec<TokenId>),
}

#[derive(Clone, Debug)]
pub struct Embeddings {
    /// One for each input, of unit length.
    pub vectors: Vec<Vec<f32>>,
    pub usage: Usage,
}

/// What a request to embed or to rerank took.
#[derive(Clone, Copy, Debug)]
pub struct Usage {
    pub tokens: usize,
    /// When the backend took the request.
    pub queued: Instant,
    /// When its first pass began.
    pub started: Instant,
}

impl Engine {
    /// Embeds texts, together with those of other callers. Dropping the future cancels the request.
    ///
    /// ```no_run
    /// # use tokenloom::engine::{EmbedRequest, Engine, Error};
    /// # async fn example(engine: Engine) -> Result<(), Error> {
    /// let vectors = engine.embed(EmbedRequest::new(["a loom", "a weaver"])).await?.vectors;
    /// let cosine: f32 = vectors[0].iter().zip(&vectors[1]).map(|(a, b)| a * b).sum();
    /// # Ok(())
    /// # }
    /// ```
    pub async fn embed(&self, request: EmbedRequest) -> Result<Embeddings, Error> {
        let EmbedRequest { inputs, truncate, dimensions } = request;
        self.loaded.check_task(Task::Embed)?;
        let limit = self.loaded.model.dimensions();
        if let Some(given) = dimensions.filter(|given| !(1..=limit).contains(given)) {
            return Err(Invalid::Dimensions { limit, given }.into());
        }
        let tokenize = move |loaded: &Loaded| each("input", inputs, |i| loaded.text(i, truncate));
        let (mut vectors, usage) = self.encode(tokenize).await?;
        if let Some(dimensions) = dimensions.filter(|&dimensions| dimensions < limit) {
            for vector in &mut vectors {
                vector.truncate(dimensions);
                normalize(vector);
            }
        }
        Ok(Embeddings { vectors, usage })
    }

    /// However many the texts are, they take one permit.
    pub(super) async fn encode(
        &self,
        tokenize: impl FnOnce(&Loaded) -> Result<Vec<Text>, Invalid> + Send + 'static,
    ) -> Result<(Vec<Vec<f32>>, Usage), Error> {
        let request = self.admit(|loaded, permit| {
            Ok(EncodeRequest { texts: tokenize(loaded)?, permit: Some(permit) })
        });
        let request = request.await?;
        let tokens = request.texts.iter().map(|text| text.tokens.len()).sum();
        let encoded = self.backend.encode(request)?.await;
        let Encoded { vectors, queued, started } =
            encoded.or(Err(GenerationError::WorkerStopped))??;
        Ok((vectors, Usage { tokens, queued, started }))
    }
}

impl Loaded {
    fn text(&self, input: Input, truncate: bool) -> Result<Text, Invalid> {
        let overflow = Overflow::of_text(self.fit.max_text_tokens, truncate);
        let tokens = match input {
            Input::Text(text) if text.is_empty() => Vec::new(),
            Input::Text(text) => self.tokenizer.encode(&text, Origin::Caller, overflow)?,
            Input::Tokens(tokens) => self.tokenizer.fit(tokens, true, overflow)?,
        };
        self.check_ids(&tokens)?;
        if tokens.is_empty() {
            return Err(Invalid::EmptyText);
        }
        Ok(Text { tokens, second_segment: None })
    }
}

/// Tokenizes each item of the request's `list`. A refusal says which item it is about.
pub(super) fn each<T>(
    list: &'static str,
    items: Vec<T>,
    tokenize: impl Fn(T) -> Result<Text, Invalid>,
) -> Result<Vec<Text>, Invalid> {
    if !(1..=MAX_TEXTS).contains(&items.len()) {
        return Err(Invalid::TextCount { list, limit: MAX_TEXTS, given: items.len() });
    }
    let located = |index, cause| match cause {
        Invalid::PromptLength { limit, given } => Invalid::TextLength { list, index, limit, given },
        cause => Invalid::Item { list, index, cause: Box::new(cause) },
    };
    let texts = items.into_iter().enumerate();
    texts.map(|(index, item)| tokenize(item).map_err(|cause| located(index, cause))).collect()
}
