//! Questions about the prefix cache, which the worker answers between two steps.

use super::CacheScope;
use super::job::Job;
use crate::llama::Context;
use crate::schedule::Scheduler;
use tokio::sync::oneshot;

/// One caller's part of the KV pool. Tokens are counted in whole blocks, and shared ones once.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize)]
pub struct CacheStatus {
    /// What the pool holds, for all callers together.
    pub pool_tokens: usize,
    pub running_sequences: usize,
    pub running_tokens: usize,
    pub cached_sequences: usize,
    /// Besides those that running sequences share.
    pub cached_tokens: usize,
}

pub struct CacheCall {
    pub scope: CacheScope,
    pub clears: bool,
    pub answer: oneshot::Sender<CacheStatus>,
}

impl CacheCall {
    /// For a model that has no prefix cache.
    pub fn answer_empty(self) {
        let _ = self.answer.send(CacheStatus::default());
    }

    pub fn answer(self, scheduler: &mut Scheduler<Job>, context: &mut Context) {
        let adapters = [None].into_iter().chain((0..context.model().adapter_count()).map(Some));
        let scopes = Vec::from_iter(adapters.map(|adapter| self.scope.with_adapter(adapter)));
        if self.clears {
            scheduler.clear_cache(&scopes, context);
        }
        let [running, cached] = scheduler.usage(&scopes);
        let _ = self.answer.send(CacheStatus {
            pool_tokens: context.options().cells,
            running_sequences: running.sequences,
            running_tokens: running.tokens,
            cached_sequences: cached.sequences,
            cached_tokens: cached.tokens,
        });
    }
}
