//! The samplers as callers name them, and the ranges that they must keep to.

use super::{Invalid, Loaded};
use crate::TokenId;
use crate::decode::{Draw, DynamicTemperature, Mirostat, MirostatVersion, Penalties, Sampling};
use crate::llama::Vocab;
use serde::{Deserialize, Deserializer, de};
use serde_json::Value;
use std::collections::BTreeMap;

/// A bias that all but forces or bans its token.
const MAX_BIAS: f32 = 100.0;

/// The samplers under llama-server's names: the fields of every dialect, and the flags of `run`.
#[derive(Clone, Debug, Default, Deserialize)]
#[cfg_attr(feature = "cli", derive(clap::Args))]
#[serde(default)]
pub struct SamplerOptions {
    /// Flattens the distribution above 1, and sharpens it below; 0 is greedy
    #[cfg_attr(feature = "cli", arg(long, alias = "temp", value_name = "T"))]
    pub temperature: Option<f32>,
    /// How far the temperature follows the model's doubt, either way; 0 is off
    #[cfg_attr(feature = "cli", arg(long, value_name = "T"))]
    pub dynatemp_range: Option<f32>,
    /// The power of the doubt in that; 1 if unset
    #[cfg_attr(feature = "cli", arg(long, value_name = "X", requires = "dynatemp_range"))]
    pub dynatemp_exponent: Option<f32>,
    /// Keep the likeliest so many tokens; 0 and -1 are off
    #[cfg_attr(feature = "cli", arg(long, value_name = "N"))]
    pub top_k: Option<i64>,
    /// Drop the flat tail of the sorted probabilities; 1 is off
    #[cfg_attr(feature = "cli", arg(long, value_name = "Z"))]
    pub tfs_z: Option<f32>,
    /// Keep the likeliest tokens up to this probability; 1 is off
    #[cfg_attr(feature = "cli", arg(long, value_name = "P"))]
    pub top_p: Option<f32>,
    /// Keep the tokens with this share of the likeliest one's probability; 0 is off
    #[cfg_attr(feature = "cli", arg(long, value_name = "P"))]
    pub min_p: Option<f32>,
    /// Keep the most typical tokens up to this probability; 1 is off
    #[cfg_attr(feature = "cli", arg(long, value_name = "P"))]
    pub typical_p: Option<f32>,
    /// Hold the reply's surprise at a target, with mirostat 1 or 2; 0 is off
    #[cfg_attr(feature = "cli", arg(long, value_name = "VERSION"))]
    pub mirostat: Option<i64>,
    /// That target, in bits; 5 if unset
    #[cfg_attr(feature = "cli", arg(long, value_name = "BITS", requires = "mirostat"))]
    pub mirostat_tau: Option<f32>,
    /// How much of each miss mirostat makes up for; 0.1 if unset
    #[cfg_attr(feature = "cli", arg(long, value_name = "RATE", requires = "mirostat"))]
    pub mirostat_eta: Option<f32>,
    /// Divides the logit of a token that the prompt or the reply has; 1 is off
    #[cfg_attr(feature = "cli", arg(long, alias = "repeat-penalty", value_name = "X"))]
    pub repetition_penalty: Option<f32>,
    /// The same. Clients that serve several backends send both names.
    #[cfg_attr(feature = "cli", arg(skip))]
    pub repeat_penalty: Option<f32>,
    /// Lowers a token's logit for each time that the reply has it
    #[cfg_attr(feature = "cli", arg(long, value_name = "X"))]
    pub frequency_penalty: Option<f32>,
    /// Lowers a token's logit if the reply has it
    #[cfg_attr(feature = "cli", arg(long, value_name = "X"))]
    pub presence_penalty: Option<f32>,
    /// The penalties see only the last so many tokens; -1 or unset is all
    #[cfg_attr(feature = "cli", arg(long, value_name = "N"))]
    pub repeat_last_n: Option<i64>,
    /// Whether the penalties apply to the newline too; true if unset
    #[cfg_attr(feature = "cli", arg(long, value_name = "BOOL", hide_possible_values = true))]
    pub penalize_nl: Option<bool>,
    /// Adds -100 to 100 to a token's logit
    #[cfg_attr(feature = "cli", arg(long, value_name = "ID=BIAS", value_parser = bias_flag))]
    #[serde(deserialize_with = "biases")]
    pub logit_bias: Vec<(TokenId, f32)>,
}

impl SamplerOptions {
    /// It draws, unless the temperature or `top_p` is 0.
    pub fn sampling(&self, seed: u64, vocab: &Vocab) -> Result<Sampling, Invalid> {
        let (temperature, top_p) = (self.temperature.unwrap_or(1.0), self.top_p.unwrap_or(1.0));
        let (top_k, window) = (self.top_k.unwrap_or(0), self.repeat_last_n.unwrap_or(-1));
        let mirostat = self.mirostat.unwrap_or(0);
        let repetition = self.repetition_penalty.or(self.repeat_penalty).unwrap_or(1.0);
        let names_agree = self.repeat_penalty.is_none_or(|other| other == repetition);
        Invalid::check_ranges([
            ("repeat_penalty", (names_agree, "equal to `repetition_penalty`, if both are given")),
            ("temperature", not_negative(temperature)),
            ("top_p", fraction(top_p)),
            ("top_k", (top_k >= -1, ">= -1")),
            ("repeat_last_n", (window >= -1, ">= -1")),
            ("mirostat", ((0..=2).contains(&mirostat), "0, 1 or 2")),
        ])?;
        let version = [None, Some(MirostatVersion::One), Some(MirostatVersion::Two)];
        let draw = Draw {
            seed,
            temperature,
            dynamic: self.dynatemp_range.filter(|&range| range != 0.0).map(|range| {
                DynamicTemperature { range, exponent: self.dynatemp_exponent.unwrap_or(1.0) }
            }),
            top_k: top_k.max(0) as usize,
            tfs_z: self.tfs_z.unwrap_or(1.0),
            top_p,
            min_p: self.min_p.unwrap_or(0.0),
            typical_p: self.typical_p.unwrap_or(1.0),
            mirostat: version[mirostat as usize].map(Mirostat::new).map(|usual| Mirostat {
                tau: self.mirostat_tau.unwrap_or(usual.tau),
                eta: self.mirostat_eta.unwrap_or(usual.eta),
                ..usual
            }),
        };
        let penalties = Penalties {
            repetition,
            share: 0.0,
            frequency: self.frequency_penalty.unwrap_or(0.0),
            presence: self.presence_penalty.unwrap_or(0.0),
            window: window.try_into().ok(),
            spared: vocab.newline().filter(|_| self.penalize_nl == Some(false)),
        };
        let draw = (temperature > 0.0 && top_p > 0.0).then_some(draw);
        Ok(Sampling { draw, penalties, logit_bias: self.logit_bias.clone() })
    }
}

/// OpenAI's object, or llama-server's pairs, in which `false` bans a token.
fn biases<'de, D: Deserializer<'de>>(field: D) -> Result<Vec<(TokenId, f32)>, D::Error> {
    let pair = |pair| {
        let (token, bias): (TokenId, Value) = Deserialize::deserialize(pair)?;
        Ok((token, if bias == false { -MAX_BIAS } else { f32::deserialize(bias)? }))
    };
    let biases: Result<BTreeMap<_, _>, serde_json::Error> = match Value::deserialize(field)? {
        // TGI takes an array of numbers, and ignores it.
        Value::Array(numbers) if numbers.iter().all(|bias| bias == 0.0) => Ok(BTreeMap::new()),
        Value::Array(pairs) => pairs.into_iter().map(pair).collect(),
        object => BTreeMap::deserialize(object),
    };
    biases.map(Vec::from_iter).map_err(de::Error::custom)
}

#[cfg(feature = "cli")]
fn bias_flag(text: &str) -> Result<(TokenId, f32), &'static str> {
    let pair = text.split_once('=').and_then(|(id, bias)| id.parse().ok().zip(bias.parse().ok()));
    pair.ok_or("expected a token's id and a number, such as 198=-5")
}

impl Loaded {
    pub(super) fn check_sampling(&self, sampling: &Sampling) -> Result<(), Invalid> {
        let Sampling { draw, penalties, logit_bias } = sampling;
        let draw = draw.unwrap_or(Draw::seeded(0));
        let (range, exponent) = draw.dynamic.map_or((0.0, 0.0), |d| (d.range, d.exponent));
        let (tau, eta) = draw.mirostat.map_or((0.0, 0.0), |m| (m.tau, m.eta));
        let positive = |x: f32| (x > 0.0 && x.is_finite(), "strictly positive");
        let mass = |x: f32| (x > 0.0 && x <= 1.0, "> 0.0 and <= 1.0");
        let penalty = |x: f32| (x.abs() <= 2.0, ">= -2.0 and <= 2.0");
        let biases = logit_bias.iter().all(|(_, bias)| bias.abs() <= MAX_BIAS);
        // Each rule is written so that NaN and infinity break it.
        Invalid::check_ranges([
            ("temperature", positive(draw.temperature)),
            ("dynatemp_range", not_negative(range)),
            ("dynatemp_exponent", not_negative(exponent)),
            ("tfs_z", fraction(draw.tfs_z)),
            ("top_p", mass(draw.top_p)),
            ("min_p", fraction(draw.min_p)),
            ("typical_p", mass(draw.typical_p)),
            ("mirostat_tau", not_negative(tau)),
            ("mirostat_eta", not_negative(eta)),
            ("repetition_penalty", positive(penalties.repetition)),
            ("frequency_penalty", penalty(penalties.share)),
            ("frequency_penalty", penalty(penalties.frequency)),
            ("presence_penalty", penalty(penalties.presence)),
            ("logit_bias", (biases, ">= -100 and <= 100")),
        ])?;
        self.check_ids(logit_bias.iter().map(|(id, _)| id))
    }
}

fn not_negative(x: f32) -> (bool, &'static str) {
    (x >= 0.0 && x.is_finite(), ">= 0.0")
}

fn fraction(x: f32) -> (bool, &'static str) {
    ((0.0..=1.0).contains(&x), ">= 0.0 and <= 1.0")
}
