//! T5's self-attention. ggml's flash attention takes no bias, so llama.cpp spells it out in nodes:
//!
//! ```text
//! out = cont(transposed values × soft_max(keys × queries + cont(get_rows(table, buckets)), mask))
//! ```

use super::layer::{Layer, batch_store, pool_writer};
use crate::device::ffi::*;
use crate::device::stage::Buckets;
use crate::device::tensor::{Rows, Tensor};
use crate::kernels::attention::{BucketBiases, Scoring};

struct Spelling<'a> {
    /// The queries, keys and values.
    inputs: [Tensor<'a>; 3],
    buckets: Buckets<'a>,
    transposed: Tensor<'a>,
    scores: Tensor<'a>,
    softmax: Tensor<'a>,
    /// The other nodes before the last.
    between: [Tensor<'a>; 4],
}

impl<'a> Spelling<'a> {
    fn ending_in(last: Tensor<'a>) -> Option<Spelling<'a>> {
        let is = |node: Tensor<'a>, op| (node.op == op).then_some(node);
        let from = |node: Tensor<'a>, index, op| is(node.source(index)?, op);
        let product = from(from(is(last, GGML_OP_CONT)?, 0, GGML_OP_PERMUTE)?, 0, GGML_OP_MUL_MAT)?;
        let (transposed, softmax) =
            (from(product, 0, GGML_OP_CONT)?, from(product, 1, GGML_OP_SOFT_MAX)?);
        let sum = from(softmax, 0, GGML_OP_ADD)?;
        let (scores, bias) = (from(sum, 0, GGML_OP_MUL_MAT)?, from(sum, 1, GGML_OP_CONT)?);
        let by_head = from(bias, 0, GGML_OP_PERMUTE)?;
        let lookup = is(by_head.base(), GGML_OP_GET_ROWS)?;
        let values = from(transposed, 0, GGML_OP_TRANSPOSE)?.source(0)?;
        Some(Spelling {
            inputs: [scores.source(1)?, scores.source(0)?, values],
            buckets: Buckets { table: lookup.source(0)?, indices: lookup.source(1)?.base() },
            transposed,
            scores,
            softmax,
            between: [lookup, bias, sum, product],
        })
    }
}

/// The tensors that our kernel reads when ggml would take them for dead, each with the node that
/// it must last until.
pub fn late_reads<'a>(nodes: &[Tensor<'a>]) -> impl Iterator<Item = (Tensor<'a>, Tensor<'a>)> {
    let spellings = nodes.iter().filter_map(|&last| Some((Spelling::ending_in(last)?, last)));
    spellings.flat_map(|(Spelling { inputs: [queries, ..], buckets, transposed, .. }, last)| {
        [queries.base(), buckets.indices, transposed].map(|tensor| (tensor, last))
    })
}

pub fn layer<'a>(
    last: Tensor<'a>,
    earlier: &[Tensor<'a>],
    used_once: impl Fn(Tensor) -> bool,
) -> Option<Layer<'a>> {
    let Spelling { inputs, buckets, transposed, scores, softmax, between } =
        Spelling::ending_in(last)?;
    let ([queries, keys, values], Buckets { table, indices }) = (inputs, buckets);
    // With flash attention disabled, the mask is in F32.
    let mask = softmax.source(1).filter(|mask| mask.is_leaf() && mask.type_ == GGML_TYPE_F16)?;
    let idle = [&[transposed, scores, softmax][..], &between].concat();
    // SAFETY: a tensor's buffer outlives it.
    let is_readable =
        table.buffer().is_some() && unsafe { ggml_backend_buffer_is_host(table.buffer) };
    let age = |node| earlier.iter().rev().position(|&other| other == node);
    let covered = (softmax.float_parameter(1) == 0.0 && softmax.source(2).is_none())
        && (table.is_leaf() && is_readable && matches!(table.type_, GGML_TYPE_F16 | GGML_TYPE_F32))
        && table.ne[0] == queries.ne[2]
        && table.shape()[1] * size_of::<f32>() <= size_of::<BucketBiases>()
        && (indices.is_leaf() && indices.ne == mask.ne)
        && idle.iter().all(|&node| used_once(node) && age(node).is_some())
        && age(transposed) > age(scores);
    covered.then_some(())?;

    let writers = if keys.type_ == GGML_TYPE_F32 && keys.base().pools().is_none() {
        // The room of the transposed values holds both, and is there before the keys are read.
        let values = batch_store(values, transposed, 0)?;
        let keys = batch_store(keys, transposed, values.cells.layout.bytes())?;
        [(scores, keys), (transposed, values)]
    } else {
        [pool_writer(keys, earlier)?, pool_writer(values, earlier)?]
    };
    let scoring = Scoring::plain(softmax.float_parameter(0));
    let mut layer = Layer::new(inputs, writers, Some(mask), scoring, Rows::new(last, 1)?)?;
    (layer.form.buckets, layer.idle) = (Some(buckets), idle);
    Some(layer)
}
