//! What a model leaves to llama.cpp's own kernels. Each kind of node is named once in the log.

use super::ffi::*;
use super::tensor::Tensor;
use std::collections::HashSet;
use std::ffi::{CStr, c_char};
use std::sync::{Mutex, MutexGuard, PoisonError};

#[derive(Default)]
pub struct Fallbacks(Mutex<HashSet<Kind>>);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Kind {
    operation: &'static CStr,
    /// For a product or attention: the type of its weights or its keys.
    operand: Option<&'static CStr>,
}

impl Kind {
    fn of(node: Tensor) -> Kind {
        // SAFETY: ggml's names of operations and of types are constants.
        let name = |name: *const c_char| unsafe { CStr::from_ptr(name) };
        let operand = match node.op {
            GGML_OP_MUL_MAT | GGML_OP_MUL_MAT_ID => node.source(0),
            GGML_OP_FLASH_ATTN_EXT => node.source(1),
            _ => None,
        };
        // SAFETY: both only read a live header.
        unsafe {
            let operand = operand.map(|operand| name(ggml_type_name(operand.type_)));
            Kind { operation: name(ggml_op_desc(node.raw())), operand }
        }
    }

    fn describe(self) -> String {
        let operation = self.operation.to_string_lossy();
        match self.operand {
            Some(operand) => format!("{operation} of {}", operand.to_string_lossy()),
            None => operation.into_owned(),
        }
    }
}

impl Fallbacks {
    pub fn note(&self, nodes: &[Tensor]) {
        let mut known = self.known();
        let new = nodes.iter().map(|&node| Kind::of(node)).filter(|&kind| known.insert(kind));
        let names = Vec::from_iter(new.map(Kind::describe));
        if !names.is_empty() {
            tracing::info!("llama.cpp's own kernels compute {}", names.join(", "));
        }
    }

    /// Stock products and attention choose their order of sums by the size of the batch.
    pub fn vary_with_batch(&self) -> bool {
        self.known().iter().any(|kind| kind.operand.is_some())
    }

    fn known(&self) -> MutexGuard<'_, HashSet<Kind>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
