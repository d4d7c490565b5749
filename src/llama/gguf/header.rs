//! What a GGUF file says of itself, read by the parser that will load it.

use crate::llama::{c_path, init, log, sys};
use std::ffi::CStr;
use std::ops::Range;
use std::path::Path;
use std::ptr::{self, NonNull};

/// The metadata and the table of tensors of one file.
pub struct Header(pub(super) NonNull<sys::gguf_context>);

impl Header {
    /// The error is ggml's own explanation.
    pub fn read(path: &Path) -> Result<Header, String> {
        init();
        let path = c_path(path)?;
        let params = sys::gguf_init_params { no_alloc: true, ctx: ptr::null_mut() };
        // SAFETY: the path outlives the call, and a null `ctx` asks for no tensors.
        let read = || NonNull::new(unsafe { sys::gguf_init_from_file(path.as_ptr(), params) });
        log::explained(read).map(Header)
    }

    /// How long the file must be to hold every tensor.
    pub fn needed_bytes(&self) -> u64 {
        self.places().iter().map(|(_, place)| place.end).max().unwrap_or(0)
    }

    /// The name of each tensor, and its bytes in the file.
    pub fn places(&self) -> Vec<(String, Range<u64>)> {
        let raw = self.0.as_ptr();
        // SAFETY: every index is in range, and the names live in the header.
        unsafe {
            let place = |index| {
                let name = CStr::from_ptr(sys::gguf_get_tensor_name(raw, index));
                let offset = sys::gguf_get_tensor_offset(raw, index) as u64;
                let start = offset.saturating_add(self.data_offset());
                let end = start.saturating_add(sys::gguf_get_tensor_size(raw, index) as u64);
                (name.to_string_lossy().into_owned(), start..end)
            };
            (0..sys::gguf_get_n_tensors(raw)).map(place).collect()
        }
    }

    pub fn has_tensor(&self, name: &CStr) -> bool {
        // SAFETY: only reads the header and the name.
        unsafe { sys::gguf_find_tensor(self.0.as_ptr(), name.as_ptr()) >= 0 }
    }

    /// Where the tensors begin.
    pub fn data_offset(&self) -> u64 {
        // SAFETY: only reads the header.
        unsafe { sys::gguf_get_data_offset(self.0.as_ptr()) as u64 }
    }

    pub fn text(&self, key: &CStr) -> Option<String> {
        let index = self.find(key, sys::GGUF_TYPE_STRING)?;
        // SAFETY: the value is a string, which lives in the header.
        let text = unsafe { CStr::from_ptr(sys::gguf_get_val_str(self.0.as_ptr(), index)) };
        Some(text.to_string_lossy().into_owned())
    }

    pub fn is_set(&self, key: &CStr) -> bool {
        let index = self.find(key, sys::GGUF_TYPE_BOOL);
        // SAFETY: the value has the type that the getter insists on.
        index.is_some_and(|index| unsafe { sys::gguf_get_val_bool(self.0.as_ptr(), index) })
    }

    /// How many files the model is split into.
    pub fn parts(&self) -> usize {
        let index = self.find(c"split.count", sys::GGUF_TYPE_UINT16);
        // SAFETY: the value has the type that the getter insists on.
        index
            .map_or(1, |index| unsafe { sys::gguf_get_val_u16(self.0.as_ptr(), index) }.max(1))
            .into()
    }

    /// Getters abort on a value of another type.
    fn find(&self, key: &CStr, kind: sys::gguf_type) -> Option<i64> {
        // SAFETY: the key outlives the call, and only an index that was found is used.
        unsafe {
            let index = sys::gguf_find_key(self.0.as_ptr(), key.as_ptr());
            (index >= 0 && sys::gguf_get_kv_type(self.0.as_ptr(), index) == kind).then_some(index)
        }
    }
}

impl Drop for Header {
    fn drop(&mut self) {
        // SAFETY: it is ours to free, and nothing borrows from it.
        unsafe { sys::gguf_free(self.0.as_ptr()) };
    }
}
