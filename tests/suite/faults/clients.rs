//! Clients that vanish, stall or dawdle. None may keep a permit, cells, memory or the process.

use super::{NEVER, Raw, assert_all_is_free, beside_a_bystander, endless, tiny_after};
use crate::http::{COMPLETIONS, generate, with};
use crate::support::server::Server;
use serde_json::json;
use std::io::Read;
use std::thread;
use std::time::{Duration, Instant};

const DROPPED: &str = "tgi_request_failure{err=\"dropped\"}";
const IMPATIENT: [&str; 4] = ["--client-timeout", "1", "--max-concurrent-requests", "8"];

/// Its stream soon fills the kernel's buffers.
fn not_reading(server: &Server) -> Raw {
    let call = with(endless(true), json!({"logprobs": 20, "model": "m".repeat(4096)}));
    let mut client = Raw::posting(server, COMPLETIONS, &call);
    assert_eq!(client.status(), 200);
    client
}

/// Its reply has some 20 MB.
fn tokenizing(server: &Server) -> Raw {
    Raw::posting(server, "/tokenize", &json!({"inputs": "a ".repeat(200_000)}))
}

#[test]
fn clients_may_vanish_in_the_queue_in_a_prompt_and_in_a_reply() {
    let server = Server::tiny(&["--max-batch-size", "3", "--max-concurrent-requests", "8"]);
    for (round, stream) in [(1.0, false), (2.0, true)] {
        // Three are replying, and two are queued behind them.
        let clients = [(); 5].map(|()| Raw::posting(&server, COMPLETIONS, &endless(stream)));
        server.wait_for_metric("tgi_batch_current_size", 3.0);
        server.wait_for_metric("tgi_queue_size", 2.0);
        drop(clients);
        server.wait_for_metric(DROPPED, 5.0 * round);
        assert_all_is_free(&server);
    }
    beside_a_bystander(&server, || {
        for (number, stream) in (0..24).zip([false, true].into_iter().cycle()) {
            // A new prompt, which takes many steps.
            let prompt = json!({"prompt": format!("{number:02}").repeat(2000)});
            let client = Raw::posting(&server, COMPLETIONS, &with(endless(stream), prompt));
            thread::sleep(Duration::from_millis(number * number / 4));
            drop(client);
            // The bystander must find a permit.
            server.wait_for_metric("tgi_queue_size", 0.0);
        }
    });
    assert_all_is_free(&server);
}

#[test]
fn clients_that_stall_or_trickle_are_dropped() {
    let server = Server::tiny(&IMPATIENT);
    let (head, probe) =
        (Raw::head("/generate", 100_000), "GET /health HTTP/1.1\r\nhost: a\r\n\r\n");
    let unfinished = "POST /generate HTTP/1.1\r\nx-more: ";
    beside_a_bystander(&server, || {
        let starts = [("", ""), (unfinished, ""), (probe, "HTTP/1.1 200"), (&head, "HTTP/1.1 408")];
        let stalled = starts.map(|(start, answer)| (Raw::sending(&server, start), answer));
        let mut trickling = Vec::from([unfinished, &head].map(|it| Raw::sending(&server, it)));
        let began = Instant::now();
        while !trickling.is_empty() {
            assert!(began.elapsed() < NEVER);
            thread::sleep(Duration::from_millis(50));
            trickling.retain_mut(|client| client.send(" "));
        }
        for (client, answer) in stalled {
            assert_eq!(client.rest().get(..12).unwrap_or_default(), answer);
        }
    });
}

#[test]
fn a_stream_that_is_never_read_is_cancelled() {
    let server = Server::tiny(&IMPATIENT);
    beside_a_bystander(&server, || {
        let client = not_reading(&server);
        server.wait_for_metric(DROPPED, 1.0);
        assert!(!client.rest().contains("[DONE]"));
    });
    assert_all_is_free(&server);
}

#[test]
fn the_timeout_spares_clients_that_make_progress_or_wait_for_us() {
    let server = &Server::tiny(&["--client-timeout", "2", "--batch-timeout", "3000"]);
    let pause = || thread::sleep(Duration::from_millis(300));
    thread::scope(|scope| {
        scope.spawn(|| server.post("/generate", &generate("a", json!({}))).ok());
        scope.spawn(|| {
            let events = server.post("/generate_stream", &generate("a", json!({}))).events();
            assert_eq!(events.len(), 8);
        });
        scope.spawn(|| {
            let (body, padding) = (r#"{"content": "a"}"#, " ".repeat(70_000));
            let head = Raw::head("/tokenize", body.len() + 10 * padding.len());
            let mut client = Raw::sending(server, &(head + body));
            (0..10).for_each(|_| (pause(), client.send(&padding)).0);
            assert_eq!(client.status(), 200);
        });
        let mut client = tokenizing(server);
        (0..15).for_each(|_| (client.0.read_exact(&mut vec![0; 120_000]).unwrap(), pause()).0);
        assert!(client.rest().ends_with("\"stop\":400000}]"));
    });
}

#[test]
fn busy_connections_take_turns_at_their_limit() {
    let server = Server::tiny(&["--max-connections", "1"]);
    let reply = Raw::sending(&server, "GET /livez HTTP/1.1\r\nhost: a\r\n\r\n").rest();
    assert!(reply.starts_with("HTTP/1.1 200") && reply.contains("connection: close"), "{reply}");
}

#[test]
fn idle_connections_give_way_when_files_run_out() {
    let states = tempfile::tempdir().unwrap();
    let flags = ["--client-timeout", "3600", "--state-dir", states.path().to_str().unwrap()];
    let server = tiny_after("ulimit -n 64", &flags);
    let saving = with(generate("Hi", json!({})), json!({"save_state": "a"}));
    let idle = Vec::from_iter((0..80).map(|_| Raw::sending(&server, "")));
    let began = Instant::now();
    assert_eq!(Raw::posting(&server, "/generate", &saving).status(), 200);
    println!("a call behind 80 idle connections, with room for 32: {:.1?}", began.elapsed());
    drop(idle);
    let log = server.log();
    assert!(log.contains("room for 32") && !log.contains("ERROR"), "{log}");
}

#[test]
fn unread_replies_give_way_when_memory_runs_out() {
    // One reply is over twice the budget, and the bystander must still find room.
    let server = Server::tiny(&["--client-timeout", "3600", "--max-buffer-bytes", "4000000"]);
    beside_a_bystander(&server, || {
        let mut hog = tokenizing(&server);
        assert_eq!(hog.status(), 200);
        let (large, began) = (json!({"content": "a", "x": " ".repeat(1_500_000)}), Instant::now());
        while server.post("/tokenize", &large).status == 429 {
            assert!(began.elapsed() < NEVER);
            thread::sleep(Duration::from_millis(200));
        }
        assert!(!hog.rest().ends_with("}]"));
    });
}

#[test]
fn no_stalled_client_holds_up_a_stop() {
    let server = Server::tiny(&["--client-timeout", "3600"]);
    let starts = ["", "POST /gen", &Raw::head("/generate", 100)];
    let _stalled = (starts.map(|start| Raw::sending(&server, start)), not_reading(&server));
    server.signal("TERM");
    assert_eq!(server.wait().0, Some(0));
}

#[test]
fn a_client_that_sends_all_before_it_reads_learns_why_it_was_refused() {
    let server = Server::tiny(&["--payload-limit", "1000"]);
    let mut client = Raw::sending(&server, &Raw::head("/generate", 20_000_000));
    assert!(client.send(&" ".repeat(20_000_000)));
    assert_eq!(client.status(), 413);
}
