//! Threads that work through stages of tasks together.
//!
//! A stage ends when its tasks are done, not when every thread has arrived. So a thread that the
//! system has put aside holds up the others only while it has tasks in hand.

use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;
use std::{hint, thread};

/// Polls before a waiting thread starts to offer its core to others.
const PATIENCE: usize = 400;
/// Polls before it naps. Only an idle core takes over a thread that was put aside in mid-task.
const ENDURANCE: usize = 1400;
const NAP: Duration = Duration::from_micros(20);
const MOST_AT_ONCE: usize = 8;

/// On cache lines of its own.
#[derive(Default)]
#[repr(align(128))]
struct Counter(AtomicUsize);

/// Tasks are numbered through all the stages of a graph, so the counters only ever rise.
#[derive(Default)]
pub struct Crew {
    /// For each thread, the next task of its share.
    cursors: Vec<Counter>,
    done: Counter,
}

impl Crew {
    /// Starts the numbering anew.
    pub fn reset(&mut self, threads: usize) {
        self.cursors.clear();
        self.cursors.resize_with(threads, Counter::default);
        self.done = Counter::default();
    }

    /// A thread's own part of a stage's `tasks`. It is one stretch, so that it reads one stream.
    pub fn share(&self, tasks: &Range<usize>, thread: usize) -> Range<usize> {
        let bound =
            |thread: usize| tasks.start + (tasks.len() * thread).div_ceil(self.cursors.len());
        bound(thread)..bound(thread + 1)
    }

    /// Returns once all tasks before `first` are done, and their writes can be seen.
    pub fn wait_for(&self, first: usize, mut meanwhile: impl FnMut()) {
        for polls in 0.. {
            if self.done.0.load(Acquire) >= first {
                return;
            }
            meanwhile();
            match polls {
                ..PATIENCE => hint::spin_loop(),
                PATIENCE..ENDURANCE => thread::yield_now(),
                _ => thread::sleep(NAP),
            }
        }
    }

    /// Runs this thread's share of `tasks`, then whatever the others have not yet begun.
    pub fn work(&self, tasks: &Range<usize>, thread: usize, mut run: impl FnMut(usize)) {
        for owner in (thread..self.cursors.len()).chain(0..thread) {
            let (share, cursor) = (self.share(tasks, owner), &self.cursors[owner].0);
            // Several at a time while many are left: each claim waits for all earlier stores.
            let claim = |next: usize| {
                let first = next.max(share.start);
                let count = (share.end.checked_sub(first)? / 8).clamp(1, MOST_AT_ONCE);
                (first < share.end).then_some(first..first + count)
            };
            let mut finished = 0;
            while !share.is_empty()
                && let Ok(next) =
                    cursor.fetch_update(Relaxed, Relaxed, |next| Some(claim(next)?.end))
            {
                for task in claim(next).unwrap_or_default() {
                    run(task - tasks.start);
                    finished += 1;
                }
            }
            let done = match finished {
                0 => self.done.0.load(Relaxed),
                _ => self.done.0.fetch_add(finished, Release) + finished,
            };
            if done >= tasks.end {
                return;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::sync::Mutex;

    #[test]
    fn each_task_runs_once_and_after_all_earlier_stages() {
        let stages = [0..1, 1..40, 40..40, 40..43, 43..200];
        // The fifth thread never turns up.
        let (mut crew, log) = (Crew::default(), Mutex::new(Vec::new()));
        crew.reset(5);
        thread::scope(|scope| {
            for thread in 0..4 {
                let (crew, stages, log) = (&crew, &stages, &log);
                scope.spawn(move || {
                    for tasks in stages {
                        crew.wait_for(tasks.start, || ());
                        crew.work(tasks, thread, |i| log.lock().unwrap().push(tasks.start + i));
                    }
                });
            }
        });
        let mut log = log.into_inner().unwrap();
        stages.into_iter().for_each(|tasks| log[tasks].sort_unstable());
        assert!(log.into_iter().eq(0..200));
    }
}
