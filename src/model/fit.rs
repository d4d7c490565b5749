//! Threads, the KV pool and token limits that follow the model and the host.

use crate::llama::{self, Context, ContextOptions, Model, Role, Row};
use std::num::NonZeroUsize;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::thread;
use sysinfo::{MemoryRefreshKind, RefreshKind, System};
use tracing::warn;

/// llama.cpp sizes its pool in multiples of this.
const POOL_STEP: usize = 256;
/// The default pool takes at most this part of the host's memory.
const POOL_SHARE: u64 = 8;
/// The default pool has no more cells than this, since llama.cpp scans them all at each step.
const DEFAULT_MAX_CELLS: usize = 32_768;
/// The same for an encoder-decoder model, whose pool holds only replies.
const DEFAULT_REPLY_CELLS: usize = 8192;
/// The sequences of a model with a running state. Each takes memory for one, used or not.
const STATE_SLOTS: RangeInclusive<u64> = 3..=24;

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
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fit {
    pub threads: usize,
    pub pool_tokens: usize,
    /// With the running states, of a model that has them.
    pub pool_bytes: u64,
    /// How many running states there is memory for.
    pub state_slots: usize,
    /// Of one request: its prompt and its reply together.
    pub max_total_tokens: usize,
    pub max_input_tokens: usize,
    /// Of a text to embed, or of a query with a document.
    pub max_text_tokens: usize,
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
    #[error(
        "the weights ({} MiB) and a KV pool of {tokens} tokens ({} MiB) do not fit in {} MiB of \
         memory", .weights >> 20, .pool >> 20, .memory >> 20
    )]
    OutOfMemory { weights: u64, tokens: usize, pool: u64, memory: u64 },
}

/// What a model asks of a host.
#[derive(Clone, Copy, Debug)]
pub struct Needs {
    weight_bytes: u64,
    cell_bytes: u64,
    /// Of one sequence, in a recurrent or hybrid model.
    state_bytes: u64,
    trained_context: usize,
    /// No text can be longer.
    positions: usize,
    role: Role,
}

impl Needs {
    /// The needs of a model, with those of the one that drafts for it.
    pub fn of(model: &Arc<Model>, draft: Option<&Model>) -> Result<Needs, llama::Error> {
        Ok(Needs {
            weight_bytes: model.weight_bytes() + draft.map_or(0, Model::weight_bytes),
            cell_bytes: model.cell_bytes() + draft.map_or(0, Model::cell_bytes),
            state_bytes: if model.has_running_state() { measure_state(model)? } else { 0 },
            trained_context: model.trained_context(),
            positions: model.learned_positions().unwrap_or(usize::MAX),
            role: model.role().unwrap_or(Role::Decoder),
        })
    }

    /// With more weights, such as a projector's.
    pub fn with_weights(self, bytes: u64) -> Needs {
        Needs { weight_bytes: self.weight_bytes + bytes, ..self }
    }

    /// The longest request, and the largest pool, that are chosen unasked.
    fn defaults(self) -> (usize, usize) {
        let trained = self.trained_context;
        match self.role {
            Role::Decoder => (trained, DEFAULT_MAX_CELLS),
            Role::EncoderDecoder => (2 * trained, DEFAULT_REPLY_CELLS),
            Role::Encoder => (trained, trained.next_multiple_of(POOL_STEP).min(DEFAULT_MAX_CELLS)),
        }
    }
}

/// Each architecture has its own formula for the size of a state, and llama.cpp tells none.
fn measure_state(model: &Arc<Model>) -> Result<u64, llama::Error> {
    let options = ContextOptions { cells: POOL_STEP, sequences: 1, rows: 1, threads: 1 };
    let mut context = Context::new(model.clone(), options)?;
    let failed = |cause| llama::Error::Context { cells: POOL_STEP, cause };
    context.decode(&[Row::PROBE]).map_err(|error| failed(error.to_string()))?;
    Ok(context.export_size(0) as u64)
}

/// What this process may use.
#[derive(Clone, Copy, Debug)]
pub struct Host {
    cores: usize,
    memory_bytes: u64,
}

impl Host {
    pub fn detect() -> Result<Host, FitError> {
        let memory = RefreshKind::nothing().with_memory(MemoryRefreshKind::nothing().with_ram());
        let system =
            System::new_with_specifics(memory).map_err(|e| FitError::Host(e.to_string()))?;
        let allowed = thread::available_parallelism().map_or(1, NonZeroUsize::get);
        Ok(Host {
            // Two threads on one core share its vector units, and gain nothing.
            cores: System::physical_core_count().map_or(allowed, |cores| cores.clamp(1, allowed)),
            memory_bytes: system.cgroup_limits().map_or(system.total_memory(), |l| l.total_memory),
        })
    }
}

impl Wishes {
    pub fn fit(self, needs: Needs, host: Host) -> Result<Fit, FitError> {
        let [threads, pool, total, input] =
            [self.threads, self.pool_tokens, self.max_total_tokens, self.max_input_tokens]
                .map(|wish| wish.map(NonZeroUsize::get));

        let spare = host.memory_bytes.saturating_sub(needs.weight_bytes);
        let (fewest_slots, most_slots) = STATE_SLOTS.into_inner();
        let slots = (spare / 2).checked_div(needs.state_bytes).unwrap_or(most_slots);
        let slots = slots.clamp(fewest_slots, most_slots);
        let states = slots * needs.state_bytes;

        let (longest, most_cells) = needs.defaults();
        let pool = pool.unwrap_or_else(|| {
            let budget = (host.memory_bytes / POOL_SHARE).min(spare.saturating_sub(states) / 2);
            let cells = (budget / needs.cell_bytes.max(1)).min(most_cells as u64) as usize;
            let longest_wish = total.or(input.map(|input| input.saturating_add(1)));
            (cells - cells % POOL_STEP).max(longest_wish.unwrap_or(POOL_STEP))
        });
        let total = total.unwrap_or(pool.min(longest)).min(needs.positions);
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
        let tokens = pool.checked_next_multiple_of(POOL_STEP).unwrap_or(pool);
        let (weights, memory) = (needs.weight_bytes, host.memory_bytes);
        let pool = needs.cell_bytes.saturating_mul(tokens as u64).saturating_add(states);
        if weights.saturating_add(pool) > memory {
            return Err(FitError::OutOfMemory { weights, tokens, pool, memory });
        }
        if slots < most_slots {
            warn!(
                "There is memory for the running states of only {slots} sequences, not {most_slots}"
            );
        }
        let is_chosen = self.pool_tokens.is_none() && self.max_total_tokens.is_none();
        if is_chosen && tokens < longest {
            let room = match tokens < most_cells {
                true => format!("a share of {} MiB of memory", memory >> 20),
                false => "the largest default pool".to_owned(),
            };
            warn!(
                "The context shrinks from {longest} to {total} tokens, to fit {room}; --max-total-tokens asks for more"
            );
        }
        // A decoder embeds in a second pool, which may take half of the memory that is left.
        let spare_cells = (memory - weights - pool) / 2 / needs.cell_bytes.max(1);
        let text =
            if needs.role == Role::Decoder { input.min(spare_cells as usize) } else { input };
        Ok(Fit {
            threads: threads.unwrap_or(host.cores),
            pool_tokens: tokens,
            pool_bytes: pool,
            state_slots: slots as usize,
            max_total_tokens: total,
            max_input_tokens: input,
            max_text_tokens: text,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GIB: u64 = 1 << 30;
    const NEEDS: Needs = Needs {
        weight_bytes: GIB,
        cell_bytes: 1 << 17,
        state_bytes: 0,
        trained_context: 8192,
        positions: usize::MAX,
        role: Role::Decoder,
    };

    fn fit(memory_bytes: u64, [pool, total, input]: [usize; 3]) -> Result<[usize; 3], FitError> {
        let [pool_tokens, max_total_tokens, max_input_tokens] =
            [pool, total, input].map(NonZeroUsize::new);
        let wishes =
            Wishes { pool_tokens, max_total_tokens, max_input_tokens, ..Wishes::default() };
        let fit = wishes.fit(NEEDS, Host { cores: 4, memory_bytes })?;
        Ok([fit.pool_tokens, fit.max_total_tokens, fit.max_input_tokens])
    }

    #[test]
    fn the_default_pool_is_a_modest_share_of_memory() {
        assert_eq!(fit(16 * GIB, [0; 3]), Ok([16_384, 8192, 8191]));
        assert_eq!(fit(2 * GIB, [0; 3]), Ok([2048, 2048, 2047]));
        assert_eq!(fit(512 * GIB, [0; 3]), Ok([DEFAULT_MAX_CELLS, 8192, 8191]));
    }

    #[test]
    fn the_default_pool_grows_to_hold_the_longest_request() {
        assert_eq!(fit(2 * GIB, [0, 5000, 0]), Ok([5120, 5000, 4999]));
        assert_eq!(fit(2 * GIB, [0, 0, 3000]), Ok([3072, 3001, 3000]));
    }

    #[test]
    fn each_role_has_its_own_lengths() {
        let lengths = |role, trained_context, memory_bytes| {
            let needs = Needs { role, trained_context, ..NEEDS };
            let fit = Wishes::default().fit(needs, Host { cores: 4, memory_bytes }).unwrap();
            [fit.pool_tokens, fit.max_total_tokens, fit.max_input_tokens, fit.max_text_tokens]
        };
        assert_eq!(lengths(Role::Encoder, 512, 16 * GIB), [512; 4]);
        assert_eq!(lengths(Role::Encoder, 8192, 2 * GIB), [2048; 4]);
        assert_eq!(lengths(Role::EncoderDecoder, 512, 16 * GIB), [8192, 1024, 512, 512]);
        assert_eq!(lengths(Role::Decoder, 8192, 16 * GIB), [16_384, 8192, 8191, 8191]);
        assert_eq!(lengths(Role::Decoder, 8192, GIB + GIB / 4), [1024, 1024, 1023, 512]);
    }

    #[test]
    fn running_states_take_memory_before_the_pool_does() {
        let fit = |memory_bytes| {
            let needs = Needs { state_bytes: GIB / 4, ..NEEDS };
            let fit = Wishes::default().fit(needs, Host { cores: 4, memory_bytes })?;
            Ok((fit.state_slots, fit.pool_tokens, fit.pool_bytes))
        };
        assert_eq!(fit(16 * GIB), Ok((24, 16_384, 8 * GIB)));
        assert_eq!(fit(4 * GIB), Ok((6, 4096, 2 * GIB)));
        assert_eq!(fit(2 * GIB), Ok((3, 1024, GIB / 8 * 7)));
        assert!(matches!(fit(GIB + GIB / 2), Err(FitError::OutOfMemory { .. })));
    }

    #[test]
    fn wishes_that_cannot_hold_are_refused() {
        assert_eq!(fit(16 * GIB, [1024, 2048, 0]), Err(FitError::TotalOverPool(2048, 1024)));
        assert_eq!(fit(16 * GIB, [0, 100, 100]), Err(FitError::InputOverTotal(100, 100)));
        assert!(matches!(fit(GIB, [0; 3]), Err(FitError::OutOfMemory { .. })));
        assert!(matches!(fit(GIB, [usize::MAX, 0, 0]), Err(FitError::OutOfMemory { .. })));
    }
}
