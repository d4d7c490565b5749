//! Tells a worker that is stuck from one that is busy.

use crate::pulse::Pulse;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Duration;

/// Seconds that a worker may spend on one node of a graph, or between two graphs.
const PATIENCE: u32 = 60;

pub struct Watchdog {
    is_stuck: Arc<AtomicBool>,
}

impl Watchdog {
    /// Watches until it is dropped.
    pub fn start(worker: Arc<Pulse>) -> Watchdog {
        let is_stuck = Arc::default();
        tokio::spawn(watch(worker, Arc::downgrade(&is_stuck)));
        Watchdog { is_stuck }
    }

    pub fn is_stuck(&self) -> bool {
        self.is_stuck.load(Relaxed)
    }
}

/// It counts its own looks and reads no clock, so time in a frozen container does not count.
async fn watch(worker: Arc<Pulse>, verdict: Weak<AtomicBool>) {
    let (mut last, mut silence) = (None, 0u32);
    loop {
        tokio::time::sleep(Duration::from_secs(1)).await;
        let Some(verdict) = verdict.upgrade() else { return };
        let count = worker.count();
        silence = if count.is_some() && count == last { silence.saturating_add(1) } else { 0 };
        last = count;
        let is_stuck = silence >= PATIENCE;
        match (verdict.swap(is_stuck, Relaxed), is_stuck) {
            (false, true) => tracing::error!("The worker has made no progress for {PATIENCE} s"),
            (true, false) => tracing::warn!("The worker makes progress again"),
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pulse::beat;
    use tokio::time::sleep;

    #[tokio::test(start_paused = true)]
    async fn work_may_take_any_time_as_long_as_it_beats() {
        let watchdog = Watchdog::start(Pulse::of_this_thread());
        for _ in 0..20 {
            sleep(Duration::from_secs(59)).await;
            assert!(!watchdog.is_stuck());
            beat();
        }
        sleep(Duration::from_secs(62)).await;
        assert!(watchdog.is_stuck());
    }
}
