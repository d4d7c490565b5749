use super::{CHAT, COMPLETIONS, chat, generate};
use crate::support::models::{SMOLLM, locate, smollm};
use crate::support::server::{Answer, JSON, Server, tokenloom};
use crate::support::tiny::{Kind, Tiny};
use serde_json::json;
use std::io::Write;
use std::net::{TcpListener, TcpStream};
use tokenloom::model::Source;

/// Keeps a short request waiting for company, for longer than any test.
pub const HOLD: [&str; 2] = ["--batch-timeout", "3600000"];

#[test]
fn flags_and_variables_show_in_info() {
    let mut command = tokenloom();
    command.arg("serve").env("MODEL_GGUF", Tiny::new(Kind::Llama).path());
    command.env("MAX_TOTAL_TOKENS", "100").env("TRUST_REMOTE_CODE", "0").env("HOSTNAME", "pod-7");
    let server = Server::spawn(command.args(["--max-input-length", "50"]));
    let info = server.get("/info").ok();
    assert_eq!([&info["max_input_tokens"], &info["max_total_tokens"]], [50, 100]);
    assert_eq!(info["max_concurrent_requests"], 128);
    assert!(server.address.starts_with("127.0.0.1:"));

    let call = chat("Hi", json!({})).to_string();
    let reply = server.send(CHAT, &[JSON, ("origin", "https://example.com")], &call);
    assert!(!reply.headers().contains_key("access-control-allow-origin"));
}

#[test]
fn a_server_that_cannot_start_says_why() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port().to_string();
    let tiny = Tiny::new(Kind::Llama).path();
    let tiny = tiny.to_str().unwrap();
    for (flags, cause) in [
        (&[][..], "--model-gguf"),
        (&["--model-gguf", "missing.gguf"], "missing.gguf"),
        (&["--model-gguf", "missing.gguf", "--port", &port], "in use"),
        (&["--model-gguf", "Cargo.toml"], "GGUF"),
        (&["--model-gguf", tiny, "--draft-gguf", "no-draft.gguf"], "no-draft.gguf"),
        (&["--model-gguf", tiny, "--max-input-tokens", "4096"], "no room"),
        (&["--model-gguf", tiny, "--api-key", ""], "--api-key"),
        (&["--model-gguf", tiny, "--rope-scaling", "dynamic"], "linear, yarn"),
        (&["--model-gguf", tiny, "--type-v", "q4-0", "--disable-flash-attention"], "needs flash"),
        (&["--model-gguf", tiny, "--otlp-endpoint", "not a url"], "--otlp-endpoint"),
        (&["--model-gguf", tiny, "--tokenizer-config-path", "Cargo.toml"], "Cargo.toml"),
        (&["--model-gguf", "missing.gguf", "--json-output"], r#""level":"ERROR""#),
    ] {
        let output = tokenloom().env("PORT", "0").args(flags).output().unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(matches!(output.status.code(), Some(1 | 2)) && said.contains(cause), "{said}");
    }
}

#[test]
fn a_full_server_refuses_and_stays_healthy() {
    let server = Server::tiny(&[&HOLD[..], &["--max-concurrent-requests", "1"]].concat());
    let _held = server.open("/generate_stream", &generate("a", json!({})));
    server.post("/generate", &generate("a", json!({}))).assert_refused(429, "\"overloaded\"");
    server.post(CHAT, &chat("a", json!({"stream": true}))).assert_refused(429, "rate_limit_error");
    server.post("/tokenize", &generate("a", json!({}))).assert_refused(429, "\"overloaded\"");
    server.post("/detokenize", &json!({"tokens": [1]})).assert_refused(429, "\"overloaded\"");
    server.get("/vocab").assert_refused(429, "\"overloaded\"");
    assert_eq!(server.get("/health").status, 200);
    assert_eq!(server.metric("tgi_queue_size"), Some(1.0));
    assert_eq!(server.metric("tgi_request_failure{err=\"overloaded\"}"), Some(2.0));
}

#[test]
fn a_closed_connection_cancels_its_request() {
    let flags = ["--max-concurrent-requests", "1", "--max-batch-total-tokens", "8192"];
    let server = Server::start(&smollm("q8_0"), &flags);
    for (stream, dropped) in [(false, 1.0), (true, 2.0)] {
        // Left alone, it would say one word for minutes.
        let call =
            json!({"prompt": "a", "logit_bias": {"1296": 100}, "stream": stream}).to_string();
        let mut socket = TcpStream::connect(&server.address).unwrap();
        let head = format!("POST {COMPLETIONS} HTTP/1.1\r\nhost: test\r\n{}: {}", JSON.0, JSON.1);
        write!(socket, "{head}\r\ncontent-length: {}\r\n\r\n{call}", call.len()).unwrap();
        server.wait_for_metric("tgi_batch_current_size", 1.0);
        drop(socket);
        server.wait_for_metric("tgi_batch_current_size", 0.0);
        assert_eq!(server.metric("tgi_request_failure{err=\"dropped\"}"), Some(dropped));
    }
    assert_eq!(server.post("/generate", &generate("a", json!({}))).status, 200);
}

#[test]
fn metrics_count_each_request_once() {
    let server = Server::tiny(&["--max-total-tokens", "200", "--disable-speculation"]);
    assert_eq!(server.metric("tgi_batch_current_size"), Some(0.0));
    server.post(CHAT, &chat("Hi", json!({"stream": true})));
    server.post("/generate", &generate("Hi", json!({"max_new_tokens": 2})));
    server.post("/generate", &generate("", json!({})));
    for (series, value) in [
        ("tgi_request_count", 3.0),
        ("tgi_request_success", 2.0),
        ("tgi_request_failure{err=\"validation\"}", 1.0),
        ("tgi_request_generated_tokens_sum", 10.0),
        ("tgi_request_generated_tokens_bucket{le=\"2\"}", 1.0),
        ("tgi_request_input_length_count", 2.0),
        ("tgi_request_queue_duration_bucket{le=\"+Inf\"}", 2.0),
        ("tgi_queue_size", 0.0),
        ("tgi_batch_current_max_tokens", 0.0),
        ("tgi_batch_next_size_bucket{le=\"1\"}", 2.0),
        ("tgi_batch_inference_count{method=\"prefill\"}", 2.0),
        ("tgi_batch_inference_success{method=\"decode\"}", 8.0),
        ("tgi_batch_forward_duration_bucket{method=\"decode\",le=\"+Inf\"}", 8.0),
    ] {
        assert_eq!(server.metric(series), Some(value), "{series}");
    }
}

#[test]
fn a_signal_lets_streams_finish_and_the_log_holds_no_text() {
    let mut command = tokenloom();
    let model = locate(Source { model_id: Some(SMOLLM.into()), ..Source::default() }).unwrap();
    command.env("MODEL_ID", model.tokenizer_json.unwrap().parent().unwrap());
    command
        .env("MODEL_GGUF", model.gguf)
        .env("MAX_BATCH_TOTAL_TOKENS", "256")
        .env("LOG_LEVEL", "trace");
    let server = Server::spawn(command.args(["--batch-timeout", "300"]));
    let grammar = json!({"type": "regex", "value": "walrus"});
    let stream = server.open("/generate_stream", &generate("narwhal", json!({"grammar": grammar})));
    server.signal("TERM");
    assert_eq!(Answer::from(stream).events().last().unwrap()["generated_text"], "walrus");
    let (code, log) = server.wait();
    assert_eq!(code, Some(0));
    assert!(log.contains("1 threads") && log.contains("kernels") && log.contains("KV pool"));
    assert!(!log.contains("narwhal") && !log.contains("walrus") && !log.contains("normalizer"));
}

#[test]
fn a_second_signal_stops_at_once() {
    let server = Server::tiny(&HOLD);
    let _held = server.open("/generate_stream", &generate("a", json!({})));
    server.signal("INT");
    server.signal("TERM");
    assert_eq!(server.wait().0, Some(1));
}

#[test]
fn a_stop_does_not_wait_past_its_timeout() {
    let server = Server::tiny(&[&HOLD[..], &["--graceful-termination-timeout", "0"]].concat());
    let _held = server.open("/generate_stream", &generate("a", json!({})));
    server.signal("TERM");
    assert_eq!(server.wait().0, Some(1));
}

#[test]
fn probes_are_answered_beside_hundreds_of_open_requests() {
    let server = Server::tiny(&[&HOLD[..], &["--max-concurrent-requests", "200"]].concat());
    let call = generate("a", json!({}));
    let _held: Vec<_> = (0..200).map(|_| server.open("/generate_stream", &call)).collect();
    assert_eq!((server.get("/health").status, server.metric("tgi_queue_size")), (200, Some(200.0)));
}

#[test]
fn a_request_joins_a_running_batch() {
    let server = Server::start(&smollm("q8_0"), &["--max-batch-total-tokens", "2560"]);
    let grammar = json!({"type": "regex", "value": "[a-z ]{50000}"});
    let long = generate("a", json!({"max_new_tokens": 2000, "grammar": grammar}));
    let _long = server.open("/generate_stream", &long);
    server.wait_for_metric("tgi_batch_current_max_tokens", 2001.0);
    server.post("/generate", &generate("b", json!({}))).ok();
    assert_eq!(server.metric("tgi_batch_concat{reason=\"chunking\"}"), Some(1.0));
    assert_eq!(server.metric("tgi_batch_current_size"), Some(1.0));
}

#[test]
fn the_working_directory_may_be_read_only() {
    let folder = tempfile::tempdir().unwrap();
    let mut permissions = folder.path().metadata().unwrap().permissions();
    permissions.set_readonly(true);
    std::fs::set_permissions(&folder, permissions).unwrap();
    let gguf = Tiny::new(Kind::Llama).path();
    let server = Server::spawn(tokenloom().current_dir(&folder).arg("--model-gguf").arg(gguf));
    server.post("/generate", &generate("Hi", json!({}))).ok();
    // Root could have written all the same.
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
}

#[test]
fn a_limit_past_the_trained_context_is_warned_of() {
    let gguf = crate::engine::tiny_with(|metadata| metadata.set("llama.context_length", 64u32));
    for (limit, warns) in [("64", false), ("65", true)] {
        let log = Server::start(gguf.path(), &["--max-total-tokens", limit]).log();
        assert_eq!(log.contains("that the model was trained on"), warns, "{log}");
    }
}
