//! Progress in bytes: a bar on a terminal, and log lines elsewhere.

use indicatif::{HumanBytes, ProgressBar, ProgressFinish, ProgressStyle};
use std::path::Path;
use std::sync::Mutex;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{fs, thread};

const LOG_INTERVAL: Duration = Duration::from_secs(5);
const WATCH_INTERVAL: Duration = Duration::from_millis(200);

pub(super) struct Progress {
    bar: ProgressBar,
    last_logged: Mutex<Instant>,
}

impl Progress {
    pub fn new(task: String) -> Progress {
        tracing::info!("{task}");
        let bar = ProgressBar::no_length().with_style(style("{msg} {bytes}"));
        let bar = bar.with_message(task).with_finish(ProgressFinish::AndClear);
        Progress { bar, last_logged: Mutex::new(Instant::now()) }
    }

    /// Sets the total, of which 0 means unknown.
    pub fn expect(&self, total: u64) {
        if total > 0 {
            self.bar.set_length(total);
            self.bar.set_style(style("{msg} {wide_bar} {bytes}/{total_bytes}, {eta} left"));
        }
    }

    pub fn reach(&self, done: u64) {
        self.bar.set_position(done.max(self.done()));
        let mut last_logged = self.last_logged.lock().expect("no panic under this lock");
        if self.bar.is_hidden() && last_logged.elapsed() >= LOG_INTERVAL {
            *last_logged = Instant::now();
            let of = self.total().map_or(String::new(), |all| format!(" of {}", HumanBytes(all)));
            tracing::info!("{}: {}{of}", self.bar.message(), HumanBytes(self.done()));
        }
    }

    pub fn done(&self) -> u64 {
        self.bar.position()
    }

    pub fn total(&self) -> Option<u64> {
        self.bar.length()
    }

    /// Follows the size of the file that `write` makes.
    pub fn watch<T>(self, file: &Path, write: impl FnOnce() -> T) -> T {
        thread::scope(|scope| {
            let (_writing, ended) = mpsc::channel::<()>();
            scope.spawn(move || {
                while ended.recv_timeout(WATCH_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                    self.reach(fs::metadata(file).map_or(0, |facts| facts.len()));
                }
            });
            write()
        })
    }
}

fn style(template: &str) -> ProgressStyle {
    ProgressStyle::with_template(template).expect("a valid template")
}
