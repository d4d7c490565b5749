//! The device's memory: huge pages, holding tensors either as they are or packed in panels.

use super::ffi::*;
use super::tensor::{Rows, Tensor};
use super::{Device, name};
use crate::kernels::Line;
use crate::kernels::product::{Format, PANEL_ROWS};
use memmap2::MmapMut;
use std::ffi::{c_char, c_void};
use std::{ptr, slice};

pub const PLAIN: ggml_backend_buffer_type_i = ggml_backend_buffer_type_i {
    get_name: Some(name),
    alloc_buffer: Some(allocate),
    alloc_buffer_n: None,
    get_alignment: Some(alignment),
    get_max_size: None,
    get_alloc_size: None,
    get_alloc_size_n: None,
    is_host: Some(is_host),
};

/// Without `is_host`, the loader must hand each weight to `set_tensor`.
pub const PACKED: ggml_backend_buffer_type_i = ggml_backend_buffer_type_i {
    get_name: Some(packed_name),
    get_alloc_size: Some(packed_size),
    is_host: None,
    ..PLAIN
};

/// A packed matrix.
#[derive(Clone, Copy)]
pub struct Matrix<'a> {
    pub format: Format,
    pub rows: usize,
    columns: usize,
    tensor: Tensor<'a>,
}

impl<'a> Matrix<'a> {
    /// How the packed buffer type holds a tensor. `None` is unchanged, as for a LoRA's matrices.
    fn new(tensor: Tensor<'a>) -> Option<Matrix<'a>> {
        let format = match tensor.type_ {
            GGML_TYPE_Q4_0 => Format::Q4_0,
            GGML_TYPE_Q8_0 => Format::Q8_0,
            GGML_TYPE_Q4_K => Format::Q4_K,
            GGML_TYPE_Q5_K => Format::Q5_K,
            GGML_TYPE_Q6_K => Format::Q6_K,
            _ => return None,
        };
        let [columns, rows, 1, 1] = tensor.shape() else { return None };
        Some(Matrix { format, rows, columns, tensor })
    }

    pub fn panels(&self) -> usize {
        self.rows.div_ceil(PANEL_ROWS)
    }

    fn lines(&self) -> usize {
        self.panels() * self.format.panel_lines(self.columns)
    }

    /// # Safety
    /// The matrix has been loaded.
    pub unsafe fn panel(&self, index: usize) -> &'a [Line] {
        // SAFETY: `packed_size` has reserved so many lines, and only loading writes them.
        let all = unsafe { slice::from_raw_parts(self.tensor.data.cast(), self.lines()) };
        let lines = self.format.panel_lines(self.columns);
        &all[index * lines..][..lines]
    }
}

impl Device {
    /// The packed matrix that a tensor is, or is a view of.
    pub(super) fn matrix<'a>(&self, tensor: Tensor<'a>) -> Option<Matrix<'a>> {
        let base = tensor.base();
        (base.buffer()?.buft == self.extra_types[0]).then(|| Matrix::new(base))?
    }

    /// The matrix and the input of a node that is a plain product with a whole packed matrix.
    pub(super) fn product<'a>(&self, node: Tensor<'a>) -> Option<(Matrix<'a>, Rows)> {
        let (weights, input) = (node.source(0)?, node.source(1)?);
        let plain = node.op == GGML_OP_MUL_MAT && node.op_params[1] == GGML_HINT_NONE as i32;
        if !plain || weights != weights.base() {
            return None;
        }
        Some((self.matrix(weights)?, Rows::new(input, 1)?))
    }
}

extern "C" fn packed_name(_: ggml_backend_buffer_type_t) -> *const c_char {
    c"tokenloom packed".as_ptr()
}

extern "C" fn alignment(_: ggml_backend_buffer_type_t) -> usize {
    align_of::<Line>()
}

extern "C" fn is_host(_: ggml_backend_buffer_type_t) -> bool {
    true
}

unsafe extern "C" fn packed_size(_: ggml_backend_buffer_type_t, raw: *const ggml_tensor) -> usize {
    // SAFETY: ggml passes a live tensor.
    let tensor = unsafe { Tensor::new(raw) };
    Matrix::new(tensor).map_or(tensor.extent().len(), |matrix| matrix.lines() * size_of::<Line>())
}

unsafe extern "C" fn allocate(
    buffer_type: ggml_backend_buffer_type_t,
    size: usize,
) -> ggml_backend_buffer_t {
    let Ok(memory) = MmapMut::map_anon(size) else { return ptr::null_mut() };
    // Only a hint. The cells of a sequence lie far apart, and would each cost a walk of the tables.
    #[cfg(target_os = "linux")]
    let _ = memory.advise(memmap2::Advice::HugePage);
    let iface = ggml_backend_buffer_i {
        free_buffer: Some(free),
        get_base: Some(base),
        init_tensor: None,
        memset_tensor: Some(fill_tensor),
        set_tensor: Some(set_tensor),
        get_tensor: Some(get_tensor),
        set_tensor_2d: None,
        get_tensor_2d: None,
        cpy_tensor: None,
        clear: Some(clear),
        reset: None,
    };
    let context = Box::into_raw(Box::new(memory)).cast();
    // SAFETY: the callbacks take `context` for what it is.
    unsafe { ggml_backend_buffer_init(buffer_type, iface, context, size) }
}

/// # Safety
/// `buffer` came from `allocate`, as it has in every call that ggml makes to the callbacks below.
unsafe fn memory(buffer: ggml_backend_buffer_t) -> *mut MmapMut {
    // SAFETY: the caller's promise.
    unsafe { (*buffer.cast::<ggml_backend_buffer>()).context.cast() }
}

unsafe extern "C" fn free(buffer: ggml_backend_buffer_t) {
    // SAFETY: ggml frees a buffer once, and uses it no more.
    drop(unsafe { Box::from_raw(memory(buffer)) });
}

unsafe extern "C" fn base(buffer: ggml_backend_buffer_t) -> *mut c_void {
    // SAFETY: ggml passes our buffer.
    unsafe { (*memory(buffer)).as_mut_ptr().cast() }
}

unsafe extern "C" fn clear(buffer: ggml_backend_buffer_t, value: u8) {
    // SAFETY: ggml passes our buffer, and runs no graph on it meanwhile.
    let memory = unsafe { &mut *memory(buffer) };
    // Pages that are given back read as zeros, so a KV pool costs nothing until it is used.
    #[cfg(target_os = "linux")]
    // SAFETY: the mapping is private and anonymous, and nothing else borrows it.
    if value == 0 && unsafe { memory.unchecked_advise(memmap2::UncheckedAdvice::DontNeed) }.is_ok()
    {
        return;
    }
    memory.fill(value);
}

/// The packed matrix that a tensor in one of our buffers is.
///
/// # Safety
/// Both are live.
unsafe fn packed<'a>(buffer: ggml_backend_buffer_t, raw: *const ggml_tensor) -> Option<Matrix<'a>> {
    // SAFETY: the caller's promise.
    unsafe {
        let device = ggml_backend_buft_get_device(ggml_backend_buffer_get_type(buffer));
        Device::of(device).matrix(Tensor::new(raw))
    }
}

unsafe extern "C" fn set_tensor(
    buffer: ggml_backend_buffer_t,
    tensor: *mut ggml_tensor,
    data: *const c_void,
    offset: usize,
    size: usize,
) {
    // SAFETY: ggml has checked the range against the tensor, for which a packed matrix has
    // `packed_size`, and passes `size` bytes from elsewhere.
    unsafe {
        let Some(matrix) = packed(buffer, tensor) else {
            return (*tensor).data.byte_add(offset).copy_from_nonoverlapping(data, size);
        };
        assert_eq!(size, matrix.tensor.extent().len(), "a packed matrix is written whole");
        let panels = slice::from_raw_parts_mut((*tensor).data.cast(), matrix.lines());
        matrix.format.pack(matrix.columns, slice::from_raw_parts(data.cast(), size), panels);
    }
}

unsafe extern "C" fn get_tensor(
    buffer: ggml_backend_buffer_t,
    tensor: *const ggml_tensor,
    data: *mut c_void,
    offset: usize,
    size: usize,
) {
    // SAFETY: ggml has checked the range against the tensor, and passes room for `size` bytes.
    unsafe {
        assert!(packed(buffer, tensor).is_none(), "a packed matrix cannot be read back");
        data.copy_from_nonoverlapping((*tensor).data.byte_add(offset), size);
    }
}

unsafe extern "C" fn fill_tensor(
    _: ggml_backend_buffer_t,
    tensor: *mut ggml_tensor,
    value: u8,
    offset: usize,
    size: usize,
) {
    // SAFETY: ggml has checked the range against the tensor.
    unsafe { (*tensor).data.byte_add(offset).write_bytes(value, size) };
}
