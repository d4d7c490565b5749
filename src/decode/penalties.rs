//! What lowers the logit of a token that has been seen.

use crate::TokenId;
use std::collections::{HashMap, VecDeque};

/// What lowers the logit of a token that has been seen.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Penalties {
    /// Divides it (or multiplies it, if negative) for a token in the prompt or reply. 1 is off.
    pub repetition: f32,
    /// TGI's frequency penalty: subtracted times the token's share of the prompt and reply.
    pub share: f32,
    /// OpenAI's: subtracted for each time that the reply has the token.
    pub frequency: f32,
    /// Subtracted if the reply has the token.
    pub presence: f32,
    /// Only the last so many tokens count as seen. `None` is all.
    pub window: Option<usize>,
    /// A token that is never penalized, such as the [newline](crate::llama::Vocab::newline).
    pub spared: Option<TokenId>,
}

impl Default for Penalties {
    fn default() -> Penalties {
        let (window, spared) = (None, None);
        Penalties { repetition: 1.0, share: 0.0, frequency: 0.0, presence: 0.0, window, spared }
    }
}

#[derive(Default)]
struct Seen {
    anywhere: u32,
    in_reply: u32,
}

/// The tokens in the penalties' window.
pub struct History {
    penalties: Penalties,
    /// Oldest first, each with whether it is the reply's.
    recent: VecDeque<(TokenId, bool)>,
    seen: HashMap<TokenId, Seen>,
}

impl History {
    /// `None` if no penalty is on.
    pub fn new(penalties: Penalties, prompt: &[TokenId]) -> Option<History> {
        (Penalties { window: None, spared: None, ..penalties } != Penalties::default()).then(|| {
            let mut history = History { penalties, recent: VecDeque::new(), seen: HashMap::new() };
            prompt.iter().for_each(|&token| history.add(token, false));
            history
        })
    }

    /// Adds a token of the reply.
    pub fn push(&mut self, token: TokenId) {
        self.add(token, true);
    }

    pub fn penalize(&self, logits: &mut [f32]) {
        let Penalties { repetition, share, frequency, presence, spared, .. } = self.penalties;
        let penalized = |&(&token, seen): &(_, &Seen)| seen.anywhere > 0 && Some(token) != spared;
        for (&token, seen) in self.seen.iter().filter(penalized) {
            let logit = &mut logits[token as usize];
            *logit = if *logit < 0.0 { *logit * repetition } else { *logit / repetition };
            *logit -= share * seen.anywhere as f32 / self.recent.len() as f32
                + frequency * seen.in_reply as f32
                + presence * seen.in_reply.min(1) as f32;
            *logit = logit.clamp(f32::MIN, f32::MAX);
        }
    }

    fn add(&mut self, token: TokenId, in_reply: bool) {
        self.recent.push_back((token, in_reply));
        let seen = self.seen.entry(token).or_default();
        seen.anywhere += 1;
        seen.in_reply += u32::from(in_reply);

        let is_over = self.penalties.window.is_some_and(|window| self.recent.len() > window);
        if let Some((oldest, in_reply)) = self.recent.pop_front_if(|_| is_over) {
            let seen = self.seen.entry(oldest).or_default();
            seen.anywhere -= 1;
            seen.in_reply -= u32::from(in_reply);
        }
    }
}
