//! What a model is for: generating, embedding or ranking.

use super::{Model, sys};
use crate::TokenId;

/// How the states of a text's tokens become one vector.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
pub enum Pooling {
    /// The mean of them all.
    Mean,
    /// That of the first token.
    Cls,
    /// That of the last token.
    Last,
    /// A score from the model's classifier, for reranking.
    Rank,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Continues a prompt, and embeds texts too.
    Decoder,
    /// Reads a prompt whole, and then writes a reply.
    EncoderDecoder,
    /// Only embeds texts, or only ranks them.
    Encoder,
}

impl Model {
    /// `None` for diffusion models, and for parts of models that cannot run alone.
    pub fn role(&self) -> Option<Role> {
        if self.ask(sys::llama_model_is_diffusion) {
            None
        } else if self.has_encoder() && self.ask(sys::llama_model_has_decoder) {
            self.is(&["t5"]).then_some(Role::EncoderDecoder)
        } else if self.reads_in_parts() && self.own_pooling().is_none() {
            Some(Role::Decoder)
        } else {
            Some(Role::Encoder)
        }
    }

    /// The operator's choice, or the file's, or the mean. `None` if the model gives no vectors.
    pub fn pooling(&self) -> Option<Pooling> {
        let pooling = self.settings.pooling.or(self.own_pooling()).unwrap_or(Pooling::Mean);
        let pools = matches!(self.role(), Some(Role::Decoder | Role::Encoder));
        (pools && (pooling != Pooling::Rank || self.has_scores())).then_some(pooling)
    }

    fn own_pooling(&self) -> Option<Pooling> {
        match self.architecture_value("pooling_type") {
            Some(sys::LLAMA_POOLING_TYPE_MEAN) => Some(Pooling::Mean),
            Some(sys::LLAMA_POOLING_TYPE_CLS) => Some(Pooling::Cls),
            Some(sys::LLAMA_POOLING_TYPE_LAST) => Some(Pooling::Last),
            // Most rerankers' files name no pooling.
            _ => self.has_scores().then_some(Pooling::Rank),
        }
    }

    /// Whether a classifier gives one score for a text, and not one for each of several labels.
    fn has_scores(&self) -> bool {
        let classifier = self.table(c"cls.output.weight").or(self.table(c"cls.weight"));
        classifier.is_some_and(|last| last.rows() == if self.says_yes_or_no() { 2 } else { 1 })
    }

    /// Whether its classifier gives the probabilities of "yes" and "no", and not a logit.
    pub(super) fn says_yes_or_no(&self) -> bool {
        self.is(&["qwen3", "qwen3vl"])
    }

    /// llama.cpp's converter drops the layer that BERT has before its classifier.
    pub fn lacks_pooler(&self) -> bool {
        self.is(&["bert"]) && self.has_scores() && self.table(c"cls.weight").is_none()
    }

    /// Whether a token sees only earlier ones, which a cache holds from pass to pass.
    pub(super) fn reads_in_parts(&self) -> bool {
        self.architecture_value("attention.causal") != Some(false)
            && !self.has_encoder()
            && !self.is(&["gemma-embedding", "llama-embed"])
    }

    pub(super) fn has_encoder(&self) -> bool {
        self.ask(sys::llama_model_has_encoder)
    }

    /// The size of an embedding.
    pub fn dimensions(&self) -> usize {
        self.count(sys::llama_model_n_embd_out)
    }

    /// How many positions there are, if the model has learned each. llama.cpp aborts past them.
    pub fn learned_positions(&self) -> Option<usize> {
        self.table(c"position_embd.weight").map(|table| table.rows())
    }

    /// The token that an encoder-decoder model's replies follow. T5's is its padding.
    pub fn reply_opener(&self) -> TokenId {
        self.count(sys::llama_model_decoder_start_token) as TokenId
    }

    fn is(&self, architectures: &[&str]) -> bool {
        self.metadata("general.architecture").is_some_and(|own| architectures.contains(&&*own))
    }
}
