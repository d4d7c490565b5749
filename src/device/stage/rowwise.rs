//! Small nodes, fused: a token goes through all of them while it is in the cache.

use super::{InputLayout, Shared};
use crate::device::ffi::*;
use crate::device::tensor::{Rows, Tensor};
use crate::kernels::LANES;
use crate::kernels::product::{self, Encoding};
use crate::kernels::rowwise::{self, Binary, Pairing};
use std::slice;

/// Rows in a task. Neighbours in a product's input share cache lines, so they share a thread.
const TASK_ROWS: usize = 4;

/// One node's work on each row of `input`.
pub struct Step<'a> {
    input: Rows,
    action: Action<'a>,
}

enum Action<'a> {
    /// Copies the row to `out`, unless it is there, and changes it.
    Change {
        out: Rows,
        change: Change,
    },
    /// Writes it to a cell of the KV pool.
    Store {
        pool: Tensor<'a>,
        cells: Tensor<'a>,
    },
    Quantize(Encoding, InputLayout),
}

enum Change {
    Combine(Binary, Rows),
    Normalize { width: usize, epsilon: f32 },
    Rotate(Pairing, Rows),
}

impl<'a> Step<'a> {
    /// The step for an element-wise node, a norm or a write to the pool, if we have one.
    pub fn for_node(node: Tensor<'a>) -> Option<Step<'a>> {
        if node.op == GGML_OP_SET_ROWS {
            return Step::store(node);
        }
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

    pub fn quantize(input: Rows, encoding: Encoding) -> Step<'a> {
        Step { input, action: Action::Quantize(encoding, InputLayout::of(input)) }
    }

    fn change(node: Tensor<'a>, dimensions: usize) -> Option<Step<'a>> {
        let (mut input, out) =
            (Rows::new(node.source(0)?, dimensions)?, Rows::new(node, dimensions)?);
        let binary = match node.op {
            GGML_OP_ADD => Binary::Add,
            GGML_OP_MUL => Binary::Multiply,
            GGML_OP_GLU if node.op_params[0] == GGML_GLU_OP_SWIGLU as i32 => Binary::Gate,
            GGML_OP_RMS_NORM => {
                let change =
                    Change::Normalize { width: node.shape()[0], epsilon: node.float_parameter(0) };
                return Some(Step { input, action: Action::Change { out, change } });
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
        if other == out && binary != Binary::Gate {
            (input, other) = (other, input);
        }
        let change = Change::Combine(binary, other);
        (!other.overlaps(&out)).then_some(Step { input, action: Action::Change { out, change } })
    }

    fn store(node: Tensor<'a>) -> Option<Step<'a>> {
        let (input, cells) = (Rows::new(node.source(0)?, 1)?, node.source(1)?);
        let plain = [node.type_, cells.type_] == [GGML_TYPE_F16, GGML_TYPE_I64]
            && node.ne[2..] == [1, 1]
            && cells.is_leaf();
        plain.then_some(Step { input, action: Action::Store { pool: node, cells } })
    }

    fn written(&self) -> Option<&Rows> {
        match &self.action {
            Action::Change { out, .. } => Some(out),
            _ => None,
        }
    }

    /// Whether this step could overwrite what `other` uses of another row.
    fn clobbers(&self, other: &Step) -> bool {
        self.written().is_some_and(|out| match &other.action {
            Action::Change { out: theirs, change: Change::Combine(_, operand) } => {
                [&other.input, theirs, operand].iter().any(|rows| out.crosses(rows))
            }
            Action::Change { out: theirs, .. } => out.crosses(&other.input) || out.crosses(theirs),
            Action::Store { cells, .. } => out.crosses(&other.input) || out.meets(cells.extent()),
            Action::Quantize(..) => out.crosses(&other.input),
        })
    }

    /// # Safety
    /// As for [`Stage::run`](super::Stage::run), and no other thread uses this row.
    unsafe fn run(&self, row: usize, Shared { isa, input, .. }: Shared) {
        // SAFETY: `RowStage` joins only steps that keep to their own row. An operand never
        // overlaps `out`, and the input is read only through a raw copy if it does. llama.cpp gives
        // each row a cell of its own, and `InputLayout` gives it blocks of its own.
        unsafe {
            match &self.action {
                Action::Change { out, change } => {
                    if self.input != *out {
                        out.start(row).copy_from(self.input.start(row), out.width);
                    }
                    let out = out.get_mut(row);
                    match *change {
                        Change::Combine(how, other) => {
                            rowwise::combine(isa, how, out, other.get(row))
                        }
                        Change::Normalize { width, epsilon } => {
                            rowwise::normalize(isa, out, width, epsilon)
                        }
                        Change::Rotate(pairing, turned) => {
                            rowwise::rotate(isa, pairing, out, turned.get(row))
                        }
                    }
                }
                Action::Store { pool, cells } => {
                    let cell = cells.values::<i64>()[row] as usize;
                    assert!(cell < pool.shape()[1]);
                    let start = pool.data.byte_add(cell * pool.nb[1]).cast();
                    let cell = slice::from_raw_parts_mut(start, self.input.width / LANES);
                    rowwise::narrow(isa, self.input.get(row), cell);
                }
                Action::Quantize(encoding, layout) => {
                    let (first, stride) = layout.place(row);
                    let emit = |index, block| input.add(first + index * stride).write(block);
                    product::quantize(isa, *encoding, self.input.get(row).as_flattened(), emit);
                }
            }
        }
    }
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
    pub(super) unsafe fn run(&self, task: usize, shared: Shared) {
        for row in task * TASK_ROWS..self.rows().min((task + 1) * TASK_ROWS) {
            // SAFETY: the caller's promise; a row is in one task.
            self.steps.iter().for_each(|step| unsafe { step.run(row, shared) });
        }
    }
}
