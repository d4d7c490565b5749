//! Speculation: which guesses at the next tokens a step should check.
//!
//! A step with few rows is bound by reading the weights, so further rows are nearly free. A guess
//! is checked if its odds of saving a step outweigh what its row costs.

mod lookup;
mod model;
mod record;

use super::StartError;
use super::job::Job;
use crate::kernels::Isa;
use crate::llama::{Context, Model};
use crate::schedule::Scheduler;
use lookup::Lookup;
use model::{Agreement, DraftModel};
use std::sync::Arc;

const MAX_DRAFT: usize = 24;
/// A change in the number of rows makes llama.cpp build its graph again, so a step's first
/// guess must be this good.
const LEAST_ODDS: f32 = 0.16;

/// What has been learnt about guessing one sequence.
#[derive(Default)]
pub struct Guesses {
    lookup: Lookup,
    agreement: Agreement,
}

pub struct Drafter {
    model: Option<DraftModel>,
    /// The rows whose arithmetic takes as long as reading the weights does.
    balance: f32,
}

impl Drafter {
    /// Gives `None` if checking a guess could change a reply. `served` must have computed a step.
    pub fn new(served: &Context, model: Option<Arc<Model>>) -> Result<Option<Drafter>, StartError> {
        let obstacle = match (served.model().is_invariant(), served.can_take_back()) {
            (false, _) => Some("stock kernels compute part of the served model"),
            (_, false) => Some("the served model cannot take a wrong guess back"),
            _ => None,
        };
        match (obstacle, &model) {
            (None, _) => {}
            (Some(obstacle), Some(_)) => return Err(StartError::Draft(obstacle)),
            (Some(obstacle), None) => {
                tracing::info!("Speculation is off, since {obstacle}");
                return Ok(None);
            }
        }
        let model = model.map(|model| DraftModel::new(model, served)).transpose()?;
        let pace = served.model().isa().map_or(1.0, Isa::tokens_per_byte);
        let balance = pace * served.model().bytes_per_weight();
        Ok(Some(Drafter { model, balance }))
    }

    /// The time of a step, in units of reading the weights. The two bounds overlap, but not fully.
    fn step_cost(&self, rows: usize) -> f32 {
        let arithmetic = rows as f32 / self.balance;
        0.75 * arithmetic.hypot(1.0) + 0.25 * arithmetic
    }

    pub fn propose(&mut self, scheduler: &mut Scheduler<Job>) {
        let backlog = scheduler.backlog();
        // An adapter's products are stock ones.
        let mut sequences: Vec<_> =
            scheduler.draftable().filter(|(_, s)| s.adapter.is_none()).collect();

        let mut guesses = Vec::new();
        for (index, (_, sequence)) in sequences.iter_mut().enumerate() {
            let most = MAX_DRAFT.min(sequence.job.tokens_left() - 1);
            let found = sequence.job.guesses.lookup.guess(&sequence.tokens).take(most);
            guesses.extend(found.map(|(token, odds)| (odds, index, token)));
            sequence.draft.clear();
        }
        // Likeliest first, while each raises the tokens that the step gives for its time.
        guesses.sort_by(|a, b| b.0.total_cmp(&a.0));
        let (mut rows, mut gain) = (backlog, backlog as f32);
        for (odds, index, token) in guesses {
            let pays = (gain + odds) / self.step_cost(rows + 1) > gain / self.step_cost(rows);
            if !pays || (rows == backlog && odds < LEAST_ODDS) {
                break;
            }
            sequences[index].1.draft.push(token);
            (rows, gain) = (rows + 1, gain + odds);
        }

        let (step, row) =
            (self.step_cost(rows), self.step_cost(rows + 2) - self.step_cost(rows + 1));
        let Some(model) = &mut self.model else { return };
        model.retain(|slot| sequences.iter().any(|&(running, _)| running == slot));
        // What a guess must be worth, in tokens, to pay for its step of the small model and its row.
        let price = (model.cost + row) * gain / step;
        for (slot, sequence) in sequences {
            let (job, tokens) = (&mut sequence.job, &sequence.tokens);
            let odds = job.guesses.agreement.odds(tokens);
            let most = MAX_DRAFT.min(job.tokens_left() - 1) as i32;
            let count = (1..=most).take_while(|&count| odds.powi(count) > price).count();
            if count > sequence.draft.len() {
                sequence.draft = model.guess(slot, tokens, job.sampler.twin(tokens.len()), count);
                job.guesses.agreement.expect(tokens.len(), &sequence.draft);
            }
        }
    }
}
