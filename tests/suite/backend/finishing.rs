//! How requests end: by their limits, by a dropped stream, or by a fault of their own.

use super::{Reply, Setup, request};
use crate::support::tiny::{END, Kind, Tiny};
use std::sync::Arc;
use tokenloom::backend::{Backend, FinishReason, Request};
use tokenloom::decode::{GrammarCompiler, GrammarSource, Logprobs};
use tokio::sync::Semaphore;
use tokio_stream::StreamExt;

fn tiny() -> Setup {
    Setup { speculate: true, ..Setup::plain(&Tiny::new(Kind::Llama).path()) }
}

#[tokio::test]
async fn requests_that_overflow_the_pool_all_finish() {
    let backend = Setup { cells: 1024, ..tiny() }.start().await;
    let lengths = [600, 600, 600, 600, 924];
    let start = |length| backend.schedule(request(&[length as u32 % 200; 100], length, 0)).unwrap();
    for (stream, length) in lengths.map(start).into_iter().zip(lengths) {
        let Reply { tokens, summary } = Reply::read(stream).await;
        assert_eq!((tokens.len(), summary.generated_tokens), (length, length));
        assert_eq!(summary.finish_reason, FinishReason::Length);
    }
}

#[tokio::test]
async fn an_end_in_the_last_place_is_not_a_length() {
    let mut request = request(&[1], 1, 0);
    request.sampling.logit_bias = vec![(END, 100.0)];
    let reply = Reply::of(&tiny().start().await, request).await;
    assert_eq!(reply.summary.finish_reason, FinishReason::EndOfGeneration);
    assert!(reply.tokens[0].special && reply.text().is_empty());
}

#[tokio::test]
async fn a_dropped_stream_is_gone_within_a_step() {
    let backend = Setup { speculate: false, ..tiny() }.start().await;
    let permits = Arc::new(Semaphore::new(1));
    let permit = permits.clone().try_acquire_owned().ok();
    let mut stream = backend.schedule(Request { permit, ..request(&[1], 4000, 0) }).unwrap();
    stream.next().await.unwrap().unwrap();
    assert_eq!(permits.available_permits(), 0);
    drop(stream);
    // This takes one step, which begins after the drop.
    Reply::of(&backend, request(&[2], 1, 0)).await;
    assert_eq!(permits.available_permits(), 1);
}

#[tokio::test]
async fn a_faulty_request_fails_alone() {
    let backend = Setup { cells: 512, ..tiny() }.start().await;
    let bystander = backend.schedule(request(&[1], 200, 0)).unwrap();
    let mut impossible = request(&[1], 5, 0);
    impossible.sampling.logit_bias = vec![(0, f32::INFINITY)];
    let faults = [
        (request(&[], 5, 0), "no prompt"),
        (request(&[1], 512, 0), "longer than the KV pool"),
        (request(&[1 << 20], 5, 0), "vocabulary"),
        (Request { adapter: Some(0), ..request(&[1], 5, 0) }, "adapter"),
        (impossible, "no token is possible"),
    ];
    for (request, cause) in faults {
        let error = backend.schedule(request).unwrap().next().await.unwrap().unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
    }
    assert_eq!(Reply::read(bystander).await.tokens.len(), 200);
    assert!(backend.health(true).await);
}

#[tokio::test]
async fn forced_text_is_the_same_with_and_without_its_logits() {
    let setup = tiny();
    let compiler = GrammarCompiler::new(setup.model.clone()).unwrap();
    let backend = setup.start().await;
    let reply = async |logprobs, length| {
        let grammar =
            compiler.compile(GrammarSource::Regex("[a-z]{3} 🦀歪🦀 [0-9]{4}!".into())).ok();
        Reply::of(&backend, Request { grammar, logprobs, ..request(&[1], length, 1) }).await
    };
    let (skipped, stepped) =
        (reply(Logprobs::None, 99).await, reply(Logprobs::Model { top: 0 }, 99).await);
    assert_eq!(skipped.ids(), stepped.ids());
    assert_eq!(skipped.text().get(3..16), Some(" 🦀歪🦀 "));
    assert_eq!(skipped.summary.finish_reason, FinishReason::EndOfGeneration);
    assert_eq!(reply(Logprobs::None, 8).await.ids(), stepped.ids()[..8]);
}
