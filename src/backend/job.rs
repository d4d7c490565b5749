//! One request on the worker: its sampler, its text and the rules that end it.

use super::Shift;
use super::draft::Guesses;
use super::images::{is_stand_in, place};
use super::request::{Event, FinishReason, GenerationError, Request, Summary, Token};
use super::state::{Restored, Save};
use super::telemetry::{self, InTransit, Pace};
use crate::TokenId;
use crate::decode::{Choice, ReplyText, Sampler};
use crate::llama::{Context, Model, Tile, Vocab};
use crate::schedule::{Restore, Sequence, Slot};
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;
use tokio::sync::{OwnedSemaphorePermit, mpsc};

type Outcome = Result<Event, GenerationError>;

/// A request on its way to the worker.
pub struct Submission {
    pub request: Request,
    pub events: mpsc::UnboundedSender<Outcome>,
    queued: Instant,
    _in_transit: InTransit,
}

impl Submission {
    pub fn new(request: Request) -> (Submission, mpsc::UnboundedReceiver<Outcome>) {
        let (events, receiver) = mpsc::unbounded_channel();
        let queued = Instant::now();
        (Submission { request, events, queued, _in_transit: InTransit::new() }, receiver)
    }

    pub fn prompt_tokens(&self) -> usize {
        self.request.prompt.len()
    }

    pub fn refuse(self, fault: &'static str) {
        let _ = self.events.send(Err(GenerationError::Invalid(fault)));
    }

    /// Starts the job, or fails it if it breaks a promise that the worker relies on.
    pub fn accept(self, model: &Model, cells: usize) -> Option<Sequence<Job>> {
        let vocab = model.vocab();
        let Submission { request, events, queued, .. } = self;
        let biased = request.sampling.logit_bias.iter().map(|(token, _)| token);
        let (length, brought) =
            (request.prompt.len(), request.restored.as_ref().map(Restored::length));
        let longest = request.shift.map_or(length.saturating_add(request.max_new_tokens), |s| s.at);
        let text = Vec::from_iter(request.prompt.iter().copied().filter(|&id| !is_stand_in(id)));
        let tiles = place(&request.prompt, &request.images);
        let fault = if request.prompt.is_empty() || request.max_new_tokens == 0 {
            Some("it has no prompt, or asks for no tokens")
        } else if longest > cells {
            Some("it is longer than the KV pool")
        } else if request.shift.is_some_and(|shift| !shift.is_possible() || length >= shift.at) {
            Some("its context shift is impossible, or overdue")
        } else if brought.is_some_and(|brought| brought >= length || request.score_prompt) {
            Some("its saved cells cover tokens whose logits it needs")
        } else if (!model.generates_text() || !request.images.is_empty())
            && (request.score_prompt || request.shift.is_some() || request.save.is_some())
        {
            Some("only a decoder's prompt of text can be scored, shifted or saved")
        } else if text.iter().chain(biased).any(|&id| id as usize >= vocab.size()) {
            Some("a token id is not in the vocabulary")
        } else if tiles.is_none() {
            Some("its prompt does not match its images")
        } else if request.adapter.is_some_and(|adapter| adapter >= model.adapter_count()) {
            Some("its adapter is not loaded")
        } else {
            None
        };
        if let Some(fault) = fault {
            let _ = events.send(Err(GenerationError::Invalid(fault)));
            return None;
        }

        let Request { prompt, sampling, logprobs, grammar, .. } = request;
        // An encoder's prompt is no part of the text that the reply goes on with.
        let continues = model.generates_text();
        let history = if continues { &text[..] } else { &[] };
        let job = Job {
            drops_space: !continues && grammar.is_none(),
            events,
            sampler: Sampler::new(sampling, logprobs, grammar, history),
            text: ReplyText::new(request.stops),
            prompt_scores: vec![
                Choice { token: prompt[0], logprob: None, top: Vec::new() };
                request.score_prompt.into()
            ],
            tiles: tiles.unwrap_or_default(),
            guesses: Guesses::default(),
            suspect_until: 0,
            max_new_tokens: request.max_new_tokens,
            generated_tokens: 0,
            prompt_tokens: length,
            restored: request.restored,
            save: request.save,
            shift: request.shift,
            dropped_tokens: 0,
            queued,
            started: None,
            pace: Pace::new(queued),
            permit: request.permit,
        };
        let scope = match request.bypasses_cache {
            true => rand::random(),
            false => request.cache_scope.with_adapter(request.adapter),
        };
        let mut sequence = Sequence::new(prompt, scope, job);
        (sequence.brought, sequence.bypasses_cache) =
            (brought.unwrap_or(0), request.bypasses_cache);
        sequence.adapter = request.adapter;
        if request.score_prompt {
            sequence.first_output = 0;
        }
        Some(sequence)
    }
}

pub struct Job {
    events: mpsc::UnboundedSender<Outcome>,
    pub sampler: Sampler,
    text: ReplyText,
    /// Whether the next token opens a text, and so has the space that SentencePiece puts there.
    drops_space: bool,
    /// Those found so far, if they are wanted and not yet sent.
    prompt_scores: Vec<Choice>,
    /// Of the prompt's images, each with its first position. A preempted job needs them again.
    pub tiles: Vec<(usize, Arc<Tile>)>,
    pub guesses: Guesses,
    /// A step has failed in which it came to this position. Until there, it is computed alone.
    pub suspect_until: usize,
    max_new_tokens: usize,
    generated_tokens: usize,
    prompt_tokens: usize,
    restored: Option<Restored>,
    pub save: Option<Save>,
    shift: Option<Shift>,
    dropped_tokens: usize,
    queued: Instant,
    started: Option<Instant>,
    pace: Pace,
    permit: Option<OwnedSemaphorePermit>,
}

impl Restore<Job> for Context {
    fn restore(&mut self, slot: Slot, job: &mut Job) -> bool {
        job.restored.take().is_some_and(|restored| restored.import(self, slot))
    }
}

/// A reply's last token, or what went wrong.
pub type Ending = Result<(Token, FinishReason), GenerationError>;

impl Job {
    pub fn is_wanted(&self) -> bool {
        !self.events.is_closed()
    }

    /// Until the reply ends, or its context shifts.
    pub fn tokens_left(&self) -> usize {
        let room = self.shift.map_or(usize::MAX, |shift| shift.at.saturating_sub(self.length()));
        room.min(self.max_new_tokens - self.generated_tokens)
    }

    /// The tokens that its sequence must now drop, if any.
    pub fn shift(&mut self) -> Option<Range<usize>> {
        let dropped = self.shift?.due(self.length())?;
        self.dropped_tokens += dropped.len();
        self.guesses = Guesses::default();
        Some(dropped)
    }

    fn length(&self) -> usize {
        self.prompt_tokens + self.generated_tokens - self.dropped_tokens
    }

    pub fn mark_started(&mut self, cached_tokens: usize) {
        self.started.get_or_insert_with(|| {
            telemetry::count_prompt(self.prompt_tokens, cached_tokens);
            Instant::now()
        });
        // If it is still here, the prefix cache had the same.
        self.restored = None;
    }

    /// Scores the prompt's next `token`.
    pub fn score(&mut self, logits: &[f32], token: TokenId) -> Option<Ending> {
        let score = self.sampler.score(logits, token).map(|score| self.prompt_scores.push(score));
        score.err().map(|error| Err(error.into()))
    }

    /// Adds to `tokens` the one that `logits` give, and any that the grammar then forces.
    pub fn advance(
        &mut self,
        logits: &mut [f32],
        tokens: &mut Vec<TokenId>,
        vocab: &Vocab,
    ) -> Option<Ending> {
        if !self.prompt_scores.is_empty() {
            let _ = self.events.send(Ok(Event::Prompt(std::mem::take(&mut self.prompt_scores))));
        }
        let mut next = self.sampler.choose(logits).map(Some);
        loop {
            let choice = match next {
                Ok(choice) => choice?,
                Err(error) => return Some(Err(error.into())),
            };
            tokens.push(choice.token);
            match self.spell(choice, vocab) {
                (token, Some(reason)) => return Some(Ok((token, reason))),
                // A closed stream is noticed before the next step.
                (token, None) => drop(self.events.send(Ok(Event::Token(token)))),
            }
            next = if self.sampler.is_ready() { self.sampler.forced() } else { Ok(None) };
        }
    }

    fn spell(&mut self, choice: Choice, vocab: &Vocab) -> (Token, Option<FinishReason>) {
        let Choice { token: id, logprob, top } = choice;
        self.generated_tokens += 1;
        self.pace.token();
        let (special, bytes) = (vocab.is_special(id), vocab.bytes(id));
        let opens = std::mem::take(&mut self.drops_space);
        let bytes = bytes.strip_prefix(b" ").filter(|_| opens).unwrap_or(bytes);
        let reason = if vocab.ends_generation(id) {
            Some(FinishReason::EndOfGeneration)
        } else if special && self.text.is_stop(bytes) {
            Some(FinishReason::StopString)
        } else {
            (self.generated_tokens == self.max_new_tokens).then_some(FinishReason::Length)
        };
        let released = self.text.push(if special { &[] } else { bytes }, reason.is_some());
        let reason = if released.stopped { Some(FinishReason::StopString) } else { reason };
        (Token { id, text: released.text, special, logprob, top }, reason)
    }

    /// Sends a sequence's last event. If it is to be saved, that waits for the disk.
    pub fn end(sequence: Sequence<Job>, ending: Ending) {
        let cached_tokens = sequence.cached_tokens();
        let Job {
            events,
            prompt_tokens,
            generated_tokens,
            queued,
            started,
            permit,
            save,
            sampler,
            ..
        } = sequence.job;
        let last = ending.map(|(token, finish_reason)| {
            let summary = Summary {
                finish_reason,
                prompt_tokens,
                cached_tokens,
                generated_tokens,
                queued,
                started: started.unwrap_or(queued),
                sampling: sampler.spent(),
            };
            Event::End(token, summary)
        });
        let send = move |last| {
            // First, so that a client that has its reply can be admitted again at once.
            drop(permit);
            let _ = events.send(last);
        };
        match save.filter(|_| last.is_ok()) {
            None => send(last),
            Some(save) => save.write(sequence.tokens, sequence.adapter, |saved| {
                send(saved.map_err(GenerationError::Save).and(last));
            }),
        }
    }
}
