//! The device's backend. It runs compiled graphs on a stock CPU backend of its own, so that our
//! nodes and ggml's share one pool of threads.

use super::ffi::*;
use super::program::{Program, gather_products};
use super::tensor::Tensor;
use super::{Device, name};
use std::ffi::{c_char, c_int};
use std::{mem, ptr};

static GUID: ggml_guid = *b"tokenloom kernel";

#[repr(C)] // `base` comes first, so that a `ggml_backend_t` points to the whole
struct Backend {
    base: ggml_backend,
    cpu: ggml_backend_t,
    pool: ggml_threadpool_t,
    pool_size: c_int,
    threads: c_int,
    program: Program,
}

pub unsafe extern "C" fn init(device: ggml_backend_dev_t, _: *const c_char) -> ggml_backend_t {
    // SAFETY: ggml passes our device. Zeros mark the callbacks that we leave out, and ggml only
    // reads the GUID.
    unsafe {
        let cpu = ggml_backend_dev_init(Device::of(device).cpu, ptr::null());
        if cpu.is_null() {
            return ptr::null_mut();
        }
        let iface = ggml_backend_i {
            get_name: Some(name),
            free: Some(free),
            graph_optimize: Some(optimize),
            graph_compute: Some(compute),
            ..mem::zeroed()
        };
        let guid = (&raw const GUID).cast_mut();
        let base = ggml_backend { guid, iface, device, context: ptr::null_mut() };
        let program = Program::new(Device::of(device).isa);
        let backend =
            Backend { base, cpu, pool: ptr::null_mut(), pool_size: 0, threads: 0, program };
        let backend = Box::into_raw(Box::new(backend)).cast();
        set_threads(backend, 1);
        backend
    }
}

unsafe extern "C" fn free(backend: ggml_backend_t) {
    // SAFETY: ggml frees what `init` made, once. The pool goes after its user.
    unsafe {
        let this = Box::from_raw(backend.cast::<Backend>());
        ggml_backend_free(this.cpu);
        ggml_threadpool_free(this.pool);
    }
}

/// llama.cpp calls this before every graph. A pool attached to its context would not reach us.
pub unsafe extern "C" fn set_threads(backend: ggml_backend_t, threads: c_int) {
    // SAFETY: ggml passes what `init` made, and runs no graph on it meanwhile.
    unsafe {
        let this = &mut *backend.cast::<Backend>();
        if threads > this.pool_size {
            let pool = ggml_threadpool_new(&mut ggml_threadpool_params_default(threads));
            // This call pauses the previous pool, so that one is freed only afterwards.
            ggml_backend_cpu_set_threadpool(this.cpu, pool);
            ggml_threadpool_free(mem::replace(&mut this.pool, pool));
            this.pool_size = threads;
        }
        ggml_backend_cpu_set_n_threads(this.cpu, threads);
        this.threads = threads;
    }
}

unsafe extern "C" fn optimize(
    backend: ggml_backend_t,
    graph: *mut ggml_cgraph,
    _: *mut ggml_backend_graph_optimize_params,
) {
    // SAFETY: ggml passes our backend, and a graph whose nodes are ours to reorder.
    unsafe {
        let device = Device::of((*backend.cast::<ggml_backend>()).device);
        gather_products(device, Tensor::nodes(&*graph));
    }
}

unsafe extern "C" fn compute(backend: ggml_backend_t, graph: *mut ggml_cgraph) -> ggml_status {
    // SAFETY: ggml passes our boxed backend, and an allocated graph with its inputs filled. Our
    // copy of the graph keeps the use counts, by which ggml fuses its own nodes.
    unsafe {
        let this = &mut *backend.cast::<Backend>();
        let nodes =
            this.program.prepare(Device::of(this.base.device), &*graph, this.threads as usize);
        let (size, nodes) = (nodes.len() as c_int, nodes.as_mut_ptr());
        let mut ours = ggml_cgraph { size, n_nodes: size, nodes, ..graph.read() };
        ggml_backend_graph_compute(this.cpu, (&raw mut ours).cast())
    }
}
