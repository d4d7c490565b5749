//! What our kernel asks of a layer's attention, whichever nodes spell it.

use super::Store;
use crate::device::cells::{Cells, Layout, precision};
use crate::device::ffi::*;
use crate::device::stage::{Form, Sight};
use crate::device::tensor::{Rows, Tensor};
use crate::kernels::attention::{Bias, Format, Precision, Scoring, Shape};

pub struct Layer<'a> {
    pub form: Form<'a>,
    /// Of the keys, and of the values.
    pub writers: [Writer<'a>; 2],
    /// The other nodes that it replaces.
    pub idle: Vec<Tensor<'a>>,
}

/// A node, and the cells that it stands for the writing of.
pub type Writer<'a> = (Tensor<'a>, Store<'a>);

impl<'a> Layer<'a> {
    /// The queries, keys and values are laid out as `[element, token, head]`. The mask must be
    /// there before the graph runs.
    pub fn new(
        [queries, keys, values]: [Tensor<'a>; 3],
        writers: [Writer<'a>; 2],
        mask: Option<Tensor<'a>>,
        scoring: Scoring<'static>,
        out: Rows,
    ) -> Option<Layer<'a>> {
        let [key_size, rows, heads, 1] = queries.shape() else { return None };
        let ([_, seen, kv_heads, _], [value_size, ..]) = (keys.shape(), values.shape());
        let cells = writers.map(|(_, store)| store.cells);
        let covered = (queries.type_, queries.nb[0]) == (GGML_TYPE_F32, size_of::<f32>())
            && keys.ne[1..] == values.ne[1..]
            && key_size == cells[0].layout.format.size
            && heads.is_multiple_of(kv_heads)
            && mask.is_none_or(|mask| {
                matches!(mask.type_, GGML_TYPE_F16 | GGML_TYPE_F32)
                    && mask.shape() == [seen, rows, 1, 1]
            });
        let shape = Shape { heads, kv_heads, key_size, value_size };
        let has_distances = matches!(scoring.bias, Some(Bias::Distance(_)));
        let sight = Sight { shape, rows, cells: seen, mask, has_distances };
        let written = writers[0].1.indices;
        let form =
            Form { sight, queries, cells, written, out, scoring, sinks: None, buckets: None };
        covered.then_some(Layer { form, writers, idle: Vec::new() })
    }
}

impl<'a> Store<'a> {
    /// `None` unless a row has all the heads of a cell, and our kernel can hold them.
    pub fn new(input: Rows, cells: Cells<'a>, indices: Option<Tensor<'a>>) -> Option<Store<'a>> {
        let Layout { heads, format, .. } = cells.layout;
        let fits = input.width == heads * format.size && format.is_valid();
        fits.then_some(Store { input, cells, indices })
    }
}

/// The last of the `earlier` nodes to write to the KV pool that `view` shows to attention.
pub fn pool_writer<'a>(view: Tensor<'a>, earlier: &[Tensor<'a>]) -> Option<Writer<'a>> {
    let (home, [seen_size, _, heads, 1]) = (view.base(), view.shape()) else { return None };
    let [width, cells, 1, 1] = home.shape() else { return None };
    // In latent attention, values are seen as the start of the keys.
    let format = Format { precision: precision(home)?, size: width / heads };
    let is_pool = home.pools().is_some()
        && view.data == home.data
        && seen_size <= format.size
        && view.nb[1..3] == [heads * format.bytes(), format.bytes()];
    let writes = |node: &&Tensor| node.base() == home && node.computes();
    let writer = *is_pool.then(|| earlier.iter().rfind(writes))??;
    let (source, indices) = (writer.source(0)?, writer.source(1)?);
    let by_indices = writer.op == GGML_OP_SET_ROWS
        && (indices.is_leaf() && indices.type_ == GGML_TYPE_I64)
        && source.ne[2..] == [1, 1];
    let cells = Cells { home, data: home.data.cast(), layout: Layout { cells, heads, format } };
    Some((
        writer,
        Store::new(Rows::of_any_width(source).filter(|_| by_indices)?, cells, Some(indices))?,
    ))
}

/// The writing of a batch's own keys or values, as 16-bit cells, at some `offset` into `home`.
pub fn batch_store<'a>(source: Tensor, home: Tensor<'a>, offset: usize) -> Option<Store<'a>> {
    let [size, cells, heads, 1] = source.shape() else { return None };
    let format = Format { precision: Precision::Shorts, size };
    let (data, layout) =
        (home.data.wrapping_byte_add(offset).cast(), Layout { cells, heads, format });
    let fits = offset + layout.bytes() <= home.extent().len();
    Store::new(Rows::of_heads(source).filter(|_| fits)?, Cells { home, data, layout }, None)
}
