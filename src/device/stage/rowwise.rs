//! Small nodes, fused: a token goes through all of them while it is in the cache.

use super::input::Place;
use super::{InputLayout, Shared};
use crate::device::cells::Cells;
use crate::device::ffi::*;
use crate::device::matrix::Matrix;
use crate::device::tensor::{Rows, Tensor, meet};
use crate::kernels::LANES;
use crate::kernels::product;
use crate::kernels::rowwise::{self, Activation, Binary, Pairing};

/// Rows in a task. Neighbours in a product's input share cache lines, so they share a thread.
const TASK_ROWS: usize = 4;

/// One node's work on each row of `input`.
pub struct Step<'a> {
    input: Rows,
    action: Action<'a>,
}

enum Action<'a> {
    /// Copies the row to `out`, unless it is there, and changes it.
    Change { out: Rows, change: Change<'a> },
    /// Writes it to the cell that `indices` has for it, or else to that of its own index.
    Store { cells: Cells<'a>, indices: Option<Tensor<'a>> },
    /// Replaces it by the row of a matrix that some indices have for it.
    LookUp(Matrix<'a>, Tensor<'a>),
    /// Makes it a row of a product's input, or one for each expert that it has chosen.
    Encode(InputLayout),
}

enum Change<'a> {
    Combine(Binary, Rows),
    Activate(Activation),
    Scale(f32),
    /// Scales each of its parts by one of these numbers.
    Weigh(Tensor<'a>),
    Normalize {
        width: usize,
        epsilon: f32,
        centers: bool,
    },
    Rotate(Pairing, Rows),
    /// Multiplies each stretch of this width by a Hadamard matrix.
    Mix(usize),
}

/// The activation of a unary node, or of a gated one.
pub fn activation(node: Tensor) -> Option<Activation> {
    Some(match (node.op, node.op_params[0] as u32) {
        (GGML_OP_UNARY, GGML_UNARY_OP_RELU) | (GGML_OP_GLU, GGML_GLU_OP_REGLU) => Activation::Relu,
        (GGML_OP_UNARY, GGML_UNARY_OP_SILU) | (GGML_OP_GLU, GGML_GLU_OP_SWIGLU) => Activation::Silu,
        (GGML_OP_UNARY, GGML_UNARY_OP_GELU) | (GGML_OP_GLU, GGML_GLU_OP_GEGLU) => Activation::Gelu,
        (GGML_OP_UNARY, GGML_UNARY_OP_GELU_QUICK) | (GGML_OP_GLU, GGML_GLU_OP_GEGLU_QUICK) => {
            Activation::QuickGelu
        }
        _ => return None,
    })
}

impl<'a> Step<'a> {
    /// The step for an element-wise node or a norm, if we have one.
    pub fn for_node(node: Tensor<'a>) -> Option<Step<'a>> {
        // A token's heads make one row where they can, as they do in the steps around this one.
        let with_heads = (node.ne[2] > 1).then(|| Step::change(node, 2));
        with_heads.flatten().or_else(|| Step::change(node, 1))
    }

    /// The step for a rotary embedding, given its `turned` basis for each token.
    pub fn rotate(node: Tensor<'a>, pairing: Pairing, turned: Rows) -> Option<Step<'a>> {
        let (input, out) = (Rows::new(node.source(0)?, 2)?, Rows::new(node, 2)?);
        Some(Step {
            input,
            action: Action::Change { out, change: Change::Rotate(pairing, turned) },
        })
    }

    pub fn look_up(node: Tensor, matrix: Matrix<'a>, indices: Tensor<'a>) -> Option<Step<'a>> {
        Some(Step { input: Rows::of_any_width(node)?, action: Action::LookUp(matrix, indices) })
    }

    pub fn encode(input: Rows, layout: InputLayout) -> Step<'a> {
        Step { input, action: Action::Encode(layout) }
    }

    pub fn store(input: Rows, cells: Cells<'a>, indices: Option<Tensor<'a>>) -> Step<'a> {
        Step { input, action: Action::Store { cells, indices } }
    }

    /// The step for a product with a Hadamard matrix, whose rows belong to so many `tokens`.
    pub fn mix(node: Tensor, tokens: usize) -> Option<Step<'a>> {
        let [input, out] = [node.source(1)?, node].map(|rows| Rows::new(rows, 1)?.joined(tokens));
        let change = Change::Mix(node.shape()[0]);
        Some(Step { input: input?, action: Action::Change { out: out?, change } })
    }

    fn change(node: Tensor<'a>, dimensions: usize) -> Option<Step<'a>> {
        let (mut input, out) =
            (Rows::new(node.source(0)?, dimensions)?, Rows::new(node, dimensions)?);
        let unary = |change| Some(Step { input, action: Action::Change { out, change } });
        // What rounds differently from ggml must not be ours only when heads are joined, since one
        // token's are not.
        let is_whole = node.shape()[0].is_multiple_of(LANES);
        let binary = match node.op {
            GGML_OP_SCALE if node.float_parameter(1) == 0.0 => {
                return unary(Change::Scale(node.float_parameter(0)));
            }
            GGML_OP_MUL if let Some(weights) = row_weights(node) => {
                return unary(Change::Weigh(weights));
            }
            GGML_OP_ADD => Binary::Add,
            GGML_OP_MUL => Binary::Multiply,
            GGML_OP_GLU if is_whole => Binary::Gate(activation(node)?),
            GGML_OP_UNARY if is_whole => return unary(Change::Activate(activation(node)?)),
            GGML_OP_NORM | GGML_OP_RMS_NORM if is_whole => {
                let (width, epsilon) = (node.shape()[0], node.float_parameter(0));
                return unary(Change::Normalize {
                    width,
                    epsilon,
                    centers: node.op == GGML_OP_NORM,
                });
            }
            _ => return None,
        };
        let second = node.source(1)?;
        let mut other = match second.ne {
            same if same == node.ne => Rows::new(second, dimensions)?,
            [width, 1, 1, 1] if width == node.ne[0] => Rows::new(second, 1)?.repeated(out.count()),
            _ => return None,
        };
        // ggml may put the result in the place of either operand.
        if other == out && !matches!(binary, Binary::Gate(_)) {
            (input, other) = (other, input);
        }
        let change = Change::Combine(binary, other);
        (!other.overlaps(&out)).then_some(Step { input, action: Action::Change { out, change } })
    }

    /// The rows that it reads or writes.
    fn rows(&self) -> impl Iterator<Item = &Rows> {
        let others = match &self.action {
            Action::Change { out, change: Change::Combine(_, operand) } => {
                [Some(out), Some(operand)]
            }
            Action::Change { out, .. } => [Some(out), None],
            _ => [None; 2],
        };
        others.into_iter().flatten().chain([&self.input])
    }

    /// What it reads one entry of, or a few, for each row.
    fn table(&self) -> Option<Tensor<'a>> {
        match self.action {
            Action::Store { indices, .. } => indices,
            Action::LookUp(_, table) | Action::Change { change: Change::Weigh(table), .. } => {
                Some(table)
            }
            _ => None,
        }
    }

    /// Whether this step could overwrite what `other` uses of another row.
    fn clobbers(&self, other: &Step) -> bool {
        let rewrites = |out: &Rows| (out.extent(), other.rows().any(|rows| out.crosses(rows)));
        let (written, crosses) = match &self.action {
            Action::Change { out, .. } => rewrites(out),
            Action::Store { cells: Cells { home, .. }, .. } => {
                (home.extent(), other.rows().any(|rows| meet(rows.extent(), home.extent())))
            }
            Action::LookUp(..) => rewrites(&self.input),
            Action::Encode(_) => return false,
        };
        crosses || other.table().is_some_and(|table| meet(written, table.extent()))
    }

    /// # Safety
    /// As for [`Stage::run`](super::Stage::run), and no other thread uses this row.
    unsafe fn run(&self, row: usize, shared @ Shared { isa, .. }: Shared, places: &mut Vec<Place>) {
        // SAFETY: `RowStage` joins only steps that keep to their own row. An operand never
        // overlaps `out`, and the input is read only through a raw copy if it does. llama.cpp gives
        // each row a cell of its own, and `InputLayout` gives it blocks of its own.
        unsafe {
            match &self.action {
                Action::Change { out, change } => {
                    if self.input != *out {
                        out.start(row).copy_from(self.input.start(row), out.width);
                    }
                    let (out, _) = out.get_mut(row).as_chunks_mut();
                    match *change {
                        Change::Combine(how, other) => {
                            rowwise::combine(isa, how, out, other.get(row).as_chunks().0)
                        }
                        Change::Activate(activation) => rowwise::activate(isa, activation, out),
                        Change::Scale(factor) => rowwise::scale(isa, out, &[factor]),
                        Change::Weigh(weights) => {
                            let weights = weights.values();
                            let parts = weights.len() / self.input.count();
                            rowwise::scale(isa, out, &weights[row * parts..][..parts])
                        }
                        Change::Normalize { width, epsilon, centers } => {
                            if centers {
                                rowwise::center(isa, out, width);
                            }
                            rowwise::normalize(isa, out, width, epsilon)
                        }
                        Change::Mix(width) => rowwise::mix(isa, out, width),
                        Change::Rotate(pairing, turned) => {
                            rowwise::rotate(isa, pairing, out, turned.get(row).as_chunks().0)
                        }
                    }
                }
                Action::Store { cells, indices } => {
                    let cell = indices.map_or(row, |indices| indices.values::<i64>()[row] as usize);
                    cells.write(isa, cell, self.input.get(row));
                }
                Action::LookUp(matrix, indices) => {
                    matrix.read_row(indices.values::<i32>()[row] as usize, self.input.get_mut(row))
                }
                Action::Encode(layout) => {
                    let copies = layout.rows / self.input.count();
                    let place = |copy| layout.place(shared, &*shared.routing, row * copies + copy);
                    places.clear();
                    places.extend((0..copies).map(place));
                    product::encode(isa, layout.encoding, self.input.get(row), |index, block| {
                        places.iter().for_each(|place| place.write(index, block))
                    });
                }
            }
        }
    }
}

/// The second operand of a product, if it is one number for each row of the first.
fn row_weights(node: Tensor) -> Option<Tensor> {
    let weights = node.source(1)?;
    let fits = (weights.type_, weights.ne[0], &weights.ne[1..])
        == (GGML_TYPE_F32, 1, &node.ne[1..])
        && node.shape()[0].is_multiple_of(LANES);
    // SAFETY: only reads the header.
    (fits && unsafe { ggml_is_contiguous(weights.raw()) }).then_some(weights)
}

pub struct RowStage<'a> {
    steps: Vec<Step<'a>>,
}

impl<'a> RowStage<'a> {
    pub fn new(step: Step<'a>) -> RowStage<'a> {
        RowStage { steps: vec![step] }
    }

    /// Whether rows can go through `step` before others have been through the earlier steps. ggml
    /// reuses a tensor's memory as soon as its last reader is done with all of it.
    pub fn admits(&self, step: &Step) -> bool {
        step.input.count() == self.rows()
            && self.steps.iter().all(|earlier| !step.clobbers(earlier) && !earlier.clobbers(step))
    }

    pub fn push(&mut self, step: Step<'a>) {
        self.steps.push(step);
    }

    fn rows(&self) -> usize {
        self.steps[0].input.count()
    }

    pub(super) fn tasks(&self) -> usize {
        self.rows().div_ceil(TASK_ROWS)
    }

    /// # Safety
    /// As for [`Stage::run`](super::Stage::run).
    pub(super) unsafe fn run(&self, task: usize, shared: Shared, places: &mut Vec<Place>) {
        for row in task * TASK_ROWS..self.rows().min((task + 1) * TASK_ROWS) {
            // SAFETY: the caller's promise; a row is in one task.
            self.steps.iter().for_each(|step| unsafe { step.run(row, shared, places) });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::{mem, ptr};

    /// Whether we have a step for `op` on two heads of this `width`, for so many `tokens`.
    fn is_ours(op: ggml_op, variant: u32, width: usize, tokens: usize) -> bool {
        let floats = |place: usize| ggml_tensor {
            type_: GGML_TYPE_F32,
            ne: [width, 2, tokens, 1].map(|size| size as i64),
            nb: [1, width, 2 * width, 2 * width * tokens].map(|count| count * size_of::<f32>()),
            data: ptr::without_provenance_mut(place << 20),
            // SAFETY: the rest is numbers and pointers.
            ..unsafe { mem::zeroed() }
        };
        let [mut first, mut second, mut node] = [1, 2, 3].map(floats);
        (node.op, node.op_params[0]) = (op, variant as i32);
        (node.src[0], node.src[1]) = (&raw mut first, &raw mut second);
        // SAFETY: the headers outlive the step, which is never run.
        Step::for_node(unsafe { Tensor::new(&node) }).is_some()
    }

    #[test]
    fn whose_kernel_rounds_a_value_does_not_depend_on_the_batch() {
        for (op, variant) in [
            (GGML_OP_UNARY, GGML_UNARY_OP_SILU),
            (GGML_OP_GLU, GGML_GLU_OP_GEGLU),
            (GGML_OP_RMS_NORM, 0),
        ] {
            for (width, tokens) in [(40, 1), (40, 3), (48, 1), (48, 3)] {
                assert_eq!(is_ours(op, variant, width, tokens), width == 48, "{op}, {tokens}");
            }
        }
    }
}
