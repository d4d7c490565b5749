//! Keeps each conversion, so that it is made once however many processes ask for it.

use super::error::{At, Error};
use super::repository::Repository;
use super::{Quantization, file};
use std::env;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

/// Raise this when the converter's output changes, so that older conversions are not served.
const CONVERTER_VERSION: u32 = 1;

/// The cached file `file_name` of a repository. If there is none, `convert` is told where to put it.
pub(super) fn converted(
    repository: &Repository,
    quantization: Quantization,
    file_name: &str,
    convert: impl FnOnce(&Path) -> Result<(), Error>,
) -> Result<PathBuf, Error> {
    let name = Path::new(&repository.name).file_name().unwrap_or("model".as_ref()).display();
    let key = blake3::hash(format!("{CONVERTER_VERSION} {}", edition(repository)?).as_bytes());
    let entry = format!("{name}-{}-{quantization}", &key.to_hex()[..16]);
    let entries = Vec::from_iter(roots().iter().map(|root| root.join(&entry)));
    // Without a lock first, so that a warm cache may be read-only.
    let mut candidates = entries.iter().map(|entry| entry.join(file_name));
    if let Some(gguf) = candidates.find(|gguf| file::read_header(gguf).is_ok()) {
        return Ok(gguf);
    }
    let (entry, _lock) = lock_first(&entries).map_err(|cause| repository.refusal(cause))?;
    let gguf = entry.join(file_name);
    if file::read_header(&gguf).is_err() {
        convert(&gguf)?;
    }
    Ok(gguf)
}

/// Locks the first of the entries that can be written.
fn lock_first(entries: &[PathBuf]) -> Result<(&Path, File), String> {
    let mut refusal = None;
    for entry in entries {
        match lock(&entry.join("lock")) {
            Ok(lock) => {
                if let Some(cause) = refusal {
                    tracing::warn!("converting into {}, since {cause}", entry.display());
                }
                return Ok((entry, lock));
            }
            Err(error) => _ = refusal.get_or_insert(unwritable(entry, &error, "TOKENLOOM_CACHE")),
        }
    }
    Err(refusal.expect("there is always a root"))
}

/// Says what to do about a cache that `variable` would move.
pub(super) fn unwritable(folder: &Path, error: &io::Error, variable: &str) -> String {
    format!(
        "{} cannot be written: {error}; let this user write there, run as its owner (with Docker, \
         by --user), or set {variable} to another folder",
        folder.display()
    )
}

/// Stands for a conversion, whichever release makes it. Saved states hold it, so it must not change.
pub(super) fn origin(repository: &Repository, kind: Quantization) -> Result<[u8; 32], Error> {
    Ok(blake3::hash(format!("{kind} {}", edition(repository)?).as_bytes()).into())
}

/// Waits for a lock that ends with the result, or with the process.
pub(super) fn lock(path: &Path) -> io::Result<File> {
    let file = lock_file(path)?;
    if file.try_lock().is_err() {
        tracing::info!("waiting for the process that holds {}", path.display());
        file.lock()?;
    }
    Ok(file)
}

/// Makes the file without locking it, which shows whether the cache can be written.
pub(super) fn lock_file(path: &Path) -> io::Result<File> {
    fs::create_dir_all(path.parent().expect("inside a cache"))?;
    File::create(path)
}

/// Where conversions may be, best first. `HF_HOME` is often a volume that another user has filled.
fn roots() -> Vec<PathBuf> {
    let set = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    if let Some(root) = set("TOKENLOOM_CACHE") {
        return vec![root];
    }
    let home = || env::home_dir().unwrap_or_default().join(".cache");
    let own = set("XDG_CACHE_HOME").unwrap_or_else(home);
    set("HF_HOME").into_iter().chain([own]).map(|cache| cache.join("tokenloom")).collect()
}

/// Changes when the model does. Reading all of a folder's weights would slow every start.
fn edition(repository: &Repository) -> Result<String, Error> {
    let mut facts = format!("{:?}", repository.sha);
    if repository.sha.is_none() {
        for name in repository.files.iter().filter(|name| super::convert::reads(name)) {
            let path = repository.folder.join(name);
            let file = fs::metadata(&path).at(&path)?;
            let changed = file.modified().at(&path)?.duration_since(std::time::UNIX_EPOCH).ok();
            facts += &format!("\n{} {} {changed:?}", path.display(), file.len());
        }
    }
    Ok(facts)
}
