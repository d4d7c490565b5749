//! llama.cpp's own samplers, which tests hold ours to.

use super::{Model, sys};
use crate::TokenId;
use std::ffi::CString;
use std::marker::PhantomData;

pub struct StockSampler<'model>(*mut sys::llama_sampler, PhantomData<&'model Model>);

/// What a sampler makes of a row of logits.
pub struct Applied {
    /// The tokens that are still possible, by id, with their new logits.
    pub kept: Vec<(TokenId, f32)>,
    pub drawn: Option<TokenId>,
}

/// Sampler constructors that take only numbers, and check none of them by aborting.
macro_rules! constructors {
    ($($name:ident = $init:ident($($argument:ident: $type:ty),*);)*) => {$(
        pub fn $name($($argument: $type),*) -> Self {
            // SAFETY: takes plain values.
            StockSampler(unsafe { sys::$init($($argument),*) }, PhantomData)
        }
    )*};
}

impl<'model> StockSampler<'model> {
    constructors! {
        temperature = llama_sampler_init_temp_ext(temperature: f32, range: f32, exponent: f32);
        top_k = llama_sampler_init_top_k(k: i32);
        top_p = llama_sampler_init_top_p(p: f32, least: usize);
        min_p = llama_sampler_init_min_p(p: f32, least: usize);
        typical = llama_sampler_init_typical(p: f32, least: usize);
        mirostat_1 = llama_sampler_init_mirostat(size: i32, seed: u32, tau: f32, eta: f32, m: i32);
        mirostat_2 = llama_sampler_init_mirostat_v2(seed: u32, tau: f32, eta: f32);
        penalties = llama_sampler_init_penalties(
            size: i32, window: i32, repetition: f32, frequency: f32, presence: f32
        );
    }

    /// `None` if llama.cpp refuses the GBNF.
    pub fn grammar(model: &'model Model, rules: &str) -> Option<Self> {
        let rules = CString::new(rules).ok()?;
        // SAFETY: both strings are terminated, and the sampler borrows the vocabulary's owner.
        let raw = unsafe {
            let vocab = sys::llama_model_get_vocab(model.raw());
            sys::llama_sampler_init_grammar(vocab, rules.as_ptr(), c"root".as_ptr())
        };
        (!raw.is_null()).then(|| StockSampler(raw, PhantomData))
    }

    pub fn apply(&mut self, logits: impl IntoIterator<Item = (TokenId, f32)>) -> Applied {
        let entry = |(id, logit)| sys::llama_token_data { id: id as i32, logit, p: 0.0 };
        let mut entries = Vec::from_iter(logits.into_iter().map(entry));
        let (data, size) = (entries.as_mut_ptr(), entries.len());
        let mut array = sys::llama_token_data_array { data, size, selected: -1, sorted: false };
        // SAFETY: the array has `size` entries, which samplers change in place.
        unsafe { sys::llama_sampler_apply(self.0, &mut array) };
        let drawn = usize::try_from(array.selected).ok().map(|at| entries[at].id as TokenId);
        let possible = entries[..array.size].iter().filter(|entry| entry.logit.is_finite());
        let mut kept = Vec::from_iter(possible.map(|entry| (entry.id as TokenId, entry.logit)));
        kept.sort_by_key(|&(id, _)| id);
        Applied { kept, drawn }
    }

    /// Aborts unless the token is one that [`apply`](Self::apply) keeps.
    pub fn accept(&mut self, token: TokenId) {
        // SAFETY: the sampler is live.
        unsafe { sys::llama_sampler_accept(self.0, token as i32) };
    }
}

impl Drop for StockSampler<'_> {
    fn drop(&mut self) {
        // SAFETY: it is ours, and in no chain.
        unsafe { sys::llama_sampler_free(self.0) };
    }
}
