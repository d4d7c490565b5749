//! Products of packed matrices with one quantized input.

use super::Shared;
use crate::device::buffer::Matrix;
use crate::device::tensor::{Rows, Tensor};
use crate::kernels::Line;
use crate::kernels::product::{BLOCK, MAX_TOKENS, PANEL_ROWS, Tile};
use std::ops::Range;
use std::slice;

/// Where the blocks of a quantized input lie: by batch of tokens, then by column, then by token.
#[derive(Clone, Copy)]
pub struct InputLayout {
    tokens: usize,
    /// Of one token.
    blocks: usize,
    /// Tokens in every batch but the last.
    batch_size: usize,
}

impl InputLayout {
    pub fn of(input: Rows) -> InputLayout {
        let tokens = input.count();
        // Even batches: a last one of a few tokens would wait for memory.
        let batch_size = tokens.div_ceil(tokens.div_ceil(MAX_TOKENS)).next_multiple_of(4);
        InputLayout { tokens, blocks: input.width / BLOCK, batch_size }
    }

    /// In blocks.
    pub fn size(&self) -> usize {
        self.tokens * self.blocks
    }

    fn batches(&self) -> usize {
        self.tokens.div_ceil(self.batch_size)
    }

    fn batch(&self, index: usize) -> Range<usize> {
        index * self.batch_size..self.tokens.min((index + 1) * self.batch_size)
    }

    /// The index of a token's first block, and the distance from each to its next.
    pub(super) fn place(&self, token: usize) -> (usize, usize) {
        let batch = self.batch(token / self.batch_size);
        (batch.start * self.blocks + token - batch.start, batch.len())
    }
}

struct Product<'a> {
    matrix: Matrix<'a>,
    /// If present, the result is `silu` of the first product, times the product with this.
    up: Option<Matrix<'a>>,
    out: Tensor<'a>,
}

/// A task is one panel of one product, for one batch of tokens. Tasks go batch by batch: a batch's
/// input then stays in the cache, and the weights, which are far easier to prefetch, stream by.
pub struct ProductStage<'a> {
    input: Tensor<'a>,
    layout: InputLayout,
    products: Vec<Product<'a>>,
}

impl<'a> ProductStage<'a> {
    pub fn new(input: Tensor<'a>, layout: InputLayout) -> ProductStage<'a> {
        ProductStage { input, layout, products: Vec::new() }
    }

    /// Whether `matrix` can take `input` as it has been quantized for this stage.
    pub fn admits(&self, input: Tensor, matrix: Matrix) -> bool {
        input == self.input
            && self
                .products
                .iter()
                .all(|p| p.up.is_none() && p.matrix.format.encoding() == matrix.format.encoding())
    }

    pub fn push(&mut self, matrix: Matrix<'a>, out: Tensor<'a>) {
        self.products.push(Product { matrix, up: None, out });
    }

    /// If this stage gives just `gate` and `up`, makes it give their SwiGLU in `out` instead.
    pub fn fuse_gate(&mut self, gate: Tensor, up: Tensor, out: Tensor<'a>) -> bool {
        let matrix = |node| self.products.iter().find(|p| p.out == node).map(|p| p.matrix);
        let (2, Some(matrix), up @ Some(_)) = (self.products.len(), matrix(gate), matrix(up))
        else {
            return false;
        };
        self.products = vec![Product { matrix, up, out }];
        true
    }

    fn panels(&self) -> usize {
        self.products.iter().map(|product| product.matrix.panels()).sum()
    }

    pub(super) fn tasks(&self) -> usize {
        self.layout.batches() * self.panels()
    }

    /// The batch, the product and the panel of a task.
    fn locate(&self, task: usize) -> (usize, &Product<'a>, usize) {
        let (batch, mut panel) = (task / self.panels(), task % self.panels());
        for product in &self.products {
            match panel.checked_sub(product.matrix.panels()) {
                Some(later) => panel = later,
                None => return (batch, product, panel),
            }
        }
        unreachable!("a panel is in some product")
    }

    /// The weights that a task reads.
    ///
    /// # Safety
    /// The model has been loaded.
    pub unsafe fn weights(&self, task: usize) -> impl Iterator<Item = &'a [Line]> {
        let (_, product, panel) = self.locate(task);
        // SAFETY: the caller's promise.
        [product.matrix].into_iter().chain(product.up).map(move |m| unsafe { m.panel(panel) })
    }

    /// # Safety
    /// As for [`Stage::run`](super::Stage::run).
    pub(super) unsafe fn run(&self, task: usize, shared: Shared, [tile, up_tile]: &mut [Tile; 2]) {
        let (batch, &Product { matrix, up, out }, panel) = self.locate(task);
        let (isa, tokens, blocks) = (shared.isa, self.layout.batch(batch), self.layout.blocks);
        let first_row = panel * PANEL_ROWS;
        let rows = PANEL_ROWS.min(matrix.rows - first_row);
        // SAFETY: the stage before has written the input. `out` is a fresh, contiguous tensor of
        // floats, of which these rows of these tokens belong to this task alone.
        unsafe {
            let input = shared.input.add(tokens.start * blocks);
            let input = slice::from_raw_parts(input, tokens.len() * blocks);
            let first = out.data.cast::<f32>().add(tokens.start * matrix.rows + first_row);
            tile.multiply(isa, matrix.format, matrix.panel(panel), input, tokens.len());
            if let Some(up) = up {
                up_tile.multiply(isa, up.format, up.panel(panel), input, tokens.len());
                tile.gate(isa, up_tile);
            }
            let out = |token| slice::from_raw_parts_mut(first.add(token * matrix.rows), rows);
            tile.store(isa, (0..tokens.len()).map(out));
        }
    }
}
