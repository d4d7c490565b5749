//! The flags that become llama.cpp's own options.

use super::either;
use crate::llama::{CacheType, Gpu, Numa, Pooling, Rope, RopeScaling, Settings, Split, Yarn};
use clap::builder::BoolishValueParser;
use std::num::{NonZeroU16, NonZeroU32};

#[derive(Debug, clap::Args)]
pub struct LlamaArgs {
    /// Threads for a pass of several tokens; 0 is --n-threads
    #[arg(long, env, value_name = "N", default_value_t = 0)]
    n_threads_batch: u16,
    /// Tokens in one pass through the model, and never over 512
    #[arg(long, value_name = "N", alias = "max-batch-prefill-tokens")]
    #[arg(env = either(&["MAX_BATCH_PREFILL_TOKENS", "MAX_PHYSICAL_BATCH_TOTAL_TOKENS"]))]
    max_physical_batch_total_tokens: Option<NonZeroU32>,
    /// The type of the keys in the KV pool
    #[arg(long, env, value_enum, ignore_case = true, value_name = "TYPE", default_value_t)]
    type_k: CacheType,
    /// The type of the values in the KV pool
    #[arg(long, env, value_enum, ignore_case = true, value_name = "TYPE", default_value_t)]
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
    #[arg(long, env, value_name = "FACTOR")]
    rope_factor: Option<f32>,
    /// The base of the rotary frequencies [default: the model's]
    #[arg(long, env, value_name = "BASE")]
    rope_freq_base: Option<f32>,
    /// The context that YaRN stretches [default: the model's]
    #[arg(long, env, value_name = "N")]
    yarn_orig_ctx: Option<NonZeroU32>,
    /// Scales queries and keys, on top of YaRN's own factor [default: the model's, or 1]
    #[arg(long, env, value_name = "FACTOR")]
    yarn_attn_factor: Option<f32>,
    /// How much of their frequency the fast pairs keep, from 0 to 1 [default: 1]
    #[arg(long, env, value_name = "SHARE")]
    yarn_ext_factor: Option<f32>,
    /// A pair that turns this often in the original context is fast [default: 32]
    #[arg(long, env, value_name = "TURNS")]
    yarn_beta_fast: Option<f32>,
    /// A pair that turns less often is slowed by the whole factor [default: 1]
    #[arg(long, env, value_name = "TURNS")]
    yarn_beta_slow: Option<f32>,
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

fn split(text: &str) -> Result<Split, &'static str> {
    match text.to_lowercase().as_str() {
        "layer" => Ok(Split::Layer),
        "row" => Ok(Split::Row),
        index => index.parse().map(Split::Only).or(Err("expected layer, row or a GPU's index")),
    }
}

impl LlamaArgs {
    pub fn settings(&self) -> Settings {
        let gpu = Gpu {
            layers: self.n_gpu_layers,
            split: self.split_mode,
            disable_attention: self.disable_offload_kqv,
        };
        let rope = Rope {
            base: self.rope_freq_base,
            scaling: self.rope_factor.map(|factor| (self.rope_scaling.unwrap_or_default(), factor)),
            yarn: Yarn {
                original_context: self.yarn_orig_ctx,
                attention_factor: self.yarn_attn_factor,
                extrapolation: self.yarn_ext_factor,
                beta_fast: self.yarn_beta_fast,
                beta_slow: self.yarn_beta_slow,
            },
        };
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
            rope,
        }
    }
}
