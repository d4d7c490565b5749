//! Where one KV head of a page lies, and how it is fetched from memory ahead of its use.

use super::{PAGE, SHORTS};
use crate::kernels::simd::{Fetch, Simd};
use std::ops::Range;
use std::slice;

pub type Shorts = [i16; SHORTS];

pub struct Source<'a> {
    /// This head of every cell.
    pub keys: &'a [Shorts],
    pub values: &'a [Shorts],
    /// Of one cell.
    pub lines: usize,
    pub cells: &'a [u32; PAGE],
    /// The positions that some row sees.
    pub seen: Range<usize>,
}

/// Memory rests whenever no line is on order, and the CPU drops the orders that its short queue
/// has no room for. So every loop over one page takes a few steps through the next.
#[derive(Default)]
pub struct Prefetcher<'a> {
    pools: [&'a [Shorts]; 2],
    lines: usize,
    cells: slice::Iter<'a, u32>,
    /// What is left of the cell at hand.
    rest: Range<usize>,
}

impl<'a> Prefetcher<'a> {
    pub fn new(Source { keys, values, lines, cells, seen }: Source<'a>) -> Self {
        Prefetcher { pools: [keys, values], lines, cells: cells[seen].iter(), rest: 0..0 }
    }

    /// Asks for one more line of keys, and one of values.
    #[inline(always)]
    pub fn step<S: Simd>(&mut self, s: S) {
        if self.rest.is_empty() {
            let Some(&cell) = self.cells.next() else { return };
            self.rest = cell as usize * self.lines..(cell as usize + 1) * self.lines;
        }
        for pool in self.pools {
            s.prefetch(pool.as_ptr().wrapping_add(self.rest.start).cast(), Fetch::Later);
        }
        self.rest.start += 1;
    }
}
