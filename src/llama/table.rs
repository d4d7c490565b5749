//! A model's weights, by their names in the file.

use super::{Model, sys};
use std::ffi::{CStr, c_char};

unsafe extern "C" {
    /// Null if the model has no such tensor.
    fn tokenloom_tensor(
        model: *const sys::llama_model,
        name: *const c_char,
    ) -> *const sys::ggml_tensor;
}

/// A tensor, as rows.
#[derive(Clone, Copy)]
pub struct Table<'a>(&'a sys::ggml_tensor);

impl Model {
    pub(super) fn table(&self, name: &CStr) -> Option<Table<'_>> {
        // SAFETY: the name outlives the call. A tensor lives in the model, and never changes.
        unsafe { tokenloom_tensor(self.raw(), name.as_ptr()).as_ref() }.map(Table)
    }
}

impl Table<'_> {
    pub fn rows(self) -> usize {
        self.0.ne[1] as usize
    }

    /// Only for tensors whose rows the model looks up: those that it multiplies by may be packed.
    pub fn row(self, index: usize) -> Vec<f32> {
        assert!(index < self.rows(), "row {index} is out of range");
        let (length, size) = (self.0.ne[0], self.0.nb[1]);
        // Floats have room for a row of any type of weights, and are aligned for its blocks.
        let mut stored = vec![0f32; length as usize];
        assert!(size <= size_of_val(&*stored), "a row of {size} bytes is too large");
        // SAFETY: the row is in range, and each buffer has room for it. F32 has no `to_float`.
        unsafe {
            sys::ggml_backend_tensor_get(self.0, stored.as_mut_ptr().cast(), index * size, size);
            let Some(to_float) = (*sys::ggml_get_type_traits(self.0.type_)).to_float else {
                return stored;
            };
            let mut values = vec![0.0; stored.len()];
            to_float(stored.as_ptr().cast(), values.as_mut_ptr(), length);
            values
        }
    }
}
