//! Getting a model: files, folders, conversion and the hub.

mod architectures;
pub mod checkpoint;
mod conversion;
mod files;
pub mod hub;
mod inspect;
mod options;
mod script;

use crate::support::models::locate;
use crate::support::tiny::{self, Kind, Tiny};
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Arc;
use tokenloom::TokenId;
use tokenloom::llama::{Context, ContextOptions, Kernels, Model, Row};
use tokenloom::model::Source;

fn by_id(model_id: impl AsRef<Path>) -> Source {
    Source { model_id: Some(model_id.as_ref().display().to_string()), ..Source::default() }
}

#[track_caller]
fn assert_refused(source: Source, cause: &str) {
    assert_says(locate(source).unwrap_err(), cause);
}

/// The binary, with none of this user's settings, and `home` for its caches.
fn tokenloom(home: &Path) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_tokenloom"));
    command.env_clear().env("HOME", home);
    command
}

/// The log of a command, until it ends or its server listens. An error if it fails.
fn log_of(command: &mut Command) -> Result<String, String> {
    let mut child = command.stderr(Stdio::piped()).spawn().unwrap();
    let mut log = String::new();
    for line in BufReader::new(child.stderr.take().unwrap()).lines() {
        log += &(line.unwrap() + "\n");
        if log.contains("Listening on") {
            child.kill().unwrap();
        }
    }
    if child.wait().unwrap().success() || log.contains("Listening on") { Ok(log) } else { Err(log) }
}

#[track_caller]
fn assert_says(text: impl ToString, words: &str) {
    let text = text.to_string();
    assert!(text.contains(words), "{words:?} is not in: {text}");
}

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
