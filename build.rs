//! Compiles our shim and binds ggml's private headers, against the very copy of llama.cpp that
//! llama-cpp-sys-2 compiled, and refuses a copy that is slow by accident.

use std::path::PathBuf;
use std::{env, fs};

fn main() {
    println!("cargo:rerun-if-changed=llama.cpp");
    println!("cargo:rerun-if-env-changed=DEP_LLAMA_ROOT");
    println!("cargo:rerun-if-env-changed=GGML_AVX2");

    // The sys crate installs public headers only, but CMake records where its source is.
    let root = PathBuf::from(env::var_os("DEP_LLAMA_ROOT").expect("set by llama-cpp-sys-2"));
    let cache = fs::read_to_string(root.join("build/CMakeCache.txt")).expect("a CMake cache");
    let source = setting(&cache, "CMAKE_HOME_DIRECTORY").expect("a source folder in the cache");
    if lacks_avx2(&cache) && env::var_os("GGML_AVX2").is_none() {
        println!(
            "cargo::error=llama.cpp was configured without AVX2, as it is when SOURCE_DATE_EPOCH \
             is set or when cross-compiling, and would be slow. Set GGML_SSE42, GGML_AVX, \
             GGML_AVX2, GGML_BMI2, GGML_F16C and GGML_FMA to ON, or to OFF for an old CPU, and run \
             `cargo clean --release -p llama-cpp-sys-2` if the target folder is kept."
        );
        return;
    }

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
        .allowlist_type("ggml_backend_graph_optimize_params|ggml_(compute|custom_op)_params")
        .allowlist_type("ggml_cgraph|ggml_cgraph_eval_order|ggml_hash_set|ggml_bitset_t")
        .allowlist_function("ggml_backend_buffer_init|ggml_compute_forward_.*")
        .allowlist_var("GGML_BACKEND_API_VERSION|GGML_N_TASKS_MAX|GGML_ROPE_TYPE_.*")
        .prepend_enum_name(false)
        .generate()
        .expect("bindings for ggml's private headers")
        .write_to_file(out.join("private.rs"))
        .expect("a writable OUT_DIR");
}

/// The value in a line `NAME:TYPE=VALUE` of a CMake cache.
fn setting<'a>(cache: &'a str, name: &str) -> Option<&'a str> {
    let typed = cache.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))?;
    Some(typed.split_once('=')?.1)
}

fn lacks_avx2(cache: &str) -> bool {
    env::var("CARGO_CFG_TARGET_ARCH").is_ok_and(|arch| arch == "x86_64")
        && ["GGML_AVX2", "GGML_NATIVE"].iter().all(|name| setting(cache, name) == Some("OFF"))
}
