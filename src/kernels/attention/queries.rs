//! The queries of one task, and their running softmax from page to page.

use super::SHORTS;
use super::cell::store_scaled;
use super::page::{Page, VECTORS, Wide};
use super::source::Prefetcher;
use crate::kernels::Isa;
use crate::kernels::simd::{Fold, LANES, Line, Simd, padded, store_first, vectorize};

/// A page's greatest weight is about 2 to this power: the most at which 64 products with values
/// still fit a 32-bit sum.
const WEIGHT_BITS: f32 = 13.0;

/// One head of one row.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
struct Query {
    /// The sum of the weights so far, lane by lane.
    total: [f32; LANES],
    scale: f32,
    /// The whole number whose power of two `total` and the sums are relative to.
    exponent: f32,
}

#[derive(Default)]
pub struct Queries {
    /// Of one head, in 16 bits.
    lines: usize,
    queries: Vec<Query>,
    /// Each query's elements, in 16 bits.
    elements: Vec<Line>,
    /// Each query's result so far: floats, in the order of a page's values.
    sums: Vec<Line>,
    /// For the batch at hand: each query's 16-bit weights, and the result of a product.
    weights: [[Line; 2]; LANES],
    products: [Wide; LANES],
}

impl Queries {
    /// Forgets all queries. The next have so many `lines`.
    pub fn reset(&mut self, lines: usize) {
        self.lines = lines;
        self.queries.clear();
        self.elements.clear();
        self.sums.clear();
    }

    /// Adds a query, whose scores times `scale` are base-2 logarithms.
    #[inline(always)]
    pub fn push<S: Simd>(&mut self, s: S, query: &[f32], scale: f32) {
        let (mut sum, mut peak) = (s.splat(0.0), s.splat(1e-30));
        for v in 0..query.len().div_ceil(LANES) {
            let magnitudes = s.abs(s.load(&padded(query, v)));
            (sum, peak) = (s.add(sum, magnitudes), s.max(magnitudes, peak));
        }
        // Each element must fit 16 bits, and their sum 17, for a product with a key to fit 32.
        let size = s.max(s.mul(s.fold(sum, Fold::Sum), s.splat(0.5)), s.fold(peak, Fold::Max));
        let factor = s.div(s.splat(32_500.0), size);
        let first = self.elements.len();
        self.elements.resize(first + self.lines, Line::default());
        self.sums.resize(2 * self.elements.len(), Line::default());
        store_scaled(s, query, factor, 0, bytemuck::cast_slice_mut(&mut self.elements[first..]));
        let scale = scale / s.lanes(factor)[0];
        self.queries.push(Query { total: [0.0; LANES], scale, exponent: -1e9 });
    }

    /// Writes a query's result.
    #[inline(always)]
    pub fn finish<S: Simd>(&self, s: S, query: usize, out: &mut [f32]) {
        let inverse = s.div(s.splat(1.0), s.fold(s.load(&self.queries[query].total), Fold::Sum));
        let sums = &self.sums.as_chunks::<2>().0[query * self.lines..];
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

    /// Adds a page to its `viewers`: each is a query, and a bit for each position that it sees.
    /// Prefetches the rest of the `next` page.
    pub fn attend(&mut self, isa: Isa, page: &Page, viewers: &[(usize, u64)], next: Prefetcher) {
        let (lines, vectors) = (self.lines, 2 * self.lines);
        // A query to a lane, so that what is one number for each is found for all at once.
        vectorize!(isa, |s| {
            let next = &mut { next };
            for batch in viewers.chunks(LANES) {
                let elements = |i: usize| &self.elements[batch[i].0 * lines..][..lines];
                multiply::<_, VECTORS>(
                    s,
                    elements,
                    &page.keys,
                    &mut self.products[..batch.len()],
                    next,
                );
                let [old, new] = self.weigh(s, page, batch);
                for (first, values) in (0..vectors).step_by(VECTORS).zip(&page.values) {
                    let (weights, products) =
                        (|i: usize| &self.weights[i][..], &mut self.products[..batch.len()]);
                    let width = VECTORS.min(vectors - first);
                    match width {
                        VECTORS => multiply::<_, VECTORS>(s, weights, values, products, next),
                        _ => multiply::<_, 2>(s, weights, values, products, next),
                    }
                    for (i, (query, _)) in batch.iter().enumerate() {
                        let sums = &mut self.sums[query * vectors + first..][..width];
                        for (sum, product) in sums.iter_mut().zip(&products[i]) {
                            let added = s.convert(s.load_line(product));
                            let kept = s.mul(s.floats(s.load_line(sum)), s.splat(old[i]));
                            s.store_line(s.bits(s.mul_add(added, s.splat(new[i]), kept)), sum);
                        }
                    }
                }
            }
        })
    }

    /// Turns the scores in `products` into `weights`, each with its value's scale folded in.
    /// Returns each query's factors for its sums so far, and for this page's.
    #[inline(always)]
    fn weigh<S: Simd>(&mut self, s: S, page: &Page, batch: &[(usize, u64)]) -> [[f32; LANES]; 2] {
        let (mut peaks, mut before) = ([s.splat_int(0); LANES], [0.0; LANES]);
        for (i, &(query, lanes)) in batch.iter().enumerate() {
            let (query, scores) = (&self.queries[query], &mut self.products[i]);
            let mut peak = s.splat(f32::NEG_INFINITY);
            for v in 0..VECTORS {
                let scale = s.mul(s.load(&page.key_scales[v]), s.splat(query.scale));
                let score = s.convert(s.load_line(&scores[v]));
                let mut x = s.mul_add(score, scale, s.load(&page.value_exponents[v]));
                if lanes != u64::MAX {
                    x = s.select((lanes >> (v * LANES)) as u16, x, s.splat(f32::NEG_INFINITY));
                }
                s.store_line(s.bits(x), &mut scores[v]);
                peak = s.max(x, peak);
            }
            (peaks[i], before[i]) = (s.bits(peak), query.exponent);
        }

        let peaks = s.floats(s.fold_each(peaks, Fold::Max));
        let both = [s.load(&before), s.sub(s.convert(s.round(peaks)), s.splat(WEIGHT_BITS))];
        let greater = s.max(both[0], both[1]);
        let mut factors = [[0.0; LANES]; 2];
        for i in 0..2 {
            let behind = s.max(s.sub(both[i], greater), s.splat(-127.0));
            s.store(s.power_of_two(s.round(behind)), &mut factors[i]);
        }

        let (exponents, greater, [old, new]) = (s.lanes(both[1]), s.lanes(greater), &factors);
        for (i, &(query, _)) in batch.iter().enumerate() {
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
            let query = &mut self.queries[query];
            let kept = s.mul(s.load(&query.total), s.splat(old[i]));
            s.store(s.mul_add(total, s.splat(new[i]), kept), &mut query.total);
            query.exponent = greater[i];
        }
        factors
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
            4.. if S::REGISTERS >= 32 => multiply_first::<S, V, 4>(s, row, matrix, out, next),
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
    let mut sums = [[s.splat_int(0); V]; T];
    for line in 0..matrix.len() {
        for i in 0..LANES {
            next.step(s);
            for v in 0..V {
                let column = s.load_line(&matrix[line][i][v]);
                for t in 0..T {
                    sums[t][v] = s.dot_shorts(sums[t][v], column, s.splat_int(rows[t][line].0[i]));
                }
            }
        }
    }
    for t in 0..T {
        for v in 0..V {
            s.store_line(sums[t][v], &mut out[t][v]);
        }
    }
    T
}
