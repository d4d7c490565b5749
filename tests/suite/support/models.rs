//! Real models, downloaded and converted once, into the user's cache.

use std::path::PathBuf;
use std::thread;
use tokenloom::model::{Error, Located, Source};

pub const SMOLLM: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

/// SmolLM2-135M-Instruct as a GGUF file of the given type.
pub fn smollm(quantization: &str) -> PathBuf {
    let model_id = Some(format!("{SMOLLM}:{quantization}"));
    locate(Source { model_id, ..Source::default() }).unwrap_or_else(|error| panic!("{error}")).gguf
}

/// Blocks on a thread of its own, so that async tests may call it too.
pub fn locate(source: Source) -> Result<Located, Error> {
    let runtime = || tokio::runtime::Builder::new_current_thread().build().unwrap();
    thread::spawn(move || runtime().block_on(source.locate())).join().unwrap()
}
