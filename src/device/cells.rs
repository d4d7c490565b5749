//! Keys and values as our attention keeps them, in the room that llama.cpp has made for F16 ones.
//!
//! They are encoded as they are written, and lie head by head, so that a head's cells are read as
//! one stream. No stock kernel can read them.

use super::tensor::Tensor;
use crate::kernels::attention::{History, Side};
use std::collections::HashMap;
use std::ops::Range;

/// The keys or the values of one layer: a KV pool, or those of one batch.
#[derive(Clone, Copy)]
pub struct Cells<'a> {
    /// The tensor that llama.cpp has for them.
    pub home: Tensor<'a>,
    /// Its memory, unless they are to outlast it.
    pub data: *mut i16,
    pub side: Side,
    pub layout: Layout,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Layout {
    pub cells: usize,
    pub heads: usize,
    pub head_size: usize,
}

impl Layout {
    /// The index of a head's first element.
    pub fn place(self, cell: usize, head: usize) -> usize {
        (head * self.cells + cell) * self.head_size
    }

    pub fn size(self) -> usize {
        self.place(0, self.heads)
    }

    fn head_bytes(self) -> usize {
        self.head_size * size_of::<i16>()
    }
}

/// What lasts from graph to graph about the KV pools in one buffer, by their addresses. `None` is
/// a pool that stock kernels use.
#[derive(Default)]
pub struct Pools(HashMap<usize, Option<(Layout, History)>>);

#[derive(Debug, thiserror::Error)]
#[error("a graph would have both our kernels and llama.cpp's use one KV pool")]
pub struct MixedUse;

impl Pools {
    /// A pool's first graph decides whose it is, and later ones must agree.
    pub fn claim(&mut self, pool: Tensor, layout: Option<Layout>) -> Result<(), MixedUse> {
        let fresh = || layout.map(|layout| (layout, History::default()));
        let known = self.0.entry(pool.data.addr()).or_insert_with(fresh);
        (known.as_ref().map(|(layout, _)| *layout) == layout).then_some(()).ok_or(MixedUse)
    }

    pub fn history(&mut self, pool: Tensor) -> Option<&mut History> {
        self.get(pool).map(|(_, history)| history)
    }

    fn get(&mut self, pool: Tensor) -> Option<&mut (Layout, History)> {
        self.0.get_mut(&pool.data.addr())?.as_mut()
    }

    /// llama.cpp saves and restores a sequence by ranges of `bytes`, as if they lay cell by cell.
    /// Calls `visit` with each piece: where it lies, and its part of the range.
    pub fn visit(
        &mut self,
        tensor: Tensor,
        bytes: Range<usize>,
        writes: bool,
        mut visit: impl FnMut(*mut u8, Range<usize>),
    ) {
        let (pool, data) = (tensor.base(), tensor.data.cast::<u8>());
        let Some((layout, history)) = self.get(pool) else {
            return visit(data.wrapping_add(bytes.start), 0..bytes.len());
        };
        let (start, head_bytes) =
            (data.addr() - pool.data.addr() + bytes.start, layout.head_bytes());
        let mut done = 0;
        while done < bytes.len() {
            let (index, skipped) = ((start + done) / head_bytes, (start + done) % head_bytes);
            let (cell, head) = (index / layout.heads, index % layout.heads);
            let place = pool.data.cast::<i16>().wrapping_add(layout.place(cell, head));
            let end = bytes.len().min(done + head_bytes - skipped);
            visit(place.cast::<u8>().wrapping_add(skipped), done..end);
            if writes && head == 0 {
                history.record(cell);
            }
            done = end;
        }
    }
}
