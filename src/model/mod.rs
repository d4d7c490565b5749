//! Finding a model, and fitting it to the host.

mod error;
mod file;
pub mod fit;
mod source;
mod tokenizer;

pub use crate::llama::Quantization;
pub use error::Error;
pub use source::{Located, Source};
pub use tokenizer::{TokenizerMismatch, check_tokenizer};
