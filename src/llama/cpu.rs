//! Names what an old x86 CPU lacks, where llama.cpp would die of an illegal instruction.

use super::sys;
use std::ffi::c_int;
use std::io::{self, Write};
use std::process;

/// Runs before `main`, and before C++'s static initializers, which have no priority. Those of
/// llama.cpp are compiled for the same instructions as the rest of it.
#[used]
// SAFETY: the section holds pointers to C functions, and this one needs nothing to be initialized.
#[unsafe(link_section = ".init_array.00101")]
static CHECK: extern "C" fn() = check;

extern "C" fn check() {
    let features: [(_, unsafe extern "C" fn() -> c_int, _); _] = [
        ("AVX", sys::ggml_cpu_has_avx, is_x86_feature_detected!("avx")),
        ("AVX2", sys::ggml_cpu_has_avx2, is_x86_feature_detected!("avx2")),
        ("FMA", sys::ggml_cpu_has_fma, is_x86_feature_detected!("fma")),
        ("F16C", sys::ggml_cpu_has_f16c, is_x86_feature_detected!("f16c")),
        ("BMI2", sys::ggml_cpu_has_bmi2, is_x86_feature_detected!("bmi2")),
        ("AVX-512", sys::ggml_cpu_has_avx512, is_x86_feature_detected!("avx512f")),
    ];
    let missing = Vec::from_iter(features.into_iter().filter_map(|(name, is_used, is_there)| {
        // SAFETY: despite its name, each only returns a constant: whether the build uses the set.
        (!is_there && unsafe { is_used() } != 0).then_some(name)
    }));
    if !missing.is_empty() {
        let _ = writeln!(
            io::stderr(),
            "error: this CPU lacks {}, which this build of tokenloom needs; a virtual machine may \
             have to be given its host's CPU type",
            missing.join(", ")
        );
        process::exit(1);
    }
}
