//! The Llama family: its settings, and the table of its tensors.

use super::plan::{Plan, Refusal, check_activation, check_layers, parse};
use super::rope;
use super::weights::Rule;
use crate::model::repository::Repository;
use serde::Deserialize;
use serde_json::Value;
use std::num::NonZeroU32;

#[derive(Deserialize)]
struct Config {
    vocab_size: NonZeroU32,
    hidden_size: NonZeroU32,
    intermediate_size: NonZeroU32,
    num_hidden_layers: NonZeroU32,
    num_attention_heads: NonZeroU32,
    num_key_value_heads: Option<NonZeroU32>,
    head_dim: Option<NonZeroU32>,
    max_position_embeddings: NonZeroU32,
    sliding_window: Option<NonZeroU32>,
    rms_norm_eps: f32,
    hidden_act: Option<String>,
    #[serde(default)]
    tie_word_embeddings: bool,
}

pub(super) fn plan(_: &Repository, json: &Value) -> Result<Plan, Refusal> {
    decoder(json, "model")
}

/// A Llama whose tensors, but for the output matrix, are in the module `root`.
pub(super) fn decoder(json: &Value, root: &str) -> Result<Plan, Refusal> {
    let config: Config = parse(json)?;
    let (vocabulary, width) = (config.vocab_size.get(), config.hidden_size.get());
    let (layers, inner) = (config.num_hidden_layers.get(), config.intermediate_size.get());
    let heads = config.num_attention_heads.get();
    let kv_heads = config.num_key_value_heads.map_or(heads, u32::from);
    let head = config.head_dim.map_or(width / heads, u32::from);
    check_activation(config.hidden_act.as_deref(), &["silu"])?;
    check_layers(layers)?;
    if !heads.is_multiple_of(kv_heads) || head == 0 || !head.is_multiple_of(2) {
        let heads = format!("{heads} heads of size {head} over {kv_heads} KV heads");
        return Err(format!("llama.cpp cannot run {heads}").into());
    }
    // llama.cpp's Llama has no sliding window, so it is exact only within one.
    let trained = config.max_position_embeddings;
    let context = config.sliding_window.map_or(trained, |window| window.min(trained));

    let mut plan = Plan::new(
        "llama",
        &[
            ("vocab_size", vocabulary),
            ("context_length", context.get()),
            ("embedding_length", width),
            ("feed_forward_length", inner),
            ("block_count", layers),
            ("attention.head_count", heads),
            ("attention.head_count_kv", kv_heads),
            ("attention.key_length", head),
            ("attention.value_length", head),
            ("rope.dimension_count", head),
        ],
    );
    plan.vocabulary_size = Some(vocabulary as usize);
    plan.metadata.set("llama.attention.layer_norm_rms_epsilon", config.rms_norm_eps);
    rope::describe(json, "llama", head, &mut plan)?;

    let [vocabulary, width, inner, head] = [vocabulary, width, inner, head].map(|n| n as usize);
    let (queries, keys) = (heads as usize * head, kv_heads as usize * head);
    plan.rules.push(Rule::new(&format!("{root}.embed_tokens"), "token_embd", &[vocabulary, width]));
    plan.rules.push(Rule::new(&format!("{root}.norm"), "output_norm", &[width]));
    plan.unused.push("rotary_emb.inv_freq");
    if config.tie_word_embeddings {
        plan.unused.push("lm_head.weight");
    } else {
        plan.rules.push(Rule::new("lm_head", "output", &[vocabulary, width]));
    }
    for layer in 0..layers {
        let rule = Rule::within(format!("{root}.layers.{layer}"), format!("blk.{layer}"));
        plan.rules.extend([
            rule("input_layernorm", "attn_norm", &[width]),
            rule("self_attn.q_proj", "attn_q", &[queries, width]).rotary(head),
            rule("self_attn.k_proj", "attn_k", &[keys, width]).rotary(head),
            rule("self_attn.v_proj", "attn_v", &[keys, width]),
            rule("self_attn.o_proj", "attn_output", &[width, queries]),
            rule("post_attention_layernorm", "ffn_norm", &[width]),
            rule("mlp.gate_proj", "ffn_gate", &[inner, width]),
            rule("mlp.up_proj", "ffn_up", &[inner, width]),
            rule("mlp.down_proj", "ffn_down", &[width, inner]),
        ]);
    }
    Ok(plan)
}
