//! Byte-pair encoding, on bytes as in GPT-2 or on characters as in SentencePiece.

use super::{Kind, Tokens, check_steps, steps};
use crate::llama::gguf::Metadata;
use crate::model::convert::plan::Refusal;
use serde::Deserialize;
use serde_json::Value;
use std::collections::HashMap;

const GPT2: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
const LLAMA3: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const QWEN2: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const TEKKEN: &str = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const DIGIT: &str = r"\p{N}";

/// llama.cpp's name for a byte-level tokenizer, the patterns that split its text, and whether a
/// word that is a token skips the merges.
const PRE_TOKENIZERS: &[(&str, &[&str], bool)] = &[
    ("gpt-2", &[GPT2], false),
    ("smollm", &[DIGIT, GPT2], false),
    ("llama-bpe", &[LLAMA3], true),
    ("smaug-bpe", &[LLAMA3], false),
    ("qwen2", &[QWEN2], false),
    ("tekken", &[TEKKEN], true),
];

pub(super) fn describe(
    json: &Value,
    tokens: &mut Tokens,
    metadata: &mut Metadata,
) -> Result<(), Refusal> {
    let merges = Vec::<[String; 2]>::deserialize(&json["model"]["merges"])?;
    if json["model"]["byte_fallback"] == true {
        return describe_sentencepiece(json, &merges, tokens, metadata);
    }
    check_steps(json, "normalizer", &["NFC"])?;
    let merges = Vec::from_iter(merges.iter().map(|pair| pair.join(" ")));
    metadata.set("tokenizer.ggml.model", "gpt2");
    metadata.set("tokenizer.ggml.pre", pre_tokenizer(json)?);
    metadata.set("tokenizer.ggml.merges", Vec::from_iter(merges.iter().map(String::as_str)));
    Ok(())
}

fn describe_sentencepiece(
    json: &Value,
    merges: &[[String; 2]],
    tokens: &mut Tokens,
    metadata: &mut Metadata,
) -> Result<(), Refusal> {
    check_steps(json, "normalizer", &["Prepend", "Replace"])?;
    check_steps(json, "pre_tokenizer", &["Metaspace"])?;
    for (text, kind) in tokens.iter_mut() {
        match kind {
            _ if json["model"]["unk_token"] == *text => *kind = Kind::Unknown,
            // llama.cpp looks for added tokens in the raw text.
            Kind::Added => *text = text.replace('▁', " "),
            Kind::Normal if is_byte(text) => *kind = Kind::Byte,
            _ => {}
        }
    }
    if tokens.iter().filter(|(text, _)| is_byte(text)).count() != 256 {
        return Err("the tokenizer lacks a token for some byte".into());
    }
    // llama.cpp merges first what scores highest, so a token scores as its earliest merge.
    let ids: HashMap<_, _> = tokens.iter().map(|(text, _)| text).zip(0..).collect();
    let mut scores = vec![-1e9_f32; tokens.len()];
    for (rank, pair) in merges.iter().enumerate().rev() {
        if let Some(&id) = ids.get(&pair.concat()) {
            scores[id] = -(rank as f32);
        }
    }
    metadata.set("tokenizer.ggml.model", "llama");
    metadata.set("tokenizer.ggml.scores", scores);
    Ok(())
}

fn pre_tokenizer(json: &Value) -> Result<&'static str, String> {
    let unknown = || format!("the pre_tokenizer {} is unknown", json["pre_tokenizer"]);
    let steps = steps(json, "pre_tokenizer");
    let (last, splits) = steps.split_last().ok_or_else(unknown)?;
    if last["type"] != "ByteLevel" || last["add_prefix_space"] == true {
        return Err(unknown());
    }
    let patterns = splits.iter().map(|step| match step["type"].as_str()? {
        "Digits" if step["individual_digits"] == true => Some(DIGIT),
        "Split" if step["behavior"] == "Isolated" => step["pattern"]["Regex"].as_str(),
        _ => None,
    });
    let mut patterns = patterns.collect::<Option<Vec<_>>>().ok_or_else(unknown)?;
    patterns.extend((last["use_regex"] == true).then_some(GPT2));
    let whole_words = json["model"]["ignore_merges"] == true;
    let known = PRE_TOKENIZERS.iter().find(|known| known.1 == patterns && known.2 == whole_words);
    known.map(|known| known.0).ok_or_else(unknown)
}

fn is_byte(token: &str) -> bool {
    let digits = token.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>'));
    digits.is_some_and(|hex| u8::from_str_radix(hex, 16).is_ok_and(|n| format!("{n:02X}") == hex))
}
