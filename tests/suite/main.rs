//! The integration tests. They are one binary, since each would link llama.cpp anew.

mod backend;
mod encoders;
mod engine;
mod http;
mod models;
mod plugin;
mod run;
mod support;
