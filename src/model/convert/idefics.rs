//! Idefics3, as in SmolVLM: a Llama for the text, and SigLIP with one matrix as its projector.

use super::llama;
use super::plan::{Plan, Refusal, check_activation, check_layers, parse};
use super::weights::Rule;
use crate::model::repository::Repository;
use serde::Deserialize;
use serde_json::Value;
use std::num::{NonZeroU8, NonZeroU32};

const CHANNELS: usize = 3;

#[derive(Deserialize)]
struct Config {
    /// A token stands for a square of patches with this side.
    scale_factor: NonZeroU8,
    text_config: Text,
    vision_config: Vision,
}

#[derive(Deserialize)]
struct Text {
    hidden_size: NonZeroU32,
}

#[derive(Deserialize)]
struct Vision {
    image_size: NonZeroU32,
    patch_size: NonZeroU32,
    hidden_size: NonZeroU32,
    intermediate_size: NonZeroU32,
    num_hidden_layers: NonZeroU32,
    num_attention_heads: NonZeroU32,
    layer_norm_eps: Option<f32>,
    hidden_act: Option<String>,
}

#[derive(Deserialize)]
struct Preprocessor {
    image_mean: [f32; CHANNELS],
    image_std: [f32; CHANNELS],
    size: Size,
}

#[derive(Deserialize)]
struct Size {
    longest_edge: NonZeroU32,
}

pub(super) fn text(_: &Repository, json: &Value) -> Result<Plan, Refusal> {
    let mut plan = llama::decoder(&json["text_config"], "model.text_model")?;
    plan.unused.extend(["model.vision_model.", "model.connector."]);
    Ok(plan)
}

pub(super) fn projector(repository: &Repository, json: &Value) -> Result<Plan, Refusal> {
    let Config { scale_factor, text_config, vision_config: vision } = parse(json)?;
    // Transformers 5 keeps these settings inside the processor's.
    let preprocessor = match repository.settings("processor_config.json")?.get("image_processor") {
        Some(settings) => Preprocessor::deserialize(settings)?,
        None => repository.json("preprocessor_config.json")?,
    };
    let (layers, heads) = (vision.num_hidden_layers.get(), vision.num_attention_heads.get());
    let sizes = [
        vision.image_size,
        vision.patch_size,
        vision.hidden_size,
        vision.intermediate_size,
        text_config.hidden_size,
        scale_factor.into(),
    ];
    let sizes @ [image, patch, width, inner, text_width, scale] = sizes.map(u32::from);
    check_activation(vision.hidden_act.as_deref(), &["gelu_pytorch_tanh"])?;
    check_layers(layers)?;

    let mut plan = Plan::new(
        "clip",
        &[
            ("vision.image_size", image),
            ("vision.preproc_image_size", preprocessor.size.longest_edge.get()),
            ("vision.patch_size", patch),
            ("vision.embedding_length", width),
            ("vision.feed_forward_length", inner),
            ("vision.block_count", layers),
            ("vision.attention.head_count", heads),
            ("vision.projection_dim", text_width),
            ("vision.projector.scale_factor", scale),
        ],
    );
    let epsilon = vision.layer_norm_eps.unwrap_or(1e-6);
    plan.metadata.set("general.type", "mmproj");
    plan.metadata.set("clip.projector_type", "idefics3");
    plan.metadata.set("clip.has_vision_encoder", true);
    plan.metadata.set("clip.use_gelu", true);
    plan.metadata.set("clip.vision.attention.layer_norm_epsilon", epsilon);
    plan.metadata.set("clip.vision.image_mean", preprocessor.image_mean.to_vec());
    plan.metadata.set("clip.vision.image_std", preprocessor.image_std.to_vec());

    let [image, patch, width, inner, text_width, scale] = sizes.map(|n| n as usize);
    let (patches, merged) = ((image / patch).pow(2), width * scale * scale);
    let rule = Rule::within("model.vision_model".into(), "v".into());
    plan.rules.extend([
        rule("embeddings.patch_embedding", "patch_embd", &[width, CHANNELS, patch, patch]).in_f32(),
        rule("embeddings.position_embedding", "position_embd", &[patches, width]).in_f32(),
        rule("post_layernorm", "post_ln", &[width]),
        Rule::new("model.connector.modality_projection.proj", "mm.model.fc", &[text_width, merged]),
    ]);
    plan.unused.extend(["model.text_model.", "lm_head."]);
    for layer in 0..layers {
        let from = format!("model.vision_model.encoder.layers.{layer}");
        let rule = Rule::within(from, format!("v.blk.{layer}"));
        plan.rules.extend([
            rule("layer_norm1", "ln1", &[width]),
            rule("self_attn.q_proj", "attn_q", &[width, width]),
            rule("self_attn.k_proj", "attn_k", &[width, width]),
            rule("self_attn.v_proj", "attn_v", &[width, width]),
            rule("self_attn.out_proj", "attn_out", &[width, width]),
            rule("layer_norm2", "ln2", &[width]),
            rule("mlp.fc1", "ffn_up", &[inner, width]),
            rule("mlp.fc2", "ffn_down", &[width, inner]),
        ]);
    }
    Ok(plan)
}
