//! The sys crate's API, and ggml's private structs (see `build.rs`).
//!
//! The private definitions shadow the sys crate's opaque ones. Handles such as `ggml_backend_t`
//! still point to the opaque types, so they need a `.cast()` to reach the fields.
#![allow(non_camel_case_types, non_upper_case_globals, dead_code, unnameable_types)]

pub use llama_cpp_sys_2::*;

include!(concat!(env!("OUT_DIR"), "/private.rs"));
