//! What is particular to `/v1/chat/completions`.

mod message;
mod request;

pub use request::conversation;

use super::Endpoint;
use super::reply::Piece;
use crate::backend::Token;
use crate::decode::Logprobs;
use crate::engine::{Engine, Prompt};
use crate::router::body;
use crate::router::failure::Failure;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use std::borrow::Cow;

#[derive(Default, Deserialize)]
#[serde(default)]
struct Scoring {
    logprobs: bool,
    top_logprobs: usize,
}

#[derive(Serialize)]
struct Scores<'a> {
    content: Vec<Score<'a>>,
}

#[derive(Serialize)]
struct Score<'a> {
    token: Cow<'a, str>,
    bytes: &'a [u8],
    logprob: Option<f32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    top_logprobs: Option<Vec<Score<'a>>>,
}

pub struct Chat;

impl Endpoint for Chat {
    const ID_PREFIX: &str = "chatcmpl";
    const WHOLE: &str = "chat.completion";
    const CHUNK: &str = "chat.completion.chunk";

    fn read(json: &Value) -> Result<(Vec<Prompt>, Logprobs), Failure> {
        let Scoring { logprobs, top_logprobs } = body::parse(json)?;
        let logprobs = match (logprobs, top_logprobs) {
            (true, top) => Logprobs::Model { top },
            (false, 0) => Logprobs::None,
            (false, _) => return Err(Failure::invalid("`top_logprobs` needs `logprobs: true`")),
        };
        Ok((vec![Prompt::Chat(conversation(json)?)], logprobs))
    }

    fn text(piece: Piece) -> impl Serialize {
        message::Said::new(piece)
    }

    fn logprobs<'a>(engine: &'a Engine, piece: Piece<'a>) -> impl Serialize {
        let score = |id, logprob, top_logprobs| Score {
            token: engine.spell(id),
            bytes: engine.vocab().bytes(id),
            logprob,
            top_logprobs,
        };
        let chosen = |token: &Token| {
            let top = token.top.iter().map(|other| score(other.id, Some(other.logprob), None));
            score(token.id, token.logprob, Some(top.collect()))
        };
        Scores { content: piece.tokens.iter().map(chosen).collect() }
    }
}
