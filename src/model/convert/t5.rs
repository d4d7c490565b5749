//! T5, plain and gated: its settings, and the table of its tensors.

use super::plan::{Plan, Refusal, check_activation, check_layers, parse};
use super::weights::Rule;
use crate::model::repository::Repository;
use serde::Deserialize;
use serde_json::Value;
use std::num::NonZeroU32;

/// Where relative positions stop being told apart. llama.cpp has no setting for it.
const MAX_DISTANCE: u32 = 128;

#[derive(Deserialize)]
struct Config {
    vocab_size: NonZeroU32,
    d_model: NonZeroU32,
    d_ff: NonZeroU32,
    d_kv: NonZeroU32,
    num_heads: NonZeroU32,
    num_layers: NonZeroU32,
    num_decoder_layers: Option<NonZeroU32>,
    n_positions: Option<NonZeroU32>,
    relative_attention_num_buckets: NonZeroU32,
    relative_attention_max_distance: Option<u32>,
    layer_norm_epsilon: f32,
    feed_forward_proj: Option<String>,
    #[serde(default)]
    decoder_start_token_id: u32,
    tie_word_embeddings: Option<bool>,
    scale_decoder_outputs: Option<bool>,
}

pub(super) fn plan(_: &Repository, json: &Value) -> Result<Plan, Refusal> {
    let config: Config = parse(json)?;
    let sizes = [
        config.vocab_size,
        config.d_model,
        config.d_ff,
        config.num_heads,
        config.d_kv,
        config.relative_attention_num_buckets,
    ];
    let sizes @ [vocabulary, width, inner, heads, head, buckets] = sizes.map(u32::from);
    let encoder_layers = config.num_layers.get();
    let decoder_layers = config.num_decoder_layers.map_or(encoder_layers, u32::from);
    let activation = config.feed_forward_proj.as_deref();
    check_activation(activation, &["relu", "gated-gelu"])?;
    check_layers(encoder_layers)?;
    // llama.cpp sizes the decoder's KV cache by the encoder's layers.
    if decoder_layers > encoder_layers {
        return Err("llama.cpp cannot run a decoder that is deeper than its encoder".into());
    }
    if config.relative_attention_max_distance.is_some_and(|distance| distance != MAX_DISTANCE) {
        return Err(format!("llama.cpp needs a relative distance of {MAX_DISTANCE}").into());
    }

    let mut plan = Plan::new(
        "t5",
        &[
            ("context_length", config.n_positions.map_or(512, u32::from)),
            ("embedding_length", width),
            ("feed_forward_length", inner),
            ("block_count", encoder_layers),
            ("decoder_block_count", decoder_layers),
            ("decoder_start_token_id", config.decoder_start_token_id),
            ("attention.head_count", heads),
            ("attention.key_length", head),
            ("attention.value_length", head),
            ("attention.relative_buckets_count", buckets),
        ],
    );
    plan.vocabulary_size = Some(vocabulary as usize);
    plan.metadata.set("t5.attention.layer_norm_rms_epsilon", config.layer_norm_epsilon);

    let [vocabulary, width, inner, heads, head, buckets] = sizes.map(|n| n as usize);
    let tied = config.tie_word_embeddings.unwrap_or(true);
    // llama.cpp leaves this factor out, and would sample as if at a far lower temperature.
    let scaled = config.scale_decoder_outputs.unwrap_or(tied);
    let factor = if scaled { (width as f32).sqrt().recip() } else { 1.0 };
    plan.rules.extend([
        Rule::new("shared", "token_embd", &[vocabulary, width])
            .or("encoder.embed_tokens")
            .or("decoder.embed_tokens"),
        Rule::new("encoder.final_layer_norm", "enc.output_norm", &[width]),
        Rule::new("decoder.final_layer_norm", "dec.output_norm", &[width]).times(factor),
        Rule::new("lm_head", "output", &[vocabulary, width]).optional_if(tied),
    ]);
    plan.unused.extend(["embed_tokens.", "EncDecAttention.relative_attention_bias."]);

    let own = [("SelfAttention", "attn")];
    let both = [own[0], ("EncDecAttention", "cross_attn")];
    for (from, to, layers, attentions) in
        [("encoder", "enc", encoder_layers, &own[..]), ("decoder", "dec", decoder_layers, &both)]
    {
        let part = |layer, index| {
            Rule::within(format!("{from}.block.{layer}.layer.{index}"), format!("{to}.blk.{layer}"))
        };
        // The first layer's serves them all.
        let bias = "SelfAttention.relative_attention_bias";
        plan.rules.push(part(0, 0)(bias, "attn_rel_b", &[buckets, heads]).in_f32());
        for layer in 0..layers {
            for (index, (from, to)) in attentions.iter().enumerate() {
                let rule = part(layer, index);
                plan.rules.push(rule("layer_norm", &format!("{to}_norm"), &[width]));
                for name in ["q", "k", "v", "o"] {
                    let all = heads * head;
                    let shape = if name == "o" { [width, all] } else { [all, width] };
                    plan.rules.push(rule(
                        &format!("{from}.{name}"),
                        &format!("{to}_{name}"),
                        &shape,
                    ));
                }
            }
            let rule = part(layer, attentions.len());
            plan.rules.push(rule("layer_norm", "ffn_norm", &[width]));
            plan.rules.push(rule("DenseReluDense.wo", "ffn_down", &[width, inner]));
            if activation == Some("gated-gelu") {
                plan.rules.push(rule("DenseReluDense.wi_0", "ffn_gate", &[inner, width]));
                plan.rules.push(rule("DenseReluDense.wi_1", "ffn_up", &[inner, width]));
            } else {
                plan.rules.push(rule("DenseReluDense.wi", "ffn_up", &[inner, width]));
            }
        }
    }
    Ok(plan)
}
