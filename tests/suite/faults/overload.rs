//! More than there is room for: requests, tokens, bodies and a grammar's work.

use super::{CAPS, NEVER, Raw, assert_all_is_free, beside_a_bystander, endless};
use super::{mebibytes, scale, tiny_after};
use crate::http::{CHAT, COMPLETIONS, chat, generate, with};
use crate::support::server::{Answer, JSON, Server};
use serde_json::{Value, json};
use std::sync::Barrier;
use std::thread;
use std::time::{Duration, Instant};

/// The texts in a reply of any dialect, streamed or not.
fn said(answer: &Answer) -> String {
    fn texts(value: &Value) -> String {
        match value {
            Value::Array(items) => items.iter().map(texts).collect(),
            Value::Object(fields) => String::from_iter(fields.iter().map(|(key, value)| {
                let is_text = ["text", "content", "generated_text"].contains(&key.as_str());
                value.as_str().filter(|_| is_text).map_or_else(|| texts(value), String::from)
            })),
            _ => String::new(),
        }
    }
    assert_eq!(answer.status, 200, "{}", answer.text);
    let is_stream = answer.headers["content-type"] == "text/event-stream";
    let said = texts(&if is_stream { answer.events().into() } else { answer.json() });
    assert!(!said.is_empty(), "{answer:?}");
    said
}

#[test]
fn ten_times_the_admitted_load_is_told_to_retry_and_is_served_in_the_end() {
    let permits = scale(4, 32);
    let server = Server::tiny(&["--max-concurrent-requests", &permits.to_string()]);
    let dialects = [
        ("/", generate("Hi", json!({"max_new_tokens": 40})), "\"overloaded\""),
        (CHAT, chat("Hi", json!({"max_tokens": 40})), "rate_limit_error"),
        (COMPLETIONS, json!({"prompt": "Hi", "seed": 1, "max_tokens": 40}), "rate_limit_error"),
        ("/v1/responses", json!({"input": "Hi", "seed": 1, "max_output_tokens": 40}), "rate_limit"),
        ("/v1/messages", chat("Hi", json!({"max_tokens": 40})), "rate_limit_error"),
    ];
    let calls = [false, true].into_iter().flat_map(|stream| {
        dialects.clone().map(|(path, call, kind)| {
            let call = with(call, json!({"stream": stream}));
            (path, said(&server.post(path, &call)), call, kind)
        })
    });
    let calls = Vec::from_iter(calls);

    let admitted = Vec::from_iter((0..permits).map(|_| server.open(COMPLETIONS, &endless(true))));
    let embedding = server.post("/v1/embeddings", &json!({"input": "Hi"}));
    assert_eq!((embedding.status, embedding.headers.contains_key("retry-after")), (429, true));
    let (server, all_have_asked) = (&server, &Barrier::new(10 * permits + 1));
    let refusals: usize = thread::scope(|scope| {
        let clients = calls.iter().cycle().take(10 * permits).map(|(path, alone, call, kind)| {
            scope.spawn(move || {
                let (mut answer, mut refusals) = (server.post(path, call), 0);
                all_have_asked.wait();
                while refusals == 0 || answer.status != 200 {
                    answer.assert_refused(429, kind);
                    assert_eq!(answer.headers["retry-after"], "1");
                    thread::sleep(Duration::from_millis(50));
                    (answer, refusals) = (server.post(path, call), refusals + 1);
                }
                assert_eq!(said(&answer), *alone);
                refusals
            })
        });
        let clients = Vec::from_iter(clients);
        all_have_asked.wait();
        drop(admitted);
        clients.into_iter().map(|client| client.join().unwrap()).sum()
    });
    println!(
        "{} clients for {permits} places: all served, after {refusals} refusals",
        10 * permits
    );
    assert_all_is_free(server);
}

#[test]
fn requests_that_each_need_all_of_a_tiny_pool_take_turns() {
    let flags = ["--max-batch-total-tokens", "256", "--max-concurrent-requests", "16"];
    let server = &Server::tiny(&flags);
    let reply = |number: usize| {
        let prompt = number.to_string().repeat(1 + 30 * number);
        let call = json!({"prompt": prompt, "temperature": 0, "logprobs": 1});
        let mut reply = server.post(COMPLETIONS, &call).ok();
        assert_eq!(reply["usage"]["total_tokens"], 256);
        reply["choices"].take()
    };
    let alone = Vec::from_iter((0..8).map(reply));
    let crowded = beside_a_bystander(server, || {
        thread::scope(|scope| {
            let clients = Vec::from_iter((0..8).map(|number| scope.spawn(move || reply(number))));
            Vec::from_iter(clients.into_iter().map(|client| client.join().unwrap()))
        })
    });
    assert!(crowded == alone);
    assert_all_is_free(server);
}

#[test]
fn large_bodies_that_come_at_once_take_bounded_memory() {
    let (budget, clients) = (scale(32, 256), scale(96, 768));
    // So many permits that only memory runs out.
    let flag = format!("--max-buffer-bytes={}", budget << 20);
    let server = &tiny_after(CAPS, &[&flag, "--max-concurrent-requests=100000"]);
    let long = json!({"prompt": "a ".repeat(999_000), "n": 32, "echo": true}).to_string();
    // Parsed, it takes a hundred times its size.
    let nested = json!({"prompt": "a", "max_tokens": 1, "x": vec![[0]; budget << 10]}).to_string();
    let (before, all_have_sent) = (mebibytes(server, "VmRSS"), &Barrier::new(clients));
    let statuses = beside_a_bystander(server, || {
        thread::scope(|scope| {
            let client = |body: &str| {
                let (most, last) = body.split_at(body.len() - 1);
                let mut client = Raw::sending(server, &Raw::head(COMPLETIONS, body.len()));
                client.send(most);
                all_have_sent.wait();
                client.send(last);
                client.status()
            };
            let bodies = [&long, &long, &nested].into_iter().cycle().take(clients);
            let clients = Vec::from_iter(bodies.map(|body| scope.spawn(move || client(body))));
            Vec::from_iter(clients.into_iter().map(|client| client.join().unwrap()))
        })
    });
    let grown = mebibytes(server, "VmHWM") - before;
    println!("{clients} large bodies at once, {budget} MiB for them: memory grew by {grown} MiB");
    assert!(statuses.iter().all(|status| [200, 408, 422, 429].contains(status)), "{statuses:?}");
    assert!(statuses.contains(&429) && grown < 3 * budget, "{grown} MiB, {statuses:?}");
    assert_eq!(server.send(COMPLETIONS, &[JSON], &nested).status(), 200);
}

#[test]
fn a_stream_that_will_repeat_its_call_counts_that_until_it_ends() {
    let server = Server::tiny(&["--batch-timeout", "3600000", "--max-buffer-bytes", "3000000"]);
    // Parsed, it takes two megabytes.
    let call = json!({"input": "a", "stream": true, "metadata": {"a": vec![[0]; 5000]}});
    let open = || server.open("/v1/responses", &call);
    let (first, began) = (open(), Instant::now());
    assert_eq!([first.status(), open().status()], [200, 429]);
    drop(first);
    while open().status() != 200 {
        assert!(began.elapsed() < NEVER);
        thread::sleep(Duration::from_millis(10));
    }
}

#[test]
fn a_slow_grammar_is_obeyed_and_holds_up_no_other_reply() {
    let server = Server::tiny(&[]);
    // Recursion keeps it from becoming one lexeme, and any of the repeats may come next.
    let grammar = format!("root ::= \"(\" {} root? \")\"", "[a-b]? ".repeat(4990));
    let biases = json!({"97": 100, "98": 100});
    let slow = chat("Hi", json!({"grammar": grammar, "logit_bias": biases, "max_tokens": 12}));
    let tokens_of = |answer: Answer| answer.ok()["choices"][0]["message"]["content"].take();
    let (stream, began) = (server.open(CHAT, &with(slow, json!({"stream": true}))), Instant::now());
    let quick = chat("Hi", json!({"max_tokens": 100}));
    let beside = tokens_of(server.post(CHAT, &quick));
    // In the same steps, the twelve tokens would have ended first.
    assert_eq!(server.metric("tgi_batch_current_size"), Some(1.0));
    println!("100 tokens beside a slow grammar: {:.0?} from its start", began.elapsed());
    let text = said(&stream.into());
    println!("its own 12 tokens: {:.0?}", began.elapsed());
    assert!(text.len() == 12 && text.trim_end_matches(['a', 'b']) == "(", "{text}");
    assert_eq!(beside, tokens_of(server.post(CHAT, &quick)));
}

#[test]
fn large_grammars_take_turns_in_their_share_of_the_memory() {
    // That leaves 25 MiB for grammars, and a large one counts as 16.
    let server = Server::tiny(&["--max-memory", &(400 << 20).to_string()]);
    let call = |call: Value, letters: usize| {
        let grammar = json!({"type": "regex", "value": format!("a*{}", "y".repeat(letters))});
        with(call, json!({"grammar": grammar, "logit_bias": {"97": 100}}))
    };
    let short = |letters| call(json!({"prompt": "a", "max_tokens": 2}), letters);
    let first = server.open(COMPLETIONS, &call(endless(true), 4000));
    server.post(COMPLETIONS, &short(4000)).assert_refused(429, "overloaded");
    assert_eq!(server.post(COMPLETIONS, &short(10)).ok()["choices"][0]["text"], "aa");
    drop(first);
    server.wait_for_metric("tgi_batch_current_size", 0.0);
    // Even one that needs more than there is.
    let mut statuses = (0..100).map(|_| server.post(COMPLETIONS, &short(8000)).status);
    assert_eq!(statuses.find(|&status| status != 429), Some(200));
}
