//! Compiles callers' grammars, within limits that keep the compiler from overflowing its stack.

use super::Invalid;
use crate::decode::{Grammar, GrammarCompiler, GrammarError, GrammarSource};
use crate::llama::Model;
use serde_json::Value;
use std::sync::{Arc, OnceLock};

const MAX_BYTES: usize = 256 << 10;
/// Of a schema's objects and arrays.
const MAX_DEPTH: usize = 100;
/// The compiler recurses along a chain of `$ref`s, which only the size of a schema bounds. This is
/// address space: memory is taken as far as it is used.
const STACK_PER_BYTE: usize = 1024;
const BASE_STACK: usize = 8 << 20;

pub struct Grammars {
    model: Arc<Model>,
    compiler: OnceLock<Result<GrammarCompiler, GrammarError>>,
}

impl Grammars {
    pub fn new(model: Arc<Model>) -> Grammars {
        Grammars { model, compiler: OnceLock::new() }
    }

    /// Does now what the first grammar would otherwise wait for.
    pub fn warm_up(&self) {
        if let Err(error) = self.compiler() {
            tracing::warn!("Grammars will be refused: {error}");
        }
    }

    pub fn compile(&self, source: GrammarSource) -> Result<Grammar, Invalid> {
        let bytes = match &source {
            GrammarSource::Regex(regex) => regex.len(),
            GrammarSource::JsonSchema(schema) if is_deeper(schema, MAX_DEPTH) => {
                return Err(Invalid::GrammarSize { what: "its nesting", limit: MAX_DEPTH });
            }
            GrammarSource::JsonSchema(schema) => schema.to_string().len(),
        };
        if bytes > MAX_BYTES {
            return Err(Invalid::GrammarSize { what: "its size in bytes", limit: MAX_BYTES });
        }
        let compiler = self.compiler()?;
        Ok(stacker::grow(BASE_STACK + STACK_PER_BYTE * bytes, || compiler.compile(source))?)
    }

    fn compiler(&self) -> Result<&GrammarCompiler, GrammarError> {
        let compiler = self.compiler.get_or_init(|| GrammarCompiler::new(self.model.clone()));
        compiler.as_ref().map_err(Clone::clone)
    }
}

fn is_deeper(value: &Value, levels: usize) -> bool {
    let child_is_deeper = |child| is_deeper(child, levels - 1);
    match value {
        Value::Array(items) => levels == 0 || items.iter().any(child_is_deeper),
        Value::Object(fields) => levels == 0 || fields.values().any(child_is_deeper),
        _ => false,
    }
}
