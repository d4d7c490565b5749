//! The sines and cosines of a rotary embedding, found once for all layers.
//!
//! A rotation is linear, so ggml's own kernel only has to turn a basis for each token. Every kind
//! of frequency scaling then stays ggml's business.

use crate::device::ffi::*;
use crate::device::tensor::{Rows, Tensor};
use crate::kernels::LANES;
use crate::kernels::rowwise::Pairing;

pub struct Rotation<'a> {
    /// A node that this rotation stands for.
    example: Tensor<'a>,
    pub pairing: Pairing,
    /// The basis, and the stock node that turns it. Boxed, since the node points to the basis.
    tensors: Box<[ggml_tensor; 2]>,
    _data: [Vec<f32>; 2],
}

impl<'a> Rotation<'a> {
    /// The rotation of a rotary embedding that turns whole heads, by positions known in advance.
    pub fn new(node: Tensor<'a>) -> Option<Rotation<'a>> {
        let [head_size, _, tokens, 1] = node.shape() else { return None };
        let pairing = match node.op_params[2] as u32 {
            GGML_ROPE_TYPE_NORMAL => Pairing::Neighbours,
            GGML_ROPE_TYPE_NEOX => Pairing::Halves,
            _ => return None,
        };
        let covered = node.type_ == GGML_TYPE_F32
            && node.op_params[1] as usize == head_size
            && head_size % (2 * LANES) == 0
            && node.sources().skip(1).all(Tensor::is_leaf);
        if !covered {
            return None;
        }

        let mut data = [pairing.basis(head_size), vec![0.0; tokens * 2 * head_size]];
        let (float, head) = (size_of::<f32>(), head_size * size_of::<f32>());
        let tensor = |data: &mut Vec<f32>, token_stride| ggml_tensor {
            ne: [head_size, 2, tokens, 1].map(|size| size as i64),
            nb: [float, head, token_stride, token_stride * tokens],
            data: data.as_mut_ptr().cast(),
            view_src: std::ptr::null_mut(),
            ..*node
        };
        let mut tensors = Box::new([tensor(&mut data[0], 0), tensor(&mut data[1], 2 * head)]);
        tensors[1].src[0] = &raw mut tensors[0];
        Some(Rotation { example: node, pairing, tensors, _data: data })
    }

    pub fn serves(&self, node: Tensor) -> bool {
        let example = self.example;
        (node.op_params, &node.src[1..]) == (example.op_params, &example.src[1..])
            && [0, 2, 3].iter().all(|&i| node.ne[i] == example.ne[i])
    }

    /// The stock node that must run before the rotation is used.
    ///
    /// # Safety
    /// The result is not used once `self` is dropped.
    pub unsafe fn node(&self) -> Tensor<'a> {
        // SAFETY: it is boxed, and links to its basis and otherwise to what the example does.
        unsafe { Tensor::new(&self.tensors[1]) }
    }

    /// The turned basis of each token.
    pub fn turned(&self) -> Option<Rows> {
        // SAFETY: the node is only read here.
        Rows::new(unsafe { self.node() }, 2)
    }
}
