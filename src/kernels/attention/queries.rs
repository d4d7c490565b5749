//! The queries of one task, and their running softmax from page to page.

use super::page::{PAIRS, Page, Square, VECTORS, to_shorts};
use crate::kernels::Isa;
use crate::kernels::rowwise::Row;
use crate::kernels::simd::{Fold, LANES, Line, Simd, vectorize};

/// A page's greatest weight is about 2 to this power: the most at which 64 products with values
/// still fit a 32-bit sum.
const WEIGHT_BITS: f32 = 13.0;

/// 64 numbers of 16 bits: one line of a product with a [`Square`].
type Pairs = [Line; 2];
/// 64 numbers of 32 bits.
type Wide = [Line; VECTORS];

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

/// One strip of a query, and of its result so far.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
struct QueryStrip {
    sums: [[f32; LANES]; VECTORS],
    pairs: Pairs,
}

#[derive(Default)]
pub struct Queries {
    queries: Vec<Query>,
    strips: Vec<QueryStrip>,
    /// For the batch at hand: a line of a product, and its result.
    lines: [Pairs; LANES],
    products: [Wide; LANES],
}

impl Queries {
    pub fn clear(&mut self) {
        self.queries.clear();
        self.strips.clear();
    }

    /// Adds a query, whose scores times `scale` are base-2 logarithms.
    #[inline(always)]
    pub fn push<S: Simd>(&mut self, s: S, query: &Row, scale: f32) {
        let (mut sum, mut peak) = (s.splat(0.0), s.splat(1e-30));
        for vector in query {
            let magnitudes = s.abs(s.load(vector));
            (sum, peak) = (s.add(sum, magnitudes), s.max(magnitudes, peak));
        }
        // Each element must fit 16 bits, and their sum 17, for a product with a key to fit 32.
        let size = s.max(s.mul(s.fold(sum, Fold::Sum), s.splat(0.5)), s.fold(peak, Fold::Max));
        let factor = s.div(s.splat(32_500.0), size);
        for strip in query.as_chunks::<VECTORS>().0 {
            let mut pairs = Pairs::default();
            for part in 0..2 {
                let low = to_shorts(s, s.load(&strip[2 * part]), factor);
                let high = to_shorts(s, s.load(&strip[2 * part + 1]), factor);
                s.store_line(s.pair_shorts(low, high), &mut pairs[part]);
            }
            self.strips.push(QueryStrip { sums: [[0.0; LANES]; VECTORS], pairs });
        }
        let scale = scale / s.lanes(factor)[0];
        self.queries.push(Query { total: [0.0; LANES], scale, exponent: -1e9 });
    }

    /// Writes a query's result.
    #[inline(always)]
    pub fn finish<S: Simd>(&self, s: S, query: usize, out: &mut Row) {
        let inverse = s.div(s.splat(1.0), s.fold(s.load(&self.queries[query].total), Fold::Sum));
        let out = out.as_chunks_mut::<VECTORS>().0;
        for (strip, out) in self.strips[query * out.len()..].iter().zip(out) {
            for v in 0..VECTORS {
                s.store(s.mul(s.load(&strip.sums[v]), inverse), &mut out[v]);
            }
        }
    }

    /// Adds a page to its `viewers`: each is a query, and a bit for each position that it sees.
    pub fn attend(&mut self, isa: Isa, page: &Page, viewers: &[(usize, u64)]) {
        let strips = page.keys.len();
        // A query to a lane, so that what is one number for each is found for all at once.
        vectorize!(isa, |s| for batch in viewers.chunks(LANES) {
            let count = batch.len();
            for (strip, keys) in page.keys.iter().enumerate() {
                for (line, (query, _)) in self.lines.iter_mut().zip(batch) {
                    *line = self.strips[query * strips + strip].pairs;
                }
                multiply(s, &self.lines[..count], keys, &mut self.products, strip > 0);
            }
            let [old, new] = self.weigh(s, page, batch);
            for (strip, values) in page.values.iter().enumerate() {
                multiply(s, &self.lines[..count], values, &mut self.products, false);
                for (i, (query, _)) in batch.iter().enumerate() {
                    let sums = &mut self.strips[query * strips + strip].sums;
                    for v in 0..VECTORS {
                        let added = s.convert(s.load_line(&self.products[i][v]));
                        let kept = s.mul(s.load(&sums[v]), s.splat(old[i]));
                        s.store(s.mul_add(added, s.splat(new[i]), kept), &mut sums[v]);
                    }
                }
            }
        })
    }

    /// Turns the scores in `products` into weights in `lines`, each with its value's scale folded
    /// in. Returns each query's factors for its sums so far, and for this page's.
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
                s.store_line(pairs, &mut self.lines[i][half]);
            }
            let query = &mut self.queries[query];
            let kept = s.mul(s.load(&query.total), s.splat(old[i]));
            s.store(s.mul_add(total, s.splat(new[i]), kept), &mut query.total);
            query.exponent = greater[i];
        }
        factors
    }
}

/// Puts the product of each of `lines` with `square` in `out`, or adds it to what is there.
#[inline(always)]
fn multiply<S: Simd>(s: S, mut lines: &[Pairs], square: &Square, mut out: &mut [Wide], add: bool) {
    while !lines.is_empty() {
        let done = match lines.len() {
            4.. if S::REGISTERS >= 32 => multiply_first::<S, 4>(s, lines, square, out, add),
            3 if S::REGISTERS >= 32 => multiply_first::<S, 3>(s, lines, square, out, add),
            2 if S::REGISTERS >= 32 => multiply_first::<S, 2>(s, lines, square, out, add),
            _ => multiply_first::<S, 1>(s, lines, square, out, add),
        };
        (lines, out) = (&lines[done..], &mut out[done..]);
    }
}

/// [`multiply`] for the first `T` lines, in registers. Returns `T`.
#[inline(always)]
fn multiply_first<S: Simd, const T: usize>(
    s: S,
    lines: &[Pairs],
    square: &Square,
    out: &mut [Wide],
    add: bool,
) -> usize {
    let (lines, out): (&[[i32; PAIRS]], _) = (bytemuck::cast_slice(&lines[..T]), &mut out[..T]);
    let mut sums = [[s.splat_int(0); VECTORS]; T];
    for i in 0..PAIRS {
        for v in 0..VECTORS {
            let column = s.load_line(&square[i][v]);
            for t in 0..T {
                sums[t][v] = s.dot_shorts(sums[t][v], column, s.splat_int(lines[t][i]));
            }
        }
    }
    for t in 0..T {
        for v in 0..VECTORS {
            let sum =
                if add { s.add_ints(sums[t][v], s.load_line(&out[t][v])) } else { sums[t][v] };
            s.store_line(sum, &mut out[t][v]);
        }
    }
    T
}
