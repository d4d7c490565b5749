//! A model's vocabulary: text to tokens, and tokens to bytes.

mod pieces;

use super::sys;
use crate::TokenId;
use std::ffi::{CStr, c_char};
use std::ops::Range;

/// Many pre-tokenizers run on `std::regex`, which recurses for each character that it matches.
const STACK_PER_BYTE: usize = 4096;
const BASE_STACK: usize = 256 << 10;
/// The kinds of token that `transformers` leaves out of a text.
const SPECIAL: sys::llama_token_attr =
    sys::LLAMA_TOKEN_ATTR_CONTROL | sys::LLAMA_TOKEN_ATTR_UNKNOWN;

unsafe extern "C" {
    /// `llama_tokenize`, but it returns `i32::MIN` where that would throw.
    fn tokenloom_tokenize(
        vocab: *const sys::llama_vocab,
        text: *const c_char,
        length: i32,
        tokens: *mut i32,
        size: i32,
        add_special: bool,
        parse_special: bool,
    ) -> i32;
}

/// The vocabulary inside a GGUF file. Methods panic on a token id that is out of range.
pub struct Vocab {
    raw: *const sys::llama_vocab,
    entries: Vec<Entry>,
    byte_tokens: [Option<TokenId>; 256],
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
        let entries: Vec<_> = unsafe {
            let has_text = sys::llama_vocab_type(raw) != sys::LLAMA_VOCAB_TYPE_NONE;
            let count = if has_text { sys::llama_vocab_n_tokens(raw) } else { 0 };
            let entry = |id| Entry {
                bytes: sized(16, |buffer: &mut [u8]| {
                    let (start, size) = (buffer.as_mut_ptr().cast(), buffer.len() as i32);
                    sys::llama_token_to_piece(raw, id, start, size, 0, true)
                })
                .unwrap_or_default()
                .into(),
                special: sys::llama_vocab_get_attr(raw, id) & SPECIAL != 0,
                ends_generation: sys::llama_vocab_is_eog(raw, id),
            };
            (0..count).map(entry).collect()
        };
        let mut byte_tokens = [None; 256];
        // The last wins, since byte fallbacks come before the tokens that the model knows well.
        for (token, entry) in (0..).zip(&entries) {
            if let [byte] = *entry.bytes {
                byte_tokens[byte as usize] = Some(token);
            }
        }
        Vocab { raw, entries, byte_tokens }
    }

    /// How many tokens there are.
    pub fn size(&self) -> usize {
        self.entries.len()
    }

    pub fn ids(&self) -> Range<TokenId> {
        0..self.size() as TokenId
    }

    /// The tokens that stand for exactly these bytes. It reads the whole vocabulary.
    pub fn find(&self, bytes: &[u8]) -> impl Iterator<Item = TokenId> {
        self.ids().filter(move |&token| self.bytes(token) == bytes)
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

    /// The token for a line break by itself.
    pub fn newline(&self) -> Option<TokenId> {
        self.byte_tokens[usize::from(b'\n')]
    }

    /// The tokens that have a role, such as `eot` for the end of a turn.
    pub fn roles(&self) -> impl Iterator<Item = (&'static str, TokenId)> {
        let getters: [(_, unsafe extern "C" fn(_) -> _); _] = [
            ("bos", sys::llama_vocab_bos),
            ("eos", sys::llama_vocab_eos),
            ("eot", sys::llama_vocab_eot),
            ("sep", sys::llama_vocab_sep),
            ("pad", sys::llama_vocab_pad),
            ("mask", sys::llama_vocab_mask),
            ("fim_prefix", sys::llama_vocab_fim_pre),
            ("fim_suffix", sys::llama_vocab_fim_suf),
            ("fim_middle", sys::llama_vocab_fim_mid),
        ];
        getters.into_iter().filter_map(|(role, getter)| {
            // SAFETY: only reads the vocabulary.
            let token = unsafe { getter(self.raw) }.try_into().ok()?;
            // A default of llama.cpp's may lie outside a small vocabulary.
            self.ids().contains(&token).then_some((role, token))
        })
    }

    /// Whether it is of BERT's kind.
    pub fn is_word_piece(&self) -> bool {
        // SAFETY: only reads the vocabulary.
        unsafe { sys::llama_vocab_type(self.raw) == sys::LLAMA_VOCAB_TYPE_WPM }
    }

    /// The markers that the model wants before a raw text, and after it.
    pub fn frame(&self) -> (Vec<TokenId>, Vec<TokenId>) {
        let mut tokens = self.tokenize_piece("", true, false).unwrap_or_default();
        let opens_with_bos = tokens.first().copied() == self.bos() && !tokens.is_empty();
        let closing = tokens.split_off(opens_with_bos.into());
        (tokens, closing)
    }

    /// What comes between two texts, after the markers that close the first.
    pub fn separator(&self) -> Option<TokenId> {
        // SAFETY: both only read the vocabulary.
        let (wanted, token) =
            unsafe { (sys::llama_vocab_get_add_sep(self.raw), sys::llama_vocab_sep(self.raw)) };
        // BERT's closes every text.
        token.try_into().ok().filter(|_| wanted && !self.is_word_piece())
    }

    /// Splits `text` into tokens. `add_special` adds the markers, such as BOS, that the model wants
    /// around a raw prompt; `parse_special` reads markers that the text spells out. There are no
    /// tokens if the vocabulary cannot spell the text.
    pub fn tokenize(&self, text: &str, add_special: bool, parse_special: bool) -> Vec<TokenId> {
        self.tokenize_parts([text], add_special, parse_special).unwrap_or_default()
    }

    /// Like [`tokenize`](Self::tokenize), for a text in parts that no token may span. Time is
    /// linear in its length. `None` if the vocabulary cannot spell it.
    pub fn tokenize_parts<'a>(
        &self,
        parts: impl IntoIterator<Item = &'a str>,
        add_special: bool,
        parse_special: bool,
    ) -> Option<Vec<TokenId>> {
        let (mut tokens, closing) = if add_special { self.frame() } else { Default::default() };
        let mut pieces = parts.into_iter().flat_map(pieces::cut);
        tokens.extend(self.tokenize_piece(pieces.next().unwrap_or(""), false, parse_special)?);
        for piece in pieces {
            tokens.extend(self.tokenize_sequel(piece, parse_special)?);
        }
        tokens.extend(closing);
        Some(tokens)
    }

    /// Tokenizes the middle of a text, without the space that SentencePiece puts before any text.
    pub(crate) fn tokenize_sequel(&self, piece: &str, parse_special: bool) -> Option<Vec<TokenId>> {
        let mut tokens = self.tokenize_piece(piece, false, parse_special)?;
        let spelled = tokens.iter().flat_map(|&token| self.bytes(token));
        let spaces = piece.bytes().take_while(|&byte| byte == b' ').count();
        if self.is_word_piece() || spelled.take_while(|&&byte| byte == b' ').count() <= spaces {
            return Some(tokens);
        }
        match piece.strip_prefix(' ').filter(|word| word.starts_with(char::is_alphanumeric)) {
            Some(word) => self.tokenize_piece(word, false, parse_special),
            None => {
                let rest = &self.bytes(tokens[0])[1..];
                let by_byte = rest.iter().map(|&byte| self.byte_tokens[byte as usize]);
                // T5's has no tokens for bytes, and so keeps the space.
                let first = by_byte.collect::<Option<Vec<_>>>().unwrap_or(vec![tokens[0]]);
                tokens.splice(..1, first);
                Some(tokens)
            }
        }
    }

    fn tokenize_piece(
        &self,
        piece: &str,
        add_special: bool,
        parse_special: bool,
    ) -> Option<Vec<TokenId>> {
        // llama.cpp aborts without a tokenizer.
        self.entries.first()?;
        let (start, length) = (piece.as_ptr().cast(), piece.len() as i32);
        let stack = BASE_STACK + STACK_PER_BYTE * piece.len();
        sized(piece.len() + 2, |tokens: &mut [TokenId]| {
            let (out, size) = (tokens.as_mut_ptr().cast(), tokens.len() as i32);
            // SAFETY: the text is valid UTF-8, at most `size` tokens are written, and the shim
            // lets no exception out.
            stacker::maybe_grow(stack, stack, || unsafe {
                tokenloom_tokenize(self.raw, start, length, out, size, add_special, parse_special)
            })
        })
    }
}

/// Calls a function that fills a buffer and returns the count, or minus the size that it needs, or
/// `i32::MIN` if it fails.
fn sized<T: Clone + Default>(guess: usize, fill: impl Fn(&mut [T]) -> i32) -> Option<Vec<T>> {
    let mut buffer = vec![T::default(); guess];
    let count = fill(&mut buffer);
    buffer.resize(count.checked_abs()? as usize, T::default());
    (count >= 0 || fill(&mut buffer) >= 0).then_some(buffer)
}
