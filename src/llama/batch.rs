//! The rows of one call to llama.cpp: tokens, and rows of images.

use super::context::Row;
use super::sys;
use std::ptr::NonNull;

pub struct Batch(NonNull<sys::llama_batch_ext>);

impl Batch {
    /// # Safety
    /// `context` outlives the batch.
    pub unsafe fn new(context: NonNull<sys::llama_context>) -> Batch {
        // SAFETY: the caller's promise.
        Batch(NonNull::new(unsafe { sys::llama_batch_ext_init(context.as_ptr()) }).expect("memory"))
    }

    /// Adds a row's token at `position`. `None` if llama.cpp does not take it.
    pub fn add_token(&mut self, row: Row, position: usize) -> Option<()> {
        let (sequence, token) = (row.sequence as i32, row.token as i32);
        // SAFETY: llama.cpp checks both ids, and that there is room.
        let index = unsafe { sys::llama_batch_ext_add_token(self.raw(), sequence, token) };
        self.describe(index, row, [position; 3])
    }

    /// Adds `values` in place of a row's token, at a position in time, height and width.
    pub fn add_values(&mut self, row: Row, values: &[f32], position: [usize; 3]) -> Option<()> {
        let values = sys::llama_embd { data: values.as_ptr(), n_rows: 1, n_embd: values.len() };
        // SAFETY: llama.cpp checks the id, the width and that there is room, and copies the values.
        let index =
            unsafe { sys::llama_batch_ext_add_embd(self.raw(), row.sequence as i32, values) };
        self.describe(index, row, position)
    }

    fn describe(&mut self, index: i32, row: Row, [t, y, x]: [usize; 3]) -> Option<()> {
        let position = [t, y, x, 0].map(|section| section as i32);
        // SAFETY: both calls refuse a bad index, and no model has more than four sections.
        let done = unsafe {
            sys::llama_batch_ext_set_pos(self.raw(), index, position.as_ptr())
                && sys::llama_batch_ext_set_output_logits(self.raw(), index, row.wants_logits)
        };
        done.then_some(())
    }

    pub fn raw(&mut self) -> *mut sys::llama_batch_ext {
        self.0.as_ptr()
    }
}

impl Drop for Batch {
    fn drop(&mut self) {
        // SAFETY: it is ours to free.
        unsafe { sys::llama_batch_ext_free(self.raw()) };
    }
}
