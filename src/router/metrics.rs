//! The router's metrics, with TGI's names and buckets.

use super::replies::Timing;
use crate::engine::{Generation, Usage};
use crate::model::fit::Fit;
use metrics::{counter, gauge, histogram};
use metrics_exporter_prometheus::{BuildError, Matcher, PrometheusBuilder, PrometheusHandle};
use std::time::{Duration, Instant};

const INPUT_LENGTH: &str = "tgi_request_input_length";
const MAX_NEW_TOKENS: &str = "tgi_request_max_new_tokens";
const GENERATED_TOKENS: &str = "tgi_request_generated_tokens";
/// How often samples are folded into their buckets. Without it they pile up until a scrape.
const UPKEEP: Duration = Duration::from_secs(5);

/// What `/metrics` shows.
pub struct Metrics(PrometheusHandle);

/// Shows nothing, for a process that has a recorder of its own.
impl Default for Metrics {
    fn default() -> Metrics {
        Metrics(PrometheusBuilder::new().build_recorder().handle())
    }
}

impl Metrics {
    /// Installs the process's recorder. Call it before the engine starts, which sets gauges.
    pub fn install(fit: Fit) -> Result<Metrics, BuildError> {
        let seconds: Vec<_> = (1..=35).map(|k| 0.0001 * 1.5f64.powi(k)).collect();
        let sizes: Vec<_> = (1..=1024).map(f64::from).collect();
        let mut builder = PrometheusBuilder::new()
            .set_buckets_for_metric(Matcher::Full("tgi_batch_next_size".into()), &sizes)?
            .set_buckets_for_metric(Matcher::Suffix("duration".into()), &seconds)?;
        for (name, most) in [
            (INPUT_LENGTH, fit.max_input_tokens),
            (MAX_NEW_TOKENS, fit.max_total_tokens),
            (GENERATED_TOKENS, fit.max_total_tokens),
        ] {
            let hundredths: Vec<_> = (1..=100).map(|k| (most * k) as f64 / 100.0).collect();
            builder = builder.set_buckets_for_metric(Matcher::Full(name.into()), &hundredths)?;
        }
        let handle = builder.install_recorder()?;
        gauge!("tgi_batch_max_total_tokens").set(fit.pool_tokens as f64);
        let metrics = Metrics(handle.clone());
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(UPKEEP).await;
                handle.run_upkeep();
            }
        });
        Ok(metrics)
    }

    pub(super) fn render(&self) -> String {
        self.0.render()
    }
}

pub(super) fn arrived(requests: usize) {
    counter!("tgi_request_count").increment(requests as u64);
}

pub(super) fn validated(generation: &Generation) {
    histogram!(INPUT_LENGTH).record(generation.prompt_tokens as f64);
    histogram!(MAX_NEW_TOKENS).record(generation.max_new_tokens as f64);
}

pub(super) fn failed(cause: &'static str, requests: usize) {
    counter!("tgi_request_failure", "err" => cause).increment(requests as u64);
}

pub(super) fn dropped(requests: usize) {
    if requests > 0 {
        failed("dropped", requests);
    }
}

/// A request to embed or to rerank has its answer.
pub(super) fn encoded(arrived: Instant, Usage { tokens, queued, started }: Usage) {
    histogram!(INPUT_LENGTH).record(tokens as f64);
    let inference = started.elapsed();
    let (total, validation, queue) = (arrived.elapsed(), queued - arrived, started - queued);
    let per_token = inference / tokens as u32;
    finished(&Timing { total, validation, queue, inference, per_token }, 0);
}

pub(super) fn succeeded(timing: &Timing, generated_tokens: usize) {
    histogram!(GENERATED_TOKENS).record(generated_tokens as f64);
    histogram!("tgi_request_mean_time_per_token_duration").record(timing.per_token);
    finished(timing, generated_tokens);
}

fn finished(timing: &Timing, generated_tokens: usize) {
    counter!("tgi_request_success").increment(1);
    histogram!("tgi_request_duration").record(timing.total);
    histogram!("tgi_request_validation_duration").record(timing.validation);
    histogram!("tgi_request_queue_duration").record(timing.queue);
    histogram!("tgi_request_inference_duration").record(timing.inference);
    tracing::info!(
        total_time = ?timing.total,
        validation_time = ?timing.validation,
        queue_time = ?timing.queue,
        inference_time = ?timing.inference,
        time_per_token = ?timing.per_token,
        generated_tokens,
        "Success"
    );
}
