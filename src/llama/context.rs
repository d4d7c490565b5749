//! A context: one KV pool, shared by numbered sequences, and the call that computes tokens in it.

use super::{Error, Model, log, sys};
use crate::TokenId;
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

#[derive(Clone, Debug, thiserror::Error)]
#[error("llama.cpp could not compute a step: {0}")]
pub struct DecodeError(String);

/// A llama.cpp context. Methods panic on an argument that would make llama.cpp abort.
pub struct Context {
    raw: NonNull<sys::llama_context>,
    /// For stock kernels, which would otherwise start threads anew for every step.
    threads: *mut sys::ggml_threadpool,
    model: Arc<Model>,
    options: ContextOptions,
}

// SAFETY: llama.cpp ties a context to no thread, and `&mut self` serializes its use.
unsafe impl Send for Context {}

impl Context {
    /// llama.cpp's `LLAMA_MAX_SEQ`.
    pub const MAX_SEQUENCES: usize = 256;

    pub fn new(model: Arc<Model>, options: ContextOptions) -> Result<Context, Error> {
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
        model.settings.apply_to_context(&mut params);

        // SAFETY: the context keeps the model alive.
        let create = || NonNull::new(unsafe { sys::llama_init_from_model(model.raw(), params) });
        let raw = log::explained(create).map_err(failed)?;
        let mut context = Context { raw, threads: ptr::null_mut(), model, options };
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

    /// Chooses the adapter for the steps to come. A change costs some milliseconds.
    pub fn use_adapter(&mut self, adapter: Option<usize>) {
        let mut adapters: Vec<_> = adapter.iter().map(|&index| self.model.adapter(index)).collect();
        let (list, count) = (adapters.as_mut_ptr(), adapters.len());
        // SAFETY: there is a scale for each adapter, and the adapters live in the model.
        unsafe { sys::llama_set_adapters_lora(self.raw.as_ptr(), list, count, &mut 1.0) };
    }

    /// Computes `rows`. After an error, some of them may still be in the pool.
    pub fn decode(&mut self, rows: &[Row]) -> Result<(), DecodeError> {
        assert!(rows.len() <= self.options.rows, "{} rows are too many", rows.len());
        let column = |field: fn(&Row) -> usize| -> Vec<i32> {
            rows.iter().map(|row| field(row) as i32).collect()
        };
        let mut tokens = column(|row| row.token as usize);
        let mut positions = column(|row| row.position);
        let mut sequences = column(|row| row.sequence);
        let mut sequence_lists: Vec<*mut i32> = sequences.iter_mut().map(ptr::from_mut).collect();
        let mut list_lengths = vec![1; rows.len()];
        let mut outputs: Vec<i8> = rows.iter().map(|row| row.wants_logits.into()).collect();
        let batch = sys::llama_batch {
            n_tokens: rows.len() as i32,
            token: tokens.as_mut_ptr(),
            embd: ptr::null_mut(),
            pos: positions.as_mut_ptr(),
            n_seq_id: list_lengths.as_mut_ptr(),
            seq_id: sequence_lists.as_mut_ptr(),
            logits: outputs.as_mut_ptr(),
        };
        // SAFETY: every array has `n_tokens` entries. llama.cpp checks their values itself.
        let decode = || (unsafe { sys::llama_decode(self.raw.as_ptr(), batch) } == 0).then_some(());
        log::explained(decode).map_err(DecodeError)
    }

    /// The logits after a row of the last [`decode`](Self::decode) that wanted them.
    pub fn logits(&mut self, row: usize) -> &mut [f32] {
        // SAFETY: a bad row gives null. Otherwise there is a value for each token, in a buffer
        // that only the next `decode` touches.
        unsafe {
            let logits = sys::llama_get_logits_ith(self.raw.as_ptr(), row as i32);
            assert!(!logits.is_null(), "row {row} has no logits");
            slice::from_raw_parts_mut(logits, self.model.vocab().size())
        }
    }

    /// Lets the empty sequence `to` share the first `length` cells of `from`. A running state is
    /// shared as it stands, whatever the length.
    pub fn share(&mut self, from: usize, to: usize, length: usize) {
        let (from, to) = (self.id(from), self.id(to));
        // SAFETY: both ids are in range, and a unified pool takes any range of positions.
        unsafe { sys::llama_memory_seq_cp(self.memory(), from, to, 0, length as i32) };
    }

    /// Keeps the first `length` positions of a sequence. A running state can only be cleared.
    pub fn truncate(&mut self, sequence: usize, length: usize) {
        let sequence = self.id(sequence);
        // SAFETY: the id is in range.
        let done = unsafe { sys::llama_memory_seq_rm(self.memory(), sequence, length as i32, -1) };
        assert!(done, "a running state cannot be wound back");
    }

    /// Whether the last rows of a step can be taken back. A step that goes in several passes may
    /// reuse cells of a sliding window that its earlier rows would then need again.
    pub fn can_take_back(&self) -> bool {
        // SAFETY: only reads the context.
        let one_pass =
            unsafe { sys::llama_n_ubatch(self.raw.as_ptr()) } as usize >= self.options.rows;
        !self.model.has_running_state() && (one_pass || self.model.sliding_window().is_none())
    }

    /// Whether the pool still has all that a token at `position` would see. Cells that have left a
    /// sliding window are reused without notice.
    pub fn can_resume(&self, sequence: usize, position: usize) -> bool {
        self.model.sliding_window().is_none_or(|window| {
            // SAFETY: the id is in range.
            let first = unsafe { sys::llama_memory_seq_pos_min(self.memory(), self.id(sequence)) };
            usize::try_from(first).is_ok_and(|first| first <= position.saturating_sub(window))
        })
    }

    fn id(&self, sequence: usize) -> sys::llama_seq_id {
        assert!(sequence < self.options.sequences, "sequence {sequence} is out of range");
        sequence as i32
    }

    fn memory(&self) -> sys::llama_memory_t {
        // SAFETY: only reads the context. The calls that take the result accept null.
        unsafe { sys::llama_get_memory(self.raw.as_ptr()) }
    }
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
