//! The model as data. SmolLM2's values are those of `transformers`.

use super::adapters::lora;
use super::{CHAT, chat, with};
use crate::engine::tiny_with;
use crate::support::server::Server;
use crate::support::tiny::{Kind, Tiny};
use serde_json::{Value, json};
use std::process::Command;
use std::{fs, thread};
use tempfile::TempDir;

const TEXT: &str = "Hi 🦀<|im_end|>";

fn column(rows: &Value, field: &str) -> Value {
    rows.as_array().unwrap().iter().map(|row| row[field].clone()).collect()
}

fn greeting(options: Value) -> Value {
    let turns = [("user", "Hi"), ("assistant", "Hello")];
    let messages = turns.map(|(role, content)| json!({"role": role, "content": content}));
    with(json!({"messages": messages}), options)
}

#[test]
fn the_facts_of_the_file_are_typed() {
    let props = Server::smollm().get("/props").ok();
    assert_eq!(props["metadata"]["general.architecture"], "llama");
    assert_eq!(props["metadata"]["llama.block_count"], 30);
    let epsilon = props["metadata"]["llama.attention.layer_norm_rms_epsilon"].as_f64();
    assert_eq!(epsilon.unwrap() as f32, 1e-5);
    assert_eq!(props["metadata"].get("tokenizer.ggml.tokens"), None);
    assert_eq!(props["chat_template"], props["metadata"]["tokenizer.chat_template"]);
    assert_eq!(["bos", "eos", "pad"].map(|role| &props["special_tokens"][role]["id"]), [1, 2, 2]);
    assert_eq!((&props["eos_token"], &props["n_vocab"]), (&json!("<|im_end|>"), &json!(49152)));
}

#[test]
fn tokens_are_listed_and_found_by_each_of_their_names() {
    let server = Server::smollm();
    let find = |query: &str| server.get(&format!("/vocab?{query}"));
    let paris = json!({
        "id": 7042, "piece": " Paris", "token_str": "ĠParis",
        "special": false, "ends_generation": false,
    });
    for query in ["id=7042", "piece=%20Paris", "token_str=%C4%A0Paris"] {
        assert_eq!(find(query).ok(), json!({"total": 1, "tokens": [paris]}));
    }
    assert_eq!(find("special=true").ok()["total"], 17);
    assert_eq!(find("").ok()["tokens"].as_array().unwrap().len(), 10_000);
    let last = find("offset=49150&limit=5").ok();
    assert_eq!(
        (column(&last["tokens"], "id"), &last["total"]),
        (json!([49150, 49151]), &json!(49152))
    );
    for absent in ["id=49152", "piece=no%20token"] {
        assert_eq!(find(absent).ok(), json!({"total": 0, "tokens": []}));
    }
    for (query, cause) in [("id=-1", "id"), ("limit=10001", "`limit`"), ("text=a", "`text`")] {
        find(query).assert_refused(422, cause);
    }
}

#[test]
fn a_text_becomes_tokens_and_comes_back() {
    let server = Server::smollm();
    let ids = json!([26843, 15107, 116, 218, 2]);
    let reply = server.post("/tokenize", &json!({"prompt": TEXT, "return_token_strs": true})).ok();
    assert_eq!(reply["tokens"], ids);
    assert_eq!(reply["token_strs"], json!(["Hi", "ĠðŁ", "¦", "Ģ", "<|im_end|>"]));
    assert_eq!(reply["count"], ids.as_array().unwrap().len());
    let unparsed = server.post("/tokenize", &json!({"content": TEXT, "parse_special": false})).ok();
    assert_eq!(unparsed["tokens"], json!([26843, 15107, 116, 218, 44, 108, 306, 79, 486, 108, 46]));
    let pieces = server.post("/tokenize", &json!({"content": TEXT, "with_pieces": true})).ok();
    assert_eq!(column(&pieces["tokens"], "id"), ids);
    assert_eq!(pieces["tokens"][0]["piece"], "Hi");
    assert_eq!(pieces["tokens"][1]["piece"], json!(b" \xF0\x9F"));

    let back = |call: Value| server.post("/detokenize", &call);
    assert_eq!(back(json!({"tokens": ids})).ok(), json!({"content": TEXT, "prompt": TEXT}));
    assert_eq!(back(json!({"tokens": ids, "skip_special_tokens": true})).ok()["content"], "Hi 🦀");
    let cut = back(json!({"tokens": [ids[0], ids[1]], "with_bytes": true})).ok();
    assert_eq!((&cut["content"], &cut["bytes"]), (&json!("Hi \u{FFFD}"), &json!(b"Hi \xF0\x9F")));
    back(json!({"tokens": [49152]})).assert_refused(422, "49152 is not in the vocabulary");
    back(json!({"tokens": [-1]})).assert_refused(422, "tokens[0]");
}

#[test]
fn each_dialect_has_its_own_default_for_bos() {
    let gguf = tiny_with(|metadata| metadata.set("tokenizer.ggml.add_bos_token", true));
    let server = Server::start(gguf.path(), &[]);
    for (call, tokens) in [
        (json!({"content": "a"}), json!([97])),
        (json!({"content": "a", "add_special": true}), json!([256, 97])),
        (json!({"content": "a", "add_special": true, "parse_special": false}), json!([256, 97])),
        (json!({"prompt": "a"}), json!([256, 97])),
        (json!({"prompt": "a", "add_special_tokens": false}), json!([97])),
        (json!({"content": ""}), json!([])),
    ] {
        assert_eq!(server.post("/tokenize", &call).ok()["tokens"], tokens, "{call}");
    }
    for (call, cause) in [
        (json!({}), "`inputs`"),
        (json!({"content": "a", "prompt": "a"}), "one of"),
        (greeting(json!({"add_special_tokens": true})), "special tokens"),
    ] {
        server.post("/tokenize", &call).assert_refused(422, cause);
    }
}

#[test]
fn a_chat_is_rendered_to_any_ending_and_by_any_template() {
    let server = Server::smollm();
    let open = "<|im_start|>system\nYou are a helpful AI assistant named SmolLM, trained by Hugging \
        Face<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nHello";
    for (options, end) in [
        (json!({}), ""),
        (json!({"continue_final_message": true, "add_generation_prompt": false}), ""),
        (json!({"add_generation_prompt": false}), "<|im_end|>\n"),
        (json!({"add_generation_prompt": true}), "<|im_end|>\n<|im_start|>assistant\n"),
    ] {
        let reply = server.post("/apply-template", &greeting(options)).ok();
        assert_eq!(reply, json!({"prompt": format!("{open}{end}")}));
    }
    let both = greeting(json!({"continue_final_message": true, "add_generation_prompt": true}));
    server.post("/apply-template", &both).assert_refused(422, "both");

    let own = greeting(json!({
        "chat_template": "{{ bos_token }}{% for m in messages %}{{ m.role | upper }}: \
            {{ m.content | tojson }}{{ sep }}{% endfor %}{% if add_generation_prompt %}BOT:{% endif %}",
        "chat_template_kwargs": {"sep": "\n"},
        "add_generation_prompt": true,
    }));
    let prompt = "<|im_start|>USER: \"Hi\"\nASSISTANT: \"Hello\"\nBOT:";
    assert_eq!(server.post("/apply-template", &own).ok()["prompt"], prompt);
    assert_eq!(server.post("/chat_tokenize", &own).ok()["templated_text"], prompt);
    assert_eq!(
        server.post("/tokenize", &own).ok()["tokens"],
        json!([
            1, 23824, 42, 476, 26843, 18, 198, 15844, 9814, 17321, 42, 476, 19556, 18, 198, 42416,
            42
        ])
    );
}

#[test]
fn no_template_of_a_caller_harms_the_server() {
    let server = Server::tiny(&[]);
    let grown = |times: u32, value: &str, then: &str| {
        format!(
            "{{% set n = namespace(a='x', b='x') %}}{{% for _ in range({times}) %}}\
             {{% set n.a = {value} %}}{{% set n.b = {} %}}{{% endfor %}}{{{{ {then} }}}}",
            value.replace("n.a", "n.b")
        )
    };
    for (template, cause) in [
        ("{% if %}".into(), "syntax error"),
        ("{% include '/etc/hostname' %}".into(), "not found"),
        ("{{ raise_exception('no' * 99999) }}".into(), "nono"),
        ("{{ 'x' * 9000000 }}".into(), "8 MiB"),
        ("{{ [1] | tojson(indent=999999999) }}".into(), "256 MiB"),
        (grown(60, "n.a ~ n.a", "1"), "256 MiB"),
        (grown(60, "[n.a, n.a]", "n.a == n.b"), "1 s"),
        (grown(1, "n", "n | tojson"), "too deeply"),
        (format!("{{{{ a{} }}}}", ".a".repeat(500_000)), "too deeply"),
    ] {
        let answer =
            server.post("/apply-template", &chat("Hi", json!({"chat_template": template})));
        answer.assert_refused(422, cause);
        assert!(answer.text.len() < 2000 && answer.json()["error_type"] == "template_error");
    }
    server.post(CHAT, &chat("Hi", json!({}))).ok();
}

#[test]
fn slow_templates_wait_for_each_other_and_nobody_waits_for_them() {
    let server = Server::tiny(&[]);
    let slow = "{% set n = namespace(a=1, b=1) %}{% for _ in range(60) %}\
        {% set n.a = [n.a, n.a] %}{% set n.b = [n.b, n.b] %}{% endfor %}{{ n.a == n.b }}";
    let call = greeting(json!({"chat_template": slow}));
    thread::scope(|together| {
        for _ in 0..4 {
            together.spawn(|| server.post("/next_token", &call).assert_refused(422, "1 s"));
        }
        server.wait_for_metric("tgi_request_count", 4.0);
        server.post("/tokenize", &json!({"content": "a"})).ok();
        // In one queue with them, this call would have waited for three.
        assert!(server.metric("tgi_request_failure{err=\"template\"}") < Some(3.0));
    });
}

#[test]
fn templates_render_after_the_binary_is_gone() {
    let folder = TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let binary = folder.path().join("tokenloom");
    fs::hard_link(env!("CARGO_BIN_EXE_tokenloom"), &binary).unwrap();
    let gguf = Tiny::new(Kind::Llama).path();
    let server = Server::spawn(Command::new(binary).env_clear().env("MODEL_GGUF", gguf));
    drop(folder);
    let call = chat("Hi", json!({"chat_template": "{{ messages[0].content }}!"}));
    assert_eq!(server.post("/apply-template", &call).ok()["prompt"], "Hi!");
}

#[test]
fn next_tokens_are_requests_like_any_other() {
    let adapter = lora(1, 0.4, 256);
    let server = Server::tiny(&["--lora-adapters", &format!("one={}", adapter.path().display())]);
    let next = |options| server.post("/next_token", &with(json!({"prompt": "Hi"}), options));
    let adapted = next(json!({"adapter_id": "one"})).ok();
    assert_eq!(next(json!({"model": "one"})).ok(), adapted);
    assert_ne!(next(json!({"model": "any"})).ok(), adapted);
    next(json!({"top_k": 3})).assert_refused(422, "`top_k`");
    next(json!({"adapter_id": "two"})).assert_refused(422, "two");
    let series = ["count", "success", "failure{err=\"validation\"}"];
    let counts = series.map(|series| server.metric(&format!("tgi_request_{series}")));
    assert_eq!(counts, [5.0, 3.0, 2.0].map(Some));
}

#[test]
fn the_next_tokens_have_the_models_own_probabilities() {
    let server = Server::smollm();
    let next = |call: Value| server.post("/next_token", &with(json!({"n_probs": 2}), call));
    let text = json!({"prompt": "The capital of France is"});
    let messages = json!([{"role": "user", "content": "What is the capital of France?"}]);
    for (call, expected) in [
        (text.clone(), [(7042, 0.469), (260, 0.266)]),
        (json!({"prompt": [504, 3575, 282, 4649, 314]}), [(7042, 0.469), (260, 0.266)]),
        (json!({"messages": messages}), [(504, 0.831), (38634, 0.041)]),
    ] {
        let tokens = next(call).ok()["tokens"].take();
        assert_eq!(column(&tokens, "id"), json!(expected.map(|(id, _)| id)));
        for (token, (_, probability)) in tokens.as_array().unwrap().iter().zip(expected) {
            let [prob, logprob] = ["prob", "logprob"].map(|name| token[name].as_f64().unwrap());
            // The weights have 8 bits here.
            assert!((prob - probability).abs() < 0.03, "{token}");
            assert!((prob - logprob.exp()).abs() < 1e-6, "{token}");
        }
    }
    for (options, cause) in [
        (json!({"n_probs": 21}), "`n_probs`"),
        (json!({"temperature": 0.5}), "`temperature`"),
        (json!({"prompt": ""}), "the prompt cannot be empty"),
        (json!({"prompt": [49152]}), "49152"),
        (json!({"messages": messages}), "one of"),
    ] {
        next(with(text.clone(), options)).assert_refused(422, cause);
    }
}

#[test]
fn the_key_guards_them_all() {
    let server = Server::tiny(&["--api-key", "k"]);
    for path in ["/props", "/vocab"] {
        server.get(path).assert_refused(401, "API key");
    }
    for path in ["/detokenize", "/apply-template", "/next_token"] {
        server.post(path, &json!({})).assert_refused(401, "API key");
    }
}
