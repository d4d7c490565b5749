//! The binary on older x86 CPUs, which QEMU emulates.

use crate::support::tiny::{Kind, Tiny};
use std::process::Command;

/// The exit code and the log of a short run.
fn run_on(cpu: &str, kernels: &str) -> (Option<i32>, String) {
    let mut command = Command::new("qemu-x86_64");
    command.args(["-cpu", cpu, env!("CARGO_BIN_EXE_tokenloom"), "run", "-n", "4", "Hi"]);
    command.args(["--n-threads", "1", "--kernels", kernels, "--model-gguf"]);
    let output = command.arg(Tiny::new(Kind::Llama).path()).output().expect("qemu-user");
    (output.status.code(), String::from_utf8_lossy(&output.stderr).into())
}

#[test]
fn an_old_cpu_is_told_what_it_lacks() {
    for (cpu, missing) in [
        ("Nehalem", "AVX, AVX2, FMA, F16C, BMI2"),
        ("SandyBridge", "AVX2, FMA, F16C, BMI2"),
        ("IvyBridge", "AVX2, FMA, BMI2"),
        ("Haswell,-fma", "FMA"),
    ] {
        let (code, log) = run_on(cpu, "auto");
        assert!(code == Some(1) && log.contains(&format!("lacks {missing}, which")), "{log}");
    }
}

#[test]
fn a_set_that_the_cpu_lacks_is_refused() {
    for kernels in ["avx-vnni", "avx512", "amx", "neon"] {
        let (code, log) = run_on("Haswell", kernels);
        let cause = format!("lacks the instructions for --kernels {kernels}");
        assert!(code == Some(1) && log.contains(&cause), "{log}");
    }
}

#[test]
fn the_first_cpu_with_avx2_is_enough() {
    for kernels in ["auto", "stock"] {
        let (code, log) = run_on("Haswell", kernels);
        assert_eq!(code, Some(0), "{log}");
    }
}
