//! Products of packed matrices with one encoded input.

use super::input::Place;
use super::routing::Batch;
use super::{InputLayout, Shared};
use crate::device::matrix::Matrix;
use crate::device::tensor::Tensor;
use crate::kernels::product::{self, PANEL_ROWS, Tile};
use crate::kernels::rowwise::Activation;
use crate::kernels::{LANES, Line};
use std::slice;

/// From so many rows on, a gated product's result would leave the cache before it is encoded.
const ROWS_TO_FEED: usize = 64;

/// The room that one thread works in.
#[derive(Default)]
pub struct Workspace {
    tiles: [Tile; 2],
    /// One task's results, token by token, and where they go in the next product's input.
    results: Vec<Line>,
    places: Vec<Place>,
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
        let lines = self.matrix.panel_lines();
        // SAFETY: nothing writes weights, and this panel of the room belongs to this task alone.
        let (source, panel) = unsafe {
            let panel = shared.input.add(self.layout.end() + task * lines);
            (self.matrix.tensor.values(), slice::from_raw_parts_mut(panel, lines))
        };
        self.matrix.packer(source)(task, panel);
    }
}

struct Product<'a> {
    matrix: Matrix<'a>,
    /// If present, the result is the activation of the first product, times the product with this.
    up: Option<(Activation, Matrix<'a>)>,
    out: Tensor<'a>,
}

/// A task is a panel or a few of one product, for one batch of rows. Tasks go batch by batch: a
/// batch's input then stays in the cache, and the weights, which are easier to prefetch, stream by.
pub struct ProductStage<'a> {
    input: Tensor<'a>,
    layout: InputLayout,
    products: Vec<Product<'a>>,
    /// Whether its one matrix comes from a [`Packing`].
    is_loose: bool,
    /// The input of the next product, if the result goes straight there.
    feeds: Option<InputLayout>,
}

impl<'a> ProductStage<'a> {
    pub fn new(input: Tensor<'a>, layout: InputLayout, is_loose: bool) -> ProductStage<'a> {
        ProductStage { input, layout, products: Vec::new(), is_loose, feeds: None }
    }

    /// Whether this stage has `input` as a packed matrix needs it in a `layout` of its own.
    pub fn admits(&self, input: Tensor, layout: InputLayout) -> bool {
        (input, layout.encoding) == (self.input, self.layout.encoding)
            && layout.is_routed() == self.layout.is_routed()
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

    /// If it pays, and leaves so many `tasks`, makes this stage write its gated `result` only as
    /// the `next` product's input. Returns where that then lies.
    pub fn feed(&mut self, result: Tensor, next: InputLayout, tasks: usize) -> Option<InputLayout> {
        let [Product { matrix, up: Some(_), out }] = self.products[..] else { return None };
        let fits = (out, self.layout.rows) == (result, next.rows)
            && matrix.rows.is_multiple_of(PANEL_ROWS);
        let pays = next.rows >= ROWS_TO_FEED && self.tasks() / span_panels(next) >= tasks;
        self.feeds = (fits && pays).then(|| next.after(self.layout));
        self.feeds
    }

    fn task_panels(&self) -> usize {
        self.feeds.map_or(1, span_panels)
    }

    fn panels(&self) -> usize {
        self.products.iter().map(|product| product.matrix.panels()).sum()
    }

    pub(super) fn tasks(&self) -> usize {
        self.layout.batches() * self.panels() / self.task_panels()
    }

    /// The batch, the product and the first panel of a task.
    fn locate(&self, task: usize) -> (usize, &Product<'a>, usize) {
        let first = task * self.task_panels();
        let (batch, mut panel) = (first / self.panels(), first % self.panels());
        for product in &self.products {
            match panel.checked_sub(product.matrix.panels()) {
                Some(later) => panel = later,
                None => return (batch, product, panel),
            }
        }
        unreachable!("a panel is in some product")
    }

    /// The weights that a task reads first, if they were loaded packed and are known by now.
    ///
    /// # Safety
    /// The model has been loaded.
    pub unsafe fn weights(&self, task: usize) -> impl Iterator<Item = &'a [Line]> {
        let (_, product, panel) = self.locate(task);
        let matrices = [product.matrix].into_iter().chain(product.up.map(|(_, up)| up));
        // SAFETY: the caller's promise.
        matrices
            .filter(|_| !self.is_loose && !self.layout.is_routed())
            .map(move |m| unsafe { m.panel(m.tensor.data.cast(), panel) })
    }

    /// # Safety
    /// As for [`Stage::run`](super::Stage::run).
    pub(super) unsafe fn run(&self, task: usize, shared: Shared, work: &mut Workspace) {
        let (batch, product, first_panel) = self.locate(task);
        // SAFETY: only a stage of its own writes the routing.
        let routing = unsafe { &*shared.routing };
        let Some(batch) = &self.layout.batch(routing, batch) else { return };
        let tokens = batch.slots.clone().map(|slot| self.layout.row(routing, slot));
        let first_row = first_panel * PANEL_ROWS;
        let Some(next) = self.feeds else {
            let (rows, out) = (product.matrix.rows, product.out.data.cast::<f32>());
            // SAFETY: the caller's promise. `out` is a fresh, contiguous tensor of floats, of which
            // these rows of these tokens belong to this task alone.
            return unsafe {
                let part = |token| {
                    slice::from_raw_parts_mut(
                        out.add(token * rows + first_row),
                        PANEL_ROWS.min(rows - first_row),
                    )
                };
                self.multiply(product, batch, first_panel, shared, &mut work.tiles)
                    .store(shared.isa, tokens.map(part));
            };
        };

        let rows = self.task_panels() * PANEL_ROWS;
        work.results.resize(tokens.len() * rows / LANES, Line::default());
        let results: &mut [f32] = bytemuck::cast_slice_mut(&mut work.results);
        for panel in 0..self.task_panels() {
            // SAFETY: the caller's promise.
            let tile = unsafe {
                self.multiply(product, batch, first_panel + panel, shared, &mut work.tiles)
            };
            let parts =
                results.chunks_mut(rows).map(|row| &mut row[panel * PANEL_ROWS..][..PANEL_ROWS]);
            tile.store(shared.isa, parts);
        }
        work.places.clear();
        work.places.extend(tokens.map(|token| next.place(shared, routing, token)));
        // Encoded as one long row. Its blocks come in order, a power of two of them for each token.
        let columns = next.encoding.block().0;
        let (first_block, shift) = (first_row / columns, (rows / columns).ilog2());
        product::encode(shared.isa, next.encoding, results, |index, block| {
            let column = first_block + (index & ((1 << shift) - 1));
            // SAFETY: these blocks of the next input, which lies past this one, are this task's.
            unsafe { work.places[index >> shift].write(column, block) };
        });
    }

    /// # Safety
    /// The stages before have written the input, and any loose matrix.
    unsafe fn multiply<'t>(
        &self,
        product: &Product,
        batch: &Batch,
        panel: usize,
        shared: Shared,
        [tile, up_tile]: &'t mut [Tile; 2],
    ) -> &'t Tile {
        let multiply = |tile: &mut Tile, matrix: Matrix| {
            let start = match self.is_loose {
                true => shared.input.wrapping_add(self.layout.end()),
                false => matrix.tensor.data.cast(),
            };
            let panel = batch.expert * matrix.panels() + panel;
            // SAFETY: the caller's promise.
            let (panel, input) =
                unsafe { (matrix.panel(start, panel), self.layout.read(shared, batch)) };
            tile.multiply(shared.isa, matrix.format, panel, input, batch.slots.len());
        };
        multiply(tile, product.matrix);
        if let Some((activation, up)) = product.up {
            multiply(up_tile, up);
            tile.gate(shared.isa, activation, up_tile);
        }
        tile
    }
}

/// The panels whose results share a scale in the `next` input, and so must be encoded together.
fn span_panels(next: InputLayout) -> usize {
    next.encoding.span().div_ceil(PANEL_ROWS)
}
