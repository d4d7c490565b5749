//! Attention that is one node: ggml's flash attention.

use super::layer::{Layer, Writer, batch_store, pool_writer};
use crate::device::ffi::*;
use crate::device::tensor::{Rows, Tensor};
use crate::kernels::attention::{Bias, Scoring};
use std::iter::successors;

pub fn layer<'a>(
    node: Tensor<'a>,
    earlier: &[Tensor<'a>],
    used_once: impl Fn(Tensor) -> bool,
) -> Option<Layer<'a>> {
    let inputs @ [_, keys, values] = [node.source(0)?, node.source(1)?, node.source(2)?];
    let writers = [writer(keys, earlier)?, writer(values, earlier)?];
    // A mask is read before these nodes run, and so before any cast of it among them.
    let masks =
        successors(node.source(3), |&mask| mask.source(0).filter(|_| is_cast(mask, earlier)));
    let mask = masks.clone().last();
    mask.is_none_or(|mask| mask.is_leaf() || mask.op == GGML_OP_CPY).then_some(())?;

    let [scale, alibi, cap] = [0, 1, 2].map(|index| node.float_parameter(index));
    let scoring = Scoring {
        cap: (cap != 0.0).then_some(cap.abs()),
        bias: (alibi > 0.0).then_some(Bias::Distance(alibi)),
        ..Scoring::plain(scale)
    };
    let mut layer = Layer::new(inputs, writers, mask, scoring, Rows::new(node, 2)?)?;
    // ggml has checked that there is a float for each head.
    layer.form.sinks = node.source(4);
    layer.idle.extend(masks.take_while(|&mask| is_cast(mask, earlier) && used_once(mask)));
    Some(layer)
}

/// Without a pool, keys and values are cast to F16.
fn writer<'a>(view: Tensor<'a>, earlier: &[Tensor<'a>]) -> Option<Writer<'a>> {
    match view.type_ == GGML_TYPE_F16 && view == view.base() && is_cast(view, earlier) {
        true => Some((view, batch_store(view.source(0)?, view, 0)?)),
        false => pool_writer(view, earlier),
    }
}

/// A graph may come in parts, and a cast in an earlier part does not count.
fn is_cast(tensor: Tensor, earlier: &[Tensor]) -> bool {
    tensor.op == GGML_OP_CPY && earlier.iter().rev().any(|&node| node == tensor)
}
