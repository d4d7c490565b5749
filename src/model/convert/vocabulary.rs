//! From `tokenizer.json` to the vocabulary of a GGUF file.

use crate::TokenId;
use crate::llama::Vocab;
use crate::llama::gguf::Metadata;
use crate::model::error::At;
use crate::model::repository::Repository;
use crate::model::{Error, read_tokenizer};
use serde_json::Value;
use std::collections::HashMap;
use tokenizers::Tokenizer;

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

/// llama.cpp's `llama_token_type`.
#[derive(Clone, Copy)]
enum Kind {
    Normal = 1,
    Unknown,
    Control,
    Added,
    Unused,
    Byte,
}

/// Adds a vocabulary of `size` tokens to the metadata. Returns the tokens that end a reply.
pub(super) fn describe(
    repository: &Repository,
    config: &Value,
    size: usize,
    metadata: &mut Metadata,
) -> Result<Vec<TokenId>, Error> {
    let path = repository.fetch("tokenizer.json")?;
    let tokenizer = read_tokenizer(&path).at(&path)?;
    describe_tokens(&tokenizer, size, metadata).map_err(|cause| repository.refusal(cause))?;

    let settings = repository.settings("tokenizer_config.json")?;
    let generation = repository.settings("generation_config.json")?;
    // The tokenizer's own choice comes first, since fine-tunes often leave the config's behind.
    let ids = |role: &str| -> Vec<TokenId> {
        let token = &settings[format!("{role}_token")];
        let text = token.as_str().or(token["content"].as_str());
        let listed = [&generation, config].map(|file| &file[format!("{role}_token_id")]);
        let listed = listed.into_iter().flat_map(one_or_many).filter_map(Value::as_u64);
        let named = text.and_then(|text| tokenizer.token_to_id(text)).map(u64::from);
        named
            .into_iter()
            .chain(listed)
            .filter(|&id| id < size as u64)
            .map(|id| id as TokenId)
            .collect()
    };
    for (role, key) in [("bos", "bos"), ("eos", "eos"), ("unk", "unknown"), ("pad", "padding")] {
        if let Some(&id) = ids(role).first() {
            metadata.set(format!("tokenizer.ggml.{key}_token_id"), id);
        }
    }

    let marked = tokenizer.encode("", true).map_err(|cause| repository.refusal(cause))?;
    let bos = ids("bos").first().copied();
    let add_bos = settings["add_bos_token"].as_bool();
    let add_bos = add_bos.unwrap_or(marked.get_ids().first().copied() == bos);
    metadata.set("tokenizer.ggml.add_bos_token", add_bos && bos.is_some());
    if let Some(template) = repository.chat_template()? {
        metadata.set("tokenizer.chat_template", template.as_str());
    }
    Ok(ids("eos"))
}

/// Gives the keys that GGUF has to spare to the end tokens that llama.cpp does not know by sight.
pub(super) fn declare_ends(
    ends: &[TokenId],
    vocab: &Vocab,
    metadata: &mut Metadata,
) -> Result<(), String> {
    let mut missed = Vec::from_iter(ends.iter().copied().filter(|&id| !vocab.ends_generation(id)));
    missed.sort_unstable();
    missed.dedup();
    let keys = ["tokenizer.ggml.eot_token_id", "tokenizer.ggml.eom_token_id"];
    if missed.len() > keys.len() {
        return Err(format!("GGUF has no room for all of the end-of-generation tokens {missed:?}"));
    }
    keys.into_iter().zip(missed).for_each(|(key, id)| metadata.set(key, id));
    Ok(())
}

fn describe_tokens(
    tokenizer: &Tokenizer,
    size: usize,
    metadata: &mut Metadata,
) -> Result<(), tokenizers::Error> {
    // Written anew, so that there is one spelling of what older files spell in several ways.
    let json = serde_json::to_value(tokenizer)?;
    let model = &json["model"];
    if model["type"] != "BPE" {
        return Err(format!("a {} tokenizer is unknown", model["type"]).into());
    }
    if tokenizer.get_vocab_size(false) > size {
        return Err(format!("tokenizer.json has more tokens than the model's {size}").into());
    }
    let merges: Vec<[String; 2]> = serde::Deserialize::deserialize(&model["merges"])?;
    let is_sentencepiece = model["byte_fallback"] == true;

    let added = tokenizer.get_added_tokens_decoder();
    let entry = |id| match (tokenizer.id_to_token(id), added.get(&id)) {
        (None, _) => (format!("[PAD{id}]"), Kind::Unused),
        (Some(text), _) if is_sentencepiece && model["unk_token"] == text => (text, Kind::Unknown),
        (Some(text), Some(token)) if token.special => (text, Kind::Control),
        // llama.cpp looks for added tokens in the raw text.
        (Some(text), Some(_)) if is_sentencepiece => (text.replace('▁', " "), Kind::Added),
        (Some(text), Some(_)) => (text, Kind::Added),
        (Some(text), None) if is_sentencepiece && is_byte(&text) => (text, Kind::Byte),
        (Some(text), None) => (text, Kind::Normal),
    };
    let (tokens, kinds): (Vec<_>, Vec<_>) = (0..size as TokenId).map(entry).unzip();
    let mut ids = HashMap::new();
    if let Some((_, twice)) =
        tokens.iter().enumerate().find(|&(id, text)| ids.insert(text, id).is_some())
    {
        return Err(format!("the token {twice:?} has two ids").into());
    }

    if is_sentencepiece {
        check_steps(&json, "normalizer", &["Prepend", "Replace"])?;
        check_steps(&json, "pre_tokenizer", &["Metaspace"])?;
        if tokens.iter().filter(|text| is_byte(text)).count() != 256 {
            return Err("the tokenizer lacks a token for some byte".into());
        }
        // llama.cpp merges first what scores highest, so a token scores as its earliest merge.
        let mut scores = vec![-1e9_f32; size];
        for (rank, pair) in merges.iter().enumerate().rev() {
            if let Some(&id) = ids.get(&pair.concat()) {
                scores[id] = -(rank as f32);
            }
        }
        let word = tokenizer.encode("a", false)?;
        let spaced = word.get_tokens().first().is_some_and(|first| first.starts_with('▁'));
        metadata.set("tokenizer.ggml.model", "llama");
        metadata.set("tokenizer.ggml.scores", scores);
        metadata.set("tokenizer.ggml.add_space_prefix", spaced);
    } else {
        check_steps(&json, "normalizer", &["NFC"])?;
        let merges = Vec::from_iter(merges.iter().map(|pair| pair.join(" ")));
        metadata.set("tokenizer.ggml.model", "gpt2");
        metadata.set("tokenizer.ggml.pre", pre_tokenizer(&json)?);
        metadata.set("tokenizer.ggml.merges", Vec::from_iter(merges.iter().map(String::as_str)));
    }
    metadata.set("tokenizer.ggml.tokens", Vec::from_iter(tokens.iter().map(String::as_str)));
    metadata
        .set("tokenizer.ggml.token_type", Vec::from_iter(kinds.iter().map(|&kind| kind as i32)));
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

fn check_steps(json: &Value, stage: &str, known: &[&str]) -> Result<(), String> {
    match steps(json, stage).iter().find(|step| !known.iter().any(|name| step["type"] == *name)) {
        Some(step) => Err(format!("the {stage} {} is unknown", step["type"])),
        None => Ok(()),
    }
}

/// What the normalizer or the pre-tokenizer does, in order.
fn steps<'a>(json: &'a Value, stage: &str) -> &'a [Value] {
    let stage = &json[stage];
    one_or_many(stage.get("normalizers").or(stage.get("pretokenizers")).unwrap_or(stage))
}

fn one_or_many(value: &Value) -> &[Value] {
    match value {
        Value::Null => &[],
        Value::Array(many) => many,
        one => std::slice::from_ref(one),
    }
}

fn is_byte(token: &str) -> bool {
    let digits = token.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>'));
    digits.is_some_and(|hex| u8::from_str_radix(hex, 16).is_ok_and(|n| format!("{n:02X}") == hex))
}
