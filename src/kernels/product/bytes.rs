//! Quantized weights times int8 inputs.
//!
//! One block of a panel is unpacked into registers, and every token then passes over it, adding to
//! sums in the first-level cache. The weights thus stream by once, at an even pace, and unpacking
//! is shared by all tokens.

use super::cross::{self, CROSSED_WORDS};
use super::input::{Block, HALF_SUM_FACTOR};
use super::unpack::{Packed, Scaling, Unpack, WORDS, Zero};
use super::{BLOCK, PREFETCH, Span, Sums};
use crate::kernels::simd::{Fetch, Line, Simd, unroll};

/// What a signed weight is raised by after [`Scaling::Folded`].
const FOLDED_ZERO: i32 = 128;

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
    let (tokens, blocks) = (totals.len(), F::LAYOUT.columns / BLOCK);
    let is_long = F::LAYOUT.span == Span::Super;
    let units = panel.chunks_exact(F::LAYOUT.lines()).zip(input.chunks_exact(blocks * tokens));
    for (lines, input) in units {
        let (mut excess, scales) = (Sums::default(), scales::<S, F>(s, lines));
        for block in 0..blocks {
            let ahead = prefetch::<S, F>(s, lines, block, if paces::<S, F>() { tokens } else { 0 });
            let sums = if is_long { &mut *partials } else { &mut *totals };
            let (input, scales) = (&input[block * tokens..][..tokens], &scales);
            if S::REGISTERS >= 32 {
                let weights = Weights::<S, 2>::unpack::<F>(s, lines, block, 0, scales);
                weights.apply::<F>(input, sums, &mut excess, ahead);
            } else {
                for vector in 0..2 {
                    let weights = Weights::<S, 1>::unpack::<F>(s, lines, block, vector, scales);
                    weights.apply::<F>(input, sums, &mut excess, ahead);
                }
            }
        }
        if is_long {
            close_span::<S, F>(s, lines, input, partials, &excess, totals);
        }
    }
}

/// The scale or the factors of each block in a unit.
#[inline(always)]
pub fn scales<S: Simd, F: Unpack>(s: S, lines: &[Line]) -> [[S::Ints; 2]; 8] {
    let (mut scales, blocks) = ([[s.splat_int(0); 2]; 8], F::LAYOUT.columns / BLOCK);
    // Unrolled, so that the compiler knows where each scale lies.
    unroll!(block in [0, 1, 2, 3, 4, 5, 6, 7] => for v in 0..if block < blocks { 2 } else { 0 } {
        let packed = Packed::new::<F>(s, lines, v);
        scales[block][v] = match F::SCALING {
            Scaling::Float => s.bits(F::scale(packed, block)),
            _ => F::factors(packed, block),
        };
    });
    scales
}

/// Whether each token fetches a line as it passes. Where unpacking is long, a whole share on top of
/// it would leave the multipliers idle.
const fn paces<S: Simd, F: Unpack>() -> bool {
    S::REGISTERS >= 32 && matches!(F::LAYOUT.span, Span::Super) && F::BITS > 4
}

/// Fetches one block's share of the weights that lie ahead, but for the last lines, which are
/// `left` to the caller. Returns the first of those.
#[inline(always)]
pub fn prefetch<S: Simd, F: Unpack>(
    s: S,
    lines: &[Line],
    block: usize,
    left: usize,
) -> *const Line {
    let share = lines.len().div_ceil(F::LAYOUT.columns / BLOCK);
    let (first, count) =
        (lines.as_ptr().wrapping_add(block * share + PREFETCH), share.saturating_sub(left));
    if count > 0 {
        s.prefetch_lines(first, count, Fetch::Soon);
    }
    first.wrapping_add(count)
}

/// The unpacked weight that stands for zero, if a [bias](Block::bias) takes that out.
pub const fn zero_point<F: Unpack>() -> i32 {
    match (F::ZERO, F::SCALING) {
        (Zero::Level(zero), Scaling::Float) => zero,
        (Zero::Level(_), Scaling::Folded) => FOLDED_ZERO,
        _ => 0,
    }
}

/// Tokens to take at a time: enough independent chains of dot products to hide their latency, yet
/// few enough to fit the registers.
const fn group_size<S: Simd, F: Unpack>() -> usize {
    match (S::REGISTERS >= 32, F::SCALING, F::LAYOUT.span) {
        (false, Scaling::Paired, _) => 2,
        (true, Scaling::Paired, _) | (true, _, Span::Block) => 3,
        (true, ..) if !F::CROSSED => 6,
        _ => 4,
    }
}

/// One block of weights, for `V` vectors of rows from the `first` on.
pub struct Weights<S: Simd, const V: usize> {
    s: S,
    first: usize,
    pub words: [[S::Ints; V]; WORDS],
    pub scales: [Scale<S>; V],
}

impl<S: Simd, const V: usize> Weights<S, V> {
    #[inline(always)]
    pub fn unpack<F: Unpack>(
        s: S,
        lines: &[Line],
        block: usize,
        first: usize,
        all_scales: &[[S::Ints; 2]; 8],
    ) -> Self {
        let (mut words, mut scales) = ([[s.splat_int(0); V]; WORDS], [Scale::zero(s); V]);
        for v in 0..V {
            let packed = Packed::new::<F>(s, lines, first + v);
            let mut weights = packed.weights::<F>(block);
            scales[v].bits = match F::LAYOUT.columns {
                // An index into the array would keep it out of registers, and cost a `memset`.
                BLOCK => s.bits(F::scale(packed, 0)),
                _ => all_scales[block][first + v],
            };
            if F::SCALING == Scaling::Folded {
                fold::<S, F>(s, &mut weights, scales[v].bits);
            }
            for word in 0..WORDS {
                words[word][v] = weights[word];
            }
            if F::ZERO == Zero::Offset {
                scales[v].offset = packed.half(1);
            }
        }
        Weights { s, first, words, scales }
    }

    /// Adds each token's product with these weights to its sums. What crossing adds to every
    /// token's sums alike goes to `excess` too.
    #[inline(always)]
    fn apply<F: Unpack>(
        mut self,
        input: &[Block],
        sums: &mut [Sums],
        excess: &mut Sums,
        ahead: *const Line,
    ) {
        if F::CROSSED {
            let (s, own) = (self.s, cross::prepare(self.s, &mut self.words));
            for v in 0..V {
                let (place, scale) = (&mut excess.0[self.first + v], s.floats(self.scales[v].bits));
                s.store(s.mul_add(s.convert(own[v]), scale, s.load(place)), place);
            }
        }
        let done = self.apply_in_groups::<F, 6>(input, sums, ahead, 0);
        let done = self.apply_in_groups::<F, 4>(input, sums, ahead, done);
        let done = self.apply_in_groups::<F, 3>(input, sums, ahead, done);
        let done = self.apply_in_groups::<F, 2>(input, sums, ahead, done);
        self.apply_in_groups::<F, 1>(input, sums, ahead, done);
    }

    /// Takes the tokens after those that are `done` by `T` at a time, and counts them in.
    #[inline(always)]
    fn apply_in_groups<F: Unpack, const T: usize>(
        &self,
        input: &[Block],
        sums: &mut [Sums],
        ahead: *const Line,
        mut done: usize,
    ) -> usize {
        if const { T <= group_size::<S, F>() } {
            while let Some(input) = input[done..].first_chunk::<T>() {
                if paces::<S, F>() {
                    for t in 0..T {
                        self.s.prefetch(ahead.wrapping_add(done + t).cast(), Fetch::Soon);
                    }
                }
                self.apply_to::<F, T>(input, &mut sums[done..][..T]);
                done += T;
            }
        }
        done
    }

    #[inline(always)]
    fn apply_to<F: Unpack, const T: usize>(&self, input: &[Block], sums: &mut [Sums]) {
        let (s, groups) = (self.s, if F::SCALING == Scaling::Paired { 2 } else { 1 });
        let mut dots = [[[s.splat_int(0); V]; T]; 2];
        unroll!(group in [0, 1] => if group < groups {
            let mut words = group * WORDS / groups..(group + 1) * WORDS / groups;
            if F::CROSSED {
                cross::multiply(s, &mut dots[group], &self.words, input);
                words.start = CROSSED_WORDS;
            }
            let mut quants: [&[i32]; T] = [&[]; T];
            for t in 0..T {
                quants[t] = &input[t].words[words.clone()];
                if F::SCALING == Scaling::Paired {
                    // One half will round down and the other up, so that errors do not pile up.
                    dots[group][t] = [s.splat_int(group as i32); V];
                } else if zero_point::<F>() != 0 && !(F::PRODUCT_BITS == 8 && S::CENTERS_BYTES) {
                    dots[group][t] = [s.splat_int(input[t].bias(zero_point::<F>())); V];
                }
            }
            s.dot_bytes(&mut dots[group], &self.words[words], quants, F::PRODUCT_BITS);
        });
        for t in 0..T {
            for v in 0..V {
                let place = &mut sums[t].0[self.first + v];
                let dots = [dots[0][t][v], dots[1][t][v]];
                s.store(self.scales[v].add::<F>(s, s.load(place), dots, &input[t]), place);
            }
        }
    }
}

/// What scales a block's dot products, for one vector of rows.
#[derive(Clone, Copy)]
pub struct Scale<S: Simd> {
    /// Of a float, or of two factors.
    bits: S::Ints,
    /// For [`Zero::Offset`].
    offset: S::Floats,
}

impl<S: Simd> Scale<S> {
    #[inline(always)]
    pub fn zero(s: S) -> Self {
        Scale { bits: s.splat_int(0), offset: s.splat(0.0) }
    }

    /// A `sum` plus a block's scaled dot products. With factors, its bits are those of an integer.
    #[inline(always)]
    pub fn add<F: Unpack>(
        self,
        s: S,
        mut sum: S::Floats,
        [first, second]: [S::Ints; 2],
        input: &Block,
    ) -> S::Floats {
        match F::SCALING {
            Scaling::Float => {
                let mut scale = s.floats(self.bits);
                if F::LAYOUT.span == Span::Block {
                    scale = s.mul(scale, s.splat(input.scale));
                }
                if F::ZERO == Zero::Offset {
                    sum = s.mul_add(self.offset, s.splat(input.sum()), sum);
                }
                s.mul_add(s.convert(first), scale, sum)
            }
            Scaling::Folded => s.floats(s.add_ints(s.bits(sum), first)),
            Scaling::Paired => {
                let pair = s.pair_shorts(s.shift_right(first, 1), s.shift_right(second, 1));
                let pair = s.add_shorts(pair, s.splat_int(input.half_sums()));
                s.floats(s.dot_shorts(s.bits(sum), pair, self.bits))
            }
        }
    }
}

/// Multiplies each half of a block's weights by its factor.
#[inline(always)]
fn fold<S: Simd, F: Unpack>(s: S, words: &mut [S::Ints; WORDS], factors: S::Ints) {
    for half in 0..2 {
        let factor = s.shift_right(factors, 16 * half);
        let factor = s.pair_shorts(factor, factor);
        for word in &mut words[half * WORDS / 2..][..WORDS / 2] {
            // Two bytes at a time. Both end in range, so whatever passes between them cancels.
            *word = s.mul_shorts(*word, factor);
            if let Zero::Level(zero) = F::ZERO {
                let lowered =
                    s.mul_shorts(factor, s.splat_int(bytemuck::cast([-0x0101 * zero as i16; 2])));
                let raise = s.splat_int(i32::from_le_bytes([FOLDED_ZERO as u8; 4]));
                *word = s.add_shorts(*word, s.add_shorts(lowered, raise));
            }
        }
    }
}

/// Moves the partial sums of a [`Span::Super`] to the totals, less the weights' minimums.
#[inline(always)]
pub fn close_span<S: Simd, F: Unpack>(
    s: S,
    lines: &[Line],
    input: &[Block],
    partials: &mut [Sums],
    excess: &Sums,
    totals: &mut [Sums],
) {
    let (tokens, has_factors) = (totals.len(), F::SCALING != Scaling::Float);
    // The blocks whose pairs of minimums cover the span.
    let blocks: &[usize] = match F::ZERO {
        Zero::Minimum if has_factors => &[0, 1, 2, 3, 4, 5, 6, 7],
        Zero::Minimum => &[0, 1, 4, 5],
        _ => &[],
    };
    let (mut minimums, mut inputs) = ([[s.splat_int(0); 2]; 8], [&input[..tokens]; 8]);
    let [mut scales, mut minimum_scales] = [[s.splat(0.0); 2]; 2];
    for v in 0..2 {
        let packed = Packed::new::<F>(s, lines, v);
        unroll!(i in [0, 1, 2, 3, 4, 5, 6, 7] => if i < blocks.len() {
            inputs[i] = &input[blocks[i] * tokens..][..tokens];
            minimums[i][v] = F::minimums(packed, blocks[i]);
        });
        let halved = if F::SCALING == Scaling::Paired { 2.0 } else { 1.0 };
        scales[v] = s.mul(F::scale(packed, 0), s.splat(halved));
        if F::ZERO == Zero::Minimum {
            let factor = if has_factors { HALF_SUM_FACTOR } else { 1 };
            minimum_scales[v] = s.mul(packed.half(1), s.splat(1.0 / factor as f32));
        }
    }
    for t in 0..tokens {
        for v in 0..2 {
            let mut partial = s.load(&partials[t].0[v]);
            s.store(s.splat(0.0), &mut partials[t].0[v]);
            if has_factors {
                partial = s.mul(s.convert(s.bits(partial)), scales[v]);
            }
            if F::CROSSED {
                partial = s.sub(partial, s.load(&excess.0[v]));
            }
            if F::ZERO == Zero::Minimum {
                let mut below = s.splat_int(0);
                for i in 0..blocks.len() {
                    let block = &inputs[i][t];
                    let sums = if has_factors { block.half_sums() } else { block.sum_pair() };
                    below = s.dot_shorts(below, minimums[i][v], s.splat_int(sums));
                }
                partial = s.mul_add(s.convert(below), minimum_scales[v], partial);
            }
            let total = &mut totals[t].0[v];
            s.store(s.mul_add(partial, s.splat(inputs[0][t].scale), s.load(total)), total);
        }
    }
}
