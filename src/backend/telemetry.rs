//! The backend's metrics, under TGI's names.

use metrics::{counter, gauge};

const QUEUE_SIZE: &str = "tgi_queue_size";

/// Counts a request as queued from its arrival until the worker takes it, a long step later.
pub struct InTransit(());

impl InTransit {
    pub fn new() -> InTransit {
        gauge!(QUEUE_SIZE).increment(1);
        InTransit(())
    }
}

impl Drop for InTransit {
    fn drop(&mut self) {
        gauge!(QUEUE_SIZE).decrement(1);
    }
}

/// The worker's share of the gauges.
#[derive(Default)]
pub struct Load {
    waiting: usize,
}

impl Load {
    pub fn report(&mut self, waiting: usize, running: usize) {
        gauge!(QUEUE_SIZE).increment(waiting as f64 - self.waiting as f64);
        gauge!("tgi_batch_current_size").set(running as f64);
        self.waiting = waiting;
    }
}

pub fn count_drafts(checked: usize, accepted: usize) {
    counter!("tokenloom_draft_tokens").increment(checked as u64);
    counter!("tokenloom_draft_tokens_accepted").increment(accepted as u64);
}
