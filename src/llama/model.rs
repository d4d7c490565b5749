//! A loaded model: its weights, its vocabulary and its facts.

use super::gguf::Header;
use super::{Error, Role, Settings, Vocab, log, sys};
use crate::device::DeviceBox;
use crate::kernels::Isa;
use std::ffi::{CStr, CString};
use std::path::Path;
use std::ptr::{self, NonNull};

/// Whose kernels compute a model.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
pub enum Kernels {
    /// Ours, for the best instruction set of this CPU.
    #[default]
    Auto,
    /// llama.cpp's own.
    Stock,
    /// Ours, for AVX2.
    Avx2,
    /// Ours, for AVX2 with AVX-VNNI.
    AvxVnni,
    /// Ours, for AVX-512 with VNNI.
    Avx512,
    /// Ours, for AVX-512 with AMX on Linux. Tested only in emulation, so `auto` never picks it.
    Amx,
    /// Ours, for Arm's NEON with the dot-product extension.
    Neon,
}

impl Kernels {
    /// The instruction set for our kernels, or `None` for llama.cpp's.
    fn isa(self) -> Result<Option<Isa>, Error> {
        let named = |name| {
            let isa = Isa::available().find(|isa| isa.name() == name);
            isa.map(Some).ok_or(Error::UnsupportedKernels(name))
        };
        match self {
            Kernels::Auto => Ok(Some(Isa::best()).filter(|isa| isa.is_vectorized())),
            Kernels::Stock => Ok(None),
            Kernels::Avx2 => named("avx2"),
            Kernels::AvxVnni => named("avx-vnni"),
            Kernels::Avx512 => named("avx512"),
            Kernels::Amx => named("amx"),
            Kernels::Neon => named("neon"),
        }
    }
}

/// How much of a file is read.
#[derive(Clone, Copy, PartialEq)]
enum Depth {
    Vocabulary,
    /// Each weight has its place, and takes no memory.
    Outline,
    Whole,
}

/// A model that llama.cpp has loaded.
pub struct Model {
    raw: NonNull<sys::llama_model>,
    vocab: Vocab,
    isa: Option<Isa>,
    pub(super) settings: Settings,
    /// Freed with the model.
    adapters: Vec<NonNull<sys::llama_adapter_lora>>,
    /// Dropped after `raw`, which points to it.
    device: Option<DeviceBox>,
}

// SAFETY: llama.cpp never changes a model after loading it, and ties it to no thread.
unsafe impl Send for Model {}
// SAFETY: as above.
unsafe impl Sync for Model {}

impl Model {
    /// Loads a GGUF file, or a split one by its first part.
    pub fn load(path: &Path, kernels: Kernels) -> Result<Model, Error> {
        Model::load_with(path, kernels, Settings::default())
    }

    /// With layers on a GPU, llama.cpp's own kernels compute the rest.
    pub fn load_with(path: &Path, kernels: Kernels, settings: Settings) -> Result<Model, Error> {
        Model::read(path, kernels.isa()?.filter(|_| !settings.uses_gpu()), settings, Depth::Whole)
    }

    /// Lays a model out as [`load_with`](Self::load_with) would, only to be measured.
    pub(crate) fn outline(
        path: &Path,
        kernels: Kernels,
        settings: Settings,
    ) -> Result<Model, Error> {
        Model::read(path, kernels.isa()?.filter(|_| !settings.uses_gpu()), settings, Depth::Outline)
    }

    /// Loads a file's vocabulary and metadata, without the weights that a context needs.
    pub fn load_vocab(path: &Path) -> Result<Model, Error> {
        Model::read(path, None, Settings::default(), Depth::Vocabulary)
    }

    fn read(
        path: &Path,
        isa: Option<Isa>,
        settings: Settings,
        depth: Depth,
    ) -> Result<Model, Error> {
        super::init();
        let failed = |cause| Error::Load { path: path.to_owned(), cause };
        let c_path = super::c_path(path).map_err(failed)?;
        settings.check().map_err(failed)?;
        let rope = settings.rope.overrides(path).map_err(failed)?;
        // SAFETY: llama.cpp has been started, and acts on the first strategy that it is given.
        unsafe { sys::llama_numa_init(settings.numa as _) };

        // SAFETY: returns a plain value.
        let mut params = unsafe { sys::llama_model_default_params() };
        params.vocab_only = depth == Depth::Vocabulary;
        params.kv_overrides = rope.as_ptr();
        // Without a callback, llama.cpp draws its progress into the log.
        extern "C" fn go_on(_: f32, _: *mut std::ffi::c_void) -> bool {
            true
        }
        params.progress_callback = Some(go_on);
        let device = isa.map(|isa| DeviceBox::new(isa).with_mlock(settings.mlock));
        let mut devices =
            [device.as_ref().map_or(ptr::null_mut(), DeviceBox::handle), ptr::null_mut()];
        if device.is_some() {
            params.devices = devices.as_mut_ptr();
        }
        let overrides = device.as_ref().filter(|_| ties_embedding(path)).map(embedding_override);
        params.tensor_buft_overrides = overrides.as_ref().map_or(ptr::null(), |list| list.as_ptr());
        settings.apply_to_model(&mut params, device.is_some());
        if depth == Depth::Outline {
            (params.no_alloc, params.load_mode) = (true, sys::LLAMA_LOAD_MODE_NONE);
        }

        let raw = log::explained(|| {
            // SAFETY: the path and the lists outlive the call.
            NonNull::new(unsafe { sys::llama_model_load_from_file(c_path.as_ptr(), params) })
        });
        let raw = raw.map_err(failed)?;
        // SAFETY: the vocabulary lives as long as the model, and is only ever lent out by it.
        let vocab = unsafe { Vocab::new(sys::llama_model_get_vocab(raw.as_ptr())) };
        let model = Model { raw, vocab, isa, settings, adapters: Vec::new(), device };
        settings.check_against(&model).map_err(failed)?;
        Ok(model)
    }

    /// Loads a LoRA adapter from a GGUF file. Adapters are numbered from 0, as they are loaded.
    pub fn load_adapter(&mut self, path: &Path) -> Result<(), Error> {
        let failed = |cause| Error::Load { path: path.to_owned(), cause };
        let c_path = super::c_path(path).map_err(failed)?;
        // SAFETY: `&mut self` means that no context uses the model yet.
        let load =
            || NonNull::new(unsafe { sys::llama_adapter_lora_init(self.raw(), c_path.as_ptr()) });
        let adapter = log::explained(load).map_err(failed)?;
        self.adapters.push(adapter);
        Ok(())
    }

    pub fn adapter_count(&self) -> usize {
        self.adapters.len()
    }

    pub(super) fn adapter(&self, index: usize) -> *mut sys::llama_adapter_lora {
        self.adapters[index].as_ptr()
    }

    pub fn vocab(&self) -> &Vocab {
        &self.vocab
    }

    /// The instruction set of our kernels, or `None` if llama.cpp's own compute this model.
    pub fn isa(&self) -> Option<Isa> {
        self.isa
    }

    /// Whether a token's logits are the same in any batch. Known once a step has been computed.
    pub fn is_invariant(&self) -> bool {
        self.device.as_ref().is_some_and(|device| !device.varies_with_batch())
    }

    /// A metadata value as text. llama.cpp keeps no arrays.
    pub fn metadata(&self, key: &str) -> Option<String> {
        let key = CString::new(key).ok()?;
        let read = |buffer: &mut [u8]| {
            let (start, size) = (buffer.as_mut_ptr().cast(), buffer.len());
            // SAFETY: at most `size` bytes are written.
            unsafe { sys::llama_model_meta_val_str(self.raw(), key.as_ptr(), start, size) }
        };
        let length = usize::try_from(read(&mut [])).ok()?;
        let mut value = vec![0; length + 1];
        read(&mut value);
        Some(String::from_utf8_lossy(&value[..length]).into_owned())
    }

    /// The source of the Jinja chat template, if the file has one.
    pub fn chat_template(&self) -> Option<String> {
        // SAFETY: a null name selects the default; the result is null or a string in the model.
        let source = unsafe {
            let source = sys::llama_model_chat_template(self.raw(), ptr::null());
            (!source.is_null()).then(|| CStr::from_ptr(source))
        };
        source.map(|source| source.to_string_lossy().into_owned())
    }

    /// The size of the weights in the file.
    pub fn weight_bytes(&self) -> u64 {
        self.ask(sys::llama_model_size)
    }

    pub fn bytes_per_weight(&self) -> f32 {
        self.weight_bytes() as f32 / self.ask(sys::llama_model_n_params) as f32
    }

    /// The share of a mixture's experts that each token goes to; 1 for any other model.
    pub fn expert_use(&self) -> f32 {
        let count = |key| self.architecture_value(key).filter(|&count: &f32| count > 0.0);
        let share = count("expert_used_count").zip(count("expert_count"));
        share.map_or(1.0, |(used, all)| used / all)
    }

    /// How far back a token sees, in the layers that limit it.
    pub fn sliding_window(&self) -> Option<usize> {
        Some(self.count(sys::llama_model_n_swa)).filter(|&window| window > 0)
    }

    /// Whether some layers keep a running state, which cannot be wound back to an earlier token.
    pub fn has_running_state(&self) -> bool {
        self.ask(sys::llama_model_is_recurrent) || self.ask(sys::llama_model_is_hybrid)
    }

    /// Whether the model continues a prompt token by token, as a plain decoder does.
    pub fn generates_text(&self) -> bool {
        self.role() == Some(Role::Decoder)
    }

    /// An upper estimate of what one token takes in the KV pool.
    pub fn cell_bytes(&self) -> u64 {
        // An encoder has no pool, but llama.cpp keeps a row of logits for each token of a text.
        if self.role() == Some(Role::Encoder) && !self.reads_in_parts() {
            return (self.vocab.size() * size_of::<f32>()) as u64;
        }
        let heads = self.count(sys::llama_model_n_head).max(1);
        let head = self.settings.key_type.bytes(self.head_size("key"))
            + self.settings.value_type.bytes(self.head_size("value"));
        // llama.cpp reports the first layer, which in a hybrid model may have no attention.
        let kv_heads = Some(self.count(sys::llama_model_n_head_kv)).filter(|&heads| heads > 0);
        (self.count(sys::llama_model_n_layer) * kv_heads.unwrap_or(heads) * head) as u64
    }

    /// Of the `key` or of the `value` in a head. 0 if the model has no attention.
    pub(super) fn head_size(&self, part: &str) -> usize {
        // Of a vocabulary alone, llama.cpp aborts when it is asked for the heads.
        if self.ask(sys::llama_model_is_recurrent) || self.count(sys::llama_model_n_layer) == 0 {
            return 0;
        }
        let heads = self.count(sys::llama_model_n_head).max(1);
        let stated = self.architecture_value(&format!("attention.{part}_length"));
        stated.unwrap_or(self.count(sys::llama_model_n_embd) / heads)
    }

    pub(super) fn architecture_value<T: std::str::FromStr>(&self, key: &str) -> Option<T> {
        let architecture = self.metadata("general.architecture")?;
        self.metadata(&format!("{architecture}.{key}"))?.parse().ok()
    }

    pub(super) fn ask<T>(&self, getter: unsafe extern "C" fn(*const sys::llama_model) -> T) -> T {
        // SAFETY: a getter only reads the model.
        unsafe { getter(self.raw()) }
    }

    pub(super) fn count(
        &self,
        getter: unsafe extern "C" fn(*const sys::llama_model) -> i32,
    ) -> usize {
        self.ask(getter).try_into().unwrap_or(0)
    }

    pub(super) fn raw(&self) -> *mut sys::llama_model {
        self.raw.as_ptr()
    }
}

/// Whether a file's embedding is its output matrix too.
fn ties_embedding(path: &Path) -> bool {
    // An encoder has neither norm, and no output matrix at all.
    let norms = [c"output_norm.weight", c"blk.0.attn_norm.weight"];
    let ties = |file: Header| {
        norms.iter().any(|norm| file.has_tensor(norm)) && !file.has_tensor(c"output.weight")
    };
    Header::read(path).is_ok_and(ties)
}

/// Puts the embedding among the packed weights, where llama.cpp would otherwise keep a second copy.
fn embedding_override(device: &DeviceBox) -> [sys::llama_model_tensor_buft_override; 2] {
    [(c"^token_embd.weight$".as_ptr(), device.packed_type()), (ptr::null(), ptr::null_mut())]
        .map(|(pattern, buft)| sys::llama_model_tensor_buft_override { pattern, buft })
}

impl Drop for Model {
    fn drop(&mut self) {
        // SAFETY: contexts keep their model alive, so none is left.
        unsafe { sys::llama_model_free(self.raw()) };
    }
}
