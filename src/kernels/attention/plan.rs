//! From a step's mask to tasks and their pages, which every head and layer then reuses.
//!
//! A row takes its cells in pages of [`PAGE`] positions, in order, wherever they lie in the pool.
//! That fixes the order of its sums. Rows that see the same page read it together.

use super::mask::{Mask, Strand};
use super::{PAGE, Shape};
use crate::kernels::Isa;
use std::collections::HashMap;
use std::ops::Range;

/// The most queries in a task, so that their sums stay in the second-level cache.
const TASK_QUERIES: usize = 384;
/// Tasks to make for each thread, where there is a choice, so that all finish together.
const TASKS_PER_THREAD: usize = 4;

/// One page, and the rows that see it.
pub struct Visit {
    /// A cell for each position. Where no row sees one, it repeats another.
    pub cells: [u32; PAGE],
    /// An index into [`Team::rows`], and a bit for each position that this row sees.
    pub viewers: Vec<(usize, u64)>,
    /// From the first position that some row sees to the last.
    pub seen: Range<usize>,
}

impl Visit {
    fn new(cells: [u32; PAGE], viewers: Vec<(usize, u64)>) -> Visit {
        let lanes = viewers.iter().fold(0, |seen, &(_, lanes)| seen | lanes);
        let seen = lanes.trailing_zeros() as usize..PAGE - lanes.leading_zeros() as usize;
        Visit { cells, viewers, seen }
    }
}

/// Rows that begin with the same page, and the pages of them all, in order.
pub struct Team {
    pub rows: Vec<usize>,
    pub visits: Vec<Visit>,
}

#[derive(Default)]
pub struct Plan {
    teams: Vec<Team>,
    /// A team, and the KV heads to compute for it.
    tasks: Vec<(usize, Range<usize>)>,
}

impl Plan {
    pub fn new(isa: Isa, shape: Shape, mask: &Mask, threads: usize) -> Plan {
        let teams = form_teams(&mask.strands(isa), TASK_QUERIES / shape.group());
        let least_parts = (TASKS_PER_THREAD * threads).div_ceil(teams.len().max(1));
        let mut tasks = Vec::new();
        for (index, team) in teams.iter().enumerate() {
            let parts = least_parts
                .max((team.rows.len() * shape.heads).div_ceil(TASK_QUERIES))
                .min(shape.kv_heads);
            let bound = |part| shape.kv_heads * part / parts;
            tasks.extend((0..parts).map(|part| (index, bound(part)..bound(part + 1))));
        }
        Plan { teams, tasks }
    }

    pub fn tasks(&self) -> usize {
        self.tasks.len()
    }

    pub(super) fn task(&self, index: usize) -> Option<(&Team, &Range<usize>)> {
        self.tasks.get(index).map(|(team, kv_heads)| (&self.teams[*team], kv_heads))
    }
}

fn form_teams(strands: &[Strand], most_rows: usize) -> Vec<Team> {
    // Strands with a prefix in common have the same first cells.
    let mut strands: Vec<&Strand> = strands.iter().filter(|s| !s.cells.is_empty()).collect();
    let prefix = |strand: &Strand| strand.cells[strand.cells.len().min(PAGE) - 1];
    strands.sort_by_key(|strand| prefix(strand));

    let mut teams = Vec::new();
    for kin in strands.chunk_by(|a, b| prefix(a) == prefix(b)) {
        let rows: Vec<_> = kin.iter().flat_map(|&s| s.rows.iter().map(move |r| (s, r))).collect();
        let size = rows.len().div_ceil(rows.len().div_ceil(most_rows.max(1)));
        teams.extend(rows.chunks(size).map(form_team));
    }
    teams
}

fn form_team(rows: &[(&Strand, &(usize, Range<usize>))]) -> Team {
    let mut pages = HashMap::<(usize, [u32; PAGE]), Vec<(usize, u64)>>::new();
    let mut first_member = 0;
    for run in rows.chunk_by(|a, b| std::ptr::eq(a.0, b.0)) {
        let (strand, (_, first)) = run[0];
        let (_, (_, last)) = run[run.len() - 1];
        for page in first.start / PAGE..last.end.div_ceil(PAGE) {
            let below = |position: usize| {
                let count = position.saturating_sub(page * PAGE).min(PAGE);
                u64::MAX.unbounded_shr((PAGE - count) as u32)
            };
            let lanes = run.iter().map(|(_, (_, seen))| below(seen.end) & !below(seen.start));
            let viewers = (first_member..).zip(lanes).filter(|&(_, lanes)| lanes != 0);
            pages.entry((page, strand.page(page))).or_default().extend(viewers);
        }
        first_member += run.len();
    }
    let mut pages: Vec<_> = pages.into_iter().collect();
    pages.sort_unstable_by_key(|&((page, _), _)| page);
    Team {
        rows: rows.iter().map(|(_, (row, _))| *row).collect(),
        visits: pages.into_iter().map(|((_, cells), viewers)| Visit::new(cells, viewers)).collect(),
    }
}
