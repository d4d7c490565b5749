//! Speculation: which guesses at the next tokens a step should check.
//!
//! A step with few rows is bound by reading the weights, so further rows are nearly free. A guess
//! is checked if its odds of saving a step outweigh what its row costs.

mod lookup;

pub use lookup::Guesser;

use super::StartError;
use super::job::Job;
use crate::llama::{Context, Model};
use crate::schedule::Scheduler;
use std::sync::Arc;

const MAX_DRAFT: usize = 24;

pub struct Drafter;

impl Drafter {
    pub fn new(_served: &Context, _model: Option<Arc<Model>>) -> Result<Drafter, StartError> {
        Ok(Drafter)
    }

    pub fn propose(&mut self, scheduler: &mut Scheduler<Job>) {
        let least_odds = (scheduler.backlog() as f32 * 0.1).clamp(0.15, 0.9);
        for (_, sequence) in scheduler.draftable() {
            let most = MAX_DRAFT.min(sequence.job.tokens_left() - 1);
            let guesses = sequence.job.guesser.guess(&sequence.tokens).take(most);
            let likely = guesses.take_while(|&(_, odds)| odds > least_odds);
            sequence.draft = likely.map(|(token, _)| token).collect();
        }
    }
}
