//! A context for a model that encodes its prompts, and decodes replies to them.

use super::pass::Input;
use super::{Context, ContextOptions, DecodeError, Error, Model, Row};
use crate::TokenId;
use std::sync::Arc;

/// A sequence's prompt.
pub struct Source<'a> {
    pub sequence: usize,
    pub tokens: &'a [TokenId],
    /// How many positions of its reply the pool holds.
    pub decoded: usize,
}

pub struct EncoderDecoder {
    context: Context,
    /// The sequences whose prompts llama.cpp holds.
    encoded: Vec<usize>,
}

impl EncoderDecoder {
    /// `options.rows` also bounds the tokens that are encoded together.
    pub fn new(model: Arc<Model>, options: ContextOptions) -> Result<EncoderDecoder, Error> {
        let context = Context::for_encoding(model, options, |_| ())?;
        Ok(EncoderDecoder { context, encoded: Vec::new() })
    }

    /// Replaces all the prompts that replies can see. What they have in the pool stays.
    pub fn encode(
        &mut self,
        sources: &[Source],
        adapter: Option<usize>,
    ) -> Result<(), DecodeError> {
        self.encoded.clear();
        self.context.use_adapter(adapter);
        // llama.cpp insists that positions go on from those in the pool. T5 sees only their
        // differences.
        self.context.encode(sources.iter().flat_map(|&Source { sequence, tokens, decoded }| {
            tokens.iter().zip(decoded..).map(move |(&id, at)| (Input::Token(id), sequence, at))
        }))?;
        self.encoded.extend(sources.iter().map(|source| source.sequence));
        Ok(())
    }

    /// Like [`Context::decode`], for sequences of the last [`encode`](Self::encode).
    pub fn decode(&mut self, rows: &[Row]) -> Result<(), DecodeError> {
        let unknown = rows.iter().find(|row| !self.encoded.contains(&row.sequence));
        assert!(unknown.is_none(), "{unknown:?} has no prompt");
        self.context.decode(rows)
    }

    pub fn logits(&mut self, row: usize) -> &mut [f32] {
        self.context.logits(row)
    }

    /// Frees what a sequence has in the pool.
    pub fn clear(&mut self, sequence: usize) {
        self.context.truncate(sequence, 0);
    }

    pub fn options(&self) -> ContextOptions {
        self.context.options()
    }
}
