//! The options that OpenAI's routes share, and that Anthropic's spells alike.

use crate::backend::CacheScope;
use crate::decode::{Logprobs, Stops};
use crate::engine::{GenerateRequest, Loaded, Prompt, SamplerOptions, StateOptions};
use crate::router::body::{self, Unsupported};
use crate::router::failure::Failure;
use crate::router::grammar::{self, Format};
use crate::router::state;
use serde::Deserialize;
use serde_json::Value;
use std::num::NonZeroUsize;

/// Every chunk of a stream repeats the name, which may be a path.
const MAX_MODEL_BYTES: usize = 4096;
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
    #[serde(skip)]
    samplers: SamplerOptions,
    stop: Option<Stop>,
    response_format: Option<Format>,
    #[serde(skip)]
    state: StateOptions,
    #[serde(deserialize_with = "grammar::or_gbnf")]
    grammar: Option<Format>,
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

impl Options {
    pub fn read(json: &Value) -> Result<Options, Failure> {
        body::refuse(json, UNSUPPORTED)?;
        body::refuse(json, body::FOREIGN)?;
        if json["model"].as_str().is_some_and(|name| name.len() > MAX_MODEL_BYTES) {
            return Err(Failure::invalid(format!(
                "`model` may have up to {MAX_MODEL_BYTES} bytes"
            )));
        }
        let state = state::options(json)?;
        Ok(Options { samplers: body::parse(json)?, state, ..body::parse(json)? })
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

    /// All of a request but its prompt and its seed.
    pub fn common(
        &self,
        loaded: &Loaded,
        logprobs: Logprobs,
        cache_scope: CacheScope,
    ) -> Result<GenerateRequest, Failure> {
        let sampling = self.samplers.sampling(0, loaded.vocab())?;
        let strings = match &self.stop {
            None => Vec::new(),
            Some(Stop::One(stop)) => vec![stop.clone()],
            Some(Stop::Many(stops)) => stops.clone(),
        };
        let mut grammar = None;
        for format in self.grammar.iter().chain(&self.response_format) {
            format.clone().apply(&mut grammar)?;
        }
        Ok(GenerateRequest {
            shortens_reply: false,
            score_prompt: self.echo,
            adapter: self.model.clone().filter(|name| loaded.adapters.contains(name)),
            prompt: Prompt::chat([]),
            truncate: None,
            // An echo may come alone, but the engine always makes a token.
            max_new_tokens: self.max_tokens().map(|most| most.max(self.echo.into())),
            sampling,
            logprobs,
            stops: Stops { strings, keep: false },
            grammar,
            cache_scope,
            state: self.state.clone(),
        })
    }

    /// `n` for the first prompt, then `n` for the next. Each is copied only when it is asked for.
    pub fn requests(
        self,
        common: GenerateRequest,
        prompts: Vec<Prompt>,
    ) -> impl ExactSizeIterator<Item = GenerateRequest> {
        let n = self.n();
        (0..prompts.len() * n).map(move |index| {
            let common = common.clone();
            let sampling = common.sampling.with_seed(self.seed(index % n));
            GenerateRequest { prompt: prompts[index / n].clone(), sampling, ..common }
        })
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
        let common = self.common(loaded, Logprobs::None, cache_scope)?;
        Ok(GenerateRequest { sampling: common.sampling.with_seed(self.seed(0)), ..common })
    }

    /// To the users of other servers, -1 means none.
    fn seed(&self, choice: usize) -> u64 {
        let seed = self.seed.filter(|&seed| seed != -1);
        seed.map_or_else(rand::random, |seed| (seed as u64).wrapping_add(choice as u64))
    }
}
