//! Replies from a decoder. A step is plan, decode, sample, commit.

use super::cache::CacheCall;
use super::draft::Drafter;
use super::job::{Job, Submission};
use super::telemetry::{self, Load, Step};
use super::thread::Generator;
use super::{Batching, StartError};
use crate::llama::{Context, ContextOptions, Model, Placed, Row};
use crate::model::fit::Fit;
use crate::schedule::{Capacity, Chunk, Memory, Plan, Scheduler, Slot};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

/// Slots that only the cache uses. llama.cpp keeps a row of logits for each slot.
const CACHE_SLOTS: usize = 32;
/// Between looks at a slow grammar, when there is nothing else to compute.
const NAP: Duration = Duration::from_micros(500);

impl Memory for Context {
    fn share(&mut self, from: Slot, to: Slot, length: usize) {
        Context::share(self, from, to, length);
    }

    fn truncate(&mut self, slot: Slot, length: usize) {
        Context::truncate(self, slot, length);
    }

    fn can_resume(&self, slot: Slot, position: usize) -> bool {
        Context::can_resume(self, slot, position)
    }
}

pub struct Worker {
    model: Arc<Model>,
    context: Context,
    scheduler: Scheduler<Job>,
    drafter: Option<Drafter>,
    load: Load,
}

impl Worker {
    pub fn new(
        model: Arc<Model>,
        draft_model: Option<Arc<Model>>,
        fit: Fit,
        batching: Batching,
    ) -> Result<Worker, StartError> {
        let rewinds = !model.has_running_state();
        let (cells, rows) = (fit.pool_tokens, fit.step_rows);
        let (most_slots, most_running) = match rewinds {
            true => (rows.min(Context::MAX_SEQUENCES), rows.min(Context::MAX_SEQUENCES) - 1),
            false => (fit.state_slots, fit.state_slots * 2 / 3),
        };
        let running = batching.max_size.clamp(1, most_running);
        let slots = most_slots.min(running + CACHE_SLOTS);
        let options = ContextOptions { cells, sequences: slots, rows, threads: fit.threads };
        let mut context = Context::new(model.clone(), options)?;
        context.warm_up()?;

        if !model.is_invariant() {
            tracing::warn!(
                "Stock kernels compute part of this model: a reply can vary with its batch"
            );
        }
        let drafter = batching.speculate.then(|| Drafter::new(&context, draft_model));
        let mut worker = Worker {
            model,
            drafter: drafter.transpose()?.flatten(),
            context,
            scheduler: Scheduler::new(Capacity { cells, slots, running, rows, rewinds }),
            load: Load::default(),
        };
        worker.report_load();
        Ok(worker)
    }
}

impl Generator for Worker {
    fn is_idle(&self) -> bool {
        self.scheduler.waiting() + self.scheduler.running() == 0
    }

    fn answer(&mut self, call: CacheCall) {
        call.answer(&mut self.scheduler, &mut self.context);
    }

    fn rest(&self) {
        self.context.rest();
    }

    fn accept(&mut self, group: Vec<Submission>) {
        let cells = self.context.options().cells;
        for sequence in group.into_iter().filter_map(|new| new.accept(&self.model, cells)) {
            self.scheduler.add(sequence);
        }
    }

    fn step(&mut self) {
        let began = Instant::now();
        self.scheduler.retain(&mut self.context, Job::is_wanted);
        self.scheduler.pause(|job| job.sampler.is_ready());
        if let Some(drafter) = &mut self.drafter {
            drafter.propose(&mut self.scheduler);
        }
        let Plan { chunks, adapter, admitted } = self.scheduler.plan(&mut self.context);
        self.report_load();
        if chunks.is_empty() {
            if !self.is_idle() {
                self.rest();
                thread::sleep(NAP);
            }
            return;
        }
        self.context.use_adapter(adapter);
        let has_prompt = chunks.iter().any(|c| !self.scheduler.sequence(c.slot).is_streaming());
        let mut step = Step::planned(began, has_prompt);
        step.admitted(admitted, self.scheduler.running() - admitted);
        let (suspects, others): (Vec<_>, Vec<_>) = chunks.into_iter().partition(|chunk| {
            chunk.positions.start < self.scheduler.sequence(chunk.slot).job.suspect_until
        });
        for group in suspects.chunks(1).chain([&others[..]]).filter(|group| !group.is_empty()) {
            self.compute(group, &mut step);
        }
        step.end();
    }
}

impl Worker {
    fn compute(&mut self, chunks: &[Chunk], step: &mut Step) {
        let (rows, tiles) = (self.rows(chunks), self.tiles(chunks));
        let outcome = self.context.decode_with(&rows, &tiles);
        step.forwarded(outcome.is_ok());
        let Err(error) = outcome else {
            let mut first_row = 0;
            for chunk in chunks {
                self.settle(chunk, first_row);
                first_row += chunk.positions.len();
            }
            return;
        };
        if let [alone] = chunks {
            let sequence = self.scheduler.abandon(alone.slot, &mut self.context);
            self.report_load();
            return Job::end(sequence, Err(error.into()));
        }
        // Each is tried alone, so that only the sequence at fault fails.
        let mut retried = Vec::new();
        for chunk @ &Chunk { slot, ref positions, .. } in chunks {
            let began = |tile: &Placed| tile.sequence == slot && tile.start < positions.start;
            if self.context.can_take_back() && !tiles.iter().any(began) {
                self.context.truncate(slot, positions.start);
                retried.push(chunk.clone());
            } else {
                self.scheduler.sequence(slot).job.suspect_until = positions.end;
                self.scheduler.restart(slot, &mut self.context);
            }
        }
        retried.chunks(1).for_each(|alone| self.compute(alone, step));
    }

    /// Those that the chunks have rows of.
    fn tiles(&mut self, chunks: &[Chunk]) -> Vec<Placed> {
        let mut tiles = Vec::new();
        for Chunk { slot, positions, .. } in chunks {
            for &(start, ref tile) in &self.scheduler.sequence(*slot).job.tiles {
                if start < positions.end && positions.start < start + tile.rows() {
                    tiles.push(Placed { tile: tile.clone(), sequence: *slot, start });
                }
            }
        }
        tiles
    }

    fn rows(&mut self, chunks: &[Chunk]) -> Vec<Row> {
        let mut rows = Vec::new();
        for &Chunk { slot, ref positions, first_output } in chunks {
            let sequence = self.scheduler.sequence(slot);
            sequence.job.mark_started(sequence.cached_tokens());
            let tokens = sequence.tokens[positions.start..].iter().chain(&sequence.draft);
            rows.extend(positions.clone().zip(tokens).map(|(position, &token)| Row {
                token,
                sequence: slot,
                position,
                wants_logits: position >= first_output,
            }));
        }
        rows
    }

    /// Samples from a computed chunk, whose rows begin at `first_row`, and commits it.
    fn settle(&mut self, chunk: &Chunk, first_row: usize) {
        let sequence = self.scheduler.sequence(chunk.slot);
        let row = |position| first_row + position - chunk.positions.start;
        let known = sequence.tokens.len();
        let mut ending =
            (chunk.first_output..chunk.positions.end.min(known - 1)).find_map(|position| {
                sequence
                    .job
                    .score(self.context.logits(row(position)), sequence.tokens[position + 1])
            });
        // The logits after a drafted token count only if the reply has taken the same path.
        while ending.is_none()
            && sequence.tokens.len() <= chunk.positions.end
            && sequence.draft.starts_with(&sequence.tokens[known..])
            && (sequence.tokens.len() == known || sequence.job.sampler.is_ready())
        {
            let logits = self.context.logits(row(sequence.tokens.len() - 1));
            ending = sequence.job.advance(logits, &mut sequence.tokens, self.model.vocab());
        }

        let drafted = sequence.draft.len();
        let accepted = self.scheduler.commit(chunk, &mut self.context);
        if drafted > 0 {
            telemetry::count_drafts(drafted, accepted);
        }
        let job = &mut self.scheduler.sequence(chunk.slot).job;
        if let Some(ending) = ending {
            job.save.iter_mut().for_each(|save| save.export(&mut self.context, chunk.slot));
            let sequence = self.scheduler.finish(chunk.slot, &mut self.context);
            self.report_load();
            Job::end(sequence, ending);
        } else if let Some(dropped) = job.shift() {
            self.scheduler.shift(chunk.slot, dropped, &mut self.context);
        }
    }

    fn report_load(&mut self) {
        let scheduler = &self.scheduler;
        self.load.report_replies(scheduler.waiting(), scheduler.sequences(), scheduler.pool_use());
    }
}
