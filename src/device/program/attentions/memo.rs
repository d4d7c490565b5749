//! Keys and values that depend on nothing but one input of the graph, kept while it stays the same.
//!
//! llama.cpp projects an encoder's result anew for every token of the reply, which would otherwise
//! be most of a step.

use super::{Role, Roles};
use crate::device::ffi::*;
use crate::device::tensor::Tensor;
use crate::kernels::Line;
use std::collections::HashMap;
use std::iter::successors;

#[derive(Default)]
pub struct Memo {
    input: Vec<u8>,
    /// By the address of the weights that made them. They stay in place until the input changes.
    cells: HashMap<usize, Vec<Line>>,
    /// The input in the graph that was compiled last, and whether that only reads the cells.
    user: Option<(Tensor<'static>, bool)>,
}

impl Memo {
    /// Whether the graph that was compiled last can run again as it is.
    ///
    /// # Safety
    /// That graph is live, llama.cpp has filled its inputs, and nothing has run yet.
    pub unsafe fn suits_last_graph(&self) -> bool {
        // SAFETY: the caller's promise.
        self.user
            .is_none_or(|(input, reads)| reads && self.input == unsafe { input.values::<u8>() })
    }

    /// Moves here the cells of a graph that can be kept, and idles the nodes for those that are known.
    ///
    /// # Safety
    /// llama.cpp has filled the graph's inputs, and nothing has run yet.
    pub unsafe fn recall(
        &mut self,
        nodes: &[Tensor<'static>],
        roles: &mut Roles<'static>,
        used_once: impl Fn(Tensor) -> bool,
    ) {
        self.user = None;
        for node in nodes.iter().filter(|node| node.op == GGML_OP_FLASH_ATTN_EXT) {
            let Some(Role::Attends(mut form)) = roles.remove(&node.raw()) else { continue };
            for cells in form.cells.iter_mut().filter(|cells| used_once(cells.home)) {
                let cast = cells.home;
                let Some([product, weights, input]) = product_of(cast, &used_once) else {
                    continue;
                };
                // SAFETY: the caller's promise.
                let bytes: &[u8] = unsafe { input.values() };
                if self.user.is_none() && self.input != bytes {
                    *self = Memo { input: bytes.to_vec(), ..Memo::default() };
                }
                let (first, only_reads) = self.user.get_or_insert((input, true));
                if input != *first {
                    continue;
                }
                let is_known = self.cells.contains_key(&weights.data.addr());
                *only_reads &= is_known;
                let lines = cells.layout.bytes().div_ceil(size_of::<Line>());
                let room = self.cells.entry(weights.data.addr());
                cells.data =
                    room.or_insert_with(|| vec![Line::default(); lines]).as_mut_ptr().cast();
                if is_known {
                    roles.extend([product, cast].map(|node| (node.raw(), Role::Idle)));
                } else if let Some(Role::Writes(store)) = roles.get_mut(&cast.raw()) {
                    store.cells = *cells;
                }
            }
            roles.insert(node.raw(), Role::Attends(form));
        }
    }
}

/// The product that `cast` is a mere rearrangement of, if nothing else reads it, with its weights
/// and the input of the graph that they multiply.
fn product_of<'a>(cast: Tensor<'a>, used_once: impl Fn(Tensor) -> bool) -> Option<[Tensor<'a>; 3]> {
    let sources = successors(cast.source(0), |view| view.source(0));
    let product = sources.take_while(|&node| used_once(node)).find(|node| node.computes())?;
    let (weights, input) = (product.source(0)?, product.source(1)?);
    let is_constant = weights.buffer()?.usage == GGML_BACKEND_BUFFER_USAGE_WEIGHTS;
    let fits = (cast.op, product.op) == (GGML_OP_CPY, GGML_OP_MUL_MAT) && is_constant;
    (fits && input.is_leaf()).then_some([product, weights, input])
}
