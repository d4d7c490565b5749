//! `tokenloom serve`, with TGI's flags and variables.

use crate::backend::Batching;
use crate::engine::{self, Engine, Limits, Loaded};
use crate::llama::Kernels;
use crate::model::fit::Wishes;
use crate::model::{Quantization, Source, check_gguf};
use crate::router::{self, ApiKey, Metrics};
use anyhow::{Result, anyhow, bail};
use axum::http::HeaderValue;
use clap::builder::{BoolishValueParser, NonEmptyStringValueParser, TypedValueParser};
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::num::{NonZeroU8, NonZeroUsize};
use std::path::PathBuf;
use std::time::Duration;
use tokio::net::TcpSocket;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;
use tokio::task;

/// Connections that the kernel holds until they are accepted.
const BACKLOG: u32 = 1024;

/// Serve a model over HTTP (the default)
#[derive(Debug, clap::Args)]
pub struct Args {
    /// A GGUF file
    #[arg(long, env, value_name = "FILE")]
    model_gguf: Option<PathBuf>,
    /// A folder or hub repository, as REPO or REPO:TYPE; beside --model-gguf, only the name and the
    /// tokenizer
    #[arg(long, env, value_name = "REPO_OR_FOLDER")]
    model_id: Option<String>,
    /// A branch, tag or commit of the repository
    #[arg(long, env)]
    revision: Option<String>,
    /// The GGUF type to pick or to convert to, such as q4_k_m
    #[arg(long, env, value_name = "TYPE", default_value_t)]
    quantize: Quantization,
    /// Let convert_hf_to_gguf.py run code that the repository brings or names
    #[arg(long, env, value_parser = BoolishValueParser::new())]
    trust_remote_code: bool,

    /// The IP address to listen on; 0.0.0.0 is all of them
    #[arg(long, env, default_value = "127.0.0.1", help_heading = "Network")]
    hostname: String,
    /// The port to listen on; 0 is any free one
    #[arg(long, short, env, default_value_t = 3000, help_heading = "Network")]
    port: u16,
    /// The key that every POST must show, as a bearer token or in x-api-key
    #[arg(long, env, value_name = "KEY", hide_env_values = true, help_heading = "Network")]
    #[arg(value_parser = NonEmptyStringValueParser::new().map(ApiKey::new))]
    api_key: Option<ApiKey>,
    /// An origin whose pages may call, or *
    #[arg(long, env, value_name = "ORIGIN", value_delimiter = ',', help_heading = "Network")]
    cors_allow_origin: Vec<HeaderValue>,

    #[command(flatten, next_help_heading = "Limits")]
    limits: LimitArgs,
    #[command(flatten, next_help_heading = "Speed")]
    speed: SpeedArgs,
}

#[derive(Debug, clap::Args)]
struct LimitArgs {
    /// Requests in flight; any more get status 429
    #[arg(long, env, value_name = "N", default_value_t = Limits::default().max_concurrent_requests)]
    max_concurrent_requests: NonZeroUsize,
    /// Tokens in a prompt [default: one less than the total]
    #[arg(long, env, value_name = "N", alias = "max-input-length")]
    max_input_tokens: Option<NonZeroUsize>,
    /// Tokens in a prompt and its reply [default: the model's context, within the KV pool]
    #[arg(long, env, value_name = "N")]
    max_total_tokens: Option<NonZeroUsize>,
    /// Stop strings in a request
    #[arg(long, env, value_name = "N", default_value_t = Limits::default().max_stop_sequences)]
    max_stop_sequences: usize,
    /// Alternatives reported for each token
    #[arg(long, env, value_name = "N", default_value_t = Limits::default().max_top_n_tokens)]
    max_top_n_tokens: usize,
    /// Prompts in a request
    #[arg(long, env, value_name = "N")]
    #[arg(default_value_t = router::Options::default().max_client_batch_size)]
    max_client_batch_size: usize,
    /// The size of a request's body
    #[arg(long, env, value_name = "BYTES")]
    #[arg(default_value_t = router::Options::default().payload_limit)]
    payload_limit: usize,
}

#[derive(Debug, clap::Args)]
struct SpeedArgs {
    /// Threads that compute the model; 0 is one for each physical core
    #[arg(long, env, value_name = "N", default_value_t = 0)]
    #[arg(value_parser = clap::value_parser!(u16).range(..=512))]
    n_threads: u16,
    /// Whose kernels compute the model
    #[arg(long, env, value_enum, default_value_t)]
    kernels: Kernels,
    /// Tokens in the KV pool that all requests share [default: by the host's memory]
    #[arg(long, env, value_name = "N")]
    max_batch_total_tokens: Option<NonZeroUsize>,
    /// Requests computed together, up to 255; others wait [default: 128]
    #[arg(long, env, value_name = "N")]
    max_batch_size: Option<NonZeroU8>,
    /// How long a request waits for others to start with
    #[arg(long, env, value_name = "MS")]
    #[arg(default_value_t = Batching::default().timeout.as_millis() as u32)]
    batch_timeout: u32,
    /// Requests that are tokenized, or have their grammar compiled, at once
    #[arg(long, env, value_name = "N", default_value_t = Limits::default().validation_workers)]
    validation_workers: NonZeroUsize,
    /// A small model with the same vocabulary, to guess the next tokens
    #[arg(long, env, value_name = "FILE")]
    draft_gguf: Option<PathBuf>,
    /// Do not guess the next tokens; replies are the same either way
    #[arg(long, env, value_parser = BoolishValueParser::new())]
    disable_speculation: bool,
}

pub async fn run(args: Args) -> Result<()> {
    let signals = count_signals()?;
    // Bound now, to report a taken port at once; opened last, since probes take that for ready.
    let address = SocketAddr::new(ip(&args.hostname), args.port);
    let cannot_listen = |error| anyhow!("cannot listen on {address}: {error}");
    let socket = bind(address).map_err(cannot_listen)?;
    let routes = tokio::select! {
        routes = load(args) => routes?,
        () = nth_signal(signals.clone(), 1) => return Ok(()),
    };
    let listener = socket.listen(BACKLOG).map_err(cannot_listen)?;
    tracing::info!("Listening on http://{}", listener.local_addr()?);

    let first_signal = nth_signal(signals.clone(), 1);
    let stop = async {
        first_signal.await;
        tracing::info!("Finishing the open requests; another signal stops at once");
    };
    tokio::select! {
        served = router::serve(listener, routes, stop) => Ok(served?),
        () = nth_signal(signals, 2) => bail!("stopped with requests open"),
    }
}

async fn load(args: Args) -> Result<axum::Router> {
    let Args { model_id, revision, quantize, trust_remote_code, limits, speed, .. } = args;
    if speed.disable_speculation && speed.draft_gguf.is_some() {
        bail!("--draft-gguf has no use beside --disable-speculation");
    }
    let options = engine::Options {
        kernels: speed.kernels,
        adapters: Vec::new(),
        draft_gguf: speed.draft_gguf.as_deref().map(check_gguf).transpose()?,
        wishes: Wishes {
            threads: NonZeroUsize::new(speed.n_threads.into()),
            pool_tokens: speed.max_batch_total_tokens,
            max_total_tokens: limits.max_total_tokens,
            max_input_tokens: limits.max_input_tokens,
        },
        batching: Batching {
            timeout: Duration::from_millis(speed.batch_timeout.into()),
            max_size: speed.max_batch_size.map_or(Batching::default().max_size, |n| n.get().into()),
            speculate: !speed.disable_speculation,
        },
        limits: Limits {
            max_concurrent_requests: limits.max_concurrent_requests,
            validation_workers: speed.validation_workers,
            max_stop_sequences: limits.max_stop_sequences,
            max_top_n_tokens: limits.max_top_n_tokens,
        },
    };
    let source = Source { gguf: args.model_gguf, model_id, revision, quantize, trust_remote_code };
    let located = source.locate().await?;
    let loaded = task::spawn_blocking(|| Loaded::open(located, options)).await??;
    let metrics = Metrics::install(loaded.fit)?;
    let LimitArgs { payload_limit, max_client_batch_size, .. } = limits;
    let options = router::Options {
        payload_limit,
        max_client_batch_size,
        api_key: args.api_key,
        cors_origins: args.cors_allow_origin,
    };
    Ok(router::routes(Engine::start(loaded).await?, metrics, options))
}

/// Shells and containers set `HOSTNAME` to the machine's name, which must not open the server up.
fn ip(hostname: &str) -> IpAddr {
    hostname.trim_matches(['[', ']']).parse().unwrap_or_else(|_| {
        if hostname != "localhost" {
            tracing::warn!(
                "The host name `{hostname}` is not an IP address, so only this machine is served; \
                 pass --hostname 0.0.0.0 to serve others"
            );
        }
        Ipv4Addr::LOCALHOST.into()
    })
}

fn bind(address: SocketAddr) -> io::Result<TcpSocket> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    Ok(socket)
}

/// How many times SIGINT or SIGTERM has come.
fn count_signals() -> io::Result<watch::Receiver<usize>> {
    let (sender, count) = watch::channel(0);
    for kind in [SignalKind::interrupt(), SignalKind::terminate()] {
        let (mut signals, sender) = (signal(kind)?, sender.clone());
        tokio::spawn(async move {
            while signals.recv().await.is_some() {
                sender.send_modify(|count| *count += 1);
            }
        });
    }
    Ok(count)
}

async fn nth_signal(mut signals: watch::Receiver<usize>, n: usize) {
    let _ = signals.wait_for(|&count| count >= n).await;
}
