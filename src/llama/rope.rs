//! Changes to a model's rotary embedding, which stretch its context.
//!
//! They go in as if the file said them. Given to a context instead, YaRN's attention factor would be
//! ignored, and llama.cpp would rewrite the context length of a model that threads share.

use super::gguf::Header;
use super::{Model, sys};
use std::ffi::c_char;
use std::num::NonZeroU32;
use std::ops::RangeInclusive;
use std::path::Path;

/// What is `None` stays as the file has it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Rope {
    /// The base of the frequencies: `rope_theta` in Transformers.
    pub base: Option<f32>,
    /// Replaces the file's scaling, and stretches its context by the factor.
    pub scaling: Option<(RopeScaling, f32)>,
    /// Only beside [`RopeScaling::Yarn`].
    pub yarn: Yarn,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
pub enum RopeScaling {
    #[default]
    Linear,
    Yarn,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Yarn {
    /// The context that is stretched.
    pub original_context: Option<NonZeroU32>,
    /// Scales queries and keys, on top of YaRN's own `1 + 0.1 ln(factor)`.
    pub attention_factor: Option<f32>,
    /// How much of their frequency the fast pairs keep, from 0 to 1.
    pub extrapolation: Option<f32>,
    /// A pair that turns this often within the original context is fast.
    pub beta_fast: Option<f32>,
    /// A pair that turns less often is slowed by the whole factor.
    pub beta_slow: Option<f32>,
}

/// The tag and the value of an override.
type Override = (sys::llama_model_kv_override_type, sys::llama_model_kv_override__bindgen_ty_1);

impl Rope {
    pub(super) fn check(&self) -> Result<(), String> {
        let Rope { base, scaling, yarn } = *self;
        let ranges: [(_, _, RangeInclusive<f32>); _] = [
            ("--rope-freq-base", base, 2.0..=1e12),
            ("--rope-factor", scaling.map(|(_, factor)| factor), 1.0..=1024.0),
            ("--yarn-attn-factor", yarn.attention_factor, 0.1..=10.0),
            ("--yarn-ext-factor", yarn.extrapolation, 0.0..=1.0),
            ("--yarn-beta-fast", yarn.beta_fast, 0.001..=1e6),
            ("--yarn-beta-slow", yarn.beta_slow, 0.001..=yarn.beta_fast.unwrap_or(32.0)),
        ];
        for (flag, value, range) in ranges {
            if let Some(value) = value.filter(|value| !range.contains(value)) {
                return Err(format!(
                    "{flag} {value} is not from {} to {}",
                    range.start(),
                    range.end()
                ));
            }
        }
        if yarn != Yarn::default() && !matches!(scaling, Some((RopeScaling::Yarn, _))) {
            return Err("the --yarn-* flags need --rope-scaling yarn and a --rope-factor".into());
        }
        Ok(())
    }

    /// Values for llama.cpp to use in place of those in `file`, and an empty one to end the list.
    pub(super) fn overrides(
        &self,
        file: &Path,
    ) -> Result<Vec<sys::llama_model_kv_override>, String> {
        use sys::llama_model_kv_override__bindgen_ty_1 as Value;
        let float = |x: f32| (sys::LLAMA_KV_OVERRIDE_TYPE_FLOAT, Value { val_f64: x.into() });
        let count =
            |n: NonZeroU32| (sys::LLAMA_KV_OVERRIDE_TYPE_INT, Value { val_i64: n.get().into() });
        let kind = |(kind, _)| {
            let name = if kind == RopeScaling::Yarn { "yarn" } else { "linear" };
            (sys::LLAMA_KV_OVERRIDE_TYPE_STR, Value { val_str: terminated(name) })
        };
        let values: [(_, Option<Override>); _] = [
            ("freq_base", self.base.map(float)),
            ("scaling.type", self.scaling.map(kind)),
            ("scaling.factor", self.scaling.map(|(_, factor)| float(factor))),
            ("scaling.original_context_length", self.yarn.original_context.map(count)),
            ("scaling.attn_factor", self.yarn.attention_factor.map(float)),
        ];
        let entry = |key: &str, (tag, value): Override| sys::llama_model_kv_override {
            tag,
            key: terminated(key),
            __bindgen_anon_1: value,
        };

        let mut list = Vec::new();
        if *self != Rope::default() {
            let architecture =
                Header::read(file)?.text(c"general.architecture").unwrap_or_default();
            list.extend(values.into_iter().filter_map(|(key, value)| {
                Some(entry(&format!("{architecture}.rope.{key}"), value?))
            }));
        }
        list.push(entry("", float(0.0)));
        Ok(list)
    }

    /// Sets what llama.cpp does not read from every file.
    pub(super) fn apply_to_context(&self, params: &mut sys::llama_context_params) {
        params.yarn_ext_factor = self.yarn.extrapolation.unwrap_or(params.yarn_ext_factor);
        params.yarn_beta_fast = self.yarn.beta_fast.unwrap_or(params.yarn_beta_fast);
        params.yarn_beta_slow = self.yarn.beta_slow.unwrap_or(params.yarn_beta_slow);
    }
}

impl Model {
    /// The longest sequence that the model was trained on, stretched by any RoPE factor.
    pub fn trained_context(&self) -> usize {
        let stated = self.count(sys::llama_model_n_ctx_train);
        let Rope { scaling: Some((_, factor)), yarn, .. } = self.settings.rope else {
            return stated;
        };
        // What a file with its own factor states has been stretched already.
        let unstretched = self
            .architecture_value::<f32>("rope.scaling.factor")
            .and(self.architecture_value("rope.scaling.original_context_length"));
        let original = yarn.original_context.or(unstretched).map_or(stated, |n| n.get() as usize);
        (original as f64 * f64::from(factor)) as usize
    }

    pub(super) fn has_rope(&self) -> bool {
        // llama.cpp names a kind for BERT too, which has learned its positions.
        self.ask(sys::llama_model_rope_type) != sys::LLAMA_ROPE_TYPE_NONE
            && self.learned_positions().is_none()
    }
}

/// As much of a text as fits in a C array.
fn terminated<const N: usize>(text: &str) -> [c_char; N] {
    let mut array = [0; N];
    array[..N - 1].iter_mut().zip(text.bytes()).for_each(|(place, byte)| *place = byte as c_char);
    array
}
