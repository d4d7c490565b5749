//! The backend's metrics, under TGI's names, and under vLLM's for the gateways that read those.

use super::job::Job;
use crate::schedule::{BLOCK, Sequence};
use metrics::{counter, gauge, histogram};
use std::time::{Instant, SystemTime};

const WAITING: [&str; 2] = ["tgi_queue_size", "vllm:num_requests_waiting"];
const RUNNING: [&str; 2] = ["tgi_batch_current_size", "vllm:num_requests_running"];
const MAX_TOKENS: [&str; 1] = ["tgi_batch_current_max_tokens"];
/// Older releases of the Gateway API Inference Extension read the second.
const POOL_USE: [&str; 2] = ["vllm:kv_cache_usage_perc", "vllm:gpu_cache_usage_perc"];
const PROMPT_TOKENS: &str = "vllm:prefix_cache_queries_total";
const CACHED_TOKENS: &str = "vllm:prefix_cache_hits_total";
const FIRST_TOKEN: &str = "vllm:time_to_first_token_seconds";
const TOKEN_GAP: &str = "vllm:inter_token_latency_seconds";

fn add(gauges: &[&'static str], change: f64) {
    gauges.iter().for_each(|&name| gauge!(name).increment(change));
}

/// Shows the series that routers and autoscalers read, before there is anything to count.
#[cfg_attr(not(feature = "server"), expect(dead_code))]
pub fn start_at_zero() {
    add(&[&WAITING[..], &RUNNING, &MAX_TOKENS, &POOL_USE].concat(), 0.0);
    let _ = [PROMPT_TOKENS, CACHED_TOKENS].map(|name| counter!(name));
    let _ = [FIRST_TOKEN, TOKEN_GAP].map(|name| histogram!(name));
}

/// Shows what never changes. Every adapter is always in memory, which a gateway calls running.
#[cfg_attr(not(feature = "server"), expect(dead_code))]
pub fn show_capacity(pool_tokens: usize, adapters: &[String]) {
    gauge!("tgi_batch_max_total_tokens").set(pool_tokens as f64);
    let blocks = [("block_size", BLOCK), ("num_gpu_blocks", pool_tokens / BLOCK)];
    gauge!("vllm:cache_config_info", &blocks.map(|(key, count)| (key, count.to_string()))).set(1);
    let adapters = [
        ("max_lora", adapters.len().to_string()),
        ("running_lora_adapters", adapters.join(",")),
        ("waiting_lora_adapters", String::new()),
    ];
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    gauge!("vllm:lora_requests_info", &adapters).set(now);
}

/// Counts a request as queued from its arrival until the worker takes it, a long step later.
pub struct InTransit(());

impl InTransit {
    pub fn new() -> InTransit {
        add(&WAITING, 1.0);
        InTransit(())
    }
}

impl Drop for InTransit {
    fn drop(&mut self) {
        add(&WAITING, -1.0);
    }
}

/// A share of the gauges. Replies and texts each have their own.
#[derive(Default)]
pub struct Load([usize; 3]);

impl Load {
    /// `tokens` is what the running requests may grow to.
    pub fn report(&mut self, waiting: usize, running: usize, tokens: usize) {
        let [was_waiting, were_running, had_tokens] = self.0.map(|count| count as f64);
        add(&MAX_TOKENS, tokens as f64 - had_tokens);
        add(&WAITING, waiting as f64 - was_waiting);
        add(&RUNNING, running as f64 - were_running);
        self.0 = [waiting, running, tokens];
    }

    /// `pool_use` is the part of the KV pool that the `running` hold. What is only cached gives way
    /// to any request, and would make a warm server look full.
    pub fn report_replies<'a>(
        &mut self,
        waiting: usize,
        running: impl ExactSizeIterator<Item = &'a Sequence<Job>>,
        pool_use: f64,
    ) {
        POOL_USE.into_iter().for_each(|name| gauge!(name).set(pool_use));
        let count = running.len();
        self.report(waiting, count, running.map(|s| s.tokens.len() + s.job.tokens_left()).sum());
    }
}

/// Times the tokens of one reply.
pub struct Pace {
    series: &'static str,
    since: Instant,
}

impl Pace {
    pub fn new(queued: Instant) -> Pace {
        Pace { series: FIRST_TOKEN, since: queued }
    }

    pub fn token(&mut self) {
        let now = Instant::now();
        histogram!(self.series).record(now - self.since);
        *self = Pace { series: TOKEN_GAP, since: now };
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

pub fn count_prompt(tokens: usize, cached: usize) {
    counter!(PROMPT_TOKENS).increment(tokens as u64);
    counter!(CACHED_TOKENS).increment(cached as u64);
}

pub fn count_drafts(checked: usize, accepted: usize) {
    histogram!("tgi_request_skipped_tokens").record(accepted as f64);
    counter!("tokenloom_draft_tokens_total").increment(checked as u64);
    counter!("tokenloom_draft_tokens_accepted_total").increment(accepted as u64);
}
