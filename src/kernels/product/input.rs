//! A product's input: int8 in the same spans as llama.cpp's own kernels use, or floats.

use super::unpack::WORDS;
use super::{BLOCK, MAX_TOKENS, Span, cross};
use crate::kernels::Isa;
use crate::kernels::simd::{Fold, LANES, Simd, padded, vectorize};

/// [`BLOCK`] columns of one token.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Block {
    pub(super) words: [i32; WORDS],
    pub(super) scale: f32,
    /// Sums of the quants, in each form that some format of this span needs.
    terms: [i32; 4],
}

/// So that halved dot products of 6-bit weights lose their zero point by one addition.
pub const HALF_SUM_FACTOR: i32 = 16;

impl Block {
    /// What a dot product starts from, to take out the weight that stands for `zero`. A long span
    /// has only that for 128.
    #[inline(always)]
    pub(super) fn bias(&self, zero: i32) -> i32 {
        match zero {
            128 => self.terms[0],
            16 => self.terms[1],
            8 => self.terms[2],
            _ => unreachable!("no format has this zero point"),
        }
    }

    /// In a short span: the sum of the scaled quants.
    #[inline(always)]
    pub(super) fn sum(&self) -> f32 {
        bytemuck::cast(self.terms[3])
    }

    /// In a long span: minus [`HALF_SUM_FACTOR`] times the sum of each half, as `i16`s.
    #[inline(always)]
    pub(super) fn half_sums(&self) -> i32 {
        self.terms[1]
    }

    /// In a long span: minus the sums of this block and of that two blocks on, as `i16`s.
    #[inline(always)]
    pub(super) fn sum_pair(&self) -> i32 {
        self.terms[2]
    }

    /// In a long span: what a [crossed](cross) dot product starts from, to take the input's own
    /// term out again.
    #[inline(always)]
    pub(super) fn cross_bias(&self) -> i32 {
        self.terms[3]
    }
}

/// How an input is encoded. Formats with the same encoding can share one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Encoding {
    pub(super) span: Span,
}

impl Encoding {
    /// The columns that must be encoded together.
    pub fn span(self) -> usize {
        self.span.columns()
    }

    /// The columns in a block, and the words that it takes.
    pub fn block(self) -> (usize, usize) {
        match self.span {
            Span::Floats | Span::Bfloats => (LANES, self.span.float_words()),
            _ => (BLOCK, size_of::<Block>() / size_of::<i32>()),
        }
    }

    /// The tokens to multiply at a time, so that their input stays in the second-level cache.
    pub fn batch(self, columns: usize) -> usize {
        match self.span {
            Span::Floats => 36,
            Span::Bfloats => 72,
            _ if columns <= 2048 => MAX_TOKENS,
            _ => MAX_TOKENS / 2,
        }
    }
}

/// Encodes one token's `row`, and hands over each block with its index.
pub fn encode(isa: Isa, encoding: Encoding, row: &[f32], mut emit: impl FnMut(usize, &[i32])) {
    match encoding.span {
        Span::Floats => vectorize!(isa, |_s| for index in 0..row.len().div_ceil(LANES) {
            emit(index, &padded::<i32, LANES>(bytemuck::cast_slice(row), index));
        }),
        Span::Bfloats => vectorize!(isa, |s| for index in 0..row.len().div_ceil(LANES) {
            let (rounded, mut words) =
                (round_to_bf16(s, s.load(&padded(row, index))), [0; LANES / 2]);
            s.store_shorts(rounded, bytemuck::cast_mut(&mut words));
            emit(index, &words);
        }),
        span => quantize(isa, span, row, emit),
    }
}

/// To the nearest, ties to even, as `i16`s.
#[inline(always)]
fn round_to_bf16<S: Simd>(s: S, x: S::Floats) -> S::Ints {
    let odd = s.and(s.shift_right(s.bits(x), 16), s.splat_int(1));
    s.shift_right_signed(s.add_ints(s.add_ints(s.bits(x), s.splat_int(0x7FFF)), odd), 16)
}

fn quantize(isa: Isa, span: Span, row: &[f32], mut emit: impl FnMut(usize, &[i32])) {
    // A long span leaves room for crossing in the first half of each block.
    let low_weight = if span == Span::Super { 127.0 / cross::LIMIT as f32 } else { 1.0 };
    let blocks: &[[[f32; LANES]; BLOCK / LANES]] = bytemuck::cast_slice(row);
    vectorize!(isa, |s| {
        // A block to a lane, so that maximums and sums are found for 16 blocks at once.
        for (index, batch) in blocks.chunks(LANES).enumerate() {
            let block = |i: usize| &batch[i.min(batch.len() - 1)];
            let mut peaks = [s.splat_int(0); LANES];
            for i in 0..LANES {
                let [low, high] = block(i);
                let low = s.mul(s.abs(s.load(low)), s.splat(low_weight));
                peaks[i] = s.bits(s.max(low, s.abs(s.load(high))));
            }
            let mut peak = s.fold_each(peaks, Fold::Max);
            if span == Span::Super {
                for run in [4, 2, 1] {
                    peak = Fold::Max.join(s, s.exchange(peak, peak, run));
                }
            }
            // The floor keeps the factor finite for a block of zeros.
            let peak = s.max(s.floats(peak), s.splat(1e-30));
            let factors = s.lanes(s.div(s.splat(127.0), peak));
            let scales = s.lanes(s.div(peak, s.splat(127.0)));

            let mut quants = [[[0; LANES]; 2]; LANES];
            let [mut sums, mut crossed] = [[s.splat_int(0); LANES]; 2];
            for i in 0..LANES {
                let factor = s.splat(factors[i]);
                let low = s.round(s.mul(s.load(&block(i)[0]), factor));
                let high = s.round(s.mul(s.load(&block(i)[1]), factor));
                s.store_narrow(low, &mut quants[i][0]);
                s.store_narrow(high, &mut quants[i][1]);
                // Both halves' sums in one word, which is wide enough for the two.
                sums[i] = s.add_ints(low, s.shift_left(high, 16));
                if span == Span::Super {
                    crossed[i] = cross::twice_input_term(s, low);
                }
            }
            let both = s.sub_ints(s.splat_int(0), s.fold_each(sums, Fold::IntSum));
            let first = s.shift_right_signed(s.shift_left(both, 16), 16);
            let second = s.shift_right_signed(s.sub_ints(both, first), 16);
            let whole = s.add_ints(first, second);
            let terms = if span == Span::Super {
                let halves = s.pair_shorts(first, second);
                let crossed = s.shift_right_signed(s.fold_each(crossed, Fold::IntSum), 1);
                [
                    s.shift_left(whole, 7),
                    s.mul_shorts(halves, s.splat_int(HALF_SUM_FACTOR * 0x0001_0001)),
                    s.pair_shorts(whole, s.exchange(whole, whole, 2)[1]),
                    s.sub_ints(s.splat_int(0), crossed),
                ]
            } else {
                let sum = s.mul(s.convert(s.sub_ints(s.splat_int(0), whole)), s.load(&scales));
                [
                    s.shift_left(whole, 7),
                    s.shift_left(whole, 4),
                    s.shift_left(whole, 3),
                    s.bits(sum),
                ]
            };
            let mut lanes = [[0; LANES]; 4];
            for term in 0..terms.len() {
                s.store_ints(terms[term], &mut lanes[term]);
            }

            for i in 0..batch.len() {
                let terms = [lanes[0][i], lanes[1][i], lanes[2][i], lanes[3][i]];
                let block = Block { words: bytemuck::cast(quants[i]), scale: scales[i], terms };
                emit(index * LANES + i, bytemuck::cast_slice(&[block]));
            }
        }
    })
}
