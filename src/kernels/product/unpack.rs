//! How each format's weights and scales come out of a packed panel.

use super::format::Layout;
use super::{BLOCK, Span, spread};
use crate::kernels::simd::{LANES, Line, Simd};
use half::f16;

/// One of GGUF's blocks, for 16 rows of a panel.
#[derive(Clone, Copy)]
pub struct Packed<'a, S> {
    s: S,
    halves: &'a [[[f16; LANES]; 2]],
    words: &'a [[Line; 2]],
    vector: usize,
}

impl<'a, S: Simd> Packed<'a, S> {
    #[inline(always)]
    pub fn new<F: Unpack>(s: S, lines: &'a [Line], vector: usize) -> Self {
        let (halves, words) = lines.split_at(F::LAYOUT.halves.len());
        Packed { s, halves: bytemuck::cast_slice(halves), words: words.as_chunks().0, vector }
    }

    #[inline(always)]
    fn half(self, index: usize) -> S::Floats {
        self.s.load_halves(&self.halves[index][self.vector])
    }

    #[inline(always)]
    fn word(self, index: usize) -> S::Ints {
        self.s.load_line(&self.words[index][self.vector])
    }

    /// Four unsigned weights for each row in each word, of the `block`th [`BLOCK`] of columns.
    #[inline(always)]
    pub fn weights<F: Unpack>(self, block: usize) -> [S::Ints; WORDS] {
        let (lines, mut words) = (
            &self.words[F::FIRST_WEIGHTS + block * F::BITS..][..F::BITS],
            [self.s.splat_int(0); WORDS],
        );
        for i in 0..F::BITS {
            words[i] = self.s.load_line(&lines[i][self.vector]);
        }
        spread::unpack(self.s, F::BITS, words)
    }

    /// The [`WORDS`] words from `first` on.
    #[inline(always)]
    fn at(self, first: usize) -> Self {
        Packed { words: &self.words[first..][..WORDS], ..self }
    }

    /// The `count` bits from bit `first` up, of each byte in a word.
    #[inline(always)]
    fn field(self, index: usize, first: usize, count: usize) -> S::Ints {
        let mask = self.s.splat_int(((1 << count) - 1) * 0x0101_0101);
        self.s.and(self.s.shift_right(self.word(index), first), mask)
    }

    /// Puts `high` above the four bits of `low`.
    #[inline(always)]
    fn join(self, low: S::Ints, high: S::Ints) -> S::Ints {
        self.s.or(low, self.s.shift_left(high, 4))
    }

    /// Four of the six-bit scales (`kind` 0) or minimums (1) that begin a Q4_K or Q5_K block.
    #[inline(always)]
    fn six_bits(self, kind: usize, block: usize) -> S::Ints {
        match block < 4 {
            true => self.field(kind, 0, 6),
            false => self.join(self.field(2, 4 * kind, 4), self.field(kind, 6, 2)),
        }
    }

    #[inline(always)]
    fn six_bit_scale(self, block: usize) -> S::Floats {
        let s = self.s;
        let byte = s.shift_right(self.six_bits(0, block), 8 * (block % 4));
        s.mul(self.half(0), s.convert(s.and(byte, s.splat_int(0xFF))))
    }

    /// The minimums of `block` and of the one two further on, as `i16`s, and their scale.
    #[inline(always)]
    pub fn minimums(self, block: usize) -> (S::Ints, S::Floats) {
        let bytes = self.s.shift_right(self.six_bits(1, block), 8 * (block % 4));
        (self.s.and(bytes, self.s.splat_int(0x00FF_00FF)), self.half(1))
    }
}

/// Moves the weights in one of GGUF's blocks from GGUF's order of bits to [ours](spread).
#[inline(always)]
pub fn respread<S: Simd, F: Unpack>(s: S, lines: &mut [Line]) {
    let blocks = F::LAYOUT.span.columns() / BLOCK;
    for vector in 0..2 {
        let mut all = [[s.splat_int(0); WORDS]; 8];
        for block in 0..blocks {
            for word in 0..WORDS {
                all[block][word] = F::in_file(Packed::new::<F>(s, lines, vector), block, word);
            }
        }
        let words = &mut lines[F::LAYOUT.halves.len()..].as_chunks_mut::<2>().0[F::FIRST_WEIGHTS..];
        for block in 0..blocks {
            let packed = spread::pack(s, F::BITS, all[block]);
            for i in 0..F::BITS {
                s.store_line(packed[i], &mut words[block * F::BITS + i][vector]);
            }
        }
    }
}

/// What an unsigned weight stands above.
#[derive(PartialEq)]
pub enum Zero {
    /// The middle of its range, which its [`Encoding`] makes up for.
    Middle,
    /// A minimum for each block; see [`Packed::minimums`].
    Minimum,
}

/// How to read a format.
pub trait Unpack {
    const LAYOUT: Layout;
    const BITS: usize;
    /// The word that its weights begin at.
    const FIRST_WEIGHTS: usize = 0;
    const ZERO: Zero;
    /// Scales in each [`BLOCK`] of columns: 1 or 2.
    const GROUPS: usize = 1;
    /// Whether to [cross](super::cross) its products. Needs 4 bits, and a long span.
    const CROSSED: bool = false;

    /// One word of [`Packed::weights`], while its bits still lie as they do in the file.
    fn in_file<S: Simd>(packed: Packed<S>, block: usize, word: usize) -> S::Ints;

    /// The scale of the `group`th group of columns.
    fn scale<S: Simd>(packed: Packed<S>, group: usize) -> S::Floats;
}

/// Words in a block, once it is unpacked to bytes.
pub const WORDS: usize = BLOCK / 4;

pub struct Q8Zero;

impl Unpack for Q8Zero {
    const LAYOUT: Layout =
        Layout { span: Span::Block, halves: &[0], words: 2..34, flip: 0x8080_8080 };
    const BITS: usize = 8;
    const ZERO: Zero = Zero::Middle;

    #[inline(always)]
    fn in_file<S: Simd>(packed: Packed<S>, _: usize, word: usize) -> S::Ints {
        packed.word(word)
    }

    #[inline(always)]
    fn scale<S: Simd>(packed: Packed<S>, _: usize) -> S::Floats {
        packed.half(0)
    }
}

pub struct Q4Zero;

impl Unpack for Q4Zero {
    const LAYOUT: Layout = Layout { span: Span::Block, halves: &[0], words: 2..18, flip: 0 };
    const BITS: usize = 4;
    const ZERO: Zero = Zero::Middle;

    #[inline(always)]
    fn in_file<S: Simd>(packed: Packed<S>, _: usize, word: usize) -> S::Ints {
        packed.field(word % 4, word / 4 * 4, 4)
    }

    #[inline(always)]
    fn scale<S: Simd>(packed: Packed<S>, _: usize) -> S::Floats {
        packed.half(0)
    }
}

/// Words: 3 of scales and minimums, then 32 of nibbles.
pub struct Q4K<const CROSSED: bool>;

impl<const CROSSED: bool> Unpack for Q4K<CROSSED> {
    const LAYOUT: Layout = Layout { span: Span::Super, halves: &[0, 2], words: 4..144, flip: 0 };
    const BITS: usize = 4;
    const FIRST_WEIGHTS: usize = 3;
    const ZERO: Zero = Zero::Minimum;
    const CROSSED: bool = CROSSED;

    #[inline(always)]
    fn in_file<S: Simd>(packed: Packed<S>, block: usize, word: usize) -> S::Ints {
        packed.at(3 + block / 2 * WORDS).field(word, block % 2 * 4, 4)
    }

    #[inline(always)]
    fn scale<S: Simd>(packed: Packed<S>, group: usize) -> S::Floats {
        packed.six_bit_scale(group)
    }
}

/// Words: 3 of scales and minimums, 8 of fifth bits, then 32 of nibbles.
pub struct Q5K;

impl Unpack for Q5K {
    const LAYOUT: Layout = Layout { span: Span::Super, halves: &[0, 2], words: 4..176, flip: 0 };
    const BITS: usize = 5;
    const FIRST_WEIGHTS: usize = 3;
    const ZERO: Zero = Zero::Minimum;

    #[inline(always)]
    fn in_file<S: Simd>(packed: Packed<S>, block: usize, word: usize) -> S::Ints {
        let low = packed.at(11 + block / 2 * WORDS).field(word, block % 2 * 4, 4);
        packed.join(low, packed.field(3 + word, block, 1))
    }

    #[inline(always)]
    fn scale<S: Simd>(packed: Packed<S>, group: usize) -> S::Floats {
        packed.six_bit_scale(group)
    }
}

/// Words: 32 of nibbles, 16 of the two high bits, then 4 of signed scales.
pub struct Q6K;

impl Unpack for Q6K {
    const LAYOUT: Layout = Layout { span: Span::Super, halves: &[208], words: 0..208, flip: 0 };
    const BITS: usize = 6;
    const ZERO: Zero = Zero::Middle;
    const GROUPS: usize = 2;

    #[inline(always)]
    fn in_file<S: Simd>(packed: Packed<S>, block: usize, word: usize) -> S::Ints {
        let (half, quarter) = (block / 4, block % 4);
        let low = packed.at((2 * half + quarter % 2) * WORDS).field(word, quarter / 2 * 4, 4);
        packed.join(low, packed.at(32 + half * WORDS).field(word, 2 * quarter, 2))
    }

    #[inline(always)]
    fn scale<S: Simd>(packed: Packed<S>, group: usize) -> S::Floats {
        let s = packed.s;
        let top = s.shift_left(packed.word(48 + group / 4), 24 - 8 * (group % 4));
        s.mul(packed.half(0), s.convert(s.shift_right_signed(top, 24)))
    }
}

/// How to read a floating-point format, in which each line is a column.
pub trait Widen {
    const LAYOUT: Layout = Layout {
        span: Span::Lanes,
        halves: &[0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30],
        words: 0..0,
        flip: 0,
    };

    fn widen<S: Simd>(s: S, column: &Line, vector: usize) -> S::Floats;
}

pub struct F16;

impl Widen for F16 {
    #[inline(always)]
    fn widen<S: Simd>(s: S, column: &Line, vector: usize) -> S::Floats {
        s.load_halves(&bytemuck::cast_ref::<_, [[f16; LANES]; 2]>(column)[vector])
    }
}
