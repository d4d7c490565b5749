//! Floating-point weights times floating-point inputs.
//!
//! A group of tokens keeps its sums in registers while it passes over a stretch of the panel. The
//! stretch stays in the first-level cache for the other groups.

use super::widen::Widen;
use super::{PREFETCH, Span, Sums};
use crate::kernels::simd::{Fetch, Line, Simd, unroll};

/// Lines in a stretch.
const STRETCH: usize = 128;

/// Adds to `totals` the products of a panel with each token's `input`, laid out as
/// `[block][token]`.
#[inline(always)]
pub fn multiply<S: Simd, F: Widen>(s: S, panel: &[Line], input: &[i32], totals: &mut [Sums]) {
    // Asked once here, the compiler knows the answer in the loops. Asked there, it spills the sums.
    if F::LAYOUT.span == Span::Bfloats && s.multiplies_bf16() {
        return by_stretches::<S, F>(s, panel, input, totals);
    }
    by_stretches::<S, F>(s, panel, input, totals);
}

#[inline(always)]
fn by_stretches<S: Simd, F: Widen>(s: S, panel: &[Line], input: &[i32], totals: &mut [Sums]) {
    let tokens = totals.len();
    let groups = tokens.div_ceil(if S::REGISTERS >= 32 { 12 } else { 6 });
    let (lines, words) = (F::LAYOUT.lines(), F::LAYOUT.span.float_words());
    let stretches = panel.chunks(STRETCH).zip(input.chunks(STRETCH / lines * tokens * words));
    for (weights, input) in stretches {
        let ahead = weights.as_ptr().wrapping_add(PREFETCH).cast();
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

struct Pass<'a> {
    weights: &'a [Line],
    input: &'a [i32],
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
        let (lines, words) = (F::LAYOUT.lines(), F::LAYOUT.span.float_words());
        for (index, unit) in self.weights.chunks_exact(lines).enumerate() {
            let input = &self.input[(index * self.tokens + first) * words..][..T * words];
            // In pairs, since two columns may share their lines.
            for pair in 0..words / 2 {
                unroll!(word in [2 * pair, 2 * pair + 1] => {
                    for _ in 0..lines / words {
                        s.prefetch(self.ahead, Fetch::Soon);
                        self.ahead = self.ahead.wrapping_add(self.pace * V / 2);
                    }
                    let mut weights = [s.splat_int(0); V];
                    for v in 0..V {
                        weights[v] = F::operand(s, unit, word, vector + v);
                    }
                    for t in 0..T {
                        let input = s.splat_int(input[t * words + word]);
                        for v in 0..V {
                            held[t][v] = F::mul_add(s, weights[v], input, held[t][v]);
                        }
                    }
                });
            }
        }
        for t in 0..T {
            for v in 0..V {
                s.store(held[t][v], &mut sums[t].0[vector + v]);
            }
        }
    }
}
