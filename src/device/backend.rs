//! The device's backend. It runs compiled graphs through ggml's CPU code, so that our nodes and
//! ggml's share one pool of threads.

use super::ffi::*;
use super::program::{Program, gather_products, late_reads};
use super::stage::Work;
use super::tensor::Tensor;
use super::{Device, name};
use std::cell::RefCell;
use std::ffi::{c_char, c_int};
use std::{mem, ptr};

static GUID: ggml_guid = *b"tokenloom kernel";

thread_local! {
    /// One for all the contexts that a thread computes in.
    static POOL: RefCell<Pool> = const { RefCell::new(Pool { raw: ptr::null_mut(), size: 0 }) };
}

struct Pool {
    raw: ggml_threadpool_t,
    size: c_int,
}

impl Pool {
    fn at_least(&mut self, size: c_int) -> ggml_threadpool_t {
        if size > self.size {
            // Between graphs its threads sleep: polling would burn a container's quota, and keep
            // the cores from streaming the replies. A late thread holds up no stage.
            // SAFETY: the parameters outlive the call.
            let raw = unsafe {
                let defaults = ggml_threadpool_params_default(size);
                ggml_threadpool_new(&mut ggml_threadpool_params { poll: 0, ..defaults })
            };
            *self = Pool { raw, size };
        }
        self.raw
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        // SAFETY: only this thread runs graphs on it, and is not doing so. Null is ignored.
        unsafe { ggml_threadpool_free(self.raw) };
    }
}

#[repr(C)] // `base` comes first, so that a `ggml_backend_t` points to the whole
struct Backend {
    base: ggml_backend,
    threads: c_int,
    program: Program,
    work: Work,
}

pub unsafe extern "C" fn init(device: ggml_backend_dev_t, _: *const c_char) -> ggml_backend_t {
    let iface = ggml_backend_i {
        get_name: Some(name),
        free: Some(free),
        graph_optimize: Some(optimize),
        graph_compute: Some(compute),
        // SAFETY: zeros mark the callbacks that we leave out.
        ..unsafe { mem::zeroed() }
    };
    // ggml only reads the GUID.
    let guid = (&raw const GUID).cast_mut();
    let base = ggml_backend { guid, iface, device, context: ptr::null_mut() };
    // SAFETY: ggml passes our device.
    let device = unsafe { Device::of(device) };
    let (threads, program) = (device.threads as c_int, Program::new(device.isa));
    Box::into_raw(Box::new(Backend { base, threads, program, work: Work::default() })).cast()
}

unsafe extern "C" fn free(backend: ggml_backend_t) {
    // SAFETY: ggml frees what `init` made, once.
    drop(unsafe { Box::from_raw(backend.cast::<Backend>()) });
}

/// llama.cpp calls this before every graph.
pub unsafe extern "C" fn set_threads(backend: ggml_backend_t, threads: c_int) {
    // SAFETY: ggml passes what `init` made, and runs no graph on it meanwhile.
    unsafe { (*backend.cast::<Backend>()).threads = threads.max(1) };
}

unsafe extern "C" fn optimize(
    backend: ggml_backend_t,
    graph: *mut ggml_cgraph,
    params: *mut ggml_backend_graph_optimize_params,
) {
    // SAFETY: ggml passes our backend, a graph whose nodes are ours to reorder, and a callback.
    unsafe {
        let device = Device::of((*backend.cast::<ggml_backend>()).device);
        gather_products(device, Tensor::nodes(&*graph));
        let ggml_backend_graph_optimize_params { add_alloc_dep, user_data } = params.read();
        for (tensor, until) in late_reads(Tensor::nodes(&*graph)) {
            add_alloc_dep.expect("ggml's own")(user_data, tensor.raw(), until.raw());
        }
    }
}

unsafe extern "C" fn compute(backend: ggml_backend_t, graph: *mut ggml_cgraph) -> ggml_status {
    // SAFETY: ggml passes our boxed backend, and an allocated graph with its inputs filled. Our
    // copy of the graph keeps the use counts, by which ggml fuses its own nodes.
    unsafe {
        let this = &mut *backend.cast::<Backend>();
        let device = Device::of(this.base.device);
        let nodes = match this.program.prepare(device, &*graph, this.threads as usize) {
            Ok(nodes) => nodes,
            Err(error) => {
                tracing::error!("{error}");
                return GGML_STATUS_FAILED;
            }
        };
        let (size, nodes) = (nodes.len() as c_int, nodes.as_mut_ptr());
        let mut ours = ggml_cgraph { size, n_nodes: size, nodes, ..graph.read() };
        let ours = (&raw mut ours).cast();
        let pool = POOL.with_borrow_mut(|pool| pool.at_least(this.threads));
        let mut plan = ggml_graph_plan(ours, this.threads, pool);
        plan.work_data = this.work.at_least(plan.work_size);
        ggml_graph_compute(ours, &mut plan)
    }
}
