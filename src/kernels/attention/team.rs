//! Rows that read their pages together.
//!
//! A row takes its cells in pages of [`PAGE`] positions, in order, wherever they lie in the pool.
//! That fixes the order of its sums.

use super::mask::{Mask, Strand};
use super::{PAGE, Shelves};
use std::collections::HashMap;
use std::ops::Range;

/// Rows that begin with the same page, and the pages of them all, in order.
pub struct Team {
    pub members: Vec<Member>,
    pub visits: Vec<Visit>,
    pub shelves: Shelves,
}

#[derive(Clone, Copy)]
pub struct Member {
    pub row: usize,
    /// Known only if the mask has distances.
    pub position: usize,
}

/// One page, and the rows that see it.
pub struct Visit {
    pub page: usize,
    /// A cell for each position. Where no row sees one, it repeats another.
    pub cells: [u32; PAGE],
    /// Where the first head of each lies.
    pub slots: [u32; PAGE],
    /// An index into [`Team::members`], and a bit for each position that this row sees.
    pub viewers: Vec<(usize, u64)>,
    /// From the first position that some row sees to the last.
    pub seen: Range<usize>,
}

impl Team {
    /// Takes rows of some strands, each with the positions that it sees.
    pub(super) fn new(
        mask: &Mask,
        heads: usize,
        rows: &[(&Strand, &(usize, Range<usize>))],
    ) -> Team {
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
        let shelves = Shelves { cells: mask.capacity, heads };
        let visits = pages.into_iter().map(|((page, cells), viewers)| {
            let lanes = viewers.iter().fold(0, |seen, &(_, lanes)| seen | lanes);
            let seen = lanes.trailing_zeros() as usize..PAGE - lanes.leading_zeros() as usize;
            let slots = cells.map(|cell| shelves.slot(cell as usize, 0) as u32);
            Visit { page, cells, slots, viewers, seen }
        });
        let members = rows.iter().map(|&(strand, &(row, _))| Member {
            row,
            position: mask.own_position(strand, row).unwrap_or(0),
        });
        Team { members: members.collect(), visits: visits.collect(), shelves }
    }
}
