//! Against float32 arithmetic on the same weights, our logits diverge at most 1.25 times as much
//! as stock llama.cpp's do.

use super::{PROSE, load, our_kernels};
use crate::support::models::smollm;
use crate::support::tiny::{Kind, Tiny};
use llama_cpp_sys_2 as sys;
use std::ffi::CString;
use std::path::Path;
use tokenloom::llama::{Context, ContextOptions, Kernels, Row};

/// Writes the very weights of a quantized file as float32.
#[allow(unsafe_code)]
fn widen(from: &Path, to: &Path) {
    let [from, to] = [from, to].map(|path| CString::new(path.to_str().unwrap()).unwrap());
    // SAFETY: the paths and the parameters outlive the call.
    let status = unsafe {
        let mut params = sys::llama_model_quantize_default_params();
        (params.ftype, params.allow_requantize) = (sys::LLAMA_FTYPE_ALL_F32, true);
        sys::llama_model_quantize(from.as_ptr(), to.as_ptr(), &params)
    };
    assert_eq!(status, 0);
}

/// The log-probabilities after each token: first of a prompt, and then of tokens that come singly.
fn logprobs(path: &Path, kernels: Kernels) -> Vec<Vec<f64>> {
    let model = load(path, kernels);
    let tokens = model.vocab().tokenize(PROSE, false, false);
    let row = |(position, token)| Row { token, sequence: 0, position, wants_logits: true };
    let rows: Vec<Row> = tokens.into_iter().take(500).enumerate().map(row).collect();
    let (prompt, singles) = rows.split_at(rows.len() - 24);

    let options = ContextOptions { cells: 512, sequences: 1, rows: 512, threads: 1 };
    let (mut context, mut all) = (Context::new(model, options).unwrap(), Vec::new());
    for step in [prompt].into_iter().chain(singles.chunks(1)) {
        context.decode(step).unwrap();
        for row in 0..step.len() {
            let logits = context.logits(row).iter().map(|&logit| f64::from(logit));
            let total = logits.clone().map(f64::exp).sum::<f64>().ln();
            all.push(logits.map(|logit| logit - total).collect());
        }
    }
    all
}

fn check(path: &Path) {
    let stock = logprobs(path, Kernels::Stock);
    let wide = tempfile::NamedTempFile::new().unwrap();
    widen(path, wide.path());
    let exact = logprobs(wide.path(), Kernels::Stock);
    let divergence = |other: &[Vec<f64>]| {
        let pairs = exact.iter().flatten().zip(other.iter().flatten());
        pairs.map(|(p, q)| p.exp() * (p - q)).sum::<f64>() / exact.len() as f64
    };
    for kernels in our_kernels() {
        let (ours, stock) = (divergence(&logprobs(path, kernels)), divergence(&stock));
        println!("{}: mean KL {ours:.6} on {kernels:?}, {stock:.6} on stock", path.display());
        assert!(ours > 0.0 && ours <= 1.25 * stock);
    }
}

#[test]
fn a_real_model() {
    check(&smollm("q8_0"));
    check(&smollm("q4_0"));
    check(&smollm("f16"));
}

#[test]
fn k_quants() {
    for quantization in ["q4_k_m", "q5_k_m", "q6_k"] {
        check(&Tiny { quantization, ..Tiny::new(Kind::Llama) }.path());
    }
}

#[test]
fn other_shapes_and_kinds() {
    for (heads, kv_heads, head_size) in [(2, 2, 128), (3, 1, 256), (8, 2, 32), (2, 1, 80)] {
        check(&Tiny { heads, kv_heads, head_size, ..Tiny::new(Kind::Llama) }.path());
    }
    for kind in [Kind::SlidingWindow, Kind::Experts, Kind::Recurrent, Kind::Hybrid] {
        check(&Tiny::new(kind).path());
    }
}
