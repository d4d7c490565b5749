//! Attention over one shared pool of half-precision keys and values.
//!
//! A page of cells is read once for all the rows that see it and all the heads of a group. Both
//! products run in 16-bit integers, which is twice as fast as in floats, about as precise as the
//! pool itself, and exact in any order. The softmax runs on from page to page.

mod page;
mod plan;
#[cfg(test)]
mod tests;

pub use plan::{Plan, Positions};

use super::Isa;
use super::rowwise::Row;
use super::simd::{Fold, LANES, Simd, vectorize};
use half::f16;
use page::{PAIRS, Page, Square, Tick, VECTORS, to_shorts};
use plan::{Team, Visit};
use std::f32::consts::LOG2_E;
use std::ops::Range;

/// Positions that a row takes at a time.
const PAGE: usize = 64;
/// A head's size must be a multiple of this.
pub const STRIP: usize = 64;
/// A page's greatest weight is about 2 to this power: the most at which 64 products with values
/// still fit a 32-bit sum.
const WEIGHT_BITS: f32 = 13.0;

pub type Strip = [[f16; LANES]; STRIP / LANES];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
}

impl Shape {
    /// Query heads for each KV head.
    fn group(self) -> usize {
        self.heads / self.kv_heads
    }

    fn strips(self) -> usize {
        self.head_size / STRIP
    }
}

/// One layer's pool, as `[cell][KV head][strip]`.
#[derive(Clone, Copy)]
pub struct Cache<'a> {
    pub keys: &'a [Strip],
    pub values: &'a [Strip],
}

/// One layer's attention.
#[derive(Clone, Copy)]
pub struct Attention<'a> {
    pub shape: Shape,
    /// Multiplies the scores.
    pub scale: f32,
    pub cache: Cache<'a>,
}

/// One head of one row, part of the way through its pages.
#[derive(Clone, Copy)]
#[repr(align(64))]
struct Query {
    /// The sum of the weights, lane by lane.
    total: [f32; LANES],
    scale: f32,
    /// The whole number whose power of two `total` and the sums are relative to.
    exponent: f32,
}

/// One strip of a query, and of its result.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
struct QueryStrip {
    sums: [[f32; LANES]; VECTORS],
    pairs: [[i32; LANES]; 2],
}

/// The room that one thread works in.
#[derive(Default)]
pub struct Workspace {
    page: Page,
    queries: Vec<Query>,
    strips: Vec<QueryStrip>,
    /// A query, and the positions of the page that it sees.
    viewers: Vec<(usize, u64)>,
}

impl Attention<'_> {
    /// Computes one task of a plan. `query` and `out` give the vector of a row and a head.
    pub fn run<'a>(
        &self,
        isa: Isa,
        (team, kv_heads): (&Team, Range<usize>),
        work: &mut Workspace,
        query: impl Fn(usize, usize) -> &'a Row,
        out: impl Fn(usize, usize) -> &'a mut Row,
    ) {
        let (group, strips) = (self.shape.group(), self.shape.strips());
        let heads = kv_heads.start * group..kv_heads.end * group;
        let members = || team.rows.iter().flat_map(|&row| heads.clone().map(move |h| (row, h)));

        work.page.resize(strips);
        work.queries.clear();
        work.strips.clear();
        vectorize!(isa, |s| for (row, head) in members() {
            work.add_query(s, query(row, head), self.scale * LOG2_E);
        });
        self.visit_pages(isa, team, kv_heads.clone(), work);
        let results = work.queries.iter().zip(work.strips.chunks_exact(strips));
        vectorize!(isa, |s| for ((row, head), (query, strips)) in members().zip(results) {
            let inverse = s.div(s.splat(1.0), s.fold(s.load(&query.total), Fold::Sum));
            for (strip, out) in strips.iter().zip(out(row, head).as_chunks_mut::<VECTORS>().0) {
                for v in 0..VECTORS {
                    s.store(s.mul(s.load(&strip.sums[v]), inverse), &mut out[v]);
                }
            }
        });
    }

    fn visit_pages(&self, isa: Isa, team: &Team, kv_heads: Range<usize>, work: &mut Workspace) {
        let (group, strips) = (self.shape.group(), self.shape.strips());
        let cell_strips = self.shape.kv_heads * strips;
        for (index, visit) in team.visits.iter().enumerate() {
            let seen = visit.viewers.iter().fold(0, |seen, &(_, lanes)| seen | lanes);
            let next: &Visit = team.visits.get(index + 1).unwrap_or(visit);
            let width = kv_heads.start * strips..kv_heads.end * strips;
            let mut ahead = Prefetcher::new(self.cache, &next.cells, cell_strips, width);

            for (nth, kv_head) in kv_heads.clone().enumerate() {
                let heads = visit.cells.map(|cell| cell as usize * cell_strips + kv_head * strips);
                let halves: &[[[usize; LANES]; 2]; 2] = bytemuck::cast_ref(&heads);
                vectorize!(isa, |s| for half in 0..2 {
                    if (seen >> (half * PAGE / 2)) as u32 != 0 {
                        work.page.load_half(s, self.cache, &halves[half], half, &mut ahead);
                    }
                });

                work.viewers.clear();
                for &(member, lanes) in &visit.viewers {
                    let first = (member * kv_heads.len() + nth) * group;
                    work.viewers.extend((first..first + group).map(|query| (query, lanes)));
                }
                vectorize!(isa, |s| work.attend_all(s));
            }
        }
    }
}

impl Workspace {
    #[inline(always)]
    fn add_query<S: Simd>(&mut self, s: S, query: &Row, scale: f32) {
        let (mut sum, mut peak) = (s.splat(0.0), s.splat(1e-30));
        for vector in query {
            let magnitudes = s.abs(s.load(vector));
            (sum, peak) = (s.add(sum, magnitudes), s.max(magnitudes, peak));
        }
        // Each element must fit 16 bits, and their sum 17, for a product with a key to fit 32.
        let size = s.max(s.mul(s.fold(sum, Fold::Sum), s.splat(0.5)), s.fold(peak, Fold::Max));
        let factor = s.div(s.splat(32_500.0), size);
        for strip in query.as_chunks::<VECTORS>().0 {
            let mut pairs = [[0; LANES]; 2];
            for part in 0..2 {
                let low = to_shorts(s, s.load(&strip[2 * part]), factor);
                let high = to_shorts(s, s.load(&strip[2 * part + 1]), factor);
                s.store_ints(s.pair_shorts(low, high), &mut pairs[part]);
            }
            self.strips.push(QueryStrip { sums: [[0.0; LANES]; VECTORS], pairs });
        }
        let scale = scale / s.lanes(factor)[0];
        self.queries.push(Query { total: [0.0; LANES], scale, exponent: -1e9 });
    }

    #[inline(always)]
    fn attend_all<S: Simd>(&mut self, s: S) {
        let mut next = 0;
        while next < self.viewers.len() {
            next += match self.viewers.len() - next {
                4.. if S::REGISTERS >= 32 => self.attend::<S, 4>(s, next),
                3 if S::REGISTERS >= 32 => self.attend::<S, 3>(s, next),
                2 if S::REGISTERS >= 32 => self.attend::<S, 2>(s, next),
                _ => self.attend::<S, 1>(s, next),
            };
        }
    }

    /// Adds the page to the `T` viewers from `first` on, and returns `T`.
    #[inline(always)]
    fn attend<S: Simd, const T: usize>(&mut self, s: S, first: usize) -> usize {
        let (page, strips) = (&self.page, self.page.keys.len());
        let viewers = &self.viewers[first..][..T];

        let mut scores = [[s.splat_int(0); VECTORS]; T];
        for (strip, keys) in page.keys.iter().enumerate() {
            let mut pairs = [&[[0; LANES]; 2]; T];
            for t in 0..T {
                pairs[t] = &self.strips[viewers[t].0 * strips + strip].pairs;
            }
            multiply(s, &mut scores, pairs, keys);
        }

        let mut weights = [[[0; LANES]; 2]; T];
        let mut blends = [[s.splat(0.0); 2]; T];
        for t in 0..T {
            let (query, lanes) = viewers[t];
            blends[t] = self.queries[query].weigh(s, page, scores[t], lanes, &mut weights[t]);
        }

        for (strip, values) in page.values.iter().enumerate() {
            let mut sums = [[s.splat_int(0); VECTORS]; T];
            multiply(s, &mut sums, weights.each_ref(), values);
            for t in 0..T {
                let [old, new] = blends[t];
                let totals = &mut self.strips[viewers[t].0 * strips + strip].sums;
                for v in 0..VECTORS {
                    let kept = s.mul(s.load(&totals[v]), old);
                    s.store(s.mul_add(s.convert(sums[t][v]), new, kept), &mut totals[v]);
                }
            }
        }
        T
    }
}

impl Query {
    /// Turns a page's scores into 16-bit weights, each with its value's scale folded in. Returns
    /// the factors for the sums so far and for this page's.
    #[inline(always)]
    fn weigh<S: Simd>(
        &mut self,
        s: S,
        page: &Page,
        scores: [S::Ints; VECTORS],
        lanes: u64,
        weights: &mut [[i32; LANES]; 2],
    ) -> [S::Floats; 2] {
        let mut x = [s.splat(0.0); VECTORS];
        for v in 0..VECTORS {
            let scale = s.mul(s.load(&page.key_scales[v]), s.splat(self.scale));
            x[v] = s.mul_add(s.convert(scores[v]), scale, s.load(&page.value_exponents[v]));
        }
        if lanes != u64::MAX {
            for v in 0..VECTORS {
                x[v] = s.select((lanes >> (v * LANES)) as u16, x[v], s.splat(f32::NEG_INFINITY));
            }
        }
        let peak = s.fold(s.max(s.max(x[0], x[1]), s.max(x[2], x[3])), Fold::Max);
        let exponent = s.sub(s.convert(s.round(peak)), s.splat(WEIGHT_BITS));

        let mut total = s.splat(0.0);
        let mut shorts = [s.splat_int(0); VECTORS];
        for v in 0..VECTORS {
            let weight = s.exp2(s.sub(x[v], exponent));
            total = s.mul_add(weight, s.load(&page.value_factors[v]), total);
            shorts[v] = s.round(weight);
        }
        for half in 0..2 {
            s.store_ints(s.pair_shorts(shorts[2 * half], shorts[2 * half + 1]), &mut weights[half]);
        }

        let both = [s.splat(self.exponent), exponent];
        let greater = s.max(both[0], both[1]);
        let mut blend = both;
        for i in 0..2 {
            blend[i] = s.power_of_two(s.round(s.max(s.sub(both[i], greater), s.splat(-127.0))));
        }
        s.store(s.mul_add(total, blend[1], s.mul(s.load(&self.total), blend[0])), &mut self.total);
        self.exponent = s.lanes(greater)[0];
        blend
    }
}

/// Adds to each of `sums` the product of one line of `pairs` with `square`.
#[inline(always)]
fn multiply<S: Simd, const T: usize>(
    s: S,
    sums: &mut [[S::Ints; VECTORS]; T],
    pairs: [&[[i32; LANES]; 2]; T],
    square: &Square,
) {
    for i in 0..PAIRS {
        for v in 0..VECTORS {
            let line = s.load_line(&square[i][v]);
            for t in 0..T {
                sums[t][v] =
                    s.dot_shorts(sums[t][v], line, s.splat_int(pairs[t].as_flattened()[i]));
            }
        }
    }
}

/// Walks through the next page in the order of memory, while the present one is read head by head.
struct Prefetcher<'a> {
    cache: Cache<'a>,
    cells: &'a [u32; PAGE],
    cell_strips: usize,
    /// The strips of each cell that the task reads.
    width: Range<usize>,
    /// Counts keys and values by turns.
    cell: usize,
    next: *const Strip,
    left: usize,
}

impl<'a> Prefetcher<'a> {
    fn new(
        cache: Cache<'a>,
        cells: &'a [u32; PAGE],
        cell_strips: usize,
        width: Range<usize>,
    ) -> Self {
        Prefetcher { cache, cells, cell_strips, width, cell: 0, next: std::ptr::null(), left: 0 }
    }
}

impl Tick for Prefetcher<'_> {
    #[inline(always)]
    fn tick<S: Simd>(&mut self, s: S) {
        if self.left == 0 {
            let pool =
                if self.cell.is_multiple_of(2) { self.cache.keys } else { self.cache.values };
            let first = self.cells[self.cell / 2 % PAGE] as usize * self.cell_strips;
            self.next = pool.as_ptr().wrapping_add(first + self.width.start);
            (self.cell, self.left) = (self.cell + 1, self.width.len());
        }
        s.prefetch(self.next.cast());
        s.prefetch(self.next.cast::<u8>().wrapping_add(size_of::<Strip>() / 2));
        (self.next, self.left) = (self.next.wrapping_add(1), self.left - 1);
    }
}
