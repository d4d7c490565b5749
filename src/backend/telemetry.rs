//! The backend's metrics, under TGI's names.

use metrics::{counter, gauge, histogram};
use std::time::Instant;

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

/// A share of the gauges. Replies and texts each have their own.
#[derive(Default)]
pub struct Load([usize; 3]);

impl Load {
    /// `tokens` is what the running requests may grow to.
    pub fn report(&mut self, waiting: usize, running: usize, tokens: usize) {
        let [was_waiting, were_running, had_tokens] = self.0.map(|count| count as f64);
        gauge!("tgi_batch_current_max_tokens").increment(tokens as f64 - had_tokens);
        gauge!(QUEUE_SIZE).increment(waiting as f64 - was_waiting);
        gauge!("tgi_batch_current_size").increment(running as f64 - were_running);
        self.0 = [waiting, running, tokens];
    }
}

/// Times the parts of one step.
pub struct Step {
    began: Instant,
    lap: Instant,
    method: &'static str,
}

impl Step {
    /// A step with any part of a prompt in it is what TGI calls a prefill.
    pub fn planned(began: Instant, has_prompt: bool) -> Step {
        let method = if has_prompt { "prefill" } else { "decode" };
        let mut step = Step { began, lap: began, method };
        step.lap("tgi_batch_filter_duration");
        step
    }

    /// `admitted` requests start with this step, beside so many that were `running`.
    pub fn admitted(&self, admitted: usize, running: usize) {
        if admitted > 0 {
            histogram!("tgi_batch_next_size").record(admitted as f64);
        }
        if admitted > 0 && running > 0 {
            counter!("tgi_batch_concat", "reason" => "chunking").increment(1);
            histogram!("tgi_batch_concat_duration", "method" => "decode")
                .record(self.lap - self.began);
        }
    }

    pub fn forwarded(&mut self, succeeded: bool) {
        let outcome =
            if succeeded { "tgi_batch_inference_success" } else { "tgi_batch_inference_failure" };
        counter!("tgi_batch_inference_count", "method" => self.method).increment(1);
        counter!(outcome, "method" => self.method).increment(1);
        self.lap("tgi_batch_forward_duration");
    }

    pub fn end(mut self) {
        self.lap("tgi_batch_decode_duration");
        histogram!("tgi_batch_inference_duration", "method" => self.method)
            .record(self.lap - self.began);
    }

    fn lap(&mut self, series: &'static str) {
        let last = std::mem::replace(&mut self.lap, Instant::now());
        histogram!(series, "method" => self.method).record(self.lap - last);
    }
}

pub fn count_drafts(checked: usize, accepted: usize) {
    histogram!("tgi_request_skipped_tokens").record(accepted as f64);
    counter!("tokenloom_draft_tokens").increment(checked as u64);
    counter!("tokenloom_draft_tokens_accepted").increment(accepted as u64);
}
