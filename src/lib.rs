//! A Text Generation Inference backend for GGUF models, with its own CPU kernels under llama.cpp.
//!
//! The modules form layers, and each imports only from those below it.

#[cfg(feature = "cli")]
pub mod cli;

#[cfg(feature = "server")]
pub mod router;

pub mod plugin;

pub mod engine;

pub mod backend;

mod schedule;

pub mod decode;

pub mod model;

#[allow(unsafe_code)]
pub mod llama;

#[allow(unsafe_code)]
mod device;

pub mod kernels;

/// A token's index in the vocabulary.
pub type TokenId = u32;
