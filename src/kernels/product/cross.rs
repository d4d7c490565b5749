//! Two products for one multiplication, by Winograd's identity:
//!
//! ```text
//! w0 x0 + w1 x1 = (w0 + x1)(w1 + x0) - w0 w1 - x0 x1
//! ```
//!
//! The last two terms belong to the weights alone and to the input alone, and are found once for
//! all tokens and for all rows. This pays where the adders would otherwise idle beside the
//! multipliers. Crossing half of a block's words loads the two evenly.

use super::input::Block;
use super::unpack::WORDS;
use crate::kernels::simd::Simd;

/// The first two words of a block are crossed with the next two.
pub const CROSSED_WORDS: usize = 4;
const PAIRS: usize = CROSSED_WORDS / 2;
/// The greatest input in those words, so that its sum with a 4-bit weight fits a byte.
pub const LIMIT: i32 = 120;
/// Added to `w0` and to `w1`, to make one factor an unsigned byte and the other a signed one.
const OFFSETS: [i32; 2] = [LIMIT, -8];

/// Readies a block of 4-bit weights, and returns their own term.
#[inline(always)]
pub fn prepare<S: Simd, const V: usize>(s: S, words: &mut [[S::Ints; V]; WORDS]) -> [S::Ints; V] {
    let mut own = [s.splat_int(0); V];
    for pair in 0..PAIRS {
        for v in 0..V {
            for side in 0..2 {
                let offset = s.splat_int(i32::from_le_bytes([OFFSETS[side] as u8; 4]));
                words[side * PAIRS + pair][v] = s.add_bytes(words[side * PAIRS + pair][v], offset);
            }
            own[v] = s.dot_quads(own[v], words[pair][v], words[PAIRS + pair][v]);
        }
    }
    own
}

/// Sets `dots` to each token's product with the crossed words, plus the weights' own term.
#[inline(always)]
pub fn multiply<S: Simd, const V: usize, const T: usize>(
    s: S,
    dots: &mut [[S::Ints; V]; T],
    words: &[[S::Ints; V]; WORDS],
    input: &[Block],
) {
    for t in 0..T {
        dots[t] = [s.splat_int(input[t].cross_bias()); V];
    }
    for pair in 0..PAIRS {
        for t in 0..T {
            let x0 = s.splat_int(input[t].words[pair]);
            let x1 = s.splat_int(input[t].words[PAIRS + pair]);
            for v in 0..V {
                let unsigned = s.add_bytes(words[pair][v], x1);
                dots[t][v] =
                    s.dot_quads(dots[t][v], unsigned, s.add_bytes(words[PAIRS + pair][v], x0));
            }
        }
    }
}

/// From the 16 inputs of the crossed words, lanes that add up to twice the input's own term. That
/// includes its products with the weights' offsets.
#[inline(always)]
pub fn twice_input_term<S: Simd>(s: S, inputs: S::Ints) -> S::Ints {
    let offsets = s.exchange(s.splat_int(2 * OFFSETS[0]), s.splat_int(2 * OFFSETS[1]), 8)[0];
    let [low, high] = s.exchange(inputs, inputs, 8);
    let factors = s.add_ints(s.exchange(high, low, 8)[0], offsets);
    s.dot_shorts(s.splat_int(0), s.and(inputs, s.splat_int(0xFFFF)), factors)
}
