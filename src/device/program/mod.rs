//! A compiled graph, as nodes that ggml's CPU backend can run.
//!
//! Each stretch of stages becomes one custom node, and as a rule that is the whole graph.
//! llama.cpp's own nodes are never changed.

mod attentions;
mod compile;
mod rotation;

pub use attentions::late_reads;
pub use compile::gather_products;

use super::Device;
use super::cells::MixedUse;
use super::crew::Crew;
use super::ffi::*;
use super::stage::{Routing, Scratch, Shared, Stage};
use super::tensor::Tensor;
use crate::kernels::{Isa, Line};
use attentions::Memo;
use compile::{Compiled, Part};
use std::cell::{RefCell, UnsafeCell};
use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::ptr;

/// A custom node's own parameters fill the start of `op_params`; this one is its part's index.
const PART_PARAMETER: usize = 15;
/// A waiting thread fetches its next weights in pieces of so many lines, and so many pieces.
const IDLE_LINES: usize = 32;
const IDLE_PIECES: usize = 128;

pub struct Program {
    isa: Isa,
    /// Borrows from the graph with this `uid`, and is used only while ggml runs that graph.
    compiled: Compiled<'static>,
    uid: u64,
    custom_nodes: Vec<ggml_tensor>,
    nodes: Vec<*mut ggml_tensor>,
    /// The tasks of each stage, in the crew's numbering.
    tasks: Vec<Range<usize>>,
    crew: Crew,
    input: Vec<Line>,
    input_start: *mut Line,
    routing: UnsafeCell<Routing>,
    /// Unlike all else here, it lasts from graph to graph.
    memo: Memo,
}

impl Program {
    pub fn new(isa: Isa) -> Program {
        Program {
            isa,
            compiled: Compiled::default(),
            uid: 0,
            custom_nodes: Vec::new(),
            nodes: Vec::new(),
            tasks: Vec::new(),
            crew: Crew::default(),
            input: Vec::new(),
            input_start: ptr::null_mut(),
            routing: UnsafeCell::default(),
            memo: Memo::default(),
        }
    }

    /// Gets ready to run `graph` on so many threads, and returns the nodes to run in its place.
    ///
    /// # Safety
    /// The graph is allocated and its inputs are filled. `self` does not move between calls.
    pub unsafe fn prepare(
        &mut self,
        device: &Device,
        graph: &ggml_cgraph,
        threads: usize,
    ) -> Result<&mut [*mut ggml_tensor], MixedUse> {
        // llama.cpp reuses a graph while the shapes stay the same. A part of a graph has no uid.
        let is_current = graph.uid != 0
            && (graph.uid, threads) == (self.uid, self.compiled.threads)
            // SAFETY: the caller's promise, and it is the graph that was compiled last.
            && unsafe { self.memo.suits_last_graph() };
        if !is_current {
            // SAFETY: ggml gives a graph a new uid whenever it changes.
            unsafe { self.compile(device, graph, threads) }?;
        }
        let Compiled { stages, plans, positions, .. } = &mut self.compiled;
        for plan in plans.iter_mut() {
            // SAFETY: the caller's promise; ggml has checked that positions are `i32`s.
            unsafe { plan.renew(self.isa, positions.map_or(&[], |p| p.values()), threads) };
        }
        self.tasks.clear();
        for stage in stages {
            let first = self.tasks.last().map_or(0, |tasks| tasks.end);
            self.tasks.push(first..first + stage.tasks(plans));
        }
        self.crew.reset(threads);
        Ok(&mut self.nodes)
    }

    /// # Safety
    /// The graph stays as it is for as long as it keeps its uid, and its inputs are filled.
    unsafe fn compile(
        &mut self,
        device: &Device,
        graph: &ggml_cgraph,
        threads: usize,
    ) -> Result<(), MixedUse> {
        // SAFETY: the caller's promise.
        let nodes = unsafe { Tensor::nodes(graph) };
        // SAFETY: as above.
        let used_once = |node: Tensor| unsafe { node.is_used_once(graph) };
        let mut roles = attentions::find(nodes, used_once)?;
        // SAFETY: as above.
        unsafe { self.memo.recall(nodes, &mut roles, used_once) };
        self.compiled = Compiled::new(device, nodes, &roles, used_once, threads);
        self.uid = graph.uid;
        self.input.resize(self.compiled.input_lines.max(self.input.len()), Line::default());
        self.input_start = self.input.as_mut_ptr();

        let userdata = ptr::from_mut(self).cast();
        let parameters =
            || ggml_custom_op_params { fun: Some(run), n_tasks: GGML_N_TASKS_MAX, userdata };
        let parts = &self.compiled.parts;
        self.nodes.clear();
        // With room for all, so that none moves once `nodes` points to it.
        self.custom_nodes = Vec::with_capacity(parts.len());
        for (index, part) in parts.iter().enumerate() {
            self.nodes.push(match part {
                Part::Stock(node) => node.raw(),
                Part::Ours(_, first) => {
                    let mut node = ggml_tensor { op: GGML_OP_CUSTOM, ..**first };
                    let place = node.op_params.as_mut_ptr().cast::<ggml_custom_op_params>();
                    // SAFETY: they are smaller than `op_params`, which is where ggml reads them.
                    unsafe { place.write_unaligned(parameters()) };
                    node.op_params[PART_PARAMETER] = index as i32;
                    self.custom_nodes.push_mut(node)
                }
            });
        }
        Ok(())
    }

    /// # Safety
    /// All the parts before these `stages` are done, and every thread has its own number.
    unsafe fn run(&self, stages: Range<usize>, thread: usize, scratch: &mut Scratch) {
        let shared = Shared {
            isa: self.isa,
            input: self.input_start,
            routing: self.routing.get(),
            plans: &self.compiled.plans,
        };
        for index in stages {
            let (stage, tasks) = (&self.compiled.stages[index], &self.tasks[index]);
            // Memory is what bounds a small step, so it should not rest while a thread does.
            let mut ahead = self.next_weights(index, thread).take(IDLE_PIECES);
            self.crew.wait_for(tasks.start, || self.isa.prefetch(ahead.next().unwrap_or_default()));
            // SAFETY: the crew has seen the earlier stages end, and hands out each task once.
            self.crew.work(tasks, thread, |task| unsafe { stage.run(task, shared, scratch) });
            crate::pulse::beat();
        }
    }

    /// The weights that a thread will read first, from stage `index` on.
    fn next_weights(&self, index: usize, thread: usize) -> impl Iterator<Item = &[Line]> {
        let stages = self.compiled.stages.iter().zip(&self.tasks).skip(index);
        let products = stages.filter_map(|(stage, tasks)| match stage {
            Stage::Product(product) => Some((product, tasks)),
            _ => None,
        });
        let panels = products.take(1).flat_map(move |(product, tasks)| {
            // SAFETY: a graph runs only on a loaded model.
            self.crew
                .share(tasks, thread)
                .flat_map(|task| unsafe { product.weights(task - tasks.start) })
        });
        panels.flat_map(|panel| panel.chunks(IDLE_LINES))
    }
}

/// ggml calls this on every thread for each custom node, and has a barrier after it.
unsafe extern "C" fn run(node: *mut ggml_tensor, thread: c_int, _: c_int, program: *mut c_void) {
    thread_local!(static SCRATCH: RefCell<Box<Scratch>> = RefCell::default());
    // SAFETY: `compile` made the node, and nothing changes the program while its nodes run.
    unsafe {
        let program = &*program.cast::<Program>();
        if let Part::Ours(stages, _) =
            &program.compiled.parts[(*node).op_params[PART_PARAMETER] as usize]
        {
            SCRATCH
                .with_borrow_mut(|scratch| program.run(stages.clone(), thread as usize, scratch));
        }
    }
}
