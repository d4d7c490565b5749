//! One page of one KV head, laid out for products.

use super::PAGE;
use super::cell::exponents;
use super::source::{Prefetcher, Source};
use crate::kernels::Isa;
use crate::kernels::simd::{LANES, Line, Simd, unroll, vectorize};
use bytemuck::Zeroable;

/// Vectors across a page's cells, and across a strip of its values.
pub const VECTORS: usize = PAGE / LANES;
/// Cells that are loaded together.
const HALF: usize = PAGE / 2;

/// 64 lanes of 32 bits. In a page, each holds two 16-bit numbers that a product adds up.
pub type Wide = [Line; VECTORS];

#[derive(Default)]
pub struct Page {
    /// Pairs of elements, by cell.
    pub keys: Vec<Wide>,
    /// For each strip of 64 elements: pairs of cells, by element. Of each line of a cell, the even
    /// elements come first.
    pub values: Vec<[Wide; HALF]>,
    pub key_scales: [[f32; LANES]; VECTORS],
    /// The base-2 logarithm of each value's scale.
    pub value_exponents: [[f32; LANES]; VECTORS],
    /// The inverse of each value's scale.
    pub value_factors: [[f32; LANES]; VECTORS],
}

impl Page {
    /// For heads of so many `lines`.
    pub fn resize(&mut self, lines: usize) {
        self.keys.resize(lines * LANES, Zeroable::zeroed());
        self.values.resize(lines.div_ceil(2), Zeroable::zeroed());
    }

    /// Reads the halves of a page that some row sees, and prefetches half of the `next`.
    pub fn load<'a>(&mut self, isa: Isa, source: &Source, next: Prefetcher<'a>) -> Prefetcher<'a> {
        vectorize!(isa, |s| {
            let mut next = next;
            for half in source.seen.start / HALF..source.seen.end.div_ceil(HALF) {
                self.load_keys(s, source, half, &mut next);
                self.load_values(s, source, half, &mut next);
            }
            next
        })
    }

    #[inline(always)]
    fn load_keys<S: Simd>(&mut self, s: S, source: &Source, half: usize, next: &mut Prefetcher) {
        for vector in 2 * half..2 * half + 2 {
            let cells = &source.cells.as_chunks::<LANES>().0[vector];
            for (line, pairs) in self.keys.as_chunks_mut::<LANES>().0.iter_mut().enumerate() {
                let (keys, mut words) = (&source.keys[line..], [s.splat_int(0); LANES]);
                unroll!(i in [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15] => {
                    words[i] = s.load_shorts(&keys[cells[i] as usize * source.lines])
                });
                (0..5).for_each(|_| next.step(s));
                s.transpose(&mut words);
                for pair in 0..LANES {
                    s.store_line(words[pair], &mut pairs[pair][vector]);
                }
            }
            let exponents = exponents(s, s.load_line(&self.keys[0][vector]));
            s.store(s.power_of_two(exponents), &mut self.key_scales[vector]);
        }
    }

    #[inline(always)]
    fn load_values<S: Simd>(&mut self, s: S, source: &Source, half: usize, next: &mut Prefetcher) {
        let (cells, mut firsts) = (&source.cells.as_chunks::<HALF>().0[half], [Line::default(); 2]);
        for line in 0..source.lines {
            let values = &source.values[line..];
            let pairs = &mut self.values[line / 2].as_chunks_mut::<LANES>().0[half];
            for i in 0..LANES {
                if i % 2 == 0 {
                    next.step(s);
                }
                let [a, b] = [i, LANES + i].map(|i| &values[cells[i] as usize * source.lines]);
                if line == 0 {
                    firsts[0].0[i] = bytemuck::cast([a[0], a[1]]);
                    firsts[1].0[i] = bytemuck::cast([b[0], b[1]]);
                }
                let (a, b) = (s.drop_nibbles(s.load_shorts(a)), s.drop_nibbles(s.load_shorts(b)));
                let odd = s.pair_shorts(s.shift_right(a, 16), s.shift_right(b, 16));
                s.store_line(s.pair_shorts(a, b), &mut pairs[i][line % 2 * 2]);
                s.store_line(odd, &mut pairs[i][line % 2 * 2 + 1]);
            }
        }
        for part in 0..2 {
            let exponents = exponents(s, s.load_line(&firsts[part]));
            let inverses = s.power_of_two(s.sub_ints(s.splat_int(0), exponents));
            s.store(s.convert(exponents), &mut self.value_exponents[2 * half + part]);
            s.store(inverses, &mut self.value_factors[2 * half + part]);
        }
    }
}
