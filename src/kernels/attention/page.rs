//! One page of one KV head, laid out for products.

use super::cell::{Precision, exponents};
use super::source::{Prefetcher, Source};
use super::{PAGE, SHORTS, Shape};
use crate::kernels::Isa;
use crate::kernels::simd::{LANES, Line, Simd, unroll, vectorize};
use bytemuck::Zeroable;
use std::ops::Range;

/// Vectors across a page's cells, and across a strip of its values.
pub const VECTORS: usize = PAGE / LANES;
/// Cells that are loaded together.
const HALF: usize = PAGE / 2;

/// A value's lowest bits are rounded off, to leave a 32-bit sum room for the weights.
const SPARE_BITS: i32 = 4;

/// 64 lanes of 32 bits. In a page, each holds two 16-bit numbers that a product adds up.
pub type Wide = [Line; VECTORS];

#[derive(Default)]
pub struct Page {
    /// Pairs of elements, by cell.
    pub keys: Vec<Wide>,
    /// For each strip of 64 elements: pairs of cells, by element. Of each line of a cell, the even
    /// elements come first.
    pub values: Vec<[Wide; HALF]>,
    /// Of one value.
    value_lines: usize,
    pub key_scales: [[f32; LANES]; VECTORS],
    /// The base-2 logarithm of each value's scale.
    pub value_exponents: [[f32; LANES]; VECTORS],
    /// The inverse of each value's scale.
    pub value_factors: [[f32; LANES]; VECTORS],
}

impl Page {
    pub fn resize(&mut self, shape: Shape) {
        self.keys.resize(shape.key_size.div_ceil(SHORTS) * LANES, Zeroable::zeroed());
        self.value_lines = shape.value_size.div_ceil(SHORTS);
        self.values.resize(self.value_lines.div_ceil(2), Zeroable::zeroed());
    }

    /// Reads the halves of a page that some row sees, and prefetches half of the `next`.
    #[inline]
    pub fn load<'a>(
        &mut self,
        isa: Isa,
        [keys, values]: &[Source; 2],
        seen: &Range<usize>,
        next: Prefetcher<'a>,
    ) -> Prefetcher<'a> {
        vectorize!(isa, |s| {
            let mut next = next;
            for half in seen.start / HALF..seen.end.div_ceil(HALF) {
                match keys.format.precision {
                    Precision::Shorts => self.load_keys::<_, false>(s, keys, half, &mut next),
                    Precision::Bytes => self.load_keys::<_, true>(s, keys, half, &mut next),
                }
                match values.format.precision {
                    Precision::Shorts => self.load_values::<_, false>(s, values, half, &mut next),
                    Precision::Bytes => self.load_values::<_, true>(s, values, half, &mut next),
                }
            }
            next
        })
    }

    #[inline(always)]
    fn load_keys<S: Simd, const BYTES: bool>(
        &mut self,
        s: S,
        source: &Source,
        half: usize,
        next: &mut Prefetcher,
    ) {
        // By measurement. Longer heads leave their products more time to fetch the rest.
        let steps = if source.format.size > 2 * SHORTS { 4 } else { 5 };
        for vector in 2 * half..2 * half + 2 {
            let (cells, mut firsts) =
                (&source.cells.as_chunks::<LANES>().0[vector], Line::default());
            for (line, pairs) in self.keys.as_chunks_mut::<LANES>().0.iter_mut().enumerate() {
                let (source, mut words) = (source.skip::<BYTES>(line), [s.splat_int(0); LANES]);
                unroll!(i in [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15] => {
                    (words[i], firsts.0[i]) = source.load::<_, BYTES>(s, cells[i])
                });
                (0..steps).for_each(|_| next.step(s));
                s.transpose(&mut words);
                for pair in 0..LANES {
                    s.store_line(words[pair], &mut pairs[pair][vector]);
                }
            }
            // Every block has the exponent, but only the first two of the shorts do.
            let firsts = if BYTES { &firsts } else { &self.keys[0][vector] };
            let exponents = exponents::<_, BYTES>(s, s.load_line(firsts));
            s.store(s.power_of_two(exponents), &mut self.key_scales[vector]);
        }
    }

    #[inline(always)]
    fn load_values<S: Simd, const BYTES: bool>(
        &mut self,
        s: S,
        source: &Source,
        half: usize,
        next: &mut Prefetcher,
    ) {
        let (cells, mut firsts) = (&source.cells.as_chunks::<HALF>().0[half], [Line::default(); 2]);
        for line in 0..self.value_lines {
            let source = source.skip::<BYTES>(line);
            let pairs = &mut self.values[line / 2].as_chunks_mut::<LANES>().0[half];
            for i in 0..LANES {
                if i % 2 == 0 {
                    next.step(s);
                }
                let (a, first_of_a) = source.load::<_, BYTES>(s, cells[i]);
                let (b, first_of_b) = source.load::<_, BYTES>(s, cells[LANES + i]);
                if line == 0 {
                    (firsts[0].0[i], firsts[1].0[i]) = (first_of_a, first_of_b);
                }
                let (a, b) = (s.round_nibbles(a), s.round_nibbles(b));
                let odd = s.pair_shorts(s.shift_right(a, 16), s.shift_right(b, 16));
                s.store_line(s.pair_shorts(a, b), &mut pairs[i][line % 2 * 2]);
                s.store_line(odd, &mut pairs[i][line % 2 * 2 + 1]);
            }
        }
        for part in 0..2 {
            let exponents = exponents::<_, BYTES>(s, s.load_line(&firsts[part]));
            let exponents = s.add_ints(exponents, s.splat_int(SPARE_BITS));
            let inverses = s.power_of_two(s.sub_ints(s.splat_int(0), exponents));
            s.store(s.convert(exponents), &mut self.value_exponents[2 * half + part]);
            s.store(inverses, &mut self.value_factors[2 * half + part]);
        }
    }
}
