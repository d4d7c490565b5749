//! Tells models apart by reading a little of every tensor.
//!
//! Saved states hold the result, so its definition in `docs/state.md` can never change.

use super::error::{At, Error};
use super::file::read_parts;
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::Path;

const SAMPLES: u64 = 16;
const SAMPLE_BYTES: u64 = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fingerprint {
    /// The same however the file is named, split or annotated.
    pub weights: [u8; 32],
    /// Of all the metadata.
    pub header: [u8; 32],
}

impl Fingerprint {
    /// Reads a GGUF file, or all parts of a split one.
    pub fn of(gguf: &Path) -> Result<Fingerprint, Error> {
        let (mut tensors, mut headers) = (BTreeMap::new(), blake3::Hasher::new());
        for (path, header) in &read_parts(gguf)? {
            let file = File::open(path).at(path)?;
            headers.update_reader((&file).take(header.data_offset())).at(path)?;
            for (name, place) in header.places() {
                let digest = sample(&file, place.start, place.end - place.start).at(path)?;
                tensors.insert(name, digest);
            }
        }
        let mut weights = blake3::Hasher::new();
        for (name, digest) in tensors {
            weights.update(name.as_bytes()).update(&[0]).update(digest.as_bytes());
        }
        Ok(Fingerprint { weights: weights.finalize().into(), header: headers.finalize().into() })
    }
}

fn sample(file: &File, start: u64, size: u64) -> io::Result<blake3::Hash> {
    let (mut digest, length) = (blake3::Hasher::new(), size.min(SAMPLE_BYTES));
    digest.update(&size.to_le_bytes());
    let mut bytes = vec![0; length as usize];
    for index in 0..SAMPLES {
        file.read_exact_at(&mut bytes, start + (size - length) * index / (SAMPLES - 1))?;
        digest.update(&bytes);
    }
    Ok(digest.finalize())
}
