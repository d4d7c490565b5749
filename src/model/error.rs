//! Why there is no model to serve.

use std::fmt::Display;
use std::path::{Path, PathBuf};

/// Why a model could not be found, downloaded or converted.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("no model given: pass --model-gguf FILE or --model-id REPO_OR_FOLDER")]
    NoModel,
    #[error("cannot use {}: {cause}", path.display())]
    File { path: PathBuf, cause: String },
    #[error("cannot get {name}: {cause}")]
    Repository { name: String, cause: String },
    #[error("cannot convert {name}: {cause}")]
    Convert { name: String, cause: String },
}

/// Names the file that a failure is about.
pub(super) trait At<T> {
    fn at(self, path: &Path) -> Result<T, Error>;
}

impl<T, E: Display> At<T> for Result<T, E> {
    fn at(self, path: &Path) -> Result<T, Error> {
        self.map_err(|cause| Error::File { path: path.to_owned(), cause: cause.to_string() })
    }
}
