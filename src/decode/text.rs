//! A reply's bytes as text: whole characters only, and nothing past a stop string.

/// Strings that end a reply.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Stops {
    /// None may be empty.
    pub strings: Vec<String>,
    /// Whether the reply ends with the string, as in TGI, or just before it, as at OpenAI.
    pub keep: bool,
}

pub struct ReplyText {
    stops: Stops,
    /// The start of a character that a later token will finish.
    unfinished: Vec<u8>,
    /// The longest end of the text that could begin a stop string.
    suspect: String,
}

/// Text that may be sent.
#[derive(Debug, PartialEq, Eq)]
pub struct Released {
    pub text: String,
    /// A stop string has ended the reply.
    pub stopped: bool,
}

impl ReplyText {
    pub fn new(stops: Stops) -> ReplyText {
        ReplyText { stops, unfinished: Vec::new(), suspect: String::new() }
    }

    /// Adds a token's bytes. After the `last` one, nothing is held back.
    pub fn push(&mut self, bytes: &[u8], last: bool) -> Released {
        let mut text = std::mem::take(&mut self.suspect);
        // A stop string that is kept need not be held back, so the suspect text is already out.
        let sent = if self.stops.keep { text.len() } else { 0 };
        text += &self.characters(bytes, last);

        let matches =
            self.stops.strings.iter().filter_map(|stop| {
                text.find(stop.as_str()).map(|start| (start + stop.len(), start))
            });
        if let Some((end, start)) = matches.min() {
            let end = if self.stops.keep { end } else { start };
            return Released { text: text[sent..end].to_owned(), stopped: true };
        }

        let begins_stop =
            |&start: &usize| self.stops.strings.iter().any(|stop| stop.starts_with(&text[start..]));
        let clear = text.char_indices().map(|(start, _)| start).find(begins_stop);
        let clear = clear.unwrap_or(text.len());
        self.suspect = text[clear..].to_owned();
        let end = if self.stops.keep || last { text.len() } else { clear };
        Released { text: text[sent..end].to_owned(), stopped: false }
    }

    /// Whether a special token, which is no part of the text, spells a stop string.
    pub fn is_stop(&self, marker: &[u8]) -> bool {
        self.stops.strings.iter().any(|stop| stop.as_bytes() == marker)
    }

    fn characters(&mut self, bytes: &[u8], last: bool) -> String {
        self.unfinished.extend_from_slice(bytes);
        let tail = self.unfinished.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let may_finish = !last && str::from_utf8(tail).is_err_and(|e| e.error_len().is_none());
        let whole = self.unfinished.len() - if may_finish { tail.len() } else { 0 };
        let text = String::from_utf8_lossy(&self.unfinished[..whole]).into_owned();
        self.unfinished.drain(..whole);
        text
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    /// The chunks that are sent for `tokens`, and whether a stop string ended them.
    fn chunks(tokens: &[impl AsRef<[u8]>], strings: &[String], keep: bool) -> (Vec<String>, bool) {
        let mut reply = ReplyText::new(Stops { strings: strings.to_vec(), keep });
        let mut chunks = Vec::new();
        for (i, token) in tokens.iter().enumerate() {
            let released = reply.push(token.as_ref(), i + 1 == tokens.len());
            chunks.push(released.text);
            if released.stopped {
                return (chunks, true);
            }
        }
        (chunks, false)
    }

    #[test]
    fn a_character_appears_whole_with_its_last_token() {
        let crab = "🦀".as_bytes();
        assert_eq!(chunks(&[&crab[..1], &crab[1..3], &crab[3..]], &[], false).0, ["", "", "🦀"]);
        assert_eq!(chunks(&[b"a", &crab[..3]], &[], false).0, ["a", "\u{FFFD}"]);
    }

    #[test]
    fn a_failed_match_is_released_at_once() {
        let (sent, stopped) = chunks(&["3, ", "4", ", ", "6", " 4"], &["4, 5".into()], false);
        assert_eq!(sent, ["3, ", "", "", "4, 6", " 4"]);
        assert!(!stopped);
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            cases: 2000,
            ..ProptestConfig::default()
        })]

        #[test]
        fn the_text_does_not_depend_on_how_tokens_cut_it(
            bytes in prop::collection::vec(prop::sample::select(&b"aab\xC3\xA9\xF0\x9F"[..]), 1..30),
            strings in prop::collection::vec("[abé]{1,4}", 0..3),
            size in 1..6usize,
            keep: bool,
        ) {
            let whole = String::from_utf8_lossy(&bytes);
            let stop = (1..=whole.len()).filter_map(|end| {
                let text = whole.get(..end)?;
                let longest = strings.iter().filter(|s| text.ends_with(*s)).map(String::len).max()?;
                Some(if keep { text } else { &text[..end - longest] })
            }).next();

            let (sent, stopped) = chunks(&bytes.chunks(size).collect::<Vec<_>>(), &strings, keep);
            prop_assert_eq!(sent.concat(), stop.unwrap_or(&whole));
            prop_assert_eq!(stopped, stop.is_some());
        }
    }
}
