//! Against float32 arithmetic on the same weights, our logits diverge at most 1.25 times as much
//! as stock llama.cpp's do.

use super::{PROSE, attention_kinds, load, odd_shapes, our_kernels, q8_0_pools};
use crate::support::models::smollm;
use crate::support::tiny::{Kind, Tiny};
use llama_cpp_sys_2 as sys;
use std::ffi::CString;
use std::path::Path;
use std::sync::Arc;
use tokenloom::llama::{CacheType, Context, ContextOptions, Kernels, Model, Row, Settings};

/// A file with every matrix in one type. Float32 keeps the very weights.
#[allow(unsafe_code)]
fn rewrite(from: &Path, file_type: sys::llama_ftype) -> tempfile::NamedTempFile {
    let file = tempfile::NamedTempFile::new().unwrap();
    let [from, to] = [from, file.path()].map(|path| CString::new(path.to_str().unwrap()).unwrap());
    // SAFETY: the paths and the parameters outlive the call.
    let status = unsafe {
        let mut params = sys::llama_model_quantize_default_params();
        (params.ftype, params.allow_requantize, params.pure_) = (file_type, true, true);
        sys::llama_model_quantize(from.as_ptr(), to.as_ptr(), &params)
    };
    assert_eq!(status, 0);
    file
}

/// The log-probabilities after each token: first of a prompt, and then of tokens that come singly.
fn logprobs(path: &Path, kernels: Kernels, settings: Settings) -> Vec<Vec<f64>> {
    let model = Arc::new(Model::load_with(path, kernels, settings).unwrap());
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
    check_with(path, Settings::default());
}

fn check_with(path: &Path, settings: Settings) {
    let stock = logprobs(path, Kernels::Stock, settings);
    let wide = rewrite(path, sys::LLAMA_FTYPE_ALL_F32);
    // Flash attention would round even this pool to F16, just as it rounds stock's.
    let (key_type, value_type) = (CacheType::F32, CacheType::F32);
    let floats = Settings { key_type, value_type, disable_flash_attention: true, ..settings };
    let exact = logprobs(wide.path(), Kernels::Stock, floats);
    let divergence = |other: &[Vec<f64>]| {
        let pairs = exact.iter().flatten().zip(other.iter().flatten());
        pairs.map(|(p, q)| p.exp() * (p - q)).sum::<f64>() / exact.len() as f64
    };
    for kernels in our_kernels() {
        let (ours, stock) = (divergence(&logprobs(path, kernels, settings)), divergence(&stock));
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
fn every_format() {
    let tiny = |quantization| Tiny { quantization, ..Tiny::new(Kind::Llama) };
    let check_ours = |path: &Path| {
        check(path);
        let options = ContextOptions { cells: 256, sequences: 1, rows: 8, threads: 1 };
        let model = load(path, Kernels::Auto);
        let row = Row { token: 0, sequence: 0, position: 0, wants_logits: true };
        Context::new(model.clone(), options).unwrap().decode(&[row]).unwrap();
        assert!(model.is_invariant(), "stock kernels had a product of {}", path.display());
    };
    let long = ["q2_k", "q3_k_m", "q4_k_m", "q5_k_m", "q6_k", "iq4_xs"];
    for quantization in long.into_iter().chain(["q4_1", "q5_0", "q5_1", "iq4_nl", "bf16"]) {
        check_ours(&tiny(quantization).path());
    }
    // At this width, the same name stands for Q5_0 and Q8_0.
    check_ours(&Tiny { width: 96, ..tiny("q4_k_m") }.path());
    // Left to itself, llama.cpp gives MXFP4 only to experts.
    check_ours(rewrite(&tiny("f32").path(), sys::LLAMA_FTYPE_MOSTLY_MXFP4_MOE).path());
}

#[test]
fn other_shapes_and_kinds() {
    for (heads, kv_heads, head_size) in [(2, 2, 128), (3, 1, 256), (8, 2, 32), (2, 1, 80)] {
        check(&Tiny { heads, kv_heads, head_size, ..Tiny::new(Kind::Llama) }.path());
    }
    for kind in [Kind::SlidingWindow, Kind::Recurrent, Kind::Hybrid] {
        check(&Tiny::new(kind).path());
    }
}

#[test]
fn experts_and_odd_widths() {
    odd_shapes().iter().for_each(|tiny| check(&tiny.path()));
}

#[test]
fn every_kind_of_attention() {
    attention_kinds().for_each(|tiny| check(&tiny.path()));
    check(&Tiny::new(Kind::Latent).path());
}

/// With F16 weights, the pool's rounding is most of the error.
#[test]
fn a_pool_in_q8_0() {
    let tiny = |kind, head_size| Tiny { head_size, quantization: "f16", ..Tiny::new(kind) }.path();
    // llama.cpp rotates heads of 64 and of 128 in different ways, and those of 96 not at all.
    let paths = [64, 96, 128].map(|size| tiny(Kind::Llama, size));
    for settings in q8_0_pools() {
        paths.iter().for_each(|path| check_with(path, settings));
    }
    for path in [smollm("f16"), tiny(Kind::SlidingWindow, 256), tiny(Kind::Latent, 64)] {
        check_with(&path, q8_0_pools()[0]);
    }
}
