//! Flash attention, over a KV pool or over the keys and values of one batch.

use super::Shared;
use crate::device::cells::Cells;
use crate::device::ffi::*;
use crate::device::tensor::{Rows, Tensor};
use crate::kernels::Isa;
use crate::kernels::attention::{Attention, History, Mask, MaskValues, Plan, Shape, Workspace};
use std::slice;

/// An attention node that our kernel covers.
#[derive(Clone, Copy)]
pub struct Form<'a> {
    scale: f32,
    queries: Tensor<'a>,
    /// The keys and the values.
    pub cells: [Cells<'a>; 2],
    /// A row for each token.
    out: Rows,
    sight: Sight<'a>,
    /// In a pool, the cell that each row is written to.
    written: Option<Tensor<'a>>,
}

/// What the layers that share a plan have in common.
#[derive(Clone, Copy, PartialEq)]
struct Sight<'a> {
    shape: Shape,
    rows: usize,
    cells: usize,
    mask: Option<Tensor<'a>>,
}

impl<'a> Form<'a> {
    pub fn new(node: Tensor<'a>, cells: [Cells<'a>; 2], key_writer: Tensor<'a>) -> Option<Self> {
        let (queries, keys) = (node.source(0)?, node.source(1)?);
        let ([head_size, rows, heads, streams], [_, seen, kv_heads, _]) =
            (queries.shape(), keys.shape());
        let [scale, alibi, softcap] = [0, 1, 2].map(|index| node.float_parameter(index));
        // A mask is read before the graph runs, and so before any cast of it.
        let uncast = |mask: Tensor<'a>| mask.source(0).filter(|_| mask.op == GGML_OP_CPY);
        let mask = node.source(3).map(|mask| uncast(mask).unwrap_or(mask));
        let covered = (streams, alibi, softcap) == (1, 0.0, 0.0)
            && node.source(4).is_none() // sinks
            && (queries.type_, queries.nb[0]) == (GGML_TYPE_F32, size_of::<f32>())
            && head_size >= 2
            && heads % kv_heads == 0
            && mask.is_none_or(|mask| {
                mask.is_leaf()
                    && matches!(mask.type_, GGML_TYPE_F16 | GGML_TYPE_F32)
                    && mask.shape() == [seen, rows, 1, 1]
            });
        let sight = Sight { shape: Shape { heads, kv_heads, head_size }, rows, cells: seen, mask };
        let written = key_writer.source(1).filter(|_| key_writer.op == GGML_OP_SET_ROWS);
        let out = Rows::new(node, 2).filter(|_| covered)?;
        Some(Form { scale, queries, cells, out, sight, written })
    }
}

/// The plan for the present step, which serves all layers with the same mask.
pub struct SharedPlan<'a> {
    /// The first of those layers. Its pool's history stands for them all.
    form: Form<'a>,
    plan: Plan,
}

impl SharedPlan<'_> {
    /// `positions` has that of each row, if the graph knows them.
    ///
    /// # Safety
    /// llama.cpp has filled the graph's inputs, and nothing has run yet.
    pub unsafe fn renew(&mut self, isa: Isa, positions: &[i32], threads: usize) {
        let Form { sight: Sight { shape, rows, cells, mask }, written, cells: [keys, _], .. } =
            self.form;
        // SAFETY: the caller's promise; `Form::new` and `Step::store` have checked the types.
        let (values, written) = unsafe {
            let values = mask.map_or(MaskValues::Open, |mask| match mask.type_ {
                GGML_TYPE_F16 => MaskValues::Halves(mask.values()),
                _ => MaskValues::Floats(mask.values()),
            });
            (values, written.map_or(&[][..], |written| written.values::<i64>()))
        };
        let (mut pools, mut none) = (keys.home.pools(), History::default());
        let history = pools.as_mut().and_then(|p| p.history(keys.home)).unwrap_or(&mut none);
        written.iter().for_each(|&cell| history.record(cell as usize));
        let positions = if positions.len() == rows { positions } else { &[] };
        let mask = Mask { rows, cells, values, history, written, positions };
        self.plan = Plan::new(isa, shape, &mask, threads);
    }
}

pub struct AttentionStage<'a> {
    form: Form<'a>,
    plan: usize,
}

impl<'a> AttentionStage<'a> {
    /// Adds to `plans`, unless one of them serves.
    pub fn new(form: Form<'a>, plans: &mut Vec<SharedPlan<'a>>) -> AttentionStage<'a> {
        let plan = plans.iter().position(|known| known.form.sight == form.sight);
        let plan = plan.unwrap_or_else(|| {
            plans.push(SharedPlan { form, plan: Plan::default() });
            plans.len() - 1
        });
        AttentionStage { form, plan }
    }

    pub(super) fn tasks(&self, plans: &[SharedPlan]) -> usize {
        plans[self.plan].plan.tasks()
    }

    /// # Safety
    /// As for [`Stage::run`](super::Stage::run).
    pub(super) unsafe fn run(&self, task: usize, shared: Shared, work: &mut Workspace) {
        let Form { scale, queries, cells, out, sight: Sight { shape, .. }, .. } = self.form;
        let size = shape.head_size;
        // SAFETY: this stage writes neither cells nor queries, whose heads are dense. A plan gives
        // each head of each row to one task, which takes its result once.
        unsafe {
            let [keys, values] =
                cells.map(|cells| slice::from_raw_parts(cells.data, cells.layout.size()));
            Attention { shape, scale, keys, values }.run(
                shared.isa,
                (&shared.plans[self.plan].plan, task),
                work,
                |row, head| {
                    let query = queries.data.byte_add(row * queries.nb[1] + head * queries.nb[2]);
                    slice::from_raw_parts(query.cast(), size)
                },
                |row, head| slice::from_raw_parts_mut(out.start(row).add(head * size), size),
            );
        }
    }
}
