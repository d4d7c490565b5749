//! `{inputs, parameters}`, as the engine's request.

use super::Route;
use crate::backend::CacheScope;
use crate::decode::{Logprobs, Sampling, Stops};
use crate::engine::{GenerateRequest, Invalid, Prompt, SamplerOptions, StateOptions};
use crate::llama::Vocab;
use crate::router::body::{self, Body, Unsupported};
use crate::router::failure::Failure;
use crate::router::grammar::{self, Format};
use crate::router::state;
use serde::Deserialize;
use std::mem;

/// What callers bring along from OpenAI's dialect.
const UNSUPPORTED: &Unsupported = &[
    ("response_format", &[]),
    ("max_tokens", &[]),
    ("n", &["1"]),
    ("include_stop_str_in_output", &["true"]),
];

#[derive(Deserialize)]
pub struct Call {
    pub inputs: String,
    #[serde(default)]
    pub parameters: Parameters,
    #[serde(default)]
    pub stream: bool,
    #[serde(skip)]
    cache_scope: CacheScope,
    #[serde(skip)]
    state: StateOptions,
}

#[derive(Default, Deserialize)]
#[serde(default, expecting = "an object")]
pub struct Parameters {
    best_of: usize,
    do_sample: bool,
    seed: Option<u64>,
    #[serde(skip)]
    samplers: SamplerOptions,
    max_new_tokens: Option<usize>,
    pub truncate: Option<usize>,
    #[serde(alias = "stop_sequences")]
    stop: Vec<String>,
    #[serde(deserialize_with = "grammar::or_gbnf")]
    grammar: Option<Format>,
    adapter_id: Option<String>,
    watermark: bool,
    details: bool,
    decoder_input_details: bool,
    top_n_tokens: usize,
    return_full_text: Option<bool>,
}

/// What a reply shows, besides its own text.
pub struct Shown {
    pub details: bool,
    /// Of each reply. Empty unless tokens are drawn at random.
    pub seeds: Vec<u64>,
    /// What `generated_text` begins with.
    pub prefix: String,
}

impl Call {
    pub fn read(Body { mut json, cache_scope }: Body) -> Result<Call, Failure> {
        if let Some(parameters) = json.get_mut("parameters") {
            body::tidy(parameters);
            body::refuse(parameters, UNSUPPORTED)?;
            body::refuse(parameters, body::FOREIGN)?;
            state::refuse_misplaced(parameters)?;
        }
        #[derive(Deserialize)]
        struct Samplers {
            #[serde(default)]
            parameters: SamplerOptions,
        }
        let mut call = Call { cache_scope, state: state::options(&json)?, ..body::parse(&json)? };
        call.parameters.samplers = body::parse::<Samplers>(&json)?.parameters;
        Ok(call)
    }

    /// One request, or `best_of` that differ in their seeds.
    pub fn requests(
        self,
        route: Route,
        max_best_of: usize,
        vocab: &Vocab,
    ) -> Result<(Vec<GenerateRequest>, Shown), Failure> {
        let streams = route.streams(&self);
        let Call { inputs, parameters, cache_scope, state, .. } = self;
        let sampling = parameters.sampling(vocab)?;
        parameters.check(streams, sampling.draw.is_some(), max_best_of)?;
        let Parameters { best_of, decoder_input_details, top_n_tokens: top, .. } = parameters;
        let details = parameters.details || decoder_input_details;
        let full_text = parameters.return_full_text.unwrap_or(route == Route::Root);
        let prefix = if full_text { inputs.clone() } else { String::new() };
        let is_scored = streams || details || best_of > 1 || top > 0;
        let request = GenerateRequest {
            shortens_reply: false,
            score_prompt: decoder_input_details,
            adapter: parameters.adapter_id.filter(|name| !name.is_empty()),
            truncate: parameters.truncate,
            max_new_tokens: parameters.max_new_tokens,
            sampling,
            logprobs: if is_scored { Logprobs::Filtered { top } } else { Logprobs::None },
            stops: Stops { strings: parameters.stop, keep: true },
            grammar: parameters.grammar.map_or(Ok(None), Format::grammar)?,
            cache_scope,
            state,
            ..GenerateRequest::new(Prompt::Text(inputs))
        };
        let mut requests = vec![request; best_of.max(1)];
        let mut seeds = Vec::new();
        for draw in requests.iter_mut().filter_map(|request| request.sampling.draw.as_mut()) {
            draw.seed = parameters.seed.unwrap_or_else(rand::random);
            seeds.push(draw.seed);
        }
        Ok((requests, Shown { details, seeds, prefix }))
    }
}

impl Parameters {
    /// The rules between parameters, in TGI's words.
    fn check(&self, streams: bool, samples: bool, max_best_of: usize) -> Result<(), Failure> {
        let several = self.best_of > 1;
        let broken = if self.watermark {
            "`watermark` is not supported"
        } else if streams && several {
            "`best_of` != 1 is not supported when streaming tokens"
        } else if streams && self.decoder_input_details {
            "`decoder_input_details` == true is not supported when streaming tokens"
        } else if several && self.best_of > max_best_of {
            &format!("`best_of` must be > 0 and <= {max_best_of}. Given: {}", self.best_of)
        } else if several && !samples {
            "you must use sampling when `best_of` is > 1"
        } else if several && self.seed.is_some() {
            "`seed` must not be set when `best_of` > 1"
        } else {
            return Ok(());
        };
        Err(Failure::invalid(broken))
    }

    /// Any setting that shapes the distribution turns sampling on. The seed is left open.
    fn sampling(&self, vocab: &Vocab) -> Result<Sampling, Failure> {
        let SamplerOptions { temperature, top_k, top_p, typical_p, .. } = self.samplers;
        let is_inside = |mass: f32| mass > 0.0 && mass < 1.0;
        // TGI has no value for "off".
        Invalid::check_ranges([
            ("top_p", (top_p.is_none_or(is_inside), "> 0.0 and < 1.0")),
            ("typical_p", (typical_p.is_none_or(is_inside), "> 0.0 and < 1.0")),
            ("top_k", (top_k.is_none_or(|k| k > 0), "strictly positive")),
            ("temperature", (temperature.is_none_or(|t| t > 0.0), "strictly positive")),
        ])?;
        let mut sampling = self.samplers.sampling(0, vocab)?;
        sampling.draw.take_if(|draw| !self.do_sample && draw.is_plain());
        sampling.penalties.share = mem::take(&mut sampling.penalties.frequency);
        Ok(sampling)
    }
}
