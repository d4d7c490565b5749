//! Attention over cells of keys and values: those of a shared pool, or of one batch.
//!
//! A page of cells is read once for all the rows that see it and all the heads of a group. Both
//! products run in 16-bit integers, which is twice as fast as in floats, about as precise as half
//! precision, and exact in any order. The softmax runs on from page to page.

mod cell;
mod mask;
mod page;
mod plan;
mod queries;
mod source;
#[cfg(test)]
mod tests;

pub use cell::{Side, encode};
pub use mask::{History, Mask, MaskValues};
pub use plan::Plan;

use super::Isa;
use super::simd::{LANES, vectorize};
use page::Page;
use plan::Visit;
use queries::Queries;
use source::{Prefetcher, Source};
use std::f32::consts::LOG2_E;

/// Positions that a row takes at a time.
const PAGE: usize = 64;
/// 16-bit numbers in a cache line.
const SHORTS: usize = 2 * LANES;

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

    /// The lines that one head takes, the last filled up with zeros.
    fn lines(self) -> usize {
        self.head_size.div_ceil(SHORTS)
    }
}

/// One layer's attention.
#[derive(Clone, Copy)]
pub struct Attention<'a> {
    pub shape: Shape,
    /// Multiplies the scores.
    pub scale: f32,
    /// Both are [encoded](encode), and laid out as `[KV head][cell][element]`.
    pub keys: &'a [i16],
    pub values: &'a [i16],
}

/// The room that one thread works in.
#[derive(Default)]
pub struct Workspace {
    page: Page,
    queries: Queries,
    /// A query, and the positions of the page that it sees.
    viewers: Vec<(usize, u64)>,
    /// A page's keys and values, if its heads must be filled up to whole lines.
    padded: [Vec<i16>; 2],
}

impl Attention<'_> {
    /// Computes one task of a plan. `query` and `out` give the vector of a row and a head.
    pub fn run<'a>(
        &self,
        isa: Isa,
        (plan, index): (&Plan, usize),
        work: &mut Workspace,
        query: impl Fn(usize, usize) -> &'a [f32],
        out: impl Fn(usize, usize) -> &'a mut [f32],
    ) {
        let Some((team, kv_heads)) = plan.task(index) else { return };
        let group = self.shape.group();
        let heads = kv_heads.start * group..kv_heads.end * group;
        let members = || team.rows.iter().flat_map(|&row| heads.clone().map(move |h| (row, h)));

        work.page.resize(self.shape.lines());
        work.queries.reset(self.shape.lines());
        vectorize!(isa, |s| for (row, head) in members() {
            work.queries.push(s, query(row, head), self.scale * LOG2_E);
        });

        // Each head, page by page; and then where this thread's next task is likely to begin.
        let reads = kv_heads.clone().flat_map(|h| team.visits.iter().map(move |visit| (visit, h)));
        let after = plan.task(index + 1).map(|(team, heads)| (&team.visits[0], heads.start));
        let mut ahead = reads.clone().skip(1).chain(after);
        for (visit, kv_head) in reads {
            let (source, next) = match self.shape.head_size.is_multiple_of(SHORTS) {
                true => (self.source(visit, kv_head), ahead.next()),
                false => (self.pad(visit, kv_head, &mut work.padded), None),
            };
            let next = next.map(|(visit, kv_head)| Prefetcher::new(self.source(visit, kv_head)));
            let next = work.page.load(isa, &source, next.unwrap_or_default());
            work.viewers.clear();
            for &(member, lanes) in &visit.viewers {
                let first = member * heads.len() + kv_head * group - heads.start;
                work.viewers.extend((first..first + group).map(|query| (query, lanes)));
            }
            work.queries.attend(isa, &work.page, &work.viewers, next);
        }

        vectorize!(isa, |s| for (index, (row, head)) in members().enumerate() {
            work.queries.finish(s, index, out(row, head));
        });
    }

    /// The keys and the values of one head.
    fn head(&self, kv_head: usize) -> [&[i16]; 2] {
        let length = self.keys.len() / self.shape.kv_heads;
        [self.keys, self.values].map(|cells| &cells[kv_head * length..][..length])
    }

    /// For heads of whole lines.
    fn source<'s>(&'s self, visit: &'s Visit, kv_head: usize) -> Source<'s> {
        let [keys, values] = self.head(kv_head).map(|cells| cells.as_chunks().0);
        let (lines, seen) = (self.shape.lines(), visit.seen.clone());
        Source { keys, values, lines, cells: &visit.cells, seen }
    }

    /// For other heads: copies them to `padded`, where zeros fill up their last lines.
    fn pad<'s>(&self, visit: &Visit, kv_head: usize, padded: &'s mut [Vec<i16>; 2]) -> Source<'s> {
        const IN_ORDER: [u32; PAGE] = {
            let (mut cells, mut cell) = ([0; PAGE], 0);
            while cell < PAGE {
                cells[cell] = cell as u32;
                cell += 1;
            }
            cells
        };
        let (size, lines) = (self.shape.head_size, self.shape.lines());
        for (padded, cells) in padded.iter_mut().zip(self.head(kv_head)) {
            padded.resize(PAGE * lines * SHORTS, 0);
            for (head, &cell) in padded.chunks_mut(lines * SHORTS).zip(&visit.cells) {
                head[..size].copy_from_slice(&cells[cell as usize * size..][..size]);
            }
        }
        let [keys, values] = padded.each_ref().map(|padded| padded.as_chunks().0);
        Source { keys, values, lines, cells: &IN_ORDER, seen: visit.seen.clone() }
    }
}
