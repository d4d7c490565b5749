//! What a GGUF file says of itself. No weight is read.

use super::{Error, Quantization, file};
use crate::llama::gguf::TensorInfo;
use serde::Serialize;
use serde_json::{Map, Value};
use std::collections::BTreeMap;
use std::path::Path;

/// The metadata that people look for first: a name, and the keys that may hold it. A `*` stands for
/// the architecture.
const HEADLINES: &[(&str, &[&str])] = &[
    ("name", &["general.name"]),
    ("kind", &["general.type"]),
    ("architecture", &["general.architecture"]),
    ("context_length", &["*.context_length"]),
    ("layers", &["*.block_count", "*.vision.block_count"]),
    ("width", &["*.embedding_length", "*.vision.embedding_length"]),
    ("heads", &["*.attention.head_count", "*.vision.attention.head_count"]),
    ("kv_heads", &["*.attention.head_count_kv"]),
    ("experts", &["*.expert_count"]),
    ("tokenizer", &["tokenizer.ggml.model"]),
];

/// The facts of a model, a projector or an adapter.
#[derive(Clone, Debug, Serialize)]
pub struct Facts {
    /// The most asked-for facts, under names that are the same for all architectures.
    pub summary: Map<String, Value>,
    pub metadata: Map<String, Value>,
    /// Of all parts of a split file.
    pub tensors: Vec<TensorInfo>,
}

impl Facts {
    /// Reads the header of a file, or those of all parts of the split file that it belongs to.
    pub fn read(path: &Path) -> Result<Facts, Error> {
        let parts = file::read_parts(path)?;
        let metadata = Map::from_iter(parts[0].1.metadata());
        let tensors = Vec::from_iter(parts.iter().flat_map(|(_, header)| header.tensors()));
        let mut summary = Map::from_iter(headlines(&metadata));
        let weights = weights(&tensors).into_iter().chain([("parts", parts.len().into())]);
        summary.extend(weights.map(|(name, value)| (name.to_owned(), value)));
        Ok(Facts { summary, metadata, tensors })
    }
}

fn headlines(metadata: &Map<String, Value>) -> impl Iterator<Item = (String, Value)> {
    let architecture = metadata.get("general.architecture").and_then(Value::as_str).unwrap_or("");
    let find = move |key: &&str| metadata.get(&key.replace('*', architecture));
    let stated =
        HEADLINES.iter().map(move |&(name, keys)| (name, keys.iter().find_map(find).cloned()));

    let tokens = find(&"tokenizer.ggml.tokens").and_then(Value::as_array);
    let has_template = tokens.map(|_| metadata.contains_key("tokenizer.chat_template"));
    let file_type = find(&"general.file_type").and_then(Value::as_u64);
    let derived = [
        ("vocabulary", tokens.map(|tokens| tokens.len().into())),
        ("chat_template", has_template.map(Value::from)),
        ("type", file_type.and_then(Quantization::numbered).map(|known| known.to_string().into())),
    ];
    stated.chain(derived).filter_map(|(name, value)| Some((name.to_owned(), value?)))
}

fn weights(tensors: &[TensorInfo]) -> [(&'static str, Value); 4] {
    let (mut parameters, mut bytes, mut types) = (0_u64, 0, BTreeMap::<&str, u64>::new());
    for tensor in tensors {
        // An empty tensor may have any other sizes.
        parameters += tensor.shape.iter().fold(1_u64, |all, &size| all.saturating_mul(size));
        bytes += tensor.bytes;
        *types.entry(&tensor.kind).or_default() += 1;
    }
    let bits = (bytes as f64 * 800.0 / parameters.max(1) as f64).round() / 100.0;
    [
        ("parameters", parameters.into()),
        ("weight_bytes", bytes.into()),
        ("bits_per_weight", bits.into()),
        ("tensors", Value::from_iter(types)),
    ]
}
