//! What Kubernetes and a gateway see, from the opening of the port to the exit.

use super::adapters::lora;
use super::operations::HOLD;
use super::{CHAT, chat, generate};
use crate::support::models::smollm;
use crate::support::server::{Answer, Server, tokenloom};
use crate::support::tiny::{Kind, Tiny};
use serde_json::json;
use std::io::{BufRead, BufReader};
use std::net::{TcpListener, TcpStream};
use std::thread;
use std::time::Duration;

const READINESS: [&str; 4] = ["/readyz", "/health", "/ping", "/"];
const POOL_USE: &str = "vllm:kv_cache_usage_perc";
const RUNNING: &str = "vllm:num_requests_running";
const WAITING: &str = "vllm:num_requests_waiting";
const QUERIES: &str = "vllm:prefix_cache_queries_total";
const HITS: &str = "vllm:prefix_cache_hits_total";
const FIRST_TOKENS: &str = "vllm:time_to_first_token_seconds_bucket{le=\"+Inf\"}";
const GAPS: &str = "vllm:inter_token_latency_seconds_bucket{le=\"+Inf\"}";

#[track_caller]
fn assert_at_zero(server: &Server) {
    for series in [WAITING, RUNNING, POOL_USE, QUERIES, HITS, FIRST_TOKENS, GAPS, "tgi_queue_size"]
    {
        assert_eq!(server.metric(series), Some(0.0), "{series}");
    }
}

fn wait_until(mut holds: impl FnMut() -> bool) {
    let held = (0..6000).any(|_| {
        thread::sleep(Duration::from_millis(10));
        holds()
    });
    assert!(held);
}

#[test]
fn while_the_model_is_awaited_the_server_is_alive_not_ready_and_stops_cleanly() {
    let silent_hub = TcpListener::bind("127.0.0.1:0").unwrap();
    let home = tempfile::tempdir().unwrap();
    let mut command = tokenloom();
    command.env("HF_ENDPOINT", format!("http://{}", silent_hub.local_addr().unwrap()));
    command.env("HF_HOME", home.path()).env("HF_MODEL_ID", "a/b").env("HF_API_TOKEN", "hf_old");
    command.env("API_KEY", "k").env("AIP_HEALTH_ROUTE", "/alias");
    let server = Server::loading(command.args(["--shutdown-delay", "3600"]));
    let (asking, _) = silent_hub.accept().unwrap();
    let head = BufReader::new(&asking).lines().map(Result::unwrap).take_while(|l| !l.is_empty());
    let head = head.collect::<String>();
    assert!(head.contains("/a/b") && head.contains("Bearer hf_old"), "{head}");

    assert_eq!(server.get("/livez").status, 200);
    for path in READINESS.into_iter().chain(["/alias"]) {
        server.get(path).assert_refused(503, "\"healthcheck\"");
    }
    for (answer, message) in [
        (server.get("/v1/models"), "/error/message"),
        (server.get("/info"), "/error"),
        (server.post("/", &generate("a", json!({}))), "/error"),
        (server.post(CHAT, &chat("a", json!({}))), "/error/message"),
    ] {
        assert!(answer.status == 503 && answer.headers["retry-after"] == "5", "{answer:?}");
        assert_eq!(answer.json().pointer(message).unwrap(), "The model is loading");
    }
    assert_at_zero(&server);
    server.signal("TERM");
    assert_eq!(server.wait().0, Some(0));
}

#[test]
fn the_first_request_after_readiness_is_served() {
    let server = Server::loading(tokenloom().env("MODEL_GGUF", Tiny::new(Kind::Llama).path()));
    wait_until(|| server.get("/readyz").status == 200);
    server.post("/generate", &generate("a", json!({}))).ok();
}

#[test]
fn a_signal_at_any_point_of_loading_is_a_clean_stop() {
    let gguf = smollm("q8_0");
    for milliseconds in [0, 20, 50, 100, 150, 200, 300] {
        let server = Server::loading(tokenloom().env("MODEL_GGUF", &gguf));
        thread::sleep(Duration::from_millis(milliseconds));
        server.signal("TERM");
        let (code, log) = server.wait();
        assert_eq!(code, Some(0), "{log}");
    }
}

#[test]
fn after_sigterm_readiness_fails_and_latecomers_are_served() {
    let server = Server::tiny(&["--shutdown-delay", "3600"]);
    server.signal("TERM");
    wait_until(|| server.get("/readyz").status != 200);
    READINESS.iter().for_each(|path| server.get(path).assert_refused(503, "stopping"));
    assert_eq!(server.get("/livez").status, 200);
    let late = server.post("/generate", &generate("a", json!({})));
    assert!(late.status == 200 && late.headers["connection"] == "close", "{late:?}");
}

#[test]
fn the_port_closes_after_the_delay_and_open_streams_go_on() {
    // The short request waits for company until the port has closed.
    let server = Server::tiny(&["--shutdown-delay", "1", "--batch-timeout", "3000"]);
    let stream = server.open("/generate_stream", &generate("a", json!({})));
    server.signal("TERM");
    wait_until(|| TcpStream::connect(&server.address).is_err());
    assert_eq!(Answer::from(stream).events().len(), 8);
    assert_eq!(server.wait().0, Some(0));
}

#[test]
fn an_interrupt_has_no_delay() {
    let server = Server::tiny(&["--shutdown-delay", "3600"]);
    server.signal("INT");
    assert_eq!(server.wait().0, Some(0));
}

#[test]
fn a_gateway_finds_the_pool_the_adapters_and_the_queue() {
    let file = lora(1, 0.0, 256);
    let adapters = format!("sql={0},a\"b={0}", file.path().display());
    let flags = ["--max-batch-total-tokens", "512", "--lora-adapters", &adapters];
    let server = Server::tiny(&[&HOLD[..], &flags].concat());
    assert_at_zero(&server);
    let pool = r#"vllm:cache_config_info{block_size="16",num_gpu_blocks="32"}"#;
    assert_eq!(server.metric(pool), Some(1.0));
    let adapters = r#"max_lora="2",running_lora_adapters="sql,a\"b",waiting_lora_adapters="""#;
    assert!(server.metric(&format!("vllm:lora_requests_info{{{adapters}}}")) > Some(1e9));
    let _held = server.open("/generate_stream", &generate("a", json!({})));
    assert_eq!([WAITING, RUNNING].map(|series| server.metric(series)), [Some(1.0), Some(0.0)]);
}

#[test]
fn tokens_are_timed_hits_are_counted_and_every_series_is_explained() {
    let server = Server::tiny(&[]);
    let call = generate(&"a".repeat(40), json!({"details": true}));
    let cached = [(); 2].map(|()| server.post("/generate", &call).ok()["details"].take());
    assert_eq!(cached.map(|details| details["cached_tokens"].clone()), [0, 32]);
    let prompts = server.metric("tgi_request_input_length_sum").unwrap();
    for (series, value) in [(QUERIES, prompts), (HITS, 32.0), (FIRST_TOKENS, 2.0), (GAPS, 14.0)] {
        assert_eq!(server.metric(series), Some(value), "{series}");
    }
    let text = server.get("/metrics").text;
    for name in text.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next()) {
        assert!(text.contains(&format!("# HELP {name} ")), "{name}");
    }
}

#[test]
fn only_running_requests_use_the_pool() {
    let server = Server::start(&smollm("q8_0"), &["--max-batch-total-tokens", "8192"]);
    // Left alone, it would say one word for minutes.
    let call = json!({"prompt": " a".repeat(128), "logit_bias": {"1296": 100}, "stream": true});
    let stream = server.open(super::COMPLETIONS, &call);
    server.wait_for_metric(RUNNING, 1.0);
    assert!((128.0 / 8192.0..1.0).contains(&server.metric(POOL_USE).unwrap()));
    drop(stream);
    server.wait_for_metric(RUNNING, 0.0);
    assert_eq!(server.metric(POOL_USE), Some(0.0));
    assert!(server.get("/cache").ok()["cached_tokens"].as_u64() >= Some(128));
}
