//! What TGI's router asks for, as the engine's request.

use super::Failure;
use crate::decode::{Draw, GrammarSource, Logprobs, Penalties, Sampling, Stops};
use crate::engine::{GenerateRequest, Loaded, Prompt};

/// The router's `ValidGenerateRequest`, flattened.
pub struct Request {
    /// The engine tokenizes it anew: the router's ids lose BOS to `truncate`, and may be those of
    /// another model's tokenizer.
    pub inputs: String,
    pub input_length: usize,
    /// The longest prompt allowed, if the caller set none.
    pub truncate: usize,
    /// The router has applied the chat template, so OpenAI's rules hold.
    pub is_chat: bool,
    pub max_total_new_tokens: usize,
    pub do_sample: bool,
    pub draw: Draw,
    pub repetition_penalty: f32,
    pub frequency_penalty: f32,
    pub watermark: bool,
    pub regex: Option<String>,
    pub stop_sequences: Vec<String>,
    pub top_n_tokens: usize,
    pub decoder_input_details: bool,
    /// On OpenAI's routes it is the `model`, which may be any name.
    pub adapter_id: Option<String>,
}

impl Request {
    pub(super) fn for_engine(self, loaded: &Loaded) -> Result<GenerateRequest, Failure> {
        if self.watermark {
            return Err(Failure::Invalid("`watermark` is not supported".into()));
        }
        let (budget, sampling) = (self.max_total_new_tokens, self.sampling());
        Ok(GenerateRequest {
            truncate: Some(self.truncate).filter(|&truncate| truncate == self.input_length),
            // All of it in one go, so that the router never restarts a reply from its text.
            max_new_tokens: (self.input_length + budget != loaded.fit.max_total_tokens)
                .then_some(budget),
            sampling,
            logprobs: Logprobs::Filtered { top: self.top_n_tokens },
            score_prompt: self.decoder_input_details,
            adapter: self.adapter_id.filter(|name| loaded.adapters.contains(name)),
            stops: Stops { strings: self.stop_sequences, keep: !self.is_chat },
            grammar: self.regex.map(GrammarSource::Regex),
            ..GenerateRequest::new(Prompt::Text(self.inputs))
        })
    }

    fn sampling(&self) -> Sampling {
        let Request { draw, repetition_penalty: repetition, frequency_penalty, .. } = *self;
        let (samples, penalties) = if self.is_chat {
            // The router sends a chat's presence penalty, plus 2, as a repetition penalty.
            let presence = if repetition == 1.0 { 0.0 } else { repetition - 2.0 };
            (
                self.do_sample,
                Penalties { presence, frequency: frequency_penalty, ..Penalties::default() },
            )
        } else {
            let penalties =
                Penalties { repetition, share: frequency_penalty, ..Penalties::default() };
            (self.do_sample || draw != Draw::seeded(draw.seed), penalties)
        };
        Sampling { draw: samples.then_some(draw), penalties, ..Sampling::default() }
    }
}
