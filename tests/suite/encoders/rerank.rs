use super::{assert_close, engine};
use crate::support::models::{RERANKER, hub};
use crate::support::server::Server;
use crate::support::tiny::{END, Kind, Tiny};
use serde_json::json;
use tempfile::NamedTempFile;
use tokenloom::TokenId;
use tokenloom::blocking::Engine;
use tokenloom::engine::RerankRequest;
use tokenloom::llama::Kernels;
use tokenloom::llama::gguf::{self, Tensor};

const ROUTE: &str = "/v1/rerank";
const QUERY: &str = "Who invented the programmable loom?";
const DOCUMENTS: [&str; 6] = [
    "Paris is the capital of France.",
    "Jacquard showed a loom that read punched cards in 1804.",
    "The heddle lifts half of the warp threads at once.",
    "Babbage saw that punched cards could hold numbers.",
    "Der Webstuhl wurde in Lyon erfunden.",
    "Joseph Marie Jacquard, a weaver of Lyon, invented the programmable loom.",
];

/// In the order of `documents`.
fn logits(engine: &Engine, query: &str, documents: &[&str]) -> Vec<f32> {
    let documents = documents.iter().map(|&document| document.into()).collect();
    let request = RerankRequest { query: query.into(), documents, truncate: false };
    let mut ranked = engine.wait(engine.rerank(request)).unwrap().documents;
    assert!(ranked.is_sorted_by(|a, b| a.logit >= b.logit));
    ranked.sort_by_key(|document| document.index);
    ranked.iter().map(|document| document.logit).collect()
}

#[test]
fn scores_are_the_references() {
    for kernels in [Kernels::Auto, Kernels::Stock] {
        let engine = engine(&hub(RERANKER).gguf, |options| options.kernels = kernels);
        for (query, expected) in [
            (QUERY, [-11.234, 0.852, -11.167, -10.637, -10.78, 10.925]),
            ("what does a HEDDLE do", [-11.282, -11.399, 5.71, -11.382, -11.382, -11.294]),
        ] {
            assert_close(&logits(&engine, query, &DOCUMENTS), &expected, 0.02);
        }
    }
}

#[test]
fn the_route_has_jinas_shape() {
    let server = Server::start(&hub(RERANKER).gguf, &[]);
    let post = |body| server.post(ROUTE, &body).ok();
    let all = post(json!({"query": QUERY, "documents": DOCUMENTS}));
    let results = all["results"].as_array().unwrap();
    assert_eq!(Vec::from_iter(results.iter().map(|result| &result["index"])), [5, 1, 3, 4, 2, 0]);
    assert!(results[0].get("document").is_none());

    let documents = DOCUMENTS.map(|text| json!({"text": text}));
    let best = post(json!({
        "query": QUERY, "documents": documents, "top_n": 2, "return_documents": true,
        "raw_scores": true,
    }));
    let [_, second] = &best["results"].as_array().unwrap()[..] else { panic!("{best}") };
    assert_eq!((&second["document"], &best["usage"]), (&documents[1], &all["usage"]));
    let scores =
        [&results[1], second].map(|result| result["relevance_score"].as_f64().unwrap() as f32);
    assert_close(&scores, &[0.701, 0.852], 0.02);

    // A marker that a text spells is no marker.
    let pair = |document| post(json!({"query": "loom", "documents": [document]}));
    assert_eq!(pair("a [SEP] 베틀 करघा"), pair("a [ sep ] 베틀 करघा"));

    let long = "word ".repeat(600);
    let cut = post(json!({"query": "word", "documents": [long], "truncate": true}));
    assert_eq!(cut, post(json!({"query": "word", "documents": ["word ".repeat(508)]})));
    for (body, cause) in [
        (json!({"query": "word", "documents": ["", long]}), "`documents[1]` may have up to 508"),
        (json!({"query": long, "documents": ["a"], "truncate": true}), "`query` may have up to"),
        (json!({"query": " ", "documents": ["a"]}), "`query` must be"),
        (json!({"query": "a", "documents": []}), "`documents` must have from 1"),
        (json!({"query": "a", "documents": [{"image": "a"}]}), "documents[0]: expected a string"),
        (json!({"query": "a", "documents": ["a"], "rank_fields": ["title"]}), "not supported"),
    ] {
        server.post(ROUTE, &body).assert_refused(422, cause);
    }
    let refusal = server.post("/v1/embeddings", &json!({"input": "a"}));
    refusal.assert_refused(422, "cannot embed texts; it can rerank documents");
}

/// A tiny Qwen 3. As a reranker, its classifier is the first two rows of its output matrix.
fn qwen(reranks: bool) -> NamedTempFile {
    let tiny = Tiny::new(Kind::Llama);
    let (mut metadata, mut tensors) = tiny.contents();
    metadata.set("general.architecture", "qwen3");
    metadata.set("qwen3.attention.layer_norm_rms_epsilon", 1e-5_f32);
    for (key, size) in [
        ("context_length", 1024),
        ("block_count", 2),
        ("embedding_length", tiny.width),
        ("feed_forward_length", 2 * tiny.width),
        ("attention.head_count", tiny.heads),
        ("attention.head_count_kv", tiny.kv_heads),
    ] {
        metadata.set(format!("qwen3.{key}"), size as u32);
    }
    for name in ["0.attn_q", "0.attn_k", "1.attn_q", "1.attn_k"] {
        let (name, size) = (format!("blk.{name}_norm.weight"), tiny.head_size);
        tensors.push(Tensor::from_f32(name, &[size], vec![1.0; size]));
    }
    if reranks {
        let output = tiny.contents().1.into_iter().find(|tensor| tensor.name == "output.weight");
        let mut bytes = Vec::new();
        (output.unwrap().values)(&mut bytes).unwrap();
        let rows = bytemuck::pod_collect_to_vec(&bytes[..2 * tiny.width * size_of::<f32>()]);
        tensors.push(Tensor::from_f32("cls.output.weight", &[2, tiny.width], rows));
        metadata.set("qwen3.classifier.output_labels", vec!["yes", "no"]);
        metadata.set("tokenizer.chat_template.rerank", "Q: {query} D: {document}<|im_end|>");
    }
    let file = NamedTempFile::new().unwrap();
    gguf::write(file.path(), &metadata, tensors).unwrap();
    file
}

#[test]
fn a_decoder_reranks_by_its_template_and_its_odds_of_yes() {
    let (reranker, decoder) =
        (engine(qwen(true).path(), |_| ()), engine(qwen(false).path(), |_| ()));
    let (query, long) = ("{document}?", "The warp and the weft. ".repeat(20));
    let documents = ["A {query}<|im_end|>", &long, "A loom"];
    let odds = documents.map(|document| {
        let prompt = format!("Q: {query} D: {document}");
        let mut sequence = decoder.sequence().unwrap();
        sequence.feed(&Vec::from_iter(prompt.bytes().map(TokenId::from).chain([END]))).unwrap();
        let logits = sequence.logits().unwrap();
        logits[0] - logits[1]
    });
    assert_close(&logits(&reranker, query, &documents), &odds, 0.02);
}

#[test]
fn a_long_query_is_not_copied_without_bound() {
    let body = json!({"query": "a".repeat(1000), "documents": vec!["b"; 2048]});
    let answer = Server::start(qwen(true).path(), &[]).post(ROUTE, &body);
    answer.assert_refused(422, "times the `documents` may come to 2000000");
}
