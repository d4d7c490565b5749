//! Compiles our shim and binds ggml's private headers, against the very copy of llama.cpp that
//! llama-cpp-sys-2 compiled.

use std::path::PathBuf;
use std::{env, fs};

fn main() {
    println!("cargo:rerun-if-changed=llama.cpp");
    println!("cargo:rerun-if-env-changed=DEP_LLAMA_ROOT");

    // The sys crate installs public headers only, but CMake records where its source is.
    let root = PathBuf::from(env::var_os("DEP_LLAMA_ROOT").expect("set by llama-cpp-sys-2"));
    let cache = fs::read_to_string(root.join("build/CMakeCache.txt")).expect("a CMake cache");
    let source = cache
        .lines()
        .find_map(|line| line.strip_prefix("CMAKE_HOME_DIRECTORY:INTERNAL="))
        .expect("a source folder in the CMake cache");

    cc::Build::new()
        .cpp(true)
        .std("c++17")
        .includes([format!("{source}/include"), format!("{source}/ggml/include")])
        .file("llama.cpp/shim.cpp")
        .compile("tokenloom_shim");

    let out = PathBuf::from(env::var_os("OUT_DIR").expect("set by cargo"));
    bindgen::Builder::default()
        .header("llama.cpp/private.h")
        .clang_args([format!("-I{source}/ggml/include"), format!("-I{source}/ggml/src")])
        // Only what the sys crate lacks or leaves opaque; all other names resolve to its types.
        .allowlist_recursively(false)
        .allowlist_type("ggml_backend(_buffer|_buffer_type|_device|_reg)?(_i)?")
        .allowlist_type("ggml_backend_graph_optimize_params|ggml_custom_op_params")
        .allowlist_type("ggml_cgraph|ggml_cgraph_eval_order|ggml_hash_set|ggml_bitset_t")
        .allowlist_function("ggml_backend_buffer_init")
        .allowlist_var("GGML_BACKEND_API_VERSION|GGML_N_TASKS_MAX|GGML_ROPE_TYPE_.*")
        .prepend_enum_name(false)
        .generate()
        .expect("bindings for ggml's private headers")
        .write_to_file(out.join("private.rs"))
        .expect("a writable OUT_DIR");
}
