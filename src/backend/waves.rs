//! Replies from an encoder-decoder model.
//!
//! llama.cpp holds one result of the encoder, for all the sequences that were encoded together: a
//! wave. Others can join only when a new wave replaces it. The replies that are still running then
//! have their prompts encoded again, and go on from where they were.

use super::job::{Ending, Job, Submission};
use super::telemetry::{Load, Step};
use super::thread::Generator;
use super::{Batching, StartError};
use crate::TokenId;
use crate::llama::{Context, ContextOptions, DecodeError, EncoderDecoder, Model, Row, Source};
use crate::model::fit::Fit;
use crate::schedule::{Sequence, Slot};
use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

/// Prompt tokens in a wave, unless one prompt has more. The encoder's mask and position bias grow
/// with their square.
const WAVE_TOKENS: usize = 512;
/// Steps for which a wave is left alone, so that encoding it again takes little of the time.
const WAVE_STEPS: usize = 16;
/// Cells that a reply must find free to start, for itself and for each that is running.
const HEADROOM: usize = 32;

struct Reply {
    sequence: Sequence<Job>,
    prompt_length: usize,
    slot: Slot,
    /// Positions in the pool. The first is the model's opener, and the reply's tokens follow.
    decoded: usize,
}

impl Reply {
    fn prompt(&self) -> &[TokenId] {
        &self.sequence.tokens[..self.prompt_length]
    }

    /// The positions that must be decoded before its next token is known.
    fn positions(&self) -> usize {
        1 + self.sequence.tokens.len() - self.prompt_length
    }
}

pub struct Waves {
    model: Arc<Model>,
    context: EncoderDecoder,
    fit: Fit,
    waiting: VecDeque<Reply>,
    /// Oldest first.
    running: Vec<Reply>,
    /// Since the wave was encoded.
    steps: usize,
    load: Load,
}

impl Waves {
    pub fn new(model: Arc<Model>, fit: Fit, batching: Batching) -> Result<Waves, StartError> {
        let cells = fit.pool_tokens;
        let rows = WAVE_TOKENS.max(fit.max_input_tokens).min(cells);
        let sequences = batching.max_size.clamp(1, Context::MAX_SEQUENCES).min(rows);
        let options = ContextOptions { cells, sequences, rows, threads: fit.threads };
        let mut context = EncoderDecoder::new(model.clone(), options)?;

        // Touches every weight, and has llama.cpp size its buffers for a full wave.
        let tokens = &vec![0; WAVE_TOKENS.min(rows)];
        context.encode(&[Source { sequence: 0, tokens, decoded: 0 }], None)?;
        context.decode(&[Row::PROBE])?;
        context.clear(0);

        let (waiting, running, load) = Default::default();
        let mut waves = Waves { model, context, fit, waiting, running, steps: 0, load };
        waves.report_load();
        Ok(waves)
    }

    fn prompt_tokens(&self) -> usize {
        self.running.iter().map(|reply| reply.prompt_length).sum()
    }

    fn cells(&self) -> usize {
        self.running.iter().map(Reply::positions).sum()
    }

    /// Sends the youngest replies back to the queue, until the pool holds the next step.
    fn make_room(&mut self) {
        while self.cells() > self.fit.pool_tokens
            && let Some(reply) = self.running.pop()
        {
            self.context.clear(reply.slot);
            self.waiting.push_front(Reply { decoded: 0, ..reply });
        }
    }

    /// Starts replies in the order of their arrival, and returns how many.
    fn admit(&mut self) -> usize {
        let before = self.running.len();
        let mut slots = 0..self.context.options().sequences;
        while self.waiting.front().is_some_and(|next| self.has_room_for(next))
            && let Some(slot) = slots.find(|&slot| self.running.iter().all(|r| r.slot != slot))
            && let Some(mut reply) = self.waiting.pop_front()
        {
            reply.sequence.job.mark_started(0);
            self.running.push(Reply { slot, ..reply });
        }
        self.running.len() - before
    }

    fn has_room_for(&self, next: &Reply) -> bool {
        let cells = self.cells() + next.positions() + HEADROOM * (self.running.len() + 1);
        self.running.first().is_none_or(|oldest| {
            oldest.sequence.adapter == next.sequence.adapter
                && self.prompt_tokens() + next.prompt_length <= self.wave_tokens()
                && cells <= self.fit.pool_tokens
        })
    }

    fn wave_tokens(&self) -> usize {
        self.model.pass_tokens(WAVE_TOKENS).min(self.context.options().rows)
    }

    fn encode(&mut self) -> Result<(), DecodeError> {
        self.steps = 0;
        let sources = self.running.iter().map(|reply| Source {
            sequence: reply.slot,
            tokens: reply.prompt(),
            decoded: reply.decoded,
        });
        self.context.encode(&Vec::from_iter(sources), self.running[0].sequence.adapter)
    }

    /// Returns the row of each reply's logits, if the step has reached its last token.
    fn decode(&mut self) -> Result<Vec<Option<usize>>, DecodeError> {
        self.steps += 1;
        let opener = self.model.reply_opener();
        // Each has a row. More are for tokens that were forced, or that must be decoded again.
        let mut spare = self.context.options().rows - self.running.len();
        let (mut rows, mut outputs) = (Vec::new(), Vec::new());
        for reply in &mut self.running {
            let (start, known) = (reply.decoded, reply.positions());
            reply.decoded = known.min(start + 1 + spare);
            spare -= reply.decoded - (start + 1);
            rows.extend((start..reply.decoded).map(|position| Row {
                token: match position {
                    0 => opener,
                    _ => reply.sequence.tokens[reply.prompt_length + position - 1],
                },
                sequence: reply.slot,
                position,
                wants_logits: position + 1 == known,
            }));
            outputs.push((reply.decoded == known).then(|| rows.len() - 1));
        }
        self.context.decode(&rows).map(|()| outputs)
    }

    fn advance(&mut self, index: usize, row: usize) -> Option<Ending> {
        let Sequence { job, tokens, .. } = &mut self.running[index].sequence;
        job.advance(self.context.logits(row), tokens, self.model.vocab())
    }

    fn report_load(&mut self) {
        let pool_use = (self.cells() as f64 / self.fit.pool_tokens as f64).min(1.0);
        let running = self.running.iter().map(|reply| &reply.sequence);
        self.load.report_replies(self.waiting.len(), running, pool_use);
    }
}

impl Generator for Waves {
    fn accept(&mut self, group: Vec<Submission>) {
        for submission in group {
            if submission.prompt_tokens() > self.context.options().rows {
                submission.refuse("its prompt is longer than the encoder takes");
            } else if let Some(sequence) = submission.accept(&self.model, self.fit.pool_tokens) {
                let prompt_length = sequence.tokens.len();
                self.waiting.push_back(Reply { sequence, prompt_length, slot: 0, decoded: 0 });
            }
        }
    }

    fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.running.is_empty()
    }

    fn step(&mut self) {
        let began = Instant::now();
        self.waiting.retain(|reply| reply.sequence.job.is_wanted());
        for gone in self.running.extract_if(.., |reply| !reply.sequence.job.is_wanted()) {
            self.context.clear(gone.slot);
        }
        self.make_room();
        let may_renew = self.running.is_empty() || self.steps >= WAVE_STEPS;
        let admitted = if may_renew { self.admit() } else { 0 };
        self.report_load();
        if self.running.is_empty() {
            return;
        }

        let renews = admitted > 0;
        let mut step = Step::planned(began, renews);
        step.admitted(admitted, self.running.len() - admitted);
        let outputs = if renews { self.encode() } else { Ok(()) }.and_then(|()| self.decode());
        step.forwarded(outputs.is_ok());
        for index in (0..self.running.len()).rev() {
            let ending = match &outputs {
                Ok(rows) => rows[index].and_then(|row| self.advance(index, row)),
                Err(error) => Some(Err(error.clone().into())),
            };
            if let Some(ending) = ending {
                let reply = self.running.remove(index);
                self.context.clear(reply.slot);
                self.report_load();
                Job::end(reply.sequence, ending);
            }
        }
        step.end();
    }
}
