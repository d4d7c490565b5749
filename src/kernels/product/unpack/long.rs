//! The formats with a float for every 256 weights, and small integers to refine it.

use super::{IQ4_NL, Packed, Scaling, Unpack, WORDS, Zero};
use crate::kernels::product::Span;
use crate::kernels::product::layout::Layout;
use crate::kernels::simd::Simd;

impl<S: Simd> Packed<'_, S> {
    /// One word of a block, where runs of [`WORDS`] words from `first` on each hold `bits` bits of
    /// as many blocks as fit.
    #[inline(always)]
    fn plane(self, first: usize, bits: usize, block: usize, word: usize) -> S::Ints {
        self.field(first + block * bits / 8 * WORDS + word, block * bits % 8, bits)
    }

    /// Four of the six-bit scales (`kind` 0) or minimums (1) that begin a Q4_K or Q5_K block,
    /// from that of `block` on.
    #[inline(always)]
    fn six_bits(self, kind: usize, block: usize) -> S::Ints {
        let bytes = match block < 4 {
            true => self.field(kind, 0, 6),
            false => self.join(self.field(2, 4 * kind, 4), 4, self.field(kind, 6, 2)),
        };
        self.s.shift_right(bytes, 8 * (block % 4))
    }

    /// From a byte for each half of two blocks, those of `block` as `i16`s, less `zero`.
    #[inline(always)]
    fn byte_pair(self, bytes: S::Ints, block: usize, zero: i16) -> S::Ints {
        let (s, first) = (self.s, 16 * (block % 2));
        let pair = s.pair_shorts(s.shift_right(bytes, first), s.shift_right(bytes, first + 8));
        s.add_shorts(s.and(pair, s.splat_int(0x00FF_00FF)), s.splat_int(bytemuck::cast([-zero; 2])))
    }
}

/// Words: 4 of factors and minimums, then 16 of weights.
pub struct Q2_K;

impl Unpack for Q2_K {
    const LAYOUT: Layout = Layout::new(Span::Super, 84, &[[80, 81], [82, 83]]);
    const BITS: usize = 2;
    const FIRST_WEIGHTS: usize = 4;
    const PRODUCT_BITS: usize = 6;
    const ZERO: Zero = Zero::Minimum;
    const SCALING: Scaling = Scaling::Folded;

    #[inline(always)]
    fn in_file<S: Simd>(packed: Packed<S>, block: usize, word: usize) -> S::Ints {
        packed.plane(4, 2, block, word)
    }

    #[inline(always)]
    fn factors<S: Simd>(packed: Packed<S>, block: usize) -> S::Ints {
        packed.byte_pair(packed.field(block / 2, 0, 4), block, 0)
    }

    #[inline(always)]
    fn minimums<S: Simd>(packed: Packed<S>, block: usize) -> S::Ints {
        packed.byte_pair(packed.field(block / 2, 4, 4), block, 0)
    }
}

/// Words: 8 of third bits, 16 of the two low bits, then 3 of six-bit factors.
pub struct Q3_K;

impl Unpack for Q3_K {
    const LAYOUT: Layout = Layout::new(Span::Super, 110, &[[108, 109]]);
    const BITS: usize = 3;
    const PRODUCT_BITS: usize = 8;
    const ZERO: Zero = Zero::Level(4);
    const SCALING: Scaling = Scaling::Folded;

    #[inline(always)]
    fn in_file<S: Simd>(packed: Packed<S>, block: usize, word: usize) -> S::Ints {
        packed.join(packed.plane(8, 2, block, word), 2, packed.plane(0, 1, block, word))
    }

    /// Negated, as the factors are: -4 times -32 would not fit a byte.
    #[inline(always)]
    fn scale<S: Simd>(packed: Packed<S>, _: usize) -> S::Floats {
        packed.s.sub(packed.s.splat(0.0), packed.half(0))
    }

    #[inline(always)]
    fn factors<S: Simd>(packed: Packed<S>, block: usize) -> S::Ints {
        let (s, quarter) = (packed.s, block / 2);
        let low = packed.field(24 + quarter % 2, quarter / 2 * 4, 4);
        let bytes = packed.join(low, 4, packed.field(26, 2 * quarter, 2));
        packed.byte_pair(s.sub_ints(s.splat_int(0x3F3F_3F3F), bytes), block, 31)
    }
}

/// Q4_K and Q5_K. Words: 3 of scales and minimums, 8 of any fifth bits, then 32 of nibbles.
pub struct SixBitScales<const BITS: usize, const CROSSED: bool>;
pub type Q4_K = SixBitScales<4, false>;
/// The same weights, with fewer multiplications and more additions.
pub type Q4_K_Crossed = SixBitScales<4, true>;
pub type Q5_K = SixBitScales<5, false>;

impl<const BITS: usize, const CROSSED: bool> Unpack for SixBitScales<BITS, CROSSED> {
    const LAYOUT: Layout = Layout::new(Span::Super, 16 + 32 * BITS, &[[0, 1], [2, 3]]);
    const BITS: usize = BITS;
    const FIRST_WEIGHTS: usize = 3;
    const ZERO: Zero = Zero::Minimum;
    const CROSSED: bool = CROSSED;

    #[inline(always)]
    fn in_file<S: Simd>(packed: Packed<S>, block: usize, word: usize) -> S::Ints {
        match BITS {
            4 => packed.plane(3, 4, block, word),
            _ => packed.join(packed.plane(11, 4, block, word), 4, packed.plane(3, 1, block, word)),
        }
    }

    #[inline(always)]
    fn scale<S: Simd>(packed: Packed<S>, block: usize) -> S::Floats {
        packed.s.mul(packed.half(0), packed.s.convert(packed.bits(packed.six_bits(0, block), 0, 8)))
    }

    #[inline(always)]
    fn minimums<S: Simd>(packed: Packed<S>, block: usize) -> S::Ints {
        packed.s.and(packed.six_bits(1, block), packed.s.splat_int(0x00FF_00FF))
    }
}

/// Words: 32 of nibbles, 16 of the two high bits, then 4 of signed factors.
pub struct Q6_K;

impl Unpack for Q6_K {
    const LAYOUT: Layout = Layout::new(Span::Super, 210, &[[208, 209]]);
    const BITS: usize = 6;
    const ZERO: Zero = Zero::Level(32);
    const SCALING: Scaling = Scaling::Paired;

    #[inline(always)]
    fn in_file<S: Simd>(packed: Packed<S>, block: usize, word: usize) -> S::Ints {
        let low = packed.field((block / 4 * 2 + block % 2) * WORDS + word, block % 4 / 2 * 4, 4);
        packed.join(low, 4, packed.plane(32, 2, block, word))
    }

    #[inline(always)]
    fn factors<S: Simd>(packed: Packed<S>, block: usize) -> S::Ints {
        let raise = packed.s.splat_int(i32::from_le_bytes([128; 4]));
        packed.byte_pair(packed.s.add_bytes(packed.word(48 + block / 2), raise), block, 128)
    }
}

/// The second 16-bit field and the first word hold six-bit scales. Then 32 words of nibbles.
pub struct IQ4_XS;

impl Unpack for IQ4_XS {
    const LAYOUT: Layout = Layout::new(Span::Super, 136, &[[0, 1], [2, 3]]);
    const BITS: usize = 4;
    const FIRST_WEIGHTS: usize = 1;
    const LEVELS: Option<[u8; 16]> = IQ4_NL::LEVELS;
    const PRODUCT_BITS: usize = IQ4_NL::PRODUCT_BITS;
    const ZERO: Zero = IQ4_NL::ZERO;

    #[inline(always)]
    fn in_file<S: Simd>(packed: Packed<S>, block: usize, word: usize) -> S::Ints {
        packed.nibbles(1 + 4 * block, word)
    }

    #[inline(always)]
    fn scale<S: Simd>(packed: Packed<S>, block: usize) -> S::Floats {
        let (s, low) = (packed.s, packed.bits(packed.word(0), 4 * block, 4));
        let unsigned = packed.join(low, 4, packed.bits(packed.short(1), 2 * block, 2));
        s.mul(packed.half(0), s.convert(s.sub_ints(unsigned, s.splat_int(32))))
    }
}
