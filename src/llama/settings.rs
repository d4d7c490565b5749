//! llama.cpp's options for holding a model and its KV pool.

use super::{Model, Pooling, Rope, sys};
use std::ffi::CStr;
use std::fmt;
use std::num::{NonZeroU16, NonZeroU32};
use tracing::warn;

/// ggml's `GGML_MAX_N_THREADS`.
const MAX_THREADS: u16 = 512;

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
    pub rope: Rope,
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
    #[cfg_attr(feature = "cli", value(alias = "q8_0"))]
    Q8_0 = sys::GGML_TYPE_Q8_0,
    #[cfg_attr(feature = "cli", value(alias = "q5_1"))]
    Q5_1 = sys::GGML_TYPE_Q5_1,
    #[cfg_attr(feature = "cli", value(alias = "q5_0"))]
    Q5_0 = sys::GGML_TYPE_Q5_0,
    #[cfg_attr(feature = "cli", value(alias = "q4_1"))]
    Q4_1 = sys::GGML_TYPE_Q4_1,
    #[cfg_attr(feature = "cli", value(alias = "q4_0"))]
    Q4_0 = sys::GGML_TYPE_Q4_0,
    #[cfg_attr(feature = "cli", value(alias = "iq4_nl"))]
    Iq4Nl = sys::GGML_TYPE_IQ4_NL,
}

impl CacheType {
    /// How many values are stored together.
    fn block(self) -> usize {
        // SAFETY: it only looks up a type that exists.
        unsafe { sys::ggml_blck_size(self as _) as usize }
    }

    pub(super) fn bytes(self, values: usize) -> usize {
        // SAFETY: as above.
        values.div_ceil(self.block()) * unsafe { sys::ggml_type_size(self as _) }
    }
}

impl fmt::Display for CacheType {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        // SAFETY: the name of a type that exists is a constant string.
        f.pad(&unsafe { CStr::from_ptr(sys::ggml_type_name(*self as _)) }.to_string_lossy())
    }
}

impl Settings {
    /// Refuses what suits no model, and warns of what will have no effect on this machine.
    pub(super) fn check(&self) -> Result<(), String> {
        if self.gpu != Gpu::default() && !self.uses_gpu() {
            warn!(
                "--n-gpu-layers, --split-mode and --disable-offload-kqv have no effect: no layer \
                 is on a GPU"
            );
        }
        if self.numa == Numa::Mirror {
            warn!("--numa mirror has no effect: llama.cpp does not implement it");
        }
        if self.batch_threads.is_some_and(|threads| threads.get() > MAX_THREADS) {
            return Err(format!("--n-threads-batch is over {MAX_THREADS}"));
        }
        self.rope.check()
    }

    /// Refuses what llama.cpp would abort on, or ignore, in this model.
    pub(super) fn check_against(&self, model: &Model) -> Result<(), String> {
        if self.rope != Rope::default() && !model.has_rope() {
            return Err("it has no rotary embedding for the --rope-* flags to change".into());
        }
        let values = self.value_type;
        if values.block() > 1 && (self.disable_flash_attention || model.has_encoder()) {
            let why = if model.has_encoder() { "this model cannot use" } else { "is disabled" };
            return Err(format!("--type-v {values} needs flash attention, which {why}"));
        }
        for (flag, kind, part) in
            [("--type-k", self.key_type, "key"), ("--type-v", values, "value")]
        {
            let windowed = model.architecture_value(&format!("attention.{part}_length_swa"));
            let mut sizes = [model.head_size(part)].into_iter().chain(windowed);
            if let Some(size) = sizes.find(|size| !size.is_multiple_of(kind.block())) {
                let block = kind.block();
                return Err(format!(
                    "{flag} {kind} has blocks of {block}, which do not fit its heads of size {size}"
                ));
            }
        }
        Ok(())
    }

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
        self.rope.apply_to_context(params);
    }
}
