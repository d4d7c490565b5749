//! How a cell holds one head's key or value: as integers, ready to be multiplied.
//!
//! They share a scale, a power of two, so a cell's integers depend on that cell alone.

use super::SHORTS;
use crate::kernels::Isa;
use crate::kernels::simd::{Fetch, Fold, LANES, Line, Simd, padded, store_first, vectorize};
use bytemuck::{Pod, Zeroable, cast_mut, cast_slice_mut};

const LEAST_EXPONENT: i32 = -44;
const EXPONENTS: i32 = 1 << 6;
/// Keeps a head's integers under 127 times 255, which is the most that a [`Block`] holds.
const MARGIN: f32 = 1.012;
const MOST_ELEMENTS: usize = 1 << 14;
const CELLS_AHEAD: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Precision {
    /// In the room of F16: 16-bit integers. The exponent takes the three lowest bits of the first
    /// two.
    Shorts,
    /// In the room of Q8_0: for each 32 integers, a factor, the exponent, and 32 bytes.
    Bytes,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Format {
    pub precision: Precision,
    /// The elements of a head.
    pub size: usize,
}

impl Format {
    /// Whether cells can have it.
    pub fn is_valid(self) -> bool {
        let is_whole = self.precision == Precision::Shorts || self.size.is_multiple_of(SHORTS);
        is_whole && (2..=MOST_ELEMENTS).contains(&self.size)
    }

    /// Of one head.
    pub fn bytes(self) -> usize {
        match self.precision {
            Precision::Shorts => self.size * size_of::<i16>(),
            Precision::Bytes => self.size / SHORTS * size_of::<Block>(),
        }
    }
}

/// A line of 16-bit integers, as multiples of one factor.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Block {
    pub factor: u8,
    /// That of the whole head, less [`LEAST_EXPONENT`].
    code: u8,
    pub bytes: [i8; SHORTS],
}

/// Writes each of some heads to its cell.
pub fn encode<'a>(
    isa: Isa,
    precision: Precision,
    heads: impl Iterator<Item = (&'a [f32], &'a mut [u8])>,
) {
    vectorize!(isa, |s| for (head, out) in heads {
        let magnitude = ((peak(s, head) * MARGIN).to_bits() >> 23) as i32 - 126;
        let code = (magnitude - 15 - LEAST_EXPONENT).clamp(0, EXPONENTS - 1);
        let factor = s.power_of_two(s.splat_int(-LEAST_EXPONENT - code));
        match precision {
            Precision::Shorts => store_shorts(s, head, factor, code as i16, cast_slice_mut(out)),
            Precision::Bytes => store_blocks(s, head, factor, code as u8, cast_slice_mut(out)),
        }
        // The rows of a step take neighbouring cells, as a rule.
        for line in (0..out.len()).step_by(size_of::<Line>()) {
            s.prefetch(out.as_ptr().wrapping_add(CELLS_AHEAD * out.len() + line), Fetch::Later);
        }
    })
}

#[inline(always)]
fn peak<S: Simd>(s: S, values: &[f32]) -> f32 {
    let mut peak = s.splat(0.0);
    for v in 0..values.len().div_ceil(LANES) {
        peak = s.max(s.abs(s.load(&padded(values, v))), peak);
    }
    s.lanes(s.fold(peak, Fold::Max))[0]
}

#[inline(always)]
fn store_shorts<S: Simd>(s: S, head: &[f32], factor: S::Floats, code: i16, out: &mut [i16]) {
    store_scaled(s, head, factor, out);
    // Found anew: reading them back would wait for the cell's line to come from memory.
    let mut firsts = [0; LANES];
    store_scaled(s, head, factor, &mut firsts);
    out[0] = firsts[0] & !7 | code & 7;
    out[1] = firsts[1] & !7 | code >> 3;
}

#[inline(always)]
fn store_blocks<S: Simd>(s: S, head: &[f32], factor: S::Floats, code: u8, out: &mut [Block]) {
    for (values, block) in head.as_chunks::<SHORTS>().0.iter().zip(out) {
        let own = ((peak(s, values) * s.lanes(factor)[0] / 127.0) as u8).saturating_add(1);
        (block.factor, block.code) = (own, code);
        let factor = s.div(factor, s.splat(own.into()));
        let halves: &mut [[i8; LANES]; 2] = cast_mut(&mut block.bytes);
        for (values, bytes) in values.as_chunks().0.iter().zip(halves) {
            s.store_narrow(s.round(s.mul(s.load(values), factor)), bytes);
        }
    }
}

/// The exponents of the cells whose first four bytes are in the lanes of `firsts`.
#[inline(always)]
pub fn exponents<S: Simd, const BYTES: bool>(s: S, firsts: S::Ints) -> S::Ints {
    let code = if BYTES {
        s.and(s.shift_right(firsts, 8), s.splat_int(EXPONENTS - 1))
    } else {
        let high = s.and(s.shift_right(firsts, 16 - 3), s.splat_int(7 << 3));
        s.or(s.and(firsts, s.splat_int(7)), high)
    };
    s.add_ints(code, s.splat_int(LEAST_EXPONENT))
}

/// Rounds each of `values` times `factor`.
#[inline(always)]
pub fn store_scaled<S: Simd>(s: S, values: &[f32], factor: S::Floats, out: &mut [i16]) {
    for (v, out) in out.chunks_mut(LANES).enumerate() {
        let mut shorts = [0; LANES];
        s.store_shorts(s.round(s.mul(s.load(&padded(values, v)), factor)), &mut shorts);
        store_first(shorts, out);
    }
}
