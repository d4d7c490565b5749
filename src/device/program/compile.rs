//! From a graph's nodes to stages of our kernels, and the nodes that need ggml's threads.

use super::attentions::{Role, Roles, Store};
use super::rotation::Rotation;
use crate::device::Device;
use crate::device::ffi::*;
use crate::device::stage::{
    AttentionStage, Choices, InputLayout, Packing, ProductStage, RowStage, SharedPlan, Stage, Step,
    StockStage, activation,
};
use crate::device::tensor::Tensor;
use std::ops::Range;

/// How many nodes ahead another product with the same input is looked for.
const REACH: usize = 24;
/// So many tasks for each thread leave little of a stage's end idle.
const TASKS_PER_THREAD: usize = 3;

/// Moves products with one encoded input next to each other, so that they become one stage. This must
/// happen before ggml lays out the graph's memory.
pub fn gather_products(device: &Device, nodes: &mut [Tensor]) {
    for first in 0..nodes.len() {
        let input = |node: Tensor<'_>| {
            let (matrix, _) = device.product(node)?;
            Some((node.src[1], node.src[2], matrix.format.encoding()))
        };
        let Some(shared) = input(nodes[first]) else { continue };
        let memory = nodes[first].source(1).map(Tensor::base);
        let later = nodes[first + 1..].iter().take(REACH);
        let mut unchanged = later.take_while(|n| !n.computes() || Some(n.base()) != memory);
        if let Some(distance) = unchanged.position(|&node| input(node) == Some(shared)) {
            nodes[first + 1..][..=distance].rotate_right(1);
        }
    }
}

/// A part of a graph, in running order.
pub enum Part<'a> {
    /// A node whose threads must all meet.
    Stock(Tensor<'a>),
    /// Some stages, and the first node that they stand for.
    Ours(Range<usize>, Tensor<'a>),
}

#[derive(Default)]
pub struct Compiled<'a> {
    pub parts: Vec<Part<'a>>,
    pub stages: Vec<Stage<'a>>,
    pub plans: Vec<SharedPlan<'a>>,
    /// Each row's position, if the graph has a rotary embedding.
    pub positions: Option<Tensor<'a>>,
    rotations: Vec<Rotation<'a>>,
    /// The room that the products need for their inputs.
    pub input_lines: usize,
    pub threads: usize,
    /// What the last routing stage has sorted by.
    routed: Option<Choices<'a>>,
}

impl<'a> Compiled<'a> {
    /// `used_once` tells whether only one node, and no caller, reads a node's result.
    pub fn new(
        device: &Device,
        nodes: &[Tensor<'a>],
        roles: &Roles<'a>,
        used_once: impl Fn(Tensor) -> bool,
        threads: usize,
    ) -> Self {
        let (mut compiled, mut left) = (Compiled { threads, ..Compiled::default() }, Vec::new());
        let rotary = nodes.iter().find(|node| node.op == GGML_OP_ROPE);
        compiled.positions = rotary.and_then(|node| node.source(1)).filter(|p| p.is_leaf());
        for &node in nodes.iter().filter(|node| node.computes()) {
            let taken = match node.op {
                _ if let Some(role) = roles.get(&node.raw()) => compiled.attention(role, node),
                GGML_OP_MUL_MAT | GGML_OP_MUL_MAT_ID => compiled.product(device, node, &used_once),
                GGML_OP_GET_ROWS => compiled.lookup(device, node),
                GGML_OP_ROPE => compiled.rotation(node),
                GGML_OP_GLU if compiled.fuse_gate(node, &used_once) => Some(()),
                _ => Step::for_node(node).map(|step| compiled.step(step, node)),
            };
            if taken.is_none() {
                compiled.stock(node);
                left.push(node);
            }
        }
        device.fallbacks.note(&left);
        compiled
    }

    fn product(
        &mut self,
        device: &Device,
        node: Tensor<'a>,
        used_once: impl Fn(Tensor) -> bool,
    ) -> Option<()> {
        let (input, packed) = (node.source(1)?, device.product(node));
        let ((matrix, rows), is_loose) =
            (packed.or_else(|| device.loose_product(node))?, packed.is_none());
        let tasks = TASKS_PER_THREAD * self.threads;
        let layout = match Choices::of(node) {
            Some(choices) => {
                if self.routed.replace(choices) != Some(choices) {
                    self.stage(Stage::Routing(choices), node);
                }
                InputLayout::routed(matrix, choices)
            }
            None => InputLayout::even(matrix, rows.count(), tasks),
        };
        if let Some(Stage::Product(stage)) = self.open_stage()
            && !is_loose
            && stage.admits(input, layout)
        {
            stage.push(matrix, node);
            return Some(());
        }
        let fed = match self.open_stage() {
            Some(Stage::Product(stage)) if used_once(input) => stage.feed(input, layout, tasks),
            _ => None,
        };
        if fed.is_none() {
            self.step(Step::encode(rows, layout), node);
        }
        let layout = fed.unwrap_or(layout);
        let lines = layout.end() + if is_loose { matrix.lines() } else { 0 };
        self.input_lines = self.input_lines.max(lines);
        if is_loose {
            self.stage(Stage::Packing(Packing { matrix, layout }), node);
        }
        let mut stage = ProductStage::new(input, layout, is_loose);
        stage.push(matrix, node);
        self.stage(Stage::Product(stage), node);
        Some(())
    }

    fn lookup(&mut self, device: &Device, node: Tensor<'a>) -> Option<()> {
        let (matrix, indices) = device.lookup(node)?;
        self.step(Step::look_up(node, matrix, indices)?, node);
        Some(())
    }

    fn fuse_gate(&mut self, node: Tensor<'a>, used_once: impl Fn(Tensor) -> bool) -> bool {
        let (Some(gate), Some(up)) = (node.source(0), node.source(1)) else { return false };
        let Some(Stage::Product(stage)) = self.open_stage() else { return false };
        used_once(gate)
            && used_once(up)
            && activation(node).is_some_and(|how| stage.fuse_gate(how, [gate, up], node))
    }

    fn attention(&mut self, role: &Role<'a>, node: Tensor<'a>) -> Option<()> {
        match *role {
            Role::Writes(Store { input, cells, indices }) => {
                self.step(Step::store(input, cells, indices), node)
            }
            Role::Mixes(tokens) => self.step(Step::mix(node, tokens)?, node),
            Role::Idle => {}
            Role::Attends(ref form) => {
                for stage in AttentionStage::both(**form, &mut self.plans) {
                    self.stage(Stage::Attention(stage), node);
                }
            }
        }
        Some(())
    }

    fn rotation(&mut self, node: Tensor<'a>) -> Option<()> {
        if !self.rotations.iter().any(|rotation| rotation.serves(node)) {
            // SAFETY: the stages live no longer than the rotations.
            let basis = unsafe { self.rotations.push_mut(Rotation::new(node)?).node() };
            self.stock(basis);
        }
        let rotation = self.rotations.iter().find(|rotation| rotation.serves(node))?;
        self.step(Step::rotate(node, rotation.pairing, rotation.turned()?)?, node);
        Some(())
    }

    fn stock(&mut self, node: Tensor<'a>) {
        let Some(next) = StockStage::new(node, self.threads) else {
            return self.parts.push(Part::Stock(node));
        };
        match self.open_stage() {
            Some(Stage::Stock(stage)) if stage.admits(&next) => stage.append(next),
            _ => self.stage(Stage::Stock(next), node),
        }
    }

    fn step(&mut self, step: Step<'a>, node: Tensor<'a>) {
        match self.open_stage() {
            Some(Stage::Rows(stage)) if stage.admits(&step) => stage.push(step),
            _ => self.stage(Stage::Rows(RowStage::new(step)), node),
        }
    }

    fn stage(&mut self, stage: Stage<'a>, node: Tensor<'a>) {
        self.stages.push(stage);
        let end = self.stages.len();
        match self.parts.last_mut() {
            Some(Part::Ours(stages, _)) => stages.end = end,
            _ => self.parts.push(Part::Ours(end - 1..end, node)),
        }
    }

    /// The last stage, unless a [`Part::Stock`] has come since.
    fn open_stage(&mut self) -> Option<&mut Stage<'a>> {
        self.stages.last_mut().filter(|_| matches!(self.parts.last(), Some(Part::Ours(..))))
    }
}
