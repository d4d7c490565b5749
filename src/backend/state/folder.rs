//! The folder of saved states: where each file is, and how it is replaced in one step.

use super::StateError;
use crate::backend::CacheScope;
use crate::model::scratch;
use std::fs::{self, DirBuilder, DirEntry, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use tempfile::NamedTempFile;

pub const MAX_NAME_BYTES: usize = 128;
/// Every save counts them.
const MAX_STATES: u64 = 10_000;
/// The hexadecimal digits that name a caller's folder.
const HOME_DIGITS: usize = 32;
const EXTENSION: &str = ".state";
/// Begins the name of a file that is being written.
const PARTIAL: &str = ".tokenloom-partial-";

/// Where states are saved.
#[derive(Clone, Debug)]
pub struct StateDir {
    /// Made if it is missing.
    pub path: PathBuf,
    /// What all states together may take.
    pub max_bytes: u64,
}

impl StateDir {
    pub const DEFAULT_MAX_BYTES: u64 = 16 << 30;

    pub fn new(path: impl Into<PathBuf>) -> StateDir {
        StateDir { path: path.into(), max_bytes: StateDir::DEFAULT_MAX_BYTES }
    }
}

/// A name that is safe in a path and in a message, among the names of one caller.
#[derive(Clone, Debug)]
pub struct Key {
    scope: CacheScope,
    name: String,
}

impl Key {
    pub fn new(scope: CacheScope, name: &str) -> Result<Key, StateError> {
        let is_plain = name.bytes().all(|c| c.is_ascii_alphanumeric() || b"._-".contains(&c));
        if !is_plain || name.starts_with('.') || !(1..=MAX_NAME_BYTES).contains(&name.len()) {
            return Err(StateError::Name);
        }
        Ok(Key { scope, name: name.to_owned() })
    }

    pub fn name(&self) -> String {
        self.name.clone()
    }
}

pub struct Folder {
    dir: StateDir,
    /// One change at a time, so that the limits hold.
    changing: Mutex<()>,
}

impl Folder {
    /// Makes sure that states can be written, and removes what a killed process has left.
    pub fn open(dir: StateDir) -> io::Result<Folder> {
        create(&dir.path)?;
        scratch::remove_abandoned(&dir.path, PARTIAL);
        let folder = Folder { dir, changing: Mutex::new(()) };
        folder.partial()?;
        Ok(folder)
    }

    pub fn path(&self, key: &Key) -> PathBuf {
        self.home(key.scope).join(key.name() + EXTENSION)
    }

    /// Sorted by name.
    pub fn keys(&self, scope: CacheScope) -> io::Result<Vec<Key>> {
        let key = |entry: &DirEntry| Key::new(scope, &state_name(entry)?).ok();
        let mut keys = Vec::from_iter(entries(&self.home(scope))?.iter().filter_map(key));
        keys.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(keys)
    }

    /// Stores the `bytes` that `write` gives. Until they are all on the disk, the old file stays.
    pub fn replace(
        &self,
        key: &Key,
        bytes: u64,
        write: impl FnOnce(&mut File) -> io::Result<()>,
    ) -> Result<(), StateError> {
        let _alone = self.changing.lock().unwrap_or_else(PoisonError::into_inner);
        let (home, path) = (self.home(key.scope), self.path(key));
        let failed = StateError::io("save the state");
        let others = self.sizes_besides(&path).map_err(failed)?;
        for (what, needed, limit) in [
            ("states", others.len() as u64 + 1, MAX_STATES),
            ("bytes", others.iter().sum::<u64>() + bytes, self.dir.max_bytes),
        ] {
            if needed > limit {
                return Err(StateError::Full { what, needed, limit });
            }
        }
        let store = || {
            let (mut partial, _lock) = self.partial()?;
            write(partial.as_file_mut())?;
            partial.as_file().sync_all()?;
            create(&home)?;
            partial.persist(path)?;
            sync(&home);
            sync(&self.dir.path);
            Ok(())
        };
        store().map_err(failed)
    }

    pub fn remove(&self, key: &Key) -> io::Result<()> {
        let _alone = self.changing.lock().unwrap_or_else(PoisonError::into_inner);
        let home = self.home(key.scope);
        fs::remove_file(self.path(key))?;
        sync(&home);
        if home != self.dir.path {
            // Fails unless that was the caller's last state.
            let _ = fs::remove_dir(home);
        }
        Ok(())
    }

    /// Each caller has a folder, so that no one can read, replace or even notice another's states.
    fn home(&self, scope: CacheScope) -> PathBuf {
        match scope == CacheScope::default() {
            true => self.dir.path.clone(),
            false => self.dir.path.join(&blake3::hash(&scope.0).to_hex()[..HOME_DIGITS]),
        }
    }

    fn partial(&self) -> io::Result<(NamedTempFile, File)> {
        scratch::locked(|| NamedTempFile::with_prefix_in(PARTIAL, &self.dir.path))
    }

    /// Of all callers' states.
    fn sizes_besides(&self, path: &Path) -> io::Result<Vec<u64>> {
        let mut all = entries(&self.dir.path)?;
        // Other folders are not ours: `run` saves wherever it is started.
        let homes = all.iter().filter(|entry| is_home(entry));
        let nested = Vec::from_iter(homes.flat_map(|home| entries(&home.path())).flatten());
        all.extend(nested);
        all.retain(|entry| state_name(entry).is_some() && entry.path() != path);
        Ok(all.iter().flat_map(DirEntry::metadata).map(|file| file.len()).collect())
    }
}

fn is_home(entry: &DirEntry) -> bool {
    let name = entry.file_name().into_encoded_bytes();
    name.len() == HOME_DIGITS && name.iter().all(u8::is_ascii_hexdigit)
}

fn state_name(entry: &DirEntry) -> Option<String> {
    Some(entry.file_name().to_str()?.strip_suffix(EXTENSION)?.to_owned())
}

fn entries(folder: &Path) -> io::Result<Vec<DirEntry>> {
    match fs::read_dir(folder) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
        listing => listing?.collect(),
    }
}

/// States hold their callers' text.
fn create(folder: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(folder)
}

/// The change has been made, and all can see it, so this is no failure of it.
fn sync(folder: &Path) {
    if let Err(error) = File::open(folder).and_then(|folder| folder.sync_all()) {
        tracing::warn!("A power cut may undo the last change to a state: {error}");
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::io::Write;

    #[test]
    fn a_write_that_fails_leaves_the_old_file_and_nothing_else() {
        let root = tempfile::tempdir().unwrap();
        let folder = Folder::open(StateDir::new(root.path())).unwrap();
        let key = Key::new(CacheScope::default(), "a").unwrap();
        folder.replace(&key, 3, |file| file.write_all(b"old")).unwrap();
        let fill = |file: &mut File| file.write_all(b"ne").and(Err(ErrorKind::StorageFull.into()));
        let error = folder.replace(&key, 3, fill).unwrap_err();
        assert_eq!(error.to_string(), "cannot save the state: no storage space");
        assert_eq!(fs::read(folder.path(&key)).unwrap(), b"old");
        assert_eq!(entries(root.path()).unwrap().len(), 1);
    }

    #[test]
    fn only_abandoned_partial_files_are_removed() {
        let root = tempfile::tempdir().unwrap();
        let open = || Folder::open(StateDir::new(root.path())).unwrap();
        let (live, abandoned) = (open().partial().unwrap(), root.path().join(PARTIAL));
        fs::write(&abandoned, "half").unwrap();
        open();
        assert!(live.0.path().exists() && !abandoned.exists());
    }
}
