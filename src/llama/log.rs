//! llama.cpp's log, forwarded to `tracing`.

use super::sys;
use std::cell::RefCell;
use std::ffi::{CStr, c_char, c_void};
use std::ptr;

/// Words of warnings that tell of no fault.
const NEEDLESS: [&str; 4] = [
    // It takes the whole pool for one sequence's, and compares that with the model's context.
    "n_ctx_seq",
    // The pooling is done on our side.
    "model default pooling_type",
    // Every BERT, and every T5.
    "special_eos_id is not in special_eog_ids",
    "missing newline token",
];

thread_local! {
    static LOG: RefCell<Log> = RefCell::default();
}

#[derive(Default)]
struct Log {
    /// llama.cpp writes some lines in pieces.
    line: String,
    level: sys::ggml_log_level,
    first_error: Option<String>,
}

impl Log {
    fn write(&mut self, level: sys::ggml_log_level, text: &str) {
        if level != sys::GGML_LOG_LEVEL_CONT {
            self.level = level;
        }
        self.line.push_str(text);
        if !text.ends_with('\n') {
            return;
        }
        let line = inert(self.line.trim());
        // Its information is a few hundred lines for each model, so it goes one level down.
        match self.level {
            sys::GGML_LOG_LEVEL_ERROR => {
                tracing::error!(target: "llama.cpp", "{line}");
                self.first_error.get_or_insert_with(|| line.clone());
            }
            sys::GGML_LOG_LEVEL_WARN if NEEDLESS.iter().any(|words| line.contains(words)) => {}
            sys::GGML_LOG_LEVEL_WARN => tracing::warn!(target: "llama.cpp", "{line}"),
            sys::GGML_LOG_LEVEL_INFO => tracing::debug!(target: "llama.cpp", "{line}"),
            _ => tracing::trace!(target: "llama.cpp", "{line}"),
        }
        self.line.clear();
    }
}

/// Escapes what a terminal could act on. Many lines quote a file.
fn inert(line: &str) -> String {
    let escaped = line.escape_debug().to_string();
    escaped.replace("\\'", "'").replace("\\\"", "\"")
}

pub(super) fn forward() {
    unsafe extern "C" fn write(level: sys::ggml_log_level, text: *const c_char, _: *mut c_void) {
        // SAFETY: llama.cpp passes a terminated string that outlives the call.
        let text = unsafe { CStr::from_ptr(text) }.to_string_lossy();
        // A thread that is ending has lost its log, and its last lines with it.
        let _ = LOG.try_with(|log| log.borrow_mut().write(level, &text));
    }
    // SAFETY: the callback is a plain function and reads no user data.
    unsafe {
        sys::llama_log_set(Some(write), ptr::null_mut());
        sys::mtmd_log_set(Some(write), ptr::null_mut());
    }
}

/// Runs a call whose failure llama.cpp explains only in its log, and returns that explanation.
pub(super) fn explained<T>(call: impl FnOnce() -> Option<T>) -> Result<T, String> {
    LOG.with_borrow_mut(|log| log.first_error = None);
    call().ok_or_else(|| {
        let cause = LOG.with_borrow_mut(|log| log.first_error.take());
        cause.unwrap_or_else(|| "llama.cpp gave no reason".to_owned())
    })
}
