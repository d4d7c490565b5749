//! The flags and variables of `tokenloom serve`, which keep TGI's names. `run` has those that load.

mod images;
mod inert;
mod llama;
mod traffic;

use super::telemetry;
use crate::backend::Batching;
use crate::backend::state::StateDir;
use crate::engine::{self, Limits};
use crate::llama::Kernels;
use crate::model::fit::{Host, Wishes};
use crate::model::{Quantization, Source, check_gguf, configured_template};
use crate::router::{self, ApiKey, ConnectionLimits};
use anyhow::{Result, anyhow, bail};
use axum::http::HeaderValue;
use clap::builder::{BoolishValueParser, NonEmptyStringValueParser, TypedValueParser};
use images::ImageArgs;
use inert::Inert;
use llama::LlamaArgs;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::num::{NonZeroU64, NonZeroUsize};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs};
use traffic::Traffic;

/// Serve a model over HTTP (the default)
#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    pub load: LoadArgs,
    /// A folder for saved states; without it, none can be saved or restored
    #[arg(long, env, value_name = "FOLDER", help_heading = "Saved states")]
    state_dir: Option<PathBuf>,
    #[command(flatten, next_help_heading = "Network")]
    pub network: NetworkArgs,
    #[command(flatten, next_help_heading = "Limits")]
    limits: LimitArgs,
    #[command(flatten, next_help_heading = "Batches")]
    batches: BatchArgs,
    #[command(flatten, next_help_heading = "Log and traces")]
    pub telemetry: telemetry::Args,
    #[command(flatten)]
    pub inert: Inert,
}

/// What `serve` and `run` share.
#[derive(Debug, clap::Args)]
pub struct LoadArgs {
    /// A GGUF file
    #[arg(long, env, value_name = "FILE")]
    model_gguf: Option<PathBuf>,
    /// A folder or hub repository, as REPO or REPO:TYPE; beside --model-gguf, only the name and the
    /// tokenizer
    #[arg(long, env = either(&["HF_MODEL_ID", "MODEL_ID"]), value_name = "REPO_OR_FOLDER")]
    model_id: Option<String>,
    /// A branch, tag or commit of the repository
    #[arg(long, env = either(&["HF_MODEL_REVISION", "REVISION"]))]
    revision: Option<String>,
    /// The GGUF type to pick or to convert to, such as q4_k_m [default: q8_0, and f16 for BERT]
    #[arg(long, env = either(&["HF_MODEL_QUANTIZE", "QUANTIZE"]), value_name = "TYPE")]
    quantize: Option<Quantization>,
    /// Let convert_hf_to_gguf.py run code that the repository brings or names
    #[arg(long, env = either(&["HF_MODEL_TRUST_REMOTE_CODE", "TRUST_REMOTE_CODE"]))]
    #[arg(value_parser = BoolishValueParser::new())]
    trust_remote_code: bool,
    /// LoRA adapters in GGUF files, as NAME=FILE or FILE
    #[arg(long, env, value_name = "NAME=FILE", value_delimiter = ',')]
    lora_adapters: Vec<String>,
    /// A tokenizer_config.json, whose chat template replaces the model's
    #[arg(long, env, value_name = "FILE")]
    tokenizer_config_path: Option<PathBuf>,
    /// Tokens in a prompt and its reply [default: the model's context, within the KV pool]
    #[arg(long, env, value_name = "N")]
    max_total_tokens: Option<NonZeroUsize>,
    /// The memory to fit into [default: the container's limit, or the machine's memory]
    #[arg(long, env, value_name = "BYTES")]
    max_memory: Option<NonZeroU64>,
    /// Tokens in a prompt [default: one less than the total]
    #[arg(long, value_name = "N", alias = "max-input-length")]
    #[arg(env = either(&["MAX_INPUT_LENGTH", "MAX_INPUT_TOKENS"]))]
    max_input_tokens: Option<NonZeroUsize>,

    #[command(flatten, next_help_heading = "Speed")]
    speed: SpeedArgs,
    #[command(flatten, next_help_heading = "llama.cpp")]
    llama: LlamaArgs,
    #[command(flatten, next_help_heading = "Images")]
    images: ImageArgs,
}

#[derive(Debug, clap::Args)]
struct LimitArgs {
    /// Requests in flight; any more get status 429
    #[arg(long, env, value_name = "N", default_value_t = Limits::default().max_concurrent_requests)]
    max_concurrent_requests: NonZeroUsize,
    /// Stop strings in a request
    #[arg(long, env, value_name = "N", default_value_t = Limits::default().max_stop_sequences)]
    max_stop_sequences: usize,
    /// Alternatives reported for each token
    #[arg(long, env, value_name = "N", default_value_t = Limits::default().max_top_n_tokens)]
    max_top_n_tokens: usize,
    /// Replies that a request may pick the best of
    #[arg(long, env, value_name = "N", default_value_t = router::Options::default().max_best_of)]
    max_best_of: usize,
    /// Choices in an OpenAI request, and instances in a Vertex one
    #[arg(long, env, value_name = "N")]
    #[arg(default_value_t = router::Options::default().max_client_batch_size)]
    max_client_batch_size: usize,
    /// The size of a request's body [default: 2000000, or 32000000 with a projector]
    #[arg(long, env, value_name = "BYTES")]
    payload_limit: Option<usize>,
    /// Memory for the bodies and replies of all clients; a large body that finds none gets 429
    /// [default: 1/32 of the memory, from 8 to 256 MiB]
    #[arg(long, env, value_name = "BYTES")]
    max_buffer_bytes: Option<usize>,
    /// Open connections; any more wait until one is closed [default: one for every 2 MiB of the
    /// memory, from 512 to 4096]
    #[arg(long, env, value_name = "N")]
    max_connections: Option<NonZeroUsize>,
    /// How long a client may be idle, or take for its headers or for 64 KiB of a body or a reply
    #[arg(long, env, value_name = "SECONDS", value_parser = clap::value_parser!(u64).range(1..))]
    #[arg(default_value_t = ConnectionLimits::default().client_timeout.as_secs())]
    client_timeout: u64,
    /// The size of all saved states together
    #[arg(long, env, value_name = "BYTES", default_value_t = StateDir::DEFAULT_MAX_BYTES)]
    max_state_bytes: u64,
    /// Refuse requests that have a grammar
    #[arg(long, env, value_parser = BoolishValueParser::new())]
    disable_grammar_support: bool,
}

#[derive(Debug, clap::Args)]
struct SpeedArgs {
    /// Threads that compute the model; 0 is one for each physical core, within the CPU quota
    #[arg(long, env, value_name = "N", default_value_t = 0)]
    #[arg(value_parser = clap::value_parser!(u16).range(..=512))]
    n_threads: u16,
    /// Whose kernels compute the model
    #[arg(long, env, value_enum, default_value_t)]
    kernels: Kernels,
    /// A small model with the same vocabulary, to guess the next tokens
    #[arg(long, env, value_name = "FILE")]
    draft_gguf: Option<PathBuf>,
    /// Do not guess the next tokens; replies are the same either way
    #[arg(long, env, value_parser = BoolishValueParser::new())]
    disable_speculation: bool,
}

#[derive(Debug, clap::Args)]
struct BatchArgs {
    /// Tokens in the KV pool that all requests share [default: by the host's memory]
    #[arg(long, env, value_name = "N")]
    max_batch_total_tokens: Option<NonZeroUsize>,
    /// Requests computed together, and never over 255; others wait
    #[arg(long, env, value_name = "N", default_value_t = Batching::default().max_size)]
    max_batch_size: usize,
    /// How long a request waits for others to start with
    #[arg(long, env, value_name = "MS")]
    #[arg(default_value_t = Batching::default().timeout.as_millis() as u32)]
    batch_timeout: u32,
    /// Requests that are tokenized, or have their grammar compiled, at once
    #[arg(long, env, value_name = "N", default_value_t = Limits::default().validation_workers)]
    validation_workers: NonZeroUsize,
}

#[derive(Debug, clap::Args)]
pub struct NetworkArgs {
    /// The IP address to listen on; 0.0.0.0 is all of them [default: --default-hostname]
    #[arg(long, env)]
    hostname: Option<String>,
    /// The address when --hostname is absent or a name, as containers make it
    #[arg(long, env, value_name = "IP", default_value = "127.0.0.1")]
    default_hostname: IpAddr,
    /// The port to listen on; 0 is any free one
    #[arg(long, short, env = either(&["AIP_HTTP_PORT", "PORT"]), default_value_t = 3000)]
    pub port: u16,
    /// The key that every POST, /states, /cache, /props and /vocab must show, as a bearer token or
    /// in x-api-key
    #[arg(long, env, value_name = "KEY", hide_env_values = true)]
    #[arg(value_parser = NonEmptyStringValueParser::new().map(ApiKey::new))]
    api_key: Option<ApiKey>,
    /// An origin whose pages may call, or *
    #[arg(long, env, value_name = "ORIGIN", value_delimiter = ',')]
    cors_allow_origin: Vec<HeaderValue>,
    /// How long new requests are still taken after SIGTERM, while load balancers catch up
    #[arg(long, env, value_name = "SECONDS", default_value_t = 5)]
    pub shutdown_delay: u32,
    /// How long open requests may take after that
    #[arg(long, env, value_name = "SECONDS", default_value_t = 90)]
    pub graceful_termination_timeout: u32,
    /// What the x-compute-type header says [default: cpu+optimized]
    #[arg(long, env, value_name = "TEXT")]
    compute_type: Option<HeaderValue>,
    /// Another path for /vertex
    #[arg(long, env, value_name = "PATH")]
    aip_predict_route: Option<String>,
    /// Another path for /health
    #[arg(long, env, value_name = "PATH")]
    aip_health_route: Option<String>,
}

/// The first of a flag's variables that is set. Platforms and older releases have their own names.
fn either(names: &[&'static str]) -> &'static str {
    names.iter().find(|name| is_set(name)).unwrap_or(&names[names.len() - 1])
}

/// By the operator: Kubernetes sets `NAME_PORT=tcp://...` for each Service in the namespace.
fn is_set(variable: &str) -> bool {
    env::var_os(variable).is_some_and(|value| !value.as_encoded_bytes().starts_with(b"tcp://"))
}

impl NetworkArgs {
    /// Shells and containers set `HOSTNAME` to the machine's name, which must neither open the
    /// server up nor close it.
    pub fn address(&self) -> SocketAddr {
        let ip = match self.hostname.as_deref() {
            None => self.default_hostname,
            Some("localhost") => Ipv4Addr::LOCALHOST.into(),
            Some(hostname) => hostname.trim_matches(['[', ']']).parse().unwrap_or_else(|_| {
                if self.default_hostname.is_loopback() {
                    tracing::warn!(
                        "The host name `{hostname}` is not an IP address, so only this machine is \
                         served; pass --hostname 0.0.0.0 to serve others"
                    );
                }
                self.default_hostname
            }),
        };
        SocketAddr::new(ip, self.port)
    }
}

impl LoadArgs {
    pub fn source(&self) -> Source {
        Source {
            gguf: self.model_gguf.clone(),
            model_id: self.model_id.clone(),
            revision: self.revision.clone(),
            quantize: self.quantize,
            trust_remote_code: self.trust_remote_code,
        }
    }

    pub fn engine(&self) -> Result<engine::Options> {
        let speed = &self.speed;
        if speed.disable_speculation && speed.draft_gguf.is_some() {
            bail!("--draft-gguf has no use beside --disable-speculation");
        }
        Ok(engine::Options {
            kernels: speed.kernels,
            settings: self.llama.settings(),
            chat_template: self.tokenizer_config_path.as_deref().map(read_template).transpose()?,
            adapters: self.adapters()?,
            draft_gguf: speed.draft_gguf.as_deref().map(check_gguf).transpose()?,
            state_dir: None,
            images: self.images.options(),
            max_memory: self.max_memory,
            body_bytes: 0,
            wishes: Wishes {
                threads: NonZeroUsize::new(speed.n_threads.into()),
                max_total_tokens: self.max_total_tokens,
                max_input_tokens: self.max_input_tokens,
                ..Wishes::default()
            },
            batching: Batching { speculate: !speed.disable_speculation, ..Batching::default() },
            limits: Limits::default(),
        })
    }

    fn adapters(&self) -> Result<Vec<(String, PathBuf)>> {
        let mut adapters = Vec::<(String, PathBuf)>::new();
        for entry in self.lora_adapters.iter().map(|entry| entry.trim()).filter(|e| !e.is_empty()) {
            let (name, file) = entry.split_once('=').unwrap_or((entry, entry));
            if !Path::new(file).is_file() {
                bail!(
                    "--lora-adapters takes GGUF files, and `{file}` is not one; llama.cpp's \
                     convert_lora_to_gguf.py makes one from a PEFT adapter"
                );
            }
            if adapters.iter().any(|(known, _)| known == name) {
                bail!("--lora-adapters names `{name}` twice");
            }
            adapters.push((name.into(), file.into()));
        }
        Ok(adapters)
    }
}

impl Args {
    pub fn engine(&self) -> Result<engine::Options> {
        let (Args { limits, batches, .. }, load) = (self, self.load.engine()?);
        let (max_bytes, traffic) = (limits.max_state_bytes, self.traffic()?);
        Ok(engine::Options {
            state_dir: self.state_dir.clone().map(|path| StateDir { path, max_bytes }),
            body_bytes: traffic.bytes(),
            wishes: Wishes { pool_tokens: batches.max_batch_total_tokens, ..load.wishes },
            batching: Batching {
                timeout: Duration::from_millis(batches.batch_timeout.into()),
                max_size: NonZeroUsize::new(batches.max_batch_size)
                    .map_or(Batching::default().max_size, NonZeroUsize::get),
                ..load.batching
            },
            limits: Limits {
                max_concurrent_requests: limits.max_concurrent_requests,
                validation_workers: batches.validation_workers,
                max_stop_sequences: limits.max_stop_sequences,
                max_top_n_tokens: limits.max_top_n_tokens,
                max_listed_tokens: traffic.listed_tokens,
                allow_grammars: !limits.disable_grammar_support,
                grammar_bytes: traffic.grammar_bytes,
            },
            ..load
        })
    }

    pub fn connections(&self) -> Result<ConnectionLimits> {
        Ok(self.traffic()?.connections)
    }

    fn traffic(&self) -> Result<Traffic> {
        let memory = Host::detect()?.with_memory(self.load.max_memory).memory;
        Ok(Traffic::new(&self.limits, memory.bytes as usize))
    }

    pub fn router(&self) -> router::Options {
        let Args { limits, network, .. } = self;
        router::Options {
            payload_limit: limits.payload_limit,
            max_client_batch_size: limits.max_client_batch_size,
            max_best_of: limits.max_best_of,
            api_key: network.api_key,
            cors_origins: network.cors_allow_origin.clone(),
            compute_type: network.compute_type.clone(),
            predict_route: network.aip_predict_route.clone(),
            health_route: network.aip_health_route.clone(),
            sandbox: own_program(),
        }
    }
}

/// Linux's name for it still holds after an upgrade has replaced or removed the file.
fn own_program() -> Option<PathBuf> {
    if cfg!(target_os = "linux") { Some("/proc/self/exe".into()) } else { env::current_exe().ok() }
}

fn read_template(path: &Path) -> Result<String> {
    let read = || {
        let settings = serde_json::from_slice(&fs::read(path)?)?;
        configured_template(&settings).ok_or(anyhow!("it has no `chat_template`"))
    };
    read().map_err(|cause| anyhow!("cannot use {}: {cause}", path.display()))
}
