//! `/v1/completions`, and the options that it shares with chat.

use super::adapters::lora;
use super::{CHAT, COMPLETIONS, chat, joined, with};
use crate::engine::tiny_with;
use crate::support::server::Server;
use serde_json::{Value, json};

/// A short greedy completion.
fn complete(prompt: impl Into<Value>, options: Value) -> Value {
    with(json!({"prompt": prompt.into(), "temperature": 0, "max_tokens": 4}), options)
}

fn choice(server: &Server, call: &Value) -> Value {
    server.post(COMPLETIONS, call).ok()["choices"][0].take()
}

/// The choices with `index` in the chunks of a stream.
fn streamed(server: &Server, path: &str, call: &Value, index: usize) -> Vec<Value> {
    let chunks = server.post(path, &with(call.clone(), json!({"stream": true}))).events();
    let choices = chunks.into_iter().map(|mut chunk| chunk["choices"][0].take());
    choices.filter(|choice| choice["index"] == index).collect()
}

fn list<'a>(choice: &'a Value, name: &str) -> &'a [Value] {
    choice["logprobs"][name].as_array().unwrap()
}

#[test]
fn choices_keep_the_order_of_their_prompts() {
    let server = Server::tiny(&[]);
    let (long, scored) = ("long ".repeat(200), || json!({"logprobs": 1}));
    let both = complete([&long, "ab"], scored());
    let whole = server.post(COMPLETIONS, &both).ok();
    assert_eq!(whole["choices"][0], choice(&server, &complete(long, scored())));
    let from_ids = choice(&server, &complete([97, 98], scored()));
    assert_eq!(whole["choices"][1], with(from_ids, json!({"index": 1})));
    assert_eq!(whole["usage"]["total_tokens"], 1002 + 8);
    let chunks = streamed(&server, COMPLETIONS, &both, 1);
    assert_eq!(joined(&chunks, "/text"), whole["choices"][1]["text"]);
}

#[test]
fn each_of_n_choices_takes_the_next_seed_and_the_prompt_counts_once() {
    let server = Server::tiny(&[]);
    let seeded = |seed: usize, n: usize| json!({"temperature": 2, "seed": seed, "n": n});
    let prompts = ["a".repeat(40), "b".repeat(40)];
    let all = server.post(COMPLETIONS, &complete(&prompts[..], seeded(7, 3))).ok();
    for index in 0..6 {
        let alone = choice(&server, &complete(&*prompts[index / 3], seeded(7 + index % 3, 1)));
        assert_eq!(all["choices"][index], with(alone, json!({"index": index})));
    }
    assert_ne!(all["choices"][0]["text"], all["choices"][1]["text"]);
    let usage = json!({
        "prompt_tokens": 80, "completion_tokens": 24, "total_tokens": 104,
        "prompt_tokens_details": {"cached_tokens": 0},
    });
    assert_eq!(all["usage"], usage);

    let call = chat("Hi", seeded(7, 2));
    let second = server.post(CHAT, &call).ok()["choices"][1].take();
    let chunks = streamed(&server, CHAT, &call, 1);
    assert_eq!(joined(&chunks, "/delta/content"), second["message"]["content"]);
    assert_eq!(joined(&chunks, "/delta/role"), "assistant");
}

#[test]
fn an_echo_scores_every_token_of_a_cached_prompt_too() {
    let server = Server::tiny(&[]);
    // Longer than one step.
    let prompt = "The quick brown fox. ".repeat(30);
    let plain = choice(&server, &complete(&*prompt, json!({"logprobs": 2})));
    let call = complete(&*prompt, json!({"logprobs": 2, "echo": true}));
    let echo = choice(&server, &call);
    assert_eq!(choice(&server, &call), echo);
    assert_eq!(echo["text"], prompt.clone() + plain["text"].as_str().unwrap());

    let chunks = streamed(&server, COMPLETIONS, &call, 0);
    assert_eq!(joined(&chunks, "/text"), echo["text"]);
    for name in ["tokens", "token_logprobs", "top_logprobs", "text_offset"] {
        assert_eq!(list(&echo, name).len(), prompt.len() + 4);
        assert!(chunks.iter().flat_map(|chunk| list(chunk, name)).eq(list(&echo, name)), "{name}");
    }
    for name in ["token_logprobs", "top_logprobs"] {
        let nulls = list(&echo, name).iter().filter(|score| score.is_null());
        assert!(list(&echo, name)[0].is_null() && nulls.count() == 1);
        assert_eq!(&list(&echo, name)[prompt.len()..], list(&plain, name));
    }
}

#[test]
fn a_token_scores_the_same_in_a_prompt_as_in_a_reply() {
    let server = Server::tiny(&[]);
    let forced = json!({"logprobs": 0, "logit_bias": {"65": 100}, "echo": true});
    let replied = choice(&server, &complete("ab", forced));
    let alone = json!({"logprobs": 0, "echo": true, "max_tokens": 0});
    assert_eq!(choice(&server, &complete("abAAAA", alone)), replied);
    // Evaluations tell by equality whether a token was the likeliest.
    assert_eq!(
        list(&replied, "top_logprobs")[2],
        json!({"A": list(&replied, "token_logprobs")[2]})
    );
}

#[test]
fn an_echo_can_come_alone() {
    let server = Server::tiny(&[]);
    let (text, options) = ("<|im_start|>é!", json!({"echo": true, "max_tokens": 0, "logprobs": 0}));
    for prompt in [json!(text), json!([256, 0xC3, 0xA9, 33])] {
        let call = complete(prompt, options.clone());
        let whole = server.post(COMPLETIONS, &call).ok();
        assert_eq!(whole["choices"][0]["text"], text);
        assert_eq!(list(&whole["choices"][0], "text_offset"), [0, 12, 12, 13]);
        assert_eq!(whole["usage"]["completion_tokens"], 0);
        let chunks = streamed(&server, COMPLETIONS, &call, 0);
        assert_eq!([joined(&chunks, "/text"), joined(&chunks, "/finish_reason")], [text, "length"]);
    }
    let unscored = choice(&server, &complete("a", json!({"echo": true, "max_tokens": 0})));
    assert_eq!(
        unscored,
        json!({"index": 0, "text": "a", "logprobs": null, "finish_reason": "length"})
    );
}

#[test]
fn an_echo_scores_bos_but_does_not_spell_it() {
    let gguf = tiny_with(|metadata| metadata.set("tokenizer.ggml.add_bos_token", true));
    let call = complete("ab", json!({"echo": true, "max_tokens": 0, "logprobs": 0}));
    let echo = choice(&Server::start(gguf.path(), &[]), &call);
    assert_eq!(echo["text"], "ab");
    assert_eq!(list(&echo, "tokens"), ["<|im_start|>", "a", "b"]);
    assert_eq!(list(&echo, "text_offset"), [0, 0, 1]);
}

#[test]
fn model_selects_an_adapter_only_by_its_name() {
    let adapter = lora(1, 0.4, 256);
    let server = Server::tiny(&["--lora-adapters", &format!("one={}", adapter.path().display())]);
    for (path, call) in [
        (COMPLETIONS, complete("Hi", json!({"logprobs": 0}))),
        (CHAT, chat("Hi", json!({"logprobs": true}))),
    ] {
        let [absent, unknown, loaded] = [None, Some("two"), Some("one")].map(|model| {
            server.post(path, &with(call.clone(), json!({"model": model}))).ok()["choices"].take()
        });
        assert_eq!(unknown, absent);
        assert_ne!(loaded, absent);
    }
}

#[test]
fn the_end_of_generation_is_not_spelled() {
    let call = complete("a", json!({"logit_bias": {"257": 100}}));
    let chunks = streamed(&Server::tiny(&[]), COMPLETIONS, &call, 0);
    assert_eq!(
        chunks,
        [json!({"index": 0, "text": "", "logprobs": null, "finish_reason": "stop"})]
    );
}

#[test]
fn a_refusal_names_its_field() {
    let server = Server::tiny(&["--max-concurrent-requests", "8"]);
    for (options, cause) in [
        (json!({"prompt": []}), "prompt cannot be empty"),
        (json!({"prompt": [1, "a"]}), "prompt: expected a string"),
        (json!({"prompt": [999], "echo": true}), "`prompt` or `logit_bias`, token id 999"),
        (json!({"prompt": vec!["a"; 9]}), "`prompt` may hold up to 8"),
        (json!({"prompt": ["a", "b"], "n": 5}), "`n` may be up to 4"),
        (json!({"n": u64::MAX}), "`n` may be up to 8"),
        (json!({"best_of": 2}), "`best_of`"),
        (json!({"suffix": "b"}), "`suffix`"),
        (json!({"logprobs": 21}), "`logprobs`"),
        (json!({"max_tokens": 0}), "`max_tokens`"),
        (json!({"min_p": 2, "temperature": 1}), "`min_p`"),
    ] {
        server.post(COMPLETIONS, &complete("a", options)).assert_refused(422, cause);
    }
}

#[test]
fn each_prompts_last_chunk_has_its_usage_unless_the_total_is_asked_for() {
    let server = Server::tiny(&[]);
    for (total, expected) in [(false, &[9, 10][..]), (true, &[19])] {
        let options = json!({"n": 2, "stream": true, "stream_options": {"include_usage": total}});
        let chunks = server.post(COMPLETIONS, &complete(["a", "ab"], options)).events();
        let mut totals =
            Vec::from_iter(chunks.iter().filter_map(|c| c["usage"]["total_tokens"].as_u64()));
        totals.sort_unstable();
        assert_eq!(totals, expected);
    }
}
