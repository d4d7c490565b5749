//! Requests of every kind, no two alike, until memory must have levelled off.

use super::{Raw, assert_all_is_free, beside_a_bystander, mebibytes, scale, seeing};
use crate::http::{CHAT, COMPLETIONS, chat, generate, with};
use crate::support::images::{data_url, pattern};
use crate::support::server::Server;
use rand::distr::{Alphanumeric, SampleString};
use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};
use serde_json::json;
use std::thread;
use std::time::Instant;

const CLIENTS: usize = 4;
const LAPS: usize = 6;

fn visit(server: &Server, client: usize, random: &mut ChaCha8Rng) {
    let length = random.random_range(1..100);
    let text = Alphanumeric.sample_string(random, length);
    let post = |path, call, status| {
        let answer = server.post(path, &call);
        assert_eq!(answer.status, status, "{call} {answer:?}");
    };
    match random.random_range(0..12) {
        0 => post("/generate", generate(&text, json!({"details": true, "top_n_tokens": 5})), 200),
        1 => post(CHAT, chat(&text, json!({"stream": true, "cache_salt": text, "n": 2})), 200),
        2 => post(
            "/v1/messages",
            chat(&text, json!({"stream": true, "stop_sequences": [text]})),
            200,
        ),
        3 => post("/v1/responses", json!({"input": text, "max_output_tokens": 8}), 200),
        4 => {
            let schema = json!({"properties": {&text: {"type": "string"}}, "required": [text]});
            post(CHAT, chat("Hi", json!({"grammar": {"type": "json", "value": schema}})), 200);
        }
        5 => post(
            CHAT,
            chat("Hi", json!({"grammar": format!("root ::= [a-z] root? \"{text}\"")})),
            200,
        ),
        6 => {
            let (call, name) = (generate(&text, json!({})), client.to_string());
            post("/generate", with(call.clone(), json!({"save_state": name})), 200);
            post("/generate", with(call, json!({"continue_state": name})), 200);
        }
        7 => {
            let url = data_url(&pattern(random.random_range(0..1 << 16), 24, 16));
            post("/generate", generate(&format!("![]({url}){text}"), json!({})), 200);
        }
        8 => post("/v1/embeddings", json!({"input": [text, "a"]}), 200),
        9 => post("/tokenize", json!({"inputs": text.repeat(20)}), 200),
        10 => {
            post(CHAT, chat(&text, json!({"grammar": text})), 422);
            assert_eq!(server.get(&format!("/{text}/a")).status, 404);
        }
        _ => {
            let call = json!({"prompt": text, "stream": true});
            assert_eq!(Raw::posting(server, COMPLETIONS, &call).status(), 200);
        }
    }
}

#[test]
fn resident_memory_levels_off() {
    let (states, visits) = (tempfile::tempdir().unwrap(), scale(40, 4000));
    let server = &seeing(&[
        "--max-batch-total-tokens=2048",
        "--max-concurrent-requests=32",
        "--image-cache-size=100000",
        &format!("--state-dir={}", states.path().display()),
    ]);
    let lap = |lap| {
        thread::scope(|scope| {
            for client in 0..CLIENTS {
                let mut random = ChaCha8Rng::seed_from_u64((lap * CLIENTS + client) as u64);
                scope.spawn(move || (0..visits).for_each(|_| visit(server, client, &mut random)));
            }
        });
        mebibytes(server, "VmRSS")
    };
    let began = Instant::now();
    let resident = beside_a_bystander(server, || Vec::from_iter((0..LAPS).map(lap)));
    let (each, time) = (CLIENTS * visits, began.elapsed());
    println!("resident MiB after each {each} visits: {resident:?}, in {time:.0?}");
    assert!(resident[LAPS - 1] <= resident[LAPS / 2 - 1] * 11 / 10, "{resident:?}");
    assert_all_is_free(server);
}
