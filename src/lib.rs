//! A Text Generation Inference backend for GGUF models, with its own CPU kernels under llama.cpp.
//!
//! An [`Engine`] serves any number of requests at once, in one batch:
//!
//! ```no_run
//! use tokenloom::{Engine, Prompt};
//!
//! #[tokio::main]
//! async fn main() -> Result<(), Box<dyn std::error::Error>> {
//!     let engine = Engine::open("model.gguf").await?;
//!     let mut reply = engine.generate(Prompt::user("What is a loom?")).await?;
//!     while let Some(token) = reply.next().await {
//!         print!("{}", token?.text);
//!     }
//!     Ok(())
//! }
//! ```
//!
//! [`blocking::Engine`] is the same for a program without Tokio, and a [`Sequence`] is driven token
//! by token. With `default-features = false` the crate leaves out the server, the command line and
//! the hub's client; the feature `hub` brings that last one back.
//!
//! The modules form layers, and each imports only from those below it.

#[cfg(feature = "cli")]
pub mod cli;

#[cfg(feature = "server")]
pub mod router;

pub mod plugin;

pub mod blocking;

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

pub mod pulse;

pub use engine::{Engine, GenerateRequest, Message, Prompt, Sequence};

/// A token's index in the vocabulary.
pub type TokenId = u32;
