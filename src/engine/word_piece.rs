//! BERT's tokenizer, from a GGUF vocabulary.
//!
//! llama.cpp's own loses the vowels of Korean and of Indic scripts as it strips accents.

use crate::TokenId;
use crate::llama::Model;
use tokenizers::models::bpe::Vocab;
use tokenizers::models::wordpiece::WordPiece;
use tokenizers::normalizers::BertNormalizer;
use tokenizers::pre_tokenizers::bert::BertPreTokenizer;
use tokenizers::processors::bert::BertProcessing;
use tokenizers::{AddedToken, Tokenizer};

/// `None` if the model has another kind of vocabulary.
pub fn tokenizer(model: &Model) -> Option<Tokenizer> {
    let vocab = model.vocab();
    let ids = 0..Some(vocab.size() as TokenId).filter(|_| vocab.is_word_piece())?;
    let unknown = ids.clone().find(|&id| matches!(vocab.spelling(id), b"[UNK]" | b"<unk>"))?;
    let is_marker = |id| vocab.is_special(id) || id == unknown;
    // The file marks the tokens that begin a word, and the library those that do not.
    let entry = |id| {
        let spelling = String::from_utf8_lossy(vocab.spelling(id));
        let spelling = match spelling.strip_prefix('▁') {
            _ if is_marker(id) => spelling.into_owned(),
            Some(word) => word.to_owned(),
            None => format!("##{spelling}"),
        };
        (spelling, id)
    };
    let pieces = WordPiece::builder().vocab(ids.clone().map(entry).collect::<Vocab>());
    let mut tokenizer = Tokenizer::new(pieces.unk_token(entry(unknown).0).build().ok()?);

    let option = |name| model.metadata(&format!("tokenizer.ggml.normalizer.{name}"))?.parse().ok();
    let lowercase = option("lowercase").unwrap_or(true);
    let [first, last] = vocab.tokenize("", true, false).try_into().ok()?;
    tokenizer
        .with_normalizer(Some(BertNormalizer::new(true, true, option("strip_accents"), lowercase)))
        .with_pre_tokenizer(Some(BertPreTokenizer))
        .with_post_processor(Some(BertProcessing::new(entry(last), entry(first))));
    let markers = ids.filter(|&id| is_marker(id)).map(|id| AddedToken::from(entry(id).0, true));
    tokenizer.add_special_tokens(&Vec::from_iter(markers));
    Some(tokenizer)
}
