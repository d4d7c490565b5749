//! How a block's weights lie in a packed panel, whatever their format.
//!
//! Eight words of `bits`-bit weights take `bits` words. Those hold the first weights in the low
//! bits of their bytes, where a mask is all that they need. The rest fill the high bits, in order.

use super::WORDS;
use crate::kernels::simd::{Simd, unroll};

/// The two sides of a [`Piece`].
const UNPACKED: usize = 0;
const PACKED: usize = 1;

/// Some bits of each byte of an unpacked word, and where they lie in a packed one.
struct Piece {
    count: usize,
    first_bit: [usize; 2],
}

/// What the `unpacked`th word has in the `packed`th.
#[inline(always)]
fn piece(bits: usize, unpacked: usize, packed: usize) -> Option<Piece> {
    if unpacked < bits {
        return (unpacked == packed).then_some(Piece { count: bits, first_bit: [0, 0] });
    }
    // Both count along the high bits of all the packed words.
    let (wanted, held) = ((unpacked - bits) * bits, packed * (8 - bits));
    let (start, end) = (wanted.max(held), (wanted + bits).min(held + 8 - bits));
    (start < end)
        .then(|| Piece { count: end - start, first_bit: [start - wanted, bits + start - held] })
}

/// Moves `count` bits of each byte from one place to another, and clears the others.
#[inline(always)]
pub fn shift<S: Simd>(s: S, word: S::Ints, count: usize, from: usize, to: usize) -> S::Ints {
    let moved =
        if from < to { s.shift_left(word, to - from) } else { s.shift_right(word, from - to) };
    s.and(moved, s.splat_int((((1u32 << count) - 1) << to).wrapping_mul(0x0101_0101) as i32))
}

/// Gives the first `bits` words, and zeros.
#[inline(always)]
pub fn pack<S: Simd>(s: S, bits: usize, words: [S::Ints; WORDS]) -> [S::Ints; WORDS] {
    rearrange(s, bits, words, UNPACKED, PACKED)
}

#[inline(always)]
pub fn unpack<S: Simd>(s: S, bits: usize, words: [S::Ints; WORDS]) -> [S::Ints; WORDS] {
    rearrange(s, bits, words, PACKED, UNPACKED)
}

#[inline(always)]
fn rearrange<S: Simd>(
    s: S,
    bits: usize,
    words: [S::Ints; WORDS],
    from: usize,
    to: usize,
) -> [S::Ints; WORDS] {
    let mut out = [s.splat_int(0); WORDS];
    unroll!(unpacked in [0, 1, 2, 3, 4, 5, 6, 7] => for packed in 0..bits {
        if let Some(Piece { count, first_bit }) = piece(bits, unpacked, packed) {
            let word = [unpacked, packed];
            let moved = shift(s, words[word[from]], count, first_bit[from], first_bit[to]);
            out[word[to]] = s.or(out[word[to]], moved);
        }
    });
    out
}
