//! SentencePiece's Unigram model, as in T5.

use super::{Kind, Tokens, check_steps, steps};
use crate::llama::gguf::Metadata;
use crate::model::convert::plan::Refusal;
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;
use serde_json::Value;

pub(super) fn describe(
    json: &Value,
    tokens: &mut Tokens,
    metadata: &mut Metadata,
) -> Result<(), Refusal> {
    check_steps(json, "normalizer", &["Precompiled", "Replace", "Strip"])?;
    check_steps(json, "pre_tokenizer", &["WhitespaceSplit", "Metaspace"])?;
    let model = &json["model"];
    if model["byte_fallback"] == true {
        return Err("a Unigram tokenizer with byte fallback is unknown".into());
    }
    let unknown = model["unk_id"].as_u64().and_then(|id| Some((id, tokens.get_mut(id as usize)?)));
    let (id, (_, kind)) = unknown.ok_or("the tokenizer has no token for what it cannot spell")?;
    *kind = Kind::Unknown;
    let pieces = Vec::<(&str, f32)>::deserialize(&model["vocab"])?;
    let mut scores = Vec::from_iter(pieces.iter().map(|&(_, score)| score));
    scores.resize(tokens.len(), -10_000.0);
    metadata.set("tokenizer.ggml.model", "t5");
    metadata.set("tokenizer.ggml.scores", scores);
    metadata.set("tokenizer.ggml.unknown_token_id", id as u32);

    let mut merges_spaces = false;
    for step in steps(json, "normalizer").iter().chain(steps(json, "pre_tokenizer")) {
        merges_spaces |= step["type"] == "WhitespaceSplit" || step["pattern"]["Regex"] == " {2,}";
        // SentencePiece's table of replacements, which is nearly NFKC.
        if let Some(table) = step["precompiled_charsmap"].as_str() {
            metadata.set("tokenizer.ggml.precompiled_charsmap", BASE64_STANDARD.decode(table)?);
        }
    }
    metadata.set("tokenizer.ggml.remove_extra_whitespaces", merges_spaces);
    Ok(())
}
