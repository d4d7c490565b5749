//! Quantized weights times int8 inputs.
//!
//! One block of a panel is unpacked into registers, and every token then passes over it, adding to
//! sums in the first-level cache. The weights thus stream by once, at an even pace, and unpacking
//! is shared by all tokens.

use super::cross::{self, CROSSED_WORDS};
use super::input::Block;
use super::unpack::{Packed, Unpack, WORDS, Zero};
use super::{BLOCK, PREFETCH, Span, Sums};
use crate::kernels::simd::{Fetch, Line, Simd, unroll};

/// Adds to `totals` the products of a panel with each token's `input`, laid out as
/// `[block][token]`. `partials` has as many sums, which are zero before and after.
#[inline(always)]
pub fn multiply<S: Simd, F: Unpack>(
    s: S,
    panel: &[Line],
    input: &[Block],
    totals: &mut [Sums],
    partials: &mut [Sums],
) {
    let (tokens, blocks) = (totals.len(), F::LAYOUT.span.columns() / BLOCK);
    let spans = panel.chunks_exact(F::LAYOUT.lines()).zip(input.chunks_exact(blocks * tokens));
    for (lines, input) in spans {
        let (mut excess, mut scales) = (Sums::default(), [[s.splat(0.0); 2]; 16]);
        // Unrolled, so that the compiler knows where each scale lies.
        unroll!(group in [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15] => {
            for v in 0..if group < blocks * F::GROUPS { 2 } else { 0 } {
                scales[group][v] = F::scale(Packed::new::<F>(s, lines, v), group);
            }
        });
        for block in 0..blocks {
            let share = lines.len().div_ceil(blocks);
            let ahead = lines.as_ptr().wrapping_add(block * share + PREFETCH);
            s.prefetch_lines(ahead, share, Fetch::Soon);
            let sums = if blocks == 1 { &mut *totals } else { &mut *partials };
            let (input, scales) =
                (&input[block * tokens..][..tokens], &scales[block * F::GROUPS..]);
            if S::REGISTERS >= 32 {
                let weights = Weights::<S, 2>::unpack::<F>(s, lines, block, 0, scales);
                weights.apply::<F>(input, sums, &mut excess);
            } else {
                for vector in 0..2 {
                    let weights = Weights::<S, 1>::unpack::<F>(s, lines, block, vector, scales);
                    weights.apply::<F>(input, sums, &mut excess);
                }
            }
        }
        if blocks > 1 {
            close_span::<S, F>(s, lines, input, partials, &excess, totals);
        }
    }
}

/// One block of weights, for `V` vectors of rows from the `first` on.
struct Weights<S: Simd, const V: usize> {
    s: S,
    first: usize,
    words: [[S::Ints; V]; WORDS],
    scales: [[S::Floats; V]; 2],
}

impl<S: Simd, const V: usize> Weights<S, V> {
    #[inline(always)]
    fn unpack<F: Unpack>(
        s: S,
        lines: &[Line],
        block: usize,
        first: usize,
        all_scales: &[[S::Floats; 2]],
    ) -> Self {
        let (mut words, mut scales) = ([[s.splat_int(0); V]; WORDS], [[s.splat(0.0); V]; 2]);
        for v in 0..V {
            let packed = Packed::new::<F>(s, lines, first + v);
            let weights = packed.weights::<F>(block);
            for word in 0..WORDS {
                words[word][v] = weights[word];
            }
            for group in 0..F::GROUPS {
                scales[group][v] = all_scales[group][first + v];
            }
        }
        Weights { s, first, words, scales }
    }

    /// Adds each token's product with these weights to its sums. What crossing adds to every
    /// token's sums alike goes to `excess` too.
    #[inline(always)]
    fn apply<F: Unpack>(mut self, input: &[Block], sums: &mut [Sums], excess: &mut Sums) {
        if F::CROSSED {
            let (s, own) = (self.s, cross::prepare(self.s, &mut self.words));
            for v in 0..V {
                let place = &mut excess.0[self.first + v];
                s.store(s.mul_add(s.convert(own[v]), self.scales[0][v], s.load(place)), place);
            }
        }
        // Enough independent chains of dot products to hide their latency, yet fit the registers.
        let step = if S::REGISTERS >= 32 { 4 / F::GROUPS } else { 2 };
        let (whole, rest) = input.split_at(input.len() - input.len() % step);
        let (whole_sums, rest_sums) = sums.split_at_mut(whole.len());
        for (input, sums) in whole.chunks_exact(step).zip(whole_sums.chunks_exact_mut(step)) {
            match step {
                4 => self.apply_to::<F, 4>(input, sums),
                _ => self.apply_to::<F, 2>(input, sums),
            }
        }
        match (rest, rest_sums) {
            ([_, _, _], sums @ [_, _, _]) => self.apply_to::<F, 3>(rest, sums),
            ([_, _], sums @ [_, _]) => self.apply_to::<F, 2>(rest, sums),
            ([_], sums @ [_]) => self.apply_to::<F, 1>(rest, sums),
            _ => {}
        }
    }

    #[inline(always)]
    fn apply_to<F: Unpack, const T: usize>(&self, input: &[Block], sums: &mut [Sums]) {
        let s = self.s;
        let mut dots = [[[s.splat_int(0); V]; T]; 2];
        unroll!(group in [0, 1] => if group < F::GROUPS {
            let mut words = group * WORDS / F::GROUPS..(group + 1) * WORDS / F::GROUPS;
            if F::CROSSED {
                cross::multiply(s, &mut dots[group], &self.words, input);
                words.start = CROSSED_WORDS;
            }
            let mut quants: [&[i32]; T] = [&[]; T];
            for t in 0..T {
                quants[t] = &input[t].words[words.clone()];
                if F::ZERO == Zero::Middle {
                    dots[group][t] = [s.splat_int(input[t].biases[group]); V];
                }
            }
            s.dot_bytes(&mut dots[group], &self.words[words], quants, F::BITS);
        });
        for t in 0..T {
            for v in 0..V {
                let place = &mut sums[t].0[self.first + v];
                let mut sum = s.load(place);
                for group in 0..F::GROUPS {
                    let scale = match F::LAYOUT.span {
                        Span::Block => s.mul(self.scales[group][v], s.splat(input[t].scale)),
                        _ => self.scales[group][v],
                    };
                    sum = s.mul_add(s.convert(dots[group][t][v]), scale, sum);
                }
                s.store(sum, place);
            }
        }
    }
}

/// Moves the partial sums of a [`Span::Super`] to the totals, less the weights' minimums.
#[inline(always)]
fn close_span<S: Simd, F: Unpack>(
    s: S,
    lines: &[Line],
    input: &[Block],
    partials: &mut [Sums],
    excess: &Sums,
    totals: &mut [Sums],
) {
    /// With the block two further on, each covers a quarter of the span.
    const PAIRS: [usize; 4] = [0, 1, 4, 5];
    let tokens = totals.len();
    let mut minimums = [[(s.splat_int(0), s.splat(0.0)); 2]; PAIRS.len()];
    let mut inputs: [&[Block]; PAIRS.len()] = [&[]; PAIRS.len()];
    for (i, block) in PAIRS.into_iter().enumerate() {
        inputs[i] = &input[block * tokens..][..tokens];
        for v in 0..2 {
            if F::ZERO == Zero::Minimum {
                minimums[i][v] = Packed::new::<F>(s, lines, v).minimums(block);
            }
        }
    }
    for t in 0..tokens {
        for v in 0..2 {
            let mut partial = s.load(&partials[t].0[v]);
            s.store(s.splat(0.0), &mut partials[t].0[v]);
            if F::CROSSED {
                partial = s.sub(partial, s.load(&excess.0[v]));
            }
            if F::ZERO == Zero::Minimum {
                let mut below = s.splat_int(0);
                for i in 0..PAIRS.len() {
                    let sums = s.splat_int(inputs[i][t].sum_pair);
                    below = s.dot_shorts(below, minimums[i][v].0, sums);
                }
                partial = s.mul_add(s.convert(below), minimums[0][v].1, partial);
            }
            let total = &mut totals[t].0[v];
            s.store(s.mul_add(partial, s.splat(inputs[0][t].scale), s.load(total)), total);
        }
    }
}
