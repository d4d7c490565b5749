//! Attention over one shared pool of half-precision keys and values.
//!
//! A page of cells is read once for all the rows that see it and all the heads of a group. Both
//! products run in 16-bit integers, which is twice as fast as in floats, about as precise as the
//! pool itself, and exact in any order. The softmax runs on from page to page.

mod page;
mod plan;
mod prefetch;
mod queries;
#[cfg(test)]
mod tests;

pub use plan::{Plan, Positions};

use super::Isa;
use super::rowwise::Row;
use super::simd::{LANES, vectorize};
use half::f16;
use page::Page;
use plan::Visit;
use prefetch::Prefetcher;
use queries::Queries;
use std::f32::consts::LOG2_E;

/// Positions that a row takes at a time.
const PAGE: usize = 64;
/// A head's size must be a multiple of this.
pub const STRIP: usize = 64;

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

    fn cell_strips(self) -> usize {
        self.kv_heads * self.strips()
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

/// The room that one thread works in.
#[derive(Default)]
pub struct Workspace {
    page: Page,
    queries: Queries,
    /// A query, and the positions of the page that it sees.
    viewers: Vec<(usize, u64)>,
}

impl Attention<'_> {
    /// Computes one task of a plan. `query` and `out` give the vector of a row and a head.
    pub fn run<'a>(
        &self,
        isa: Isa,
        (plan, index): (&Plan, usize),
        work: &mut Workspace,
        query: impl Fn(usize, usize) -> &'a Row,
        out: impl Fn(usize, usize) -> &'a mut Row,
    ) {
        let Some((team, kv_heads)) = plan.task(index) else { return };
        let group = self.shape.group();
        let heads = kv_heads.start * group..kv_heads.end * group;
        let members = || team.rows.iter().flat_map(|&row| heads.clone().map(move |h| (row, h)));

        work.page.resize(self.shape.strips());
        work.queries.clear();
        vectorize!(isa, |s| for (row, head) in members() {
            work.queries.push(s, query(row, head), self.scale * LOG2_E);
        });

        // Each page, head by head; and then where this thread's next task is likely to begin.
        let reads = team.visits.iter().flat_map(|visit| kv_heads.clone().map(move |h| (visit, h)));
        let after = plan.task(index + 1).map(|(team, heads)| (&team.visits[0], heads.start));
        let mut ahead = reads.clone().skip(1).chain(after);
        for (visit, kv_head) in reads {
            self.load(isa, (visit, kv_head), ahead.next(), &mut work.page);
            work.viewers.clear();
            for &(member, lanes) in &visit.viewers {
                let first = member * heads.len() + kv_head * group - heads.start;
                work.viewers.extend((first..first + group).map(|query| (query, lanes)));
            }
            work.queries.attend(isa, &work.page, &work.viewers);
        }

        vectorize!(isa, |s| for (index, (row, head)) in members().enumerate() {
            work.queries.finish(s, index, out(row, head));
        });
    }

    /// Loads one KV head of a page, and prefetches the `next`.
    fn load(
        &self,
        isa: Isa,
        (visit, kv_head): (&Visit, usize),
        next: Option<(&Visit, usize)>,
        page: &mut Page,
    ) {
        let from_head = |kv_head: usize| {
            let first = kv_head * self.shape.strips();
            Cache { keys: &self.cache.keys[first..], values: &self.cache.values[first..] }
        };
        let (next_cells, next_head) = next.map_or((&[][..], 0), |(v, head)| (&v.cells[..], head));
        let mut ahead = Prefetcher::new(from_head(next_head), self.shape, next_cells);

        let seen = visit.viewers.iter().fold(0, |seen, &(_, lanes)| seen | lanes);
        let cells = visit.cells.map(|cell| cell as usize * self.shape.cell_strips());
        let halves: &[[[usize; LANES]; 2]; 2] = bytemuck::cast_ref(&cells);
        vectorize!(isa, |s| for half in 0..2 {
            if (seen >> (half * PAGE / 2)) as u32 != 0 {
                page.load_half(s, from_head(kv_head), &halves[half], half, &mut ahead);
            } else {
                (0..PAGE / 2).for_each(|_| ahead.step(s));
            }
        });
    }
}
