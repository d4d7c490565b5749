//! Keys and values as our attention keeps them, in the room that llama.cpp has made for its own.
//!
//! They are encoded as they are written, and lie in an order of our own. No stock kernel can read them.

use super::ffi::*;
use super::tensor::Tensor;
use crate::kernels::Isa;
use crate::kernels::attention::{self, Format, History, Pool, Precision, Shelves};
use std::collections::HashMap;
use std::ops::Range;
use std::slice;

/// The keys or the values of one layer: a KV pool, or those of one batch.
#[derive(Clone, Copy)]
pub struct Cells<'a> {
    /// The tensor whose room they take.
    pub home: Tensor<'a>,
    /// In its memory, unless they are to outlast it.
    pub data: *mut u8,
    pub layout: Layout,
}

impl Cells<'_> {
    /// # Safety
    /// Their memory is allocated, and nothing writes to it while the result lives.
    pub unsafe fn read<'a>(&self) -> Pool<'a> {
        // SAFETY: the caller's promise.
        let bytes = unsafe { slice::from_raw_parts(self.data, self.layout.bytes()) };
        Pool { format: self.layout.format, bytes }
    }

    /// Encodes all the `heads` of one cell.
    ///
    /// # Safety
    /// Their memory is allocated, and nothing else uses this cell.
    pub unsafe fn write(&self, isa: Isa, cell: usize, heads: &[f32]) {
        let layout @ Layout { format, .. } = self.layout;
        assert!(cell < layout.cells);
        // SAFETY: the caller's promise.
        let outs = (0..layout.heads).map(|head| unsafe {
            slice::from_raw_parts_mut(self.data.add(layout.place(cell, head)), format.bytes())
        });
        attention::encode(isa, format.precision, heads.chunks(format.size).zip(outs));
    }
}

/// What our cells hold in the room of a tensor's type.
pub fn precision(tensor: Tensor) -> Option<Precision> {
    match tensor.type_ {
        GGML_TYPE_F16 => Some(Precision::Shorts),
        GGML_TYPE_Q8_0 => Some(Precision::Bytes),
        _ => None,
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Layout {
    pub cells: usize,
    pub heads: usize,
    pub format: Format,
}

impl Layout {
    pub fn bytes(self) -> usize {
        self.cells * self.heads * self.format.bytes()
    }

    /// A head's first byte.
    fn place(self, cell: usize, head: usize) -> usize {
        Shelves { cells: self.cells, heads: self.heads }.slot(cell, head) * self.format.bytes()
    }
}

/// What lasts from graph to graph about the KV pools in one buffer, by their addresses. `None` is
/// a pool that stock kernels use.
#[derive(Default)]
pub struct Pools(HashMap<usize, Option<Record>>);

/// Of a pool that is ours.
pub struct Record {
    layout: Layout,
    pub history: History,
}

#[derive(Debug, thiserror::Error)]
#[error("a graph would have both our kernels and llama.cpp's use one KV pool")]
pub struct MixedUse;

impl Pools {
    /// A pool's first graph decides whose it is, and later ones must agree.
    pub fn claim(&mut self, pool: Tensor, layout: Option<Layout>) -> Result<(), MixedUse> {
        let fresh = || layout.map(|layout| Record { layout, history: History::default() });
        let known = self.0.entry(pool.data.addr()).or_insert_with(fresh);
        (known.as_ref().map(|record| record.layout) == layout).then_some(()).ok_or(MixedUse)
    }

    pub fn get(&mut self, pool: Tensor) -> Option<&mut Record> {
        self.0.get_mut(&pool.data.addr())?.as_mut()
    }
}

impl Record {
    /// llama.cpp saves and restores a sequence by ranges of `bytes` in a `view` of the pool, as if
    /// they lay cell by cell. Calls `visit` with each piece: where it lies, and its part of the range.
    pub fn visit(
        &mut self,
        view: Tensor,
        bytes: Range<usize>,
        writes: bool,
        mut visit: impl FnMut(*mut u8, Range<usize>),
    ) {
        let (pool, layout) = (view.base().data.cast::<u8>(), self.layout);
        let (start, head_bytes) =
            (view.data.addr() - pool.addr() + bytes.start, layout.format.bytes());
        let mut done = 0;
        while done < bytes.len() {
            let (index, skipped) = ((start + done) / head_bytes, (start + done) % head_bytes);
            let (cell, head) = (index / layout.heads, index % layout.heads);
            let end = bytes.len().min(done + head_bytes - skipped);
            visit(pool.wrapping_add(layout.place(cell, head) + skipped), done..end);
            if writes && head == 0 {
                self.history.record(cell);
            }
            done = end;
        }
    }
}
