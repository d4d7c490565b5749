//! The matrices that our products can use.

use super::Device;
use super::ffi::*;
use super::tensor::{Rows, Tensor};
use crate::kernels::product::{self, Format, PANEL_ROWS};
use crate::kernels::{Isa, Line};
use std::slice;

/// With so many tokens it pays to pack a matrix anew for each product.
const TOKENS_FOR_LOOSE: usize = 64;

/// One matrix, or one for each expert.
#[derive(Clone, Copy)]
pub struct Matrix<'a> {
    pub format: Format,
    pub rows: usize,
    pub columns: usize,
    experts: usize,
    pub tensor: Tensor<'a>,
    isa: Isa,
}

impl<'a> Matrix<'a> {
    /// `None` for a tensor that even the packed buffer type holds unchanged.
    pub fn new(tensor: Tensor<'a>, isa: Isa) -> Option<Matrix<'a>> {
        Matrix::loose(tensor, isa).filter(|_| !is_vector(tensor))
    }

    fn loose(tensor: Tensor<'a>, isa: Isa) -> Option<Matrix<'a>> {
        let format = match tensor.type_ {
            GGML_TYPE_Q4_0 => Format::Q4_0,
            GGML_TYPE_Q4_1 => Format::Q4_1,
            GGML_TYPE_Q5_0 => Format::Q5_0,
            GGML_TYPE_Q5_1 => Format::Q5_1,
            GGML_TYPE_Q8_0 => Format::Q8_0,
            GGML_TYPE_IQ4_NL => Format::IQ4_NL,
            GGML_TYPE_MXFP4 => Format::MXFP4,
            GGML_TYPE_Q2_K => Format::Q2_K,
            GGML_TYPE_Q3_K => Format::Q3_K,
            GGML_TYPE_Q4_K => Format::Q4_K,
            GGML_TYPE_Q5_K => Format::Q5_K,
            GGML_TYPE_Q6_K => Format::Q6_K,
            GGML_TYPE_IQ4_XS => Format::IQ4_XS,
            GGML_TYPE_F16 => Format::F16,
            GGML_TYPE_BF16 => Format::BF16,
            GGML_TYPE_F32 => Format::F32,
            _ => return None,
        };
        let [columns, rows, experts, 1] = tensor.shape() else { return None };
        let whole = format.fits(columns);
        whole.then_some(Matrix { format: format.fastest(isa), rows, columns, experts, tensor, isa })
    }

    /// Of one expert.
    pub fn panels(&self) -> usize {
        self.rows.div_ceil(PANEL_ROWS)
    }

    pub fn panel_lines(&self) -> usize {
        self.format.panel_lines(self.columns)
    }

    pub fn lines(&self) -> usize {
        self.experts * self.panels() * self.panel_lines()
    }

    /// What fills each panel, given its index, from the whole tensor as GGUF has it.
    pub fn packer(&self, source: &[u8]) -> impl Fn(usize, &mut [Line]) + Sync {
        let (Matrix { format, columns, isa, .. }, panels) = (*self, self.panels());
        let [_, row_bytes, expert_bytes, _] = self.tensor.nb;
        move |index, panel| {
            let rows = &source[index / panels * expert_bytes..][..expert_bytes];
            format.pack(isa, columns, &rows[index % panels * PANEL_ROWS * row_bytes..], panel);
        }
    }

    /// # Safety
    /// The matrix has been loaded packed.
    pub unsafe fn read_row(&self, row: usize, out: &mut [f32]) {
        // SAFETY: the caller's promise.
        let panel = unsafe { self.panel(self.tensor.data.cast(), row / PANEL_ROWS) };
        product::read_row(self.isa, self.format, panel, row % PANEL_ROWS, out);
    }

    /// # Safety
    /// The matrix lies packed at `start`, and nothing writes to it while the result lives.
    pub unsafe fn panel(&self, start: *const Line, index: usize) -> &'a [Line] {
        // SAFETY: the caller's promise.
        let all = unsafe { slice::from_raw_parts(start, self.lines()) };
        &all[index * self.panel_lines()..][..self.panel_lines()]
    }
}

impl Device {
    /// The packed matrix that a tensor is, or is a view of.
    pub(super) fn matrix<'a>(&self, tensor: Tensor<'a>) -> Option<Matrix<'a>> {
        let base = tensor.base();
        (base.buffer()?.buft == self.extra_types[0]).then(|| Matrix::new(base, self.isa))?
    }

    /// The matrix and the input of a node that is a product with a whole packed matrix.
    pub(super) fn product<'a>(&self, node: Tensor<'a>) -> Option<(Matrix<'a>, Rows)> {
        let (weights, input) = operands(node)?;
        Some((self.matrix(weights)?, input))
    }

    /// The matrix and the indices of a node that looks up rows of a whole packed matrix.
    pub(super) fn lookup<'a>(&self, node: Tensor<'a>) -> Option<(Matrix<'a>, Tensor<'a>)> {
        let (weights, indices) = (node.source(0)?, node.source(1)?);
        let plain = node.op == GGML_OP_GET_ROWS
            && weights == weights.base()
            && weights.ne[2] == 1
            && indices.nb[0] == size_of::<i32>();
        Some((self.matrix(weights).filter(|_| plain)?, indices))
    }

    /// A product with weights that were loaded as they are, as an image encoder's always are.
    pub(super) fn loose_product<'a>(&self, node: Tensor<'a>) -> Option<(Matrix<'a>, Rows)> {
        let (weights, input) = operands(node)?;
        let buffer =
            weights.buffer().filter(|_| node.op == GGML_OP_MUL_MAT && weights.is_leaf())?;
        let pays = match is_vector(weights) {
            true => buffer.usage == GGML_BACKEND_BUFFER_USAGE_WEIGHTS,
            false => buffer.buft == self.plain_type() && input.count() >= TOKENS_FOR_LOOSE,
        };
        Some((Matrix::loose(weights, self.isa).filter(|_| pays)?, input))
    }
}

/// The loader takes it for a matrix, but a graph may use it as a row of factors.
fn is_vector(tensor: Tensor) -> bool {
    (tensor.type_, tensor.ne[1]) == (GGML_TYPE_F32, 1)
}

fn operands(node: Tensor) -> Option<(Tensor, Rows)> {
    let (weights, input) = (node.source(0)?, node.source(1)?);
    let plain = match node.op {
        GGML_OP_MUL_MAT => weights.ne[2] == 1 && node.op_params[1] == GGML_HINT_NONE as i32,
        // A token has one input for all its experts, or one for each.
        GGML_OP_MUL_MAT_ID => [1, node.ne[1]].contains(&input.ne[1]),
        _ => false,
    };
    Some((weights, Rows::of_any_width(input)?)).filter(|_| plain && weights == weights.base())
}
