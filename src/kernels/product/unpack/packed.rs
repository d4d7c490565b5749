//! The fields of a packed unit.

use super::{Unpack, WORDS, spread};
use crate::kernels::simd::{LANES, Line, Simd};
use bytemuck::{cast_ref, cast_slice};

/// One unit of a [`Layout`](super::Layout), for 16 rows of a panel.
#[derive(Clone, Copy)]
pub struct Packed<'a, S> {
    pub(super) s: S,
    halves: &'a [[[u16; LANES]; 2]],
    words: &'a [[Line; 2]],
    vector: usize,
}

impl<'a, S: Simd> Packed<'a, S> {
    #[inline(always)]
    pub fn new<F: Unpack>(s: S, lines: &'a [Line], vector: usize) -> Self {
        let (halves, words) = lines.split_at(F::LAYOUT.halves.len());
        Packed { s, halves: cast_slice(halves), words: words.as_chunks().0, vector }
    }

    /// Four unsigned weights for each row in each word, of the `block`th block of columns.
    #[inline(always)]
    pub fn weights<F: Unpack>(self, block: usize) -> [S::Ints; WORDS] {
        let lines = &self.words[F::FIRST_WEIGHTS + block * F::BITS..][..F::BITS];
        let mut words = [self.s.splat_int(0); WORDS];
        for i in 0..F::BITS {
            words[i] = self.s.load_line(&lines[i][self.vector]);
        }
        words = spread::unpack(self.s, F::BITS, words);
        if let Some(levels) = &F::LEVELS {
            for word in &mut words {
                *word = self.s.look_up(levels, *word);
            }
        }
        words
    }

    /// A 16-bit field that is a float.
    #[inline(always)]
    pub fn half(self, index: usize) -> S::Floats {
        self.s.load_halves(cast_ref(&self.halves[index][self.vector]))
    }

    /// A 16-bit field that is not.
    #[inline(always)]
    pub(super) fn short(self, index: usize) -> S::Ints {
        self.s.widen_shorts(&self.halves[index][self.vector])
    }

    #[inline(always)]
    pub(super) fn word(self, index: usize) -> S::Ints {
        self.s.load_line(&self.words[index][self.vector])
    }

    /// The `count` bits from bit `first` up, of each byte in a word.
    #[inline(always)]
    pub(super) fn field(self, index: usize, first: usize, count: usize) -> S::Ints {
        spread::shift(self.s, self.word(index), count, first, 0)
    }

    /// One word of 32 weights that lie in four words from `first` on: 16 in the low nibbles, and
    /// 16 in the high ones.
    #[inline(always)]
    pub(super) fn nibbles(self, first: usize, word: usize) -> S::Ints {
        self.field(first + word % 4, word / 4 * 4, 4)
    }

    /// The `count` bits from bit `first` up, of each lane.
    #[inline(always)]
    pub(super) fn bits(self, x: S::Ints, first: usize, count: usize) -> S::Ints {
        self.s.and(self.s.shift_right(x, first), self.s.splat_int((1 << count) - 1))
    }

    /// Puts `high` above so many `bits` of `low`.
    #[inline(always)]
    pub(super) fn join(self, low: S::Ints, bits: usize, high: S::Ints) -> S::Ints {
        self.s.or(low, self.s.shift_left(high, bits))
    }
}
