//! The log, and traces over OTLP.

use anyhow::{Result, anyhow};
use axum::Router;
use axum::extract::Request;
use axum::http::Method;
use axum::response::Response;
use clap::builder::BoolishValueParser;
use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::TracerProvider;
use opentelemetry_http::HeaderExtractor;
use opentelemetry_otlp::{SpanExporter, WithExportConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::SdkTracerProvider;
use std::env;
use std::io::{self, IsTerminal};
use tokio::task;
use tower_http::trace::TraceLayer;
use tracing::{Level, Span, field};
use tracing_opentelemetry::OpenTelemetrySpanExt;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;
use tracing_subscriber::{EnvFilter, fmt};

const CRATE: &str = env!("CARGO_PKG_NAME");

#[derive(Clone, Debug, Default, clap::Args)]
#[group(id = "telemetry")]
pub struct Args {
    /// Write the log as one JSON object a line
    #[arg(long, env, value_parser = BoolishValueParser::new())]
    pub json_output: bool,
    /// A collector to send traces to over gRPC, such as http://localhost:4317
    #[arg(long, env, value_name = "URL")]
    otlp_endpoint: Option<String>,
    /// The service that traces are from
    #[arg(long, env, value_name = "NAME", default_value = "text-generation-inference.router")]
    otlp_service_name: String,
    /// What is logged without `LOG_LEVEL`, if not all information.
    #[arg(skip)]
    levels: Option<&'static str>,
}

/// Runs `work` with the log open, and then sends the traces that are left.
pub async fn observe(args: &Args, work: impl Future<Output = Result<()>>) -> Result<()> {
    let log = fmt::layer().with_writer(io::stderr);
    let log = match args.json_output {
        true => log.json().flatten_event(true).boxed(),
        false => log.with_ansi(io::stderr().is_terminal()).boxed(),
    };
    let levels = EnvFilter::builder().with_default_directive(Level::INFO.into());
    let asked = env::var("LOG_LEVEL").ok();
    let levels = levels.parse_lossy(asked.as_deref().or(args.levels).unwrap_or_default());
    // Its trace spells out every prompt.
    let levels = levels.add_directive("tokenizers=warn".parse()?);

    let provider = args.provider();
    let traces = provider.as_ref().ok().and_then(Option::as_ref).map(|provider| {
        let layer = tracing_opentelemetry::layer().with_tracer(provider.tracer(CRATE));
        layer.with_filter(Targets::new().with_target(CRATE, Level::INFO))
    });
    tracing_subscriber::registry().with(log.with_filter(levels)).with(traces).init();

    let provider = provider?;
    let outcome = work.await;
    // The exporter needs this thread to go on running.
    if let Some(provider) = provider
        && let Err(error) = task::spawn_blocking(move || provider.shutdown()).await?
    {
        tracing::warn!("The last traces were not sent: {error}");
    }
    outcome
}

impl Args {
    pub fn logging(levels: &'static str) -> Args {
        Args { levels: Some(levels), ..Args::default() }
    }

    fn provider(&self) -> Result<Option<SdkTracerProvider>> {
        let Some(endpoint) = self.otlp_endpoint.as_ref().filter(|url| !url.is_empty()) else {
            return Ok(None);
        };
        let exporter = SpanExporter::builder().with_tonic().with_endpoint(endpoint).build();
        let exporter = exporter.map_err(|error| anyhow!("cannot use --otlp-endpoint: {error}"))?;
        let service = Resource::builder().with_service_name(self.otlp_service_name.clone());
        let provider = SdkTracerProvider::builder().with_resource(service.build());
        Ok(Some(provider.with_batch_exporter(exporter).build()))
    }
}

/// Gives each `POST` a span, which lasts until its stream ends. Probes and scrapes get none.
pub fn trace(routes: Router) -> Router {
    let open = |call: &Request| {
        if call.method() != Method::POST {
            return Span::none();
        }
        let route = call.uri().path();
        let span = tracing::info_span!("request", route, status = field::Empty);
        let parent = TraceContextPropagator::new().extract(&HeaderExtractor(call.headers()));
        // This fails only if traces are off.
        let _ = span.set_parent(parent);
        span
    };
    let record = |reply: &Response, _, span: &Span| {
        span.record("status", reply.status().as_u16());
    };
    let layer = TraceLayer::new_for_http().make_span_with(open).on_response(record);
    routes.layer(layer.on_request(()).on_eos(()).on_failure(()))
}
