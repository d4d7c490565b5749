//! From a step's mask to lists of cells, which every head and layer then reuses.
//!
//! A row takes its cells in pages of [`PAGE`] positions, in order, wherever they lie in the pool.
//! That fixes the order of its sums. Rows that see the same page read it together.

use super::{PAGE, Shape};
use crate::kernels::Isa;
use crate::kernels::simd::{LANES, Simd, vectorize};
use half::f16;
use std::collections::HashMap;
use std::ops::Range;

/// The most queries in a task, so that their sums stay in the second-level cache.
const TASK_QUERIES: usize = 384;
/// Tasks to make for each thread, where there is a choice, so that all finish together.
const TASKS_PER_THREAD: usize = 4;

/// The position of each cell's token. A cell's index does not tell it, since llama.cpp fills holes
/// in a used pool, and nor does the mask; it follows from what the token saw when it was written.
#[derive(Default)]
pub struct Positions(Vec<u32>);

/// One page, and the rows that see it.
pub struct Visit {
    /// A cell for each position. Where no row sees one, it repeats another.
    pub cells: [u32; PAGE],
    /// An index into [`Team::rows`], and a bit for each position that this row sees.
    pub viewers: Vec<(usize, u64)>,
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

/// Cells at consecutive positions: all that a run of rows from one sequence sees.
struct Strand {
    first_position: usize,
    cells: Vec<u32>,
    /// A row, and the positions that it sees.
    rows: Vec<(usize, Range<usize>)>,
}

impl Plan {
    /// `mask` has a line for each row: minus infinity where it cannot see a cell. `written` has the
    /// cell that each row's own token goes to.
    pub fn new(
        isa: Isa,
        shape: Shape,
        mask: &[f16],
        written: &[i64],
        positions: &mut Positions,
        threads: usize,
    ) -> Plan {
        let teams = form_teams(&positions.trace(isa, mask, written), TASK_QUERIES / shape.group());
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

impl Positions {
    /// Puts the cells of each row in order, and records the positions of those being written.
    fn trace(&mut self, isa: Isa, mask: &[f16], written: &[i64]) -> Vec<Strand> {
        let cells = mask.len() / written.len();
        self.0.resize(cells.max(self.0.len()), 0);
        written.iter().for_each(|&cell| self.0[cell as usize] = u32::MAX);

        let mut strands: Vec<Strand> = Vec::new();
        let (mut visible, mut before) = (CellSet::new(cells), CellSet::new(cells));
        for (row, (line, &own)) in mask.chunks_exact(cells).zip(written).enumerate() {
            visible.read(isa, line);
            let own = own as u32;
            if !strands.last_mut().is_some_and(|last| last.extend(row, own, &mut before, &visible))
            {
                strands.push(self.start_strand(row, &visible));
            }
            let strand = strands.last().expect("just extended or started");
            let index = strand.cells.iter().rposition(|&cell| cell == own).unwrap_or(0);
            self.0[own as usize] = (strand.first_position + index) as u32;
            std::mem::swap(&mut visible, &mut before);
        }
        strands
    }

    fn start_strand(&self, row: usize, visible: &CellSet) -> Strand {
        let mut cells: Vec<u32> = visible.cells().collect();
        cells.sort_by_key(|&cell| self.0[cell as usize]);
        let first = cells.first().map(|&cell| self.0[cell as usize]);
        let first_position = first.filter(|&first| first != u32::MAX).unwrap_or(0) as usize;
        let rows = vec![(row, first_position..first_position + cells.len())];
        Strand { first_position, cells, rows }
    }
}

impl Strand {
    /// Adds `row` if it sees its `own` cell and what the row `before` it saw, less any cells that
    /// have left a sliding window.
    fn extend(&mut self, row: usize, own: u32, before: &mut CellSet, visible: &CellSet) -> bool {
        let Some((_, mut seen)) = self.rows.last().cloned() else { return false };
        while let Some(&oldest) = self.cells.get(seen.start - self.first_position)
            && !visible.has(oldest)
        {
            before.flip(oldest);
            seen.start += 1;
        }
        before.flip(own);
        let follows = !seen.is_empty() && before.has(own) && before == visible;
        if follows {
            self.cells.push(own);
            self.rows.push((row, seen.start..seen.end + 1));
        }
        follows
    }

    /// The cells at the positions of a page.
    fn page(&self, page: usize) -> [u32; PAGE] {
        let index = |lane: usize| (page * PAGE + lane).saturating_sub(self.first_position);
        std::array::from_fn(|lane| self.cells[index(lane).min(self.cells.len() - 1)])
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
        visits: pages.into_iter().map(|((_, cells), viewers)| Visit { cells, viewers }).collect(),
    }
}

/// A bit for each cell.
#[derive(PartialEq)]
struct CellSet(Vec<u64>);

impl CellSet {
    fn new(cells: usize) -> CellSet {
        CellSet(vec![0; cells.div_ceil(64)])
    }

    /// Becomes the visible cells of a mask's line, whose length is a multiple of [`LANES`].
    fn read(&mut self, isa: Isa, line: &[f16]) {
        let parts: &mut [u16] = bytemuck::cast_slice_mut(&mut self.0);
        vectorize!(isa, |s| for (part, values) in parts.iter_mut().zip(line.as_chunks::<LANES>().0)
        {
            *part = s.at_least(s.load_halves(values), s.splat(f32::MIN));
        })
    }

    fn has(&self, cell: u32) -> bool {
        self.0[cell as usize / 64] >> (cell % 64) & 1 == 1
    }

    fn flip(&mut self, cell: u32) {
        self.0[cell as usize / 64] ^= 1 << (cell % 64);
    }

    fn cells(&self) -> impl Iterator<Item = u32> {
        (0..).step_by(64).zip(&self.0).flat_map(|(first, &word)| {
            let rests = std::iter::successors(Some(word), |rest| Some(rest & rest.wrapping_sub(1)));
            rests.take_while(|&rest| rest != 0).map(move |rest| first + rest.trailing_zeros())
        })
    }
}
