//! The queries of one task, and what they make of a page.

use super::cell::store_scaled;
use super::page::{Page, VECTORS, Wide};
use super::scoring::{Asker, Scoring};
use super::source::Prefetcher;
use super::sums::{Sums, rescale};
use super::{SHORTS, Visit};
use crate::kernels::Isa;
use crate::kernels::simd::{Fold, LANES, Line, Simd, padded, vectorize_dots};
use std::f32::consts::LOG2_E;

/// A page's greatest weight is about 2 to this power: the most at which 64 products with values
/// still fit a 32-bit sum.
const WEIGHT_BITS: f32 = 13.0;

/// One head of one row.
#[derive(Clone, Copy)]
struct Query {
    /// Makes base-2 logarithms of its scores.
    scale: f32,
    asker: Asker,
}

/// A query that sees a page.
#[derive(Clone, Copy)]
pub struct Look {
    pub query: usize,
    /// Which of the sums the page is added to.
    pub slot: usize,
    /// A bit for each position that it sees.
    pub lanes: u64,
}

/// A page, and how its scores are found.
pub struct Reading<'a> {
    pub page: &'a Page,
    pub visit: &'a Visit,
    pub scoring: &'a Scoring<'a>,
}

#[derive(Default)]
pub struct Queries {
    queries: Vec<Query>,
    /// Each query's elements, in 16 bits. Zeros fill up its last line.
    elements: Vec<Line>,
    /// For the batch at hand: each query's 16-bit weights, and the result of a product.
    weights: [[Line; 2]; LANES],
    products: [Wide; LANES],
}

impl Queries {
    pub fn clear(&mut self) {
        self.queries.clear();
        self.elements.clear();
    }

    /// Adds a query, whose scores are to be multiplied by `scale`.
    #[inline(always)]
    pub fn push<S: Simd>(&mut self, s: S, query: &[f32], scale: f32, asker: Asker) {
        let (mut sum, mut peak) = (s.splat(0.0), s.splat(1e-30));
        for v in 0..query.len().div_ceil(LANES) {
            let magnitudes = s.abs(s.load(&padded(query, v)));
            (sum, peak) = (s.add(sum, magnitudes), s.max(magnitudes, peak));
        }
        // Each element must fit 16 bits, and their sum 17, for a product with a key to fit 32.
        let size = s.max(s.mul(s.fold(sum, Fold::Sum), s.splat(0.5)), s.fold(peak, Fold::Max));
        let factor = s.div(s.splat(32_500.0), size);
        let first = self.elements.len();
        self.elements.resize(first + query.len().div_ceil(SHORTS), Line::default());
        store_scaled(s, query, factor, bytemuck::cast_slice_mut(&mut self.elements[first..]));
        self.queries.push(Query { scale: scale * LOG2_E / s.lanes(factor)[0], asker });
    }

    /// Adds a page to the sums of those that look at it. Prefetches the rest of the `next` page.
    pub fn attend(
        &mut self,
        isa: Isa,
        reading: &Reading,
        looks: &[Look],
        sums: &mut Sums,
        next: Prefetcher,
    ) {
        let (page, vectors) = (reading.page, sums.vectors());
        let lines = page.keys.len() / LANES;
        // A query to a lane, so that what is one number for each is found for all at once.
        vectorize_dots!(isa, |s| {
            let next = &mut { next };
            for batch in looks.chunks(LANES) {
                let elements = |i: usize| &self.elements[batch[i].query * lines..][..lines];
                let scores = &mut self.products[..batch.len()];
                multiply::<_, VECTORS>(s, elements, &page.keys, scores, next);
                let peaks = match reading.scoring.is_plain() {
                    true => self.score::<_, true>(s, reading, batch),
                    false => self.score::<_, false>(s, reading, batch),
                };
                let [old, new] = self.weigh(s, page, batch, peaks, sums);
                for (first, values) in (0..vectors).step_by(VECTORS).zip(&page.values) {
                    let (weights, products) =
                        (|i: usize| &self.weights[i][..], &mut self.products[..batch.len()]);
                    let width = VECTORS.min(vectors - first);
                    match width {
                        VECTORS => multiply::<_, VECTORS>(s, weights, values, products, next),
                        _ => multiply::<_, 2>(s, weights, values, products, next),
                    }
                    for (i, look) in batch.iter().enumerate() {
                        let sums = &mut sums.values(look.slot)[first..][..width];
                        for (sum, product) in sums.iter_mut().zip(&products[i]) {
                            Sums::add(s, sum, s.convert(s.load_line(product)), [old[i], new[i]]);
                        }
                    }
                }
            }
        })
    }

    /// Turns the `products` with keys into the base-2 logarithms of weights, each with its value's
    /// scale folded in. Returns each query's greatest.
    #[inline(always)]
    fn score<S: Simd, const IS_PLAIN: bool>(
        &mut self,
        s: S,
        &Reading { page, visit, scoring }: &Reading,
        batch: &[Look],
    ) -> S::Floats {
        let mut peaks = [s.splat_int(0); LANES];
        for (i, &Look { query, lanes, .. }) in batch.iter().enumerate() {
            let (query, scores) = (&self.queries[query], &mut self.products[i]);
            let mut peak = s.splat(f32::NEG_INFINITY);
            for v in 0..VECTORS {
                let scale = s.mul(s.load(&page.key_scales[v]), s.splat(query.scale));
                let (score, exponents) =
                    (s.convert(s.load_line(&scores[v])), s.load(&page.value_exponents[v]));
                let mut x = match IS_PLAIN {
                    true => s.mul_add(score, scale, exponents),
                    false => {
                        let bent = scoring.bend(s, s.mul(score, scale), &query.asker, visit, v);
                        s.add(bent, exponents)
                    }
                };
                if lanes != u64::MAX {
                    x = s.select((lanes >> (v * LANES)) as u16, x, s.splat(f32::NEG_INFINITY));
                }
                s.store_line(s.bits(x), &mut scores[v]);
                peak = s.max(x, peak);
            }
            peaks[i] = s.bits(peak);
        }
        s.floats(s.fold_each(peaks, Fold::Max))
    }

    /// Turns those logarithms into `weights`, and adds them to the totals. Returns each query's
    /// factors for its sums so far, and for this page's.
    #[inline(always)]
    fn weigh<S: Simd>(
        &mut self,
        s: S,
        page: &Page,
        batch: &[Look],
        peaks: S::Floats,
        sums: &mut Sums,
    ) -> [[f32; LANES]; 2] {
        let mut before = [0.0; LANES];
        for (i, look) in batch.iter().enumerate() {
            before[i] = sums.exponents[look.slot];
        }
        let exponents = s.sub(s.convert(s.round(peaks)), s.splat(WEIGHT_BITS));
        let (greater, [old, new]) = rescale(s, [s.load(&before), exponents]);

        let exponents = s.lanes(exponents);
        for (i, look) in batch.iter().enumerate() {
            let (mut total, mut shorts) = (s.splat(0.0), [s.splat_int(0); VECTORS]);
            for v in 0..VECTORS {
                let x = s.floats(s.load_line(&self.products[i][v]));
                let weight = s.exp2(s.sub(x, s.splat(exponents[i])));
                total = s.mul_add(weight, s.load(&page.value_factors[v]), total);
                shorts[v] = s.round(weight);
            }
            for half in 0..2 {
                let pairs = s.pair_shorts(shorts[2 * half], shorts[2 * half + 1]);
                s.store_line(pairs, &mut self.weights[i][half]);
            }
            Sums::add(s, &mut sums.totals[look.slot], total, [old[i], new[i]]);
            sums.exponents[look.slot] = greater[i];
        }
        [old, new]
    }
}

/// Puts in `out[i]` the product of `row(i)` with the first `V` vectors of `matrix`.
#[inline(always)]
fn multiply<'a, S: Simd, const V: usize>(
    s: S,
    row: impl Fn(usize) -> &'a [Line],
    matrix: &[Wide],
    out: &mut [Wide],
    next: &mut Prefetcher,
) {
    let mut done = 0;
    while done < out.len() {
        let (row, out) = (|t| row(done + t), &mut out[done..]);
        done += match out.len() {
            4.. => multiply_first::<S, V, 4>(s, row, matrix, out, next),
            3 if S::REGISTERS >= 32 => multiply_first::<S, V, 3>(s, row, matrix, out, next),
            2 if S::REGISTERS >= 32 => multiply_first::<S, V, 2>(s, row, matrix, out, next),
            _ => multiply_first::<S, V, 1>(s, row, matrix, out, next),
        };
    }
}

/// [`multiply`] for the first `T` rows, in registers. Returns `T`.
#[inline(always)]
fn multiply_first<'a, S: Simd, const V: usize, const T: usize>(
    s: S,
    row: impl Fn(usize) -> &'a [Line],
    matrix: &[Wide],
    out: &mut [Wide],
    next: &mut Prefetcher,
) -> usize {
    let matrix = matrix.as_chunks::<LANES>().0;
    let mut rows: [&[Line]; T] = [&[]; T];
    for t in 0..T {
        rows[t] = &row(t)[..matrix.len()];
    }
    // So many vectors at a time, for their sums to fit the registers.
    let width = if S::REGISTERS >= 32 || T == 1 { V } else { 1 };
    for first in (0..V / width).map(|part| part * width) {
        let mut sums = [[s.splat_int(0); V]; T];
        for line in 0..matrix.len() {
            for i in 0..LANES {
                next.step(s);
                for v in 0..width {
                    let column = s.load_line(&matrix[line][i][first + v]);
                    for t in 0..T {
                        let pair = s.splat_int(rows[t][line].0[i]);
                        sums[t][v] = s.dot_shorts(sums[t][v], column, pair);
                    }
                }
            }
        }
        for t in 0..T {
            for v in 0..width {
                s.store_line(sums[t][v], &mut out[t][first + v]);
            }
        }
    }
    T
}
