//! One page of one KV head, turned into 16-bit integers and laid out for products.

use super::prefetch::Prefetcher;
use super::{Cache, PAGE, STRIP, Strip};
use crate::kernels::simd::{Fold, LANES, Line, Simd};
use bytemuck::Zeroable;

/// A key's greatest element lies just below 2 to this power.
const KEY_BITS: i32 = 15;
/// The same for a value. The rest of a 32-bit sum is left to the weights.
const VALUE_BITS: i32 = 11;

/// Vectors across a page's cells, and across a strip's values.
pub const VECTORS: usize = PAGE / LANES;
/// Pairs of 16-bit numbers along the side that a product adds up.
pub const PAIRS: usize = STRIP / 2;

/// 64 by 64 numbers: for each pair along one side, a lane for each of the other.
pub type Square = [[Line; VECTORS]; PAIRS];

/// One strip of 16 cells.
type Gathered = [[Line; 2]; LANES];

/// Scales are powers of two, one for each cell, so a cell's integers depend on that cell alone.
#[derive(Default)]
pub struct Page {
    /// For each strip: pairs of elements, by cell.
    pub keys: Vec<Square>,
    /// For each strip: pairs of cells, by element.
    pub values: Vec<Square>,
    pub key_scales: [[f32; LANES]; VECTORS],
    /// The base-2 logarithm of each value's scale.
    pub value_exponents: [[f32; LANES]; VECTORS],
    /// The inverse of each value's scale.
    pub value_factors: [[f32; LANES]; VECTORS],
    /// Half a page, side by side. In the pool its cells lie at strides that share few cache sets.
    gathered: [Vec<Gathered>; 2],
}

/// Rounds `x * factor` into the low 16 bits of each lane.
#[inline(always)]
pub fn to_shorts<S: Simd>(s: S, x: S::Floats, factor: S::Floats) -> S::Ints {
    // Beside this number a float has no bits left for a fraction.
    const ROUNDER: f32 = (3 << 22) as f32;
    s.bits(s.mul_add(x, factor, s.splat(ROUNDER)))
}

impl Page {
    pub fn resize(&mut self, strips: usize) {
        self.keys.resize(strips, Zeroable::zeroed());
        self.values.resize(strips, Zeroable::zeroed());
        self.gathered.iter_mut().for_each(|gathered| gathered.resize(strips, Zeroable::zeroed()));
    }

    /// Reads one half of a page. `cells` has the index in `cache` of each cell's first strip.
    /// Fetches as much `ahead` as it reads, at an even pace.
    #[inline(always)]
    pub fn load_half<S: Simd>(
        &mut self,
        s: S,
        cache: Cache,
        cells: &[[usize; LANES]; 2],
        half: usize,
        ahead: &mut Prefetcher,
    ) {
        let (mut key_factors, vectors) = ([[0.0; LANES]; 2], [2 * half, 2 * half + 1]);
        for i in 0..2 {
            let exponents = gather(s, cache.keys, &cells[i], &mut self.gathered[i], KEY_BITS);
            s.store(s.power_of_two(exponents), &mut self.key_scales[vectors[i]]);
            s.store(inverse_scales(s, exponents), &mut key_factors[i]);
        }
        for i in 0..2 {
            for (keys, square) in self.gathered[i].iter().zip(&mut self.keys) {
                for (part, pairs) in square.as_chunks_mut::<LANES>().0.iter_mut().enumerate() {
                    (0..LANES / 4).for_each(|_| ahead.step(s));
                    let mut words = [s.splat_int(0); LANES];
                    for cell in 0..LANES {
                        let (key, factor) = (halves(&keys[cell]), s.splat(key_factors[i][cell]));
                        let low = to_shorts(s, s.load_halves(&key[2 * part]), factor);
                        let high = to_shorts(s, s.load_halves(&key[2 * part + 1]), factor);
                        words[cell] = s.pair_shorts(low, high);
                    }
                    s.transpose(&mut words);
                    for pair in 0..LANES {
                        s.store_line(words[pair], &mut pairs[pair][vectors[i]]);
                    }
                }
            }
        }

        for i in 0..2 {
            let exponents = gather(s, cache.values, &cells[i], &mut self.gathered[i], VALUE_BITS);
            s.store(s.convert(exponents), &mut self.value_exponents[vectors[i]]);
            s.store(inverse_scales(s, exponents), &mut self.value_factors[vectors[i]]);
        }
        let factors = &self.value_factors[vectors[0]..][..2];
        let strips = self.gathered[0].iter().zip(&self.gathered[1]);
        for ((low, high), square) in strips.zip(&mut self.values) {
            for (cell, lines) in square[half * LANES..][..LANES].iter_mut().enumerate() {
                ahead.step(s);
                let (low, high) = (halves(&low[cell]), halves(&high[cell]));
                for v in 0..VECTORS {
                    let low = to_shorts(s, s.load_halves(&low[v]), s.splat(factors[0][cell]));
                    let high = to_shorts(s, s.load_halves(&high[v]), s.splat(factors[1][cell]));
                    s.store_line(s.pair_shorts(low, high), &mut lines[v]);
                }
            }
        }
    }
}

#[inline(always)]
fn halves(lines: &[Line; 2]) -> &Strip {
    bytemuck::cast_ref(lines)
}

/// Copies 16 cells out of the pool. Returns, for each, the power of two by which its elements
/// shrink to `bits` bits.
#[inline(always)]
fn gather<S: Simd>(
    s: S,
    pool: &[Strip],
    cells: &[usize; LANES],
    gathered: &mut [Gathered],
    bits: i32,
) -> S::Ints {
    let mut peaks = s.splat_int(0);
    for (strip, gathered) in gathered.iter_mut().enumerate() {
        // Without their signs, halves compare as integers do.
        let mut magnitudes = [s.splat_int(0); LANES];
        for cell in 0..LANES {
            let bytes: &[[u8; 4 * LANES]; 2] = bytemuck::cast_ref(&pool[cells[cell] + strip]);
            for i in 0..2 {
                let line = s.load_bytes(&bytes[i]);
                s.store_line(line, &mut gathered[cell][i]);
                magnitudes[cell] =
                    s.max_shorts(magnitudes[cell], s.and(line, s.splat_int(0x7FFF_7FFF)));
            }
        }
        peaks = s.max_shorts(peaks, s.fold_each(magnitudes, Fold::ShortMax));
    }
    let biased_exponents = s.shift_right(s.max_shorts(peaks, s.shift_left(peaks, 16)), 26);
    // A half is less than 2 to the power of its biased exponent minus 14.
    s.sub_ints(biased_exponents, s.splat_int(14 + bits))
}

#[inline(always)]
fn inverse_scales<S: Simd>(s: S, exponents: S::Ints) -> S::Floats {
    s.power_of_two(s.sub_ints(s.splat_int(0), exponents))
}
