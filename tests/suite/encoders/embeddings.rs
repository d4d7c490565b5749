use super::{assert_close, engine};
use crate::support::models::{MINILM, hub, smollm};
use crate::support::server::{Server, tokenloom};
use crate::support::tiny::{Kind, Tiny};
use base64::prelude::{BASE64_STANDARD, Engine as _};
use serde_json::{Value, json};
use std::io::Write;
use std::net::TcpStream;
use std::num::{NonZeroU32, NonZeroUsize};
use tokenloom::blocking::Engine;
use tokenloom::engine::EmbedRequest;
use tokenloom::llama::{Kernels, Pooling};
use tokenloom::{GenerateRequest, Prompt};

const ROUTE: &str = "/v1/embeddings";

fn texts() -> [String; 6] {
    [
        "A loom holds many threads under tension.".into(),
        "Déjà vu: the CAFÉ on Straße 5 wasn't naïve!".into(),
        "你好，世界。こんにちは、がんばって 안녕하세요 🦙".into(),
        "नमस्ते दुनिया, привет Ελλάδα مرحبا".into(),
        "x".repeat(120) + " tab\there\u{200b} zero\0 ｆｕｌｌ ﬁ İ $5+3=8 [MASK] ##ing ▁a",
        "The warp and the weft. ".repeat(70),
    ]
}

fn embed(engine: &Engine, texts: &[impl AsRef<str>]) -> Vec<Vec<f32>> {
    let request = EmbedRequest::new(texts.iter().map(AsRef::as_ref));
    engine.wait(engine.embed(request)).unwrap().vectors
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn vectors(reply: &Value) -> Vec<Vec<f32>> {
    let entries = reply["data"].as_array().unwrap().iter();
    entries.map(|entry| serde_json::from_value(entry["embedding"].clone()).unwrap()).collect()
}

#[test]
fn vectors_are_the_references_in_any_script_and_any_batch() {
    // At a cosine of 0.999, a value would be off by about 0.002.
    let starts = [
        [-0.0679, -0.0022, -0.0375, -0.03, -0.007, -0.028, 0.1035, 0.0027],
        [0.0562, 0.0446, 0.027, 0.0377, 0.0418, 0.0281, -0.0067, -0.07],
        [-0.0128, 0.169, 0.0657, -0.0357, 0.0231, 0.0043, 0.0905, -0.0137],
        [0.011, 0.0319, -0.0108, -0.0512, -0.0765, 0.0076, 0.1423, -0.0225],
        [-0.065, 0.0316, 0.0889, -0.01, -0.026, 0.0236, 0.1234, 0.0017],
        [-0.1053, -0.0051, 0.0308, 0.0131, -0.0201, 0.0002, 0.018, -0.0463],
    ];
    for kernels in [Kernels::Auto, Kernels::Stock] {
        let engine = engine(&hub(MINILM).gguf, |options| options.kernels = kernels);
        let is_invariant =
            kernels == Kernels::Auto && tokenloom::kernels::Isa::best().is_vectorized();
        for ((text, vector), start) in texts().iter().zip(embed(&engine, &texts())).zip(starts) {
            assert_close(&vector[..8], &start, 1e-3);
            assert_close(&[dot(&vector, &vector)], &[1.0], 1e-5);
            assert_close(
                &embed(&engine, &[text])[0],
                &vector,
                if is_invariant { 0.0 } else { 1e-3 },
            );
        }
    }
}

#[test]
fn the_operator_can_choose_the_pooling() {
    let minilm = hub(MINILM).gguf;
    let reply =
        Server::start(&minilm, &["--pooling", "cls"]).post(ROUTE, &json!({"input": texts()[0]}));
    let start = [-0.0389, -0.0141, -0.0182, -0.0145, 0.0246, -0.0066, 0.0391, 0.0044];
    assert_close(&vectors(&reply.ok())[0][..8], &start, 1e-3);

    let flags = ["--pooling", "rank", "--port", "0", "--model-gguf"];
    let refusal = tokenloom().args(flags).arg(minilm).output().unwrap().stderr;
    assert!(String::from_utf8_lossy(&refusal).contains("no classifier"));
}

#[test]
fn a_decoder_gives_the_references_vectors_too() {
    let mean = [
        [-0.0285, 0.0026, 0.0046, -0.0052, 0.0061, -0.0047, -0.0229, 0.001],
        [0.0015, 0.003, -0.0119, 0.0002, 0.0091, -0.0161, 0.0199, 0.0044],
    ];
    let last = [
        [-0.0201, -0.0008, 0.0082, -0.0001, -0.0231, -0.0075, -0.0282, -0.0104],
        [-0.0123, -0.0071, -0.0286, 0.0404, 0.0126, 0.0064, -0.0291, -0.0095],
    ];
    let [short, .., long] = texts();
    for (pooling, starts) in [(None, mean), (Some(Pooling::Last), last)] {
        let engine = engine(&smollm("f16"), |options| {
            options.settings.pooling = pooling;
            options.wishes.pool_tokens = NonZeroUsize::new(1024);
        });
        for (vector, start) in embed(&engine, &[&short, &long]).iter().zip(starts) {
            assert_close(&vector[..8], &start, 5e-4);
        }
    }
}

#[test]
fn replies_and_texts_of_any_length_do_not_disturb_each_other() {
    let text = |length: u32| (0..length).map(|i| (b'a' + (i * i % 23) as u8) as char).collect();
    let texts: [String; 6] = [3, 700, 256, 257, 1, 1300].map(text);
    for kind in [Kind::Llama, Kind::SlidingWindow, Kind::Recurrent, Kind::Hybrid] {
        let open = |pass| {
            engine(&Tiny { quantization: "f16", ..Tiny::new(kind) }.path(), |options| {
                options.wishes.pool_tokens = NonZeroUsize::new(2048);
                options.settings.physical_batch = NonZeroU32::new(pass);
            })
        };
        let (engine, in_small_parts) = (open(0), open(100));
        let prompt = Prompt::Text("Hello".into());
        let request = GenerateRequest { max_new_tokens: Some(200), ..prompt.into() };
        let quiet = engine.generate(request.clone()).unwrap().text().unwrap();

        let mut reply = engine.generate(request).unwrap();
        let [first, second] = [&texts[..3], &texts[3..]].map(EmbedRequest::new);
        let both =
            engine.wait(async { tokio::try_join!(engine.embed(first), engine.embed(second)) });
        let (first, second) = both.unwrap();
        assert_eq!(reply.text().unwrap(), quiet, "{kind:?}");
        for (text, vector) in texts.iter().zip(first.vectors.iter().chain(&second.vectors)) {
            let cosine = dot(&embed(&in_small_parts, &[text])[0], vector);
            assert!(cosine > 0.9999, "{kind:?}, {} tokens: {cosine}", text.len());
        }
    }
}

#[test]
fn every_form_of_input_and_output_gives_the_same_vector() {
    let server = Server::start(&hub(MINILM).gguf, &[]);
    let post = |body| server.post(ROUTE, &body).ok();
    let (text, ids) =
        (&texts()[0], [101, 1037, 8840, 5358, 4324, 2116, 16457, 2104, 6980, 1012, 102]);
    let plain = post(json!({"input": text, "model": "any", "user": "me", "dimensions": null}));
    assert_eq!(plain["usage"], json!({"prompt_tokens": 11, "total_tokens": 11}));
    assert_eq!(plain["model"], "any");
    let vector = vectors(&plain).remove(0);
    for input in [json!([text]), json!(ids), json!([ids]), json!(format!("\u{FEFF}{text}\r\n"))] {
        assert_eq!(post(json!({"input": input}))["data"], plain["data"]);
    }

    let packed = post(json!({"input": text, "encoding_format": "base64"}));
    let bytes = BASE64_STANDARD.decode(packed["data"][0]["embedding"].as_str().unwrap()).unwrap();
    assert!(bytes.as_chunks().0.iter().map(|&value| f32::from_le_bytes(value)).eq(vector.clone()));

    let length = dot(&vector[..16], &vector[..16]).sqrt();
    let start = Vec::from_iter(vector[..16].iter().map(|value| value / length));
    assert_close(&vectors(&post(json!({"input": text, "dimensions": 16})))[0], &start, 1e-6);

    let cut = post(json!({"input": "loom 世".repeat(20_000), "truncate": true}));
    assert_eq!(cut, post(json!({"input": "loom 世".repeat(170)})));
    assert_eq!(cut["usage"]["total_tokens"], 512);
    assert_eq!(server.metric("tgi_request_success"), Some(9.0));
}

#[test]
fn bad_input_is_refused_with_its_cause() {
    let server = Server::start(&hub(MINILM).gguf, &["--api-key", "key"]);
    assert_eq!(server.post(ROUTE, &json!({"input": "a"})).status, 401);

    let server = Server::start(&hub(MINILM).gguf, &["--max-input-tokens", "64"]);
    for (body, cause) in [
        (json!({"input": ["a", "a ".repeat(63)]}), "`input[1]` may have up to 64 tokens"),
        (json!({"input": vec![5; 65]}), "context_length_exceeded"),
        (json!({"input": ["a", ""]}), "in `input[1]`, a text cannot be empty"),
        (json!({"input": []}), "from 1 to 2048 texts. Given: 0"),
        (json!({"input": vec!["a"; 2049]}), "from 1 to 2048 texts. Given: 2049"),
        (json!({"input": [[30522]]}), "token id 30522 is not in the vocabulary"),
        (json!({"input": [-1]}), "input: expected a string"),
        (json!({"input": "a", "dimensions": 385}), "from 1 to 384. Given: 385"),
        (json!({"input": "a", "encoding_format": "int8"}), "encoding_format"),
        (json!({"input": "a", "normalize": false}), "`normalize` is not supported"),
    ] {
        server.post(ROUTE, &body).assert_refused(422, cause);
    }
    let messages = json!({"messages": [{"role": "user", "content": "Hi"}]});
    for (route, body, cause) in [
        ("/generate", json!({"inputs": "Hi"}), "cannot generate text; it can embed texts"),
        ("/v1/chat/completions", messages, "cannot generate text"),
        ("/v1/rerank", json!({"query": "a", "documents": ["b"]}), "cannot rerank documents"),
    ] {
        server.post(route, &body).assert_refused(422, cause);
    }
    server.post(ROUTE, &json!({"input": "a ".repeat(62)})).ok();
}

#[test]
fn a_large_request_lets_small_ones_pass_and_ends_with_its_connection() {
    let server = Server::start(&hub(MINILM).gguf, &[]);
    let body = json!({"input": vec![vec![5; 400]; 2048]}).to_string();
    let mut large = TcpStream::connect(&server.address).unwrap();
    let head = format!("content-type: application/json\r\ncontent-length: {}", body.len());
    write!(large, "POST {ROUTE} HTTP/1.1\r\nhost: test\r\n{head}\r\n\r\n{body}").unwrap();
    server.wait_for_metric("tgi_batch_current_size", 1.0);

    server.post(ROUTE, &json!({"input": "a"})).ok();
    assert_eq!(server.metric("tgi_request_success"), Some(1.0));
    drop(large);
    server.wait_for_metric("tgi_batch_current_size", 0.0);
    assert_eq!(server.metric("tgi_request_failure{err=\"dropped\"}"), Some(1.0));
    assert!(server.metric("tgi_batch_inference_count{method=\"prefill\"}").unwrap() < 1000.0);
}
