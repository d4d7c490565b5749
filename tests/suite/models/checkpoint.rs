//! A tiny Llama model as `transformers` saves it: two shards, with biases and untied embeddings.

use crate::support::tiny::byte_tokens;
use half::{bf16, f16};
use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Map, Value, json};
use std::fs;
use std::path::PathBuf;
use tempfile::TempDir;
use tokenloom::model::{Error, Source};

pub struct Checkpoint {
    pub config: Value,
    pub tokenizer: Value,
    /// `tokenizer_config.json`.
    pub settings: Value,
    pub dtype: Dtype,
}

impl Checkpoint {
    pub fn new() -> Checkpoint {
        let config = json!({
            "architectures": ["LlamaForCausalLM"], "model_type": "llama", "vocab_size": 288,
            "hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2, "head_dim": 32,
            "num_attention_heads": 4, "num_key_value_heads": 2, "attention_bias": true,
            "max_position_embeddings": 256, "rms_norm_eps": 1e-5,
        });
        let tokenizer = json!({
            "pre_tokenizer": {
                "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true,
            },
            "model": { "type": "BPE" },
        });
        let templates = json!([{ "name": "default", "template": "{{ older }}" }]);
        let settings = json!({ "eos_token": "<done>", "chat_template": templates });
        let mut checkpoint = Checkpoint { config, tokenizer, settings, dtype: Dtype::BF16 };
        let tokens = byte_tokens().chain(["<stop>", "<done>", "<over>", "is"].map(String::from));
        checkpoint.set_tokens(tokens, json!(["i s"]));
        checkpoint
    }

    pub fn set_tokens(&mut self, tokens: impl Iterator<Item = String>, merges: Value) {
        self.tokenizer["model"]["vocab"] = tokens.zip(0..).collect();
        self.tokenizer["model"]["merges"] = merges;
    }

    pub fn write(&self) -> TempDir {
        let folder = tempfile::tempdir().unwrap();
        let mut index = Map::new();
        for (number, tensors) in (1..).zip(self.tensors().chunks(16)) {
            let shard = format!("model-{number}.safetensors");
            index.extend(tensors.iter().map(|(name, ..)| (name.clone(), json!(shard))));
            let views = tensors.iter().map(|(name, shape, bytes)| {
                (name, TensorView::new(self.dtype, shape.clone(), bytes).unwrap())
            });
            safetensors::serialize_to_file(views, None, &folder.path().join(shard)).unwrap();
        }
        for (name, contents) in [
            ("model.safetensors.index.json", &json!({ "metadata": {}, "weight_map": index })),
            ("config.json", &self.config),
            ("tokenizer.json", &self.tokenizer),
            ("tokenizer_config.json", &self.settings),
        ] {
            fs::write(folder.path().join(name), contents.to_string()).unwrap();
        }
        folder
    }

    /// Converts a folder into a file inside it.
    pub fn convert(folder: &TempDir, quantization: &str) -> Result<PathBuf, Error> {
        let source =
            Source { quantize: Some(quantization.parse().unwrap()), ..super::by_id(folder) };
        let out = folder.path().join("out.gguf");
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        runtime.block_on(source.convert(&out)).map(|()| out)
    }

    fn tensors(&self) -> Vec<(String, Vec<usize>, Vec<u8>)> {
        let mut shapes = vec![
            ("model.embed_tokens.weight".to_owned(), vec![288, 256]),
            ("lm_head.weight".to_owned(), vec![288, 256]),
            ("model.norm.weight".to_owned(), vec![256]),
        ];
        for layer in 0..2 {
            let mut add =
                |name, shape| shapes.push((format!("model.layers.{layer}.{name}"), shape));
            for (name, rows, columns) in
                [("q", 128, 256), ("k", 64, 256), ("v", 64, 256), ("o", 256, 128)]
            {
                add(format!("self_attn.{name}_proj.weight"), vec![rows, columns]);
                add(format!("self_attn.{name}_proj.bias"), vec![rows]);
            }
            for name in ["gate", "up", "down"] {
                add(format!("mlp.{name}_proj.weight"), vec![256, 256]);
            }
            for name in ["input", "post_attention"] {
                add(format!("{name}_layernorm.weight"), vec![256]);
            }
        }

        let mut random = ChaCha8Rng::seed_from_u64(0);
        let fill = |(name, shape): (String, Vec<usize>)| {
            let step = if shape.len() == 1 { 1.0 / 32.0 } else { 1.0 / 512.0 };
            // Every format holds these values exactly.
            let values =
                (0..shape.iter().product()).map(|_| random.random_range(-64..=64) as f32 * step);
            let bytes = values.flat_map(|value| match self.dtype {
                Dtype::F16 => f16::from_f32(value).to_le_bytes().to_vec(),
                Dtype::BF16 => bf16::from_f32(value).to_le_bytes().to_vec(),
                _ => value.to_le_bytes().to_vec(),
            });
            (name, shape.clone(), bytes.collect())
        };
        shapes.into_iter().map(fill).collect()
    }
}
