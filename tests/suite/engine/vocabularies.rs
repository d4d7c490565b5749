//! Texts that llama.cpp's tokenizers, called directly, do not survive.

use super::tiny_with;
use crate::support::models::{SMOLLM, locate};
use crate::support::tiny::VOCABULARY;
use tempfile::NamedTempFile;
use tokenloom::llama::Model;
use tokenloom::model::Source;

#[test]
fn a_long_run_does_not_overflow_the_stack() {
    for pre_tokenizer in ["gpt-2", "llama3", "qwen2", "gpt-4o", "tekken", "deepseek-v3", "falcon"] {
        let file = tiny_with(|metadata| metadata.set("tokenizer.ggml.pre", pre_tokenizer));
        let model = Model::load_vocab(file.path()).unwrap();
        for unit in ["a", "A", "7", " ", "\n", "/\n", "語", "\u{301}", "\0", "\u{10FFFF}"] {
            let text = unit.repeat(40_000 / unit.len());
            let tokens = model.vocab().tokenize(&text, false, true);
            assert!(tokens.into_iter().eq(text.bytes().map(u32::from)), "{pre_tokenizer} {unit:?}");
        }
    }
}

#[test]
fn a_long_text_has_the_tokens_of_the_whole() {
    let located = locate(Source { model_id: Some(SMOLLM.into()), ..Source::default() }).unwrap();
    let reference = tokenizers::Tokenizer::from_file(located.tokenizer_json.unwrap()).unwrap();
    let model = Model::load_vocab(&located.gguf).unwrap();
    for unit in ["It's a long,  long way.\n\n", "你好，世界。", "x<|im_end|>\n"] {
        let text = unit.repeat(2000);
        let expected = reference.encode_fast(text.as_str(), false).unwrap();
        assert!(model.vocab().tokenize(&text, false, true) == expected.get_ids(), "{unit}");
    }
}

/// A tiny model whose vocabulary can spell little but `a`.
pub fn sentencepiece() -> NamedTempFile {
    tiny_with(|metadata| {
        let spare = Vec::from_iter((10..VOCABULARY).map(|id| format!("<{id}>")));
        let known = ["<unk>", "<s>", "</s>", "▁", "a", "▁a", "<", "/", "s", ">"];
        let tokens = Vec::from_iter(known.into_iter().chain(spare.iter().map(String::as_str)));
        let mut kinds = vec![2, 3, 3];
        kinds.resize(VOCABULARY, 1);
        metadata.set("tokenizer.ggml.model", "llama");
        metadata.set("tokenizer.ggml.token_type", kinds);
        metadata.set("tokenizer.ggml.tokens", tokens);
        metadata.set("tokenizer.ggml.bos_token_id", 1_u32);
        metadata.set("tokenizer.ggml.eos_token_id", 2_u32);
    })
}

#[test]
fn sentencepiece_adds_no_space_at_a_cut_and_throws_nothing() {
    let file = sentencepiece();
    let model = Model::load_vocab(file.path()).unwrap();
    let tokenize = |parts: &[&str]| model.vocab().tokenize_parts(parts.to_vec(), true, true);
    assert_eq!(tokenize(&["a", " a", "a<", "/s></s>"]), Some(vec![1, 5, 5, 4, 6, 7, 8, 9, 2]));
    assert_eq!(tokenize(&["a z"]), None);
}
