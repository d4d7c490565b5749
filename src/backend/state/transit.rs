//! Cells on their way between the pool and a file. They take memory beside the pool, within a budget.

use super::folder::Key;
use super::{StateError, Store};
use crate::TokenId;
use crate::llama::{Cells, Context};
use crate::schedule::Slot;
use std::sync::Arc;
use tokio::runtime::Handle;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// Counts mebibytes. Cells that are larger than all of it travel alone.
pub(super) struct Budget {
    free: Arc<Semaphore>,
    whole: u64,
}

impl Budget {
    pub fn new(bytes: u64) -> Budget {
        let whole = (bytes >> 20).clamp(1, u32::MAX.into());
        Budget { free: Arc::new(Semaphore::new(whole as usize)), whole }
    }

    pub async fn claim(&self, bytes: u64) -> OwnedSemaphorePermit {
        self.free.clone().acquire_many_owned(self.share(bytes)).await.expect("it is never closed")
    }

    fn try_claim(&self, bytes: u64) -> Option<OwnedSemaphorePermit> {
        self.free.clone().try_acquire_many_owned(self.share(bytes)).ok()
    }

    fn share(&self, bytes: u64) -> u32 {
        bytes.div_ceil(1 << 20).min(self.whole) as u32
    }
}

/// Saved cells for the beginning of a request's prompt.
pub struct Restored {
    pub(super) cells: Cells,
    pub(super) _claim: OwnedSemaphorePermit,
}

impl Restored {
    pub(crate) fn length(&self) -> usize {
        self.cells.length()
    }

    /// Says whether the slot has taken them.
    pub(crate) fn import(self, context: &mut Context, slot: Slot) -> bool {
        let refused = |cause: &_| tracing::warn!("A saved state is computed again: {cause}");
        context.import(slot, &self.cells).inspect_err(refused).is_ok()
    }
}

/// Where a request's sequence goes when its reply has ended.
pub struct Save {
    store: Arc<Store>,
    key: Key,
    runtime: Handle,
    cells: Option<(Vec<u8>, OwnedSemaphorePermit)>,
}

impl Save {
    /// Needs a Tokio runtime.
    pub(crate) fn new(store: Arc<Store>, key: Key) -> Save {
        Save { store, key, runtime: Handle::current(), cells: None }
    }

    /// The worker's only part in a save. It never waits for the disk.
    pub(crate) fn export(&mut self, context: &mut Context, slot: Slot) {
        let claim = self.store.outgoing.try_claim(context.export_size(slot) as u64);
        self.cells = claim.map(|claim| (context.export(slot), claim));
        if self.cells.is_none() {
            tracing::warn!("The disk lags behind, so a state is saved as its tokens alone");
        }
    }

    /// Writes the file on another thread, and then reports.
    pub(crate) fn write(
        self,
        tokens: Vec<TokenId>,
        adapter: Option<usize>,
        report: impl FnOnce(Result<(), StateError>) + Send + 'static,
    ) {
        let Save { store, key, runtime, cells } = self;
        runtime.spawn_blocking(move || {
            let (cells, claim) = cells.unzip();
            let outcome = store.write(&key, tokens, adapter, cells.unwrap_or_default());
            drop(claim);
            report(outcome);
        });
    }
}
