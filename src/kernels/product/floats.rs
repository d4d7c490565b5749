//! 16-bit floating-point weights times inputs that are not rounded at all.
//!
//! A group of tokens keeps its sums in registers while it passes over a stretch of the panel. The
//! stretch stays in the first-level cache for the other groups.

use super::unpack::Widen;
use super::{PREFETCH, Sums};
use crate::kernels::simd::{Fetch, LANES, Line, Simd, padded};

/// Blocks of 16 columns in a stretch.
const STRETCH: usize = 8;

/// Adds to `totals` the products of a panel with each token's `input`, laid out as
/// `[block][token]`.
#[inline(always)]
pub fn multiply<S: Simd, F: Widen>(
    s: S,
    panel: &[Line],
    input: &[[f32; LANES]],
    totals: &mut [Sums],
) {
    let tokens = totals.len();
    let groups = tokens.div_ceil(if S::REGISTERS >= 32 { 12 } else { 6 });
    let stretches = panel.as_chunks().0.chunks(STRETCH).zip(input.chunks(STRETCH * tokens));
    for (weights, input) in stretches {
        let ahead = weights.as_ptr().cast::<Line>().wrapping_add(PREFETCH).cast();
        // The groups share the fetching, so that it goes at an even pace.
        let mut pass = Pass { weights, input, tokens, ahead, pace: size_of::<Line>() / groups };
        for group in 0..groups {
            let first = tokens * group / groups;
            let sums = &mut totals[first..tokens * (group + 1) / groups];
            macro_rules! by_count {
                ($($count:literal)*) => {
                    match sums.len() {
                        $($count if S::REGISTERS >= 32 => pass.run::<S, F, $count, 2>(s, first, 0, sums),
                        $count if $count <= 6 => for vector in 0..2 {
                            pass.run::<S, F, $count, 1>(s, first, vector, sums);
                        },)*
                        _ => unreachable!("a group fits the registers"),
                    }
                };
            }
            by_count!(1 2 3 4 5 6 7 8 9 10 11 12);
        }
    }
}

/// Turns up to a panel's `rows` into columns. An image encoder's weights are packed anew for each
/// product, so this must be quick.
#[inline(always)]
pub fn pack<S: Simd>(s: S, rows: &[u8], row_bytes: usize, panel: &mut [Line]) {
    for (vector, rows) in rows.chunks(LANES * row_bytes).enumerate() {
        for (index, columns) in panel.chunks_mut(2 * LANES).enumerate() {
            let next = rows.as_ptr_range().end.cast::<Line>().wrapping_add(index * LANES);
            s.prefetch_lines(next, LANES, Fetch::Later);
            let mut pairs = [s.splat_int(0); LANES];
            for (pair, row) in pairs.iter_mut().zip(rows.chunks_exact(row_bytes)) {
                *pair = s.load_bytes(&padded(row, index));
            }
            s.transpose(&mut pairs);
            let columns: &mut [[[[i16; LANES]; 2]; 2]] = bytemuck::cast_slice_mut(columns);
            for ([even, odd], pair) in columns.iter_mut().zip(pairs) {
                s.store_shorts(s.shift_right_signed(s.shift_left(pair, 16), 16), &mut even[vector]);
                s.store_shorts(s.shift_right_signed(pair, 16), &mut odd[vector]);
            }
        }
    }
}

struct Pass<'a> {
    weights: &'a [[Line; LANES]],
    input: &'a [[f32; LANES]],
    tokens: usize,
    ahead: *const u8,
    /// The bytes to fetch for each line that is read.
    pace: usize,
}

impl Pass<'_> {
    /// For `T` tokens from the `first` on, and `V` vectors of rows from `vector` on.
    #[inline(always)]
    fn run<S: Simd, F: Widen, const T: usize, const V: usize>(
        &mut self,
        s: S,
        first: usize,
        vector: usize,
        sums: &mut [Sums],
    ) {
        let mut held = [[s.splat(0.0); V]; T];
        for t in 0..T {
            for v in 0..V {
                held[t][v] = s.load(&sums[t].0[vector + v]);
            }
        }
        for (block, weights) in self.weights.iter().enumerate() {
            let input = &self.input[block * self.tokens + first..][..T];
            for column in 0..LANES {
                s.prefetch(self.ahead, Fetch::Soon);
                self.ahead = self.ahead.wrapping_add(self.pace * V / 2);
                let mut wide = [s.splat(0.0); V];
                for v in 0..V {
                    wide[v] = F::widen(s, &weights[column], vector + v);
                }
                for t in 0..T {
                    for v in 0..V {
                        held[t][v] = s.mul_add(wide[v], s.splat(input[t][column]), held[t][v]);
                    }
                }
            }
        }
        for t in 0..T {
            for v in 0..V {
                s.store(held[t][v], &mut sums[t].0[vector + v]);
            }
        }
    }
}
