//! WordPiece, as in BERT.

use super::{Kind, Tokens, check_steps};
use crate::llama::gguf::Metadata;
use crate::model::convert::plan::Refusal;
use crate::model::tokenizer::respell_wordpiece;
use serde_json::Value;

pub(super) fn describe(
    json: &Value,
    tokens: &mut Tokens,
    metadata: &mut Metadata,
) -> Result<(), Refusal> {
    check_steps(json, "normalizer", &["BertNormalizer"])?;
    check_steps(json, "pre_tokenizer", &["BertPreTokenizer"])?;
    let unknown = tokens.iter().position(|(text, _)| json["model"]["unk_token"] == *text);
    let unknown = unknown.ok_or("the tokenizer has no token for what it cannot spell")?;
    for (text, _) in tokens.iter_mut().filter(|(_, kind)| matches!(kind, Kind::Normal)) {
        *text = respell_wordpiece(text);
    }
    let lowercase = json["normalizer"]["lowercase"] == true;
    let strip_accents = json["normalizer"]["strip_accents"].as_bool().unwrap_or(lowercase);
    metadata.set("tokenizer.ggml.model", "bert");
    metadata.set("tokenizer.ggml.unknown_token_id", unknown as u32);
    metadata.set("tokenizer.ggml.normalizer.lowercase", lowercase);
    metadata.set("tokenizer.ggml.normalizer.strip_accents", strip_accents);
    Ok(())
}
