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
use std::ops::Range;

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
        let heads = kv_heads.start * self.shape.group()..kv_heads.end * self.shape.group();
        let members = || team.rows.iter().flat_map(|&row| heads.clone().map(move |h| (row, h)));

        work.page.resize(self.shape.strips());
        work.queries.clear();
        vectorize!(isa, |s| for (row, head) in members() {
            work.queries.push(s, query(row, head), self.scale * LOG2_E);
        });

        // After the last page comes the first of the task that this thread is likely to get next.
        let later = team.visits[1..].iter().map(|visit| (&visit.cells[..], kv_heads));
        let next_task =
            plan.task(index + 1).map(|(team, heads)| (&team.visits[0].cells[..], heads));
        let ahead = later.chain([next_task.unwrap_or((&[], kv_heads))]);
        for (visit, (cells, next_heads)) in team.visits.iter().zip(ahead) {
            let strips =
                next_heads.start * self.shape.strips()..next_heads.end * self.shape.strips();
            let ahead = Prefetcher::new(self.cache, cells, self.shape.cell_strips(), strips);
            self.visit(isa, visit, kv_heads, ahead, work);
        }

        vectorize!(isa, |s| for (index, (row, head)) in members().enumerate() {
            work.queries.finish(s, index, out(row, head));
        });
    }

    fn visit(
        &self,
        isa: Isa,
        visit: &Visit,
        kv_heads: &Range<usize>,
        mut ahead: Prefetcher,
        Workspace { page, queries, viewers }: &mut Workspace,
    ) {
        let shape = self.shape;
        let seen = visit.viewers.iter().fold(0, |seen, &(_, lanes)| seen | lanes);
        let cells = visit.cells.map(|cell| cell as usize * shape.cell_strips());
        for (nth, kv_head) in kv_heads.clone().enumerate() {
            let first = kv_head * shape.strips();
            let cache =
                Cache { keys: &self.cache.keys[first..], values: &self.cache.values[first..] };
            let halves: &[[[usize; LANES]; 2]; 2] = bytemuck::cast_ref(&cells);
            vectorize!(isa, |s| for half in 0..2 {
                if (seen >> (half * PAGE / 2)) as u32 != 0 {
                    page.load_half(s, cache, &halves[half], half, &mut ahead);
                } else {
                    (0..PAGE * shape.strips()).for_each(|_| ahead.step(s));
                }
            });

            viewers.clear();
            for &(member, lanes) in &visit.viewers {
                let first = (member * kv_heads.len() + nth) * shape.group();
                viewers.extend((first..first + shape.group()).map(|query| (query, lanes)));
            }
            queries.attend(isa, page, viewers);
        }
    }
}
