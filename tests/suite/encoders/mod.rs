//! Embeddings, reranking and T5. Expected values are those of `transformers`, in float32.

mod embeddings;
mod rerank;
mod t5;

use std::num::NonZeroUsize;
use std::path::Path;
use tokenloom::blocking::Engine;
use tokenloom::engine::Options;
use tokenloom::model::Source;

/// On a file alone, so that its own vocabulary tokenizes.
fn engine(gguf: &Path, change: impl FnOnce(&mut Options)) -> Engine {
    let mut options = Options::default();
    options.wishes.threads = NonZeroUsize::new(1);
    change(&mut options);
    Engine::open_with(&Source { gguf: Some(gguf.into()), ..Source::default() }, options).unwrap()
}

#[track_caller]
fn assert_close(found: &[f32], expected: &[f32], tolerance: f32) {
    let close = found.iter().zip(expected).all(|(a, b)| (a - b).abs() <= tolerance);
    assert!(close && found.len() == expected.len(), "{found:?} is not {expected:?}");
}
