//! What each client holds, and how long it has kept us waiting.

use super::ConnectionLimits;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, sleep};

/// Replaces the timeout for a client that holds what others are short of.
const HURRIED: Duration = Duration::from_secs(2);
/// Looking now and then is cheaper than moving a timer at every token.
const LOOK_EVERY: Duration = Duration::from_millis(500);

/// The most that an ordinary body weighs, or that an ordinary reply has.
pub const SMALL_BYTES: usize = 1 << 20;

/// What all connections share.
pub struct Clients {
    limits: ConnectionLimits,
    slots: Arc<Semaphore>,
    /// When all slots were last seen taken.
    last_full: Mutex<Option<Instant>>,
    held: AtomicUsize,
    /// The part of that which is in small claims.
    held_small: AtomicUsize,
    is_stopping: AtomicBool,
}

impl Clients {
    pub fn new(limits: ConnectionLimits) -> Arc<Clients> {
        // The other half is for states, images and templates.
        let wanted = limits.max_connections.get().min(Semaphore::MAX_PERMITS);
        let files = rlimit::increase_nofile_limit(2 * wanted as u64);
        let slots = files.map_or(wanted, |files| wanted.min(files as usize / 2));
        if slots < wanted {
            tracing::warn!("`ulimit -n` leaves room for {slots} of --max-connections {wanted}");
        }
        let slots = Arc::new(Semaphore::new(slots));
        Arc::new(Clients {
            limits,
            slots,
            last_full: None.into(),
            held: 0.into(),
            held_small: 0.into(),
            is_stopping: false.into(),
        })
    }

    /// Waits until there is room for another connection.
    pub async fn slot(&self) -> OwnedSemaphorePermit {
        self.slots.clone().acquire_owned().await.expect("it is never closed")
    }

    pub fn stop(&self) {
        self.is_stopping.store(true, Relaxed);
    }

    /// Holds until every client has been looked at, or the first to go would excuse the others.
    fn is_crowded(&self) -> bool {
        let mut last_full = self.last_full.lock().unwrap_or_else(PoisonError::into_inner);
        if self.slots.available_permits() == 0 {
            *last_full = Some(Instant::now());
        }
        last_full.is_some_and(|then| then.elapsed() < LOOK_EVERY)
    }
}

/// What a client owes us.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Turn {
    /// To send a request's head. An idle client owes that too.
    Head,
    /// To send more of its body.
    Body,
    /// To take more of its reply.
    Reply,
}

/// One connection's.
pub struct Client {
    all: Arc<Clients>,
    /// `None` while it is the client who waits.
    turn: Mutex<Option<(Turn, Instant)>>,
    held: AtomicUsize,
    _slot: OwnedSemaphorePermit,
}

impl Client {
    pub fn new(all: Arc<Clients>, slot: OwnedSemaphorePermit) -> Arc<Client> {
        let turn = Mutex::new(Some((Turn::Head, Instant::now())));
        Arc::new(Client { all, turn, held: 0.into(), _slot: slot })
    }

    /// Starts the client's clock anew, or stops it.
    pub fn set_turn(&self, turn: Option<Turn>) {
        *self.turn() = turn.map(|turn| (turn, Instant::now()));
    }

    /// Resolves once the client has kept us waiting for too long.
    pub async fn overdue(&self) -> Turn {
        loop {
            sleep(LOOK_EVERY).await;
            if let Some((turn, since)) = *self.turn()
                && since.elapsed() >= self.patience()
            {
                return turn;
            }
        }
    }

    /// Whether others may be waiting for a connection.
    pub fn is_crowded(&self) -> bool {
        self.all.is_crowded()
    }

    fn patience(&self) -> Duration {
        let Clients { limits, held, is_stopping, .. } = &*self.all;
        let holds_scarce_memory =
            self.held.load(Relaxed) > 0 && held.load(Relaxed) > limits.max_buffer_bytes / 2;
        match holds_scarce_memory || self.all.is_crowded() || is_stopping.load(Relaxed) {
            true => limits.client_timeout.min(HURRIED),
            false => limits.client_timeout,
        }
    }

    fn turn(&self) -> MutexGuard<'_, Option<(Turn, Instant)>> {
        self.turn.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Memory that is held for a client, until this is dropped.
pub struct Claim {
    pub client: Arc<Client>,
    bytes: AtomicUsize,
}

impl Claim {
    pub fn new(client: Arc<Client>) -> Claim {
        Claim { client, bytes: 0.into() }
    }

    /// Returns its new size.
    pub fn grow(&self, bytes: usize) -> usize {
        let (all, before) = (&self.client.all, self.bytes.fetch_add(bytes, Relaxed));
        all.held.fetch_add(bytes, Relaxed);
        all.held_small.fetch_sub(if_small(before), Relaxed);
        all.held_small.fetch_add(if_small(before + bytes), Relaxed);
        self.client.held.fetch_add(bytes, Relaxed);
        before + bytes
    }

    /// What all clients hold.
    pub fn total(&self) -> usize {
        self.client.all.held.load(Relaxed)
    }

    /// What they hold in small claims.
    pub fn total_of_small(&self) -> usize {
        self.client.all.held_small.load(Relaxed)
    }

    /// What all clients may hold.
    pub fn budget(&self) -> usize {
        self.client.all.limits.max_buffer_bytes
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let bytes = *self.bytes.get_mut();
        self.client.all.held.fetch_sub(bytes, Relaxed);
        self.client.all.held_small.fetch_sub(if_small(bytes), Relaxed);
        self.client.held.fetch_sub(bytes, Relaxed);
    }
}

fn if_small(bytes: usize) -> usize {
    if bytes <= SMALL_BYTES { bytes } else { 0 }
}
