//! Fetches the next head's keys and values from memory while the present one is being read.
//!
//! Looking further ahead is slower: cells lie at strides that share few cache sets, and would
//! push each other out.

use super::{Cache, Strip};
use crate::kernels::simd::{Fetch, Line, Simd};
use std::slice;

pub struct Prefetcher<'a> {
    /// Begins at the head.
    cache: Cache<'a>,
    cells: slice::Iter<'a, u32>,
    cell_strips: usize,
    head_strips: usize,
}

impl<'a> Prefetcher<'a> {
    pub fn new(cache: Cache<'a>, shape: super::Shape, cells: &'a [u32]) -> Self {
        let (cell_strips, head_strips) = (shape.cell_strips(), shape.strips());
        Prefetcher { cache, cells: cells.iter(), cell_strips, head_strips }
    }

    /// Asks for one more cell.
    #[inline(always)]
    pub fn step<S: Simd>(&mut self, s: S) {
        let Some(&cell) = self.cells.next() else { return };
        for pool in [self.cache.keys, self.cache.values] {
            for strip in 0..self.head_strips {
                let strip = pool.as_ptr().wrapping_add(cell as usize * self.cell_strips + strip);
                for line in 0..size_of::<Strip>() / size_of::<Line>() {
                    s.prefetch(strip.cast::<Line>().wrapping_add(line).cast(), Fetch::Later);
                }
            }
        }
    }
}
