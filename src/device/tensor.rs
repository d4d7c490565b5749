//! Safe reading of ggml's tensor headers, and the addresses of their rows.

use super::ffi::*;
use crate::kernels::LANES;
use std::ops::{Deref, Range};
use std::{ptr, slice};

/// A node or a leaf of a live graph. Equal if it is the same one.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Tensor<'a>(&'a ggml_tensor);

impl Deref for Tensor<'_> {
    type Target = ggml_tensor;

    fn deref(&self) -> &ggml_tensor {
        self.0
    }
}

impl PartialEq for Tensor<'_> {
    fn eq(&self, other: &Self) -> bool {
        ptr::eq(self.0, other.0)
    }
}

impl<'a> Tensor<'a> {
    /// # Safety
    /// The header, and all that it links to, stays alive and unchanged for `'a`.
    pub unsafe fn new(raw: *const ggml_tensor) -> Tensor<'a> {
        // SAFETY: the caller's promise.
        Tensor(unsafe { &*raw })
    }

    /// A graph's list of nodes.
    ///
    /// # Safety
    /// As for [`new`](Self::new), and nothing else uses the list while the result lives.
    pub unsafe fn nodes<'list>(graph: &ggml_cgraph) -> &'list mut [Tensor<'a>] {
        // SAFETY: the caller's promise; a `Tensor` is laid out as a pointer, and none is null.
        unsafe { slice::from_raw_parts_mut(graph.nodes.cast(), graph.n_nodes as usize) }
    }

    /// Whether just one node reads this one, and llama.cpp itself does not.
    ///
    /// # Safety
    /// `graph` is live, and is this node's.
    pub unsafe fn is_used_once(self, graph: &ggml_cgraph) -> bool {
        // ggml's own look-up is inline in its header: linear probing from the shifted address.
        let ggml_hash_set { size, used, keys } = graph.visited_hash_set;
        let places = (0..size).map(|probe| ((self.raw().addr() >> 4) + probe) % size);
        // SAFETY: the set's arrays and the counts have `size` entries, valid where `used` says so.
        let count = unsafe {
            let is_used = |place: &usize| *used.add(place / 32) >> (place % 32) & 1 == 1;
            let place = places.take_while(is_used).find(|&i| *keys.add(i) == self.raw());
            place.map(|place| *graph.use_counts.add(place))
        };
        // A cast has itself for a source.
        let own = self.sources().filter(|&source| source == self).count() as i32;
        count == Some(1 + own) && self.flags & GGML_TENSOR_FLAG_OUTPUT as i32 == 0
    }

    pub fn raw(self) -> *mut ggml_tensor {
        ptr::from_ref(self.0).cast_mut()
    }

    fn link(self, raw: *mut ggml_tensor) -> Option<Tensor<'a>> {
        // SAFETY: only called on this header's links, which `new` vouches for.
        unsafe { raw.as_ref() }.map(Tensor)
    }

    pub fn source(self, index: usize) -> Option<Tensor<'a>> {
        self.link(self.src[index])
    }

    pub fn sources(self) -> impl Iterator<Item = Tensor<'a>> {
        (0..self.src.len()).filter_map(move |index| self.source(index))
    }

    /// The tensor that owns this one's memory.
    pub fn base(self) -> Tensor<'a> {
        self.link(self.view_src).unwrap_or(self)
    }

    pub fn buffer(self) -> Option<&'a ggml_backend_buffer> {
        // SAFETY: a link of this header.
        unsafe { self.buffer.cast::<ggml_backend_buffer>().as_ref() }
    }

    pub fn shape(self) -> [usize; 4] {
        self.ne.map(|size| size as usize)
    }

    pub fn float_parameter(self, index: usize) -> f32 {
        f32::from_bits(self.op_params[index] as u32)
    }

    /// Whether running this node does anything.
    pub fn computes(self) -> bool {
        let is_view = matches!(
            self.op,
            GGML_OP_NONE | GGML_OP_VIEW | GGML_OP_RESHAPE | GGML_OP_PERMUTE | GGML_OP_TRANSPOSE
        );
        !is_view && self.flags & GGML_TENSOR_FLAG_COMPUTE as i32 != 0 && !self.ne.contains(&0)
    }

    /// Whether the data is there before the graph runs.
    pub fn is_leaf(self) -> bool {
        self.op == GGML_OP_NONE
    }

    /// The addresses from its first byte to its last.
    pub fn extent(self) -> Range<usize> {
        // SAFETY: only reads the header.
        self.data.addr()..self.data.addr() + unsafe { ggml_nbytes(self.0) }
    }

    /// # Safety
    /// The tensor is contiguous and holds `T`s, which nothing writes while the result lives.
    pub unsafe fn values<T>(self) -> &'a [T] {
        // SAFETY: the caller's promise.
        unsafe { slice::from_raw_parts(self.data.cast(), self.extent().len() / size_of::<T>()) }
    }
}

/// Whether two ranges of addresses have any in common.
pub fn meet(a: Range<usize>, b: Range<usize>) -> bool {
    a.start < b.end && b.start < a.end
}

/// A tensor of floats, seen as rows. As a rule, a row is a token.
#[derive(Clone, Copy, PartialEq)]
pub struct Rows {
    data: *mut u8,
    pub width: usize,
    /// The dimensions that number the rows, and their strides in bytes.
    counts: [usize; 3],
    strides: [usize; 3],
}

impl Rows {
    /// A row is the first `dimensions` (1 or 2), which must be dense, and whole vectors.
    pub fn new(tensor: Tensor, dimensions: usize) -> Option<Rows> {
        Rows::in_order(tensor, dimensions, [0, 1, 2, 3]).filter(Rows::is_whole)
    }

    /// A row is the first dimension, which must be dense.
    pub fn of_any_width(tensor: Tensor) -> Option<Rows> {
        Rows::in_order(tensor, 1, [0, 1, 2, 3])
    }

    /// For a tensor that has been permuted for attention: a row is all the heads of a token.
    pub fn of_heads(tensor: Tensor) -> Option<Rows> {
        Rows::in_order(tensor, 2, [0, 2, 1, 3]).filter(Rows::is_whole)
    }

    fn in_order(tensor: Tensor, dimensions: usize, order: [usize; 4]) -> Option<Rows> {
        let [[n0, n1, n2, n3], [s0, s1, s2, s3]] =
            [tensor.shape(), tensor.nb].map(|sizes| order.map(|i| sizes[i]));
        let (width, mut counts, mut strides) = match dimensions {
            1 => (n0, [n1, n2, n3], [s1, s2, s3]),
            _ if s1 == n0 * s0 || n1 == 1 => (n0 * n1, [n2, n3, 1], [s2, s3, 0]),
            _ => return None,
        };
        // One spelling for evenly spaced rows, so that views of one tensor compare as equal.
        if (1..3).all(|i| {
            counts[i] == 1 || strides[i] == counts[..i].iter().product::<usize>() * strides[0]
        }) {
            (counts, strides) = ([counts.iter().product(), 1, 1], [strides[0], 0, 0]);
        }
        let usable = tensor.type_ == GGML_TYPE_F32 && s0 == size_of::<f32>();
        usable.then_some(Rows { data: tensor.data.cast(), width, counts, strides })
    }

    fn is_whole(&self) -> bool {
        self.width.is_multiple_of(LANES)
    }

    /// `count` times the first row.
    pub fn repeated(self, count: usize) -> Rows {
        Rows { counts: [count, 1, 1], strides: [0; 3], ..self }
    }

    /// The same values as `count` longer rows, if they are dense.
    pub fn joined(self, count: usize) -> Option<Rows> {
        let width = self.width * self.count() / count;
        let fits = self.count().is_multiple_of(count)
            && self.extent().len() == count * width * size_of::<f32>();
        let strides = [width * size_of::<f32>(), 0, 0];
        fits.then_some(Rows { width, counts: [count, 1, 1], strides, ..self })
    }

    pub fn count(&self) -> usize {
        self.counts.iter().product()
    }

    /// The addresses from the first row to the last.
    pub fn extent(&self) -> Range<usize> {
        let last: usize = (0..3).map(|i| (self.counts[i] - 1) * self.strides[i]).sum();
        self.data.addr()..self.data.addr() + last + self.width * size_of::<f32>()
    }

    pub fn overlaps(&self, other: &Rows) -> bool {
        meet(self.extent(), other.extent())
    }

    /// Whether a row of one can overlap a row of the other that has another index.
    pub fn crosses(&self, other: &Rows) -> bool {
        self.count() > 1 && self.overlaps(other) && self != other && !self.keeps_step(other)
    }

    /// Whether both are evenly spaced, and each two rows with one index lie within one such space.
    fn keeps_step(&self, other: &Rows) -> bool {
        let [ours, theirs] = [self, other].map(|rows| rows.data.addr());
        let end =
            (ours + self.width * size_of::<f32>()).max(theirs + other.width * size_of::<f32>());
        (self.counts, self.strides) == (other.counts, other.strides)
            && self.counts[0] == self.count()
            && end - ours.min(theirs) <= self.strides[0]
    }

    pub fn start(&self, index: usize) -> *mut f32 {
        let ([n1, n2, _], [s1, s2, s3]) = (self.counts, self.strides);
        let offset = match index < n1 {
            true => index * s1,
            false => index % n1 * s1 + index / n1 % n2 * s2 + index / (n1 * n2) * s3,
        };
        self.data.wrapping_add(offset).cast()
    }

    /// # Safety
    /// The row exists, and nothing writes to it while the result lives.
    pub unsafe fn get<'a>(&self, index: usize) -> &'a [f32] {
        // SAFETY: the caller's promise; `in_order` has checked the type.
        unsafe { slice::from_raw_parts(self.start(index), self.width) }
    }

    /// # Safety
    /// The row exists, and nothing else uses it while the result lives.
    pub unsafe fn get_mut<'a>(&self, index: usize) -> &'a mut [f32] {
        // SAFETY: as above.
        unsafe { slice::from_raw_parts_mut(self.start(index), self.width) }
    }
}
