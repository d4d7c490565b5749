//! What a model asks of memory, at its worst. Most of it is taken only under load, so none of this
//! can be learned by looking at a process that has just started.

use super::bill::Bill;
use super::{FitError, Host, POOL_STEP};
use crate::llama::{self, Context, ContextOptions, Kernels, Model, Role, Row, Settings};
use crate::model::file;
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// The program, its threads, and the requests that run.
const PROCESS_BYTES: u64 = 64 << 20;
/// For each token of a vocabulary: llama.cpp's tables, a `tokenizer.json` and the grammars' trie.
const TOKEN_BYTES: u64 = 1024;
/// The vectors of a model's width that a row takes in a step. A layer of experts has the most.
const ROW_VECTORS: u64 = 32;
/// No type of weights grows by more as it is packed.
const MOST_GROWTH: u64 = 8;

#[derive(Clone, Copy, Debug)]
pub struct Needs {
    pub(super) weight_bytes: u64,
    pub(super) projector_bytes: u64,
    pub(super) body_bytes: u64,
    /// Tokens in the vocabulary.
    pub(super) vocabulary: u64,
    pub(super) cell_bytes: u64,
    /// Of one sequence, in a recurrent or hybrid model.
    pub(super) state_bytes: u64,
    /// Of one row of a step, without its logits.
    pub(super) row_bytes: u64,
    /// For each cell that a row could see.
    pub(super) pair_bytes: u64,
    pub(super) saves_states: bool,
    pub(super) trained_context: usize,
    /// No text can be longer.
    pub(super) positions: usize,
    pub(super) role: Role,
}

impl Needs {
    /// The needs of a model, with those of the one that drafts for it.
    pub fn of(model: &Arc<Model>, draft: Option<&Model>) -> Result<Needs, llama::Error> {
        let both = |bytes: fn(&Model) -> u64| bytes(model) + draft.map_or(0, bytes);
        let drafts_logits = draft.map_or(0, |draft| 4 * draft.vocab().size() as u64);
        Ok(Needs {
            weight_bytes: both(|model| model.tensor_bytes().sum()),
            projector_bytes: 0,
            body_bytes: 0,
            vocabulary: model.vocab().size() as u64,
            cell_bytes: both(Model::cell_bytes),
            state_bytes: if model.has_running_state() { measure_state(model)? } else { 0 },
            row_bytes: both(|model| ROW_VECTORS * 4 * model.width() as u64) + drafts_logits,
            pair_bytes: both(Model::pair_bytes),
            saves_states: false,
            trained_context: model.trained_context(),
            positions: model.learned_positions().unwrap_or(usize::MAX),
            role: model.role().unwrap_or(Role::Decoder),
        })
    }

    /// With what else is served beside the model.
    pub fn with(self, extras: Extras) -> Needs {
        Needs {
            weight_bytes: self.weight_bytes + extras.adapter_bytes(),
            projector_bytes: extras.projector.map_or(0, file_bytes),
            body_bytes: extras.body_bytes,
            saves_states: extras.saves_states,
            ..self
        }
    }

    /// What is taken whatever the sizes are.
    pub(super) fn fixed(self) -> Bill {
        let bill = Bill::default().add("weights", self.weight_bytes);
        // The largest image takes up to as much again while it is encoded.
        let bill = bill.add("the projector and its buffers", 2 * self.projector_bytes);
        bill.add("the process", process_bytes(self.vocabulary))
            .add("connections, bodies, replies and grammars", self.body_bytes)
    }

    /// For a pass of `rows` beside `cells`, with so many `copies` of each row's logits.
    pub(super) fn pass_bytes(self, rows: usize, cells: usize, copies: u64) -> u64 {
        let row = self.row_bytes + copies * 4 * self.vocabulary;
        self.pair_bytes.saturating_mul(cells as u64).saturating_add(row).saturating_mul(rows as u64)
    }
}

/// What is served beside a model.
#[derive(Clone, Copy, Debug)]
pub struct Extras<'a> {
    pub adapters: &'a [PathBuf],
    pub projector: Option<&'a Path>,
    pub saves_states: bool,
    pub body_bytes: u64,
}

impl Extras<'_> {
    fn adapter_bytes(self) -> u64 {
        self.adapters.iter().map(|path| file_bytes(path)).sum()
    }
}

impl Host {
    /// Refuses `models` whose very loading the kernel would kill.
    pub fn admit(
        &self,
        models: &[&Path],
        extras: Extras,
        kernels: Kernels,
        settings: Settings,
    ) -> Result<(), FitError> {
        let stored = models.iter().map(|path| file_bytes(path)).sum::<u64>();
        let others = extras.adapter_bytes() + extras.projector.map_or(0, file_bytes);
        if MOST_GROWTH * (stored + others + PROCESS_BYTES) < self.memory.free() {
            return Ok(());
        }
        let (mut weights, mut largest, mut vocabulary) = (others, 0, 0);
        for path in models {
            // The real load will fail too, and say why.
            let Ok(model) = Model::outline(path, kernels, settings) else { continue };
            weights += model.tensor_bytes().sum::<u64>();
            largest = model.tensor_bytes().fold(largest, u64::max);
            vocabulary = vocabulary.max(model.vocab().size() as u64);
        }
        let bill = Bill::default().add("weights", weights).add("a buffer to read them", largest);
        bill.add("the process", process_bytes(vocabulary)).left_of(&self.memory).map(drop)
    }
}

fn process_bytes(vocabulary: u64) -> u64 {
    PROCESS_BYTES + TOKEN_BYTES * vocabulary
}

/// Of all its parts. A file that cannot be read is reported when it is loaded.
fn file_bytes(path: &Path) -> u64 {
    let parts = file::parts(&path.to_string_lossy());
    parts.iter().filter_map(|part| Path::new(part).metadata().ok()).map(|facts| facts.len()).sum()
}

/// Each architecture has its own formula for the size of a state, and llama.cpp tells none.
fn measure_state(model: &Arc<Model>) -> Result<u64, llama::Error> {
    let options = ContextOptions { cells: POOL_STEP, sequences: 1, rows: 1, threads: 1 };
    let mut context = Context::new(model.clone(), options)?;
    let failed = |cause| llama::Error::Context { cells: POOL_STEP, cause };
    context.decode(&[Row::PROBE]).map_err(|error| failed(error.to_string()))?;
    Ok(context.export_size(0) as u64)
}
