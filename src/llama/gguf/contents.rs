//! Everything in a header, as plain data.

use super::Header;
use crate::llama::sys;
use bytemuck::Pod;
use serde::Serialize;
use serde_json::Value;
use std::ffi::{CStr, c_char};
use std::slice;

/// ggml's `GGML_MAX_DIMS`.
const MAX_DIMS: usize = 4;

/// A tensor, as a header lists it.
#[derive(Clone, Debug, Serialize)]
pub struct TensorInfo {
    pub name: String,
    /// ggml's name for its type, such as `q4_K`.
    #[serde(rename = "type")]
    pub kind: String,
    /// Outermost first, as in PyTorch.
    pub shape: Vec<u64>,
    pub bytes: u64,
}

impl Header {
    /// The keys and values, in the order of the file. As for llama.cpp, a text ends at a NUL.
    pub fn metadata(&self) -> impl Iterator<Item = (String, Value)> {
        // SAFETY: every index is in range, and a key lives in the header.
        let count = unsafe { sys::gguf_get_n_kv(self.0.as_ptr()) };
        // SAFETY: as above.
        (0..count).map(|index| unsafe {
            (text(sys::gguf_get_key(self.0.as_ptr(), index)), self.value(index))
        })
    }

    pub fn tensors(&self) -> impl Iterator<Item = TensorInfo> {
        let raw = self.0.as_ptr();
        // SAFETY: only reads the header.
        let count = unsafe { sys::gguf_get_n_tensors(raw) };
        // SAFETY: the index is in range, the parser has checked the type, and a tensor always has
        // that many sizes.
        (0..count).map(move |index| unsafe {
            let sizes = sys::gguf_get_tensor_ne(raw, index);
            let sizes = slice::from_raw_parts(sizes, MAX_DIMS);
            let rank = sizes.iter().rposition(|&size| size != 1).map_or(1, |last| last + 1);
            TensorInfo {
                name: text(sys::gguf_get_tensor_name(raw, index)),
                kind: text(sys::ggml_type_name(sys::gguf_get_tensor_type(raw, index))),
                shape: sizes[..rank].iter().rev().map(|&size| size as u64).collect(),
                bytes: sys::gguf_get_tensor_size(raw, index) as u64,
            }
        })
    }

    /// # Safety
    /// `index` must be in range.
    unsafe fn value(&self, index: i64) -> Value {
        let raw = self.0.as_ptr();
        // SAFETY: each getter is asked only for the type that the value has. The data of an array
        // holds as many items as it says.
        unsafe {
            match sys::gguf_get_kv_type(raw, index) {
                sys::GGUF_TYPE_STRING => text(sys::gguf_get_val_str(raw, index)).into(),
                sys::GGUF_TYPE_ARRAY => {
                    let kind = sys::gguf_get_arr_type(raw, index);
                    let item = |at| match kind {
                        sys::GGUF_TYPE_STRING => text(sys::gguf_get_arr_str(raw, index, at)).into(),
                        _ => scalar(kind, sys::gguf_get_arr_data(raw, index).cast(), at),
                    };
                    (0..sys::gguf_get_arr_n(raw, index)).map(item).collect()
                }
                kind => scalar(kind, sys::gguf_get_val_data(raw, index).cast(), 0),
            }
        }
    }
}

/// # Safety
/// `data` must hold more than `at` values of the type `kind`.
unsafe fn scalar(kind: sys::gguf_type, data: *const u8, at: usize) -> Value {
    unsafe fn read<T: Pod>(data: *const u8, at: usize) -> T {
        // SAFETY: the caller vouches for the place, and any bits are a `T`.
        unsafe { data.cast::<T>().add(at).read_unaligned() }
    }
    // By way of its digits, so that 1e-5 does not become 9.999999747e-6. JSON has no `inf`.
    let float = |digits: String| serde_json::from_str(&digits).unwrap_or(Value::String(digits));
    // SAFETY: each is read as the type that it has.
    unsafe {
        match kind {
            sys::GGUF_TYPE_BOOL => (read::<u8>(data, at) != 0).into(),
            sys::GGUF_TYPE_UINT8 => read::<u8>(data, at).into(),
            sys::GGUF_TYPE_INT8 => read::<i8>(data, at).into(),
            sys::GGUF_TYPE_UINT16 => read::<u16>(data, at).into(),
            sys::GGUF_TYPE_INT16 => read::<i16>(data, at).into(),
            sys::GGUF_TYPE_UINT32 => read::<u32>(data, at).into(),
            sys::GGUF_TYPE_INT32 => read::<i32>(data, at).into(),
            sys::GGUF_TYPE_UINT64 => read::<u64>(data, at).into(),
            sys::GGUF_TYPE_INT64 => read::<i64>(data, at).into(),
            sys::GGUF_TYPE_FLOAT32 => float(format!("{:?}", read::<f32>(data, at))),
            sys::GGUF_TYPE_FLOAT64 => float(format!("{:?}", read::<f64>(data, at))),
            _ => unreachable!("the parser refuses any other type"),
        }
    }
}

/// # Safety
/// `start` must point to a terminated string.
unsafe fn text(start: *const c_char) -> String {
    // SAFETY: the caller vouches for it.
    unsafe { CStr::from_ptr(start) }.to_string_lossy().into_owned()
}
