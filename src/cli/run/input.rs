//! What a file or standard input holds, however an editor has saved it.

use anyhow::{Result, anyhow, ensure};
use serde_json::Value;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

/// Above what any model's context holds.
const MAX_BYTES: usize = 64 << 20;

/// `-` is standard input.
pub fn read_bytes(path: &Path) -> Result<Vec<u8>> {
    let bytes = match path.to_str() {
        Some("-") => bytes_of(io::stdin()),
        _ => File::open(path).map_err(Into::into).and_then(bytes_of),
    };
    bytes.map_err(|cause| unreadable(path, cause))
}

/// Without a BOM, the CRs of line breaks or the last line break.
pub fn read(path: &Path) -> Result<String> {
    let text = String::from_utf8(read_bytes(path)?);
    let text = text.map_err(|cause| unreadable(path, anyhow!("it must be UTF-8 text: {cause}")))?;
    Ok(Vec::from_iter(text.trim_start_matches('\u{FEFF}').lines()).join("\n"))
}

pub fn read_json(path: &Path) -> Result<Value> {
    let json = serde_json::from_str(&read(path)?);
    json.map_err(|cause| anyhow!("{} is not JSON: {cause}", path.display()))
}

fn bytes_of(source: impl Read) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    source.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() <= MAX_BYTES, "it is over the limit of {} MiB", MAX_BYTES >> 20);
    Ok(bytes)
}

fn unreadable(path: &Path, cause: anyhow::Error) -> anyhow::Error {
    let name = if path == "-" { "standard input".into() } else { path.to_string_lossy() };
    anyhow!("cannot read {name}: {cause}")
}
