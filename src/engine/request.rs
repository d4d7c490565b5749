//! What a caller asks for, before it has been validated.

use super::{Chat, Message, StateOptions};
use crate::TokenId;
use crate::backend::CacheScope;
use crate::decode::{GrammarSource, Logprobs, Sampling, Stops};

/// A prompt, and how to reply to it.
#[derive(Clone, Debug)]
pub struct GenerateRequest {
    pub prompt: Prompt,
    /// Keeps only the prompt's last so many tokens, BOS among them. Without it, a prompt that is
    /// too long is refused.
    pub truncate: Option<usize>,
    /// `None` is all the room that the prompt leaves.
    pub max_new_tokens: Option<usize>,
    /// Whether a `max_new_tokens` over the room that the prompt leaves is lowered, or refused.
    pub shortens_reply: bool,
    pub sampling: Sampling,
    pub logprobs: Logprobs,
    /// Whether the events begin with the prompt's log-probabilities.
    pub score_prompt: bool,
    /// The name of a loaded adapter.
    pub adapter: Option<String>,
    pub stops: Stops,
    pub grammar: Option<GrammarSource>,
    pub cache_scope: CacheScope,
    pub state: StateOptions,
}

impl GenerateRequest {
    /// A greedy reply of any length.
    pub fn new(prompt: Prompt) -> GenerateRequest {
        GenerateRequest {
            prompt,
            truncate: None,
            max_new_tokens: None,
            shortens_reply: false,
            sampling: Sampling::default(),
            logprobs: Logprobs::None,
            score_prompt: false,
            adapter: None,
            stops: Stops::default(),
            grammar: None,
            cache_scope: CacheScope::default(),
            state: StateOptions::default(),
        }
    }
}

impl From<Prompt> for GenerateRequest {
    fn from(prompt: Prompt) -> GenerateRequest {
        GenerateRequest::new(prompt)
    }
}

/// What a reply follows.
#[derive(Clone, Debug)]
pub enum Prompt {
    /// Special tokens that it spells are read as such, and BOS is added if the model wants one.
    /// `![](URL)` is an [image](super::Image::markdown).
    Text(String),
    /// Special tokens that it spells stay text.
    Chat(Chat),
    Tokens(Vec<TokenId>),
}

impl Prompt {
    /// A chat of one message, the user's.
    pub fn user(text: impl Into<String>) -> Prompt {
        Prompt::chat([Message::new("user", text)])
    }

    pub fn chat(messages: impl Into<Vec<Message>>) -> Prompt {
        Prompt::Chat(Chat { messages: messages.into(), ..Chat::default() })
    }
}
