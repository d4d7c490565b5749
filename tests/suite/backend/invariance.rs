//! A request's logits are bit for bit the same alone, batched, chunked, cached, drafted and
//! preempted.

use super::{
    PROSE, Reply, Setup, attention_kinds, load, odd_shapes, our_kernels, q8_0_pools, request,
};
use crate::http::adapters::lora;
use crate::support::models::smollm;
use crate::support::tiny::{Kind, Tiny};
use std::sync::Arc;
use tokenloom::TokenId;
use tokenloom::backend::{Backend, CacheScope, LlamaBackend, Request, Token};
use tokenloom::decode::Draw;
use tokenloom::llama::{Cells, Context, ContextOptions, Kernels, Model, Row, Settings};
use tokio_stream::StreamExt;

/// 16 requests, greedy and seeded, of which some begin alike.
struct Traffic {
    prompts: Vec<Vec<TokenId>>,
    reply_length: usize,
    /// Each reply when it runs by itself, with no cache and no drafts.
    alone: Vec<Vec<Token>>,
    /// For every third request.
    adapter: Option<usize>,
}

impl Traffic {
    async fn new(setup: &Setup, reply_length: usize) -> Traffic {
        let text = setup.model.vocab().tokenize(PROSE, false, false);
        let prompt =
            |i: usize| [&text[i % 3 * 9..][..text.len() * (i + 1) / 30], &text[i..][..5]].concat();
        let prompts = (0..16).map(prompt).collect();
        let adapter = setup.model.adapter_count().checked_sub(1);
        let mut traffic = Traffic { prompts, reply_length, adapter, alone: Vec::new() };
        let backend = setup.clone().start().await;
        for i in 0..16 {
            let cache_scope = CacheScope::default().narrowed(&[i as u8]);
            let reply = Reply::of(&backend, Request { cache_scope, ..traffic.request(i) }).await;
            assert_eq!(reply.summary.cached_tokens, 0);
            traffic.alone.push(reply.tokens);
        }
        traffic
    }

    fn request(&self, index: usize) -> Request {
        let adapter = self.adapter.filter(|_| index.is_multiple_of(3));
        Request { adapter, ..request(&self.prompts[index], self.reply_length, index as u64) }
    }

    /// Sends all at once, and returns how many tokens came from the cache.
    async fn check(&self, backend: &LlamaBackend, what: &str) -> usize {
        let streams: Vec<_> = (0..16).map(|i| backend.schedule(self.request(i)).unwrap()).collect();
        let mut cached = 0;
        for (index, (stream, alone)) in streams.into_iter().zip(&self.alone).enumerate() {
            let reply = Reply::read(stream).await;
            assert!(reply.tokens == *alone, "request {index} changed when {what}");
            cached += reply.summary.cached_tokens;
        }
        cached
    }

    async fn check_all(&self, setup: Setup) {
        let backend = setup.clone().start().await;
        fragment(&backend).await;
        let first = self.check(&backend, "batched").await;
        assert!(self.check(&backend, "cached").await > first);

        // The longest request fits; all of them together need several times as much.
        let longest = self.prompts[15].len() + self.reply_length;
        let small = Setup { cells: longest.next_multiple_of(256), speculate: true, ..setup };
        self.check(&small.clone().start().await, "drafted and preempted").await;
        assert!(small.model.is_invariant());
    }
}

/// Leaves holes all over the pool: streams interleave their cells, and most are then cut short of
/// a block, which the cache does not keep.
async fn fragment(backend: &LlamaBackend) {
    let start =
        |i: TokenId| backend.schedule(request(&[40 + i], 10 + 11 * (i as usize % 2), 0)).unwrap();
    for stream in (0..12).map(start).collect::<Vec<_>>() {
        assert!(stream.collect::<Vec<_>>().await.iter().all(Result::is_ok));
    }
}

#[tokio::test]
async fn a_real_model() {
    let setup = Setup::plain(&smollm("q8_0"));
    let traffic = Traffic::new(&setup, 24).await;
    traffic.check_all(setup.clone()).await;

    let draft = Some(load(&Tiny::new(Kind::Llama).path(), Kernels::Auto));
    let refusal = Setup { draft, speculate: true, ..setup }.try_start().await.err().unwrap();
    assert!(refusal.to_string().contains("vocabulary"), "{refusal}");
}

#[tokio::test]
async fn every_format_on_every_instruction_set() {
    for quantization in ["q4_0", "q8_0", "q4_k_m", "q5_k_m", "q2_k", "f16", "bf16"] {
        let path = Tiny { quantization, ..Tiny::new(Kind::Llama) }.path();
        for kernels in our_kernels() {
            let setup = Setup { model: load(&path, kernels), ..Setup::plain(&path) };
            Traffic::new(&setup, 120).await.check_all(setup).await;
        }
    }
}

#[tokio::test]
async fn experts_and_odd_widths() {
    for tiny in odd_shapes() {
        let setup = Setup::plain(&tiny.path());
        Traffic::new(&setup, 60).await.check_all(setup).await;
    }
}

#[tokio::test]
async fn an_adapter() {
    let (path, file) = (Tiny::new(Kind::Llama).path(), lora(1, 0.4, 256));
    let mut model = Model::load(&path, Kernels::Auto).unwrap();
    model.load_adapter(file.path()).unwrap();
    let setup = Setup { model: Arc::new(model), ..Setup::plain(&path) };
    Traffic::new(&setup, 60).await.check_all(setup).await;
}

#[tokio::test]
async fn every_kind_of_attention() {
    for tiny in attention_kinds() {
        println!("{tiny:?}");
        let setup = Setup::plain(&tiny.path());
        Traffic::new(&setup, 60).await.check_all(setup).await;
    }
}

#[tokio::test]
async fn a_pool_in_q8_0() {
    let kinds = [Kind::SlidingWindow, Kind::Llama, Kind::LongKeys];
    for (settings, path) in q8_0_pools().into_iter().zip(kinds.map(|kind| Tiny::new(kind).path())) {
        let model = Arc::new(Model::load_with(&path, Kernels::Auto, settings).unwrap());
        let setup = Setup { model, ..Setup::plain(&path) };
        Traffic::new(&setup, 60).await.check_all(setup).await;
    }
}

/// Threads share out the pages of so long a text. Its cells are saved and restored on the way.
#[test]
fn threads_change_no_logit_of_one_long_sequence() {
    let plain = attention_kinds().take(5).map(|tiny| (tiny, Settings::default()));
    for (tiny, settings) in plain.chain(q8_0_pools().map(|pool| (Tiny::new(Kind::Llama), pool))) {
        let model = Arc::new(Model::load_with(&tiny.path(), Kernels::Auto, settings).unwrap());
        let open = |threads| {
            let options = ContextOptions { cells: 1280, sequences: 1, rows: 512, threads };
            Context::new(model.clone(), options).unwrap()
        };
        let rows = Vec::from_iter(PROSE.bytes().cycle().take(1104).enumerate().map(byte_row));
        let ((prompt, rest), mut first) = (rows.split_at(1100), open(1));
        prompt.chunks(512).for_each(|step| first.decode(step).unwrap());
        let cells = Cells::new(first.export(0), model.cell_layout(), prompt.len()).unwrap();
        let expected = logits(&mut first, rest, 4);
        for (chunk, threads) in [(1, 2), (3, 3), (2, 7), (1, 16)] {
            let mut context = open(threads);
            context.import(0, &cells).unwrap();
            assert!(logits(&mut context, rest, chunk) == expected, "{tiny:?}, {threads} threads");
        }
    }
}

fn byte_row((position, byte): (usize, u8)) -> Row {
    Row { token: byte.into(), sequence: 0, position, wants_logits: true }
}

/// Those of all `rows`, computed `chunk` at a time.
fn logits(context: &mut Context, rows: &[Row], chunk: usize) -> Vec<f32> {
    let mut all = Vec::new();
    for step in rows.chunks(chunk) {
        context.decode(step).unwrap();
        (0..step.len()).for_each(|row| all.extend_from_slice(context.logits(row)));
    }
    all
}

#[tokio::test]
async fn windows_and_running_states() {
    for kind in [Kind::SlidingWindow, Kind::Hybrid, Kind::Recurrent] {
        let setup = Setup::plain(&Tiny::new(kind).path());
        Traffic::new(&setup, 120).await.check_all(setup).await;
    }
}

#[tokio::test]
async fn a_later_turn_reuses_the_earlier_ones() {
    for kind in [Kind::Llama, Kind::SlidingWindow, Kind::Hybrid, Kind::Recurrent] {
        let setup = Setup::plain(&Tiny::new(kind).path());
        let (warm, mut text) = (setup.clone().start().await, Vec::new());
        for (turn, words) in PROSE.as_bytes().chunks(100).take(3).enumerate() {
            text.extend(words.iter().map(|&byte| TokenId::from(byte)));
            let reply = Reply::of(&warm, request(&text, 30, 0)).await;
            let cold = Reply::of(&setup.clone().start().await, request(&text, 30, 0)).await;
            assert!(reply.tokens == cold.tokens, "{kind:?}, turn {turn}");
            assert!(reply.summary.cached_tokens >= turn * 96, "{kind:?}, turn {turn}");
            text.extend(reply.ids());
        }
    }
}

#[tokio::test]
async fn a_draft_model_changes_no_reply() {
    let tiny = |quantization| Tiny { quantization, ..Tiny::new(Kind::Llama) }.path();
    let setup = Setup::plain(&tiny("q8_0"));
    let traffic = Traffic::new(&setup, 60).await;
    let draft = Some(load(&tiny("q2_k"), Kernels::Auto));
    let backend = Setup { draft, speculate: true, ..setup }.start().await;
    for (index, alone) in traffic.alone.iter().enumerate() {
        assert!(Reply::of(&backend, traffic.request(index)).await.tokens == *alone);
    }
    traffic.check(&backend, "drafted by a model").await;
}

#[tokio::test]
async fn there_are_no_drafts_where_they_could_change_a_reply() {
    let setup = Setup::plain(&Tiny { quantization: "tq2_0", ..Tiny::new(Kind::Llama) }.path());
    let reply = async |speculate| {
        let backend = Setup { speculate, ..setup.clone() }.start().await;
        Reply::of(&backend, request(&[1, 2, 3].repeat(20), 200, 0)).await.tokens
    };
    assert!(reply(true).await == reply(false).await);
    assert!(!setup.model.is_invariant());

    let draft = Some(setup.model.clone());
    let refusal = Setup { draft, speculate: true, ..setup }.try_start().await.err().unwrap();
    assert!(refusal.to_string().contains("stock kernels"), "{refusal}");
}

#[tokio::test]
async fn seeds_differ() {
    let backend = Setup::plain(&Tiny::new(Kind::Llama).path()).start().await;
    let mut replies = Vec::new();
    for seed in [1, 1 + (1 << 32), u64::MAX] {
        let mut request = request(&[1, 2, 3], 40, 0);
        request.sampling.draw = Some(Draw { temperature: 3.0, ..Draw::seeded(seed) });
        replies.push(Reply::of(&backend, request).await.ids());
    }
    assert!(replies[0] != replies[1] && replies[1] != replies[2]);
}

#[test]
fn chunks_and_threads_change_no_logit() {
    let rows = Vec::from_iter(PROSE.bytes().take(300).enumerate().map(byte_row));
    for tiny in odd_shapes().into_iter().chain([Kind::Llama, Kind::Hybrid].map(Tiny::new)) {
        let model = load(&tiny.path(), Kernels::Auto);
        let logits = |chunk: usize, threads: usize| {
            let options = ContextOptions { cells: 512, sequences: 1, rows: 512, threads };
            logits(&mut Context::new(model.clone(), options).unwrap(), &rows, chunk)
        };
        let whole = logits(300, 1);
        for (chunk, threads) in [(1, 1), (7, 2), (65, 3), (300, 5), (129, 16), (300, 64)] {
            assert!(logits(chunk, threads) == whole, "{tiny:?}: {chunk} on {threads} threads");
        }
    }
}

#[test]
fn cells_can_be_the_first_thing_in_a_pool() {
    let model = load(&Tiny::new(Kind::Llama).path(), Kernels::Auto);
    let options = ContextOptions { cells: 256, sequences: 1, rows: 64, threads: 1 };
    let [mut first, mut second] = [(); 2].map(|()| Context::new(model.clone(), options).unwrap());
    let row = |at| Row { token: 40 + at as TokenId, sequence: 0, position: at, wants_logits: true };
    first.decode(&Vec::from_iter((0..40).map(row))).unwrap();
    second.import(0, &Cells::new(first.export(0), model.cell_layout(), 40).unwrap()).unwrap();
    for context in [&mut first, &mut second] {
        context.decode(&[row(40)]).unwrap();
    }
    assert!(first.logits(0) == second.logits(0));
}
