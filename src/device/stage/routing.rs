//! Sorts a step's rows by the expert that each has chosen, so that an expert is read once for all.

use super::Shared;
use crate::device::ffi::*;
use crate::device::tensor::Tensor;
use std::ops::Range;

/// The most rows in one batch of an expert.
const BATCH_ROWS: usize = 64;

/// Rows that one matrix multiplies at a time.
#[derive(Clone, Debug, PartialEq)]
pub struct Batch {
    pub expert: usize,
    /// Their places among the sorted rows.
    pub slots: Range<usize>,
}

#[derive(Default)]
pub struct Routing {
    pub(super) batches: Vec<Batch>,
    /// The row in each slot.
    pub(super) rows: Vec<usize>,
    /// The batch and the slot of each row.
    pub(super) places: Vec<(usize, usize)>,
    /// Where each expert's slots end.
    ends: Vec<usize>,
}

impl Routing {
    /// How many batches there can be, whatever the rows choose.
    pub(super) fn most_batches(rows: usize, experts: usize) -> usize {
        let chosen = experts.min(rows);
        chosen + (rows - chosen) / BATCH_ROWS
    }

    fn sort(&mut self, experts: usize, choices: impl Iterator<Item = usize> + Clone) {
        let Routing { batches, rows, places, ends } = self;
        ends.clear();
        ends.resize(experts, 0);
        choices.clone().for_each(|expert| ends[expert] += 1);

        batches.clear();
        let mut first = 0;
        for (expert, end) in ends.iter_mut().enumerate() {
            // Until its rows are placed, an expert's slots end where they begin.
            let count = std::mem::replace(end, first);
            let parts = count.div_ceil(BATCH_ROWS);
            let bound = |part| first + count * part / parts;
            batches.extend((0..parts).map(|i| Batch { expert, slots: bound(i)..bound(i + 1) }));
            first += count;
        }

        rows.resize(first, 0);
        for (row, expert) in choices.enumerate() {
            rows[ends[expert]] = row;
            ends[expert] += 1;
        }
        places.resize(first, (0, 0));
        for (index, batch) in batches.iter().enumerate() {
            batch.slots.clone().for_each(|slot| places[rows[slot]] = (index, slot));
        }
    }
}

/// The experts that the tokens have chosen. A row is one choice of one token.
#[derive(Clone, Copy, PartialEq)]
pub struct Choices<'a> {
    indices: Tensor<'a>,
    pub experts: usize,
}

impl<'a> Choices<'a> {
    /// Those of a product with experts.
    pub fn of(node: Tensor<'a>) -> Option<Choices<'a>> {
        let indices = node.source(2).filter(|_| node.op == GGML_OP_MUL_MAT_ID)?;
        Some(Choices { indices, experts: node.source(0)?.shape()[2] })
    }

    pub fn rows(&self) -> usize {
        self.indices.shape().iter().product()
    }

    /// Makes them the routing for the stages that follow. This is its stage's only task.
    ///
    /// # Safety
    /// As for [`Stage::run`](super::Stage::run).
    pub(super) unsafe fn run(&self, shared: Shared) {
        let (indices, [used, ..]) = (self.indices, self.indices.shape());
        let choice = |row| {
            let offset = row % used * indices.nb[0] + row / used * indices.nb[1];
            // SAFETY: ggml has checked that they are a matrix of `i32`s.
            unsafe { indices.data.byte_add(offset).cast::<i32>().read() as usize }
        };
        // SAFETY: only the tasks of later stages read it.
        unsafe { &mut *shared.routing }.sort(self.experts, (0..self.rows()).map(choice));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use rand::rngs::ChaCha8Rng;
    use rand::{RngExt, SeedableRng};

    #[test]
    fn each_row_is_in_one_batch_of_its_expert() {
        let (mut random, mut routing) = (ChaCha8Rng::seed_from_u64(0), Routing::default());
        for (count, experts) in [(1, 1), (8, 32), (129, 1), (700, 3), (65, 2), (4096, 128)] {
            let choices = Vec::from_iter((0..count).map(|_| random.random_range(0..experts)));
            routing.sort(experts, choices.iter().copied());
            assert!(routing.batches.len() <= Routing::most_batches(count, experts));
            assert!(routing.batches.iter().all(|batch| batch.slots.len() <= BATCH_ROWS));
            assert!(routing.batches.iter().flat_map(|batch| batch.slots.clone()).eq(0..count));
            for (row, &(batch, slot)) in routing.places.iter().enumerate() {
                let Batch { expert, slots } = &routing.batches[batch];
                assert!(*expert == choices[row] && slots.contains(&slot));
                assert_eq!(routing.rows[slot], row);
            }
        }
    }
}
