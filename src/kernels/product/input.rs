//! A product's input, quantized to int8 in the same spans as llama.cpp's own kernels use.

use super::format::WORDS;
use super::{BLOCK, Span};
use crate::kernels::Isa;
use crate::kernels::simd::{Fold, LANES, Simd, vectorize};

/// [`BLOCK`] columns of one token.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Block {
    pub(super) words: [i32; WORDS],
    pub(super) scale: f32,
    /// Minus the sum of the quants: what a weight's zero point is multiplied by.
    pub(super) offset: i32,
    /// The same, for the first half of them.
    pub(super) half_offset: i32,
    /// The offsets of this block and of the one two further on, as `i16`s.
    pub(super) offset_pair: i32,
}

/// Quantizes one token's `row`, and hands over each block with its index.
pub fn quantize(isa: Isa, span: Span, row: &[f32], mut emit: impl FnMut(usize, Block)) {
    let blocks: &[[[f32; LANES]; BLOCK / LANES]] = bytemuck::cast_slice(row);
    vectorize!(isa, |s| {
        // A block to a lane, so that maximums and sums are found for 16 blocks at once.
        for (index, batch) in blocks.chunks(LANES).enumerate() {
            let block = |i: usize| &batch[i.min(batch.len() - 1)];
            let mut peaks = [s.splat_int(0); LANES];
            for i in 0..LANES {
                let [low, high] = block(i);
                peaks[i] = s.bits(s.max(s.abs(s.load(low)), s.abs(s.load(high))));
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
            let mut sums = [s.splat_int(0); LANES];
            for i in 0..LANES {
                let factor = s.splat(factors[i]);
                let low = s.round(s.mul(s.load(&block(i)[0]), factor));
                let high = s.round(s.mul(s.load(&block(i)[1]), factor));
                s.store_narrow(low, &mut quants[i][0]);
                s.store_narrow(high, &mut quants[i][1]);
                // Both halves' sums in one word, which is wide enough for the two.
                sums[i] = s.add_ints(low, s.shift_left(high, 16));
            }
            let mut offsets = [0; LANES];
            s.store_ints(s.sub_ints(s.splat_int(0), s.fold_each(sums, Fold::IntSum)), &mut offsets);
            let half_offset = |i: usize| i32::from(offsets[i] as i16);
            let offset = |i: usize| half_offset(i) + (offsets[i].wrapping_add(0x8000) >> 16);

            for i in 0..batch.len() {
                let block = Block {
                    words: bytemuck::cast(quants[i]),
                    scale: scales[i],
                    offset: offset(i),
                    half_offset: half_offset(i),
                    offset_pair: offset(i) & 0xFFFF | offset((i + 2) % LANES) << 16,
                };
                emit(index * LANES + i, block);
            }
        }
    })
}
