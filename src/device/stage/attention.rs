//! Flash attention over the KV pool.

use super::Shared;
use crate::device::ffi::*;
use crate::device::tensor::{Rows, Tensor};
use crate::kernels::attention::{Attention, Cache, Plan, Positions, STRIP, Shape, Workspace};
use crate::kernels::{Isa, LANES};
use half::f16;
use std::collections::HashMap;
use std::slice;

/// A mask that some layers have in common, and its plan for the present step.
pub struct Mask<'a> {
    values: Tensor<'a>,
    /// The cell that each row is written to.
    written: Tensor<'a>,
    /// The address of the first pool with this mask, which stays the same from graph to graph.
    pool: usize,
    shape: Shape,
    plan: Plan,
}

impl Mask<'_> {
    /// # Safety
    /// llama.cpp has filled the graph's inputs, and nothing has run yet.
    pub unsafe fn plan(&mut self, isa: Isa, pools: &mut HashMap<usize, Positions>, threads: usize) {
        // SAFETY: the caller's promise; `AttentionStage::new` has checked the types.
        let (mask, written) = unsafe { (self.values.values(), self.written.values()) };
        let positions = pools.entry(self.pool).or_default();
        self.plan = Plan::new(isa, self.shape, mask, written, positions, threads);
    }
}

pub struct AttentionStage<'a> {
    scale: f32,
    /// Row `head * tokens + token`.
    queries: Rows,
    tokens: usize,
    keys: Tensor<'a>,
    values: Tensor<'a>,
    /// Row `token * heads + head`.
    out: Rows,
    mask: usize,
}

impl<'a> AttentionStage<'a> {
    /// The stage for a node, if it is a form of attention that our kernel covers. `earlier` are the
    /// nodes before it, and its mask joins `masks` if it is new.
    pub fn new(
        node: Tensor<'a>,
        earlier: &[Tensor<'a>],
        masks: &mut Vec<Mask<'a>>,
    ) -> Option<AttentionStage<'a>> {
        let [q, keys, values, mask] =
            [node.source(0)?, node.source(1)?, node.source(2)?, node.source(3)?];
        let ([head_size, tokens, heads, streams], [_, cells, kv_heads, _]) =
            (q.shape(), keys.shape());
        let [scale, alibi, softcap] = [0, 1, 2].map(|index| node.float_parameter(index));
        let is_pool = |pool: Tensor| {
            let head = head_size * size_of::<f16>();
            pool.type_ == GGML_TYPE_F16
                && pool.shape() == [head_size, cells, kv_heads, 1]
                && pool.nb[..3] == [size_of::<f16>(), kv_heads * head, head]
        };
        let covered = (streams, alibi, softcap) == (1, 0.0, 0.0)
            && node.source(4).is_none() // sinks
            && head_size % STRIP == 0
            && cells % LANES == 0
            && heads % kv_heads == 0
            && is_pool(keys)
            && is_pool(values)
            && mask.is_leaf()
            && mask.type_ == GGML_TYPE_F16
            && mask.shape() == [cells, tokens, 1, 1];
        let (queries, out) = (Rows::new(q, 1).filter(|_| covered)?, Rows::new(node, 1)?);

        let shape = Shape { heads, kv_heads, head_size };
        let known = masks.iter().position(|known| known.values == mask && known.shape == shape);
        if known.is_none() {
            let writes_keys = |n: &&Tensor| n.op == GGML_OP_SET_ROWS && n.base() == keys.base();
            let written = earlier.iter().rfind(writes_keys)?.source(1)?;
            if !written.is_leaf()
                || written.type_ != GGML_TYPE_I64
                || written.shape() != [tokens, 1, 1, 1]
            {
                return None;
            }
            let pool = keys.data.addr();
            masks.push(Mask { values: mask, written, pool, shape, plan: Plan::default() });
        }
        let mask = known.unwrap_or(masks.len() - 1);
        Some(AttentionStage { scale, queries, tokens, keys, values, out, mask })
    }

    pub(super) fn tasks(&self, masks: &[Mask]) -> usize {
        masks[self.mask].plan.tasks()
    }

    /// # Safety
    /// As for [`Stage::run`](super::Stage::run).
    pub(super) unsafe fn run(&self, task: usize, shared: Shared, work: &mut Workspace) {
        let Mask { shape, ref plan, .. } = shared.masks[self.mask];
        let strips = self.keys.shape().iter().product::<usize>() / STRIP;
        // SAFETY: `new` has checked that both pools are dense, and this stage does not write them.
        // A plan gives each head of each row to one task, which takes its result once.
        unsafe {
            let [keys, values] = [self.keys, self.values]
                .map(|pool| slice::from_raw_parts(pool.data.cast(), strips));
            Attention { shape, scale: self.scale, cache: Cache { keys, values } }.run(
                shared.isa,
                (plan, task),
                work,
                |row, head| self.queries.get(head * self.tokens + row),
                |row, head| self.out.get_mut(row * shape.heads + head),
            );
        }
    }
}
