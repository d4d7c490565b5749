//! Where the cells of one KV head lie, and how they are fetched from memory ahead of their use.

use super::cell::{Block, Format};
use super::{PAGE, SHORTS, Visit};
use crate::kernels::simd::{Fetch, Line, Simd};
use std::{ptr, slice};

const LINE: usize = size_of::<Line>();
const BLOCK: usize = size_of::<Block>();

/// The keys or the values of a layer, [encoded](super::encode), on their [shelves](super::Shelves).
#[derive(Clone, Copy)]
pub struct Pool<'a> {
    pub format: Format,
    pub bytes: &'a [u8],
}

/// One KV head of a page's cells.
///
/// It is read in whole lines, of which the last may run on into the next cell. That does no harm:
/// those elements meet a query's zeros, or give results that are dropped.
#[derive(Clone, Copy)]
pub struct Source<'a> {
    pub format: Format,
    /// From this head of the first cell to the pool's end.
    bytes: &'a [u8],
    stride: u16,
    pub cells: &'a [u32; PAGE],
}

impl<'a> Source<'a> {
    /// The head begins at the `first` slot of the pool.
    #[inline]
    pub fn new(Pool { format, bytes }: Pool<'a>, first: usize, visit: &'a Visit) -> Source<'a> {
        let stride = format.bytes().try_into().expect("a valid format");
        Source { format, bytes: &bytes[first * format.bytes()..], stride, cells: &visit.slots }
    }

    /// Moves the cells to `room` if a last line would run past the pool's end.
    #[inline]
    pub fn keep_within(&mut self, room: &'a mut Vec<u8>) {
        let last = || self.cells.iter().copied().max().unwrap_or(0);
        if !self.format.size.is_multiple_of(SHORTS)
            && self.start(last() + 1) + LINE > self.bytes.len()
        {
            self.move_to(room);
        }
    }

    #[cold]
    fn move_to(&mut self, room: &'a mut Vec<u8>) {
        const IN_ORDER: [u32; PAGE] = {
            let (mut cells, mut cell) = ([0; PAGE], 0);
            while cell < PAGE {
                cells[cell] = cell as u32;
                cell += 1;
            }
            cells
        };
        let size = self.start(1);
        room.clear();
        self.cells.iter().for_each(|&cell| room.extend(&self.bytes[self.start(cell)..][..size]));
        room.extend([0; LINE]);
        (self.bytes, self.cells) = (room, &IN_ORDER);
    }

    /// The same without each cell's first lines. `BYTES` repeats the format's precision.
    #[inline(always)]
    pub fn skip<const BYTES: bool>(self, lines: usize) -> Source<'a> {
        Source { bytes: &self.bytes[lines * if BYTES { BLOCK } else { LINE }..], ..self }
    }

    /// A cell's first line as 16-bit integers, and its first four bytes.
    #[inline(always)]
    pub fn load<S: Simd, const BYTES: bool>(&self, s: S, cell: u32) -> (S::Ints, i32) {
        // Every cell is in the pool. A bound costs less than a check, of which a page has hundreds.
        let size = if BYTES { BLOCK } else { LINE };
        let last = self.bytes.len().checked_sub(size).expect("a whole line");
        debug_assert!(self.start(cell) <= last);
        let bytes = &self.bytes[self.start(cell).min(last)..][..size];
        let line = if BYTES {
            let block: &Block = bytemuck::from_bytes(bytes);
            s.scale_bytes(&block.bytes, block.factor)
        } else {
            s.load_bytes(bytemuck::from_bytes(bytes))
        };
        (line, bytemuck::pod_read_unaligned(&bytes[..4]))
    }

    /// From narrow types, so that the compiler sees that no sum overflows.
    #[inline(always)]
    fn start(&self, cell: u32) -> usize {
        cell as usize * usize::from(self.stride)
    }

    /// The most cache lines that a cell touches.
    fn span(&self) -> usize {
        let alignment = LINE.min(1 << self.stride.trailing_zeros());
        (self.start(1) + LINE - alignment).div_ceil(LINE)
    }
}

/// Memory rests whenever no line is on order, and the CPU drops the orders that its short queue
/// has no room for. So every loop over one page takes a few steps through the next.
#[derive(Default)]
pub struct Prefetcher<'a> {
    /// For keys and for values: the first cell, and the distance to the next.
    heads: [(*const u8, usize); 2],
    /// Of one cell.
    lines: usize,
    cells: slice::Iter<'a, u32>,
    /// The cell at hand: its next lines, and how many are left.
    next: [*const u8; 2],
    left: usize,
}

impl<'a> Prefetcher<'a> {
    #[inline]
    pub fn new(sources: &[Source; 2], visit: &'a Visit) -> Self {
        Prefetcher {
            heads: sources.each_ref().map(|source| (source.bytes.as_ptr(), source.start(1))),
            lines: sources[0].span().max(sources[1].span()),
            cells: visit.slots[visit.seen.clone()].iter(),
            next: [ptr::null(); 2],
            left: 0,
        }
    }

    /// Asks for one more line of keys, and one of values.
    #[inline(always)]
    pub fn step<S: Simd>(&mut self, s: S) {
        if self.left == 0 {
            let Some(&cell) = self.cells.next() else { return };
            for (next, (first, stride)) in self.next.iter_mut().zip(self.heads) {
                *next = first.wrapping_add(cell as usize * stride);
            }
            self.left = self.lines;
        }
        for next in &mut self.next {
            s.prefetch(*next, Fetch::Later);
            *next = next.wrapping_add(LINE);
        }
        self.left -= 1;
    }
}
