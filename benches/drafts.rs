//! Times replies with and without speculation, on text whose guesses miss. Both backends share one
//! copy of the weights and take turns, since separate processes differ by more than the effect.
//!
//!     cargo bench --bench drafts -- MODEL.gguf

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};
use tokenloom::TokenId;
use tokenloom::backend::{Backend, Batching, LlamaBackend, Request};
use tokenloom::decode::{Draw, Sampling};
use tokenloom::llama::{Kernels, Model};
use tokenloom::model::fit::{Host, Needs, Wishes};
use tokio_stream::StreamExt;

const ROUNDS: u64 = 15;
/// An idle backend's threads spin for a while, and would slow the other.
const PAUSE: Duration = Duration::from_millis(200);
const REPLY_TOKENS: usize = 48;
/// Streams at once, and the tokens that they pick among at random. With few, nearly every token
/// has come before, and gives a guess that is nearly always wrong.
const CASES: [(u64, TokenId); 4] = [(1, 2000), (1, 30), (8, 2000), (8, 30)];

async fn seconds(
    backend: &LlamaBackend,
    (streams, choices): (u64, TokenId),
    round: u64,
) -> anyhow::Result<f64> {
    let request = |stream| {
        let draw = Some(Draw { temperature: 5.0, ..Draw::seeded(round * streams + stream) });
        let logit_bias = (1000..1000 + choices).map(|token| (token, 100.0)).collect();
        let sampling = Sampling { draw, logit_bias, ..Sampling::default() };
        Request { prompt: vec![1000], max_new_tokens: REPLY_TOKENS, sampling, ..Request::default() }
    };
    tokio::time::sleep(PAUSE).await;
    let start = Instant::now();
    let replies: Result<Vec<_>, _> = (0..streams).map(|i| backend.schedule(request(i))).collect();
    for reply in replies? {
        reply.collect::<Result<Vec<_>, _>>().await?;
    }
    Ok(start.elapsed().as_secs_f64())
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let path = std::env::args().nth(1).ok_or_else(|| anyhow::anyhow!("name a GGUF file"))?;
    let model = Arc::new(Model::load(Path::new(&path), Kernels::Auto)?);
    let fit = Wishes::default().fit(Needs::of(&model, None)?, Host::detect()?)?;
    let start = |speculate| {
        LlamaBackend::start(model.clone(), None, fit, Batching { speculate, ..Batching::default() })
    };
    let (with, without) = (start(true).await?, start(false).await?);

    println!("streams  choices  time with speculation");
    for case @ (streams, choices) in CASES {
        let mut ratios = Vec::new();
        for round in 0..ROUNDS {
            ratios.push(seconds(&with, case, round).await? / seconds(&without, case, round).await?);
        }
        ratios.sort_by(f64::total_cmp);
        println!("{streams:7} {choices:8} {:22.3}", ratios[ratios.len() / 2]);
    }
    Ok(())
}
