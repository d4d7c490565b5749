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
mod scoring;
mod shelves;
mod source;
mod sums;
mod team;
#[cfg(test)]
mod tests;

pub use cell::{Format, Precision, encode};
pub use mask::{History, Mask, MaskValues};
pub use plan::Plan;
pub use scoring::{Bias, BucketBiases, Scoring};
pub use shelves::Shelves;
pub use source::Pool;

use super::Isa;
use super::simd::{LANES, Simd, vectorize};
use page::Page;
use queries::{Look, Queries, Reading};
use source::{Prefetcher, Source};
use std::ops::Range;
use sums::Sums;
use team::{Team, Visit};

/// Positions that a row takes at a time.
const PAGE: usize = 64;
/// 16-bit numbers in a cache line.
const SHORTS: usize = 2 * LANES;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    pub heads: usize,
    pub kv_heads: usize,
    pub key_size: usize,
    /// It may be less than a cell holds: in latent attention, a value is the start of its key.
    pub value_size: usize,
}

impl Shape {
    /// Query heads for each KV head.
    fn group(self) -> usize {
        self.heads / self.kv_heads
    }

    fn heads_of(self, kv_heads: &Range<usize>) -> Range<usize> {
        kv_heads.start * self.group()..kv_heads.end * self.group()
    }
}

/// One layer's attention.
#[derive(Clone, Copy)]
pub struct Attention<'a> {
    pub shape: Shape,
    pub scoring: Scoring<'a>,
    pub keys: Pool<'a>,
    pub values: Pool<'a>,
}

/// The room that one thread works in.
#[derive(Default)]
pub struct Workspace {
    page: Page,
    queries: Queries,
    looks: Vec<Look>,
    sums: Sums,
    /// For the keys and the values at a pool's end.
    rooms: [Vec<u8>; 2],
}

impl Attention<'_> {
    /// Computes one task of a plan. `query` and `out` give the vector of a row and a head.
    pub fn run<'a>(
        &self,
        isa: Isa,
        (plan, index): (&Plan, usize),
        Workspace { page, queries, looks, sums, rooms }: &mut Workspace,
        query: impl Fn(usize, usize) -> &'a [f32],
        out: impl Fn(usize, usize) -> &'a mut [f32],
    ) {
        let Some(task) = plan.task(index) else { return };
        let Attention { shape, ref scoring, keys, values } = *self;
        let (team, heads, group) = (plan.team(task), shape.heads_of(&task.kv_heads), shape.group());
        let mut parts = task.parts.as_ref().map(|parts| parts.write().expect("no task panics"));
        let sums = parts.as_deref_mut().unwrap_or(sums);

        page.resize(shape);
        queries.clear();
        vectorize!(isa, |s| {
            for &member in &team.members {
                for head in heads.clone() {
                    let asker = scoring.asker(s, member, head, shape.heads);
                    queries.push(s, query(member.row, head), scoring.scale, asker);
                }
            }
            match task.parts {
                Some(_) => sums.clear(shape.value_size),
                None => self.begin(s, team, &heads, sums),
            }
        });

        // Each head, page by page; and then where this thread's next task is likely to begin.
        let sources = |visit, head| {
            let first = team.shelves.slot(0, head);
            [Source::new(keys, first, visit), Source::new(values, first, visit)]
        };
        let reads = |task: &'_ plan::Task| {
            let visits = plan.visits(task);
            task.kv_heads.clone().flat_map(move |head| visits.iter().map(move |v| (v, head)))
        };
        let after = plan.task(index + 1).and_then(|task| reads(task).next());
        let mut ahead = reads(task).skip(1).chain(after);
        for (visit, kv_head) in reads(task) {
            let next =
                ahead.next().map(|(visit, head)| Prefetcher::new(&sources(visit, head), visit));
            let mut sources = sources(visit, kv_head);
            sources.iter_mut().zip(&mut *rooms).for_each(|(source, room)| source.keep_within(room));
            let next = page.load(isa, &sources, &visit.seen, next.unwrap_or_default());
            looks.clear();
            for &(member, lanes) in &visit.viewers {
                let query = member * heads.len() + kv_head * group - heads.start;
                let slot = if task.parts.is_some() { sums.grow(group) } else { query };
                looks.extend((0..group).map(|i| Look { query: query + i, slot: slot + i, lanes }));
            }
            queries.attend(isa, &Reading { page, visit, scoring }, looks, sums, next);
        }

        if task.parts.is_none() {
            vectorize!(isa, |s| finish(s, team, &heads, sums, &out));
        }
    }

    /// Computes one merge of a plan, whose tasks must all be done.
    pub fn merge<'a>(
        &self,
        isa: Isa,
        (plan, index): (&Plan, usize),
        Workspace { sums, .. }: &mut Workspace,
        out: impl Fn(usize, usize) -> &'a mut [f32],
    ) {
        let ((head, tasks), group) = (plan.merge(index), self.shape.group());
        let (team, heads) = (plan.team(&tasks[0]), head..head + 1);
        vectorize!(isa, |s| {
            self.begin(s, team, &heads, sums);
            for task in tasks {
                let parts = task.parts.as_ref().and_then(|parts| parts.read().ok());
                let parts = parts.expect("a task that has left its parts");
                let viewers = plan.visits(task).iter().flat_map(|visit| &visit.viewers);
                for (index, &(member, _)) in viewers.enumerate() {
                    sums.absorb(s, member, &parts, index * group + head % group);
                }
            }
            finish(s, team, &heads, sums, &out);
        });
    }

    /// Makes a slot for some `heads` of each member.
    #[inline(always)]
    fn begin<S: Simd>(&self, s: S, team: &Team, heads: &Range<usize>, sums: &mut Sums) {
        let slots = team.members.len() * heads.len();
        sums.clear(self.shape.value_size);
        sums.grow(slots);
        if let Some(sinks) = self.scoring.sinks {
            for (slot, head) in (0..slots).zip(heads.clone().cycle()) {
                sums.sink(s, slot, sinks[head]);
            }
        }
    }
}

/// Writes the results of the slots that [`Attention::begin`] has made.
#[inline(always)]
fn finish<'a, S: Simd>(
    s: S,
    team: &Team,
    heads: &Range<usize>,
    sums: &Sums,
    out: impl Fn(usize, usize) -> &'a mut [f32],
) {
    for (first, member) in (0..).step_by(heads.len()).zip(&team.members) {
        for (slot, head) in (first..).zip(heads.clone()) {
            sums.finish(s, slot, out(member.row, head));
        }
    }
}
