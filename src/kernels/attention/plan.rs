//! From a step's mask to tasks, which every layer then reuses.
//!
//! Work is divided by KV heads, which costs nothing. If threads would still be idle it is divided
//! by rows, which reads pages more than once; and then by pages, whose parts must be kept and merged.

use super::mask::{Mask, Strand};
use super::sums::Sums;
use super::team::{Team, Visit};
use super::{PAGE, Shape};
use crate::kernels::{Isa, LANES};
use std::ops::Range;
use std::sync::RwLock;

/// The most queries in a task, so that their sums stay in the second-level cache.
const TASK_QUERIES: usize = 384;
/// Tasks to make for each thread, so that all finish together: where they cost nothing, and else.
const FREE_TASKS: usize = 4;
const COSTLY_TASKS: usize = 2;
/// Reading a page takes about as long as so many queries take to use it.
const READING_COST: usize = 8;
/// Fewer pages than this are not worth a task.
const TASK_PAGES: usize = 4;

#[derive(Default)]
pub struct Plan {
    teams: Vec<Team>,
    tasks: Vec<Task>,
    /// A query head, and the tasks that have its parts.
    merges: Vec<(usize, Range<usize>)>,
}

pub struct Task {
    team: usize,
    pub kv_heads: Range<usize>,
    visits: Range<usize>,
    /// If other tasks have the team's other visits: a slot for each visit, viewer and head.
    pub parts: Option<RwLock<Sums>>,
}

impl Plan {
    pub fn new(isa: Isa, shape: Shape, mask: &Mask, threads: usize) -> Plan {
        let (teams, pieces): (Vec<_>, Vec<_>) =
            form_teams(shape, mask, &mask.strands(isa), threads).into_iter().unzip();
        let least_parts = (FREE_TASKS * threads).div_ceil(teams.len().max(1));
        let mut plan = Plan { teams, ..Plan::default() };
        for (team, pieces) in pieces.into_iter().enumerate() {
            match pieces.min(plan.teams[team].visits.len() / TASK_PAGES) {
                ..2 => plan.divide_heads(shape, team, least_parts),
                pieces => plan.divide_pages(shape, team, pieces),
            }
        }
        plan
    }

    pub fn tasks(&self) -> usize {
        self.tasks.len()
    }

    /// How many there are to run once all tasks are done.
    pub fn merges(&self) -> usize {
        self.merges.len()
    }

    pub(super) fn task(&self, index: usize) -> Option<&Task> {
        self.tasks.get(index)
    }

    pub(super) fn merge(&self, index: usize) -> (usize, &[Task]) {
        let (head, tasks) = self.merges[index].clone();
        (head, &self.tasks[tasks])
    }

    pub(super) fn team(&self, task: &Task) -> &Team {
        &self.teams[task.team]
    }

    pub(super) fn visits(&self, task: &Task) -> &[Visit] {
        &self.team(task).visits[task.visits.clone()]
    }

    fn divide_heads(&mut self, shape: Shape, team: usize, least_parts: usize) {
        let Team { members, visits, .. } = &self.teams[team];
        let parts = least_parts.max((members.len() * shape.heads).div_ceil(TASK_QUERIES));
        let task = |kv_heads| Task { team, kv_heads, visits: 0..visits.len(), parts: None };
        self.tasks.extend(divide(shape.kv_heads, parts).map(task));
    }

    fn divide_pages(&mut self, shape: Shape, team: usize, pieces: usize) {
        for head in 0..shape.kv_heads {
            let first = self.tasks.len();
            self.tasks.extend(divide(self.teams[team].visits.len(), pieces).map(|visits| Task {
                team,
                kv_heads: head..head + 1,
                visits,
                parts: Some(RwLock::default()),
            }));
            let heads = shape.heads_of(&(head..head + 1));
            self.merges.extend(heads.map(|head| (head, first..self.tasks.len())));
        }
    }
}

/// The teams, each with the number of pieces that its pages should be cut into.
fn form_teams(shape: Shape, mask: &Mask, strands: &[Strand], threads: usize) -> Vec<(Team, usize)> {
    // For one KV head.
    let cost = |strand: &Strand| {
        let seen: usize = strand.rows.iter().map(|(_, seen)| seen.len()).sum();
        READING_COST * strand.cells.len() + shape.group() * seen
    };
    let tasks = if threads > 1 { COSTLY_TASKS * threads } else { 1 };
    let share = (shape.kv_heads * strands.iter().map(cost).sum::<usize>()).div_ceil(tasks).max(1);

    // Strands with a prefix in common have the same first cells.
    let prefix = |strand: &Strand| strand.cells.iter().take(PAGE).next_back().copied();
    let mut strands = Vec::from_iter(strands);
    strands.sort_by_key(|strand| prefix(strand));

    let mut teams = Vec::new();
    for kin in strands.chunk_by(|a, b| prefix(a) == prefix(b)) {
        let rows: Vec<_> = kin.iter().flat_map(|&s| s.rows.iter().map(move |r| (s, r))).collect();
        let shares = kin.iter().copied().map(cost).sum::<usize>().div_ceil(share);
        let least = rows.len().div_ceil((TASK_QUERIES / shape.group()).max(1));
        let parts = shares.min(rows.len() * shape.group() / LANES).clamp(least, rows.len());
        // A merge pays only if one head of the team is more than a thread's whole share.
        let pieces = Some(shares.div_ceil(parts)).filter(|&pieces| pieces > COSTLY_TASKS);
        let team = |part| (Team::new(mask, shape.kv_heads, &rows[part]), pieces.unwrap_or(1));
        teams.extend(divide(rows.len(), parts).map(team));
    }
    teams
}

/// Cuts `0..count` into even ranges, at most `parts` of them.
fn divide(count: usize, parts: usize) -> impl Iterator<Item = Range<usize>> {
    let parts = parts.min(count);
    (0..parts).map(move |part| count * part / parts..count * (part + 1) / parts)
}
