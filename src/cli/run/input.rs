//! Text from a file or from standard input, however an editor has saved it.

use anyhow::{Result, anyhow, ensure};
use serde_json::Value;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

/// Above what any model's context holds.
const MAX_BYTES: usize = 64 << 20;

/// Without a BOM, the CRs of line breaks or the last line break. `-` is standard input.
pub fn read(path: &Path) -> Result<String> {
    let (name, text) = match path.to_str() {
        Some("-") => ("standard input".into(), text_of(io::stdin())),
        _ => (path.to_string_lossy(), File::open(path).map_err(Into::into).and_then(text_of)),
    };
    text.map_err(|cause| anyhow!("cannot read {name}: {cause}"))
}

pub fn read_json(path: &Path) -> Result<Value> {
    let json = serde_json::from_str(&read(path)?);
    json.map_err(|cause| anyhow!("{} is not JSON: {cause}", path.display()))
}

fn text_of(source: impl Read) -> Result<String> {
    let mut bytes = Vec::new();
    source.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() <= MAX_BYTES, "it is over the limit of {} MiB", MAX_BYTES >> 20);
    let text = str::from_utf8(&bytes).map_err(|cause| anyhow!("it must be UTF-8 text: {cause}"))?;
    Ok(Vec::from_iter(text.trim_start_matches('\u{FEFF}').lines()).join("\n"))
}
