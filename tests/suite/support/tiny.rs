//! Tiny models with seeded random weights, for the shapes and kinds that no small real model has.
//!
//! Each byte of a text is one token, whose id is the byte, and no BOS is added. Greedy decoding
//! never ends by itself, and what it says depends on all that the model can see.

use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};
use std::path::{Path, PathBuf};
use std::{fs, iter};
use tokenloom::TokenId;
use tokenloom::llama::gguf::{self, Metadata, Tensor};
use tokenloom::model::Quantization;

/// `<|im_end|>`.
pub const END: TokenId = 257;
pub const VOCABULARY: usize = 288;
/// Of every kind that has one.
pub const WINDOW: usize = 48;

const TEMPLATE: &str = "{% for m in messages %}<|im_start|>{{ m.role }}\n\
    {{ m.content }}<|im_end|>\n{% endfor %}\
    {% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Llama,
    /// Gemma 3: one layer with a window, and one without.
    SlidingWindow,
    /// Qwen2-VL, whose positions have several dimensions.
    Spatial,
    /// Qwen3-MoE: each token goes to three of eight experts.
    Experts,
    /// Mamba.
    Recurrent,
    /// LFM2: one layer of convolution, and one of attention. Its heads must add up to its width.
    Hybrid,
    /// Gemma 2, whose scores are capped. Its embedding is its output too, so it may end.
    Capped,
    /// gpt-oss, whose heads have sinks. One layer has a window, and each token takes both experts.
    Sinks,
    /// BLOOM, whose positions are ALiBi's. Its heads must add up to its width.
    Alibi,
    /// DeepSeek 2 as early files have it: keys are half as long again as values.
    LongKeys,
    /// DeepSeek 2 with latent attention: all heads share one key, which begins with their value.
    Latent,
}

/// For example `Tiny { quantization: "q4_k_m", ..Tiny::new(Kind::Llama) }.path()`.
#[derive(Clone, Copy, Debug)]
pub struct Tiny {
    pub kind: Kind,
    pub width: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    pub quantization: &'static str,
}

impl Tiny {
    pub fn new(kind: Kind) -> Tiny {
        Tiny { kind, width: 256, heads: 4, kv_heads: 2, head_size: 64, quantization: "q8_0" }
    }

    /// The GGUF file, written on first use.
    pub fn path(self) -> PathBuf {
        let key = blake3::hash(format!("{self:?}{}", include_str!("tiny.rs")).as_bytes()).to_hex();
        let folder = Path::new(env!("CARGO_TARGET_TMPDIR"));
        let path = folder.join(format!("tiny-{:?}-{}.gguf", self.kind, &key[..12]));
        if !path.exists() {
            let scratch = tempfile::tempdir_in(folder).unwrap();
            let (exact, quantized) = (scratch.path().join("exact"), scratch.path().join("done"));
            let (metadata, tensors) = self.contents();
            gguf::write(&exact, &metadata, tensors).unwrap();
            self.quantization.parse::<Quantization>().unwrap().apply(&exact, &quantized).unwrap();
            fs::rename(quantized, &path).unwrap();
        }
        path
    }

    /// The model before it is quantized.
    pub fn contents(self) -> (Metadata, Vec<Tensor<'static>>) {
        let architecture = match self.kind {
            Kind::Llama => "llama",
            Kind::SlidingWindow => "gemma3",
            Kind::Spatial => "qwen2vl",
            Kind::Experts => "qwen3moe",
            Kind::Recurrent => "mamba",
            Kind::Hybrid => "lfm2",
            Kind::Capped => "gemma2",
            Kind::Sinks => "gpt-oss",
            Kind::Alibi => "bloom",
            Kind::LongKeys | Kind::Latent => "deepseek2",
        };
        let mut model = Builder::new(architecture, vocabulary());
        model.set("attention.layer_norm_rms_epsilon", 1e-5_f32);
        model.sizes(&[
            ("context_length", 4096),
            ("block_count", 2),
            ("embedding_length", self.width),
        ]);

        // Gemma scales its embeddings up by the root of the width.
        let is_gemma = matches!(self.kind, Kind::SlidingWindow | Kind::Capped);
        let gain = if is_gemma { 1.0 } else { (self.width as f32).sqrt() };
        model.matrix("token_embd", VOCABULARY, self.width, gain / 2.0);
        let last_norm = if self.kind == Kind::Hybrid { "token_embd_norm" } else { "output_norm" };
        model.norm(last_norm, self.width);
        // Markers get a logit of 0, which some byte always beats.
        let mut output = model.noise(256 * self.width, 0.0, 3.0 * (3.0 / self.width as f32).sqrt());
        output.resize(VOCABULARY * self.width, 0.0);
        if self.kind != Kind::Capped {
            let shape = [VOCABULARY, self.width];
            model.tensors.push(Tensor::from_f32("output.weight", &shape, output));
        }

        for (index, layer) in ["blk.0", "blk.1"].into_iter().enumerate() {
            model.norm(&format!("{layer}.attn_norm"), self.width);
            match (self.kind, index) {
                (Kind::Recurrent, _) => self.state_space(&mut model, layer),
                (Kind::Hybrid, 0) => self.convolution(&mut model, layer),
                (Kind::LongKeys | Kind::Latent, _) => self.compressed_attention(&mut model, layer),
                (Kind::Alibi, _) => self.fused_attention(&mut model, layer),
                _ => self.attention(&mut model, layer),
            }
            if self.kind != Kind::Recurrent {
                self.feed_forward(&mut model, layer);
            }
        }
        if self.kind == Kind::Hybrid {
            model.set("attention.head_count_kv", vec![0, self.kv_heads as u32]);
        }
        if self.kind == Kind::Alibi {
            model.set("attention.layer_norm_epsilon", 1e-5_f32);
            model.norm("token_embd_norm", self.width);
            model.add_biases(|name| !["token_embd", "output"].contains(&name));
        } else if self.kind == Kind::Sinks {
            model.add_biases(|name| name.contains("ffn_") || name.ends_with("attn_output"));
        }
        (model.metadata, model.tensors)
    }

    fn attention(self, model: &mut Builder, layer: &str) {
        let Tiny { width, heads, kv_heads, head_size, .. } = self;
        model.sizes(&[
            ("attention.head_count", heads),
            ("attention.head_count_kv", kv_heads),
            ("attention.key_length", head_size),
            ("attention.value_length", head_size),
        ]);
        // Attention is sharp, since an even mean over random values would tell nothing of them.
        model.matrix(&format!("{layer}.attn_q"), heads * head_size, width, 2.5);
        model.matrix(&format!("{layer}.attn_k"), kv_heads * head_size, width, 1.0);
        model.matrix(&format!("{layer}.attn_v"), kv_heads * head_size, width, 1.0);
        model.matrix(&format!("{layer}.attn_output"), width, heads * head_size, 2.0);
        if self.kind == Kind::Spatial {
            model.set("rope.dimension_sections", vec![8, 12, 12, 0]);
        } else if !matches!(self.kind, Kind::Llama | Kind::Capped | Kind::Sinks) {
            model.tensor(&format!("{layer}.attn_q_norm.weight"), &[head_size], 2.5, 0.2);
            model.norm(&format!("{layer}.attn_k_norm"), head_size);
        }
        if matches!(self.kind, Kind::SlidingWindow | Kind::Capped | Kind::Sinks) {
            model.sizes(&[
                ("attention.sliding_window", WINDOW),
                ("attention.sliding_window_pattern", 2),
            ]);
            model.norm(&format!("{layer}.post_attention_norm"), width);
        }
        if matches!(self.kind, Kind::SlidingWindow | Kind::Capped) {
            model.norm(&format!("{layer}.post_ffw_norm"), width);
        }
        // Both are where the scores are, so that they matter.
        if self.kind == Kind::Capped {
            model.set("attn_logit_softcapping", 5.0_f32);
        } else if self.kind == Kind::Sinks {
            model.tensor(&format!("{layer}.attn_sinks.weight"), &[heads], 6.0, 3.0);
        }
    }

    fn fused_attention(self, model: &mut Builder, layer: &str) {
        model.sizes(&[("attention.head_count", self.heads)]);
        model.matrix(&format!("{layer}.attn_qkv"), 3 * self.width, self.width, 1.5);
        model.matrix(&format!("{layer}.attn_output"), self.width, self.width, 2.0);
    }

    fn compressed_attention(self, model: &mut Builder, layer: &str) {
        let Tiny { width, heads, head_size: size, .. } = self;
        let (rotary, rank, is_latent) = (size / 2, 2 * size, self.kind == Kind::Latent);
        let (kv_heads, stored) = if is_latent { (1, rank) } else { (heads, size) };
        model.sizes(&[
            ("attention.head_count", heads),
            ("attention.head_count_kv", kv_heads),
            ("attention.key_length", stored + rotary),
            ("attention.value_length", stored),
            ("attention.q_lora_rank", 0),
            ("attention.kv_lora_rank", rank),
            ("rope.dimension_count", rotary),
            ("leading_dense_block_count", 2),
            ("expert_feed_forward_length", width),
            ("expert_shared_count", 0),
        ]);
        model.matrix(&format!("{layer}.attn_q"), heads * (size + rotary), width, 2.5);
        model.matrix(&format!("{layer}.attn_kv_a_mqa"), rank + rotary, width, 1.0);
        model.norm(&format!("{layer}.attn_kv_a_norm"), rank);
        if is_latent {
            model.sizes(&[
                ("attention.key_length_mla", size + rotary),
                ("attention.value_length_mla", size),
            ]);
            let spread = (3.0 / rank as f32).sqrt();
            model.tensor(&format!("{layer}.attn_k_b.weight"), &[heads, rank, size], 0.0, spread);
            model.tensor(&format!("{layer}.attn_v_b.weight"), &[heads, size, rank], 0.0, spread);
        } else {
            model.matrix(&format!("{layer}.attn_kv_b"), heads * 2 * size, rank, 1.0);
        }
        model.matrix(&format!("{layer}.attn_output"), width, heads * size, 2.0);
    }

    fn feed_forward(self, model: &mut Builder, layer: &str) {
        let (width, inner) = (self.width, 2 * self.width);
        model.sizes(&[("feed_forward_length", inner)]);
        // gpt-oss has it under another name.
        if self.kind != Kind::Sinks {
            model.norm(&format!("{layer}.ffn_norm"), width);
        }
        match self.kind {
            Kind::Experts => return model.experts(layer, width, (3, 8)),
            Kind::Sinks => return model.experts(layer, width, (2, 2)),
            Kind::Alibi => {}
            _ => model.matrix(&format!("{layer}.ffn_gate"), inner, width, 1.0),
        }
        model.matrix(&format!("{layer}.ffn_up"), inner, width, 1.0);
        model.matrix(&format!("{layer}.ffn_down"), width, inner, 1.0);
    }

    fn convolution(self, model: &mut Builder, layer: &str) {
        let (width, taps) = (self.width, 3);
        model.sizes(&[("shortconv.l_cache", taps)]);
        model.matrix(&format!("{layer}.shortconv.conv"), width, taps, 1.0);
        model.matrix(&format!("{layer}.shortconv.in_proj"), 3 * width, width, 1.0);
        model.matrix(&format!("{layer}.shortconv.out_proj"), width, width, 1.0);
    }

    fn state_space(self, model: &mut Builder, layer: &str) {
        let (width, inner, taps, state, rank) = (self.width, 2 * self.width, 4, 16, 32);
        model.sizes(&[
            ("ssm.conv_kernel", taps),
            ("ssm.inner_size", inner),
            ("ssm.state_size", state),
            ("ssm.time_step_rank", rank),
        ]);
        model.matrix(&format!("{layer}.ssm_in"), 2 * inner, width, 1.0);
        model.matrix(&format!("{layer}.ssm_conv1d"), inner, taps, 1.0);
        model.tensor(&format!("{layer}.ssm_conv1d.bias"), &[inner], 0.0, 0.1);
        model.matrix(&format!("{layer}.ssm_x"), rank + 2 * state, inner, 1.0);
        model.matrix(&format!("{layer}.ssm_dt"), inner, rank, 1.0);
        model.tensor(&format!("{layer}.ssm_dt.bias"), &[inner], -1.0, 0.5);
        // The state fades over some hundreds of tokens.
        model.tensor(&format!("{layer}.ssm_a"), &[inner, state], -0.01, 0.009);
        model.tensor(&format!("{layer}.ssm_d"), &[inner], 1.0, 0.2);
        model.matrix(&format!("{layer}.ssm_out"), width, inner, 1.0);
    }
}

pub(super) struct Builder {
    architecture: &'static str,
    pub metadata: Metadata,
    pub tensors: Vec<Tensor<'static>>,
    random: ChaCha8Rng,
}

impl Builder {
    pub fn new(architecture: &'static str, mut metadata: Metadata) -> Builder {
        metadata.set("general.architecture", architecture);
        Builder {
            architecture,
            metadata,
            tensors: Vec::new(),
            random: ChaCha8Rng::seed_from_u64(0),
        }
    }

    pub fn set(&mut self, key: &str, value: impl gguf::Value) {
        self.metadata.set(format!("{}.{key}", self.architecture), value);
    }

    pub fn sizes(&mut self, sizes: &[(&str, usize)]) {
        sizes.iter().for_each(|&(key, size)| self.set(key, size as u32));
    }

    fn noise(&mut self, count: usize, mean: f32, spread: f32) -> Vec<f32> {
        (0..count).map(|_| mean + self.random.random_range(-spread..spread)).collect()
    }

    pub fn tensor(&mut self, name: &str, shape: &[usize], mean: f32, spread: f32) {
        let values = self.noise(shape.iter().product(), mean, spread);
        self.tensors.push(Tensor::from_f32(name, shape, values));
    }

    /// A matrix whose outputs are `gain` times as large as its inputs.
    pub fn matrix(&mut self, name: &str, rows: usize, columns: usize, gain: f32) {
        let spread = gain * (3.0 / columns as f32).sqrt();
        self.tensor(&format!("{name}.weight"), &[rows, columns], 0.0, spread);
    }

    /// Each is as wide within as the model.
    fn experts(&mut self, layer: &str, width: usize, (used, count): (usize, usize)) {
        self.sizes(&[
            ("expert_count", count),
            ("expert_used_count", used),
            ("expert_feed_forward_length", width),
        ]);
        // The last one chosen counts for little, so a near tie for its place changes little.
        self.matrix(&format!("{layer}.ffn_gate_inp"), count, width, 4.0);
        for part in ["gate", "up", "down"] {
            let (name, spread) = (format!("{layer}.ffn_{part}_exps.weight"), 3.0 / width as f32);
            self.tensor(&name, &[count, width, width], 0.0, spread.sqrt());
        }
    }

    /// Gives a bias to each of the weights so far whose name is `wanted`.
    fn add_biases(&mut self, wanted: impl Fn(&str) -> bool) {
        let bias = |Tensor { name, shape, .. }: &Tensor| {
            let name = name.strip_suffix(".weight").filter(|name| wanted(name))?;
            Some((format!("{name}.bias"), shape[..(shape.len() - 1).max(1)].to_vec()))
        };
        for (name, shape) in Vec::from_iter(self.tensors.iter().filter_map(bias)) {
            self.tensor(&name, &shape, 0.0, 0.1);
        }
    }

    pub fn norm(&mut self, name: &str, size: usize) {
        self.tensor(&format!("{name}.weight"), &[size], 1.0, 0.2);
    }
}

/// How byte-level tokenizers spell the 256 bytes.
pub fn byte_tokens() -> impl Iterator<Item = String> {
    let mut stand_ins = '\u{100}'..;
    (0..=255_u8).map(move |byte| match byte {
        33..=126 | 161..=172 | 174.. => char::from(byte).to_string(),
        _ => stand_ins.next().unwrap().to_string(),
    })
}

fn vocabulary() -> Metadata {
    let markers = ["<|im_start|>", "<|im_end|>"].map(String::from);
    let spare = (0..).map(|number| format!("<|spare_{number}|>"));
    let tokens = Vec::from_iter(byte_tokens().chain(markers).chain(spare).take(VOCABULARY));
    let (normal, control) = (1, 3);
    let kinds = iter::repeat_n(normal, 256).chain(iter::repeat(control)).take(VOCABULARY);

    let mut metadata = Metadata::default();
    metadata.set("tokenizer.ggml.model", "gpt2");
    metadata.set("tokenizer.ggml.pre", "gpt-2");
    metadata.set("tokenizer.ggml.tokens", Vec::from_iter(tokens.iter().map(String::as_str)));
    metadata.set("tokenizer.ggml.token_type", Vec::<i32>::from_iter(kinds));
    metadata.set("tokenizer.ggml.merges", Vec::<&str>::new());
    metadata.set("tokenizer.ggml.bos_token_id", END - 1);
    metadata.set("tokenizer.ggml.eos_token_id", END);
    metadata.set("tokenizer.chat_template", TEMPLATE);
    metadata
}
