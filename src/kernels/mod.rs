//! The arithmetic of a forward pass. Nothing here knows a ggml struct or a thread.
//!
//! Each kernel is one safe body over the `Simd` trait, whose vectors have 16 lanes on every
//! instruction set. All sets therefore add in the same order, and give the same bits.

pub mod attention;
pub mod logits;
pub mod product;
pub mod rowwise;
mod simd;

pub use simd::{Isa, LANES, Line};
