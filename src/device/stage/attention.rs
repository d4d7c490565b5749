//! Attention, over a KV pool or over the keys and values of one batch.

use super::Shared;
use crate::device::cells::Cells;
use crate::device::ffi::*;
use crate::device::tensor::{Rows, Tensor};
use crate::kernels::Isa;
use crate::kernels::attention::{
    Attention, Bias, BucketBiases, History, Mask, MaskValues, Plan, Scoring, Shape, Workspace,
};
use half::f16;
use std::slice;

/// One layer's attention, in a form that our kernel covers.
#[derive(Clone, Copy)]
pub struct Form<'a> {
    pub sight: Sight<'a>,
    /// As `[element, row, head]`: floats, of which each head's are dense.
    pub queries: Tensor<'a>,
    /// The keys and the values.
    pub cells: [Cells<'a>; 2],
    /// In a pool, the cell that each row is written to, as `i64`s.
    pub written: Option<Tensor<'a>>,
    /// A row for each token.
    pub out: Rows,
    /// All but what the two fields below add.
    pub scoring: Scoring<'static>,
    /// A float for each head.
    pub sinks: Option<Tensor<'a>>,
    pub buckets: Option<Buckets<'a>>,
}

/// What the layers that share a plan have in common.
#[derive(Clone, Copy, PartialEq)]
pub struct Sight<'a> {
    pub shape: Shape,
    pub rows: usize,
    pub cells: usize,
    /// Filled before the graph runs, in F16 or F32.
    pub mask: Option<Tensor<'a>>,
    pub has_distances: bool,
}

/// T5's bias.
#[derive(Clone, Copy)]
pub struct Buckets<'a> {
    /// An `i32` for each row and cell.
    pub indices: Tensor<'a>,
    /// Loaded weights in F16 or F32, as `[head, bucket]`.
    pub table: Tensor<'a>,
}

impl Buckets<'_> {
    fn by_head(self) -> Vec<BucketBiases> {
        // SAFETY: a graph is compiled only for a loaded model, and the type is known.
        let weight = |index: usize| unsafe {
            match self.table.type_ {
                GGML_TYPE_F16 => self.table.values::<f16>().get(index).map(|half| half.to_f32()),
                _ => self.table.values().get(index).copied(),
            }
        };
        let heads = self.table.shape()[0];
        let biases = |head| std::array::from_fn(|i| weight(i * heads + head).unwrap_or(0.0));
        (0..heads).map(biases).collect()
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
        let Form { sight, written, cells: [keys, _], .. } = self.form;
        let Sight { shape, rows, cells, mask, has_distances } = sight;
        // SAFETY: the caller's promise, and a form's tensors have the types that it states.
        let (values, written) = unsafe {
            let values = mask.map_or(MaskValues::Open, |mask| match mask.type_ {
                GGML_TYPE_F16 => MaskValues::Halves(mask.values()),
                _ => MaskValues::Floats(mask.values()),
            });
            (values, written.map_or(&[][..], |written| written.values::<i64>()))
        };
        let (mut pools, mut none) = (keys.home.pools(), History::default());
        let record = pools.as_mut().and_then(|pools| pools.get(keys.home));
        let history = record.map_or(&mut none, |record| &mut record.history);
        written.iter().for_each(|&cell| history.record(cell as usize));
        let positions = if positions.len() == rows { positions } else { &[] };
        let capacity = keys.layout.cells;
        let mask =
            Mask { rows, cells, capacity, values, has_distances, history, written, positions };
        self.plan = Plan::new(isa, shape, &mask, threads);
    }
}

pub struct AttentionStage<'a> {
    form: Box<Form<'a>>,
    plan: usize,
    /// Whether it runs the plan's merges, which as a rule are none, or its tasks.
    merges: bool,
    biases: Vec<BucketBiases>,
}

impl<'a> AttentionStage<'a> {
    /// A layer's stages, in order. Adds to `plans`, unless one of them serves.
    pub fn both(form: Form<'a>, plans: &mut Vec<SharedPlan<'a>>) -> [AttentionStage<'a>; 2] {
        let plan = plans.iter().position(|known| known.form.sight == form.sight);
        let plan = plan.unwrap_or_else(|| {
            plans.push(SharedPlan { form, plan: Plan::default() });
            plans.len() - 1
        });
        let biases = form.buckets.map(Buckets::by_head).unwrap_or_default();
        [(false, biases), (true, Vec::new())].map(|(merges, biases)| AttentionStage {
            form: Box::new(form),
            plan,
            merges,
            biases,
        })
    }

    pub(super) fn tasks(&self, plans: &[SharedPlan]) -> usize {
        let plan = &plans[self.plan].plan;
        if self.merges { plan.merges() } else { plan.tasks() }
    }

    /// # Safety
    /// As for [`Stage::run`](super::Stage::run).
    pub(super) unsafe fn run(&self, task: usize, shared: Shared, work: &mut Workspace) {
        let Form { sight: Sight { shape, cells, .. }, queries, out, scoring, .. } = *self.form;
        let (task, Shape { key_size, value_size, .. }) =
            ((&shared.plans[self.plan].plan, task), shape);
        // SAFETY: a form's tensors have the types that it states, and these stages write none but
        // `out`. A plan gives each head of each row to one task or merge, which takes it once.
        unsafe {
            let buckets = self.form.buckets.map(|buckets| Bias::Buckets {
                buckets: buckets.indices.values(),
                cells,
                table: &self.biases,
            });
            let sinks = self.form.sinks.map(|sinks| sinks.values());
            let scoring = Scoring { bias: buckets.or(scoring.bias), sinks, ..scoring };
            let [keys, values] = self.form.cells.map(|cells| cells.read());
            let attention = Attention { shape, scoring, keys, values };
            let query = |row: usize, head: usize| {
                let query = queries.data.byte_add(row * queries.nb[1] + head * queries.nb[2]);
                slice::from_raw_parts(query.cast(), key_size)
            };
            let out = |row: usize, head: usize| {
                slice::from_raw_parts_mut(out.start(row).add(head * value_size), value_size)
            };
            match self.merges {
                false => attention.run(shared.isa, task, work, query, out),
                true => attention.merge(shared.isa, task, work, out),
            }
        }
    }
}
