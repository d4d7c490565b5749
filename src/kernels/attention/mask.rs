//! From a mask to the cells that each row sees, in the order of their positions.

use super::PAGE;
use crate::kernels::Isa;
use crate::kernels::simd::{LANES, Simd, padded, vectorize};
use half::f16;
use std::ops::Range;

/// When each cell was written, which puts a sequence's cells in order. Their indices do not, since
/// llama.cpp fills holes in a used pool. Cells that it has no record of go by their indices.
#[derive(Default)]
pub struct History {
    times: Vec<u64>,
    now: u64,
}

impl History {
    pub fn record(&mut self, cell: usize) {
        self.times.resize(self.times.len().max(cell + 1), 0);
        self.now += 1;
        self.times[cell] = self.now;
    }

    fn time(&self, cell: u32) -> u64 {
        self.times.get(cell as usize).copied().unwrap_or(0)
    }
}

/// A line for each row, with a value for each cell: zero if the row sees it, and else negative.
/// See also [`Mask::has_distances`].
#[derive(Clone, Copy)]
pub enum MaskValues<'a> {
    /// Every row sees every cell.
    Open,
    Halves(&'a [f16]),
    Floats(&'a [f32]),
}

pub struct Mask<'a> {
    pub rows: usize,
    pub cells: usize,
    /// All the cells that there are, of which the mask covers the first.
    pub capacity: usize,
    pub values: MaskValues<'a>,
    /// As for ALiBi: a cell that a row sees has minus its distance, and the others minus infinity.
    pub has_distances: bool,
    pub history: &'a History,
    /// Each row's own cell and its position, if known. Without them, the first cell that a row
    /// sees is taken for position 0, which under a sliding window depends on the batch.
    pub written: &'a [i64],
    pub positions: &'a [i32],
}

/// Cells at consecutive positions: all that a run of rows from one sequence sees.
pub(super) struct Strand {
    first_position: usize,
    pub cells: Vec<u32>,
    /// A row, and the positions that it sees.
    pub rows: Vec<(usize, Range<usize>)>,
}

impl Mask<'_> {
    pub(super) fn strands(&self, isa: Isa) -> Vec<Strand> {
        let mut strands: Vec<Strand> = Vec::new();
        let (mut visible, mut before) = (CellSet::new(self.cells), CellSet::new(self.cells));
        for row in 0..self.rows {
            self.read(isa, row, &mut visible);
            if !strands.last_mut().is_some_and(|last| self.extend(last, row, &mut before, &visible))
            {
                strands.push(self.start(row, &visible));
            }
            std::mem::swap(&mut visible, &mut before);
        }
        strands
    }

    /// Where distances count, the position of a row's own cell. The mask's own numbers will not do:
    /// from 2,048 on, they are rounded.
    pub(super) fn own_position(&self, strand: &Strand, row: usize) -> Option<usize> {
        let own = self.written.get(row).map_or(row as u32, |&cell| cell as u32);
        let index = self.has_distances.then(|| strand.cells.iter().rposition(|&cell| cell == own));
        Some(strand.first_position + index??)
    }

    fn read(&self, isa: Isa, row: usize, visible: &mut CellSet) {
        let line = row * self.cells..(row + 1) * self.cells;
        let parts: &mut [u16] = bytemuck::cast_slice_mut(&mut visible.0);
        let parts = &mut parts[..self.cells.div_ceil(LANES)];
        let least = if self.has_distances { f16::MIN.to_f32() } else { 0.0 };
        vectorize!(isa, |s| for (index, part) in parts.iter_mut().enumerate() {
            let values = match self.values {
                MaskValues::Open => s.splat(0.0),
                MaskValues::Halves(all) => s.load_halves(&padded(&all[line.clone()], index)),
                MaskValues::Floats(all) => s.load(&padded(&all[line.clone()], index)),
            };
            *part = s.at_least(values, s.splat(least));
        });
        if let Some(last) = parts.last_mut() {
            *last &= u16::MAX >> (self.cells.next_multiple_of(LANES) - self.cells);
        }
    }

    fn in_order(&self, set: &CellSet) -> Vec<u32> {
        let mut cells: Vec<u32> = set.cells().collect();
        cells.sort_by_key(|&cell| self.history.time(cell));
        cells
    }

    fn start(&self, row: usize, visible: &CellSet) -> Strand {
        let cells = self.in_order(visible);
        let anchor = self.written.get(row).zip(self.positions.get(row));
        let first_position = anchor.and_then(|(&own, &position)| {
            (position as usize).checked_sub(cells.iter().rposition(|&c| i64::from(c) == own)?)
        });
        let first_position = first_position.unwrap_or(0);
        let rows = vec![(row, first_position..first_position + cells.len())];
        Strand { first_position, cells, rows }
    }

    /// Adds `row` to `strand` if it sees what the row `before` it saw, less any cells that have
    /// left a sliding window, and plus any later ones.
    fn extend(
        &self,
        strand: &mut Strand,
        row: usize,
        before: &mut CellSet,
        visible: &CellSet,
    ) -> bool {
        let Some((_, mut seen)) = strand.rows.last().cloned() else { return false };
        while let Some(&oldest) = strand.cells.get(seen.start - strand.first_position)
            && !visible.has(oldest)
        {
            before.remove(oldest);
            seen.start += 1;
        }
        if seen.is_empty() || !before.become_rest_of(visible) {
            return false;
        }
        let added = self.in_order(before);
        let age = |&cell: &u32| (self.history.time(cell), cell);
        if added.first().is_some_and(|first| Some(age(first)) < strand.cells.last().map(age)) {
            return false;
        }
        strand.rows.push((row, seen.start..seen.end + added.len()));
        strand.cells.extend(added);
        true
    }
}

impl Strand {
    /// The cells at the positions of a page.
    pub fn page(&self, page: usize) -> [u32; PAGE] {
        let index = |lane: usize| (page * PAGE + lane).saturating_sub(self.first_position);
        std::array::from_fn(|lane| self.cells[index(lane).min(self.cells.len() - 1)])
    }
}

/// A bit for each cell.
struct CellSet(Vec<u64>);

impl CellSet {
    fn new(cells: usize) -> CellSet {
        CellSet(vec![0; cells.div_ceil(64)])
    }

    fn has(&self, cell: u32) -> bool {
        self.0[cell as usize / 64] >> (cell % 64) & 1 == 1
    }

    fn remove(&mut self, cell: u32) {
        self.0[cell as usize / 64] &= !(1 << (cell % 64));
    }

    /// Becomes what it lacks of `whole`. Says whether it was a part of that.
    fn become_rest_of(&mut self, whole: &CellSet) -> bool {
        let mut outside = 0;
        for (word, whole) in self.0.iter_mut().zip(&whole.0) {
            outside |= *word & !whole;
            *word = whole & !*word;
        }
        outside == 0
    }

    fn cells(&self) -> impl Iterator<Item = u32> {
        (0..).step_by(64).zip(&self.0).flat_map(|(first, &word)| {
            let rests = std::iter::successors(Some(word), |rest| Some(rest & rest.wrapping_sub(1)));
            rests.take_while(|&rest| rest != 0).map(move |rest| first + rest.trailing_zeros())
        })
    }
}
