//! The backend and the device under it, without the engine or HTTP.

mod accuracy;
mod finishing;
mod health;
mod invariance;

use crate::support::tiny::{Kind, Tiny};
use std::path::Path;
use std::sync::Arc;
use tokenloom::TokenId;
use tokenloom::backend::{
    Backend, Batching, Event, EventStream, LlamaBackend, Request, StartError, Summary, Token,
};
use tokenloom::decode::{Draw, Logprobs, Mirostat, MirostatVersion, Penalties, Sampling};
use tokenloom::kernels::Isa;
use tokenloom::llama::{CacheType, Kernels, Model, Settings};
use tokenloom::model::fit::Fit;
use tokio_stream::StreamExt;

const PROSE: &str = "A loom holds many threads under tension, so that others can be woven across \
    them. The threads that run along the cloth are the warp, and those that cross it are the weft. \
    Early weavers lifted each warp thread by hand, which was slow; the heddle let them lift half \
    of the threads at once. In 1804 Joseph Marie Jacquard showed a loom that read its pattern from \
    a chain of punched cards, one card for each row. Charles Babbage saw that the same cards could \
    hold numbers, and Ada Lovelace wrote that his engine would weave algebra as the loom wove \
    flowers and leaves. A century later, census clerks were sorting cards by the million, and the \
    first programmers still spoke of a deck, a row and a column.";

/// Each set of our kernels that this CPU can run.
fn our_kernels() -> impl Iterator<Item = Kernels> {
    Isa::available().filter_map(|isa| match isa.name() {
        "avx512" => Some(Kernels::Avx512),
        "avx-vnni" => Some(Kernels::AvxVnni),
        "avx2" => Some(Kernels::Avx2),
        "amx" => Some(Kernels::Amx),
        "neon" => Some(Kernels::Neon),
        _ => None,
    })
}

/// Each way that models vary attention, and sizes of heads that are not whole lines.
fn attention_kinds() -> impl Iterator<Item = Tiny> {
    // Six heads have slopes of both sorts.
    let alibi = Tiny { width: 192, heads: 6, ..Tiny::new(Kind::Alibi) };
    let sizes = [40, 72, 80, 96, 112].map(|head_size| Tiny { head_size, ..Tiny::new(Kind::Llama) });
    [Kind::Capped, Kind::Sinks, Kind::LongKeys]
        .map(Tiny::new)
        .into_iter()
        .chain([alibi])
        .chain(sizes)
}

/// Q8_0 for keys and values, and for each alone.
fn q8_0_pools() -> [Settings; 3] {
    let (q8_0, f16) = (CacheType::Q8_0, CacheType::F16);
    [(q8_0, q8_0), (q8_0, f16), (f16, q8_0)].map(|(key_type, value_type)| Settings {
        key_type,
        value_type,
        ..Settings::default()
    })
}

/// Mixtures of experts, and widths that are not whole vectors.
fn odd_shapes() -> [Tiny; 4] {
    let (experts, narrow) =
        (Tiny::new(Kind::Experts), Tiny { width: 72, ..Tiny::new(Kind::Llama) });
    [
        experts,
        Tiny { quantization: "q4_k_m", ..experts },
        Tiny { width: 40, quantization: "bf16", ..experts },
        Tiny { quantization: "f16", ..narrow },
    ]
}

fn load(path: &Path, kernels: Kernels) -> Arc<Model> {
    Arc::new(Model::load(path, kernels).unwrap())
}

#[derive(Clone)]
struct Setup {
    model: Arc<Model>,
    draft: Option<Arc<Model>>,
    cells: usize,
    speculate: bool,
}

impl Setup {
    fn plain(path: &Path) -> Setup {
        let model = load(path, Kernels::Auto);
        Setup { model, draft: None, cells: 4096, speculate: false }
    }

    async fn try_start(self) -> Result<LlamaBackend, StartError> {
        let fit = Fit {
            threads: 1,
            pool_tokens: self.cells,
            step_rows: self.cells.min(512),
            state_slots: 24,
            max_total_tokens: self.cells,
            max_input_tokens: self.cells - 1,
            max_text_tokens: self.cells - 1,
            ..Fit::default()
        };
        let batching = Batching { speculate: self.speculate, ..Batching::default() };
        LlamaBackend::start(self.model, self.draft, fit, batching).await
    }

    async fn start(self) -> LlamaBackend {
        self.try_start().await.unwrap()
    }
}

/// A request whose log-probabilities show a change in any logit. Odd seeds sample, and half of
/// those with samplers that keep a state.
fn request(prompt: &[TokenId], max_new_tokens: usize, seed: u64) -> Request {
    let version = if seed % 8 == 3 { MirostatVersion::One } else { MirostatVersion::Two };
    let mirostat = (seed % 4 == 3).then_some(Mirostat { version, tau: 1.0, eta: 0.5 });
    let draw = Draw { temperature: 0.8, top_p: 0.95, mirostat, ..Draw::seeded(seed) };
    let penalties = Penalties { presence: 0.3, window: Some(9), ..Penalties::default() };
    let penalties = mirostat.map_or(Penalties::default(), |_| penalties);
    Request {
        prompt: prompt.to_vec(),
        max_new_tokens,
        sampling: Sampling {
            draw: (seed % 2 == 1).then_some(draw),
            penalties,
            ..Sampling::default()
        },
        logprobs: Logprobs::Model { top: 3 },
        ..Request::default()
    }
}

struct Reply {
    tokens: Vec<Token>,
    summary: Summary,
}

impl Reply {
    async fn of(backend: &LlamaBackend, request: Request) -> Reply {
        Reply::read(backend.schedule(request).unwrap()).await
    }

    async fn read(mut events: EventStream) -> Reply {
        let mut tokens = Vec::new();
        loop {
            match events.next().await.expect("an end").unwrap() {
                Event::Prompt(_) => {}
                Event::Token(token) => tokens.push(token),
                Event::End(token, summary) => {
                    tokens.push(token);
                    return Reply { tokens, summary };
                }
            }
        }
    }

    fn text(&self) -> String {
        self.tokens.iter().map(|token| token.text.as_str()).collect()
    }

    fn ids(&self) -> Vec<TokenId> {
        self.tokens.iter().map(|token| token.id).collect()
    }
}
