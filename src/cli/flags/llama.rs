//! The flags that become llama.cpp's own options.

use super::either;
use crate::llama::{CacheType, Gpu, Numa, Pooling, RopeScaling, Settings, Split};
use clap::builder::BoolishValueParser;
use std::num::{NonZeroU16, NonZeroU32};
use tracing::warn;

#[derive(Debug, clap::Args)]
pub struct LlamaArgs {
    /// Threads for a pass of several tokens; 0 is --n-threads
    #[arg(long, env, value_name = "N", default_value_t = 0)]
    #[arg(value_parser = clap::value_parser!(u16).range(..=512))]
    n_threads_batch: u16,
    /// Tokens in one pass through the model, and never over 512
    #[arg(long, value_name = "N", alias = "max-batch-prefill-tokens")]
    #[arg(env = either(&["MAX_BATCH_PREFILL_TOKENS", "MAX_PHYSICAL_BATCH_TOTAL_TOKENS"]))]
    max_physical_batch_total_tokens: Option<NonZeroU32>,
    /// The type of the keys in the KV pool
    #[arg(long, env, value_enum, value_name = "TYPE", default_value_t)]
    type_k: CacheType,
    /// The type of the values in the KV pool
    #[arg(long, env, value_enum, value_name = "TYPE", default_value_t)]
    type_v: CacheType,
    /// Compute attention as plain matrix products
    #[arg(long, env, value_parser = BoolishValueParser::new())]
    disable_flash_attention: bool,
    /// Read the file, where stock kernels would map it
    #[arg(long, env, value_parser = BoolishValueParser::new())]
    disable_mmap: bool,
    /// Keep the weights from being swapped out
    #[arg(long, env, value_parser = BoolishValueParser::new())]
    use_mlock: bool,
    /// How threads are placed on NUMA nodes
    #[arg(long, env, value_enum, default_value_t)]
    numa: Numa,
    /// How positions are scaled [default: linear]
    #[arg(long, env, value_enum, requires = "rope_factor")]
    rope_scaling: Option<RopeScaling>,
    /// How many times the model's context is stretched
    #[arg(long, env, value_name = "FACTOR", value_parser = factor)]
    rope_factor: Option<f32>,
    /// How a text's tokens become one vector [default: the model's own, or else mean]
    #[arg(long, env, value_enum, ignore_case = true)]
    pooling: Option<Pooling>,
    /// Layers to compute on a GPU, if llama.cpp was built for one
    #[arg(long, env, value_name = "N", default_value_t = 0)]
    n_gpu_layers: u16,
    /// How GPUs share the model: layer, row, or the index of the only one to use
    #[arg(long, env, value_name = "MODE", default_value = "layer", value_parser = split)]
    split_mode: Split,
    /// Keep the KV pool and attention off the GPU
    #[arg(long, env, value_parser = BoolishValueParser::new())]
    disable_offload_kqv: bool,
}

fn factor(text: &str) -> Result<f32, &'static str> {
    let factor = text.parse().ok().filter(|factor| (1.0..=1024.0).contains(factor));
    factor.ok_or("expected a number from 1 to 1024")
}

fn split(text: &str) -> Result<Split, &'static str> {
    match text.to_lowercase().as_str() {
        "layer" => Ok(Split::Layer),
        "row" => Ok(Split::Row),
        index => index.parse().map(Split::Only).or(Err("expected layer, row or a GPU's index")),
    }
}

impl LlamaArgs {
    /// Warns of what will have no effect on this machine.
    pub fn settings(&self) -> Settings {
        let gpu = Gpu {
            layers: self.n_gpu_layers,
            split: self.split_mode,
            disable_attention: self.disable_offload_kqv,
        };
        if gpu != Gpu::default() && (gpu.layers == 0 || !Gpu::is_present()) {
            warn!(
                "--n-gpu-layers, --split-mode and --disable-offload-kqv have no effect: no layer \
                 is on a GPU"
            );
        }
        if self.numa == Numa::Mirror {
            warn!("--numa mirror has no effect: llama.cpp does not implement it");
        }
        Settings {
            gpu,
            disable_mmap: self.disable_mmap,
            mlock: self.use_mlock,
            numa: self.numa,
            pooling: self.pooling,
            key_type: self.type_k,
            value_type: self.type_v,
            disable_flash_attention: self.disable_flash_attention,
            batch_threads: NonZeroU16::new(self.n_threads_batch),
            physical_batch: self.max_physical_batch_total_tokens,
            rope: self.rope_factor.map(|factor| (self.rope_scaling.unwrap_or_default(), factor)),
        }
    }
}
