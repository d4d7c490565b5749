//! From what a caller asks for to what the backend may trust. All of it blocks.

use super::chat::{ChatTemplate, Layout, Schemas};
use super::state::Stateful;
use super::tokenizer::{Origin, Overflow};
use super::{Chat, Error, GenerateRequest, Invalid, Loaded, Prompt, ReplyParser};
use crate::TokenId;
use crate::backend::state::Opened;
use crate::backend::{Request, Shown};
use crate::decode::{Grammar, GrammarSource, Logprobs, Stops};
use std::cell::Cell;
use tokio::sync::OwnedSemaphorePermit;

/// The worker compares the end of a reply with every stop string, at every token.
const MAX_STOP_BYTES: usize = 1024;

impl Loaded {
    /// Returns the request, the state that it starts from, how many characters its prompt has, and
    /// the parser for its reply.
    pub(super) fn validate(
        &self,
        request: GenerateRequest,
        images: Vec<Shown>,
        permit: OwnedSemaphorePermit,
    ) -> Result<(Request, Option<Opened>, usize, ReplyParser), Error> {
        self.check_model(&request)?;
        let state = self.stateful(&request)?;
        let GenerateRequest { sampling, logprobs, mut stops, cache_scope, .. } = request;
        self.check_sampling(&sampling)?;
        if request.max_new_tokens == Some(0) {
            return Err(Invalid::Range { name: "max_new_tokens", rule: "strictly positive" }.into());
        }
        stops.strings.retain(|stop| !stop.is_empty());
        self.check_limits(&stops, logprobs)?;

        let (mut prompt, characters, mut layout) =
            self.tokenize(request.prompt, &images, request.truncate, &state)?;
        state.shift_prompt(&mut prompt, self.fit.max_input_tokens)?;
        // Only a text can have images, and its ids are the tokenizer's.
        if images.is_empty() {
            self.check_ids(&prompt)?;
        }
        let limit = self.fit.max_total_tokens;
        let room = limit - prompt.len();
        let room = state.reply_length(room, request.max_new_tokens)?.unwrap_or(room);
        let max_new_tokens = request.max_new_tokens.unwrap_or(room);
        if max_new_tokens > room && !request.shortens_reply {
            let (prompt, reply) = (prompt.len(), max_new_tokens);
            return Err(Invalid::TotalLength { limit, prompt, reply }.into());
        }

        layout.find_specials(self.model.vocab());
        // A budget that cannot be reached needs no grammar.
        layout.budget.take_if(|budget| budget.get() >= max_new_tokens.min(room));
        // A format may well hold what looks like a call.
        layout.anchored |= request.grammar.is_some();
        let request = Request {
            grammar: self.grammar(&layout, request.grammar)?,
            adapter: request.adapter.map(|name| self.adapter(name)).transpose()?,
            score_prompt: request.score_prompt,
            permit: Some(permit),
            prompt,
            images,
            max_new_tokens: max_new_tokens.min(room),
            sampling,
            logprobs,
            stops,
            cache_scope,
            bypasses_cache: request.state.bypasses_cache,
            restored: None,
            save: state.save,
            shift: state.shift,
        };
        Ok((request, state.saved, characters, ReplyParser::new(layout)))
    }

    fn tokenize(
        &self,
        prompt: Prompt,
        images: &[Shown],
        truncate: Option<usize>,
        state: &Stateful,
    ) -> Result<(Vec<TokenId>, usize, Layout), Error> {
        let limit = self.fit.max_input_tokens;
        let overflow = match truncate {
            None => Overflow::Refuse(state.longest_prompt(limit)),
            Some(given) if (1..=limit).contains(&given) => Overflow::KeepLast(given),
            Some(given) => return Err(Invalid::Truncate { limit, given }.into()),
        };
        if let Some(earlier) = state.earlier() {
            return self.continued(earlier, prompt, overflow);
        }
        let encode = |text: &str, origin| match text {
            "" => Err(Error::from(Invalid::EmptyPrompt)),
            _ => Ok((self.encode_around(images, text, origin, overflow)?, text.chars().count())),
        };
        let mut layout = Layout::default();
        let (tokens, characters) = match prompt {
            Prompt::Tokens(tokens) => (self.tokenizer.fit(tokens, true, overflow)?, 0),
            Prompt::Text(text) => encode(&text, Origin::Caller)?,
            Prompt::Chat(chat) if chat.messages.is_empty() => (Vec::new(), 0),
            Prompt::Chat(chat) => {
                let text;
                (text, layout) = self.render(chat)?;
                encode(&text, Origin::Template)?
            }
        };
        if tokens.is_empty() {
            Err(Invalid::EmptyPrompt.into())
        } else {
            Ok((tokens, characters, layout))
        }
    }

    pub(super) fn render(&self, chat: Chat) -> Result<(String, Layout), Error> {
        let own = chat.template.as_ref().map(|own| ChatTemplate::of(own, self.vocab()));
        let template = own.as_ref().unwrap_or(&self.template);
        let template = template.as_ref().map_err(|e| Error::Template(e.clone()))?;
        let (tokenizer, has_opener) = (&self.tokenizer, Cell::new(false));
        let rendered = template.render(chat.clone(), &|text| {
            has_opener.set(has_opener.get() || tokenizer.could_open_marker(text));
            tokenizer.shield(text)
        })?;
        // A template that edits or joins texts can make a marker that none of them held. It then
        // writes more markers than it does when no text can begin one.
        if has_opener.get()
            && let Ok(safe) = template.render(chat, &|text| tokenizer.shield_fully(text))
            && tokenizer.count_markers(&rendered.0) > tokenizer.count_markers(&safe.0)
        {
            return Ok(safe);
        }
        Ok(rendered)
    }

    /// An agent has many tools, and must not lose them all to one schema that does not compile.
    fn grammar(
        &self,
        layout: &Layout,
        answer: Option<GrammarSource>,
    ) -> Result<Option<Grammar>, Error> {
        let compile = |schemas| {
            let source = layout.grammar(answer.clone(), schemas)?;
            source.map(|source| self.grammars.compile(source)).transpose()
        };
        let compiled = match compile(Schemas::Enforced) {
            Err(_) if layout.syntax.is_some() => compile(Schemas::Skipped),
            compiled => compiled,
        };
        compiled?.map(|compiled| self.grammars.admit(compiled)).transpose()
    }

    fn adapter(&self, name: String) -> Result<usize, Invalid> {
        self.adapters.iter().position(|loaded| *loaded == name).ok_or(Invalid::UnknownAdapter(name))
    }

    fn check_limits(&self, stops: &Stops, logprobs: Logprobs) -> Result<(), Invalid> {
        let (limit, given) = (self.limits.max_stop_sequences, stops.strings.len());
        if given > limit {
            return Err(Invalid::StopCount { limit, given });
        }
        if let Some(stop) = stops.strings.iter().find(|stop| stop.len() > MAX_STOP_BYTES) {
            return Err(Invalid::StopLength { limit: MAX_STOP_BYTES, given: stop.len() });
        }
        let limit = self.limits.max_top_n_tokens;
        match logprobs {
            Logprobs::Model { top } | Logprobs::Filtered { top } if top > limit => {
                Err(Invalid::TopTokens { limit, given: top })
            }
            _ => Ok(()),
        }
    }

    pub(super) fn check_ids<'a>(
        &self,
        ids: impl IntoIterator<Item = &'a TokenId>,
    ) -> Result<(), Invalid> {
        let size = self.model.vocab().size();
        let unknown = ids.into_iter().find(|&&id| id as usize >= size);
        unknown.map_or(Ok(()), |&id| Err(Invalid::UnknownToken { id, size }))
    }
}
