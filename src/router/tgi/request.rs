//! `{inputs, parameters}`, as the engine's request.

use crate::backend::CacheScope;
use crate::decode::{Draw, Logprobs, Penalties, Sampling, Stops};
use crate::engine::{GenerateRequest, Prompt};
use crate::router::body::{self, Body, Unsupported};
use crate::router::failure::Failure;
use crate::router::grammar::Format;
use axum::extract::Request;
use serde::Deserialize;

const UNSUPPORTED: &Unsupported =
    &[("best_of", &["1"]), ("decoder_input_details", &[]), ("watermark", &[]), ("adapter_id", &[])];

#[derive(Deserialize)]
pub struct Call {
    inputs: String,
    #[serde(default)]
    parameters: Parameters,
    #[serde(default)]
    pub stream: bool,
    #[serde(skip)]
    cache_scope: CacheScope,
    #[serde(skip)]
    unsupported: Option<Failure>,
}

#[derive(Default, Deserialize)]
#[serde(default, expecting = "an object")]
struct Parameters {
    do_sample: bool,
    seed: Option<u64>,
    temperature: Option<f32>,
    top_k: Option<i32>,
    top_p: Option<f32>,
    min_p: f32,
    typical_p: Option<f32>,
    repetition_penalty: Option<f32>,
    frequency_penalty: f32,
    max_new_tokens: Option<usize>,
    truncate: Option<usize>,
    #[serde(alias = "stop_sequences")]
    stop: Vec<String>,
    grammar: Option<Format>,
    details: bool,
    top_n_tokens: usize,
    return_full_text: Option<bool>,
}

/// What a reply shows, besides its own text.
pub struct Shown {
    pub details: bool,
    /// Set if tokens are drawn at random.
    pub seed: Option<u64>,
    /// What `generated_text` begins with.
    pub prefix: String,
}

impl Call {
    pub async fn read(call: Request) -> Result<Call, Failure> {
        let Body { mut json, cache_scope } = Body::read(call).await?;
        if let Some(parameters) = json.get_mut("parameters") {
            body::tidy(parameters);
        }
        let unsupported = body::refuse(&json["parameters"], UNSUPPORTED).err();
        Ok(Call { cache_scope, unsupported, ..body::parse(&json)? })
    }

    /// `full_text` is the route's default for `return_full_text`.
    pub fn request(
        self,
        streams: bool,
        full_text: bool,
    ) -> Result<(GenerateRequest, Shown), Failure> {
        let Call { inputs, parameters, cache_scope, unsupported, .. } = self;
        unsupported.map_or(Ok(()), Err)?;
        let draw = parameters.draw()?;
        let Parameters { details, top_n_tokens: top, .. } = parameters;
        let full_text = parameters.return_full_text.unwrap_or(full_text);
        let prefix = if full_text { inputs.clone() } else { String::new() };
        let penalties = Penalties {
            repetition: parameters.repetition_penalty.unwrap_or(1.0),
            share: parameters.frequency_penalty,
            ..Penalties::default()
        };
        let request = GenerateRequest {
            score_prompt: false,
            adapter: None,
            prompt: Prompt::Text(inputs),
            truncate: parameters.truncate,
            max_new_tokens: parameters.max_new_tokens,
            sampling: Sampling { draw, penalties, logit_bias: Vec::new() },
            logprobs: if streams || details { Logprobs::Filtered { top } } else { Logprobs::None },
            stops: Stops { strings: parameters.stop, keep: true },
            grammar: parameters.grammar.map_or(Ok(None), Format::grammar)?,
            cache_scope,
        };
        Ok((request, Shown { details, seed: draw.map(|draw| draw.seed), prefix }))
    }
}

impl Parameters {
    /// Any setting that shapes the distribution turns sampling on.
    fn draw(&self) -> Result<Option<Draw>, Failure> {
        for (name, mass) in [("top_p", self.top_p), ("typical_p", self.typical_p)] {
            if mass.is_some_and(|mass| mass <= 0.0 || mass >= 1.0) {
                return Err(Failure::invalid(format!("`{name}` must be > 0.0 and < 1.0")));
            }
        }
        if self.top_k.is_some_and(|top_k| top_k <= 0) {
            return Err(Failure::invalid("`top_k` must be strictly positive"));
        }
        let draw = Draw {
            seed: self.seed.unwrap_or_else(rand::random),
            temperature: self.temperature.unwrap_or(1.0),
            top_k: self.top_k.unwrap_or(0) as usize,
            top_p: self.top_p.unwrap_or(1.0),
            min_p: self.min_p,
            typical_p: self.typical_p.unwrap_or(1.0),
        };
        Ok((self.do_sample || draw != Draw::seeded(draw.seed)).then_some(draw))
    }
}
