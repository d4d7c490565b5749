//! RoPE settings. One that is dropped spoils only long prompts, so every unknown one is refused.

use super::plan::Plan;
use crate::llama::gguf::Tensor;
use serde_json::{Map, Value, json};
use std::f64::consts::TAU;

/// The settings that have not been understood yet.
struct Settings(Map<String, Value>);

impl Settings {
    /// Transformers 4 spreads them over the config, and 5 keeps them in `rope_parameters`.
    fn gather(config: &Value) -> Settings {
        let mut all = Map::new();
        for (key, value) in config.as_object().into_iter().flatten() {
            match value {
                Value::Object(group) if key == "rope_scaling" || key == "rope_parameters" => {
                    all.extend(group.clone());
                }
                _ if key.starts_with("rope_") || key.contains("rotary") => {
                    all.entry(key).or_insert(value.clone());
                }
                _ => {}
            }
        }
        all.retain(|_, value| !value.is_null());
        Settings(all)
    }

    fn take(&mut self, key: &str, default: Option<f64>) -> Result<f64, String> {
        let value = self.0.remove(key).map_or(default, |value| value.as_f64());
        value.filter(|&value| value > 0.0).ok_or(format!("RoPE needs a positive `{key}`"))
    }

    /// Accepts a setting at the one value that llama.cpp has built in.
    fn allow(&mut self, key: &str, only: Value) {
        let same =
            |value: &Value| *value == only || value.is_number() && value.as_f64() == only.as_f64();
        self.0.retain(|name, value| name != key || !same(value));
    }
}

pub(super) fn describe(
    config: &Value,
    architecture: &str,
    head: u32,
    plan: &mut Plan,
) -> Result<(), String> {
    const ORIGINAL: &str = "original_max_position_embeddings";
    let key = |name| format!("{architecture}.rope.{name}");
    let mut settings = Settings::gather(config);
    let base = settings.take("rope_theta", Some(10_000.0))?;
    plan.metadata.set(key("freq_base"), base as f32);
    settings.allow("partial_rotary_factor", json!(1));
    settings.allow("rope_interleaved", json!(false));

    let older_name = settings.0.remove("type");
    let kind = settings.0.remove("rope_type").or(older_name).unwrap_or(json!("default"));
    match kind.as_str() {
        Some("default") => {}
        Some("linear") => {
            plan.metadata.set(key("scaling.type"), "linear");
            plan.metadata.set(key("scaling.factor"), settings.take("factor", None)? as f32);
        }
        Some("yarn") => {
            let factor = settings.take("factor", None)?;
            let original = settings.take(ORIGINAL, config["max_position_embeddings"].as_f64())?;
            // llama.cpp applies the usual factor by itself, and this key on top of it.
            let usual = 1.0 + 0.1 * factor.ln();
            let attention = settings.take("attention_factor", Some(usual))? / usual;
            plan.metadata.set(key("scaling.type"), "yarn");
            plan.metadata.set(key("scaling.factor"), factor as f32);
            plan.metadata.set(key("scaling.original_context_length"), original as u32);
            plan.metadata.set(key("scaling.attn_factor"), attention as f32);
            settings.allow("beta_fast", json!(32));
            settings.allow("beta_slow", json!(1));
            settings.allow("truncate", json!(true));
            settings.0.remove("finetuned");
        }
        Some("llama3") => {
            let (factor, original) =
                (settings.take("factor", None)?, settings.take(ORIGINAL, None)?);
            let low = settings.take("low_freq_factor", None)?;
            let high = settings.take("high_freq_factor", None)?;
            // A pair that turns often within the original context keeps its frequency, one that
            // turns rarely is slowed by the whole factor, and those between are blended.
            let divisors = (0..head / 2).map(|pair| {
                let turns = original / TAU * base.powf(-2.0 * f64::from(pair) / f64::from(head));
                let kept = ((turns - low) / (high - low)).clamp(0.0, 1.0);
                (1.0 / (kept + (1.0 - kept) / factor)) as f32
            });
            let shape = [head as usize / 2];
            plan.computed.push(Tensor::from_f32("rope_freqs.weight", &shape, divisors.collect()));
        }
        _ => return Err(format!("the RoPE scaling {kind} is unknown")),
    }
    match settings.0.iter().next() {
        Some((name, value)) => Err(format!("the RoPE setting `{name}: {value}` is unknown")),
        None => Ok(()),
    }
}
