//! `echo`: a prompt and its scores, as the first tokens of its reply.

use crate::backend::{FinishReason, Summary, Token};
use crate::decode::Choice;
use crate::engine::Prompt;
use crate::llama::Vocab;
use crate::router::failure::Failure;
use std::sync::Arc;

#[derive(Clone)]
pub struct Echo {
    /// The prompt as the caller wrote it, unless it came as token ids.
    text: Option<Arc<str>>,
    /// No reply is wanted. The engine makes one token all the same.
    alone: bool,
}

impl Echo {
    pub fn new(prompt: &Prompt, alone: bool) -> Result<Echo, Failure> {
        match prompt {
            Prompt::Text(text) => Ok(Echo { text: Some(text.as_str().into()), alone }),
            Prompt::Tokens(_) => Ok(Echo { text: None, alone }),
            _ => Err(Failure::unsupported("echo")),
        }
    }

    /// The prompt's tokens, whose texts add up to the prompt's.
    pub fn tokens(&self, vocab: &Vocab, scores: Vec<Choice>) -> Vec<Token> {
        let bytes: Vec<u8> = scores.iter().flat_map(|s| vocab.bytes(s.token)).copied().collect();
        let text = self.text.as_deref().map_or_else(|| String::from_utf8_lossy(&bytes), Into::into);
        // Ends count back from the last, since a tokenizer may put BOS and a space before the text.
        let (mut start, mut bytes_left) = (0, bytes.len());
        let token = |Choice { token: id, logprob, top }| {
            bytes_left -= vocab.bytes(id).len();
            let end = text.floor_char_boundary(text.len().saturating_sub(bytes_left));
            let text = text[std::mem::replace(&mut start, end)..end].to_owned();
            Token { id, text, special: vocab.is_special(id), logprob, top }
        };
        scores.into_iter().map(token).collect()
    }

    /// Those of the generated `tokens` that follow the prompt. Corrects the `summary` to match.
    pub fn sequel<'a>(&self, tokens: &'a [Token], summary: &mut Summary) -> &'a [Token] {
        if self.alone {
            (summary.finish_reason, summary.generated_tokens) = (FinishReason::Length, 0);
        }
        if self.alone { &[] } else { tokens }
    }
}
