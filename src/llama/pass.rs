//! Tokens that an encoder takes in one call, all of which give an output.

use super::batch::Batch;
use super::{Context, ContextOptions, DecodeError, Error, Model, Row, log, sys};
use crate::TokenId;
use std::ptr::NonNull;
use std::sync::Arc;

/// What a row begins with.
pub enum Input {
    Token(TokenId),
    /// In place of a token's own embedding.
    Vector(Vec<f32>),
}

impl Context {
    /// A context whose rows always go in one pass, as an encoder's must.
    pub(super) fn for_encoding(
        model: Arc<Model>,
        options: ContextOptions,
        adjust: impl FnOnce(&mut sys::llama_context_params),
    ) -> Result<Context, Error> {
        Context::adjusted(model, options, |params| {
            params.n_ubatch = params.n_batch;
            params.pooling_type = sys::LLAMA_POOLING_TYPE_NONE;
            adjust(params);
        })
    }

    /// Computes inputs, each with its sequence and its position. Fails on a bad id, and past the
    /// rows of a context that must be one [for encoding](Context::for_encoding).
    pub(super) fn encode(
        &mut self,
        inputs: impl IntoIterator<Item = (Input, usize, usize)>,
    ) -> Result<(), DecodeError> {
        // A model that has no cache is sent on from there to its encoder.
        let kind = match self.model().has_encoder() {
            true => sys::LLAMA_PROCESS_TYPE_ENCODE,
            false => sys::LLAMA_PROCESS_TYPE_DECODE,
        };
        let compute = || {
            // SAFETY: the batch lasts for this call.
            let mut batch = unsafe { Batch::new(NonNull::new(self.raw())?) };
            for (input, sequence, position) in inputs {
                let row = Row { token: 0, sequence, position, wants_logits: true };
                match input {
                    Input::Token(token) => batch.add_token(Row { token, ..row }, position)?,
                    Input::Vector(values) => batch.add_values(row, &values, [position; 3])?,
                }
            }
            // SAFETY: the batch is this context's, and has taken no more rows than one pass does.
            (unsafe { sys::llama_process(self.raw(), kind, batch.raw()) } == 0).then_some(())
        };
        log::explained(compute).map_err(DecodeError)
    }
}

impl Model {
    /// Tokens in one pass: `most`, unless the operator has asked for fewer.
    pub fn pass_tokens(&self, most: usize) -> usize {
        self.settings.physical_batch.map_or(most, |tokens| most.min(tokens.get() as usize))
    }
}
