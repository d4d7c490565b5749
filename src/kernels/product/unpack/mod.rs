//! How each quantized format's weights and scales come out of a packed panel.

// GGUF's names.
#![allow(non_camel_case_types, clippy::upper_case_acronyms)]

mod long;
mod packed;
mod short;
mod spread;

pub use long::*;
pub use packed::Packed;
pub use short::*;

use super::BLOCK;
use super::layout::Layout;
use crate::kernels::simd::{Line, Simd, unroll};

/// Words in a block, once it is unpacked to bytes.
pub const WORDS: usize = BLOCK / 4;

/// What an unsigned weight stands above.
#[derive(PartialEq)]
pub enum Zero {
    /// This one stands for zero. The input has a [bias](super::input::Block::bias) to match.
    Level(i32),
    /// The second float of its block.
    Offset,
    /// Minus the second float of its span, times one of the [`minimums`](Unpack::minimums).
    Minimum,
}

/// Where a block's scales are applied.
#[derive(PartialEq)]
pub enum Scaling {
    /// One float multiplies its dot product.
    Float,
    /// Two [`factors`](Unpack::factors) multiply the dot products of its halves, in one step.
    /// Each loses its last bit to fit an `i16`: a thirtieth of the error that rounding the input has.
    Paired,
    /// The two multiply the weights, once for all tokens, since the products still fit a byte.
    Folded,
}

/// How to read a format.
pub trait Unpack {
    const LAYOUT: Layout;
    /// Of a weight in the file.
    const BITS: usize;
    /// The word that its weights begin at.
    const FIRST_WEIGHTS: usize = 0;
    /// What a weight's four bits stand for, if not for themselves.
    const LEVELS: Option<[u8; 16]> = None;
    /// Of a weight as it is multiplied.
    const PRODUCT_BITS: usize = Self::BITS;
    const ZERO: Zero;
    const SCALING: Scaling = Scaling::Float;
    /// Whether to [cross](super::cross) its products. Needs 4 bits, and a long span.
    const CROSSED: bool = false;

    /// One word of a block's weights, while their bits still lie as they do in the file.
    fn in_file<S: Simd>(packed: Packed<S>, block: usize, word: usize) -> S::Ints;

    /// The scale of a block. With `factors`, all blocks of a span have the same.
    #[inline(always)]
    fn scale<S: Simd>(packed: Packed<S>, _block: usize) -> S::Floats {
        packed.half(0)
    }

    /// What each half of a block is multiplied by as well, as `i16`s.
    #[inline(always)]
    fn factors<S: Simd>(packed: Packed<S>, _block: usize) -> S::Ints {
        packed.s.splat_int(0x0001_0001)
    }

    /// As `i16`s: with `factors`, those of a block's halves. Without, those of a block and of the
    /// one two further on.
    #[inline(always)]
    fn minimums<S: Simd>(packed: Packed<S>, _block: usize) -> S::Ints {
        packed.s.splat_int(0)
    }
}

/// Moves the weights of a panel from GGUF's order of bits to [ours](spread).
#[inline(always)]
pub fn respread<S: Simd, F: Unpack>(s: S, panel: &mut [Line]) {
    let blocks = F::LAYOUT.columns / BLOCK;
    for lines in panel.chunks_exact_mut(F::LAYOUT.lines()) {
        for vector in 0..2 {
            let mut all = [[s.splat_int(0); WORDS]; 8];
            for block in 0..blocks {
                let packed = Packed::new::<F>(s, lines, vector);
                unroll!(word in [0, 1, 2, 3, 4, 5, 6, 7] => {
                    all[block][word] = F::in_file(packed, block, word)
                });
            }
            let words = lines[F::LAYOUT.halves.len()..].as_chunks_mut::<2>().0;
            for block in 0..blocks {
                let packed = spread::pack(s, F::BITS, all[block]);
                for i in 0..F::BITS {
                    let place = &mut words[F::FIRST_WEIGHTS + block * F::BITS + i];
                    s.store_line(packed[i], &mut place[vector]);
                }
            }
        }
    }
}
