//! A model's vocabulary: text to tokens, and tokens to bytes.

use super::sys;
use crate::TokenId;
use std::ffi::CStr;

/// The vocabulary inside a GGUF file. Methods panic on a token id that is out of range.
pub struct Vocab {
    raw: *const sys::llama_vocab,
    entries: Vec<Entry>,
}

struct Entry {
    bytes: Box<[u8]>,
    special: bool,
    ends_generation: bool,
}

// SAFETY: llama.cpp documents its tokenizer calls as thread-safe, and nothing changes it.
unsafe impl Send for Vocab {}
// SAFETY: as above.
unsafe impl Sync for Vocab {}

impl Vocab {
    /// # Safety
    /// `raw` must outlive the result.
    pub(super) unsafe fn new(raw: *const sys::llama_vocab) -> Vocab {
        // SAFETY: the caller vouches for `raw`; every id is in range and every buffer has the
        // size that is passed with it.
        let entries = unsafe {
            let has_text = sys::llama_vocab_type(raw) != sys::LLAMA_VOCAB_TYPE_NONE;
            let count = if has_text { sys::llama_vocab_n_tokens(raw) } else { 0 };
            let entry = |id| Entry {
                bytes: sized(16, |buffer: &mut [u8]| {
                    let (start, size) = (buffer.as_mut_ptr().cast(), buffer.len() as i32);
                    sys::llama_token_to_piece(raw, id, start, size, 0, true)
                })
                .into(),
                special: sys::llama_vocab_is_control(raw, id),
                ends_generation: sys::llama_vocab_is_eog(raw, id),
            };
            (0..count).map(entry).collect()
        };
        Vocab { raw, entries }
    }

    /// How many tokens there are.
    pub fn size(&self) -> usize {
        self.entries.len()
    }

    /// The bytes that a token stands for. They may be part of a character.
    pub fn bytes(&self, token: TokenId) -> &[u8] {
        &self.entries[token as usize].bytes
    }

    /// A token as the file spells it, such as `Ġthe` or `▁the`.
    pub fn spelling(&self, token: TokenId) -> &[u8] {
        assert!((token as usize) < self.size(), "token {token} is out of range");
        // SAFETY: the id is in range, and the string lives in the vocabulary.
        unsafe { CStr::from_ptr(sys::llama_vocab_get_text(self.raw, token as i32)) }.to_bytes()
    }

    /// Whether a token is a marker, and no part of a reply's text.
    pub fn is_special(&self, token: TokenId) -> bool {
        let entry = &self.entries[token as usize];
        entry.special || entry.ends_generation
    }

    /// Whether a token ends a reply. Many models have several that do.
    pub fn ends_generation(&self, token: TokenId) -> bool {
        self.entries[token as usize].ends_generation
    }

    pub fn bos(&self) -> Option<TokenId> {
        // SAFETY: only reads the vocabulary.
        unsafe { sys::llama_vocab_bos(self.raw) }.try_into().ok()
    }

    pub fn eos(&self) -> Option<TokenId> {
        // SAFETY: only reads the vocabulary.
        unsafe { sys::llama_vocab_eos(self.raw) }.try_into().ok()
    }

    /// Splits `text` into tokens. `add_special` adds the markers, such as BOS, that the model wants
    /// around a raw prompt; `parse_special` reads markers that the text spells out.
    pub fn tokenize(&self, text: &str, add_special: bool, parse_special: bool) -> Vec<TokenId> {
        let (start, length) = (text.as_ptr().cast(), i32::try_from(text.len()).expect("< 2 GiB"));
        sized(text.len() + 2, |tokens: &mut [TokenId]| {
            let (out, size) = (tokens.as_mut_ptr().cast(), tokens.len() as i32);
            // SAFETY: the text is valid UTF-8, and at most `size` tokens are written.
            unsafe {
                sys::llama_tokenize(self.raw, start, length, out, size, add_special, parse_special)
            }
        })
    }
}

/// Calls a function that fills a buffer and returns the count, or minus the size that it needs.
fn sized<T: Clone + Default>(guess: usize, fill: impl Fn(&mut [T]) -> i32) -> Vec<T> {
    let mut buffer = vec![T::default(); guess];
    let count = fill(&mut buffer);
    buffer.resize(count.unsigned_abs() as usize, T::default());
    if count < 0 {
        fill(&mut buffer);
    }
    buffer
}
