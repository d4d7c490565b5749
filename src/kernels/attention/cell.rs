//! How a cell holds one head's key or value: as 16-bit integers, ready to be multiplied.
//!
//! They share a scale, a power of two, so a cell's integers depend on that cell alone. Its exponent
//! takes the three lowest bits of the first two integers, and a cell is no larger than in F16.

use super::SHORTS;
use crate::kernels::Isa;
use crate::kernels::simd::{Fetch, Fold, LANES, Simd, padded, store_first, vectorize};

const LEAST_EXPONENT: i32 = -44;
const EXPONENTS: i32 = 1 << 6;
const CELLS_AHEAD: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Key,
    /// Its lowest four bits are dropped again, to leave a 32-bit sum room for the weights.
    Value,
}

impl Side {
    fn spare_bits(self) -> usize {
        match self {
            Side::Key => 0,
            Side::Value => 4,
        }
    }
}

/// Writes each of some heads to its cell.
pub fn encode<'a>(isa: Isa, side: Side, heads: impl Iterator<Item = (&'a [f32], &'a mut [i16])>) {
    let spare = side.spare_bits();
    vectorize!(isa, |s| for (head, out) in heads {
        let mut peak = s.splat(0.0);
        for v in 0..head.len().div_ceil(LANES) {
            peak = s.max(s.abs(s.load(&padded(head, v))), peak);
        }
        // The margin keeps the peak from rounding up to a power of two.
        let peak = s.lanes(s.fold(peak, Fold::Max))[0] * 1.001;
        let magnitude = (peak.to_bits() >> 23) as i32 - 126;
        let code = (magnitude - (15 - spare as i32) - LEAST_EXPONENT).clamp(0, EXPONENTS - 1);
        let factor = s.power_of_two(s.splat_int(-LEAST_EXPONENT - code));
        store_scaled(s, head, factor, spare, out);
        // Found anew: reading them back would wait for the cell's line to come from memory.
        let mut firsts = [0; LANES];
        store_scaled(s, head, factor, spare, &mut firsts);
        out[0] = firsts[0] & !7 | code as i16 & 7;
        out[1] = firsts[1] & !7 | code as i16 >> 3;
        // The rows of a step take neighbouring cells, as a rule.
        for line in (0..out.len()).step_by(SHORTS) {
            s.prefetch(
                out.as_ptr().wrapping_add(CELLS_AHEAD * out.len() + line).cast(),
                Fetch::Later,
            );
        }
    })
}

/// The exponents of the cells whose first two integers are in the lanes of `firsts`.
#[inline(always)]
pub fn exponents<S: Simd>(s: S, firsts: S::Ints) -> S::Ints {
    let low = s.and(firsts, s.splat_int(7));
    let high = s.and(s.shift_right(firsts, 16 - 3), s.splat_int(7 << 3));
    s.add_ints(s.or(low, high), s.splat_int(LEAST_EXPONENT))
}

/// Rounds each of `values` times `factor`, and shifts it left by some `bits`.
#[inline(always)]
pub fn store_scaled<S: Simd>(
    s: S,
    values: &[f32],
    factor: S::Floats,
    bits: usize,
    out: &mut [i16],
) {
    for (v, out) in out.chunks_mut(LANES).enumerate() {
        let mut shorts = [0; LANES];
        let rounded = s.round(s.mul(s.load(&padded(values, v)), factor));
        s.store_shorts(s.shift_left(rounded, bits), &mut shorts);
        store_first(shorts, out);
    }
}
