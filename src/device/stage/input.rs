//! Where a product's encoded input lies, in the room that all products share.

use super::Shared;
use crate::device::tensor::Rows;
use crate::kernels::Line;
use crate::kernels::product::Encoding;
use std::ops::Range;
use std::slice;

/// Where the blocks of an encoded input lie: by batch of tokens, then by column, then by token.
#[derive(Clone, Copy)]
pub struct InputLayout {
    pub(super) encoding: Encoding,
    /// Its first line in the room.
    start: usize,
    pub(super) tokens: usize,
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
        InputLayout { encoding, start: 0, tokens, words: input.width / columns * words, batch_size }
    }

    /// The same, where it leaves `other` whole.
    pub(super) fn after(self, other: InputLayout) -> InputLayout {
        InputLayout { start: other.end(), ..self }
    }

    /// The first line after it.
    pub fn end(&self) -> usize {
        self.start + (self.tokens * self.words * size_of::<i32>()).div_ceil(size_of::<Line>())
    }

    pub(super) fn batches(&self) -> usize {
        self.tokens.div_ceil(self.batch_size)
    }

    pub(super) fn batch(&self, index: usize) -> Range<usize> {
        index * self.batch_size..self.tokens.min((index + 1) * self.batch_size)
    }

    /// # Safety
    /// The room holds this input, and nothing writes to it while the result lives.
    pub(super) unsafe fn read<'a>(&self, shared: Shared, batch: usize) -> &'a [i32] {
        let tokens = self.batch(batch);
        // SAFETY: the caller's promise.
        unsafe {
            let first = shared.input.add(self.start).cast::<i32>().add(tokens.start * self.words);
            slice::from_raw_parts(first, tokens.len() * self.words)
        }
    }

    /// Where a token's first block lies, and the distance from each to its next, in words.
    pub(super) fn place(&self, shared: Shared, token: usize) -> (*mut i32, usize) {
        let (batch, (_, block)) = (self.batch(token / self.batch_size), self.encoding.block());
        let first = batch.start * self.words + (token - batch.start) * block;
        (
            shared.input.wrapping_add(self.start).cast::<i32>().wrapping_add(first),
            batch.len() * block,
        )
    }
}
