//! LoRA adapters, written here for a tiny model.

use super::generate;
use crate::support::server::{Server, tokenloom};
use crate::support::tiny::{Kind, Tiny, VOCABULARY};
use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};
use std::path::Path;
use std::thread;
use tempfile::NamedTempFile;
use tokenloom::llama::gguf::{self, Metadata, Tensor};
use tokenloom::model::check_adapter;

const RANK: usize = 4;

/// Changes the first layer's values, and so all that is cached, by random numbers up to `size`.
pub fn lora(seed: u64, size: f32, width: usize) -> NamedTempFile {
    lora_of("llama", "blk.0.attn_v", [&[RANK, width], &[128, RANK]], seed, size)
}

fn lora_of(
    architecture: &str,
    matrix: &str,
    [a, b]: [&[usize]; 2],
    seed: u64,
    size: f32,
) -> NamedTempFile {
    let mut metadata = Metadata::default();
    metadata.set("general.architecture", architecture);
    metadata.set("general.type", "adapter");
    metadata.set("adapter.type", "lora");
    metadata.set("adapter.lora.alpha", RANK as f32);
    let mut random = ChaCha8Rng::seed_from_u64(seed);
    let tensors = [("a", a), ("b", b)].map(|(half, shape)| {
        let count: usize = shape.iter().product();
        let values = (0..count).map(|_| size * random.random_range(-1.0..1.0));
        Tensor::from_f32(format!("{matrix}.weight.lora_{half}"), shape, values.collect())
    });
    let file = NamedTempFile::new().unwrap();
    gguf::write(file.path(), &metadata, tensors.into()).unwrap();
    file
}

fn details(server: &Server, adapter: Option<&str>) -> Value {
    let prompt = "A prompt that fills a few blocks of the prefix cache.";
    let call = generate(prompt, json!({"adapter_id": adapter, "details": true}));
    server.post("/generate", &call).ok()["details"].take()
}

#[test]
fn each_adapter_has_its_own_replies_and_its_own_cache() {
    let files = [lora(1, 0.4, 256), lora(2, 0.4, 256), lora(3, 0.0, 256)];
    let [one, two, zero] = files.each_ref().map(|file| file.path().display());
    let adapters = format!("one={one}, two={two},zero={zero}");
    let names = [None, Some("one"), Some("two"), Some("zero")];
    let [ours, stock] = ["auto", "stock"].map(|kernels| {
        let server = Server::tiny(&["--lora-adapters", &adapters, "--kernels", kernels]);
        let cold = names.map(|name| details(&server, name));
        assert!(cold.iter().all(|reply| reply["cached_tokens"] == 0));
        let [base, one, two, zero] = cold.each_ref().map(|reply| &reply["tokens"]);
        assert!(base != one && base != two && one != two);
        assert_eq!(base[0]["id"], zero[0]["id"]);
        assert_eq!(server.get("/v1/models").ok()["data"][2]["id"], "two");
        (server, cold)
    });

    let (server, cold) = &ours;
    assert_eq!(cold[0]["tokens"], details(&Server::tiny(&[]), None)["tokens"]);
    thread::scope(|together| {
        for ((name, cold), stock) in names.into_iter().zip(cold).zip(&stock.1) {
            together.spawn(move || {
                let warm = details(server, name);
                assert_eq!(
                    (&warm["tokens"], &warm["cached_tokens"]),
                    (&cold["tokens"], &json!(48))
                );
                assert_eq!(cold["tokens"][0]["id"], stock["tokens"][0]["id"]);
            });
        }
    });
}

#[test]
fn an_adapter_that_cannot_be_used_stops_the_start() {
    let (model, narrow) = (Tiny::new(Kind::Llama).path(), lora(1, 0.4, 128));
    let (model_path, narrow) = (model.display(), narrow.path().display());
    for (adapters, cause) in [
        ("org/name".to_owned(), "takes GGUF files"),
        (format!("a={narrow},a={narrow}"), "twice"),
        (format!("a={narrow}"), "shape"),
        (format!("a={model_path}"), "adapter"),
        ("a=Cargo.toml".to_owned(), "Cargo.toml"),
    ] {
        assert_refused(&model, &adapters, cause);
    }
}

#[test]
fn an_adapter_that_would_abort_at_its_first_request_stops_the_start() {
    let [mixture, tied] = [Kind::Experts, Kind::Capped].map(|kind| Tiny::new(kind).path());
    let experts = |count| {
        let shapes: [&[usize]; 2] = [&[count, RANK, 256], &[count, 256, RANK]];
        lora_of("qwen3moe", "blk.0.ffn_up_exps", shapes, 1, 0.4)
    };
    let embedding = |architecture| {
        lora_of(architecture, "token_embd", [&[VOCABULARY, RANK], &[256, RANK]], 1, 0.4)
    };
    for (model, file, cause) in
        [(&mixture, experts(4), "4 experts"), (&tied, embedding("gemma2"), "the embedding")]
    {
        assert_refused(model, &format!("a={}", file.path().display()), cause);
    }
    for file in [experts(8), embedding("qwen3moe")] {
        check_adapter(file.path(), &mixture).unwrap();
    }
}

fn assert_refused(model: &Path, adapters: &str, cause: &str) {
    let mut command = tokenloom();
    command.env("PORT", "0").env("MODEL_GGUF", model).env("LORA_ADAPTERS", adapters);
    let output = command.output().unwrap();
    let said = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.code() == Some(1) && said.contains(cause), "{said}");
}
