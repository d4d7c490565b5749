//! The integration tests. They are one binary, since each would link llama.cpp anew.

mod backend;
#[cfg(all(target_arch = "x86_64", target_os = "linux"))]
mod cpus;
mod encoders;
mod engine;
mod faults;
mod http;
mod models;
mod plugin;
mod run;
mod support;
