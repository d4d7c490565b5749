//! A reply on its way.

use super::{Error, ReplyParser};
use crate::backend::{Event, EventStream, GenerationError, Summary, Token};
use tokio_stream::StreamExt;

/// A request that the backend has taken. Dropping it cancels the request.
pub struct Generation {
    /// All that the backend reports, as a `Stream`. [`next`](Self::next) reads from it.
    pub events: EventStream,
    /// Splits the tokens of `events` into reasoning, text and calls.
    pub parser: ReplyParser,
    /// Of the prompt, after the chat template.
    pub prompt_characters: usize,
    pub prompt_tokens: usize,
    pub max_new_tokens: usize,
    pub(super) ending: Option<Result<Summary, ()>>,
}

impl Generation {
    /// The next token, or `None` after the last one or an error. It is safe to cancel.
    pub async fn next(&mut self) -> Option<Result<Token, Error>> {
        while self.ending.is_none() {
            match self.events.next().await.unwrap_or(Err(GenerationError::WorkerStopped)) {
                Ok(Event::Prompt(_)) => {}
                Ok(Event::Token(token)) => return Some(Ok(token)),
                Ok(Event::End(token, summary)) => {
                    self.ending = Some(Ok(summary));
                    return Some(Ok(token));
                }
                Err(error) => {
                    self.ending = Some(Err(()));
                    return Some(Err(error.into()));
                }
            }
        }
        None
    }

    /// Waits for the rest of the reply.
    pub async fn text(&mut self) -> Result<String, Error> {
        let mut text = String::new();
        while let Some(token) = self.next().await {
            text += &token?.text;
        }
        Ok(text)
    }

    /// Why the reply ended and what it took, once its last token has been read.
    pub fn summary(&self) -> Option<&Summary> {
        self.ending.as_ref()?.as_ref().ok()
    }
}
