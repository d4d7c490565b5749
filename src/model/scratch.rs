//! Files and folders in which something is made before it gets its name.
//!
//! Each is locked while it is in use, so those that a killed process has left can be told apart.

use std::fs::{self, File};
use std::io;
use std::path::Path;

/// Has `make` create a file or a folder, and returns it with its lock.
pub fn locked<T: AsRef<Path>>(make: impl Fn() -> io::Result<T>) -> io::Result<(T, File)> {
    loop {
        let made = make()?;
        let lock = File::open(&made);
        // Where a file system has no locks, nothing is ever taken for abandoned.
        let _ = lock.as_ref().map(File::lock);
        // Until now, another process could have taken it for that.
        if made.as_ref().try_exists()? {
            return Ok((made, lock?));
        }
    }
}

/// Removes from `folder` what is named with `prefix` and not locked, as far as it may.
pub fn remove_abandoned(folder: &Path, prefix: &str) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        // Opening a pipe would block.
        let Ok(kind) = entry.file_type() else { continue };
        if entry.file_name().to_string_lossy().starts_with(prefix)
            && (kind.is_file() || kind.is_dir())
            && let Ok(lock) = File::open(entry.path())
            && lock.try_lock().is_ok()
        {
            let remove = if kind.is_dir() { fs::remove_dir_all } else { fs::remove_file };
            let _ = remove(entry.path());
        }
    }
}
