//! Drives the scheduler through seeded traffic, over a pool that keeps track of every cell.

use super::pool::BLOCK;
use super::*;
use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};
use std::collections::HashSet;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::rc::Rc;

/// What a cell holds: a digest of its scope and of all the tokens up to its own. The lowest bit
/// says that its token is tied.
type Cell = Rc<u64>;

fn digest(before: u64, token: TokenId) -> u64 {
    let mut hasher = DefaultHasher::new();
    (before, token).hash(&mut hasher);
    hasher.finish() << 1 | u64::from(token & TIED != 0)
}

fn can_cut(cells: &[Cell], length: usize) -> bool {
    cells[..length].last().is_none_or(|cell| **cell & 1 == 0)
}

/// Ties runs of 19 ids, as if they were tiles. The last id is never tied.
fn with_tiles(prompt: impl ExactSizeIterator<Item = TokenId>) -> Vec<TokenId> {
    let last = prompt.len() - 1;
    let tie = |(i, id)| if i % 23 > 3 && i % 23 < 22 && i < last { id | TIED } else { id };
    prompt.enumerate().map(tie).collect()
}

/// The model. Few different tokens, so that prefixes and drafts often match by chance.
fn next_token(cell: u64) -> TokenId {
    (cell % 3) as TokenId
}

struct Cells {
    slots: Vec<Vec<Cell>>,
    rewinds: bool,
}

impl Memory for Cells {
    fn share(&mut self, from: Slot, to: Slot, length: usize) {
        assert!(self.slots[to].is_empty() && can_cut(&self.slots[from], length));
        assert!(self.rewinds || length == self.slots[from].len());
        self.slots[to] = self.slots[from][..length].to_vec();
    }

    fn truncate(&mut self, slot: Slot, length: usize) {
        assert!((self.rewinds || length == 0) && can_cut(&self.slots[slot], length));
        self.slots[slot].truncate(length);
    }

    fn can_resume(&self, _: Slot, _: usize) -> bool {
        true
    }
}

impl Restore<Job> for Cells {
    /// Every seventh job's cells are refused.
    fn restore(&mut self, slot: Slot, job: &mut Job) -> bool {
        assert!(self.slots[slot].is_empty() && !job.brought.is_empty());
        let brought = std::mem::take(&mut job.brought);
        self.slots[slot].extend(brought.into_iter().filter(|_| job.id % 7 != 6).map(Rc::new));
        !self.slots[slot].is_empty()
    }
}

fn bring(sequence: &mut Sequence<Job>, length: usize) {
    let cells = sequence.tokens[..length].iter().scan(sequence.job.seed, |cell, &token| {
        *cell = digest(*cell, token);
        Some(*cell)
    });
    (sequence.brought, sequence.job.brought) = (length, cells.collect());
}

struct Job {
    id: usize,
    /// The prompt and the reply, as they come out with no scheduler.
    expected: Vec<TokenId>,
    /// The cell before the first.
    seed: u64,
    /// The next position whose logits it has not yet seen.
    next_output: usize,
    brought: Vec<u64>,
}

struct World {
    capacity: Capacity,
    scheduler: Scheduler<Job>,
    cells: Cells,
    added: usize,
    /// The id and the cached tokens of each sequence that has finished, in order.
    finished: Vec<(usize, usize)>,
    computed: usize,
}

impl World {
    fn new(capacity: Capacity) -> World {
        let cells = Cells { slots: vec![Vec::new(); capacity.slots], rewinds: capacity.rewinds };
        let scheduler = Scheduler::new(capacity);
        World { capacity, scheduler, cells, added: 0, finished: Vec::new(), computed: 0 }
    }

    fn roomy() -> World {
        World::new(Capacity { cells: 8192, slots: 32, running: 16, rows: 512, rewinds: true })
    }

    fn add(&mut self, prompt: Vec<TokenId>, reply: usize, scope: u8) -> &mut Sequence<Job> {
        let (mut expected, seed) = (prompt.clone(), u64::from(scope));
        let mut cell = prompt.iter().fold(seed, |cell, &token| digest(cell, token));
        for _ in 0..reply {
            expected.push(next_token(cell));
            cell = digest(cell, next_token(cell));
        }
        let next_output = prompt.len() - 1;
        let job = Job { id: self.added, expected, seed, next_output, brought: Vec::new() };
        self.added += 1;
        self.scheduler.add(Sequence::new(prompt, [scope; 32], job));
        self.scheduler.waiting.back_mut().unwrap()
    }

    fn step(&mut self) -> Vec<Chunk> {
        let Plan { chunks, adapter, .. } = self.scheduler.plan(&mut self.cells);
        assert_eq!(chunks.is_empty(), self.scheduler.waiting() + self.scheduler.running() == 0);
        assert!(chunks.iter().map(|c| c.positions.len()).sum::<usize>() <= self.capacity.rows);

        for Chunk { slot, positions, .. } in &chunks {
            let (sequence, cells) = (self.scheduler.sequence(*slot), &mut self.cells.slots[*slot]);
            assert_eq!((positions.start, sequence.adapter), (cells.len(), adapter));
            for &token in &[&sequence.tokens[..], &sequence.draft].concat()[positions.clone()] {
                cells.push(digest(cells.last().map_or(sequence.job.seed, |c| **c), token).into());
            }
            self.computed += positions.len();
        }
        let used: HashSet<_> = self.cells.slots.iter().flatten().map(Rc::as_ptr).collect();
        assert!(used.len() <= self.capacity.cells);

        chunks.iter().for_each(|chunk| self.settle(chunk));
        chunks
    }

    fn settle(&mut self, chunk: &Chunk) {
        let Sequence { tokens, draft, job, .. } = self.scheduler.sequence(chunk.slot);
        let known = tokens.len();
        assert_eq!(chunk.first_output, job.next_output);
        while job.next_output < chunk.positions.end
            && tokens.len() < job.expected.len()
            && draft.starts_with(&tokens[known..])
        {
            job.next_output += 1;
            if job.next_output == tokens.len() {
                tokens.push(next_token(*self.cells.slots[chunk.slot][tokens.len() - 1]));
                // Every fifth job has a grammar, which forces some tokens.
                let forced = if job.id % 5 == 0 { tokens.len() % 4 } else { 0 };
                tokens.extend(job.expected[tokens.len()..].iter().take(forced));
                job.next_output = tokens.len() - 1;
            }
        }
        assert!(job.expected.starts_with(tokens), "a wrong cell has changed a reply");
        let done = tokens.len() == job.expected.len();
        self.scheduler.commit(chunk, &mut self.cells);
        if done {
            let sequence = self.scheduler.finish(chunk.slot, &mut self.cells);
            self.finished.push((sequence.job.id, sequence.cached_tokens()));
        }
    }

    fn drain(&mut self) {
        assert!((0..50_000).any(|_| self.step().is_empty()), "it does not end");
    }

    /// The cached tokens of a request that runs by itself.
    fn cached(&mut self, prompt: Range<TokenId>, scope: u8) -> usize {
        self.add(prompt.collect(), 1, scope);
        self.drain();
        self.finished.last().unwrap().1
    }
}

#[test]
fn no_request_and_no_cell_is_ever_lost() {
    for seed in 0..150 {
        let random = &mut ChaCha8Rng::seed_from_u64(seed);
        let (cells, running) = (BLOCK * random.random_range(8..40), random.random_range(1..10));
        let (slots, rows) = (running + random.random_range(1..8), random.random_range(10..300));
        let mut world = World::new(Capacity { cells, slots, running, rows, rewinds: seed % 4 > 0 });

        let mut cancelled = HashSet::new();
        for _ in 0..200 {
            if random.random_bool(0.2) {
                let length = random.random_range(1..cells);
                let common = random.random_range(0..=length);
                let token = |i| if i < common { i as TokenId } else { random.random_range(0..3) };
                let prompt = (0..length).map(token);
                let prompt = if seed % 3 == 0 { with_tiles(prompt) } else { prompt.collect() };
                let scope = random.random_range(0..3);
                let sequence =
                    world.add(prompt, random.random_range(1..=(cells - length).min(90)), scope);
                sequence.adapter = (scope == 2).then_some(0);
                if random.random_bool(0.1) {
                    (sequence.first_output, sequence.job.next_output) = (0, 0);
                } else if seed % 3 > 0 && random.random_bool(0.3) {
                    bring(sequence, random.random_range(0..length));
                }
                sequence.bypasses_cache = random.random_bool(0.1);
            }
            if random.random_bool(0.02) {
                world.scheduler.clear_cache(&[[1; 32]], &mut world.cells);
            }
            if random.random_bool(0.03) {
                let id = random.random_range(0..=world.added);
                cancelled.extend(Some(id).filter(|&id| id < world.added));
                world.scheduler.retain(&mut world.cells, |job| job.id != id);
            }
            for (_, sequence) in world.scheduler.draftable().filter(|_| world.capacity.rewinds) {
                let left = sequence.job.expected.len() - sequence.tokens.len();
                let length = random.random_range(0..left.min(6));
                sequence.draft = (0..length).map(|_| random.random_range(0..3)).collect();
            }
            world.step();
        }
        world.drain();

        let finished: HashSet<usize> = world.finished.iter().map(|&(id, _)| id).collect();
        assert_eq!(finished.len(), world.finished.len(), "seed {seed}");
        assert_eq!(finished.union(&cancelled).count(), world.added, "seed {seed}");
        // A request that needs the whole pool can have it.
        assert_eq!(world.cached(7..7 + cells as TokenId - 1, 9), 0, "seed {seed}");
    }
}

#[test]
fn a_hit_covers_whole_blocks_within_one_scope() {
    let mut world = World::roomy();
    assert_eq!(world.cached(0..100, 0), 0);
    assert_eq!(world.cached(0..47, 0), 32);
    assert_eq!(world.cached(0..48, 0), 32, "the last token is computed, for its logits");
    assert_eq!(world.cached(0..200, 0), 96);
    assert_eq!(world.cached(0..200, 1), 0);
}

#[test]
fn a_hit_ends_only_where_tied_ids_do() {
    let mut world = World::roomy();
    let mut cached = |same: TokenId, length: TokenId| {
        world.add(with_tiles((0..length).map(|i| if i < same { i } else { i + same })), 1, 0);
        world.drain();
        world.finished.last().unwrap().1
    };
    assert_eq!([cached(100, 100), cached(47, 100), cached(40, 100)], [0, 46, 27]);
}

#[test]
fn a_running_state_is_cached_near_the_end_of_each_prompt() {
    let mut world = World::new(Capacity { rewinds: false, ..World::roomy().capacity });
    assert_eq!(world.cached(0..100, 0), 0);
    assert_eq!(world.cached(0..150, 0), 96);
    assert_eq!(world.cached(0..90, 0), 0);
}

#[test]
fn requests_that_arrive_together_compute_their_prefix_once() {
    let mut world = World::roomy();
    (0..16).for_each(|last| _ = world.add((0..800).chain([last]).collect(), 1, 0));
    world.drain();
    assert_eq!(world.computed, 800 + 16);
}

#[test]
fn requests_that_bring_the_same_cells_share_one_copy() {
    let mut world = World::roomy();
    (0..3).for_each(|last| bring(world.add((0..100).chain([last]).collect(), 9, 0), 100));
    world.step();
    let tokens = 96 + 3 * BLOCK;
    assert_eq!(world.scheduler.usage(&[[0; 32]])[0], Usage { sequences: 3, tokens });
    world.drain();
    assert_eq!(Vec::from_iter(world.finished.iter().map(|done| done.1)), [100, 96, 96]);
}

#[test]
fn the_cache_gives_way_before_anyone_is_preempted() {
    let mut world = World::new(Capacity { cells: 256, ..World::roomy().capacity });
    world.cached(0..200, 0);
    (1..3).for_each(|scope| _ = world.add((0..10).collect(), 110, scope));
    world.drain();
    assert_eq!(world.computed, 200 + 2 * (10 + 110 - 1));
}

#[test]
fn streams_and_short_prompts_go_on_beside_a_long_prompt() {
    let mut world = World::roomy();
    world.add(vec![1], 1, 0);
    world.add(vec![2], 100, 0);
    world.step();
    world.add((0..4000).collect(), 1, 0);
    world.add(vec![3; 20], 1, 0);
    let sizes = |chunks: Vec<Chunk>| chunks.iter().map(|c| c.positions.len()).collect::<Vec<_>>();
    assert_eq!(sizes(world.step()), [1, PROMPT_TOKENS_BESIDE_STREAMS - 20, 20]);
    assert_eq!(sizes(world.step()), [1, PROMPT_TOKENS_BESIDE_STREAMS]);
}

#[test]
fn waiting_for_a_prefix_is_not_waiting_for_other_prompts() {
    let mut world = World::roomy();
    world.add(vec![1; 2500], 1, 0);
    world.add((0..2600).collect(), 1, 0);
    world.add((0..16).chain([7; 4]).collect(), 1, 0);
    (0..2).for_each(|_| _ = world.step());
    assert_eq!(world.finished, [(2, 16)]);
}
