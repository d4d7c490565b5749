//! The three kinds of stage that a graph is compiled into. Within a stage, tasks are independent.

mod attention;
mod product;
mod rowwise;

pub use attention::{AttentionStage, Mask};
pub use product::{InputLayout, ProductStage};
pub use rowwise::{RowStage, Step};

use crate::kernels::Isa;
use crate::kernels::attention::Workspace;
use crate::kernels::product::{Block, Tile};

pub enum Stage<'a> {
    Rows(RowStage<'a>),
    Product(ProductStage<'a>),
    Attention(AttentionStage<'a>),
}

/// What all the stages of a graph have in common.
#[derive(Clone, Copy)]
pub struct Shared<'a> {
    pub isa: Isa,
    /// The quantized input of the next product.
    pub input: *mut Block,
    pub masks: &'a [Mask<'a>],
}

/// One thread's own memory.
#[derive(Default)]
pub struct Scratch {
    tiles: [Tile; 2],
    attention: Workspace,
}

impl Stage<'_> {
    pub fn tasks(&self, masks: &[Mask]) -> usize {
        match self {
            Stage::Rows(stage) => stage.tasks(),
            Stage::Product(stage) => stage.tasks(),
            Stage::Attention(stage) => stage.tasks(masks),
        }
    }

    /// # Safety
    /// The graph is allocated, all earlier stages are done and no later one has begun, and no
    /// other thread runs this task. `shared.input` has room for every product's input.
    pub unsafe fn run(&self, task: usize, shared: Shared, scratch: &mut Scratch) {
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                Stage::Rows(stage) => stage.run(task, shared),
                Stage::Product(stage) => stage.run(task, shared, &mut scratch.tiles),
                Stage::Attention(stage) => stage.run(task, shared, &mut scratch.attention),
            }
        }
    }
}
