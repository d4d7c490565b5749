//! Finds the attention in a graph that our kernel can compute, and the nodes that write its keys
//! and values. It must be all of a pool's uses, or none.

mod biased;
mod flash;
mod layer;
mod memo;

pub use biased::late_reads;
pub use memo::Memo;

use crate::device::cells::{Cells, MixedUse, precision};
use crate::device::ffi::*;
use crate::device::stage::Form;
use crate::device::tensor::{Rows, Tensor};
use std::collections::HashMap;

/// What we make of a node.
pub enum Role<'a> {
    Attends(Box<Form<'a>>),
    Writes(Store<'a>),
    /// Multiplies by a Hadamard matrix, as llama.cpp does around a quantized pool. It has so many
    /// tokens.
    Mixes(usize),
    /// Would compute what our kernel does without, or what the memo holds.
    Idle,
}

/// The writing of some rows to cells.
#[derive(Clone, Copy)]
pub struct Store<'a> {
    pub input: Rows,
    pub cells: Cells<'a>,
    /// An input of the graph, with an `i64` for each row. Without it, a row's cell is its index.
    pub indices: Option<Tensor<'a>>,
}

pub type Roles<'a> = HashMap<*mut ggml_tensor, Role<'a>>;

/// `used_once` tells whether only one node, and no caller, reads a node's result.
pub fn find<'a>(
    nodes: &[Tensor<'a>],
    used_once: impl Fn(Tensor) -> bool,
) -> Result<Roles<'a>, MixedUse> {
    let (mut roles, mut ours, mut tokens) = (Roles::new(), HashMap::new(), None);
    for (index, &node) in nodes.iter().enumerate() {
        let earlier = &nodes[..index];
        let layer = match node.op {
            GGML_OP_FLASH_ATTN_EXT => flash::layer(node, earlier, &used_once),
            _ => biased::layer(node, earlier, &used_once),
        };
        let Some(layer) = layer else { continue };
        roles.extend(layer.idle.iter().map(|node| (node.raw(), Role::Idle)));
        roles.insert(node.raw(), Role::Attends(Box::new(layer.form)));
        for (writer, store) in layer.writers {
            roles.insert(writer.raw(), Role::Writes(store));
            ours.insert(store.cells.home.raw(), store.cells);
        }
        tokens = Some(layer.form.sight.rows);
    }
    let mixes = nodes.iter().filter(|node| {
        (node.op, node.op_params[1]) == (GGML_OP_MUL_MAT, GGML_HINT_SRC0_IS_HADAMARD as i32)
    });
    roles.extend(mixes.filter_map(|node| Some((node.raw(), Role::Mixes(tokens?)))));

    let others = nodes.iter().filter(|node| node.computes() && !roles.contains_key(&node.raw()));
    let used = others.flat_map(|&node| node.sources().chain([node])).map(Tensor::base);
    let theirs: Vec<Tensor> = used.filter(|&tensor| precision(tensor).is_some()).collect();
    let has_others = theirs.iter().any(|tensor| ours.contains_key(&tensor.raw()));
    let claims =
        ours.values().map(|cells| (cells.home, Some(cells.layout).filter(|_| !has_others)));
    for (tensor, layout) in claims.chain(theirs.into_iter().map(|tensor| (tensor, None))) {
        tensor.pools().map_or(Ok(()), |mut pools| pools.claim(tensor, layout))?;
    }
    Ok(if has_others { Roles::new() } else { roles })
}
