//! Which tokens each step computes. A pure state machine: no clock, no tokio and no llama.cpp.
//!
//! There are no phases. Each sequence has a count of computed tokens that chases the count of
//! tokens it holds, under one budget. That rule covers chunked prompts, cache hits, preemption,
//! drafts and forced tokens.

mod pool;
#[cfg(test)]
mod simulation;

pub use pool::{BLOCK, Memory, Restore, Scope, Slot, TIED, Usage};

use crate::TokenId;
use pool::{Hit, Pool, cacheable};
use std::collections::VecDeque;
use std::ops::Range;

/// Beside live streams a step takes at most this many prompt tokens, so that they keep flowing.
pub const PROMPT_TOKENS_BESIDE_STREAMS: usize = 256;

/// A sequence takes at most this many rows of logits from a step, since they are large.
const MAX_OUTPUTS: usize = 64;
/// A step has one adapter, and a change is slow. So each keeps its turn for this many steps.
const TURN_STEPS: usize = 8;

#[derive(Clone, Copy, Debug)]
pub struct Capacity {
    /// Tokens in the KV pool.
    pub cells: usize,
    /// Sequences that the pool can hold, running or cached. More than `running`.
    pub slots: usize,
    pub running: usize,
    /// Tokens in one step. At least `running`.
    pub rows: usize,
    /// Whether a sequence can be cut back to an earlier token. A running state cannot.
    pub rewinds: bool,
}

/// A request in the scheduler's care.
pub struct Sequence<J> {
    /// The prompt, and the reply so far.
    pub tokens: Vec<TokenId>,
    /// A guess at what follows `tokens`, for the next step to check if it has room.
    pub draft: Vec<TokenId>,
    pub job: J,
    /// All sequences of one scope must have the same.
    pub adapter: Option<usize>,
    /// The first position whose logits the job still needs: the last, unless it scores its prompt.
    pub first_output: usize,
    /// For how many of the first tokens the job has brought cells. At most `first_output`.
    pub brought: usize,
    /// Whether it takes nothing from the cache and leaves nothing there. It needs a scope of its own.
    pub bypasses_cache: bool,
    is_paused: bool,
    prompt_length: usize,
    scope: Scope,
    cached: Option<usize>,
}

impl<J> Sequence<J> {
    pub fn new(prompt: Vec<TokenId>, scope: Scope, job: J) -> Sequence<J> {
        let prompt_length = prompt.len();
        Sequence {
            tokens: prompt,
            draft: Vec::new(),
            job,
            adapter: None,
            first_output: prompt_length - 1,
            brought: 0,
            bypasses_cache: false,
            is_paused: false,
            prompt_length,
            scope,
            cached: None,
        }
    }

    /// How much of the prompt came from the cache.
    pub fn cached_tokens(&self) -> usize {
        self.cached.unwrap_or(0)
    }

    pub fn is_streaming(&self) -> bool {
        self.tokens.len() > self.prompt_length
    }

    /// What a cache may cover. It has no logits.
    fn reusable(&self) -> &[TokenId] {
        let known = if self.bypasses_cache { 0 } else { self.first_output };
        &self.tokens[..cacheable(&self.tokens[..known])]
    }
}

/// One sequence's part in a step.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Chunk {
    pub slot: Slot,
    /// Positions to compute: of the sequence's tokens and, past their end, of its draft.
    pub positions: Range<usize>,
    /// From this position on, logits are wanted.
    pub first_output: usize,
}

/// One step.
pub struct Plan {
    /// Empty only if there are no sequences, or some are paused.
    pub chunks: Vec<Chunk>,
    pub adapter: Option<usize>,
    /// How many sequences start to run with it.
    pub admitted: usize,
}

struct Running<J> {
    slot: Slot,
    sequence: Sequence<J>,
    /// The length of a prefix of it that another sequence waits for.
    awaited: usize,
}

impl<J> Running<J> {
    /// Gives up its slot. What it has computed stays in the cache.
    fn stop(self, pool: &mut Pool, memory: &mut impl Memory) -> Sequence<J> {
        match self.sequence.bypasses_cache {
            true => pool.clear(self.slot, memory),
            false => pool.release(self.slot, memory),
        }
        Sequence { draft: Vec::new(), ..self.sequence }
    }
}

pub struct Scheduler<J> {
    capacity: Capacity,
    pool: Pool,
    waiting: VecDeque<Sequence<J>>,
    /// Oldest first.
    running: Vec<Running<J>>,
    /// The adapter whose turn it is, and the steps that it has had.
    turn: (Option<usize>, usize),
}

impl<J> Scheduler<J> {
    pub fn new(capacity: Capacity) -> Scheduler<J> {
        assert!(capacity.running < capacity.slots && capacity.running <= capacity.rows);
        let pool = Pool::new(capacity.cells, capacity.slots, capacity.rewinds);
        Scheduler { capacity, pool, waiting: VecDeque::new(), running: Vec::new(), turn: (None, 0) }
    }

    /// Queues a sequence, which must never grow past the pool's size.
    pub fn add(&mut self, sequence: Sequence<J>) {
        self.waiting.push_back(sequence);
    }

    pub fn waiting(&self) -> usize {
        self.waiting.len()
    }

    pub fn running(&self) -> usize {
        self.running.len()
    }

    /// Those that are running.
    pub fn sequences(&self) -> impl ExactSizeIterator<Item = &Sequence<J>> {
        self.running.iter().map(|running| &running.sequence)
    }

    /// The part of the pool that running sequences hold, from 0 to 1.
    pub fn pool_use(&self) -> f64 {
        (self.pool.pinned(Hit::default()) * BLOCK) as f64 / self.capacity.cells as f64
    }

    /// The sequences that lack only the next token, and so could check a draft.
    pub fn draftable(&mut self) -> impl Iterator<Item = (Slot, &mut Sequence<J>)> {
        self.running
            .iter_mut()
            .map(|running| (running.slot, &mut running.sequence))
            .filter(|(_, s)| !s.is_paused)
            .filter(|(slot, s)| self.pool.tokens(*slot).len() + 1 == s.tokens.len())
    }

    /// Tokens that running sequences hold and have not computed.
    pub fn backlog(&self) -> usize {
        self.running.iter().map(|running| self.pending(running)).sum()
    }

    /// Drops the sequences whose job is no longer `wanted`.
    pub fn retain(&mut self, memory: &mut impl Memory, wanted: impl Fn(&J) -> bool) {
        self.waiting.retain(|sequence| wanted(&sequence.job));
        for gone in self.running.extract_if(.., |running| !wanted(&running.sequence.job)) {
            gone.stop(&mut self.pool, memory);
        }
    }

    /// Leaves out of the next step the sequences whose job is not `ready` for logits.
    pub fn pause(&mut self, mut ready: impl FnMut(&mut J) -> bool) {
        let running = self.running.iter_mut().map(|running| &mut running.sequence);
        for sequence in running.chain(&mut self.waiting) {
            sequence.is_paused = !ready(&mut sequence.job);
        }
    }

    /// What the running sequences of these scopes hold, and what their cached ones hold besides.
    pub fn usage(&self, scopes: &[Scope]) -> [Usage; 2] {
        self.pool.usage(scopes)
    }

    pub fn clear_cache(&mut self, scopes: &[Scope], memory: &mut impl Memory) {
        self.pool.clear_cached(scopes, memory);
    }

    /// Decides the next step, and makes room for it.
    pub fn plan(&mut self, memory: &mut impl Restore<J>) -> Plan {
        self.grow_running(memory);
        let kept = self.running.len();
        self.admit(memory);
        self.pass_turn();
        let counts = self.share_budget();
        let mut spare = self.capacity.rows - counts.iter().sum::<usize>();

        let mut chunks = Vec::new();
        for (Running { slot, sequence, .. }, count) in self.running.iter_mut().zip(counts) {
            let (start, length) = (self.pool.tokens(*slot).len(), sequence.tokens.len());
            let drafts = if start + count == length { sequence.draft.len().min(spare) } else { 0 };
            let fits = self.pool.reserve(*slot, length + drafts, memory);
            sequence.draft.truncate(if fits { drafts } else { 0 });
            spare -= sequence.draft.len();
            if count > 0 {
                let positions = start..start + count + sequence.draft.len();
                chunks.push(Chunk { slot: *slot, positions, first_output: sequence.first_output });
            }
        }
        Plan { chunks, adapter: self.turn.0, admitted: self.running.len() - kept }
    }

    /// The running sequence in a slot.
    pub fn sequence(&mut self, slot: Slot) -> &mut Sequence<J> {
        let index = self.index(slot);
        &mut self.running[index].sequence
    }

    /// Records that `chunk` was computed, once the tokens that it gave are in its sequence.
    /// Returns how many tokens of its draft were right.
    pub fn commit(&mut self, chunk: &Chunk, memory: &mut impl Memory) -> usize {
        let index = self.index(chunk.slot);
        let sequence = &mut self.running[index].sequence;
        let draft = std::mem::take(&mut sequence.draft);
        let known = chunk.positions.end - draft.len();
        let accepted = common_prefix(&draft, &sequence.tokens[known..]);
        // The last token is never left computed, so that a saved sequence can go on from it.
        let end = (known + accepted).min(known.max(sequence.tokens.len() - 1));
        if end < chunk.positions.end {
            memory.truncate(chunk.slot, end);
        }
        self.pool.extend(chunk.slot, &sequence.tokens[chunk.positions.start..end]);
        if end > chunk.first_output {
            sequence.first_output =
                if sequence.is_streaming() { sequence.tokens.len() - 1 } else { end };
        }
        if !self.capacity.rewinds && !sequence.is_streaming() && end == sequence.reusable().len() {
            self.pool.snapshot(chunk.slot, memory);
        }
        accepted
    }

    /// Ends a sequence. What it has computed stays in the cache.
    pub fn finish(&mut self, slot: Slot, memory: &mut impl Memory) -> Sequence<J> {
        self.running.remove(self.index(slot)).stop(&mut self.pool, memory)
    }

    /// Drops tokens from a sequence. What is left is a new prompt, and the first in the queue.
    pub fn shift(&mut self, slot: Slot, dropped: Range<usize>, memory: &mut impl Memory) {
        let mut sequence = self.finish(slot, memory);
        sequence.tokens.drain(dropped);
        let length = sequence.tokens.len();
        (sequence.prompt_length, sequence.first_output) = (length, length - 1);
        self.waiting.push_front(sequence);
    }

    /// Ends a sequence whose cells cannot be trusted.
    pub fn abandon(&mut self, slot: Slot, memory: &mut impl Memory) -> Sequence<J> {
        self.pool.clear(slot, memory);
        self.running.remove(self.index(slot)).sequence
    }

    /// Drops the cells of a sequence, which is then the first in the queue to be computed again.
    pub fn restart(&mut self, slot: Slot, memory: &mut impl Memory) {
        let sequence = self.abandon(slot, memory);
        self.waiting.push_front(Sequence { draft: Vec::new(), ..sequence });
    }

    fn index(&self, slot: Slot) -> usize {
        self.running.iter().position(|running| running.slot == slot).expect("a running slot")
    }

    fn pending(&self, running: &Running<J>) -> usize {
        running.sequence.tokens.len() - self.pool.tokens(running.slot).len()
    }

    /// Gives each running sequence cells for all its tokens, at the cost of the youngest ones.
    fn grow_running(&mut self, memory: &mut impl Memory) {
        let mut next = 0;
        while let Some(Running { slot, sequence, .. }) = self.running.get(next) {
            if self.pool.reserve(*slot, sequence.tokens.len(), memory) {
                next += 1;
            } else if let Some(youngest) = self.running.pop() {
                self.waiting.push_front(youngest.stop(&mut self.pool, memory));
            }
        }
    }

    fn admit(&mut self, memory: &mut impl Restore<J>) {
        let mut next = 0;
        while let Some(sequence) = self.waiting.get(next)
            && self.running.len() < self.capacity.running
        {
            let hit = self.pool.find(&sequence.scope, sequence.reusable(), memory);
            // Cells that are in the pool already take no more room, which is worth a few tokens.
            let restores = sequence.brought >= hit.length + if hit.length > 0 { BLOCK } else { 1 };
            let (hit, brought) =
                if restores { (Hit::default(), sequence.brought) } else { (hit, 0) };
            if let Some((length, owner)) = self.soon_cached(sequence)
                && length > hit.length.max(brought)
            {
                self.running[owner].awaited = length;
                next += 1;
                continue;
            }
            // A spare block for each running sequence, or their next step could undo this.
            let length = sequence.tokens.len();
            if !self.pool.has_room(hit, length, self.running.len()) {
                return;
            }
            let slot = self.pool.open(sequence.scope, hit, length, memory);
            let mut sequence = self.waiting.remove(next).expect("just seen");
            if restores && memory.restore(slot, &mut sequence.job) {
                self.pool.extend(slot, &sequence.tokens[..brought]);
            }
            sequence.brought = 0;
            sequence.cached.get_or_insert(self.pool.tokens(slot).len());
            self.running.push(Running { slot, sequence, awaited: 0 });
        }
    }

    fn pass_turn(&mut self) {
        let (current, steps) = self.turn;
        let adapters = self.running.iter().map(|running| running.sequence.adapter);
        if steps < TURN_STEPS && adapters.clone().any(|adapter| adapter == current) {
            self.turn.1 += 1;
        } else {
            let next = adapters.min_by_key(|&adapter| (adapter <= current, adapter));
            self.turn = (next.flatten(), 1);
        }
    }

    /// The longest prefix of `sequence` that a running one is about to leave in the cache, and
    /// that one's index.
    fn soon_cached(&self, sequence: &Sequence<J>) -> Option<(usize, usize)> {
        let prefixes = self.running.iter().enumerate().filter_map(|(index, running)| {
            let (other, computed) = (&running.sequence, self.pool.tokens(running.slot).len());
            if other.scope != sequence.scope || other.is_streaming() {
                return None;
            }
            let length = self.pool.usable_prefix(other.reusable(), sequence.reusable());
            (length > computed).then_some((length, index))
        });
        prefixes.max()
    }

    /// How many tokens each running sequence computes in this step.
    fn share_budget(&self) -> Vec<usize> {
        let wanted: Vec<usize> = self.running.iter().map(|r| self.next_stretch(r)).collect();
        let streams = self.running.iter().map(|running| running.sequence.is_streaming());
        // A stream that has been preempted has a prompt to compute again.
        let mut counts: Vec<usize> =
            streams.zip(&wanted).map(|(live, &wanted)| usize::from(live && wanted == 1)).collect();
        let mut budget = self.capacity.rows - counts.iter().sum::<usize>();
        if self.running.iter().any(|running| running.sequence.is_streaming()) {
            budget = budget.min(PROMPT_TOKENS_BESIDE_STREAMS);
        }

        // Half goes to the oldest, so that none starves; the rest to the shortest first, so that
        // a long prompt holds up no one. A prefix that another waits for counts as a prompt.
        let mut order: Vec<usize> = (0..counts.len()).filter(|&i| counts[i] < wanted[i]).collect();
        let oldest = order.first().map(|&oldest| (oldest, budget / 2));
        order.sort_by_key(|&i| {
            let Running { slot, awaited, .. } = self.running[i];
            let to_awaited = awaited.checked_sub(self.pool.tokens(slot).len() + 1);
            to_awaited.unwrap_or(wanted[i])
        });
        for (i, most) in oldest.into_iter().chain(order.into_iter().map(|i| (i, usize::MAX))) {
            let more = (wanted[i] - counts[i]).min(most).min(budget);
            counts[i] += more;
            budget -= more;
        }
        counts
    }

    /// What a sequence could compute in this step.
    fn next_stretch(&self, Running { slot, sequence, .. }: &Running<J>) -> usize {
        let (computed, cached_part) = (self.pool.tokens(*slot).len(), sequence.reusable().len());
        if sequence.adapter != self.turn.0 || sequence.is_paused {
            0
        } else if !self.capacity.rewinds && !sequence.is_streaming() && computed < cached_part {
            // A running state pauses where it is to be cached.
            cached_part - computed
        } else {
            sequence.tokens.len().min(sequence.first_output + MAX_OUTPUTS) - computed
        }
    }
}

pub fn common_prefix(a: &[TokenId], b: &[TokenId]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}
