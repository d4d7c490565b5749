//! The running softmax: what a query has gathered from the pages so far.
//!
//! A page's part depends on that page alone, and parts are added in the order of their positions.
//! So it makes no difference whether a part is added at once, or is kept and added later.

use super::SHORTS;
use crate::kernels::simd::{Fold, LANES, Line, Simd, store_first};
use std::f32::consts::LOG2_E;

/// The exponent of sums that have nothing in them.
const EMPTY: f32 = -1e9;

/// Numbered slots, each with the sums of one query. Their lines hold floats.
#[derive(Default)]
pub struct Sums {
    /// The whole number whose power of two a slot's total and values are relative to.
    pub exponents: Vec<f32>,
    /// The sum of the weights, lane by lane.
    pub totals: Vec<Line>,
    /// The weighted sum of the values, in the order that they have in a page.
    values: Vec<Line>,
    vectors: usize,
}

impl Sums {
    /// Leaves no slots. The next are for values of this `size`.
    pub fn clear(&mut self, size: usize) {
        self.exponents.clear();
        self.totals.clear();
        self.values.clear();
        self.vectors = 2 * size.div_ceil(SHORTS);
    }

    /// Adds `count` empty slots, and returns the first.
    pub fn grow(&mut self, count: usize) -> usize {
        let first = self.exponents.len();
        self.exponents.resize(first + count, EMPTY);
        self.totals.resize(first + count, Line::default());
        self.values.resize((first + count) * self.vectors, Line::default());
        first
    }

    /// Of one slot's values.
    pub fn vectors(&self) -> usize {
        self.vectors
    }

    #[inline(always)]
    pub fn values(&mut self, slot: usize) -> &mut [Line] {
        &mut self.values[slot * self.vectors..][..self.vectors]
    }

    /// Gives an empty slot a weight with this `score`, and no value.
    #[inline(always)]
    pub fn sink<S: Simd>(&mut self, s: S, slot: usize, score: f32) {
        let x = (score * LOG2_E).max(EMPTY);
        self.exponents[slot] = x.round();
        let weight = s.select(1, s.exp2(s.splat(x - x.round())), s.splat(0.0));
        s.store_line(s.bits(weight), &mut self.totals[slot]);
    }

    /// Adds a page's `part` to a `sum`, each times its factor from [`rescale`].
    #[inline(always)]
    pub fn add<S: Simd>(s: S, sum: &mut Line, part: S::Floats, [old, new]: [f32; 2]) {
        let kept = s.mul(s.floats(s.load_line(sum)), s.splat(old));
        s.store_line(s.bits(s.mul_add(part, s.splat(new), kept)), sum);
    }

    /// Adds to a slot the part that `parts` has kept in its slot `from`.
    #[inline(always)]
    pub fn absorb<S: Simd>(&mut self, s: S, slot: usize, parts: &Sums, from: usize) {
        let (greater, [old, new]) =
            rescale(s, [s.splat(self.exponents[slot]), s.splat(parts.exponents[from])]);
        let factors = [old[0], new[0]];
        self.exponents[slot] = greater[0];
        Sums::add(s, &mut self.totals[slot], s.floats(s.load_line(&parts.totals[from])), factors);
        for (sum, part) in self.values(slot).iter_mut().zip(&parts.values[from * parts.vectors..]) {
            Sums::add(s, sum, s.floats(s.load_line(part)), factors);
        }
    }

    /// Writes a slot's result, which is zero if it has seen no cell.
    #[inline(always)]
    pub fn finish<S: Simd>(&self, s: S, slot: usize, out: &mut [f32]) {
        let total = s.fold(s.floats(s.load_line(&self.totals[slot])), Fold::Sum);
        let inverse = s.div(s.splat(1.0), s.max(s.splat(f32::MIN_POSITIVE), total));
        let sums = self.values[slot * self.vectors..].as_chunks::<2>().0;
        for (sums, out) in sums.iter().zip(out.chunks_mut(SHORTS)) {
            let even = s.lanes(s.mul(s.floats(s.load_line(&sums[0])), inverse));
            let odd = s.lanes(s.mul(s.floats(s.load_line(&sums[1])), inverse));
            let mut pairs = [[0.0; 2]; LANES];
            for i in 0..LANES {
                pairs[i] = [even[i], odd[i]];
            }
            store_first::<_, SHORTS>(bytemuck::cast(pairs), out);
        }
    }
}

/// In each lane, the greater of two exponents, and the factor that brings each sum to it.
#[inline(always)]
pub fn rescale<S: Simd>(s: S, exponents: [S::Floats; 2]) -> ([f32; LANES], [[f32; LANES]; 2]) {
    let greater = s.max(exponents[0], exponents[1]);
    let mut factors = [[0.0; LANES]; 2];
    for i in 0..2 {
        let behind = s.max(s.sub(exponents[i], greater), s.splat(-127.0));
        s.store(s.power_of_two(s.round(behind)), &mut factors[i]);
    }
    (s.lanes(greater), factors)
}
