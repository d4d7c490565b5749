//! Finding a model, and fitting it to the host.

mod adapter;
mod cache;
mod choose;
mod convert;
mod error;
mod facts;
mod file;
mod fingerprint;
pub mod fit;
#[cfg(feature = "hub")]
mod hub;
mod progress;
mod repository;
pub(crate) mod scratch;
mod source;
mod tokenizer;

pub use crate::llama::Quantization;
pub use adapter::check as check_adapter;
pub use error::Error;
pub use facts::Facts;
pub use file::{check as check_gguf, check_projector};
pub use fingerprint::Fingerprint;
pub use repository::configured_template;
pub use source::{Located, Source};
pub use tokenizer::{TokenizerMismatch, check_tokenizer, read_tokenizer};
