//! One page of one KV head, turned into 16-bit integers and laid out for products.

use super::{Cache, PAGE, STRIP, Strip};
use crate::kernels::simd::{Fold, LANES, Line, Simd};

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
        self.keys.resize(strips, bytemuck::Zeroable::zeroed());
        self.values.resize(strips, bytemuck::Zeroable::zeroed());
    }

    /// Reads the half of a page that begins at `first`. `heads` has the index in `cache` of each
    /// cell's first strip. Calls `tick` once for each cell, at an even pace.
    #[inline(always)]
    pub fn load_half<S: Simd>(
        &mut self,
        s: S,
        cache: Cache,
        heads: &[[usize; LANES]; 2],
        half: usize,
        ahead: &mut impl Tick,
    ) {
        let strips = self.keys.len();
        for (vector, heads) in (2 * half..).zip(heads) {
            let exponents = scale_exponents(s, cache.keys, heads, strips, KEY_BITS, ahead);
            s.store(s.power_of_two(exponents), &mut self.key_scales[vector]);
            let factors = s.lanes(inverse_scales(s, exponents));
            for (strip, square) in self.keys.iter_mut().enumerate() {
                for (part, pairs) in square.as_chunks_mut::<LANES>().0.iter_mut().enumerate() {
                    let mut words = [s.splat_int(0); LANES];
                    for cell in 0..LANES {
                        let (key, factor) =
                            (&cache.keys[heads[cell] + strip], s.splat(factors[cell]));
                        let low = to_shorts(s, s.load_halves(&key[2 * part]), factor);
                        let high = to_shorts(s, s.load_halves(&key[2 * part + 1]), factor);
                        words[cell] = s.pair_shorts(low, high);
                    }
                    s.transpose(&mut words);
                    for pair in 0..LANES {
                        s.store_line(words[pair], &mut pairs[pair][vector]);
                    }
                }
            }

            let exponents = scale_exponents(s, cache.values, heads, strips, VALUE_BITS, ahead);
            s.store(s.convert(exponents), &mut self.value_exponents[vector]);
            s.store(inverse_scales(s, exponents), &mut self.value_factors[vector]);
        }

        let factors = &self.value_factors[2 * half..][..2];
        for (strip, square) in self.values.iter_mut().enumerate() {
            for (cell, lines) in square[half * LANES..][..LANES].iter_mut().enumerate() {
                let low = &cache.values[heads[0][cell] + strip];
                let high = &cache.values[heads[1][cell] + strip];
                for v in 0..VECTORS {
                    let low = to_shorts(s, s.load_halves(&low[v]), s.splat(factors[0][cell]));
                    let high = to_shorts(s, s.load_halves(&high[v]), s.splat(factors[1][cell]));
                    s.store_line(s.pair_shorts(low, high), &mut lines[v]);
                }
            }
        }
    }
}

pub trait Tick {
    fn tick<S: Simd>(&mut self, s: S);
}

/// For each of 16 cells, the power of two by which its elements shrink to `bits` bits.
#[inline(always)]
fn scale_exponents<S: Simd>(
    s: S,
    cache: &[Strip],
    heads: &[usize; LANES],
    strips: usize,
    bits: i32,
    ahead: &mut impl Tick,
) -> S::Ints {
    // Without their signs, halves compare as integers do.
    let mut peaks = [s.splat_int(0); LANES];
    for strip in 0..strips {
        for cell in 0..LANES {
            ahead.tick(s);
            let bytes: &[[u8; 4 * LANES]; 2] = bytemuck::cast_ref(&cache[heads[cell] + strip]);
            for bytes in bytes {
                let magnitudes = s.and(s.load_bytes(bytes), s.splat_int(0x7FFF_7FFF));
                peaks[cell] = s.max_shorts(peaks[cell], magnitudes);
            }
        }
    }
    let peaks = s.fold_each(peaks, Fold::ShortMax);
    let biased_exponents = s.shift_right(s.max_shorts(peaks, s.shift_left(peaks, 16)), 26);
    // A half is less than 2 to the power of its biased exponent minus 14.
    s.sub_ints(biased_exponents, s.splat_int(14 + bits))
}

#[inline(always)]
fn inverse_scales<S: Simd>(s: S, exponents: S::Ints) -> S::Floats {
    s.power_of_two(s.sub_ints(s.splat_int(0), exponents))
}
