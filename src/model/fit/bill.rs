//! What takes how much memory, in words for the log and for a refusal.

use super::{FitError, Memory};
use std::fmt;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Bill(Vec<(String, u64)>);

impl Bill {
    pub(super) fn add(mut self, item: impl Into<String>, bytes: u64) -> Bill {
        self.0.extend((bytes > 0).then(|| (item.into(), bytes)));
        self
    }

    pub(super) fn total(&self) -> u64 {
        self.0.iter().fold(0, |sum, (_, bytes)| bytes.saturating_add(sum))
    }

    /// The bytes that remain once it is paid.
    pub(super) fn left_of(&self, memory: &Memory) -> Result<u64, FitError> {
        let refusal = || FitError::OutOfMemory { bill: self.clone(), memory: memory.clone() };
        memory.free().checked_sub(self.total()).ok_or_else(refusal)
    }
}

impl fmt::Display for Bill {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let items = self.0.iter().map(|(item, bytes)| format!("{} for {item}", mib(*bytes)));
        write!(f, "{} MiB ({})", mib(self.total()), Vec::from_iter(items).join(", "))
    }
}

impl fmt::Display for Memory {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Some(source) = &self.source else {
            return write!(f, "this machine's {} MiB", self.bytes >> 20);
        };
        write!(f, "the limit of {} MiB ({source})", self.bytes >> 20)?;
        match self.taken >> 20 {
            0 => Ok(()),
            taken => write!(f, ", of which other processes or a tmpfs hold {taken}"),
        }
    }
}

fn mib(bytes: u64) -> u64 {
    bytes.div_ceil(1 << 20)
}
