//! Saved states, the prefix cache and context shift, as callers meet them.
//!
//! ```no_run
//! # use tokenloom::engine::{Engine, GenerateRequest, Message, Prompt, Start};
//! # async fn example(engine: Engine) -> Result<(), tokenloom::engine::Error> {
//! let mut request = GenerateRequest::new(Prompt::chat([Message::new("user", "And then?")]));
//! request.state.start = Some(Start::Continue("story".into()));
//! request.state.save = Some("story".into());
//! let generation = engine.generate(request).await?;
//! # Ok(())
//! # }
//! ```

use super::chat::Layout;
use super::images::Downloads;
use super::tokenizer::{CUT, Origin, Overflow};
use super::{Chat, Engine, Error, GenerateRequest, Invalid, Loaded, Message, Prompt};
use crate::TokenId;
use crate::backend::state::{Key, Opened, Save, StateError, StateInfo, Store};
use crate::backend::{CacheScope, CacheStatus, Request, Shift};
use std::sync::Arc;

/// Each shift in a reply computes most of a context again.
const MAX_SHIFTS: usize = 64;
/// Stands for the saved conversation, to find what the chat template writes after it.
const SO_FAR: &str = "\u{FDEF}";

/// What a request does with saved states, with the prefix cache, and with a context that is full.
/// Names are private to the request's [`CacheScope`].
#[derive(Clone, Debug, Default)]
pub struct StateOptions {
    pub start: Option<Start>,
    /// A name for the prompt and its reply. The last event comes once they are on the disk.
    pub save: Option<String>,
    /// Takes nothing from the prefix cache, and leaves nothing in it.
    pub bypasses_cache: bool,
    pub shift: Option<ContextShift>,
}

/// How a request uses the saved state of this name.
#[derive(Clone, Debug)]
pub enum Start {
    /// The prompt is complete. As far as it begins like the state, it need not be computed.
    Restore(String),
    /// The prompt follows the state's tokens, and may be empty. A chat has only the new messages.
    Continue(String),
}

/// Whenever the context is full, keeps the first `keep` tokens and drops the next `drop`.
#[derive(Clone, Copy, Debug, Default, serde::Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "an object")]
pub struct ContextShift {
    /// `None` is BOS, if the model begins its texts with one.
    pub keep: Option<usize>,
    /// `None` is half of what a prompt may have after `keep`.
    pub drop: Option<usize>,
    /// Also shifts the prompt once, full or not.
    pub now: bool,
}

impl Engine {
    /// A caller's saved states, by name.
    pub async fn states(&self, scope: CacheScope) -> Result<Vec<StateInfo>, Error> {
        self.on_disk(move |store| store.list(scope)).await
    }

    /// One state and its tokens, after a check of the whole file.
    pub async fn state(
        &self,
        scope: CacheScope,
        name: &str,
    ) -> Result<(StateInfo, Vec<TokenId>), Error> {
        let (_, key) = self.loaded.find_state(scope, name)?;
        self.on_disk(move |store| store.inspect(&key)).await
    }

    /// Also deletes a state that cannot be used.
    pub async fn delete_state(&self, scope: CacheScope, name: &str) -> Result<(), Error> {
        let (_, key) = self.loaded.find_state(scope, name)?;
        self.on_disk(move |store| store.delete(&key)).await
    }

    /// The tokens in the prompt of a chat that continues a state, even if they are too many.
    pub async fn count_continued(
        &self,
        scope: CacheScope,
        name: String,
        chat: Chat,
    ) -> Result<usize, Error> {
        let (permit, turn) = (self.permit()?, self.turn(&chat).await);
        let mut request = GenerateRequest { cache_scope: scope, ..Prompt::Chat(chat).into() };
        request.state.start = Some(Start::Continue(name));
        // It refuses any, as for a reply.
        self.loaded.take_images(&mut request, &mut Downloads::default()).await?;
        self.work(permit, move |loaded, _permit| {
            let (_turn, state) = (turn, loaded.stateful(&request)?);
            let earlier = state.earlier().unwrap_or_default();
            Ok(loaded.continued(earlier, request.prompt, loaded.listing_limit())?.0.len())
        })
        .await
    }

    /// What a caller has in the KV pool.
    pub async fn cache_status(&self, scope: CacheScope) -> Result<CacheStatus, Error> {
        Ok(self.backend.cache(scope, false).await?)
    }

    /// Empties a caller's part of the prefix cache, and forgets its images. Running requests and
    /// saved states stay.
    pub async fn clear_cache(&self, scope: CacheScope) -> Result<CacheStatus, Error> {
        self.loaded.images.iter().for_each(|images| images.forget(scope));
        Ok(self.backend.cache(scope, true).await?)
    }

    async fn on_disk<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Store) -> Result<T, StateError> + Send + 'static,
    ) -> Result<T, Error> {
        let store = self.loaded.store()?.clone();
        self.work_among(&self.clerks, self.permit()?, move |_, _permit| Ok(work(&store)?)).await
    }

    /// Gives a request the cells of its saved state. This may wait for other requests' to be taken.
    pub(super) async fn restore(
        &self,
        saved: Opened,
        request: &mut Request,
    ) -> Result<(), StateError> {
        // Cells have no logits.
        let most = if request.score_prompt { 0 } else { request.prompt.len() - 1 };
        let restored =
            self.loaded.store()?.restore(saved, &request.prompt[..most], request.adapter);
        request.restored = restored.await?;
        Ok(())
    }
}

/// A request's [`StateOptions`], checked.
pub(super) struct Stateful {
    pub saved: Option<Opened>,
    continues: bool,
    pub save: Option<Save>,
    pub shift: Option<Shift>,
    shifts_now: bool,
}

impl Stateful {
    /// The tokens that the prompt follows.
    pub fn earlier(&self) -> Option<&[TokenId]> {
        self.saved.as_ref().filter(|_| self.continues).map(|file| &file.head.tokens[..])
    }

    /// How many tokens a prompt may have before it is shifted down to `limit`.
    pub fn longest_prompt(&self, limit: usize) -> usize {
        if self.shift.is_some() { limit * MAX_SHIFTS } else { limit }
    }

    pub fn shift_prompt(&self, prompt: &mut Vec<TokenId>, limit: usize) -> Result<(), Invalid> {
        let Some(shift) = self.shift else { return Ok(()) };
        if self.shifts_now {
            let once = check(Shift { at: prompt.len(), ..shift })?;
            prompt.drain(once.due(prompt.len()).unwrap_or_default());
        }
        prompt.drain(Shift { at: limit + 1, ..shift }.due(prompt.len()).unwrap_or_default());
        Ok(())
    }

    /// The length of a reply that has `room` before its first shift, if it may shift.
    pub fn reply_length(
        &self,
        room: usize,
        asked: Option<usize>,
    ) -> Result<Option<usize>, Invalid> {
        let Some(Shift { drop, at, .. }) = self.shift else { return Ok(None) };
        let limit = room + MAX_SHIFTS * drop;
        match asked {
            Some(given) if given > limit => Err(Invalid::Shifts { most: MAX_SHIFTS, limit, given }),
            _ => Ok(Some(asked.unwrap_or(at.min(limit)))),
        }
    }
}

fn check(shift: Shift) -> Result<Shift, Invalid> {
    let Shift { keep, drop, at } = shift;
    shift.is_possible().then_some(shift).ok_or(Invalid::Shift { keep, drop, limit: at.max(1) - 1 })
}

impl Loaded {
    pub(super) fn stateful(&self, request: &GenerateRequest) -> Result<Stateful, Error> {
        let StateOptions { start, save, shift, .. } = &request.state;
        let continues = matches!(start, Some(Start::Continue(_)));
        if (continues || shift.is_some()) && (request.truncate.is_some() || request.score_prompt) {
            return Err(Invalid::State(
                "a prompt that continues a state or may be shifted cannot be truncated or echoed",
            )
            .into());
        }
        let find = |name: &String| self.find_state(request.cache_scope, name);
        let open = |(Start::Restore(name) | Start::Continue(name)): &Start| {
            find(name).and_then(|(store, key)| store.open(&key))
        };
        let limit = self.fit.max_input_tokens;
        let settle = |ContextShift { keep, drop, .. }| {
            let keep = keep.unwrap_or_else(|| self.vocab().frame().0.len());
            let drop = drop.unwrap_or(limit.saturating_sub(keep).div_ceil(2));
            let for_prompts = check(Shift { keep, drop, at: limit + 1 });
            for_prompts.map(|shift| Shift { at: self.fit.max_total_tokens, ..shift })
        };
        Ok(Stateful {
            save: save.as_ref().map(find).transpose()?.map(|(store, key)| Save::new(store, key)),
            shifts_now: shift.is_some_and(|shift| shift.now),
            shift: shift.map(settle).transpose()?,
            saved: start.as_ref().map(open).transpose()?,
            continues,
        })
    }

    /// The tokens of a prompt that follows `earlier`, how many characters it has, and its layout.
    pub(super) fn continued(
        &self,
        mut earlier: &[TokenId],
        prompt: Prompt,
        overflow: Overflow,
    ) -> Result<(Vec<TokenId>, usize, Layout), Error> {
        // After a cut, a text gets neither BOS nor SentencePiece's leading space.
        let encode = |text: &str| {
            let tokens = self.tokenizer.encode(&format!("{CUT}{text}"), Origin::Template, overflow);
            tokens.map(|tokens| (tokens, text.chars().count()))
        };
        let mut layout = Layout::default();
        let (tokens, characters) = match prompt {
            Prompt::Tokens(tokens) => (tokens, 0),
            Prompt::Text(text) => encode(&text.replace(CUT, &CUT.repeat(2)))?,
            Prompt::Chat(mut chat) => {
                let instructs = |m: &Message| ["system", "developer"].contains(&&*m.role);
                if chat.messages.is_empty() || chat.messages.iter().any(instructs) {
                    let rule =
                        "a chat that continues a state has new messages, and no system prompt";
                    return Err(Invalid::State(rule).into());
                }
                let before = [Message::new("user", "Hello"), Message::new("assistant", SO_FAR)];
                chat.messages.splice(..0, before);
                let text;
                (text, layout) = self.render(chat)?;
                let dropped = || Error::Template("it drops earlier replies".into());
                // The template closes the saved reply, whether the model did or not.
                if let [rest @ .., last] = earlier
                    && self.model.vocab().ends_generation(*last)
                {
                    earlier = rest;
                }
                encode(text.split_once(SO_FAR).ok_or_else(dropped)?.1)?
            }
        };
        Ok((self.tokenizer.fit([earlier, &tokens].concat(), true, overflow)?, characters, layout))
    }

    fn store(&self) -> Result<&Arc<Store>, StateError> {
        self.states.as_ref().ok_or(StateError::Off)
    }

    fn find_state(&self, scope: CacheScope, name: &str) -> Result<(Arc<Store>, Key), StateError> {
        Ok((self.store()?.clone(), Key::new(scope, name)?))
    }
}
