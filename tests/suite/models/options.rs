//! Load options, as an embedder sets them: each takes effect, or is refused with its cause.

use super::checkpoint::Checkpoint;
use super::conversion::{LINEAR_2, PLAIN, SHARPER_YARN_4, YARN_4, assert_close, long_prompt};
use super::{assert_says, logits};
use crate::support::models::{FLAN_T5, MINILM, hub, locate};
use crate::support::tiny::{Kind, Tiny};
use serde_json::json;
use std::num::{NonZeroU16, NonZeroU32, NonZeroUsize};
use std::path::Path;
use std::sync::Arc;
use tokenloom::blocking::Engine;
use tokenloom::engine::{Loaded, Options};
use tokenloom::llama::{CacheType, Kernels, Model, Rope, RopeScaling, Settings, Yarn};
use tokenloom::model::Source;
use tokenloom::model::fit::{Host, Needs, Wishes};
use tokenloom::{GenerateRequest, Prompt};

const QUANTIZED: [CacheType; 6] = {
    use CacheType::*;
    [Q8_0, Q5_1, Q5_0, Q4_1, Q4_0, Iq4Nl]
};

fn load(path: &Path, kernels: Kernels, settings: Settings) -> Arc<Model> {
    Arc::new(Model::load_with(path, kernels, settings).unwrap())
}

fn refusal(path: &Path, settings: Settings) -> String {
    Model::load_with(path, Kernels::Auto, settings).err().expect("a refusal").to_string()
}

fn with(rope: Rope) -> Settings {
    Settings { rope, ..Settings::default() }
}

fn yarn(original_context: u32, yarn: Yarn) -> Rope {
    let yarn = Yarn { original_context: NonZeroU32::new(original_context), ..yarn };
    Rope { base: None, scaling: Some((RopeScaling::Yarn, 4.0)), yarn }
}

fn linear(factor: f32) -> Rope {
    Rope { scaling: Some((RopeScaling::Linear, factor)), ..Rope::default() }
}

#[test]
fn rope_options_agree_with_transformers() {
    let folder = Checkpoint::new().write();
    let file = Checkpoint::convert(&folder, "f32").unwrap();
    let usual = Yarn::default();
    // Only the ratio of the original context to each beta matters.
    let betas = Yarn { beta_fast: Some(2048.0), beta_slow: Some(64.0), ..usual };
    let sharper = Yarn { attention_factor: Some(1.3 / (1.0 + 0.1 * 4_f32.ln())), ..usual };
    let all_slowed = Yarn { extrapolation: Some(0.0), ..usual };
    for (rope, context, expected) in [
        (linear(2.0), 512, LINEAR_2),
        (yarn(64, usual), 256, YARN_4),
        (yarn(4096, betas), 16_384, YARN_4),
        (Rope { base: Some(500.0), ..yarn(64, sharper) }, 256, SHARPER_YARN_4),
        (Rope { scaling: Some((RopeScaling::Yarn, 2.0)), ..yarn(0, all_slowed) }, 512, LINEAR_2),
    ] {
        for kernels in [Kernels::Auto, Kernels::Stock] {
            let model = load(&file, kernels, with(rope));
            assert_close(&logits(&model, &long_prompt()), expected);
            assert_eq!(model.trained_context(), context, "{rope:?}");
        }
    }
}

#[test]
fn a_factor_replaces_that_of_the_file() {
    let mut checkpoint = Checkpoint::new();
    checkpoint.config["rope_scaling"] =
        json!({ "rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 64 });
    let folder = checkpoint.write();
    let model =
        load(&Checkpoint::convert(&folder, "f32").unwrap(), Kernels::Auto, with(linear(1.0)));
    assert_close(&logits(&model, &long_prompt()), PLAIN);
    assert_eq!(model.trained_context(), 64);
}

#[test]
fn each_cache_type_rounds_the_logits_a_little() {
    let folder = Checkpoint::new().write();
    let file = Checkpoint::convert(&folder, "f32").unwrap();
    let (exact, plain) = (CacheType::F32, Settings::default());
    let all_exact = Settings { key_type: exact, value_type: exact, ..plain };
    for kernels in [Kernels::Auto, Kernels::Stock] {
        let reference = logits(&load(&file, kernels, all_exact), &long_prompt());
        assert_close(&reference, PLAIN);
        for kind in QUANTIZED {
            for settings in [
                Settings { key_type: kind, value_type: kind, ..plain },
                Settings { value_type: kind, ..plain },
                Settings { key_type: kind, disable_flash_attention: true, ..plain },
            ] {
                let model = load(&file, kernels, settings);
                assert!(model.cell_bytes() < 2 * 2 * 2 * 32 * 2);
                let found = logits(&model, &long_prompt());
                let errors = found.iter().zip(&reference).map(|(a, b)| (a - b).abs());
                let error = errors.sum::<f32>() / found.len() as f32;
                let most = if kind == CacheType::Q8_0 { 0.02 } else { 0.25 };
                assert!(error > 0.001 && error < most, "{error} with {kernels:?}, {settings:?}");
            }
        }
    }
}

#[test]
fn encoders_take_quantized_types_or_say_why_not() {
    let open = |id: &str, settings| {
        let mut options = Options { settings, ..Options::default() };
        options.wishes.threads = NonZeroUsize::new(1);
        Engine::open_with(&Source { gguf: Some(hub(id).gguf), ..Source::default() }, options)
    };
    let keys = Settings { key_type: CacheType::Q8_0, ..Settings::default() };
    let request =
        GenerateRequest::new(Prompt::Text("translate English to German: Thank you.".into()));
    assert_says(open(FLAN_T5, keys).unwrap().generate(request).unwrap().text().unwrap(), "Dank");
    let values = Settings { value_type: CacheType::Q8_0, ..Settings::default() };
    assert_says(open(FLAN_T5, values).err().unwrap(), "--type-v q8_0 needs flash attention");
    assert_says(open(MINILM, with(linear(2.0))).err().unwrap(), "has no rotary embedding");
}

#[test]
fn the_fit_counts_running_states() {
    // Floats, by the sizes in `Tiny`: Mamba's two layers have both parts, and LFM2's one has taps.
    for (kind, floats) in [(Kind::Recurrent, 2 * 512 * (3 + 16)), (Kind::Hybrid, 256 * 2)] {
        let model = load(&Tiny::new(kind).path(), Kernels::Auto, Settings::default());
        let needs = Needs::of(&model, None).unwrap();
        let fit = Wishes::default().fit(needs, Host::detect().unwrap()).unwrap();
        let states = fit.pool_bytes - fit.pool_tokens as u64 * model.cell_bytes();
        let each = states / fit.state_slots as u64;
        assert!((4 * floats..4 * floats + 1024).contains(&each), "{kind:?}: {each}");
    }
}

#[test]
fn what_llama_cpp_would_abort_on_or_ignore_is_refused() {
    let (plain, llama) = (Settings::default(), Tiny::new(Kind::Llama));
    let unfused = Settings { disable_flash_attention: true, ..plain };
    let odd_heads = Tiny { head_size: 40, quantization: "f16", ..llama };
    let betas = Yarn { beta_slow: Some(33.0), ..Yarn::default() };
    for (tiny, settings, cause) in [
        (llama, Settings { value_type: CacheType::Q4_0, ..unfused }, "q4_0 needs flash attention"),
        (odd_heads, Settings { key_type: CacheType::Q8_0, ..unfused }, "heads of size 40"),
        (odd_heads, Settings { value_type: CacheType::Q8_0, ..plain }, "heads of size 40"),
        (llama, Settings { batch_threads: NonZeroU16::new(513), ..plain }, "over 512"),
        (llama, with(linear(f32::NAN)), "--rope-factor NaN is not from 1 to 1024"),
        (llama, with(Rope { base: Some(0.0), ..Rope::default() }), "--rope-freq-base 0"),
        (llama, with(yarn(64, betas)), "--yarn-beta-slow 33"),
        (llama, with(Rope { scaling: None, ..yarn(64, Yarn::default()) }), "--rope-scaling yarn"),
        (Tiny::new(Kind::Recurrent), with(linear(2.0)), "has no rotary embedding"),
    ] {
        assert_says(refusal(&tiny.path(), settings), cause);
    }
}

#[test]
fn rope_options_leave_the_draft_model_alone() {
    // It has no rotary embedding, and would refuse them.
    let draft_gguf = Some(Tiny::new(Kind::Recurrent).path());
    let mut options = Options { draft_gguf, ..Options::default() };
    options.settings.rope.base = Some(500.0);
    let source = Source { gguf: Some(Tiny::new(Kind::Llama).path()), ..Source::default() };
    Loaded::open(locate(source).unwrap(), options).unwrap();
}
