//! Guesses from a small model with the same vocabulary.

use super::record::Record;
use crate::TokenId;
use crate::backend::StartError;
use crate::decode::Sampler;
use crate::llama::{Context, ContextOptions, DecodeError, Model, Row};
use crate::schedule::{Slot, common_prefix};
use std::collections::HashMap;
use std::sync::Arc;

/// Tokens that it reads in one step to catch up with a sequence, so that streams keep flowing.
const CATCH_UP: usize = 256;
/// How often a small model of the same family agrees with a large one.
const PRIOR_ODDS: f32 = 0.65;

/// How the draft model has done on one sequence.
#[derive(Default)]
pub struct Agreement {
    record: Record,
    /// The last guesses, and the position of the first.
    last: (usize, Vec<TokenId>),
}

impl Agreement {
    /// Scores the last guesses against `tokens`, and returns the odds of the next.
    pub fn odds(&mut self, tokens: &[TokenId]) -> f32 {
        let (position, guessed) = std::mem::take(&mut self.last);
        let right = common_prefix(&guessed, &tokens[position..]);
        (0..guessed.len().min(right + 1)).for_each(|index| self.record.note(index < right));
        if guessed.is_empty() {
            self.record.fade();
        }
        self.record.odds(PRIOR_ODDS)
    }

    pub fn expect(&mut self, position: usize, guessed: &[TokenId]) {
        self.last = (position, guessed.to_vec());
    }
}

pub struct DraftModel {
    context: Context,
    /// What each slot has computed.
    slots: HashMap<Slot, Vec<TokenId>>,
    /// Sizes of one family pad their vocabularies differently. These tokens are in both.
    shared_tokens: usize,
    /// What one of its steps costs, in steps of the served model.
    pub cost: f32,
}

impl DraftModel {
    pub fn new(model: Arc<Model>, served: &Context) -> Result<DraftModel, StartError> {
        let (ours, theirs) = (model.vocab(), served.model().vocab());
        let shared_tokens = ours.size().min(theirs.size());
        let differs = |id| !theirs.is_special(id) && ours.bytes(id) != theirs.bytes(id);
        if (0..shared_tokens as TokenId).any(differs) {
            return Err(StartError::Draft("its vocabulary is not the served model's"));
        }
        if !model.generates_text() {
            return Err(StartError::Draft("it does not generate text"));
        }
        if model.has_running_state() {
            return Err(StartError::Draft("a recurrent model cannot take a wrong guess back"));
        }
        let cost = model.weight_bytes() as f32 / served.model().weight_bytes() as f32;
        let context = Context::new(model, ContextOptions { rows: CATCH_UP, ..served.options() })?;
        Ok(DraftModel { context, slots: HashMap::new(), shared_tokens, cost })
    }

    /// Up to `count` tokens to follow `tokens`.
    ///
    /// `sampler` draws with the random numbers that the sequence itself will use, so that the two
    /// models agree on sampled text too.
    pub fn guess(
        &mut self,
        slot: Slot,
        tokens: &[TokenId],
        mut sampler: Sampler,
        count: usize,
    ) -> Vec<TokenId> {
        let mut text = tokens.to_vec();
        while text.len() < tokens.len() + count
            && let Ok(Some(row)) = self.read(slot, &text)
            && let Ok(choice) = sampler.choose(&mut self.context.logits(row)[..self.shared_tokens])
        {
            text.push(choice.token);
        }
        text.split_off(tokens.len())
    }

    /// Frees the slots that are not `wanted`.
    pub fn retain(&mut self, wanted: impl Fn(Slot) -> bool) {
        for (slot, _) in self.slots.extract_if(|&slot, _| !wanted(slot)) {
            self.context.truncate(slot, 0);
        }
    }

    /// Computes more of `text`. Returns the row of its last token, if it got that far.
    fn read(&mut self, slot: Slot, text: &[TokenId]) -> Result<Option<usize>, DecodeError> {
        let held: usize = self.slots.values().map(Vec::len).sum();
        let computed = self.slots.entry(slot).or_default();
        let mut start = common_prefix(computed, &text[..text.len() - 1]);
        let room = self.context.options().cells - (held - computed.len());
        if start < computed.len() {
            start = if self.context.can_resume(slot, start) { start } else { 0 };
            self.context.truncate(slot, start);
            computed.truncate(start);
        }
        // Prefixes are not shared here, so this pool can fill before the served model's does.
        if text.len() > room {
            return Ok(None);
        }
        let end = text.len().min(start + CATCH_UP);
        let row = |position: usize| Row {
            token: text[position].min(self.shared_tokens as TokenId - 1),
            sequence: slot,
            position,
            wants_logits: position + 1 == text.len(),
        };
        let rows: Vec<Row> = (start..end).map(row).collect();
        self.context.decode(&rows).inspect_err(|_| self.context.truncate(slot, start))?;
        computed.extend(&text[start..end]);
        Ok((end == text.len()).then(|| rows.len() - 1))
    }
}
