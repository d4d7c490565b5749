//! Threads, the KV pool and token limits that follow the model and the host.

mod bill;
mod cgroup;
mod host;
mod needs;
#[cfg(test)]
mod tests;

pub use bill::Bill;
pub use host::{Host, Memory};
pub use needs::{Extras, Needs};

use crate::llama::Role;
use std::num::NonZeroUsize;
use std::ops::RangeInclusive;
use tracing::{info, warn};

/// llama.cpp sizes its pool in multiples of this.
const POOL_STEP: usize = 256;
/// On a machine that others may use too, the default pool takes at most this part of its memory.
const POOL_SHARE: u64 = 8;
/// The default pool has no more cells than this, since llama.cpp scans them all at each step.
const DEFAULT_MAX_CELLS: usize = 32_768;
/// The same for an encoder-decoder model, whose pool holds only replies.
const DEFAULT_REPLY_CELLS: usize = 8192;
/// The sequences of a model with a running state. Each takes memory for one, used or not.
const STATE_SLOTS: RangeInclusive<u64> = 3..=24;
/// Tokens in a step, best first. The smaller are nearly as fast, and their logits take less memory.
const STEP_ROWS: [usize; 4] = [512, 256, 128, 64];
/// What saved states may take on their way to the disk, or from it, however small the pool is.
const USUAL_TRANSIT_BYTES: u64 = 256 << 20;

/// What the operator has fixed. The rest is chosen.
#[derive(Clone, Copy, Debug, Default)]
pub struct Wishes {
    pub threads: Option<NonZeroUsize>,
    /// Tokens in the KV pool: TGI's `max_batch_total_tokens`.
    pub pool_tokens: Option<NonZeroUsize>,
    pub max_total_tokens: Option<NonZeroUsize>,
    pub max_input_tokens: Option<NonZeroUsize>,
    /// Requests come one at a time, so the pool need hold only the longest.
    pub alone: bool,
}

/// The sizes to serve with.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Fit {
    pub threads: usize,
    pub pool_tokens: usize,
    /// With the running states, of a model that has them.
    pub pool_bytes: u64,
    /// How many running states there is memory for.
    pub state_slots: usize,
    /// Tokens in one step of a decoder.
    pub step_rows: usize,
    /// Of one request: its prompt and its reply together.
    pub max_total_tokens: usize,
    pub max_input_tokens: usize,
    /// Of a text to embed, or of a query with a document. 0 if there is no memory for that.
    pub max_text_tokens: usize,
    /// For saved states on their way to the disk, and as much for those that come from it.
    pub transit_bytes: u64,
    /// For images that are being read, and for those that are cached.
    pub image_bytes: u64,
}

#[derive(Debug, thiserror::Error, PartialEq, Eq)]
pub enum FitError {
    #[error("cannot read this host's memory size: {0}")]
    Host(String),
    #[error("--max-total-tokens {0} is more than --max-batch-total-tokens {1}")]
    TotalOverPool(usize, usize),
    #[error("--max-input-tokens {0} leaves no room for a reply within {1} total tokens")]
    InputOverTotal(usize, usize),
    #[error("--max-input-tokens {0} is more than the {1} tokens that a text can have")]
    InputOverText(usize, usize),
    #[error("the model needs {bill}, which does not fit in {memory}")]
    OutOfMemory { bill: Bill, memory: Memory },
}

impl Wishes {
    /// Logs what it chooses, and why.
    pub fn fit(self, needs: Needs, host: Host) -> Result<Fit, FitError> {
        let (threads, memory) = (host.threads(self.threads), &host.memory);
        let spare = memory.free().saturating_sub(needs.fixed().total());
        let (fewest_slots, most_slots) = STATE_SLOTS.into_inner();
        // An encoder has no use for the rest, and what is saved has copies on its way.
        let parts = match needs.role {
            Role::Encoder => 1,
            _ if needs.saves_states => 4,
            _ => 2,
        };
        let slots = (spare / parts).checked_div(needs.state_bytes).unwrap_or(most_slots);
        let state_slots = slots.clamp(fewest_slots, most_slots) as usize;

        let for_pool = spare.saturating_sub(state_slots as u64 * needs.state_bytes) / parts;
        let share = if memory.source.is_some() { u64::MAX } else { memory.bytes / POOL_SHARE };
        let (longest, most_cells) = defaults(needs);
        let mut cells = (for_pool.min(share) / needs.cell_bytes.max(1)).min(most_cells as u64);
        // The rest mostly pays for all that grows with the pool. If not, the pool gives way.
        let (fit, bill, left) = loop {
            let base = Fit { threads, state_slots, ..self.lengths(needs, cells as usize)? };
            let (fit, bill) = base.priced(needs, spare);
            match bill.left_of(memory) {
                Ok(left) => break (fit, bill, left),
                Err(error) if cells <= POOL_STEP as u64 => return Err(error),
                Err(_) => cells -= POOL_STEP as u64,
            }
        };
        info!("Memory: up to {bill} of {memory}");

        if state_slots < most_slots as usize {
            warn!(
                "There is memory for the running states of only {state_slots} sequences, not \
                 {most_slots}"
            );
        }
        let is_chosen = self.pool_tokens.is_none() && self.max_total_tokens.is_none();
        if is_chosen && fit.pool_tokens < longest {
            let room = match fit.pool_tokens < most_cells {
                true => format!("a share of {} MiB of memory", memory.bytes >> 20),
                false => "the largest default pool".to_owned(),
            };
            warn!(
                "The context shrinks from {longest} to {} tokens, to fit {room}; \
                 --max-total-tokens asks for more",
                fit.max_total_tokens
            );
        }
        let fit = fit.sharing(needs, left);
        if fit.max_text_tokens == 0 && !self.alone {
            info!("No memory is left to embed texts with this model, so that will be refused");
        }
        Ok(fit)
    }

    /// The pool and the limits on tokens, where the pool is to have about `cells` unless asked.
    fn lengths(self, needs: Needs, cells: usize) -> Result<Fit, FitError> {
        let [pool, total, input] = [self.pool_tokens, self.max_total_tokens, self.max_input_tokens]
            .map(|wish| wish.map(NonZeroUsize::get));
        let longest_wish = total.or(input.map(|input| input.saturating_add(1)));
        let pool =
            pool.unwrap_or((cells - cells % POOL_STEP).max(longest_wish.unwrap_or(POOL_STEP)));
        let total = total.unwrap_or(pool.min(defaults(needs).0)).min(needs.positions);
        if total > pool {
            return Err(FitError::TotalOverPool(total, pool));
        }
        let input = input.unwrap_or(match needs.role {
            Role::Decoder => total.saturating_sub(1).max(1),
            Role::EncoderDecoder => total.saturating_sub(1).min(needs.trained_context).max(1),
            Role::Encoder => total,
        });
        match needs.role {
            Role::Encoder if input > total => return Err(FitError::InputOverText(input, total)),
            Role::Encoder => {}
            _ if input >= total => return Err(FitError::InputOverTotal(input, total)),
            _ => {}
        }
        let pool = if self.alone { total } else { pool };
        Ok(Fit {
            pool_tokens: pool.checked_next_multiple_of(POOL_STEP).unwrap_or(pool),
            max_total_tokens: total,
            max_input_tokens: input,
            max_text_tokens: input,
            ..Fit::default()
        })
    }
}

/// The longest request, and the largest pool, that are chosen unasked.
fn defaults(needs: Needs) -> (usize, usize) {
    let trained = needs.trained_context;
    match needs.role {
        Role::Decoder => (trained, DEFAULT_MAX_CELLS),
        Role::EncoderDecoder => (2 * trained, DEFAULT_REPLY_CELLS),
        Role::Encoder => (trained, trained.next_multiple_of(POOL_STEP).min(DEFAULT_MAX_CELLS)),
    }
}

impl Fit {
    /// Adds the sizes that follow from the lengths, and what it all takes. `spare` is the memory
    /// that the fixed needs leave.
    fn priced(self, needs: Needs, spare: u64) -> (Fit, Bill) {
        let (tokens, states) = (self.pool_tokens, self.state_slots as u64 * needs.state_bytes);
        let cells = |tokens: usize| needs.cell_bytes.saturating_mul(tokens as u64);
        let pool_bytes = cells(tokens).saturating_add(states);
        let longest_state = cells(self.max_total_tokens).saturating_add(needs.state_bytes);
        let transit_bytes =
            (pool_bytes / 2).max(longest_state).max(USUAL_TRANSIT_BYTES.min(spare / 16));
        let transit = if needs.saves_states { transit_bytes.saturating_mul(2) } else { 0 };

        // Any row can have logits, which llama.cpp computes in one buffer and copies to another.
        let step = |rows: usize| needs.pass_bytes(rows, tokens, 2);
        let half_the_rest = spare.saturating_sub(pool_bytes).saturating_sub(transit) / 2;
        let [most_rows, .., fewest_rows] = STEP_ROWS;
        let step_rows = STEP_ROWS.into_iter().find(|&rows| step(rows) <= half_the_rest);
        let step_rows = step_rows.unwrap_or(fewest_rows).min(tokens);
        // An encoder takes the longest text in one pass. Its logits are what its cells stand for.
        let whole = most_rows.max(self.max_input_tokens);
        let (pool, rows, steps) = match needs.role {
            Role::Decoder => ("a KV pool", step_rows, step(step_rows)),
            Role::EncoderDecoder => ("a KV pool", whole, step(whole)),
            Role::Encoder => ("the outputs", whole, needs.pass_bytes(whole, whole, 0)),
        };
        let bill = (needs.fixed().add(format!("{pool} of {tokens} tokens"), cells(tokens)))
            .add(format!("{} running states", self.state_slots), states)
            .add(format!("steps of {rows} tokens"), steps)
            .add("states that are being saved or restored", transit);
        (Fit { pool_bytes, step_rows, transit_bytes, ..self }, bill)
    }

    /// Gives what is `left` to images, and to the second context in which a decoder embeds.
    fn sharing(self, needs: Needs, left: u64) -> Fit {
        if needs.role != Role::Decoder {
            return self;
        }
        let image_bytes = if needs.projector_bytes > 0 { left / 4 * 3 } else { 0 };
        // It has passes of a `POOL_STEP`, cells for one of those beside a text, and four sequences.
        let fixed = needs.pass_bytes(POOL_STEP, 0, 1) + 4 * needs.state_bytes;
        let cell = needs.cell_bytes + POOL_STEP as u64 * needs.pair_bytes;
        let cells = ((left - image_bytes).saturating_sub(fixed) / cell) as usize;
        let longest = (cells - cells % POOL_STEP).saturating_sub(POOL_STEP);
        Fit { image_bytes, max_text_tokens: self.max_input_tokens.min(longest), ..self }
    }
}
