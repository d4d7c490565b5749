//! TGI's flags and variables: each takes effect, or says that it has none.

use super::{CHAT, chat, generate};
use crate::engine::tiny_with;
use crate::support::server::{Server, tokenloom};
use crate::support::tiny::{Kind, Tiny};
use serde_json::json;
use std::fs;
use tempfile::NamedTempFile;

fn start(flags: &str, variables: &[(&str, &str)]) -> Server {
    let mut command = tokenloom();
    command.env("MODEL_GGUF", Tiny::new(Kind::Llama).path()).envs(variables.iter().copied());
    Server::spawn(command.args(flags.split_whitespace()))
}

/// The log-probability of each token of a fixed text.
fn scores(server: &Server) -> Vec<f64> {
    let text = "Every option must leave the model as it was, or change it as llama.cpp does.";
    let reply = server.post("/generate", &generate(text, json!({"decoder_input_details": true})));
    let prefill = reply.ok()["details"]["prefill"].take();
    prefill.as_array().unwrap().iter().filter_map(|token| token["logprob"].as_f64()).collect()
}

fn distance(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| (a - b).abs()).sum::<f64>() / a.len() as f64
}

#[test]
fn context_options_reach_llama_cpp_under_both_kernels() {
    let plain = scores(&start("", &[]));
    for (flags, logged, changes_the_model) in [
        ("--type-k q8-0 --type-v Q8_0", "V (q8_0)", false),
        ("--type-k q8_0 --disable-flash-attention", "K (q8_0)", false),
        ("--type-k f32 --type-v bf16", "K (f32)", false),
        ("--disable-flash-attention", "flash_attn = disabled", false),
        ("--max-physical-batch-total-tokens 8", "n_ubatch = 8 ", false),
        ("--max-batch-prefill-tokens 4096 --numa distribute", "n_ubatch = 512 ", false),
        ("--rope-factor 4", "freq_scale = 0.25", true),
        ("--rope-freq-base 500", "freq_base = 500.0", true),
        ("--rope-scaling yarn --rope-factor 4", "up to 16384 tokens", true),
    ] {
        let [ours, stock] = ["auto", "stock"].map(|kernels| {
            let server =
                start(flags, &[("KERNELS", kernels), ("LOG_LEVEL", "info,llama.cpp=debug")]);
            let scores = scores(&server);
            let log = server.log().split_whitespace().collect::<Vec<_>>().join(" ");
            assert!(log.contains(logged), "{flags}: {log}");
            scores
        });
        assert!(distance(&ours, &stock) < 0.25, "{flags}: {}", distance(&ours, &stock));
        assert_eq!(distance(&ours, &plain) > 0.25, changes_the_model, "{flags}");
    }
}

#[test]
fn what_a_container_runtime_sets_is_not_taken_for_a_wish() {
    for (hostname, ip) in [("pod-7", "127.0.0.2"), ("127.0.0.3", "127.0.0.3")] {
        let link = "tcp://127.0.0.1:9";
        let runtime = [("HOSTNAME", hostname), ("AIP_HTTP_PORT", link), ("PROMETHEUS_PORT", link)];
        let server = start("--default-hostname 127.0.0.2", &runtime);
        assert!(server.address.starts_with(ip), "{}", server.address);
        assert!(!server.log().contains("PROMETHEUS_PORT"));
    }
}

#[test]
fn each_of_yarns_parameters_has_its_own_effect() {
    let flags = [
        "",
        "--yarn-orig-ctx 256",
        "--yarn-attn-factor 1.5",
        "--yarn-ext-factor 0.5",
        "--yarn-beta-fast 512",
        "--yarn-beta-slow 16",
    ];
    let variables = [("ROPE_SCALING", "yarn"), ("ROPE_FACTOR", "4")];
    let all = flags.map(|flags| scores(&start(flags, &variables)));
    for (index, one) in all.iter().enumerate() {
        assert!(!all[..index].contains(one), "{}", flags[index]);
    }
}

#[test]
fn a_context_that_is_too_long_to_hold_shrinks_and_says_so() {
    let model = tiny_with(|metadata| metadata.set("llama.context_length", 1_u32 << 30));
    let server = Server::start(model.path(), &[]);
    let total = server.get("/info").ok()["max_total_tokens"].take();
    let log = server.log();
    assert!(
        log.contains(&format!("The context shrinks from 1073741824 to {total} tokens")),
        "{log}"
    );
    assert!(!start("", &[]).log().contains("shrinks"));
}

#[test]
#[cfg(target_os = "linux")]
fn mapping_locking_and_batch_threads_show_in_the_process() {
    let is_mapped = |flags| start(flags, &[]).proc("maps").contains(".gguf");
    assert!(is_mapped("--kernels stock") && !is_mapped("--kernels stock --disable-mmap"));

    let status = |flags: &str, field: &str| {
        let server = start(flags, &[]);
        scores(&server);
        let status = server.proc("status");
        let mut words = status.split_whitespace().skip_while(|word| *word != field);
        (words.nth(1).unwrap().parse::<usize>().unwrap(), server.log())
    };
    let [(ours, our_log), (stock, stock_log)] = ["auto", "stock"]
        .map(|kernels| status(&format!("--kernels {kernels} --use-mlock"), "VmLck:"));
    // The host's limit on locked memory may forbid it, and then the log says so.
    let is_forbidden = (our_log + &stock_log).contains("failed to mlock");
    assert!(is_forbidden || stock > 1000 && ours > stock * 9 / 10, "{ours} and {stock} kB");
    assert!(status("--kernels stock --n-threads-batch 8", "Threads:").0 > 8);
}

#[test]
fn a_flag_without_meaning_says_so() {
    let flags = "--num-shard 2 --enable-prefill-logprobs --ngrok-authtoken s3cret --defrag-threshold -1.0 \
        --n-gpu-layers 9 --split-mode 0 --numa mirror --prometheus-port 9000 --max-batch-size 512";
    let log = start(flags, &[("CUDA_GRAPHS", "0"), ("USAGE_STATS", "on")]).log();
    for name in [
        "--num-shard",
        "--enable-prefill-logprobs",
        "--ngrok-authtoken",
        "--n-gpu-layers",
        "--numa mirror",
        "--prometheus-port",
        "CUDA_GRAPHS",
        "USAGE_STATS",
    ] {
        assert!(log.lines().any(|l| l.contains(name) && l.contains("no effect")), "{name}: {log}");
    }
    assert!(!log.contains("s3cret") && !start("", &[]).log().contains("no effect"));
}

#[test]
fn the_variables_of_platforms_and_older_releases_are_read() {
    let variables = [
        ("MAX_INPUT_LENGTH", "50"),
        ("COMPUTE_TYPE", "2-xeon"),
        ("AIP_PREDICT_ROUTE", "/v1/endpoints/1/deployedModels/2:predict"),
        ("AIP_HEALTH_ROUTE", "/v1/endpoints/1/deployedModels/2"),
        ("DISABLE_GRAMMAR_SUPPORT", "true"),
    ];
    let (server, call) = (start("", &variables), generate("a", json!({})));
    assert_eq!(server.get("/info").ok()["max_input_tokens"], 50);
    assert_eq!(server.post("/generate", &call).headers["x-compute-type"], "2-xeon");
    assert!(
        server.post(variables[2].1, &json!({"instances": [call]})).ok()["predictions"].is_array()
    );
    assert_eq!(server.get(variables[3].1).status, 200);
    let constrained = generate("a", json!({"grammar": {"type": "regex", "value": "a"}}));
    server.post("/generate", &constrained).assert_refused(422, "grammar is not supported");
}

#[test]
fn a_tokenizer_config_replaces_the_template_and_a_broken_one_spares_raw_prompts() {
    let config = NamedTempFile::new().unwrap();
    let with_template = |template| {
        fs::write(&config, json!({"chat_template": template}).to_string()).unwrap();
        start("", &[("TOKENIZER_CONFIG_PATH", config.path().to_str().unwrap())])
    };
    let reply =
        with_template("Q: {{ messages[0].content }}").post("/chat_tokenize", &chat("a", json!({})));
    assert_eq!(reply.ok()["templated_text"], "Q: a");

    let broken = with_template("{% if %}");
    broken.post(CHAT, &chat("a", json!({}))).assert_refused(422, "syntax error");
    assert_eq!(broken.post("/generate", &generate("a", json!({}))).status, 200);
}

#[test]
fn what_stock_kernels_compute_is_named_once() {
    let server =
        Server::start(&Tiny { quantization: "tq2_0", ..Tiny::new(Kind::Llama) }.path(), &[]);
    for prompt in ["One", "And a longer one"] {
        server.post("/generate", &generate(prompt, json!({"max_new_tokens": 3}))).ok();
    }
    let log = server.log();
    assert_eq!(log.matches("MUL_MAT of tq2_0").count(), 1, "{log}");
}
