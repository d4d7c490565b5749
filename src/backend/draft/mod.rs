//! Speculation: which guesses at the next tokens a step should check.
//!
//! A step with few rows is bound by reading the weights, so further rows are nearly free. A guess
//! is checked if its odds of saving a step outweigh what its row costs.

mod lookup;
mod model;
mod record;

use super::job::Job;
use super::{StartError, is_stand_in};
use crate::kernels::Isa;
use crate::llama::{Context, Model};
use crate::schedule::{Scheduler, Sequence, Slot};
use lookup::Lookup;
use model::{Agreement, DraftModel};
use std::sync::Arc;

const MAX_DRAFT: usize = 24;
/// A change in the number of rows makes llama.cpp build its graph again, and so does the change
/// back. The two take about as long as reading so many bytes of weights.
const REBUILD_BYTES: f32 = 45e6;
/// About so much of a mixture's weights lies in its experts.
const EXPERT_WEIGHTS: f32 = 0.9;

/// What has been learnt about guessing one sequence.
#[derive(Default)]
pub struct Guesses {
    lookup: Lookup,
    agreement: Agreement,
}

pub struct Drafter {
    served: Arc<Model>,
    model: Option<DraftModel>,
    /// The rows whose arithmetic takes as long as reading the weights does.
    balance: f32,
    /// The share of the experts that one row reads; 1 without experts.
    expert_use: f32,
    /// What building the graph again costs, in units of reading the weights.
    rebuild: f32,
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
        let rebuild = REBUILD_BYTES / served.model().weight_bytes() as f32;
        Ok(Some(Drafter {
            served: served.model().clone(),
            expert_use: served.model().expert_use(),
            model,
            balance,
            rebuild,
        }))
    }

    pub fn propose(&mut self, scheduler: &mut Scheduler<Job>) {
        let rows = scheduler.backlog();
        let mut step =
            Step { balance: self.balance, expert_use: self.expert_use, rows, gain: rows as f32 };
        // An adapter can bring stock products, which shows once its prompt has been computed.
        let is_invariant = self.served.is_invariant();
        let mut sequences: Vec<_> =
            scheduler.draftable().filter(|(_, s)| is_invariant || s.adapter.is_none()).collect();
        draft_from_text(&mut sequences, &mut step, self.rebuild);
        if let Some(model) = &mut self.model {
            draft_from_model(model, sequences, &step);
        }
    }
}

/// The step that is being filled with guesses.
#[derive(Clone, Copy)]
struct Step {
    balance: f32,
    expert_use: f32,
    rows: usize,
    /// The tokens that it is expected to give.
    gain: f32,
}

impl Step {
    /// Its time with `more` rows, in units of reading the weights. The two bounds overlap, but not
    /// fully.
    fn cost(&self, more: usize) -> f32 {
        let rows = self.rows + more;
        let arithmetic = rows as f32 * self.reads(1) / self.balance;
        0.75 * arithmetic.hypot(self.reads(rows)) + 0.25 * arithmetic
    }

    /// The share of the weights that so many rows read, if each picks its experts at random.
    fn reads(&self, rows: usize) -> f32 {
        1.0 - EXPERT_WEIGHTS * (1.0 - self.expert_use).powi(rows.max(1) as i32)
    }
}

fn longest_draft(job: &Job) -> usize {
    MAX_DRAFT.min(job.tokens_left() - 1)
}

fn draft_from_text(sequences: &mut [(Slot, &mut Sequence<Job>)], step: &mut Step, rebuild: f32) {
    let mut guesses = Vec::new();
    for (index, (_, sequence)) in sequences.iter_mut().enumerate() {
        let most = longest_draft(&sequence.job);
        let found = sequence.job.guesses.lookup.guess(&sequence.tokens).take(most);
        let found = found.take_while(|&(token, _)| !is_stand_in(token));
        guesses.extend(found.map(|(token, odds)| (odds, index, token)));
        sequence.draft.clear();
    }
    // Likeliest first, while each raises the tokens that the step gives for its time.
    guesses.sort_by(|a, b| b.0.total_cmp(&a.0));
    let (mut fuller, mut taken) = (*step, 0);
    while let Some(&(odds, ..)) = guesses.get(taken)
        && (fuller.gain + odds) / fuller.cost(1) > fuller.gain / fuller.cost(0)
    {
        (fuller.rows, fuller.gain, taken) = (fuller.rows + 1, fuller.gain + odds, taken + 1);
    }
    if fuller.gain / (fuller.cost(0) + rebuild) > step.gain / step.cost(0) {
        *step = fuller;
        guesses[..taken].iter().for_each(|&(_, index, token)| sequences[index].1.draft.push(token));
    }
}

/// Replaces each draft for which the model promises a longer one.
fn draft_from_model(
    model: &mut DraftModel,
    sequences: Vec<(Slot, &mut Sequence<Job>)>,
    step: &Step,
) {
    model.retain(|slot| sequences.iter().any(|&(running, _)| running == slot));
    // What a guess must be worth, in tokens, to pay for its step of the small model and its row.
    let price = (model.cost + step.cost(2) - step.cost(1)) * step.gain / step.cost(0);
    for (slot, sequence) in sequences {
        let (job, tokens) = (&mut sequence.job, &sequence.tokens);
        let odds = job.guesses.agreement.odds(tokens);
        let counts = 1..=longest_draft(job) as i32;
        let count = counts.take_while(|&count| odds.powi(count) > price).count();
        if count > sequence.draft.len() {
            sequence.draft = model.guess(slot, tokens, job.sampler.twin(), count);
            job.guesses.agreement.expect(tokens.len(), &sequence.draft);
        }
    }
}
