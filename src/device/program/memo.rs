//! Keys and values that depend on nothing but one input of the graph, kept while it stays the same.
//!
//! llama.cpp projects an encoder's result anew for every token of the reply, which would otherwise
//! be most of a step.

use crate::device::ffi::*;
use crate::device::tensor::Tensor;
use crate::kernels::Line;
use std::collections::HashMap;
use std::iter::successors;

#[derive(Default)]
pub struct Memo {
    input: Vec<u8>,
    /// By the address of the weights that made them.
    cells: HashMap<usize, Vec<Line>>,
}

/// The product of weights and an input that `cast` is a mere rearrangement of, if there is one and
/// nothing else reads it.
pub fn product_of<'a>(cast: Tensor<'a>, used_once: impl Fn(Tensor) -> bool) -> Option<Tensor<'a>> {
    let sources = successors(cast.source(0), |view| view.source(0));
    let product = sources.take_while(|&node| used_once(node)).find(|node| node.computes())?;
    let (weights, input) = (product.source(0)?, product.source(1)?);
    let is_constant = weights.buffer()?.usage == GGML_BACKEND_BUFFER_USAGE_WEIGHTS;
    let fits = (cast.op, product.op) == (GGML_OP_CPY, GGML_OP_MUL_MAT) && is_constant;
    (fits && input.is_leaf()).then_some(product)
}

impl Memo {
    /// Forgets all cells unless they are from this `input`, and says whether they were.
    ///
    /// # Safety
    /// llama.cpp has filled the graph's inputs, and nothing has run yet.
    pub unsafe fn follow(&mut self, input: Tensor) -> bool {
        // SAFETY: the caller's promise.
        let bytes: &[u8] = unsafe { input.values() };
        let same = self.input == bytes;
        if !same {
            *self = Memo { input: bytes.to_vec(), cells: HashMap::new() };
        }
        same
    }

    /// Room for the `cast` of a `product`, and whether an earlier graph has filled it. It stays in
    /// its place until the input changes.
    pub fn room(&mut self, cast: Tensor, product: Tensor) -> (*mut i16, bool) {
        let weights = product.source(0).map_or(0, |weights| weights.data.addr());
        let is_filled = self.cells.contains_key(&weights);
        let fresh = || vec![Line::default(); cast.extent().len().div_ceil(size_of::<Line>())];
        (self.cells.entry(weights).or_insert_with(fresh).as_mut_ptr().cast(), is_filled)
    }
}
