//! The formats with a float for every 32 weights.

use super::{Packed, Unpack, Zero};
use crate::kernels::product::layout::Layout;
use crate::kernels::product::{BLOCK, Span};
use crate::kernels::simd::Simd;

/// Raises signed levels by `zero`, to make them unsigned.
const fn raised(levels: [i8; 16], zero: u8) -> [u8; 16] {
    let (mut unsigned, mut i) = ([0; 16], 0);
    while i < levels.len() {
        unsigned[i] = zero.wrapping_add_signed(levels[i]);
        i += 1;
    }
    unsigned
}

pub struct Q4_0;

impl Unpack for Q4_0 {
    const LAYOUT: Layout = Layout::new(Span::Block, 18, &[[0, 1]]);
    const BITS: usize = 4;
    const ZERO: Zero = Zero::Level(8);

    #[inline(always)]
    fn in_file<S: Simd>(packed: Packed<S>, _: usize, word: usize) -> S::Ints {
        packed.nibbles(0, word)
    }
}

pub struct Q4_1;

impl Unpack for Q4_1 {
    const LAYOUT: Layout = Layout::new(Span::Block, 20, &[[0, 1], [2, 3]]);
    const BITS: usize = 4;
    const ZERO: Zero = Zero::Offset;

    #[inline(always)]
    fn in_file<S: Simd>(packed: Packed<S>, _: usize, word: usize) -> S::Ints {
        packed.nibbles(0, word)
    }
}

/// Words: 1 of fifth bits, then 4 of nibbles.
pub struct Q5_0;

impl Unpack for Q5_0 {
    const LAYOUT: Layout = Layout::new(Span::Block, 22, &[[0, 1]]);
    const BITS: usize = 5;
    const ZERO: Zero = Zero::Level(16);

    #[inline(always)]
    fn in_file<S: Simd>(packed: Packed<S>, _: usize, word: usize) -> S::Ints {
        // Copies of the word's four bits, seven places apart, bring one to the foot of each byte.
        let bits = packed.bits(packed.word(0), 4 * word, 4);
        let twice = packed.join(bits, 7, bits);
        let fifths = packed.s.and(packed.join(twice, 14, twice), packed.s.splat_int(0x0101_0101));
        packed.join(packed.nibbles(1, word), 4, fifths)
    }
}

pub struct Q5_1;

impl Unpack for Q5_1 {
    const LAYOUT: Layout = Layout::new(Span::Block, 24, &[[0, 1], [2, 3]]);
    const BITS: usize = 5;
    const ZERO: Zero = Zero::Offset;

    #[inline(always)]
    fn in_file<S: Simd>(packed: Packed<S>, block: usize, word: usize) -> S::Ints {
        Q5_0::in_file(packed, block, word)
    }
}

pub struct Q8_0;

impl Unpack for Q8_0 {
    const LAYOUT: Layout = Layout::new(Span::Block, 34, &[[0, 1]]);
    const BITS: usize = 8;
    const ZERO: Zero = Zero::Level(128);

    #[inline(always)]
    fn in_file<S: Simd>(packed: Packed<S>, _: usize, word: usize) -> S::Ints {
        packed.s.add_bytes(packed.word(word), packed.s.splat_int(i32::from_le_bytes([128; 4])))
    }
}

pub struct IQ4_NL;

impl Unpack for IQ4_NL {
    const LAYOUT: Layout = Q4_0::LAYOUT;
    const BITS: usize = 4;
    const LEVELS: Option<[u8; 16]> = Some(raised(
        [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113],
        128,
    ));
    const PRODUCT_BITS: usize = 8;
    const ZERO: Zero = Zero::Level(128);

    #[inline(always)]
    fn in_file<S: Simd>(packed: Packed<S>, _: usize, word: usize) -> S::Ints {
        packed.nibbles(0, word)
    }
}

/// A block's scale is one byte, so it takes two blocks to fill whole lines.
pub struct MXFP4;

impl Unpack for MXFP4 {
    const LAYOUT: Layout =
        Layout { span: Span::Block, columns: 2 * BLOCK, bytes: 34, halves: &[[0, 17]] };
    const BITS: usize = 4;
    /// Twice the 4-bit floats, to make them whole.
    const LEVELS: Option<[u8; 16]> =
        Some(raised([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12], 16));
    const PRODUCT_BITS: usize = 5;
    const ZERO: Zero = Zero::Level(16);

    #[inline(always)]
    fn in_file<S: Simd>(packed: Packed<S>, block: usize, word: usize) -> S::Ints {
        packed.nibbles(4 * block, word)
    }

    /// 2 to the power of the byte less 128, which is subnormal for the bytes 0 and 1.
    #[inline(always)]
    fn scale<S: Simd>(packed: Packed<S>, block: usize) -> S::Floats {
        let (s, byte) = (packed.s, packed.bits(packed.short(0), 8 * block, 8));
        let normal = s.shift_left(s.sub_ints(byte, s.splat_int(1)), 23);
        let subnormal = s.shift_left(s.add_ints(packed.bits(byte, 0, 1), s.splat_int(1)), 21);
        s.max(s.floats(normal), s.floats(subnormal))
    }
}
