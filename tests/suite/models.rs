//! Getting a model: files, folders, conversion and the hub.

use crate::support::models::smollm;
use crate::support::tiny::{self, Kind, Tiny};
use std::path::Path;
use std::sync::Arc;
use tokenloom::TokenId;
use tokenloom::llama::{Context, ContextOptions, Kernels, Model, Row};

fn load(path: &Path) -> Arc<Model> {
    Arc::new(Model::load(path, Kernels::Stock).unwrap())
}

/// The logits after the last token.
fn logits(model: &Arc<Model>, tokens: &[TokenId]) -> Vec<f32> {
    let options = ContextOptions { cells: 256, sequences: 1, rows: 256, threads: 1 };
    let mut context = Context::new(model.clone(), options).unwrap();
    let last = tokens.len() - 1;
    let row =
        |(position, &token)| Row { token, sequence: 0, position, wants_logits: position == last };
    context.decode(&Vec::from_iter(tokens.iter().enumerate().map(row))).unwrap();
    context.logits(last).to_vec()
}

#[test]
fn tiny_models_depend_on_distant_context() {
    for kind in [Kind::Llama, Kind::SlidingWindow, Kind::Recurrent, Kind::Hybrid] {
        let model = load(&Tiny::new(kind).path());
        assert_eq!(model.vocab().size(), tiny::VOCABULARY);
        assert_eq!(model.sliding_window(), (kind == Kind::SlidingWindow).then_some(tiny::WINDOW));
        assert_eq!(model.has_running_state(), matches!(kind, Kind::Recurrent | Kind::Hybrid));

        let reply = |opening: &str| {
            let prompt = format!("{opening}{}", "and then the same words follow, ".repeat(3));
            let mut tokens = model.vocab().tokenize(&prompt, true, true);
            assert_eq!(tokens, Vec::from_iter(prompt.bytes().map(TokenId::from)));
            for _ in 0..12 {
                let best = (0..).zip(logits(&model, &tokens)).max_by(|a, b| a.1.total_cmp(&b.1));
                tokens.push(best.unwrap().0);
            }
            tokens.split_off(prompt.len())
        };
        let (one, other) = (reply("ONE START"), reply("2nd: 4567"));
        assert_ne!(one, other, "{kind:?}");
        assert!(!one.contains(&tiny::END));
    }
}

#[test]
fn smollm_agrees_with_transformers() {
    let model = load(&smollm("f32"));
    let prompt = "<|im_start|>user\nIn 1969, who first walked on the Moon? 🌙<|im_end|>\n<|im_start|>assistant\n";
    let tokens = model.vocab().tokenize(prompt, true, true);
    assert_eq!(
        tokens,
        [
            1, 4093, 198, 788, 216, 33, 41, 38, 41, 28, 617, 808, 13197, 335, 260, 8872, 47, 15107,
            230, 243, 2, 198, 1, 520, 9531, 198
        ]
    );
    let logits = logits(&model, &tokens);
    // From `transformers`, in float32. llama.cpp keeps its KV cache in float16.
    for (token, expected) in
        [(788, 27.891), (504, 26.51), (33, 26.131), (3280, 25.577), (57, 24.636)]
    {
        assert!((logits[token] - expected).abs() < 0.02, "{token}: {}", logits[token]);
    }
}
