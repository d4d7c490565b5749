//! The file of a saved state. `docs/state.md` specifies it, and every later release must read it.
//!
//! The head has the tokens, which always suffice. The cells after it only save computing them.

use super::Key;
use crate::TokenId;
use std::fs::File;
use std::io::{self, Read, Write};
use std::path::Path;

const MAGIC: [u8; 8] = *b"\x89TLSTATE";
const VERSION: u32 = 1;
/// The fields before the model's name.
const FIXED_BYTES: u64 = 156;
const CHECKSUM_BYTES: u64 = 32;

pub type Digest = [u8; 32];

pub struct Head {
    /// Only to tell people.
    pub model: String,
    pub fingerprint: Digest,
    /// What the model was converted from, if we converted it.
    pub origin: Option<Digest>,
    /// Stands for all that decides the bytes of the cells.
    pub recipe: Digest,
    pub tokens: Vec<TokenId>,
}

#[derive(Debug, thiserror::Error)]
pub enum Fault {
    #[error("it is not a tokenloom state file")]
    Foreign,
    #[error("it has format version {0}, which this release does not know")]
    Version(u32),
    #[error("it is damaged: it has {length} bytes, and should have {expected} or more")]
    Short { length: u64, expected: u64 },
    #[error("it is damaged: it has {0} bytes too many")]
    Long(u64),
    #[error("it is damaged: the checksum of its {0} is wrong")]
    Checksum(&'static str),
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl Head {
    pub fn file_bytes(&self, cells: &[u8]) -> u64 {
        FIXED_BYTES
            + CHECKSUM_BYTES
            + (self.model.len() + 4 * self.tokens.len() + cells.len()) as u64
    }

    pub fn write(&self, cells: &[u8], file: &mut impl Write) -> io::Result<()> {
        let mut head = [
            &MAGIC[..],
            &VERSION.to_le_bytes(),
            &(self.model.len() as u32).to_le_bytes(),
            &(self.tokens.len() as u32).to_le_bytes(),
            &(cells.len() as u64).to_le_bytes(),
            &self.fingerprint,
            &self.recipe,
            blake3::hash(cells).as_bytes(),
            &self.origin.unwrap_or_default(),
            self.model.as_bytes(),
        ]
        .concat();
        head.extend(self.tokens.iter().flat_map(|token| token.to_le_bytes()));
        head.extend(blake3::hash(&head).as_bytes());
        file.write_all(&head)?;
        file.write_all(cells)
    }
}

/// A file whose head has been read and checked. A later save under its name does not touch it.
pub struct Opened {
    pub key: Key,
    pub head: Head,
    pub cell_bytes: u64,
    cells_checksum: Digest,
    file: File,
}

impl Opened {
    pub(super) fn new(key: Key, path: &Path) -> Result<Opened, Fault> {
        // Opening a pipe would block.
        if !path.metadata()?.is_file() {
            return Err(Fault::Foreign);
        }
        let file = File::open(path)?;
        let length = file.metadata()?.len();
        let mut head = read(&file, FIXED_BYTES)?;
        if !head.iter().zip(MAGIC).all(|(&found, wanted)| found == wanted) {
            return Err(Fault::Foreign);
        }
        let mut fields = Fields(&head);
        let short = || Fault::Short { length, expected: FIXED_BYTES };
        match fields.next::<8>().and(fields.next()).map(u32::from_le_bytes).ok_or_else(short)? {
            VERSION => {}
            other => return Err(Fault::Version(other)),
        }
        let mut count = || fields.next().map(u32::from_le_bytes).ok_or_else(short);
        let (name_bytes, tokens) = (count()?, count()?);
        let cell_bytes = fields.next().map(u64::from_le_bytes).ok_or_else(short)?;
        let mut digest = || fields.next().ok_or_else(short);
        let (fingerprint, recipe, cells_checksum) = (digest()?, digest()?, digest()?);
        let origin = Some(digest()?).filter(|origin| *origin != Digest::default());

        let rest = u64::from(name_bytes) + 4 * u64::from(tokens);
        let expected = (FIXED_BYTES + rest + CHECKSUM_BYTES).saturating_add(cell_bytes);
        if length < expected {
            return Err(Fault::Short { length, expected });
        }
        head.extend(read(&file, rest)?);
        if blake3::hash(&head) != read(&file, CHECKSUM_BYTES)?[..] {
            return Err(Fault::Checksum("head"));
        }
        if length > expected {
            return Err(Fault::Long(length - expected));
        }
        let (name, tokens) = head[FIXED_BYTES as usize..].split_at(name_bytes as usize);
        let model = String::from_utf8_lossy(name).into_owned();
        let tokens = tokens.as_chunks().0.iter().copied().map(TokenId::from_le_bytes).collect();
        let head = Head { model, fingerprint, origin, recipe, tokens };
        Ok(Opened { key, head, cell_bytes, cells_checksum, file })
    }

    pub(super) fn read_cells(&self) -> Result<Vec<u8>, Fault> {
        let cells = read(&self.file, self.cell_bytes)?;
        self.compare(blake3::hash(&cells)).map(|()| cells)
    }

    /// Checks the cells without keeping them.
    pub(super) fn check_cells(&self) -> Result<(), Fault> {
        self.compare(blake3::Hasher::new().update_reader(&self.file)?.finalize())
    }

    fn compare(&self, checksum: blake3::Hash) -> Result<(), Fault> {
        (checksum == self.cells_checksum).then_some(()).ok_or(Fault::Checksum("cells"))
    }
}

struct Fields<'a>(&'a [u8]);

impl Fields<'_> {
    fn next<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.0.split_off(..N)?.try_into().ok()
    }
}

/// The next `most` bytes, or all that are left.
fn read(file: &File, most: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(most as usize)?;
    file.take(most).read_to_end(&mut bytes)?;
    Ok(bytes)
}
