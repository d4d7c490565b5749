//! Runs a `tokenizer.json` over a long text in pieces. Whole, it takes 300 bytes for each of the text.

use crate::TokenId;
use tokenizers::{Result, Tokenizer};

const PIECE_BYTES: usize = 32 << 10;
/// What is read again before a seam, since its last tokens may change with what follows.
const LEAD_BYTES: usize = 512;
/// A run of digits or spaces is split by where it begins, so a lead must start in step with it.
const LEAD_TRIES: usize = 128;

pub fn encode(json: &Tokenizer, text: &str, add_special: bool) -> Result<Vec<TokenId>> {
    if text.len() <= PIECE_BYTES {
        return ids(json, text, add_special);
    }
    let mut seam = text.floor_char_boundary(PIECE_BYTES);
    let mut tokens = ids(json, &text[..seam], false)?;
    while seam < text.len() {
        let end = text.floor_char_boundary(seam + PIECE_BYTES);
        let (start, lead) = lead(json, &text[..seam], &tokens)?;
        let both = ids(json, &text[start..end], false)?;
        let same = lead.iter().zip(&both).take_while(|(a, b)| a == b).count();
        if let Some(kept) = tokens.strip_suffix(&lead[same..]).map(<[_]>::len) {
            tokens.splice(kept.., both[same..].iter().copied());
        } else {
            // Unigram can split a whole run anew for one more character.
            tokens.extend(ids(json, &text[seam..end], false)?);
        }
        seam = end;
    }
    if add_special { framed(json, tokens) } else { Ok(tokens) }
}

fn ids(json: &Tokenizer, text: &str, add_special: bool) -> Result<Vec<TokenId>> {
    Ok(json.encode_fast(text, add_special)?.get_ids().to_vec())
}

/// The start and the tokens of an end of `text` that comes to agree with its `tokens`. It may be empty.
fn lead(json: &Tokenizer, text: &str, tokens: &[TokenId]) -> Result<(usize, Vec<TokenId>)> {
    let starts = (text.len() - LEAD_BYTES - LEAD_TRIES..).take(LEAD_TRIES);
    for start in starts.filter(|&start| text.is_char_boundary(start)) {
        let lead = ids(json, &text[start..], false)?;
        if tokens.ends_with(&lead[lead.len() / 2..]) {
            return Ok((start, lead));
        }
    }
    Ok((text.len(), Vec::new()))
}

/// Adds what the tokenizer puts around any text.
fn framed(json: &Tokenizer, tokens: Vec<TokenId>) -> Result<Vec<TokenId>> {
    let (bare, mut all) = (ids(json, "a", false)?, ids(json, "a", true)?);
    let start = (0..all.len()).find(|&at| all[at..].starts_with(&bare));
    let start = start.ok_or("it drops a text as it adds special tokens")?;
    all.splice(start..start + bare.len(), tokens);
    Ok(all)
}
