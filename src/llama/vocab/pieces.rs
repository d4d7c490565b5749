//! Cuts a long text where no token would span the cut.
//!
//! llama.cpp takes stack in proportion to a run of like characters, and time in proportion to the
//! square of the number of markers. Short pieces bound both.

use std::iter;

const MAX_BYTES: usize = 8192;

pub fn cut(mut text: &str) -> impl Iterator<Item = &str> {
    iter::from_fn(move || {
        let end = if text.len() > MAX_BYTES { best_cut(text) } else { text.len() };
        let piece;
        (piece, text) = text.split_at(end);
        (end > 0).then_some(piece)
    })
}

fn best_cut(text: &str) -> usize {
    let window = &text[..text.floor_char_boundary(MAX_BYTES)];
    let word_ends = window.char_indices().rev().map(|(at, _)| at).filter(|&at| {
        window[..at].ends_with(char::is_alphanumeric)
            && !window[at..].starts_with(|next: char| next.is_alphanumeric() || next == '\'')
    });
    let before_word = |&at: &usize| {
        window[at..].strip_prefix(' ').is_some_and(|rest| rest.starts_with(char::is_alphanumeric))
    };
    (word_ends.clone().find(before_word))
        // Before what may be a marker, so as not to cut through one.
        .or_else(|| window.rfind(['<', '[']).filter(|&at| at > 0))
        .or_else(|| word_ends.clone().next().filter(|&at| at > MAX_BYTES / 2))
        .unwrap_or(window.len())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_are_short_and_begin_where_a_token_would() {
        for (unit, start) in [
            ("one  two three\n", " three"),
            ("<|im_end|>", "<|im_end|>"),
            ("你好，世界", "，"),
            ("🦀", "🦀"),
            (" ", " "),
        ] {
            let text = unit.repeat(3 * MAX_BYTES);
            let pieces: Vec<_> = cut(&text).collect();
            assert_eq!(pieces.concat(), text);
            assert!(pieces.iter().all(|piece| piece.len() <= MAX_BYTES));
            assert!(pieces[1..].iter().all(|piece| piece.starts_with(start)), "{unit}");
        }
    }
}
