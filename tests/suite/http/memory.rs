//! A server stays within the memory that it has been fitted to, or does not start.

use super::generate;
use crate::support::models::smollm;
use crate::support::server::{Server, tokenloom};
use serde_json::json;
use std::thread;

const MIB: u64 = 1 << 20;

fn peak_bytes(server: &Server) -> u64 {
    let status = server.proc("status");
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB"));
    peak.unwrap().trim().parse::<u64>().unwrap() << 10
}

#[test]
fn a_model_that_cannot_fit_is_refused_before_it_is_read() {
    let refusal = |mebibytes: u64, flags: &[&str]| {
        let mut command = tokenloom();
        command.env("PORT", "0").env("MODEL_GGUF", smollm("q8_0")).args(flags);
        let output = command.env("MAX_MEMORY", (mebibytes * MIB).to_string()).output().unwrap();
        let said = String::from_utf8(output.stderr).unwrap();
        let limit = format!("does not fit in the limit of {mebibytes} MiB (--max-memory)");
        assert!(output.status.code() == Some(1) && said.contains(&limit), "{said}");
        said
    };
    for kernels in ["auto", "stock"] {
        // The file has 138 MiB, and its embedding 29.
        let said = refusal(100, &["--kernels", kernels]);
        assert!(said.contains("for weights, 29 for a buffer to read them"), "{said}");
    }
    let said = refusal(400, &["--max-total-tokens", "8192"]);
    assert!(said.contains("180 for a KV pool of 8192 tokens"), "{said}");
}

#[test]
fn a_full_pool_and_steps_full_of_logits_stay_within_the_limit() {
    let limit = 463 * MIB;
    let server = &Server::start(&smollm("q8_0"), &["--max-memory", &limit.to_string()]);
    let pool = server.metric("tgi_batch_max_total_tokens").unwrap() as usize;
    thread::scope(|scope| {
        for client in 0..10 {
            let prompt = format!("{client}{}", " a".repeat(pool / 8));
            let call = generate(&prompt, json!({"decoder_input_details": true}));
            scope.spawn(move || server.post("/generate", &call).ok());
        }
    });
    let refusal = server.post("/v1/embeddings", &json!({"input": "a"}));
    refusal.assert_refused(422, "too little memory to embed texts");
    for parse_special in [true, false] {
        let call = json!({"content": "1".repeat(120_000), "parse_special": parse_special});
        server.post("/tokenize", &call).assert_refused(422, "118528");
    }
    server.post("/tokenize", &json!({"inputs": "1".repeat(110_000)})).ok();
    let peak = peak_bytes(server);
    assert!((limit / 2..limit).contains(&peak), "{} MiB", peak / MIB);
}
