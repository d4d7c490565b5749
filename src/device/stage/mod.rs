//! The kinds of stage that a graph is compiled into. Within a stage, tasks are independent.

mod attention;
mod input;
mod product;
mod routing;
mod rowwise;
mod stock;

pub use attention::{AttentionStage, Buckets, Form, SharedPlan, Sight};
pub use input::InputLayout;
pub use product::{Packing, ProductStage};
pub use routing::{Choices, Routing};
pub use rowwise::{RowStage, Step, activation};
pub use stock::{StockStage, Work};

use crate::kernels::attention::Workspace;
use crate::kernels::{Isa, Line};

pub enum Stage<'a> {
    Rows(RowStage<'a>),
    Packing(Packing<'a>),
    Routing(Choices<'a>),
    Product(ProductStage<'a>),
    Attention(AttentionStage<'a>),
    Stock(StockStage<'a>),
}

/// What all the stages of a graph have in common.
#[derive(Clone, Copy)]
pub struct Shared<'a> {
    pub isa: Isa,
    /// The encoded input of the next product, and then its matrix if that was not loaded packed.
    pub input: *mut Line,
    /// Which rows go to which expert, in the next product that has experts.
    pub routing: *mut Routing,
    pub plans: &'a [SharedPlan<'a>],
}

/// One thread's own memory.
#[derive(Default)]
pub struct Scratch {
    product: product::Workspace,
    attention: Workspace,
    places: Vec<input::Place>,
    stock: Work,
}

impl Stage<'_> {
    pub fn tasks(&self, plans: &[SharedPlan]) -> usize {
        match self {
            Stage::Rows(stage) => stage.tasks(),
            Stage::Packing(stage) => stage.tasks(),
            Stage::Routing(_) => 1,
            Stage::Product(stage) => stage.tasks(),
            Stage::Stock(stage) => stage.tasks(),
            Stage::Attention(stage) => stage.tasks(plans),
        }
    }

    /// # Safety
    /// The graph is allocated, all earlier stages are done and no later one has begun, and no
    /// other thread runs this task. `shared.input` has room for every product's input.
    pub unsafe fn run(&self, task: usize, shared: Shared, scratch: &mut Scratch) {
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                Stage::Rows(stage) => stage.run(task, shared, &mut scratch.places),
                Stage::Packing(stage) => stage.run(task, shared),
                Stage::Routing(choices) => choices.run(shared),
                Stage::Stock(stage) => stage.run(task, &mut scratch.stock),
                Stage::Product(stage) => stage.run(task, shared, &mut scratch.product),
                Stage::Attention(stage) => stage.run(task, shared, &mut scratch.attention),
            }
        }
    }
}
