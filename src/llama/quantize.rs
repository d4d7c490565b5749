//! llama.cpp's file types, and rewriting a model in one of them.

use super::{c_path, init, log, sys};
use std::fmt;
use std::path::Path;
use std::str::FromStr;

const FILE_TYPES: &[(&str, sys::llama_ftype)] = &[
    ("f32", sys::LLAMA_FTYPE_ALL_F32),
    ("f16", sys::LLAMA_FTYPE_MOSTLY_F16),
    ("bf16", sys::LLAMA_FTYPE_MOSTLY_BF16),
    ("q8_0", sys::LLAMA_FTYPE_MOSTLY_Q8_0),
    ("q6_k", sys::LLAMA_FTYPE_MOSTLY_Q6_K),
    ("q5_k_m", sys::LLAMA_FTYPE_MOSTLY_Q5_K_M),
    ("q5_k_s", sys::LLAMA_FTYPE_MOSTLY_Q5_K_S),
    ("q5_1", sys::LLAMA_FTYPE_MOSTLY_Q5_1),
    ("q5_0", sys::LLAMA_FTYPE_MOSTLY_Q5_0),
    ("q4_k_m", sys::LLAMA_FTYPE_MOSTLY_Q4_K_M),
    ("q4_k_s", sys::LLAMA_FTYPE_MOSTLY_Q4_K_S),
    ("q4_1", sys::LLAMA_FTYPE_MOSTLY_Q4_1),
    ("q4_0", sys::LLAMA_FTYPE_MOSTLY_Q4_0),
    ("iq4_nl", sys::LLAMA_FTYPE_MOSTLY_IQ4_NL),
    ("iq4_xs", sys::LLAMA_FTYPE_MOSTLY_IQ4_XS),
    ("mxfp4_moe", sys::LLAMA_FTYPE_MOSTLY_MXFP4_MOE),
    ("q3_k_l", sys::LLAMA_FTYPE_MOSTLY_Q3_K_L),
    ("q3_k_m", sys::LLAMA_FTYPE_MOSTLY_Q3_K_M),
    ("q3_k_s", sys::LLAMA_FTYPE_MOSTLY_Q3_K_S),
    ("iq3_m", sys::LLAMA_FTYPE_MOSTLY_IQ3_M),
    ("iq3_s", sys::LLAMA_FTYPE_MOSTLY_IQ3_S),
    ("iq3_xs", sys::LLAMA_FTYPE_MOSTLY_IQ3_XS),
    ("iq3_xxs", sys::LLAMA_FTYPE_MOSTLY_IQ3_XXS),
    ("q2_k", sys::LLAMA_FTYPE_MOSTLY_Q2_K),
    ("q2_k_s", sys::LLAMA_FTYPE_MOSTLY_Q2_K_S),
    ("q2_0", sys::LLAMA_FTYPE_MOSTLY_Q2_0),
    ("tq2_0", sys::LLAMA_FTYPE_MOSTLY_TQ2_0),
    ("iq2_m", sys::LLAMA_FTYPE_MOSTLY_IQ2_M),
    ("iq2_s", sys::LLAMA_FTYPE_MOSTLY_IQ2_S),
    ("iq2_xs", sys::LLAMA_FTYPE_MOSTLY_IQ2_XS),
    ("iq2_xxs", sys::LLAMA_FTYPE_MOSTLY_IQ2_XXS),
    ("tq1_0", sys::LLAMA_FTYPE_MOSTLY_TQ1_0),
    ("iq1_m", sys::LLAMA_FTYPE_MOSTLY_IQ1_M),
    ("iq1_s", sys::LLAMA_FTYPE_MOSTLY_IQ1_S),
    ("q1_0", sys::LLAMA_FTYPE_MOSTLY_Q1_0),
    ("nvfp4", sys::LLAMA_FTYPE_MOSTLY_NVFP4),
];

/// One of llama.cpp's file types, such as `q8_0`, `q4_k_m` or `f16`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Quantization {
    name: &'static str,
    file_type: sys::llama_ftype,
}

#[derive(Debug, thiserror::Error)]
#[error("`{0}` is not a GGUF type; choose from {names}", names = Quantization::names())]
pub struct UnknownQuantization(String);

impl Quantization {
    pub const F16: Quantization =
        Quantization { name: "f16", file_type: sys::LLAMA_FTYPE_MOSTLY_F16 };
    pub const Q8_0: Quantization =
        Quantization { name: "q8_0", file_type: sys::LLAMA_FTYPE_MOSTLY_Q8_0 };

    /// Every type, roughly from the most precise to the least.
    pub fn all() -> impl Iterator<Item = Quantization> {
        FILE_TYPES.iter().map(|&(name, file_type)| Quantization { name, file_type })
    }

    /// The type that a file's `general.file_type` names.
    pub fn numbered(number: u64) -> Option<Quantization> {
        Quantization::all().find(|known| u64::from(known.file_type) == number)
    }

    fn names() -> String {
        Vec::from_iter(Quantization::all().map(|known| known.name)).join(", ")
    }

    /// Whether llama.cpp can make this type from weights alone, with no calibration data.
    pub fn needs_no_calibration(self) -> bool {
        let calibrated = ["iq1", "iq2", "iq3_x", "q2_k_s", "nvfp4"];
        !calibrated.iter().any(|start| self.name.starts_with(start))
    }

    /// Whether image projectors are made in this type. Coarser ones spoil what they see.
    pub fn suits_a_projector(self) -> bool {
        ["f32", "f16", "bf16", "q8_0"].contains(&self.name)
    }

    /// Rewrites an unquantized GGUF file in this type. The error is llama.cpp's own explanation.
    pub fn apply(self, from: &Path, to: &Path) -> Result<(), String> {
        init();
        let (from, to) = (c_path(from)?, c_path(to)?);
        // SAFETY: returns a plain value.
        let mut params = unsafe { sys::llama_model_quantize_default_params() };
        params.ftype = self.file_type;
        // The default counts the host's cores, whatever the container's quota.
        params.nthread = std::thread::available_parallelism().map_or(1, usize::from) as i32;
        params.max_buf_size = 64 << 20;
        log::explained(|| {
            // SAFETY: the paths and the parameters outlive the call, which catches its exceptions.
            let status = unsafe { sys::llama_model_quantize(from.as_ptr(), to.as_ptr(), &params) };
            (status == 0).then_some(())
        })
    }
}

impl FromStr for Quantization {
    type Err = UnknownQuantization;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        let known = Quantization::all().find(|known| known.name.eq_ignore_ascii_case(name));
        known.ok_or_else(|| UnknownQuantization(name.to_owned()))
    }
}

impl fmt::Display for Quantization {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(self.name)
    }
}
