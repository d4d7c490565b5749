//! Products of packed matrices with one encoded input.

use super::Shared;
use crate::device::matrix::Matrix;
use crate::device::tensor::{Rows, Tensor};
use crate::kernels::Line;
use crate::kernels::product::{Encoding, PANEL_ROWS, Tile};
use crate::kernels::rowwise::Activation;
use std::ops::Range;
use std::slice;

/// Where the blocks of an encoded input lie: by batch of tokens, then by column, then by token.
#[derive(Clone, Copy)]
pub struct InputLayout {
    pub(super) encoding: Encoding,
    tokens: usize,
    /// Of one token.
    words: usize,
    /// Tokens in every batch but the last.
    batch_size: usize,
}

impl InputLayout {
    pub fn of(input: Rows, encoding: Encoding) -> InputLayout {
        let tokens = input.count();
        // Even batches: a last one of a few tokens would wait for memory.
        let batch_size =
            tokens.div_ceil(tokens.div_ceil(encoding.batch(input.width))).next_multiple_of(4);
        let (columns, words) = encoding.block();
        InputLayout { encoding, tokens, words: input.width / columns * words, batch_size }
    }

    pub fn lines(&self) -> usize {
        (self.tokens * self.words * size_of::<i32>()).div_ceil(size_of::<Line>())
    }

    fn batches(&self) -> usize {
        self.tokens.div_ceil(self.batch_size)
    }

    fn batch(&self, index: usize) -> Range<usize> {
        index * self.batch_size..self.tokens.min((index + 1) * self.batch_size)
    }

    /// Where a token's first block lies, and the distance from each to its next, in words.
    pub(super) fn place(&self, token: usize) -> (usize, usize) {
        let (batch, (_, block)) = (self.batch(token / self.batch_size), self.encoding.block());
        (batch.start * self.words + (token - batch.start) * block, batch.len() * block)
    }
}

/// Packs a matrix that was loaded as it is, to the room after an input. A task is one panel.
pub struct Packing<'a> {
    pub matrix: Matrix<'a>,
    pub layout: InputLayout,
}

impl Packing<'_> {
    pub(super) fn tasks(&self) -> usize {
        self.matrix.panels()
    }

    /// # Safety
    /// As for [`Stage::run`](super::Stage::run).
    pub(super) unsafe fn run(&self, task: usize, shared: Shared) {
        let (Matrix { format, columns, tensor, .. }, lines) =
            (self.matrix, self.matrix.panel_lines());
        // SAFETY: nothing writes weights, and this panel of the room belongs to this task alone.
        let (source, panel) = unsafe {
            let panel = shared.input.add(self.layout.lines() + task * lines);
            (tensor.values::<u8>(), slice::from_raw_parts_mut(panel, lines))
        };
        self.matrix.pack(&source[task * PANEL_ROWS * format.row_bytes(columns)..], panel);
    }
}

struct Product<'a> {
    matrix: Matrix<'a>,
    /// If present, the result is the activation of the first product, times the product with this.
    up: Option<(Activation, Matrix<'a>)>,
    out: Tensor<'a>,
}

/// A task is one panel of one product, for one batch of tokens. Tasks go batch by batch: a batch's
/// input then stays in the cache, and the weights, which are far easier to prefetch, stream by.
pub struct ProductStage<'a> {
    input: Tensor<'a>,
    layout: InputLayout,
    products: Vec<Product<'a>>,
    /// Whether its one matrix comes from a [`Packing`].
    is_loose: bool,
}

impl<'a> ProductStage<'a> {
    pub fn new(input: Tensor<'a>, layout: InputLayout, is_loose: bool) -> ProductStage<'a> {
        ProductStage { input, layout, products: Vec::new(), is_loose }
    }

    /// Whether a packed `matrix` can take `input` as it has been encoded for this stage.
    pub fn admits(&self, input: Tensor, matrix: Matrix) -> bool {
        (input, matrix.format.encoding()) == (self.input, self.layout.encoding)
            && !self.is_loose
            && self.products.iter().all(|product| product.up.is_none())
    }

    pub fn push(&mut self, matrix: Matrix<'a>, out: Tensor<'a>) {
        self.products.push(Product { matrix, up: None, out });
    }

    /// If this stage gives just `gate` and `up`, makes it give their gated product in `out`.
    pub fn fuse_gate(
        &mut self,
        activation: Activation,
        [gate, up]: [Tensor; 2],
        out: Tensor<'a>,
    ) -> bool {
        let matrix = |node| self.products.iter().find(|p| p.out == node).map(|p| p.matrix);
        let (2, Some(matrix), Some(up)) = (self.products.len(), matrix(gate), matrix(up)) else {
            return false;
        };
        self.products = vec![Product { matrix, up: Some((activation, up)), out }];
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

    /// The weights that a task reads, if they were loaded packed.
    ///
    /// # Safety
    /// The model has been loaded.
    pub unsafe fn weights(&self, task: usize) -> impl Iterator<Item = &'a [Line]> {
        let (_, product, panel) = self.locate(task);
        let matrices = [product.matrix].into_iter().chain(product.up.map(|(_, up)| up));
        // SAFETY: the caller's promise.
        matrices
            .filter(|_| !self.is_loose)
            .map(move |m| unsafe { m.panel(m.tensor.data.cast(), panel) })
    }

    /// # Safety
    /// As for [`Stage::run`](super::Stage::run).
    pub(super) unsafe fn run(&self, task: usize, shared: Shared, [tile, up_tile]: &mut [Tile; 2]) {
        let (batch, &Product { matrix, up, out }, panel) = self.locate(task);
        let (isa, tokens, words) = (shared.isa, self.layout.batch(batch), self.layout.words);
        let first_row = panel * PANEL_ROWS;
        let rows = PANEL_ROWS.min(matrix.rows - first_row);
        // SAFETY: the stages before have written the input and any loose matrix. `out` is a fresh, contiguous tensor of
        // floats, of which these rows of these tokens belong to this task alone.
        unsafe {
            let input = shared.input.cast::<i32>().add(tokens.start * words);
            let input = slice::from_raw_parts(input, tokens.len() * words);
            let multiply = |tile: &mut Tile, matrix: Matrix| {
                let start = match self.is_loose {
                    true => shared.input.add(self.layout.lines()),
                    false => matrix.tensor.data.cast(),
                };
                tile.multiply(isa, matrix.format, matrix.panel(start, panel), input, tokens.len());
            };
            let first = out.data.cast::<f32>().add(tokens.start * matrix.rows + first_row);
            multiply(tile, matrix);
            if let Some((activation, up)) = up {
                multiply(up_tile, up);
                tile.gate(isa, activation, up_tile);
            }
            let out = |token| slice::from_raw_parts_mut(first.add(token * matrix.rows), rows);
            tile.store(isa, (0..tokens.len()).map(out));
        }
    }
}
