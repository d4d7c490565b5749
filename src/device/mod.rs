//! Our ggml device: it claims to be a GPU, so that llama.cpp hands it the whole graph, but works
//! in host memory.
//!
//! Weights that our products can use are packed as they load ([`buffer`]). Each graph is compiled
//! into stages of our kernels ([`program`]), and whatever is left runs on ggml's own, on the same
//! threads ([`backend`]). ggml calls in through `extern "C"`, so a panic here ends the process.

mod backend;
mod buffer;
mod cells;
mod crew;
mod fallbacks;
mod ffi;
mod matrix;
mod parallel;
mod program;
mod stage;
mod tensor;

use crate::kernels::Isa;
use fallbacks::Fallbacks;
use ffi::*;
use std::ffi::{CStr, c_char, c_void};
use std::{mem, ptr};
use tensor::Tensor;

const NAME: &CStr = c"tokenloom";

/// The objects that ggml sees. The `context` of each points back here.
pub struct Device {
    registry: ggml_backend_reg,
    device: ggml_backend_device,
    /// For the KV pool, activations and small weights.
    plain: ggml_backend_buffer_type,
    packed: ggml_backend_buffer_type,
    /// `packed`, then null.
    extra_types: [ggml_backend_buffer_type_t; 2],
    cpu: ggml_backend_dev_t,
    isa: Isa,
    /// Of a backend that has not been told any.
    threads: usize,
    /// Whether packed weights are kept from being swapped out. llama.cpp locks only the others.
    locks: bool,
    fallbacks: Fallbacks,
}

/// Owns a [`Device`], which ggml's pointers keep from moving.
pub struct DeviceBox(*mut Device);

impl DeviceBox {
    /// Makes a device that is never registered. llama.cpp must have been started.
    pub fn new(isa: Isa) -> DeviceBox {
        let this = Box::into_raw(Box::<Device>::new_uninit()).cast::<Device>();
        // SAFETY: `this` is fresh memory of the right size, written whole before it is read. Zeros
        // mark the callbacks that we leave out.
        unsafe {
            let (context, device) = (this.cast(), (&raw mut (*this).device).cast());
            this.write(Device {
                registry: ggml_backend_reg {
                    api_version: GGML_BACKEND_API_VERSION as i32,
                    iface: ggml_backend_reg_i {
                        get_name: Some(name),
                        get_device_count: Some(device_count),
                        get_device: Some(get_device),
                        get_proc_address: Some(proc_address),
                    },
                    context,
                },
                device: ggml_backend_device {
                    iface: ggml_backend_device_i {
                        get_name: Some(name),
                        get_description: Some(name),
                        get_memory: Some(memory),
                        get_type: Some(device_type),
                        get_props: Some(properties),
                        init_backend: Some(backend::init),
                        get_buffer_type: Some(default_type),
                        supports_op: Some(supports_op),
                        supports_buft: Some(supports_type),
                        ..mem::zeroed()
                    },
                    reg: (&raw mut (*this).registry).cast(),
                    context,
                },
                plain: ggml_backend_buffer_type { iface: buffer::PLAIN, device, context },
                packed: ggml_backend_buffer_type { iface: buffer::PACKED, device, context },
                extra_types: [(&raw mut (*this).packed).cast(), ptr::null_mut()],
                cpu: ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU),
                isa,
                threads: 1,
                locks: false,
                fallbacks: Fallbacks::default(),
            });
        }
        DeviceBox(this)
    }

    /// For mtmd, which tells its threads only to ggml's own backend.
    pub fn with_threads(self, threads: usize) -> DeviceBox {
        // SAFETY: the device lives as long as `self`, and nothing computes on it yet.
        unsafe { (*self.0).threads = threads };
        self
    }

    pub fn with_mlock(self, locks: bool) -> DeviceBox {
        // SAFETY: the device lives as long as `self`, and has no buffers yet.
        unsafe { (*self.0).locks = locks };
        self
    }

    /// Whether, in the graphs so far, stock kernels have had a product or attention to compute.
    pub fn varies_with_batch(&self) -> bool {
        // SAFETY: the device lives as long as `self`.
        unsafe { &*self.0 }.fallbacks.vary_with_batch()
    }

    /// For `llama_model_params.tensor_buft_overrides`.
    pub fn packed_type(&self) -> ggml_backend_buffer_type_t {
        // SAFETY: the device lives as long as `self`.
        unsafe { &*self.0 }.extra_types[0]
    }

    /// For `llama_model_params.devices`. The model must be freed before `self` is.
    pub fn handle(&self) -> ggml_backend_dev_t {
        // SAFETY: only takes the address of a field.
        unsafe { &raw mut (*self.0).device }.cast()
    }
}

impl Drop for DeviceBox {
    fn drop(&mut self) {
        // SAFETY: it came from `Box::into_raw`, and its model is gone.
        drop(unsafe { Box::from_raw(self.0) });
    }
}

impl Device {
    /// # Safety
    /// `handle` is that of a live [`DeviceBox`], as it is in every call that ggml makes to us.
    unsafe fn of<'a>(handle: ggml_backend_dev_t) -> &'a Device {
        // SAFETY: its `context` points to the whole.
        unsafe { &*(*handle.cast::<ggml_backend_device>()).context.cast() }
    }

    fn plain_type(&self) -> ggml_backend_buffer_type_t {
        // ggml never writes to a buffer type.
        ptr::from_ref(&self.plain).cast_mut().cast()
    }
}

extern "C" fn name<T>(_: *mut T) -> *const c_char {
    NAME.as_ptr()
}

extern "C" fn device_count(_: ggml_backend_reg_t) -> usize {
    1
}

unsafe extern "C" fn get_device(registry: ggml_backend_reg_t, _: usize) -> ggml_backend_dev_t {
    // SAFETY: ggml passes our registry, whose `context` points to the whole.
    unsafe { &raw mut (*(*registry.cast::<ggml_backend_reg>()).context.cast::<Device>()).device }
        .cast()
}

unsafe extern "C" fn proc_address(_: ggml_backend_reg_t, name: *const c_char) -> *mut c_void {
    // SAFETY: ggml passes a terminated string.
    match unsafe { CStr::from_ptr(name) }.to_bytes() {
        b"ggml_backend_dev_get_extra_bufts" => extra_types as *mut c_void,
        b"ggml_backend_set_n_threads" => backend::set_threads as *mut c_void,
        _ => ptr::null_mut(),
    }
}

unsafe extern "C" fn extra_types(device: ggml_backend_dev_t) -> *const ggml_backend_buffer_type_t {
    // SAFETY: ggml passes our device.
    unsafe { Device::of(device) }.extra_types.as_ptr()
}

unsafe extern "C" fn memory(device: ggml_backend_dev_t, free: *mut usize, total: *mut usize) {
    // SAFETY: ggml passes our device, and pointers that the CPU's may write to as well.
    unsafe { ggml_backend_dev_memory(Device::of(device).cpu, free, total) };
}

extern "C" fn device_type(_: ggml_backend_dev_t) -> ggml_backend_dev_type {
    GGML_BACKEND_DEVICE_TYPE_GPU
}

unsafe extern "C" fn properties(device: ggml_backend_dev_t, out: *mut ggml_backend_dev_props) {
    // SAFETY: ggml passes our device, and a struct to fill.
    unsafe {
        ggml_backend_dev_get_props(Device::of(device).cpu, out);
        ((*out).name, (*out).type_) = (name(device), device_type(device));
        (*out).caps.buffer_from_host_ptr = false;
    }
}

unsafe extern "C" fn default_type(device: ggml_backend_dev_t) -> ggml_backend_buffer_type_t {
    // SAFETY: ggml passes our device.
    unsafe { Device::of(device) }.plain_type()
}

unsafe extern "C" fn supports_type(
    device: ggml_backend_dev_t,
    buffer_type: ggml_backend_buffer_type_t,
) -> bool {
    // SAFETY: ggml passes our device, and a live buffer type.
    unsafe {
        let this = Device::of(device);
        buffer_type == this.extra_types[0] || ggml_backend_dev_supports_buft(this.cpu, buffer_type)
    }
}

unsafe extern "C" fn supports_op(device: ggml_backend_dev_t, op: *const ggml_tensor) -> bool {
    // SAFETY: ggml passes our device, and a node whose sources are live.
    let (this, node) = unsafe { (Device::of(device), Tensor::new(op)) };

    // A packed matrix has two uses. Refusing any other stops ggml, where a stock kernel would
    // misread the bytes.
    if node.sources().any(|source| this.matrix(source).is_some()) {
        return this.product(node).is_some() || this.lookup(node).is_some();
    }
    // The loader tries each weight in an empty buffer of each type, our plain type first. Refusing
    // a matrix sends it on to our packed type, and failing that to ggml's own repacking.
    let multiplies = matches!(node.op, GGML_OP_MUL_MAT | GGML_OP_MUL_MAT_ID);
    if multiplies && node.source(0).and_then(Tensor::buffer).is_some_and(|b| b.size == 0) {
        return false;
    }
    // SAFETY: as above.
    unsafe { ggml_backend_dev_supports_op(this.cpu, op) }
}
