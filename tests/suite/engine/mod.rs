//! The library, as an embedder meets it.

mod images;
mod library;
mod prompts;
mod states;
mod vocabularies;

use crate::support::tiny::{Kind, Tiny};
use tempfile::NamedTempFile;
use tokenloom::llama::gguf::{self, Metadata};

/// A tiny model with some of its metadata changed.
pub fn tiny_with(change: impl FnOnce(&mut Metadata)) -> NamedTempFile {
    let (mut metadata, tensors) = Tiny::new(Kind::Llama).contents();
    change(&mut metadata);
    let file = NamedTempFile::new().unwrap();
    gguf::write(file.path(), &metadata, tensors).unwrap();
    file
}
