//! Documents in the order of how well they answer a query.

use super::embed::{Usage, each};
use super::tokenizer::{Origin, Overflow};
use super::{Count, Engine, Error, Invalid, Loaded, Task};
use crate::TokenId;
use crate::llama::Text;

/// The prompt of a reranker that is a decoder, with `{query}` and `{document}` in it.
const TEMPLATE_KEY: &str = "tokenizer.chat_template.rerank";
/// Each document gets a copy of the query, so a small body could otherwise take gigabytes.
const MAX_COPIED_TOKENS: usize = 2_000_000;

/// Special tokens that the texts spell stay text.
#[derive(Clone, Debug, Default)]
pub struct RerankRequest {
    pub query: String,
    pub documents: Vec<String>,
    /// Keeps the start of a document that is too long. Without it, such a document is refused.
    pub truncate: bool,
}

#[derive(Clone, Debug)]
pub struct Ranking {
    /// Best first. Equal scores keep the request's order.
    pub documents: Vec<Ranked>,
    pub usage: Usage,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Ranked {
    /// Its place in the request.
    pub index: usize,
    pub logit: f32,
}

impl Ranked {
    /// From 0 to 1.
    pub fn relevance(self) -> f64 {
        (1.0 + f64::from(-self.logit).exp()).recip()
    }
}

impl Engine {
    /// Scores each document against the query. Dropping the future cancels the request.
    pub async fn rerank(&self, request: RerankRequest) -> Result<Ranking, Error> {
        let RerankRequest { query, documents, truncate } = request;
        self.loaded.check_task(Task::Rerank)?;
        let tokenize = move |loaded: &Loaded| {
            let frame = Frame::new(loaded, &query)?;
            let given = frame.tokens() * documents.len();
            if given > MAX_COPIED_TOKENS {
                return Err(Invalid::QueryCopies { limit: MAX_COPIED_TOKENS, given });
            }
            each("documents", documents, |document| frame.around(&document, truncate))
        };
        let (scores, usage) = self.encode(tokenize).await?;
        let ranked = |(index, score): (usize, &Vec<f32>)| Ranked { index, logit: score[0] };
        let mut documents = Vec::from_iter(scores.iter().enumerate().map(ranked));
        documents.sort_by(|a, b| b.logit.total_cmp(&a.logit));
        Ok(Ranking { documents, usage })
    }
}

/// What the model reads around each document: the query, and its markers.
struct Frame<'a> {
    loaded: &'a Loaded,
    opening: Vec<TokenId>,
    /// A template's last space, which belongs to the document's first token.
    space: &'static str,
    closing: Vec<TokenId>,
}

impl Frame<'_> {
    fn new<'a>(loaded: &'a Loaded, query: &str) -> Result<Frame<'a>, Invalid> {
        if query.trim().is_empty() {
            return Err(Invalid::Range { name: "query", rule: "more than white space" });
        }
        let (tokenizer, limit) = (&loaded.tokenizer, loaded.fit.max_text_tokens);
        let too_long = |given| Invalid::QueryLength { limit: limit.saturating_sub(1), given };
        let encode = |text: &str| {
            tokenizer.encode(text, Origin::Template, Overflow::Refuse(limit)).map_err(|e| match e {
                Invalid::PromptLength { given, .. } => too_long(given),
                other => other,
            })
        };
        let (query, template) = (tokenizer.shield(query), loaded.model.metadata(TEMPLATE_KEY));
        let frame = match template.as_ref().and_then(|text| text.split_once("{document}")) {
            Some((before, after)) => {
                let (before, space) = before.strip_suffix(' ').map_or((before, ""), |b| (b, " "));
                let [opening, closing] =
                    [before, after].map(|t| encode(&t.replace("{query}", &query)));
                Frame { loaded, opening: opening?, space, closing: closing? }
            }
            None => {
                let vocab = loaded.model.vocab();
                let (first, closing) = vocab.frame();
                let between = closing.iter().copied().chain(vocab.separator());
                let opening = first.into_iter().chain(encode(&query)?).chain(between).collect();
                Frame { loaded, opening, space: "", closing }
            }
        };
        match frame.tokens() {
            tokens if tokens < limit => Ok(frame),
            tokens => Err(too_long(Count { tokens, exact: true })),
        }
    }

    fn tokens(&self) -> usize {
        self.opening.len() + self.closing.len()
    }

    fn around(&self, document: &str, truncate: bool) -> Result<Text, Invalid> {
        let Loaded { tokenizer, fit, .. } = self.loaded;
        let document = self.space.to_owned() + &tokenizer.shield(document);
        let overflow = Overflow::of_text(fit.max_text_tokens - self.tokens(), truncate);
        let document = tokenizer.encode(&document, Origin::Template, overflow)?;
        let tokens = [&self.opening[..], &document, &self.closing].concat();
        Ok(Text { tokens, second_segment: Some(self.opening.len()) })
    }
}
