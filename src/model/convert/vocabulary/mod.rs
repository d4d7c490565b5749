//! From `tokenizer.json` to the vocabulary of a GGUF file.

mod bpe;
mod unigram;
mod wordpiece;

use super::plan::Refusal;
use crate::TokenId;
use crate::llama::Vocab;
use crate::llama::gguf::Metadata;
use crate::model::error::At;
use crate::model::repository::Repository;
use crate::model::{Error, read_tokenizer};
use serde_json::Value;
use std::collections::HashSet;
use tokenizers::{ModelWrapper, Tokenizer};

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

/// Each token's spelling and kind, by its id.
type Tokens = [(String, Kind)];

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
    let roles =
        [("bos", "bos"), ("eos", "eos"), ("unk", "unknown"), ("pad", "padding"), ("mask", "mask")];
    for (role, key) in roles {
        if let Some(&id) = ids(role).first() {
            metadata.set(format!("tokenizer.ggml.{key}_token_id"), id);
        }
    }

    if let ModelWrapper::BPE(_) = tokenizer.get_model() {
        let marked = tokenizer.encode("", true).map_err(|cause| repository.refusal(cause))?;
        let bos = ids("bos").first().copied();
        let add_bos = settings["add_bos_token"].as_bool();
        let add_bos = add_bos.unwrap_or(marked.get_ids().first().copied() == bos);
        metadata.set("tokenizer.ggml.add_bos_token", add_bos && bos.is_some());
    } else {
        describe_frame(&tokenizer, metadata).map_err(|cause| repository.refusal(cause))?;
    }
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

/// The markers that an encoder wants around a text, and between the two texts of a pair.
fn describe_frame(tokenizer: &Tokenizer, metadata: &mut Metadata) -> Result<(), Refusal> {
    let single = tokenizer.encode("", true)?;
    let (opening, closing) = match *single.get_ids() {
        [closing] => (None, closing),
        [opening, closing] => (Some(opening), closing),
        _ => {
            return Err(
                format!("the markers {:?} around a text are unknown", single.get_tokens()).into()
            );
        }
    };
    if let Some(opening) = opening {
        metadata.set("tokenizer.ggml.bos_token_id", opening);
        metadata.set("tokenizer.ggml.seperator_token_id", closing);
    }
    metadata.set("tokenizer.ggml.eos_token_id", closing);
    metadata.set("tokenizer.ggml.add_bos_token", opening.is_some());
    metadata.set("tokenizer.ggml.add_eos_token", true);
    let between = tokenizer.encode(("", ""), true)?.len().saturating_sub(single.len());
    metadata.set("tokenizer.ggml.add_sep_token", between > 1);
    Ok(())
}

fn describe_tokens(
    tokenizer: &Tokenizer,
    size: usize,
    metadata: &mut Metadata,
) -> Result<(), Refusal> {
    if tokenizer.get_vocab_size(false) > size {
        return Err(format!("tokenizer.json has more tokens than the model's {size}").into());
    }
    let added = tokenizer.get_added_tokens_decoder();
    let entry = |id| match (tokenizer.id_to_token(id), added.get(&id)) {
        (None, _) => (format!("[PAD{id}]"), Kind::Unused),
        (Some(text), Some(token)) if token.special => (text, Kind::Control),
        (Some(text), Some(_)) => (text, Kind::Added),
        (Some(text), None) => (text, Kind::Normal),
    };
    let mut tokens = Vec::from_iter((0..size as TokenId).map(entry));

    // Written anew, so that there is one spelling of what older files spell in several ways.
    let json = serde_json::to_value(tokenizer)?;
    let describe = match tokenizer.get_model() {
        ModelWrapper::BPE(_) => bpe::describe,
        ModelWrapper::Unigram(_) => unigram::describe,
        ModelWrapper::WordPiece(_) => wordpiece::describe,
        ModelWrapper::WordLevel(_) => return Err("a WordLevel tokenizer is unknown".into()),
    };
    describe(&json, &mut tokens, metadata)?;

    let (texts, kinds): (Vec<_>, Vec<_>) =
        tokens.iter().map(|(text, kind)| (text.as_str(), *kind as i32)).unzip();
    let mut seen = HashSet::new();
    if let Some(twice) = texts.iter().find(|&text| !seen.insert(text)) {
        return Err(format!("the token {twice:?} has two ids").into());
    }
    let word = tokenizer.encode("a", false)?;
    let spaced = word.get_tokens().first().is_some_and(|first| first.starts_with('▁'));
    metadata.set("tokenizer.ggml.add_space_prefix", spaced);
    metadata.set("tokenizer.ggml.tokens", texts);
    metadata.set("tokenizer.ggml.token_type", kinds);
    Ok(())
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
