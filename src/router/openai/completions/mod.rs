//! What is particular to `/v1/completions`.

mod echo;

pub use echo::Echo;

use super::Endpoint;
use super::reply::Piece;
use crate::TokenId;
use crate::decode::{Logprobs, Scored};
use crate::engine::{Engine, Prompt};
use crate::router::body::{self, Unsupported};
use crate::router::failure::Failure;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use std::borrow::Cow;

const UNSUPPORTED: &Unsupported =
    &[("tools", &[]), ("tool_choice", &["none", "auto"]), ("reasoning_effort", &[])];

#[derive(Deserialize)]
struct Call {
    prompt: Prompts,
    logprobs: Option<usize>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string, an array of token ids, or an array of either")]
enum Prompts {
    // First, so that an empty array is one empty prompt, which the engine refuses.
    Tokens(Vec<TokenId>),
    Text(String),
    TokenLists(Vec<Vec<TokenId>>),
    Texts(Vec<String>),
}

#[derive(Serialize)]
struct Text<'a> {
    text: &'a str,
}

#[derive(Default, Serialize)]
struct Scores<'a> {
    tokens: Vec<Cow<'a, str>>,
    /// As wide as the numbers in a `Value`: evaluations compare the two lists for equality.
    token_logprobs: Vec<Option<f64>>,
    top_logprobs: Vec<Option<Map<String, Value>>>,
    text_offset: Vec<usize>,
}

pub struct Completions;

impl Endpoint for Completions {
    const ID_PREFIX: &str = "cmpl";
    const WHOLE: &str = "text_completion";
    const CHUNK: &str = Self::WHOLE;
    const STREAMS_USAGE: bool = true;

    fn read(json: &Value) -> Result<(Vec<Prompt>, Logprobs), Failure> {
        body::refuse(json, UNSUPPORTED)?;
        let Call { prompt, logprobs } = body::parse(json)?;
        let prompts = match prompt {
            Prompts::Tokens(tokens) => vec![Prompt::Tokens(tokens)],
            Prompts::Text(text) => vec![Prompt::Text(text)],
            Prompts::TokenLists(lists) => lists.into_iter().map(Prompt::Tokens).collect(),
            Prompts::Texts(texts) => texts.into_iter().map(Prompt::Text).collect(),
        };
        Ok((prompts, logprobs.map_or(Logprobs::None, |top| Logprobs::Model { top })))
    }

    fn text(piece: Piece) -> impl Serialize {
        Text { text: piece.parts.first().map_or("", |part| &part.text) }
    }

    fn logprobs<'a>(engine: &'a Engine, piece: Piece<'a>) -> impl Serialize {
        let (mut scores, mut offset) = (Scores::default(), piece.offset);
        for token in piece.tokens {
            let top = token.logprob.map(|logprob| {
                let mut top = Map::new();
                // Parts of characters are spelled alike, and the likeliest keeps the key.
                for other in token.top.iter().chain([&Scored { id: token.id, logprob }]) {
                    top.entry(engine.spell(other.id)).or_insert(f64::from(other.logprob).into());
                }
                top
            });
            scores.tokens.push(engine.spell(token.id));
            scores.token_logprobs.push(token.logprob.map(f64::from));
            scores.top_logprobs.push(top);
            scores.text_offset.push(offset);
            offset += token.text.chars().count();
        }
        scores
    }
}
