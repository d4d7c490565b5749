//! Sequences that are saved under a name, and outlive the process.

mod file;
mod folder;
mod transit;

pub use file::Opened;
pub use folder::{Key, StateDir};
pub use transit::{Restored, Save};

use super::CacheScope;
use crate::TokenId;
use crate::llama::{CellLayout, Cells, Model};
use crate::model::fit::Fit;
use crate::model::{self, Fingerprint, Located};
use crate::schedule::common_prefix;
use file::{Digest, Fault, Head};
use folder::{Folder, MAX_NAME_BYTES};
use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::time::SystemTime;
use tokio::task;
use transit::Budget;

#[derive(Clone, Debug, thiserror::Error)]
pub enum StateError {
    #[error("saved states are off, since no --state-dir was given")]
    Off,
    #[error(
        "a state's name is not a path: it has 1 to {MAX_NAME_BYTES} ASCII letters, digits and \
         `._-`, and does not begin with a dot"
    )]
    Name,
    #[error("no state named `{0}` is saved")]
    Missing(String),
    #[error("the state `{name}` cannot be used: {cause}")]
    Unusable { name: String, cause: String },
    #[error(
        "the saved states would come to {needed} {what}, over the limit of {limit}; delete some"
    )]
    Full { what: &'static str, needed: u64, limit: u64 },
    #[error("cannot {action}: {cause}")]
    Io { action: &'static str, cause: String },
}

impl StateError {
    fn io(action: &'static str) -> impl Fn(io::Error) -> StateError + Copy {
        // Only the kind: the whole error may spell out a path on the server.
        move |error| {
            tracing::warn!("Cannot {action}: {error}");
            StateError::Io { action, cause: error.kind().to_string() }
        }
    }

    fn of(key: &Key, action: &'static str, fault: Fault) -> StateError {
        match fault {
            Fault::Io(error) if error.kind() == ErrorKind::NotFound => Self::Missing(key.name()),
            Fault::Io(error) => StateError::io(action)(error),
            other => StateError::Unusable { name: key.name(), cause: other.to_string() },
        }
    }

    fn reading(key: &Key) -> impl Fn(Fault) -> StateError {
        |fault| StateError::of(key, "read the state", fault)
    }
}

/// A saved state, as it is listed.
#[derive(Clone, Debug)]
pub struct StateInfo {
    pub name: String,
    /// The size of its file.
    pub bytes: u64,
    pub saved: SystemTime,
    /// Or why it cannot be used.
    pub contents: Result<StateContents, StateError>,
}

#[derive(Clone, Copy, Debug)]
pub struct StateContents {
    pub tokens: usize,
    /// Whether it has cells that this engine could have computed. If not, it computes them again.
    pub has_cells: bool,
}

/// The saved states of one model. All but [`restore`](Self::restore) block.
pub struct Store {
    folder: Folder,
    vocabulary: usize,
    model_name: String,
    fingerprint: Digest,
    origin: Option<Digest>,
    /// For no adapter, and then for each.
    recipes: Vec<Digest>,
    layout: CellLayout,
    incoming: Budget,
    outgoing: Budget,
}

impl Store {
    pub fn new(
        dir: StateDir,
        model: &Model,
        located: &Located,
        adapters: &[PathBuf],
        fit: Fit,
    ) -> Result<Store, model::Error> {
        let base = Fingerprint::of(&located.gguf)?;
        let mut recipe = blake3::Hasher::new();
        recipe.update(&base.header).update(&base.weights);
        recipe.update(model.cell_recipe(fit.pool_tokens).as_bytes());
        let mut recipes = vec![recipe.finalize().into()];
        for adapter in adapters {
            let Fingerprint { weights, header } = Fingerprint::of(adapter)?;
            recipes.push(recipe.clone().update(&header).update(&weights).finalize().into());
        }
        let path = dir.path.clone();
        let unusable = |error| model::Error::File {
            path,
            cause: format!("states cannot be saved there ({error})"),
        };
        Ok(Store {
            folder: Folder::open(dir).map_err(unusable)?,
            fingerprint: base.weights,
            origin: located.origin,
            recipes,
            layout: model.cell_layout(),
            incoming: Budget::new(fit.transit_bytes),
            outgoing: Budget::new(fit.transit_bytes),
            vocabulary: model.vocab().size(),
            model_name: located.name.clone(),
        })
    }

    /// Checks all but the cells.
    pub fn list(&self, scope: CacheScope) -> Result<Vec<StateInfo>, StateError> {
        let keys = self.folder.keys(scope).map_err(StateError::io("list the states"))?;
        let info = |key| self.describe(key, self.open(key).map(|file| self.contents(&file))).ok();
        // One may be deleted meanwhile.
        Ok(keys.iter().filter_map(info).collect())
    }

    /// Checks the whole file, and returns its tokens too.
    pub fn inspect(&self, key: &Key) -> Result<(StateInfo, Vec<TokenId>), StateError> {
        let file = self.open(key)?;
        file.check_cells().map_err(StateError::reading(key))?;
        Ok((self.describe(key, Ok(self.contents(&file)))?, file.head.tokens))
    }

    pub fn delete(&self, key: &Key) -> Result<(), StateError> {
        self.folder.remove(key).map_err(|e| StateError::of(key, "delete the state", e.into()))
    }

    /// Reads a state's tokens, if it is this model's.
    pub fn open(&self, key: &Key) -> Result<Opened, StateError> {
        let file =
            Opened::new(key.clone(), &self.folder.path(key)).map_err(StateError::reading(key))?;
        let Head { model, fingerprint, origin, tokens, .. } = &file.head;
        // Another release may convert the same model to other bytes.
        let has_our_origin = origin.is_some() && *origin == self.origin;
        let cause = if *fingerprint != self.fingerprint && !has_our_origin {
            format!("it is from another model or quantization, named {model:?}")
        } else if tokens.len() < 2 {
            "it has no prompt and reply".to_owned()
        } else if tokens.iter().any(|&token| token as usize >= self.vocabulary) {
            "it has a token that is not in the vocabulary".to_owned()
        } else {
            return Ok(file);
        };
        Err(StateError::Unusable { name: key.name(), cause })
    }

    /// The cells of `file` that `prefix` can use, if any. A damaged file fails either way.
    pub async fn restore(
        &self,
        file: Opened,
        prefix: &[TokenId],
        adapter: Option<usize>,
    ) -> Result<Option<Restored>, StateError> {
        let (most, layout) = (common_prefix(&file.head.tokens, prefix), self.layout);
        let is_usable = most > 0 && file.head.recipe == self.recipe(adapter);
        let claim = self.incoming.claim(if is_usable { file.cell_bytes } else { 0 }).await;
        let key = file.key.clone();
        let read = task::spawn_blocking(move || {
            let cells = match is_usable {
                true => Cells::new(file.read_cells()?, layout, most),
                false => file.check_cells().map(|()| None)?,
            };
            Ok(cells.map(|cells| Restored { cells, _claim: claim }))
        });
        let read = read.await.unwrap_or_else(|panic| Err(Fault::Io(panic.into())));
        read.map_err(StateError::reading(&key))
    }

    fn write(
        &self,
        key: &Key,
        tokens: Vec<TokenId>,
        adapter: Option<usize>,
        exported: Vec<u8>,
    ) -> Result<(), StateError> {
        let cells = Cells::new(exported, self.layout, tokens.len());
        let cells = cells.as_ref().map_or(&[][..], Cells::bytes);
        let (model, recipe) = (self.model_name.clone(), self.recipe(adapter));
        let head =
            Head { model, fingerprint: self.fingerprint, origin: self.origin, recipe, tokens };
        self.folder.replace(key, head.file_bytes(cells), |file| head.write(cells, file))
    }

    fn recipe(&self, adapter: Option<usize>) -> Digest {
        self.recipes[adapter.map_or(0, |adapter| adapter + 1)]
    }

    fn contents(&self, file: &Opened) -> StateContents {
        let has_cells = file.cell_bytes > 0 && self.recipes.contains(&file.head.recipe);
        StateContents { tokens: file.head.tokens.len(), has_cells }
    }

    fn describe(
        &self,
        key: &Key,
        contents: Result<StateContents, StateError>,
    ) -> Result<StateInfo, StateError> {
        let facts = self.folder.path(key).metadata();
        let facts = facts.and_then(|facts| Ok((facts.len(), facts.modified()?)));
        let (bytes, saved) = facts.map_err(Fault::Io).map_err(StateError::reading(key))?;
        Ok(StateInfo { name: key.name(), bytes, saved, contents })
    }
}
