//! The router's metrics, with TGI's names and buckets.

use super::replies::Timing;
use crate::backend::telemetry;
use crate::engine::{Generation, Loaded, Usage};
use crate::llama::Context;
use metrics::{counter, describe_counter, histogram};
use metrics_exporter_prometheus::{BuildError, Matcher, PrometheusBuilder, PrometheusHandle};
use std::time::{Duration, Instant};

const INPUT_LENGTH: &str = "tgi_request_input_length";
const MAX_NEW_TOKENS: &str = "tgi_request_max_new_tokens";
const GENERATED_TOKENS: &str = "tgi_request_generated_tokens";
/// Round bounds, in seconds, so that an objective such as "under 100 ms" can be read off exactly.
const LATENCIES: [f64; 22] = [
    0.001, 0.0025, 0.005, 0.01, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 0.75, 1.0, 2.5, 5.0,
    10.0, 20.0, 40.0, 80.0, 160.0, 640.0,
];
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
    pub fn install(model: &Loaded) -> Result<Metrics, BuildError> {
        let (mut builder, fit) = (builder(), model.fit);
        for (name, most) in [
            (INPUT_LENGTH, fit.max_input_tokens),
            (MAX_NEW_TOKENS, fit.max_total_tokens),
            (GENERATED_TOKENS, fit.max_total_tokens),
        ] {
            let hundredths: Vec<_> = (1..=100).map(|k| (most * k) as f64 / 100.0).collect();
            builder = builder.set_buckets_for_metric(Matcher::Full(name.into()), &hundredths)?;
        }
        let handle = builder.install_recorder()?;
        introduce();
        telemetry::show_capacity(fit.pool_tokens, &model.adapters);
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

    /// What there is to show before the model has loaded, on which some buckets depend.
    pub(super) fn at_rest() -> String {
        let recorder = builder().build_recorder();
        metrics::with_local_recorder(&recorder, introduce);
        recorder.handle().render()
    }
}

fn builder() -> PrometheusBuilder {
    let seconds = Vec::from_iter((1..=35).map(|k| 0.0001 * 1.5f64.powi(k)));
    // TGI's go on to 1024, which no step reaches and every scrape would carry.
    let sizes = Vec::from_iter((1..=Context::MAX_SEQUENCES).map(|size| size as f64));
    let buckets = [
        (Matcher::Full("tgi_batch_next_size".into()), &sizes[..]),
        (Matcher::Suffix("duration".into()), &seconds),
        (Matcher::Suffix("seconds".into()), &LATENCIES),
    ];
    buckets.into_iter().fold(PrometheusBuilder::new(), |builder, (names, bounds)| {
        builder.set_buckets_for_metric(names, bounds).expect("there are buckets")
    })
}

fn introduce() {
    for (name, help) in include_str!("metrics.txt").lines().filter_map(|row| row.split_once(' ')) {
        // The exporter files a description by its name alone, whatever the kind.
        describe_counter!(name, help.trim_start());
    }
    telemetry::start_at_zero();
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
