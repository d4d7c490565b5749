//! llama.cpp's options for holding a model and its KV pool.

use super::{Pooling, sys};
use std::num::{NonZeroU16, NonZeroU32};

/// How a model is loaded, and how its contexts compute.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Settings {
    /// Only stock kernels map the file: ours pack the weights as they read them.
    pub disable_mmap: bool,
    pub mlock: bool,
    /// Holds for the whole process.
    pub numa: Numa,
    /// Has effect only if [`Gpu::is_present`].
    pub gpu: Gpu,
    pub key_type: CacheType,
    pub value_type: CacheType,
    pub disable_flash_attention: bool,
    /// For a pass of several tokens. `None` is as many as for one token.
    pub batch_threads: Option<NonZeroU16>,
    /// Tokens in one pass through the model. `None` is a whole step.
    pub physical_batch: Option<NonZeroU32>,
    /// Replaces the file's scaling, and stretches its context by the factor.
    pub rope: Option<(RopeScaling, f32)>,
    /// Replaces the file's.
    pub pooling: Option<Pooling>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Gpu {
    pub layers: u16,
    pub split: Split,
    /// Keeps the KV pool and attention on the CPU.
    pub disable_attention: bool,
}

impl Gpu {
    /// Whether llama.cpp was built with a GPU backend, and has found a device for it.
    pub fn is_present() -> bool {
        super::init();
        // SAFETY: only reads the list of devices.
        unsafe { sys::llama_supports_gpu_offload() }
    }
}

/// How several GPUs share a model.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Split {
    #[default]
    Layer,
    Row,
    /// All on the GPU of this index.
    Only(u8),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
#[repr(u32)]
pub enum Numa {
    #[default]
    Disabled = sys::GGML_NUMA_STRATEGY_DISABLED,
    Distribute = sys::GGML_NUMA_STRATEGY_DISTRIBUTE,
    Isolate = sys::GGML_NUMA_STRATEGY_ISOLATE,
    Numactl = sys::GGML_NUMA_STRATEGY_NUMACTL,
    Mirror = sys::GGML_NUMA_STRATEGY_MIRROR,
}

/// The types that ggml can write keys and values in.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
#[repr(u32)]
pub enum CacheType {
    F32 = sys::GGML_TYPE_F32,
    #[default]
    F16 = sys::GGML_TYPE_F16,
    Bf16 = sys::GGML_TYPE_BF16,
    Q8_0 = sys::GGML_TYPE_Q8_0,
    Q5_1 = sys::GGML_TYPE_Q5_1,
    Q5_0 = sys::GGML_TYPE_Q5_0,
    Q4_1 = sys::GGML_TYPE_Q4_1,
    Q4_0 = sys::GGML_TYPE_Q4_0,
    Iq4Nl = sys::GGML_TYPE_IQ4_NL,
}

impl CacheType {
    pub(super) fn bytes(self, values: usize) -> usize {
        // SAFETY: both only look up a type that exists.
        let (block, bytes) =
            unsafe { (sys::ggml_blck_size(self as _), sys::ggml_type_size(self as _)) };
        values.div_ceil(block as usize) * bytes
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
#[repr(i32)]
pub enum RopeScaling {
    #[default]
    Linear = sys::LLAMA_ROPE_SCALING_TYPE_LINEAR,
    Yarn = sys::LLAMA_ROPE_SCALING_TYPE_YARN,
}

impl Settings {
    pub(super) fn uses_gpu(&self) -> bool {
        self.gpu.layers > 0 && Gpu::is_present()
    }

    /// `packs` says that our device takes the model.
    pub(super) fn apply_to_model(&self, params: &mut sys::llama_model_params, packs: bool) {
        // A mapped file would stay resident beside its packed copy.
        params.load_mode = match (self.disable_mmap || packs, self.mlock) {
            (true, false) => sys::LLAMA_LOAD_MODE_NONE,
            (true, true) => sys::LLAMA_LOAD_MODE_MLOCK,
            (false, false) => sys::LLAMA_LOAD_MODE_AUTO,
            (false, true) => sys::LLAMA_LOAD_MODE_MMAP_MLOCK,
        };
        if !packs {
            params.n_gpu_layers = self.gpu.layers.into();
        }
        if self.uses_gpu() {
            (params.split_mode, params.main_gpu) = match self.gpu.split {
                Split::Layer => (sys::LLAMA_SPLIT_MODE_LAYER, 0),
                Split::Row => (sys::LLAMA_SPLIT_MODE_ROW, 0),
                Split::Only(index) => (sys::LLAMA_SPLIT_MODE_NONE, index.into()),
            };
        }
    }

    /// `params` must have its sizes and threads already.
    pub(super) fn apply_to_context(&self, params: &mut sys::llama_context_params) {
        (params.type_k, params.type_v) = (self.key_type as _, self.value_type as _);
        // To llama.cpp our device is a GPU too, and attention must stay on it.
        params.offload_kqv = !(self.uses_gpu() && self.gpu.disable_attention);
        if self.disable_flash_attention {
            params.flash_attn_type = sys::LLAMA_FLASH_ATTN_TYPE_DISABLED;
        }
        if let Some(threads) = self.batch_threads {
            params.n_threads_batch = threads.get().into();
        }
        if let Some(tokens) = self.physical_batch {
            params.n_ubatch = params.n_ubatch.min(tokens.get());
        }
        if let Some((scaling, factor)) = self.rope {
            (params.rope_scaling_type, params.rope_freq_scale) = (scaling as _, factor.recip());
        }
    }
}
