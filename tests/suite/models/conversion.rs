//! Safetensors to GGUF. The reference values are from `transformers` 5.17, in float32.

use super::checkpoint::Checkpoint;
use super::{assert_refused, assert_says, by_id, load, logits};
use crate::support::models::{SMOLLM, locate, smollm};
use crate::support::tiny::byte_tokens;
use safetensors::Dtype;
use serde_json::{Value, json};
use std::{fs, thread};
use tokenloom::TokenId;
use tokenloom::model::{Quantization, check_tokenizer, read_tokenizer};

#[test]
fn smollm_agrees_with_transformers() {
    let model = load(&smollm("f32"));
    let prompt = "<|im_start|>user\nIn 1969, who first walked on the Moon? 🌙<|im_end|>\n\
        <|im_start|>assistant\n";
    let tokens = model.vocab().tokenize(prompt, true, true);
    assert_eq!(
        tokens,
        [
            1, 4093, 198, 788, 216, 33, 41, 38, 41, 28, 617, 808, 13197, 335, 260, 8872, 47, 15107,
            230, 243, 2, 198, 1, 520, 9531, 198
        ]
    );
    let logits = logits(&model, &tokens);
    // llama.cpp keeps its KV cache in float16.
    for (token, expected) in
        [(788, 27.891), (504, 26.51), (33, 26.131), (3280, 25.577), (57, 24.636)]
    {
        assert!((logits[token] - expected).abs() < 0.02, "{token}: {}", logits[token]);
    }
}

/// The first logits of the checkpoint after [`long_prompt`], under each RoPE scaling.
pub const PLAIN: [f32; 4] = [1.397, -0.628, 0.714, 2.352];
pub const LINEAR_2: [f32; 4] = [1.28, -0.862, 0.892, 2.495];
pub const YARN_4: [f32; 4] = [1.799, -0.571, 0.453, 1.598];
pub const SHARPER_YARN_4: [f32; 4] = [1.665, -0.457, 0.179, 1.851];

pub fn long_prompt() -> Vec<TokenId> {
    (0..100).map(|index| index * 37 % 256).collect()
}

fn last_logits(checkpoint: &Checkpoint) -> Vec<f32> {
    let folder = checkpoint.write();
    logits(&load(&Checkpoint::convert(&folder, "f32").unwrap()), &long_prompt())
}

#[track_caller]
pub fn assert_close(logits: &[f32], expected: [f32; 4]) {
    let found = &logits[..4];
    let close = found.iter().zip(expected).all(|(found, expected)| (found - expected).abs() < 0.02);
    assert!(close, "{found:?} is not {expected:?}");
}

#[test]
fn rope_scalings_agree_with_transformers() {
    let llama3 = json!({
        "rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4,
        "original_max_position_embeddings": 64,
    });
    let yarn = json!({ "rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 64 });
    let mut sharper = yarn.clone();
    (sharper["attention_factor"], sharper["rope_theta"]) = (json!(1.3), json!(500));
    for (key, scaling, expected) in [
        ("rope_scaling", Value::Null, PLAIN),
        ("rope_scaling", json!({ "type": "linear", "factor": 2 }), LINEAR_2),
        ("rope_scaling", llama3, [1.546, -0.631, 0.78, 2.143]),
        ("rope_scaling", yarn, YARN_4),
        ("rope_parameters", sharper, SHARPER_YARN_4),
    ] {
        let mut checkpoint = Checkpoint::new();
        checkpoint.config[key] = scaling;
        assert_close(&last_logits(&checkpoint), expected);
    }
}

#[test]
fn the_number_format_of_the_weights_changes_nothing() {
    let [f32, f16, bf16] = [Dtype::F32, Dtype::F16, Dtype::BF16]
        .map(|dtype| last_logits(&Checkpoint { dtype, ..Checkpoint::new() }));
    assert!(f16 == f32 && bf16 == f32);
}

#[test]
fn every_type_that_needs_no_calibration_loads() {
    let folder = Checkpoint::new().write();
    for quantization in Quantization::all() {
        match Checkpoint::convert(&folder, &quantization.to_string()) {
            Ok(gguf) => assert!(logits(&load(&gguf), &[1, 2]).iter().all(|x| x.is_finite())),
            Err(error) => assert_says(error, "needs calibration"),
        }
    }
}

#[test]
fn a_sentencepiece_tokenizer_keeps_its_merges_and_markers() {
    let mut checkpoint = Checkpoint::new();
    let bytes = (0..=255).map(|byte| format!("<0x{byte:02X}>"));
    let pieces = ["▁", "t", "h", "e", "▁t", "th", "he", "▁the"].map(String::from);
    let tokens = ["<unk>", "<s>", "</s>"].map(String::from).into_iter().chain(bytes).chain(pieces);
    let merges = json!(["h e", "▁ t", "t h", "▁t he"]);
    checkpoint.set_tokens(tokens, merges);
    checkpoint.tokenizer["model"]["byte_fallback"] = json!(true);
    checkpoint.tokenizer["model"]["unk_token"] = json!("<unk>");
    checkpoint.tokenizer["pre_tokenizer"] = json!({
        "type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": false,
    });
    checkpoint.settings = json!({ "add_bos_token": true, "bos_token": { "content": "<s>" } });

    let model = load(&Checkpoint::convert(&checkpoint.write(), "f16").unwrap());
    let vocab = model.vocab();
    let spelled = vocab.tokenize("the hthe!", true, true).into_iter().map(|id| vocab.spelling(id));
    let expected = ["<s>", "▁the", "▁", "h", "t", "he", "<0x21>"];
    assert_eq!(Vec::from_iter(spelled), expected.map(str::as_bytes));
}

#[test]
fn every_end_token_and_the_template_are_kept() {
    let folder = Checkpoint::new().write();
    fs::write(folder.path().join("generation_config.json"), r#"{"eos_token_id": [258, 256]}"#)
        .unwrap();
    fs::write(folder.path().join("chat_template.jinja"), "{{ newer }}").unwrap();
    let model = load(&Checkpoint::convert(&folder, "q8_0").unwrap());
    let ends = (0..model.vocab().size() as TokenId).filter(|&id| model.vocab().ends_generation(id));
    assert_eq!(Vec::from_iter(ends), [256, 257, 258]);
    assert_eq!(model.vocab().eos(), Some(257));
    assert_eq!(model.chat_template().unwrap(), "{{ newer }}");
}

#[test]
fn what_is_not_understood_is_refused_and_leaves_no_file() {
    type Change = fn(&mut Checkpoint);
    let changes: [(Change, &str); 11] = [
        (|c| c.config["rope_scaling"] = json!({ "type": "dynamic" }), r#""dynamic" is unknown"#),
        (|c| c.config["rope_scaling"] = json!({ "type": "linear" }), "positive `factor`"),
        (|c| c.config["partial_rotary_factor"] = json!(0.5), "`partial_rotary_factor: 0.5`"),
        (|c| c.config["hidden_act"] = json!("gelu"), "activation `gelu`"),
        (|c| c.config["num_key_value_heads"] = json!(3), "4 heads of size 32 over 3"),
        (
            |c| c.config["num_hidden_layers"] = json!(1),
            "model.layers.1.input_layernorm.weight is unknown",
        ),
        (
            |c| c.config["num_hidden_layers"] = json!(3),
            "model.layers.2.input_layernorm.weight is missing",
        ),
        (|c| c.config["intermediate_size"] = json!(64), "config.json implies [64, 256]"),
        (|c| c.tokenizer["pre_tokenizer"] = json!({ "type": "Whitespace" }), "pre_tokenizer"),
        (|c| c.tokenizer["normalizer"] = json!({ "type": "Lowercase" }), "normalizer"),
        // Nothing but the probes notices this one.
        (|c| c.tokenizer["model"]["dropout"] = json!(1.0), "by tokenizer.json, but"),
    ];
    for (change, cause) in changes {
        let mut checkpoint = Checkpoint::new();
        change(&mut checkpoint);
        let folder = checkpoint.write();
        let before = fs::read_dir(&folder).unwrap().count();
        assert_says(Checkpoint::convert(&folder, "q8_0").unwrap_err(), cause);
        assert_eq!(fs::read_dir(&folder).unwrap().count(), before);
    }
}

#[test]
fn a_bad_shard_is_named() {
    let folder = Checkpoint::new().write();
    let shard = folder.path().join("model-2.safetensors");
    let whole = fs::read(&shard).unwrap();
    let refusal = || Checkpoint::convert(&folder, "q8_0").unwrap_err().to_string();
    fs::write(&shard, &whole[..whole.len() - 1]).unwrap();
    assert!(refusal().contains("model-2.safetensors: it is cut short"));
    fs::write(&shard, "version https://git-lfs.github.com/spec/v1\n").unwrap();
    assert!(refusal().contains("model-2.safetensors: it is a Git LFS pointer"));
    fs::remove_file(&shard).unwrap();
    assert!(refusal().contains("model-2.safetensors is missing"));
    assert_refused(by_id(format!("{}:q9", folder.path().display())), "`q9` is not a GGUF type");
}

#[test]
fn a_folder_is_converted_once_until_it_changes() {
    let folder = Checkpoint::new().write();
    let convert = || {
        let gguf = locate(by_id(&folder)).unwrap().gguf;
        (fs::metadata(&gguf).unwrap().modified().unwrap(), gguf)
    };
    let [first, second] =
        thread::scope(|s| [s.spawn(convert), s.spawn(convert)].map(|t| t.join().unwrap()));
    assert_eq!(first, second);

    // A damaged result is replaced, and what a killed conversion left is removed.
    let leftover = first.1.with_file_name("unfinished-conversion-0");
    fs::create_dir(&leftover).unwrap();
    fs::write(&first.1, "GGUF").unwrap();
    assert_eq!(load(&convert().1).chat_template().unwrap(), "{{ older }}");
    assert!(!leftover.exists());

    fs::write(folder.path().join("chat_template.jinja"), "{{ newer }}").unwrap();
    let changed = convert();
    assert_eq!(load(&changed.1).chat_template().unwrap(), "{{ newer }}");
    for (_, gguf) in [first, changed] {
        fs::remove_dir_all(gguf.parent().unwrap()).unwrap();
    }
}

#[test]
fn the_tokenizer_of_another_model_is_noticed() {
    let located = locate(by_id(SMOLLM)).unwrap();
    let tokenizer = read_tokenizer(&located.tokenizer_json.unwrap()).unwrap();
    check_tokenizer(&tokenizer, load(&located.gguf).vocab()).unwrap();
    let other = load(&Checkpoint::convert(&Checkpoint::new().write(), "q8_0").unwrap());
    let mismatch = check_tokenizer(&tokenizer, other.vocab()).unwrap_err().to_string();
    assert!(mismatch.starts_with(r#"token 0 is "<|endoftext|>" in tokenizer.json"#), "{mismatch}");
}

#[test]
fn a_token_without_weights_is_left_out_with_its_tokenizer() {
    let mut checkpoint = Checkpoint::new();
    let spare = (256..288).map(|id| format!("<{id}>"));
    checkpoint.set_tokens(byte_tokens().chain(spare), json!([]));
    checkpoint.settings["eos_token"] = json!("<257>");
    checkpoint.tokenizer["added_tokens"] = json!([{
        "id": 288, "content": "<pad>", "special": true, "normalized": false,
        "single_word": false, "lstrip": false, "rstrip": false,
    }]);
    let folder = checkpoint.write();
    Checkpoint::convert(&folder, "q8_0").unwrap();
    let located = locate(by_id(format!("{}:out", folder.path().display()))).unwrap();
    assert_eq!((load(&located.gguf).vocab().size(), located.tokenizer_json), (288, None));
}
