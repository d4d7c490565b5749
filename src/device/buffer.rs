//! The device's memory: huge pages, holding tensors either as they are or packed in panels.

use super::cells::Pools;
use super::ffi::*;
use super::matrix::Matrix;
use super::parallel::for_each_chunk;
use super::tensor::Tensor;
use super::{Device, NAME, name};
use crate::kernels::Line;
use memmap2::MmapMut;
use std::ffi::{CStr, c_char, c_void};
use std::hint::black_box;
use std::ops::Range;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{ptr, slice};

const SMALLEST_PAGE: usize = 4096;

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

/// A buffer's context.
struct Memory {
    bytes: MmapMut,
    pools: Mutex<Pools>,
}

impl<'a> Tensor<'a> {
    /// The record of pools that this tensor belongs in, if it lasts and is not a weight.
    pub fn pools(self) -> Option<MutexGuard<'a, Pools>> {
        let buffer = self.buffer().filter(|b| b.usage == GGML_BACKEND_BUFFER_USAGE_ANY)?;
        // SAFETY: a buffer's type outlives it, and its name is a terminated string.
        let is_ours = unsafe { CStr::from_ptr(ggml_backend_buft_name(buffer.buft)) } == NAME;
        // SAFETY: only `allocate` makes a buffer of that name, and it outlives its tensors.
        let pools = is_ours.then(|| unsafe { &(*buffer.context.cast::<Memory>()).pools })?;
        Some(pools.lock().unwrap_or_else(PoisonError::into_inner))
    }

    /// Calls `visit` with each piece of some of its `bytes`: where it lies, and its part of them.
    fn pieces(
        self,
        bytes: Range<usize>,
        writes: bool,
        mut visit: impl FnMut(*mut u8, Range<usize>),
    ) {
        match self.base().pools().as_mut().and_then(|pools| pools.get(self.base())) {
            Some(pool) => pool.visit(self, bytes, writes, visit),
            None => visit(self.data.wrapping_byte_add(bytes.start).cast(), 0..bytes.len()),
        }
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

unsafe extern "C" fn packed_size(
    kind: ggml_backend_buffer_type_t,
    raw: *const ggml_tensor,
) -> usize {
    // SAFETY: ggml passes our buffer type, and a live tensor.
    let (device, tensor) =
        unsafe { (Device::of(ggml_backend_buft_get_device(kind)), Tensor::new(raw)) };
    let matrix = Matrix::new(tensor, device.isa);
    matrix.map_or(tensor.extent().len(), |matrix| matrix.lines() * size_of::<Line>())
}

unsafe extern "C" fn allocate(
    buffer_type: ggml_backend_buffer_type_t,
    size: usize,
) -> ggml_backend_buffer_t {
    let Ok(mut bytes) = MmapMut::map_anon(size) else { return ptr::null_mut() };
    // Only a hint. The cells of a sequence lie far apart, and would each cost a walk of the tables.
    #[cfg(target_os = "linux")]
    let _ = bytes.advise(memmap2::Advice::HugePage);
    // SAFETY: ggml passes our buffer type.
    let device = unsafe { Device::of(ggml_backend_buft_get_device(buffer_type)) };
    if buffer_type == device.extra_types[0] {
        // The system clears each page as it is first touched, which is most of the time to load.
        for_each_chunk(&mut bytes, SMALLEST_PAGE, |_, page| page[0] = black_box(0));
        if device.locks
            && let Err(error) = bytes.lock()
        {
            let mebibytes = size >> 20;
            tracing::warn!("failed to mlock {mebibytes} MiB of weights: {error}; see `ulimit -l`");
        }
    }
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
    let context = Box::into_raw(Box::new(Memory { bytes, pools: Mutex::default() })).cast();
    // SAFETY: the callbacks take `context` for what it is.
    unsafe { ggml_backend_buffer_init(buffer_type, iface, context, size) }
}

/// # Safety
/// `buffer` came from `allocate`, as it has in every call that ggml makes to the callbacks below.
unsafe fn memory(buffer: ggml_backend_buffer_t) -> *mut Memory {
    // SAFETY: the caller's promise.
    unsafe { (*buffer.cast::<ggml_backend_buffer>()).context.cast() }
}

unsafe extern "C" fn free(buffer: ggml_backend_buffer_t) {
    // SAFETY: ggml frees a buffer once, and uses it no more.
    drop(unsafe { Box::from_raw(memory(buffer)) });
}

unsafe extern "C" fn base(buffer: ggml_backend_buffer_t) -> *mut c_void {
    // SAFETY: ggml passes our buffer.
    unsafe { (*memory(buffer)).bytes.as_mut_ptr().cast() }
}

unsafe extern "C" fn clear(buffer: ggml_backend_buffer_t, value: u8) {
    // SAFETY: ggml passes our buffer, and runs no graph on it meanwhile.
    let memory = unsafe { &mut (*memory(buffer)).bytes };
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
            return Tensor::new(tensor).pieces(offset..offset + size, true, |place, part| {
                place.copy_from_nonoverlapping(data.byte_add(part.start).cast(), part.len())
            });
        };
        assert_eq!(size, matrix.tensor.extent().len(), "a packed matrix is written whole");
        let panels = slice::from_raw_parts_mut((*tensor).data.cast(), matrix.lines());
        let source = slice::from_raw_parts(data.cast(), size);
        for_each_chunk(panels, matrix.panel_lines(), matrix.packer(source));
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
        Tensor::new(tensor).pieces(offset..offset + size, false, |place, part| {
            place.copy_to_nonoverlapping(data.byte_add(part.start).cast(), part.len())
        });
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
    unsafe {
        let fill = |place: *mut u8, part: Range<usize>| place.write_bytes(value, part.len());
        Tensor::new(tensor).pieces(offset..offset + size, true, fill);
    }
}
