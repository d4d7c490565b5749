//! A product's input: int8 in the same spans as llama.cpp's own kernels use, or plain floats.

use super::unpack::WORDS;
use super::{BLOCK, MAX_TOKENS, Span, cross};
use crate::kernels::Isa;
use crate::kernels::simd::{Fold, LANES, Simd, vectorize};

/// [`BLOCK`] columns of one token.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Block {
    pub(super) words: [i32; WORDS],
    pub(super) scale: f32,
    /// What each group's dot product starts from, to take the weights' zero point out again.
    pub(super) biases: [i32; 2],
    /// Minus the sums of this block's quants and of those two blocks on, as `i16`s.
    pub(super) sum_pair: i32,
    /// What a [crossed](cross) dot product starts from, to take the input's own term out again.
    pub(super) cross_bias: i32,
}

/// How an input is encoded. Formats with the same encoding can share one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Encoding {
    pub(super) span: Span,
    /// The unsigned weight that stands for zero.
    pub(super) zero: i32,
}

impl Encoding {
    /// The columns that a row must be a multiple of.
    pub fn span(self) -> usize {
        self.span.columns()
    }

    /// The columns in a block, and the words that it takes.
    pub fn block(self) -> (usize, usize) {
        match self.span {
            Span::Lanes => (LANES, LANES),
            _ => (BLOCK, size_of::<Block>() / size_of::<i32>()),
        }
    }

    /// The tokens to multiply at a time, so that their input stays in the second-level cache.
    pub fn batch(self, columns: usize) -> usize {
        match self.span {
            Span::Lanes => 36,
            _ if columns <= 2048 => MAX_TOKENS,
            _ => MAX_TOKENS / 2,
        }
    }
}

/// Encodes one token's `row`, and hands over each block with its index.
pub fn encode(isa: Isa, encoding: Encoding, row: &[f32], mut emit: impl FnMut(usize, &[i32])) {
    match encoding.span {
        Span::Lanes => vectorize!(isa, |_s| {
            for (index, block) in
                bytemuck::cast_slice(row).as_chunks::<LANES>().0.iter().enumerate()
            {
                emit(index, block);
            }
        }),
        _ => quantize(isa, encoding, row, emit),
    }
}

fn quantize(isa: Isa, encoding: Encoding, row: &[f32], mut emit: impl FnMut(usize, &[i32])) {
    let Encoding { span, zero } = encoding;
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
            // The one format with a zero point in a long span has two scales in each block.
            let groups = if span == Span::Super { [first, second] } else { [whole; 2] };
            let (mut biases, mut pairs) = ([[0; LANES]; 2], [0; LANES]);
            for group in 0..2 {
                s.store_ints(
                    s.shift_left(groups[group], zero.ilog2() as usize),
                    &mut biases[group],
                );
            }
            s.store_ints(s.pair_shorts(whole, s.exchange(whole, whole, 2)[1]), &mut pairs);
            let mut cross_biases = [0; LANES];
            if span == Span::Super {
                let terms = s.shift_right_signed(s.fold_each(crossed, Fold::IntSum), 1);
                s.store_ints(s.sub_ints(s.splat_int(0), terms), &mut cross_biases);
            }

            for i in 0..batch.len() {
                let block = Block {
                    words: bytemuck::cast(quants[i]),
                    scale: scales[i],
                    biases: [biases[0][i], biases[1][i]],
                    sum_pair: pairs[i],
                    cross_bias: cross_biases[i],
                };
                emit(index * LANES + i, bytemuck::cast_slice(&[block]));
            }
        }
    })
}
