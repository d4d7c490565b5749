//! Where a product's encoded input lies, in the room that all products share.

use super::Shared;
use super::routing::{Batch, Choices, Routing};
use crate::device::matrix::Matrix;
use crate::kernels::Line;
use crate::kernels::product::Encoding;
use std::slice;

/// With fewer rows in a batch, unpacking the weights outweighs what more threads gain.
const FEWEST_ROWS: usize = 16;

/// Where the blocks of an encoded input lie: by batch of rows, then by column, then by row.
#[derive(Clone, Copy)]
pub struct InputLayout {
    pub(super) encoding: Encoding,
    /// Its first line in the room.
    start: usize,
    pub(super) rows: usize,
    /// Of one row.
    words: usize,
    batching: Batching,
}

#[derive(Clone, Copy)]
enum Batching {
    /// In order, with so many rows in every batch but the last.
    Even(usize),
    /// As the present [`Routing`] has them.
    Routed { experts: usize },
}

impl InputLayout {
    /// For `rows` times a `matrix`, in enough batches to make so many `tasks`, if that pays.
    pub fn even(matrix: Matrix, rows: usize, tasks: usize) -> InputLayout {
        let to_fit = rows.div_ceil(matrix.format.encoding().batch(matrix.columns));
        let to_share = tasks.div_ceil(matrix.panels()).min(rows / FEWEST_ROWS);
        // A last batch of a few rows would wait for memory.
        let size = rows.div_ceil(to_fit.max(to_share)).next_multiple_of(4);
        InputLayout::new(matrix, rows, Batching::Even(size))
    }

    pub fn routed(matrix: Matrix, choices: Choices) -> InputLayout {
        InputLayout::new(matrix, choices.rows(), Batching::Routed { experts: choices.experts })
    }

    fn new(matrix: Matrix, rows: usize, batching: Batching) -> InputLayout {
        let encoding = matrix.format.encoding();
        let (columns, words) = encoding.block();
        let words = matrix.columns.div_ceil(columns) * words;
        InputLayout { encoding, start: 0, rows, words, batching }
    }

    /// The same, where it leaves `other` whole.
    pub(super) fn after(self, other: InputLayout) -> InputLayout {
        InputLayout { start: other.end(), ..self }
    }

    /// The first line after it.
    pub fn end(&self) -> usize {
        self.start + (self.rows * self.words * size_of::<i32>()).div_ceil(size_of::<Line>())
    }

    pub(super) fn is_routed(&self) -> bool {
        matches!(self.batching, Batching::Routed { .. })
    }

    /// A routing may leave the last of them out.
    pub(super) fn batches(&self) -> usize {
        match self.batching {
            Batching::Even(size) => self.rows.div_ceil(size),
            Batching::Routed { experts } => Routing::most_batches(self.rows, experts),
        }
    }

    pub(super) fn batch(&self, routing: &Routing, index: usize) -> Option<Batch> {
        match self.batching {
            Batching::Even(size) => {
                Some(Batch { expert: 0, slots: index * size..self.rows.min((index + 1) * size) })
            }
            Batching::Routed { .. } => routing.batches.get(index).cloned(),
        }
    }

    pub(super) fn row(&self, routing: &Routing, slot: usize) -> usize {
        if self.is_routed() { routing.rows[slot] } else { slot }
    }

    /// # Safety
    /// The room holds this input, and nothing writes to it while the result lives.
    pub(super) unsafe fn read<'a>(&self, shared: Shared, batch: &Batch) -> &'a [i32] {
        // SAFETY: the caller's promise.
        unsafe {
            slice::from_raw_parts(self.start_of(shared, batch), batch.slots.len() * self.words)
        }
    }

    /// Where a row's blocks go.
    pub(super) fn place(&self, shared: Shared, routing: &Routing, row: usize) -> Place {
        let (index, slot) = match self.batching {
            Batching::Even(size) => (row / size, row),
            Batching::Routed { .. } => routing.places[row],
        };
        let batch = self.batch(routing, index).expect("every row is in a batch");
        let (_, block) = self.encoding.block();
        let first = self.start_of(shared, &batch).wrapping_add((slot - batch.slots.start) * block);
        Place { first, stride: batch.slots.len() * block }
    }

    fn start_of(&self, shared: Shared, batch: &Batch) -> *mut i32 {
        let start = shared.input.wrapping_add(self.start).cast::<i32>();
        start.wrapping_add(batch.slots.start * self.words)
    }
}

/// The blocks of one row of an input.
#[derive(Clone, Copy)]
pub struct Place {
    first: *mut i32,
    /// From each block to the next, in words.
    stride: usize,
}

impl Place {
    /// # Safety
    /// The row has an `index`th block, which no other thread uses.
    #[inline(always)]
    pub(super) unsafe fn write(self, index: usize, block: &[i32]) {
        // SAFETY: the caller's promise.
        unsafe {
            self.first
                .add(index * self.stride)
                .copy_from_nonoverlapping(block.as_ptr(), block.len())
        };
    }
}
