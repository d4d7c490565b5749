//! Finds the attention nodes of a graph that our kernel can compute, and the nodes that write
//! their keys and values. It must be all of a pool's uses, or none.

use super::memo::{self, Memo};
use crate::device::cells::{Cells, Layout, MixedUse};
use crate::device::ffi::*;
use crate::device::stage::{Form, Step};
use crate::device::tensor::Tensor;
use crate::kernels::attention::Side;
use std::collections::HashMap;

/// What we make of a node.
#[derive(Clone, Copy)]
pub enum Role<'a> {
    Attends(Form<'a>),
    Writes(Cells<'a>),
    /// Would compute what the memo holds.
    Known,
}

pub type Roles<'a> = HashMap<*mut ggml_tensor, Role<'a>>;

pub fn find<'a>(nodes: &[Tensor<'a>]) -> Result<Roles<'a>, MixedUse> {
    let (mut roles, mut ours) = (Roles::new(), HashMap::new());
    for (index, &node) in nodes.iter().enumerate() {
        if node.op == GGML_OP_FLASH_ATTN_EXT
            && let Some((form, writers)) = form(node, &nodes[..index])
        {
            roles.insert(node.raw(), Role::Attends(form));
            for (writer, cells) in writers.into_iter().zip(form.cells) {
                roles.insert(writer.raw(), Role::Writes(cells));
                ours.insert(cells.home.raw(), cells);
            }
        }
    }

    let others = nodes.iter().filter(|node| node.computes() && !roles.contains_key(&node.raw()));
    let used = others.flat_map(|&node| node.sources().chain([node])).map(Tensor::base);
    let theirs: Vec<Tensor> = used.filter(|tensor| tensor.type_ == GGML_TYPE_F16).collect();
    let has_others = theirs.iter().any(|tensor| ours.contains_key(&tensor.raw()));
    let claims =
        ours.values().map(|cells| (cells.home, Some(cells.layout).filter(|_| !has_others)));
    for (tensor, layout) in claims.chain(theirs.into_iter().map(|tensor| (tensor, None))) {
        tensor.pools().map_or(Ok(()), |mut pools| pools.claim(tensor, layout))?;
    }
    Ok(if has_others { Roles::new() } else { roles })
}

/// Moves to the `memo` the cells that can be kept there. Returns the input that they come from, and
/// whether all are known already.
///
/// # Safety
/// As for [`Memo::follow`].
pub unsafe fn recall<'a>(
    nodes: &[Tensor<'a>],
    roles: &mut Roles<'a>,
    memo: &mut Memo,
    used_once: impl Fn(Tensor) -> bool,
) -> Option<(Tensor<'a>, bool)> {
    let (mut source, mut all_known) = (None, true);
    for node in nodes.iter().filter(|node| node.op == GGML_OP_FLASH_ATTN_EXT) {
        let Some(&Role::Attends(mut form)) = roles.get(&node.raw()) else { continue };
        for cells in form.cells.iter_mut().filter(|cells| used_once(cells.home)) {
            let Some(product) = memo::product_of(cells.home, &used_once) else { continue };
            let input = product.source(1)?;
            let first = *source.get_or_insert_with(|| {
                // SAFETY: the caller's promise.
                unsafe { memo.follow(input) };
                input
            });
            if input == first {
                let is_known;
                (cells.data, is_known) = memo.room(cells.home, product);
                all_known &= is_known;
                match is_known {
                    true => roles.extend([product, cells.home].map(|n| (n.raw(), Role::Known))),
                    false => drop(roles.insert(cells.home.raw(), Role::Writes(*cells))),
                }
            }
        }
        roles.insert(node.raw(), Role::Attends(form));
    }
    source.map(|input| (input, all_known))
}

/// The form of an attention node, and the writers of its keys and values among the `earlier` ones.
fn form<'a>(node: Tensor<'a>, earlier: &[Tensor<'a>]) -> Option<(Form<'a>, [Tensor<'a>; 2])> {
    let (keys, key_writer) = cells(node.source(1)?, Side::Key, earlier)?;
    let (values, value_writer) = cells(node.source(2)?, Side::Value, earlier)?;
    let alike = keys.layout == values.layout && keys.home != values.home;
    let form = Form::new(node, [keys, values], key_writer).filter(|_| alike)?;
    Some((form, [key_writer, value_writer]))
}

/// The cells that `view` shows to attention, and the node that writes them.
fn cells<'a>(
    view: Tensor<'a>,
    side: Side,
    earlier: &[Tensor<'a>],
) -> Option<(Cells<'a>, Tensor<'a>)> {
    let (home, [head_size, seen, heads, 1]) = (view.base(), view.shape()) else { return None };
    let head = head_size * size_of::<i16>();
    let cells = match home.shape() {
        _ if view == home && home.op == GGML_OP_CPY => seen,
        [width, cells, 1, 1]
            if home.pools().is_some()
                && (view.data, width) == (home.data, heads * head_size)
                && view.nb[1..3] == [heads * head, head] =>
        {
            cells
        }
        _ => return None,
    };
    let cells =
        Cells { home, data: home.data.cast(), side, layout: Layout { cells, heads, head_size } };
    let writer = *earlier.iter().rfind(|node| node.base() == home && node.computes())?;
    let usable = home.type_ == GGML_TYPE_F16 && Step::store(writer, cells).is_some();
    usable.then_some((cells, writer))
}
