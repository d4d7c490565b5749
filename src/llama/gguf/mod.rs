//! GGUF files as data: reading a header, and writing a file.

mod contents;
mod header;
mod write;

pub use contents::TensorInfo;
pub use header::Header;
pub use write::{Element, Metadata, Tensor, Value, write};

/// The first bytes of every GGUF file.
pub const MAGIC: &[u8] = b"GGUF";
