//! A context: one KV pool, shared by numbered sequences, and the call that computes tokens in it.

use super::batch::Batch;
use super::placement::Lags;
use super::{Error, Model, Placed, log, sys};
use crate::{TokenId, pulse};
use std::ffi::c_void;
use std::ptr::{self, NonNull};
use std::slice;
use std::sync::Arc;

/// The sizes of a context.
#[derive(Clone, Copy, Debug)]
pub struct ContextOptions {
    /// Tokens in the KV pool.
    pub cells: usize,
    /// Sequences, numbered from 0. At most [`Context::MAX_SEQUENCES`].
    pub sequences: usize,
    /// Rows in one call of [`Context::decode`].
    pub rows: usize,
    pub threads: usize,
}

/// One token to compute.
#[derive(Clone, Copy, Debug)]
pub struct Row {
    pub token: TokenId,
    pub sequence: usize,
    /// A sequence's positions count up from 0, with no gaps.
    pub position: usize,
    pub wants_logits: bool,
}

impl Row {
    /// A step that any model can take, to warm it up or to measure it.
    pub const PROBE: Row = Row { token: 0, sequence: 0, position: 0, wants_logits: true };
}

#[derive(Clone, Debug, thiserror::Error)]
#[error("llama.cpp could not compute a step: {0}")]
pub struct DecodeError(pub(super) String);

/// A llama.cpp context. Methods panic on an argument that would make llama.cpp abort.
pub struct Context {
    pub(super) raw: NonNull<sys::llama_context>,
    /// For stock kernels, which would otherwise start threads anew for every step.
    threads: *mut sys::ggml_threadpool,
    model: Arc<Model>,
    options: ContextOptions,
    /// Of each sequence.
    lags: Vec<Lags>,
    /// The rows of the last step that were in its last pass, and so can have logits.
    last_pass: Vec<usize>,
    is_warm: bool,
}

// SAFETY: llama.cpp ties a context to no thread, and `&mut self` serializes its use.
unsafe impl Send for Context {}

impl Context {
    /// llama.cpp's `LLAMA_MAX_SEQ`.
    pub const MAX_SEQUENCES: usize = 256;

    pub fn new(model: Arc<Model>, options: ContextOptions) -> Result<Context, Error> {
        Context::adjusted(model, options, |_| ())
    }

    pub(super) fn adjusted(
        model: Arc<Model>,
        options: ContextOptions,
        adjust: impl FnOnce(&mut sys::llama_context_params),
    ) -> Result<Context, Error> {
        let ContextOptions { cells, sequences, rows, threads } = options;
        assert!(sequences <= rows && rows <= cells, "{options:?}");
        let failed = |cause| Error::Context { cells, cause };
        // SAFETY: returns a plain value.
        let mut params = unsafe { sys::llama_context_default_params() };
        params.n_ctx = i32::try_from(cells).map_err(|error| failed(error.to_string()))? as u32;
        params.n_seq_max = sequences as u32;
        (params.n_batch, params.n_ubatch) = (rows as u32, rows as u32);
        (params.n_threads, params.n_threads_batch) = (threads as i32, threads as i32);
        params.kv_unified = true;
        params.no_perf = true;
        params.abort_callback = Some(after_node);
        model.settings.apply_to_context(&mut params);
        adjust(&mut params);

        // SAFETY: the context keeps the model alive.
        let create = || NonNull::new(unsafe { sys::llama_init_from_model(model.raw(), params) });
        let raw = log::explained(create).map_err(failed)?;
        let (lags, last_pass) = (vec![Lags::default(); sequences], Vec::new());
        let mut context = Context {
            raw,
            threads: ptr::null_mut(),
            model,
            options,
            lags,
            last_pass,
            is_warm: false,
        };
        if context.model.isa().is_none() {
            // SAFETY: the pool is freed only after the context.
            unsafe {
                let most = params.n_threads.max(params.n_threads_batch);
                let mut params = sys::ggml_threadpool_params_default(most);
                context.threads = sys::ggml_threadpool_new(&mut params);
                sys::llama_attach_threadpool(raw.as_ptr(), context.threads, context.threads);
            }
        }
        Ok(context)
    }

    pub fn model(&self) -> &Arc<Model> {
        &self.model
    }

    pub fn options(&self) -> ContextOptions {
        self.options
    }

    /// Lets the threads of stock kernels sleep until the next call, where they would spin.
    pub fn rest(&self) {
        if !self.threads.is_null() {
            // SAFETY: the pool is live, and locks what this changes.
            unsafe { sys::ggml_threadpool_pause(self.threads) };
        }
    }

    /// Chooses the adapter for the steps to come. A change costs some milliseconds.
    pub fn use_adapter(&mut self, adapter: Option<usize>) {
        let mut adapters: Vec<_> = adapter.iter().map(|&index| self.model.adapter(index)).collect();
        let (list, count) = (adapters.as_mut_ptr(), adapters.len());
        // SAFETY: there is a scale for each adapter, and the adapters live in the model.
        unsafe { sys::llama_set_adapters_lora(self.raw.as_ptr(), list, count, &mut 1.0) };
    }

    /// Computes one token and forgets it, unless a step has been computed. That brings the weights
    /// into memory, and settles how our kernels lay out the pool.
    pub fn warm_up(&mut self) -> Result<(), DecodeError> {
        if !self.is_warm {
            let step = self.decode(&[Row::PROBE]);
            self.truncate(0, 0);
            step?;
        }
        Ok(())
    }

    /// Computes `rows`. After an error, some of them may still be in the pool.
    pub fn decode(&mut self, rows: &[Row]) -> Result<(), DecodeError> {
        self.decode_with(rows, &[])
    }

    /// Computes `rows`, and takes those that lie in one of `tiles` from there. A sequence must never
    /// be shared or truncated inside a tile.
    pub fn decode_with(&mut self, rows: &[Row], tiles: &[Placed]) -> Result<(), DecodeError> {
        assert!(rows.len() <= self.options.rows, "{} rows are too many", rows.len());
        self.last_pass = (0..rows.len()).collect();
        // A tile whose rows see each other is put off until its last, and then has a pass to itself.
        for placed in tiles.iter().filter(|placed| !placed.tile.is_causal) {
            let own = self.last_pass.extract_if(.., |&mut index| placed.holds(&rows[index]));
            let last = own.last().map(|index| rows[index]);
            let Some(last) = last.filter(|last| last.position + 1 == placed.positions().end) else {
                continue;
            };
            let precedes = |row: Row| row.sequence == last.sequence && row.position < placed.start;
            let before = self.last_pass.extract_if(.., |&mut index| precedes(rows[index]));
            let before: Vec<Row> = before.map(|index| rows[index]).collect();
            self.pass(&before, tiles, true)?;
            let whole = Vec::from_iter(placed.positions().map(|position| Row { position, ..last }));
            self.pass(&whole, tiles, false)?;
        }
        self.pass(&Vec::from_iter(self.last_pass.iter().map(|&index| rows[index])), tiles, true)
    }

    fn pass(&mut self, rows: &[Row], tiles: &[Placed], is_causal: bool) -> Result<(), DecodeError> {
        if rows.is_empty() {
            return Ok(());
        }
        if !is_causal && rows.len() > self.pass_rows() {
            return Err(DecodeError("an image has more rows than one pass".into()));
        }
        let raw = self.raw.as_ptr();
        let compute = || {
            let mut batch = self.batch(rows, tiles)?;
            // SAFETY: the batch is this context's, and llama.cpp checks its values itself.
            unsafe {
                if !is_causal {
                    sys::llama_set_causal_attn(raw, false);
                }
                let status = sys::llama_process(raw, sys::LLAMA_PROCESS_TYPE_DECODE, batch.raw());
                if !is_causal {
                    sys::llama_set_causal_attn(raw, true);
                }
                (status == 0).then_some(())
            }
        };
        log::explained(compute).map_err(DecodeError)?;
        self.is_warm = true;
        Ok(())
    }

    fn batch(&mut self, rows: &[Row], tiles: &[Placed]) -> Option<Batch> {
        // SAFETY: the batch lasts for one pass.
        let mut batch = unsafe { Batch::new(self.raw) };
        for &row in rows {
            let lags = self.lags.get_mut(row.sequence)?;
            let Some(placed) = tiles.iter().find(|placed| placed.holds(&row)) else {
                batch.add_token(row, lags.apply(row.position))?;
                continue;
            };
            let (values, offsets) = placed.tile.row(row.position - placed.start);
            let first = lags.apply(placed.start);
            batch.add_values(row, values, offsets.map(|offset| first + offset as usize))?;
            if row.position + 1 == placed.positions().end {
                lags.pass(placed);
            }
        }
        Some(batch)
    }

    /// The logits after a row of the last [`decode`](Self::decode) that wanted them.
    pub fn logits(&mut self, row: usize) -> &mut [f32] {
        let index = self.last_pass.binary_search(&row).expect("a row of the last pass");
        // SAFETY: a bad row gives null. Otherwise there is a value for each token, in a buffer
        // that only the next `decode` touches.
        unsafe {
            let logits = sys::llama_get_logits_ith(self.raw.as_ptr(), index as i32);
            assert!(!logits.is_null(), "row {row} has no logits");
            slice::from_raw_parts_mut(logits, self.model.vocab().size())
        }
    }

    /// Lets the empty sequence `to` share the first `length` cells of `from`. A running state is
    /// shared as it stands, whatever the length.
    pub fn share(&mut self, from: usize, to: usize, length: usize) {
        self.lags[to] = self.lags[from].up_to(length);
        let (from, to, end) = (self.id(from), self.id(to), self.lags[to].apply(length));
        // SAFETY: both ids are in range, and a unified pool takes any range of positions.
        unsafe { sys::llama_memory_seq_cp(self.memory(), from, to, 0, end as i32) };
    }

    /// Keeps the first `length` positions of a sequence. A running state can only be cleared.
    pub fn truncate(&mut self, sequence: usize, length: usize) {
        self.lags[sequence] = self.lags[sequence].up_to(length);
        let (sequence, end) = (self.id(sequence), self.lags[sequence].apply(length));
        // SAFETY: the id is in range.
        let done = unsafe { sys::llama_memory_seq_rm(self.memory(), sequence, end as i32, -1) };
        assert!(done, "a running state cannot be wound back");
    }

    /// Whether the last rows of a step can be taken back. A step that goes in several passes may
    /// reuse cells of a sliding window that its earlier rows would then need again.
    pub fn can_take_back(&self) -> bool {
        let one_pass = self.pass_rows() >= self.options.rows;
        !self.model.has_running_state() && (one_pass || self.model.sliding_window().is_none())
    }

    /// Whether the pool still has all that a token at `position` would see. Cells that have left a
    /// sliding window are reused without notice.
    pub fn can_resume(&self, sequence: usize, position: usize) -> bool {
        let position = self.lags[sequence].apply(position);
        self.model.sliding_window().is_none_or(|window| {
            // SAFETY: the id is in range.
            let first = unsafe { sys::llama_memory_seq_pos_min(self.memory(), self.id(sequence)) };
            usize::try_from(first).is_ok_and(|first| first <= position.saturating_sub(window))
        })
    }

    fn pass_rows(&self) -> usize {
        // SAFETY: only reads the context.
        unsafe { sys::llama_n_ubatch(self.raw.as_ptr()) as usize }
    }

    pub(super) fn id(&self, sequence: usize) -> sys::llama_seq_id {
        assert!(sequence < self.options.sequences, "sequence {sequence} is out of range");
        sequence as i32
    }

    pub(super) fn raw(&self) -> *mut sys::llama_context {
        self.raw.as_ptr()
    }

    fn memory(&self) -> sys::llama_memory_t {
        // SAFETY: only reads the context. The calls that take the result accept null.
        unsafe { sys::llama_get_memory(self.raw.as_ptr()) }
    }
}

/// Stock kernels ask this after each node, on the calling thread, whether to give up.
extern "C" fn after_node(_: *mut c_void) -> bool {
    pulse::beat();
    false
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: both are ours to free, the pool after its user. A null pool is ignored.
        unsafe {
            sys::llama_free(self.raw.as_ptr());
            sys::ggml_threadpool_free(self.threads);
        }
    }
}
