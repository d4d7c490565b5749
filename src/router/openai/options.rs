//! The options that OpenAI's routes share, and that Anthropic's spells alike.

use crate::TokenId;
use crate::backend::CacheScope;
use crate::decode::{Draw, Logprobs, Penalties, Sampling, Stops};
use crate::engine::{GenerateRequest, Loaded, Prompt};
use crate::router::body::{self, Unsupported};
use crate::router::failure::Failure;
use crate::router::grammar::Format;
use serde::{Deserialize, Deserializer, de};
use serde_json::Value;
use std::collections::BTreeMap;
use std::num::NonZeroUsize;

const UNSUPPORTED: &Unsupported = &[
    ("suffix", &[]),
    ("functions", &[]),
    ("function_call", &["none", "auto"]),
    ("modalities", &["text"]),
    ("audio", &[]),
    ("verbosity", &["medium"]),
    ("web_search_options", &[]),
    // What the users of other servers bring along.
    ("adapter_id", &[]),
    ("chat_template", &[]),
    ("documents", &[]),
    ("grammar", &[]),
    ("max_new_tokens", &[]),
    ("include_stop_str_in_output", &[]),
];

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Options {
    pub model: Option<String>,
    pub stream: bool,
    pub stream_options: StreamOptions,
    n: Option<NonZeroUsize>,
    best_of: usize,
    echo: bool,
    max_tokens: Option<usize>,
    max_completion_tokens: Option<usize>,
    seed: Option<i128>,
    temperature: Option<f32>,
    top_k: i64,
    top_p: Option<f32>,
    min_p: f32,
    typical_p: Option<f32>,
    #[serde(alias = "repeat_penalty")]
    repetition_penalty: Option<f32>,
    frequency_penalty: f32,
    presence_penalty: f32,
    #[serde(deserialize_with = "biases")]
    logit_bias: BTreeMap<TokenId, f32>,
    stop: Option<Stop>,
    response_format: Option<Format>,
}

#[derive(Default, Deserialize)]
#[serde(expecting = "an object")]
pub struct StreamOptions {
    pub include_usage: Option<bool>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string or an array of strings")]
enum Stop {
    One(String),
    Many(Vec<String>),
}

/// TGI takes an array, and ignores it.
fn biases<'de, D: Deserializer<'de>>(field: D) -> Result<BTreeMap<TokenId, f32>, D::Error> {
    match Value::deserialize(field)? {
        Value::Array(biases) if biases.iter().all(|bias| bias == 0.0) => Ok(BTreeMap::new()),
        biases => BTreeMap::deserialize(biases).map_err(de::Error::custom),
    }
}

impl Options {
    pub fn read(json: &Value) -> Result<Options, Failure> {
        body::refuse(json, UNSUPPORTED)?;
        body::refuse(json, body::FOREIGN)?;
        body::parse(json)
    }

    /// Replies to each prompt.
    pub fn n(&self) -> usize {
        self.n.map_or(1, NonZeroUsize::get)
    }

    pub fn max_tokens(&self) -> Option<usize> {
        self.max_completion_tokens.or(self.max_tokens)
    }

    pub fn check_count(&self, prompts: usize, limit: usize) -> Result<(), Failure> {
        let n = self.n();
        if prompts > limit {
            Err(Failure::invalid(format!(
                "`prompt` may hold up to {limit} prompts. Given: {prompts}"
            )))
        } else if prompts.saturating_mul(n) > limit {
            Err(Failure::invalid(format!("`n` may be up to {}. Given: {n}", limit / prompts)))
        } else if self.best_of > 1 && self.best_of != n {
            Err(Failure::invalid("`best_of` is not supported, unless it equals `n`"))
        } else {
            Ok(())
        }
    }

    /// `n` for the first prompt, then `n` for the next.
    pub fn requests(
        &self,
        loaded: &Loaded,
        prompts: Vec<Prompt>,
        logprobs: Logprobs,
        cache_scope: CacheScope,
    ) -> Result<Vec<GenerateRequest>, Failure> {
        let penalties = Penalties {
            repetition: self.repetition_penalty.unwrap_or(1.0),
            share: 0.0,
            frequency: self.frequency_penalty,
            presence: self.presence_penalty,
        };
        let logit_bias = Vec::from_iter(self.logit_bias.clone());
        let strings = match &self.stop {
            None => Vec::new(),
            Some(Stop::One(stop)) => vec![stop.clone()],
            Some(Stop::Many(stops)) => stops.clone(),
        };
        let grammar = self.response_format.clone().map_or(Ok(None), Format::grammar)?;
        let request = |prompt: &Prompt, draw| GenerateRequest {
            shortens_reply: false,
            score_prompt: self.echo,
            adapter: self.model.clone().filter(|name| loaded.adapters.contains(name)),
            prompt: prompt.clone(),
            truncate: None,
            // An echo may come alone, but the engine always makes a token.
            max_new_tokens: self.max_tokens().map(|most| most.max(self.echo.into())),
            sampling: Sampling { draw, penalties, logit_bias: logit_bias.clone() },
            logprobs,
            stops: Stops { strings: strings.clone(), keep: false },
            grammar: grammar.clone(),
            cache_scope,
        };
        let choices = prompts.iter().flat_map(|prompt| (0..self.n()).map(move |k| (prompt, k)));
        choices.map(|(prompt, choice)| Ok(request(prompt, self.draw(choice)?))).collect()
    }

    /// For a route that has one reply, and sets the prompt itself.
    pub fn lone_request(
        &self,
        loaded: &Loaded,
        cache_scope: CacheScope,
    ) -> Result<GenerateRequest, Failure> {
        if self.n() > 1 || self.best_of > 1 || self.echo {
            return Err(Failure::invalid("`n`, `best_of` and `echo` are not supported here"));
        }
        let prompts = vec![Prompt::chat([])];
        Ok(self.requests(loaded, prompts, Logprobs::None, cache_scope)?.remove(0))
    }

    /// To the users of other servers, -1 means no `top_k` and no `seed`.
    fn draw(&self, choice: usize) -> Result<Option<Draw>, Failure> {
        let (temperature, top_p) = (self.temperature.unwrap_or(1.0), self.top_p.unwrap_or(1.0));
        for (name, holds, rule) in [
            ("temperature", temperature >= 0.0, ">= 0.0"),
            ("top_p", (0.0..=1.0).contains(&top_p), ">= 0.0 and <= 1.0"),
            ("top_k", self.top_k >= -1, ">= -1"),
        ] {
            if !holds {
                return Err(Failure::invalid(format!("`{name}` must be {rule}")));
            }
        }
        let seed = self.seed.filter(|&seed| seed != -1);
        Ok((temperature > 0.0 && top_p > 0.0).then(|| Draw {
            seed: seed.map_or_else(rand::random, |seed| (seed as u64).wrapping_add(choice as u64)),
            temperature,
            top_k: self.top_k.max(0) as usize,
            top_p,
            min_p: self.min_p,
            typical_p: self.typical_p.unwrap_or(1.0),
        }))
    }
}
