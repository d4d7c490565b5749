//! Real models, downloaded and converted once, into the user's cache.

use std::path::PathBuf;
use std::thread;
use tokenloom::model::{Error, Located, Source};

pub const SMOLLM: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
pub const SMOLVLM: &str = "HuggingFaceTB/SmolVLM-256M-Instruct";
pub const MINILM: &str = "sentence-transformers/all-MiniLM-L6-v2";
pub const RERANKER: &str = "cross-encoder/ms-marco-MiniLM-L6-v2";
pub const FLAN_T5: &str = "google/flan-t5-small";

/// SmolLM2-135M-Instruct as a GGUF file of the given type.
pub fn smollm(quantization: &str) -> PathBuf {
    hub(&format!("{SMOLLM}:{quantization}")).gguf
}

/// A model of the hub, as `--model-id` names it.
pub fn hub(model_id: &str) -> Located {
    let source = Source { model_id: Some(model_id.into()), ..Source::default() };
    locate(source).unwrap_or_else(|error| panic!("{error}"))
}

/// Blocks on a thread of its own, so that async tests may call it too.
pub fn locate(source: Source) -> Result<Located, Error> {
    let runtime = || tokio::runtime::Builder::new_current_thread().build().unwrap();
    thread::spawn(move || runtime().block_on(source.locate())).join().unwrap()
}
