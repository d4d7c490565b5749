//! ggml's own kernels as tasks, which spares them its barrier: that spins until every thread has
//! come, even one that the system has put aside.

use crate::device::ffi::*;
use crate::device::tensor::Tensor;
use std::{mem, ptr};

/// A task of fewer values is not worth handing to another thread.
const TASK_VALUES: usize = 2048;

type Kernel = unsafe extern "C" fn(*const ggml_compute_params, *mut ggml_tensor);

/// The kernel for an operation, if each of its threads does its part without meeting the others.
fn kernel(op: ggml_op) -> Option<Kernel> {
    Some(match op {
        GGML_OP_ADD => ggml_compute_forward_add,
        GGML_OP_ADD_ID => ggml_compute_forward_add_id,
        GGML_OP_ARGSORT => ggml_compute_forward_argsort,
        GGML_OP_CLAMP => ggml_compute_forward_clamp,
        GGML_OP_CONCAT => ggml_compute_forward_concat,
        GGML_OP_CONT => ggml_compute_forward_cont,
        GGML_OP_CPY => ggml_compute_forward_cpy,
        GGML_OP_DIV => ggml_compute_forward_div,
        GGML_OP_FILL => ggml_compute_forward_fill,
        GGML_OP_GET_ROWS => ggml_compute_forward_get_rows,
        GGML_OP_GLU => ggml_compute_forward_glu,
        GGML_OP_IM2COL => ggml_compute_forward_im2col,
        GGML_OP_L2_NORM => ggml_compute_forward_l2_norm,
        GGML_OP_MUL => ggml_compute_forward_mul,
        GGML_OP_NORM => ggml_compute_forward_norm,
        GGML_OP_PAD => ggml_compute_forward_pad,
        GGML_OP_REPEAT => ggml_compute_forward_repeat,
        GGML_OP_RMS_NORM => ggml_compute_forward_rms_norm,
        GGML_OP_ROPE => ggml_compute_forward_rope,
        GGML_OP_SCALE => ggml_compute_forward_scale,
        GGML_OP_SET_ROWS => ggml_compute_forward_set_rows,
        GGML_OP_SOFT_MAX => ggml_compute_forward_soft_max,
        GGML_OP_SQR => ggml_compute_forward_sqr,
        GGML_OP_SSM_CONV => ggml_compute_forward_ssm_conv,
        GGML_OP_SSM_SCAN => ggml_compute_forward_ssm_scan,
        GGML_OP_SUB => ggml_compute_forward_sub,
        GGML_OP_SUM_ROWS => ggml_compute_forward_sum_rows,
        GGML_OP_UNARY => ggml_compute_forward_unary,
        _ => return None,
    })
}

/// One node in several tasks, or a run of small nodes in one.
pub struct StockStage<'a> {
    nodes: Vec<(Tensor<'a>, Kernel)>,
    tasks: usize,
    work_bytes: usize,
}

impl<'a> StockStage<'a> {
    /// `None` for a node that needs ggml's own threads.
    pub fn new(node: Tensor<'a>, threads: usize) -> Option<StockStage<'a>> {
        let kernel = kernel(node.op)?;
        // Its result is a view of all the rows that it could have set.
        let written = if node.op == GGML_OP_SET_ROWS { node.source(0)? } else { node };
        let tasks = (written.shape().iter().product::<usize>() / TASK_VALUES).clamp(1, threads);
        // SAFETY: planning reads only a graph's list of nodes.
        let plan = unsafe {
            let mut nodes = [node.raw()];
            let graph = ggml_cgraph { n_nodes: 1, nodes: nodes.as_mut_ptr(), ..mem::zeroed() };
            ggml_graph_plan(ptr::from_ref(&graph).cast(), tasks as i32, ptr::null_mut())
        };
        Some(StockStage { nodes: vec![(node, kernel)], tasks, work_bytes: plan.work_size })
    }

    pub fn admits(&self, next: &StockStage) -> bool {
        (self.tasks, next.tasks) == (1, 1)
    }

    pub fn append(&mut self, next: StockStage<'a>) {
        self.nodes.extend(next.nodes);
        self.work_bytes = self.work_bytes.max(next.work_bytes);
    }

    pub(super) fn tasks(&self) -> usize {
        self.tasks
    }

    /// # Safety
    /// As for [`Stage::run`](super::Stage::run).
    pub(super) unsafe fn run(&self, task: usize, work: &mut Work) {
        let parameters = ggml_compute_params {
            ith: task as i32,
            nth: self.tasks as i32,
            wsize: self.work_bytes,
            wdata: work.at_least(self.work_bytes).cast(),
            threadpool: ptr::null_mut(),
            use_ref: false,
        };
        for (node, kernel) in &self.nodes {
            // SAFETY: the caller's promise. These kernels use no pool, and of the scratch memory
            // only what they have written themselves.
            unsafe { kernel(&parameters, node.raw()) };
        }
    }
}

/// Scratch memory for ggml's kernels.
#[derive(Default)]
pub struct Work(Vec<u128>);

impl Work {
    pub fn at_least(&mut self, bytes: usize) -> *mut u8 {
        self.0.resize(bytes.div_ceil(size_of::<u128>()).max(self.0.len()), 0);
        self.0.as_mut_ptr().cast()
    }
}
