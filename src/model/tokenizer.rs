//! Whether a `tokenizer.json` and a GGUF vocabulary mean the same by their token ids.

use crate::TokenId;
use crate::llama::Vocab;
use std::path::Path;
use tokenizers::{ModelWrapper, Tokenizer};

/// Texts on which the pre-tokenizers of different models disagree.
const PROBES: &[&str] = &[
    "Hello world, this is a test.",
    "I'm sure you'LL say they've DON'T-ed it's HTTPServer camelCase",
    "Count 1 22 333 4444 55555 1234567890, or 3.14159 and 1,000,000.",
    "a  b   c    d\te\t\tf\ng\n\nh\n\n\ni \n j\r\nk",
    "fn main() {\n    println!(\"{:?}\", x[0] + y_1);\n}\n// a/b",
    "Wait...... what?!?! ''quoted'' ```code``` $5 #tag",
    "Déjà vu, Straße, Ελλάδα, привет, שלום, مرحبا, 你好，世界。 🦙🚀 ✅",
];

/// llama.cpp's other tokenizers stray from their originals here: its Unigram drops space at the end,
/// and its WordPiece takes syllables apart in its own way.
const BPE_PROBES: &[&str] = &["a space  ", "a line\n", "नमस्ते こんにちは 안녕하세요"];

/// How a `tokenizer.json` differs from a GGUF vocabulary.
#[derive(Debug, thiserror::Error)]
pub enum TokenizerMismatch {
    #[error("token {id} is {json:?} in tokenizer.json, but {gguf:?} in the GGUF vocabulary")]
    Token { id: TokenId, json: String, gguf: String },
    #[error("tokenizer.json has {json} tokens, but the GGUF vocabulary has {gguf}")]
    Size { json: usize, gguf: usize },
    #[error("{text:?} is {json:?} by tokenizer.json, but {gguf:?} by the GGUF vocabulary")]
    Split { text: &'static str, json: Vec<TokenId>, gguf: Vec<TokenId> },
    #[error("tokenizer.json cannot split text: {0}")]
    Broken(tokenizers::Error),
}

/// Reads a `tokenizer.json`, without the padding and truncation that training may have left in it.
pub fn read_tokenizer(path: &Path) -> tokenizers::Result<Tokenizer> {
    let mut tokenizer = Tokenizer::from_file(path)?;
    tokenizer.with_padding(None).with_truncation(None)?;
    Ok(tokenizer)
}

/// Checks that both have the same tokens, and split some probe texts into the same ids.
pub fn check_tokenizer(tokenizer: &Tokenizer, vocab: &Vocab) -> Result<(), TokenizerMismatch> {
    let is_wordpiece = matches!(tokenizer.get_model(), ModelWrapper::WordPiece(_));
    for id in 0..vocab.size() as TokenId {
        // The ids that `tokenizer.json` lacks pad the embeddings to a round size.
        let Some(json) = tokenizer.id_to_token(id) else { continue };
        let gguf = String::from_utf8_lossy(vocab.spelling(id));
        if plain(&json) != plain(&gguf) && !(is_wordpiece && respell_wordpiece(&json) == gguf) {
            return Err(TokenizerMismatch::Token { id, json, gguf: gguf.into_owned() });
        }
    }
    let is_bpe = matches!(tokenizer.get_model(), ModelWrapper::BPE(_));
    for &text in PROBES.iter().chain(if is_bpe { BPE_PROBES } else { &[] }) {
        let json = tokenizer.encode_fast(text, false).map_err(TokenizerMismatch::Broken)?;
        let gguf = vocab.tokenize(text, false, true);
        if json.get_ids() != gguf {
            return Err(TokenizerMismatch::Split { text, json: json.get_ids().to_vec(), gguf });
        }
    }
    // Added tokens past the end, such as a late `<pad>`, count: the model has no row for them.
    let json = tokenizer.get_vocab(true).into_values().max().map_or(0, |last| last as usize + 1);
    if json > vocab.size() {
        return Err(TokenizerMismatch::Size { json, gguf: vocab.size() });
    }
    Ok(())
}

/// WordPiece marks the pieces that go on with a word, and GGUF those that begin one.
pub(super) fn respell_wordpiece(piece: &str) -> String {
    piece.strip_prefix("##").map_or_else(|| format!("▁{piece}"), String::from)
}

/// Converters differ in how they spell a space, and a C string ends at a NUL.
fn plain(spelling: &str) -> String {
    spelling.split('\0').next().unwrap_or_default().replace('▁', " ")
}
