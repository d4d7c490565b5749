//! GGUF's weight formats, and the panels that they are packed in.
//!
//! A panel is 32 rows, transposed in 32-bit words: each lane of a vector holds one row's word. A
//! product then never adds across lanes. The bits within a word stay as GGUF has them, so a packed
//! matrix is exactly as large as the file's, and a format is no more than how it unpacks.

use super::{BLOCK, Encoding, PANEL_ROWS, Span};
use crate::kernels::simd::{LANES, Line, Simd};
use half::f16;
use std::ops::Range;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(non_camel_case_types)] // GGUF's names
pub enum Format {
    Q4_0,
    Q8_0,
    Q4_K,
    Q5_K,
    Q6_K,
}

/// Evaluates `$body` with `$F` as the type that unpacks `$format`.
macro_rules! with_format {
    ($format:expr, $F:ident => $body:expr) => {
        with_format!($format, $F => $body, [Q4_0 Q4Zero, Q8_0 Q8Zero, Q4_K Q4K, Q5_K Q5K, Q6_K Q6K])
    };
    ($format:expr, $F:ident => $body:expr, [$($name:ident $type:ident),*]) => {
        match $format {$(
            Format::$name => {
                type $F = $crate::kernels::product::format::$type;
                $body
            }
        )*}
    };
}
pub(super) use with_format;

impl Format {
    pub const ALL: [Format; 5] =
        [Format::Q4_0, Format::Q8_0, Format::Q4_K, Format::Q5_K, Format::Q6_K];

    fn layout(self) -> Layout {
        with_format!(self, F => F::LAYOUT)
    }

    /// How this format's input is quantized.
    pub fn encoding(self) -> Encoding {
        let zero = match self {
            Format::Q4_0 => 8,
            Format::Q8_0 => 128,
            // Only the last has a zero point, but files mix the three.
            Format::Q4_K | Format::Q5_K | Format::Q6_K => 32,
        };
        Encoding { span: self.layout().span, zero }
    }

    /// The size of a row in a GGUF file.
    pub fn row_bytes(self, columns: usize) -> usize {
        columns / self.layout().span.columns() * self.layout().bytes()
    }

    pub fn panel_lines(self, columns: usize) -> usize {
        columns / self.layout().span.columns() * self.layout().lines()
    }

    /// Packs a matrix from GGUF's layout. Rows of zeros fill up the last panel.
    pub fn pack(self, columns: usize, source: &[u8], panels: &mut [Line]) {
        let row_bytes = self.row_bytes(columns);
        let sources = source.chunks(PANEL_ROWS * row_bytes);
        for (rows, panel) in sources.zip(panels.chunks_exact_mut(self.panel_lines(columns))) {
            if rows.len() < PANEL_ROWS * row_bytes {
                panel.fill(Line::default());
            }
            with_format!(self, F => F::LAYOUT.pack(rows, row_bytes, panel));
        }
    }
}

/// Where the fields lie in one of GGUF's blocks.
pub struct Layout {
    pub(super) span: Span,
    /// The offsets of its `f16` scales. Each becomes one line.
    pub(super) halves: &'static [usize],
    /// All its other bytes. Each word of them becomes two lines, after those of the scales.
    words: Range<usize>,
    /// Bits to flip in each word, to make signed weights unsigned.
    flip: u32,
}

impl Layout {
    const fn bytes(&self) -> usize {
        2 * self.halves.len() + self.words.end - self.words.start
    }

    pub const fn lines(&self) -> usize {
        self.bytes() * PANEL_ROWS / size_of::<Line>()
    }

    #[inline(always)]
    fn pack(&self, rows: &[u8], row_bytes: usize, panel: &mut [Line]) {
        for (index, lines) in panel.chunks_exact_mut(self.lines()).enumerate() {
            let (halves, words) = lines.split_at_mut(self.halves.len());
            let halves: &mut [[[u8; 2]; PANEL_ROWS]] = bytemuck::cast_slice_mut(halves);
            let words: &mut [[u32; PANEL_ROWS]] = bytemuck::cast_slice_mut(words);
            for (r, row) in (0..PANEL_ROWS).zip(rows.chunks_exact(row_bytes)) {
                let block = &row[index * self.bytes()..][..self.bytes()];
                for (half, &offset) in halves.iter_mut().zip(self.halves) {
                    half[r] = [block[offset], block[offset + 1]];
                }
                for (word, bytes) in words.iter_mut().zip(block[self.words.clone()].as_chunks().0) {
                    word[r] = u32::from_le_bytes(*bytes) ^ self.flip;
                }
            }
        }
    }
}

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
    const ZERO: Zero;
    /// Scales in each [`BLOCK`] of columns: 1 or 2.
    const GROUPS: usize = 1;

    /// Four unsigned weights for each row: word `word` of the `block`th [`BLOCK`] of columns.
    fn weights<S: Simd>(packed: Packed<S>, block: usize, word: usize) -> S::Ints;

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
    fn weights<S: Simd>(packed: Packed<S>, _: usize, word: usize) -> S::Ints {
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
    fn weights<S: Simd>(packed: Packed<S>, _: usize, word: usize) -> S::Ints {
        packed.field(word % 4, word / 4 * 4, 4)
    }

    #[inline(always)]
    fn scale<S: Simd>(packed: Packed<S>, _: usize) -> S::Floats {
        packed.half(0)
    }
}

/// Words: 3 of scales and minimums, then 32 of nibbles.
pub struct Q4K;

impl Unpack for Q4K {
    const LAYOUT: Layout = Layout { span: Span::Super, halves: &[0, 2], words: 4..144, flip: 0 };
    const BITS: usize = 4;
    const ZERO: Zero = Zero::Minimum;

    #[inline(always)]
    fn weights<S: Simd>(packed: Packed<S>, block: usize, word: usize) -> S::Ints {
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
    const ZERO: Zero = Zero::Minimum;

    #[inline(always)]
    fn weights<S: Simd>(packed: Packed<S>, block: usize, word: usize) -> S::Ints {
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
    fn weights<S: Simd>(packed: Packed<S>, block: usize, word: usize) -> S::Ints {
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
