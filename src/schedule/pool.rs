//! The KV pool's accounts, and the prefix cache.
//!
//! llama.cpp owns the cells; this only counts them, in blocks. Sequences that share a prefix hold
//! the same blocks, and a sequence that has ended keeps its slot until the room is needed.

use super::common_prefix;
use crate::TokenId;
use std::collections::HashSet;
use std::rc::Rc;

/// Tokens in a block. A hit covers whole blocks, so that neither its length nor its timing lets a
/// caller guess another's prompt token by token.
pub const BLOCK: usize = 16;

/// Set in an id that is cached only together with the one after it, as the rows of an image are.
pub const TIED: TokenId = 1 << 31;

/// How much of `tokens` the cache may hold: whole blocks, to the end of any tied run that the last
/// one cuts, or else to its start.
pub fn cacheable(tokens: &[TokenId]) -> usize {
    let blocks = tokens.len() / BLOCK * BLOCK;
    let mut lengths = (blocks..=tokens.len()).chain((0..blocks).rev());
    lengths.find(|&length| tokens[..length].last().is_none_or(|last| last & TIED == 0)).unwrap_or(0)
}

/// One of llama.cpp's sequence ids.
pub type Slot = usize;

/// A digest of all, besides the tokens, that two sequences must agree on to share cells.
pub type Scope = [u8; 32];

/// The cells themselves.
pub trait Memory {
    /// Lets the empty slot `to` share the first `length` cells of `from`.
    fn share(&mut self, from: Slot, to: Slot, length: usize);
    fn truncate(&mut self, slot: Slot, length: usize);
    /// Whether the slot still has all that a token at `position` would see.
    fn can_resume(&self, slot: Slot, position: usize) -> bool;
}

/// Cells that can also come from outside.
pub trait Restore<J>: Memory {
    /// Fills an empty slot with the cells that `job` has brought, or else leaves it empty.
    fn restore(&mut self, slot: Slot, job: &mut J) -> bool;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Usage {
    pub sequences: usize,
    pub tokens: usize,
}

/// A computed prefix that a new sequence can start from.
#[derive(Clone, Copy, Default)]
pub struct Hit {
    slot: Slot,
    pub length: usize,
}

/// A claim on [`BLOCK`] cells.
type Block = Rc<()>;

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Use {
    #[default]
    Free,
    /// With the time of its last use, counted in events.
    Cached(u64),
    Running,
}

#[derive(Clone, Default)]
struct Entry {
    state: Use,
    scope: Scope,
    /// The tokens that are computed.
    tokens: Vec<TokenId>,
    blocks: Vec<Block>,
}

impl Entry {
    fn is_in(&self, scopes: &[Scope]) -> bool {
        self.state != Use::Free && scopes.contains(&self.scope)
    }
}

pub struct Pool {
    entries: Vec<Entry>,
    blocks: usize,
    free_blocks: usize,
    rewinds: bool,
    clock: u64,
}

impl Pool {
    pub fn new(cells: usize, slots: usize, rewinds: bool) -> Pool {
        let (entries, blocks) = (vec![Entry::default(); slots], cells / BLOCK);
        Pool { entries, blocks, free_blocks: blocks, rewinds, clock: 0 }
    }

    /// The tokens that a slot has computed.
    pub fn tokens(&self, slot: Slot) -> &[TokenId] {
        &self.entries[slot].tokens
    }

    /// How much of `wanted` could be taken from a slot that has computed `held`.
    pub fn usable_prefix(&self, held: &[TokenId], wanted: &[TokenId]) -> usize {
        let length = cacheable(&held[..common_prefix(held, wanted)]);
        if self.rewinds || length == held.len() { length } else { 0 }
    }

    /// The longest prefix of `tokens` that a running or cached sequence has computed.
    pub fn find(&self, scope: &Scope, tokens: &[TokenId], memory: &impl Memory) -> Hit {
        let mut best = Hit::default();
        for (slot, entry) in self.entries.iter().enumerate().filter(|(_, e)| e.scope == *scope) {
            let length = self.usable_prefix(&entry.tokens, tokens);
            if length > best.length && (!self.rewinds || memory.can_resume(slot, length)) {
                best = Hit { slot, length };
            }
        }
        best
    }

    /// Whether a sequence of `length` would fit, with `spare` blocks left, if the cache gave way.
    pub fn has_room(&self, hit: Hit, length: usize, spare: usize) -> bool {
        let needed = length.div_ceil(BLOCK) - hit.length / BLOCK + spare;
        needed <= self.free_blocks || self.pinned(hit) + needed <= self.blocks
    }

    /// The blocks that cannot give way: those of the running sequences, and of `hit`.
    pub fn pinned(&self, hit: Hit) -> usize {
        let running = self.entries.iter().filter(|entry| entry.state == Use::Running);
        let pinned = running.flat_map(|entry| &entry.blocks).chain(self.blocks_of(hit));
        pinned.map(Rc::as_ptr).collect::<HashSet<_>>().len()
    }

    /// Starts a sequence of `length` tokens for which there [is room](Self::has_room).
    pub fn open(
        &mut self,
        scope: Scope,
        hit: Hit,
        length: usize,
        memory: &mut impl Memory,
    ) -> Slot {
        if hit.length > 0 && self.entries[hit.slot].state != Use::Running {
            self.mark_cached(hit.slot);
        }
        let slot = self.fork(scope, hit, memory);
        assert!(self.reserve(slot, length, memory), "the pool had no room");
        slot
    }

    /// Caches a running slot as it stands, for a state that cannot be wound back to here later.
    pub fn snapshot(&mut self, slot: Slot, memory: &mut impl Memory) {
        let Entry { scope, ref tokens, .. } = self.entries[slot];
        let length = tokens.len();
        let copy = self.fork(scope, Hit { slot, length }, memory);
        // It will not grow, so it shares a part of a block too.
        self.entries[copy].blocks = self.entries[slot].blocks[..length.div_ceil(BLOCK)].to_vec();
        self.mark_cached(copy);
    }

    /// Gives a slot cells for `length` tokens, from the cache if need be. Says whether it could.
    pub fn reserve(&mut self, slot: Slot, length: usize, memory: &mut impl Memory) -> bool {
        let needed = length.div_ceil(BLOCK).saturating_sub(self.entries[slot].blocks.len());
        while self.free_blocks < needed {
            match self.least_used(|state| matches!(state, Use::Cached(_))) {
                Some(oldest) => self.clear(oldest, memory),
                None => return false,
            }
        }
        self.free_blocks -= needed;
        self.entries[slot].blocks.extend((0..needed).map(|_| Block::default()));
        true
    }

    /// Records newly computed tokens, whose cells were reserved.
    pub fn extend(&mut self, slot: Slot, tokens: &[TokenId]) {
        self.entries[slot].tokens.extend_from_slice(tokens);
    }

    /// Turns a running slot into a cached one, unless it has nothing to offer.
    pub fn release(&mut self, slot: Slot, memory: &mut impl Memory) {
        let Entry { ref tokens, .. } = self.entries[slot];
        let length = self.usable_prefix(tokens, tokens);
        self.truncate(slot, length, memory);
        if length == 0 {
            return;
        }
        // Each turn of a conversation would otherwise leave a slot that the next makes useless.
        for other in 0..self.entries.len() {
            let (old, new) = (&self.entries[other], &self.entries[slot]);
            if matches!(old.state, Use::Cached(_))
                && self.rewinds
                && old.scope == new.scope
                && new.tokens.starts_with(&old.tokens)
                && memory.can_resume(slot, old.tokens.len())
            {
                self.clear(other, memory);
            }
        }
        self.mark_cached(slot);
    }

    /// What the running sequences of these scopes hold, and what their cached ones hold besides.
    pub fn usage(&self, scopes: &[Scope]) -> [Usage; 2] {
        let mut seen = HashSet::new();
        [true, false].map(|runs| {
            let entries = Vec::from_iter(
                self.entries
                    .iter()
                    .filter(|entry| entry.is_in(scopes) && (entry.state == Use::Running) == runs),
            );
            let blocks = entries.iter().flat_map(|entry| &entry.blocks);
            let new = blocks.filter(|&block| seen.insert(Rc::as_ptr(block))).count();
            Usage { sequences: entries.len(), tokens: new * BLOCK }
        })
    }

    pub fn clear_cached(&mut self, scopes: &[Scope], memory: &mut impl Memory) {
        for slot in 0..self.entries.len() {
            if self.entries[slot].is_in(scopes) && self.entries[slot].state != Use::Running {
                self.clear(slot, memory);
            }
        }
    }

    pub fn clear(&mut self, slot: Slot, memory: &mut impl Memory) {
        self.truncate(slot, 0, memory);
    }

    fn truncate(&mut self, slot: Slot, length: usize, memory: &mut impl Memory) {
        let entry = &mut self.entries[slot];
        if length == 0 || length < entry.tokens.len() {
            memory.truncate(slot, length);
        }
        entry.tokens.truncate(length);
        let freed = entry.blocks.drain(length.div_ceil(BLOCK)..);
        self.free_blocks += freed.filter_map(Rc::into_inner).count();
        if length == 0 {
            entry.state = Use::Free;
        }
    }

    /// Takes a free slot, or else the least recently used, and starts it with `hit`.
    fn fork(&mut self, scope: Scope, hit: Hit, memory: &mut impl Memory) -> Slot {
        let slot = self.least_used(|state| state != Use::Running).expect("a slot to spare");
        if self.entries[slot].state != Use::Free {
            self.clear(slot, memory);
        }
        if hit.length > 0 {
            memory.share(hit.slot, slot, hit.length);
        }
        let tokens = self.tokens(hit.slot)[..hit.length].to_vec();
        let blocks = self.blocks_of(hit).to_vec();
        self.entries[slot] = Entry { state: Use::Running, scope, tokens, blocks };
        slot
    }

    fn blocks_of(&self, hit: Hit) -> &[Block] {
        &self.entries[hit.slot].blocks[..hit.length / BLOCK]
    }

    fn least_used(&self, among: impl Fn(Use) -> bool) -> Option<Slot> {
        let state = |slot: &Slot| self.entries[*slot].state;
        (0..self.entries.len()).filter(|slot| among(state(slot))).min_by_key(state)
    }

    fn mark_cached(&mut self, slot: Slot) {
        self.clock += 1;
        self.entries[slot].state = Use::Cached(self.clock);
    }
}
