//! A sign that a thread gets on with its work, for another thread to watch.
//!
//! A step can take minutes, and a thread that waits for another in vain may spin. So neither the
//! length of a step nor CPU time tells that it is stuck. The nodes of a graph are short, and beat.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

thread_local! {
    static PULSE: Arc<Pulse> = Arc::default();
}

/// On cache lines of its own.
#[derive(Default)]
#[repr(align(128))]
pub struct Pulse {
    beats: AtomicU64,
    rests: AtomicBool,
}

impl Pulse {
    pub fn of_this_thread() -> Arc<Pulse> {
        PULSE.with(Arc::clone)
    }

    /// The beats so far, or `None` while the thread [rests](rest).
    pub fn count(&self) -> Option<u64> {
        (!self.rests.load(Relaxed)).then(|| self.beats.load(Relaxed))
    }
}

/// This thread has finished a piece of work.
pub fn beat() {
    PULSE.with(|pulse| pulse.beats.store(pulse.beats.load(Relaxed) + 1, Relaxed));
}

/// Waits for work, which may take any time.
pub fn rest<T>(wait: impl FnOnce() -> T) -> T {
    PULSE.with(|pulse| pulse.rests.store(true, Relaxed));
    let work = wait();
    PULSE.with(|pulse| pulse.rests.store(false, Relaxed));
    work
}
