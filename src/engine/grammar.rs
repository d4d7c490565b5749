//! Compiles callers' grammars, within limits that bound the compiler's stack, memory and time.

use super::{Error, Invalid, Limits};
use crate::decode::{Grammar, GrammarCompiler, GrammarError, GrammarSource};
use crate::llama::Model;
use serde_json::{Map, Value};
use std::sync::{Arc, OnceLock};
use tokio::sync::Semaphore;

const MAX_BYTES: usize = 256 << 10;
/// Of a schema's objects and arrays.
const MAX_DEPTH: usize = 100;
/// Compiling can take time and memory in proportion to the square of each of these two.
const MAX_REGEX_BYTES: usize = 16 << 10;
const MAX_PROPERTIES: usize = 5000;
/// Compiling `multipleOf` may visit every remainder, and nothing else stops it.
const MAX_REMAINDERS: usize = 1 << 20;
/// JSON Schema's, and those of llguidance's `x-guidance`.
const REGEX_KEYWORDS: [&str; 4] =
    ["pattern", "whitespace_pattern", "item_separator", "key_separator"];
const JOINING_KEYWORDS: [&str; 5] = ["allOf", "anyOf", "oneOf", "$ref", "patternProperties"];
/// The compiler recurses along a chain of `$ref`s or rules, which only their size bounds. This is
/// address space: memory is taken as far as it is used.
const STACK_PER_BYTE: usize = 1024;
const BASE_STACK: usize = 16 << 20;
/// About the memory that a compiled grammar takes for each byte of its source, and of a regex.
const MEMORY_PER_BYTE: usize = 256;
const MEMORY_PER_REGEX_BYTE: usize = 4096;

/// A grammar that no request has yet.
pub struct Compiled {
    pub grammar: Grammar,
    memory_bytes: usize,
}

pub struct Grammars {
    model: Arc<Model>,
    allowed: bool,
    /// The memory for those of the requests in flight, and what is left of it.
    room_bytes: u32,
    room: Arc<Semaphore>,
    compiler: OnceLock<Result<GrammarCompiler, GrammarError>>,
}

impl Grammars {
    pub fn new(model: Arc<Model>, limits: Limits) -> Grammars {
        let (allowed, room_bytes) = (limits.allow_grammars, limits.grammar_bytes);
        let room = Arc::new(Semaphore::new(room_bytes as usize));
        Grammars { model, allowed, room_bytes, room, compiler: OnceLock::new() }
    }

    /// Does now what the first grammar would otherwise wait for.
    pub fn warm_up(&self) {
        if self.allowed
            && let Err(error) = self.compiler()
        {
            tracing::warn!("Grammars will be refused: {error}");
        }
    }

    pub fn compile(&self, source: GrammarSource) -> Result<Compiled, Invalid> {
        if !self.allowed {
            return Err(Invalid::GrammarsDisabled);
        }
        let Size { bytes, regex_bytes, .. } = Size::of(&source)?;
        let compiler = self.compiler()?;
        let grammar =
            stacker::grow(BASE_STACK + STACK_PER_BYTE * bytes, || compiler.compile(source))?;
        let memory_bytes = MEMORY_PER_BYTE * bytes + MEMORY_PER_REGEX_BYTE * regex_bytes;
        Ok(Compiled { grammar, memory_bytes })
    }

    /// Takes room for a grammar for as long as it lives. One that needs all of it runs alone.
    pub fn admit(
        &self,
        Compiled { mut grammar, memory_bytes }: Compiled,
    ) -> Result<Grammar, Error> {
        let bytes = memory_bytes.min(self.room_bytes as usize) as u32;
        let claim = self.room.clone().try_acquire_many_owned(bytes).or(Err(Error::Overloaded))?;
        grammar.claim = Some(Arc::new(claim));
        Ok(grammar)
    }

    fn compiler(&self) -> Result<&GrammarCompiler, GrammarError> {
        let compiler = self.compiler.get_or_init(|| GrammarCompiler::new(self.model.clone()));
        compiler.as_ref().map_err(Clone::clone)
    }
}

#[derive(Default)]
struct Size {
    bytes: usize,
    regex_bytes: usize,
    properties: usize,
    divisors: Vec<f64>,
    /// Whether one value may have to meet several schemas.
    joins: bool,
}

impl Size {
    /// Fails if it is over a limit.
    fn of(source: &GrammarSource) -> Result<Size, Invalid> {
        let mut size = Size::default();
        size.add_source(source)?;
        check("its size in bytes", size.bytes, MAX_BYTES)?;
        check("the size in bytes of its regular expressions", size.regex_bytes, MAX_REGEX_BYTES)?;
        check("its number of properties", size.properties, MAX_PROPERTIES)?;
        check("the common multiple of its `multipleOf`s", size.remainders(), MAX_REMAINDERS)?;
        Ok(size)
    }

    /// Where schemas are joined, each divisor may meet all the others.
    fn remainders(&self) -> usize {
        match self.joins {
            true => common_multiple(&self.divisors).saturating_mul(self.divisors.len()),
            false => self.divisors.chunks(1).map(common_multiple).fold(0, usize::saturating_add),
        }
    }

    fn add_source(&mut self, source: &GrammarSource) -> Result<(), Invalid> {
        match source {
            GrammarSource::Regex(regex) => self.regex_bytes += regex.len(),
            GrammarSource::Gbnf(rules) => self.bytes += rules.len(),
            GrammarSource::JsonSchema(schema) | GrammarSource::LenientJsonSchema(schema) => {
                self.add(schema, 1)?;
                self.bytes += schema.to_string().len();
            }
            GrammarSource::Lark { rules, parts } => {
                self.bytes += rules.len();
                parts.iter().try_for_each(|part| self.add_source(part))?;
            }
        }
        Ok(())
    }

    fn add(&mut self, value: &Value, depth: usize) -> Result<(), Invalid> {
        check("its nesting", depth, MAX_DEPTH)?;
        let fields = match value {
            Value::Object(fields) => fields,
            Value::Array(items) => return items.iter().try_for_each(|i| self.add(i, depth + 1)),
            _ => return Ok(()),
        };
        let keys = |name| value[name].as_object().into_iter().flat_map(Map::keys);
        let texts = REGEX_KEYWORDS.iter().filter_map(|&name| value[name].as_str());
        let regexes = texts.chain(keys("patternProperties").map(String::as_str));
        self.regex_bytes += regexes.map(str::len).sum::<usize>();
        self.joins |= JOINING_KEYWORDS.iter().any(|&name| fields.contains_key(name));
        self.divisors.extend(value["multipleOf"].as_f64());
        let required = value["required"].as_array().map_or(0, Vec::len);
        self.properties += keys("properties").count().max(required);
        fields.values().try_for_each(|field| self.add(field, depth + 1))
    }
}

/// Without its decimal point.
fn common_multiple(divisors: &[f64]) -> usize {
    let mut divisors = divisors.to_vec();
    while divisors.iter().any(|divisor| divisor.fract() > 0.0) {
        divisors.iter_mut().for_each(|divisor| *divisor *= 10.0);
    }
    let whole = divisors.iter().map(|&divisor| (divisor as usize).max(1));
    whole.fold(1, |common, next| (common / gcd(common, next)).saturating_mul(next))
}

fn gcd(a: usize, b: usize) -> usize {
    if b == 0 { a } else { gcd(b, a % b) }
}

fn check(what: &'static str, given: usize, limit: usize) -> Result<(), Invalid> {
    if given > limit { Err(Invalid::GrammarSize { what, limit }) } else { Ok(()) }
}
