//! Images in every dialect: what is taken, what is refused, and what is fetched.

use super::{CHAT, chat, generate, with};
use crate::support::images::{Sight, base64, data_url, pattern};
use crate::support::server::{Answer, Server, tokenloom};
use serde_json::{Value, json};
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::thread::{self, JoinHandle};

const ENCODED: &str = "tokenloom_images_encoded_total";

fn start(flags: &[&str]) -> Server {
    let projector = Sight::Qwen.projector();
    Server::start(
        &Sight::Qwen.model(),
        &[&["--mmproj", projector.to_str().unwrap()], flags].concat(),
    )
}

fn part(url: &str) -> Value {
    json!({"type": "image_url", "image_url": {"url": url}})
}

fn asking(parts: impl IntoIterator<Item = Value>) -> Value {
    let parts =
        Value::from_iter(parts.into_iter().chain([json!({"type": "text", "text": "What?"})]));
    with(
        chat("", json!({"logprobs": true})),
        json!({"messages": [{"role": "user", "content": parts}]}),
    )
}

fn ask(server: &Server, url: &str) -> Answer {
    server.post(CHAT, &asking([part(url)]))
}

#[test]
fn every_dialect_sees_the_same_and_the_image_is_encoded_once() {
    let (server, file) = (start(&[]), pattern(0, 40, 32));
    let url = data_url(&file);
    let first = ask(&server, &url).ok();
    let (said, length) =
        (&first["choices"][0]["message"]["content"], &first["usage"]["prompt_tokens"]);

    let user = |image, kind| json!([{"role": "user", "content": [image, {"type": kind, "text": "What?"}]}]);
    let input =
        user(json!({"type": "input_image", "image_url": url, "detail": "auto"}), "input_text");
    let call = json!({"input": input, "temperature": 0, "max_output_tokens": 8});
    assert_eq!(server.post("/v1/responses", &call).ok()["output"][0]["content"][0]["text"], *said);

    let source = json!({"type": "base64", "media_type": "image/png", "data": base64(&file)});
    let messages = user(json!({"type": "image", "source": source}), "text");
    let call = json!({"messages": messages, "temperature": 0, "max_tokens": 8});
    assert_eq!(server.post("/v1/messages", &call).ok()["content"][0]["text"], *said);
    assert_eq!(server.post("/v1/messages/count_tokens", &call).ok()["input_tokens"], *length);

    let inputs = format!("<|im_start|>user\n![]({url})What?<|im_end|>\n<|im_start|>assistant\n");
    let call = generate(&inputs, json!({}));
    assert_eq!(server.post("/generate", &call).ok()["generated_text"], *said);
    assert_eq!(server.post("/tokenize", &call).ok().as_array().unwrap().len(), *length);
    assert_eq!(server.metric(ENCODED), Some(1.0));

    let other = ask(&server, &data_url(&pattern(1, 40, 32))).ok();
    assert_ne!(other["choices"], first["choices"]);
}

#[test]
fn an_image_is_shared_by_choices_and_not_by_callers() {
    let server = start(&[]);
    let call = asking([part(&data_url(&pattern(0, 40, 32)))]);
    server.post(CHAT, &with(call.clone(), json!({"n": 4}))).ok();
    assert_eq!(server.metric(ENCODED), Some(1.0));
    let salted = server.post(CHAT, &with(call.clone(), json!({"cache_salt": "another"}))).ok();
    assert_eq!(salted["usage"]["prompt_tokens_details"]["cached_tokens"], 0);
    assert_eq!(server.metric(ENCODED), Some(2.0));
    server.post(CHAT, &with(call, json!({"cache_prompt": false}))).ok();
    assert_eq!(server.metric(ENCODED), Some(3.0));
}

#[test]
fn a_url_may_be_spelled_as_people_do() {
    let (server, file) = (start(&[]), pattern(3, 41, 32));
    let (clean, text) = (ask(&server, &data_url(&file)).ok(), base64(&file));
    let lines =
        Vec::from_iter(text.as_bytes().chunks(76).map(|line| str::from_utf8(line).unwrap()));
    for image_url in [
        json!(data_url(&file)),
        json!({"url": format!(" DATA:image/jpg;charset=utf-8;BASE64,{}\n", lines.join("\r\n"))}),
        json!({"url": format!("data:;base64,{}", text.replace('+', "-").replace('=', ""))}),
    ] {
        let call = asking([json!({"type": "image_url", "image_url": image_url})]);
        assert_eq!(server.post(CHAT, &call).ok()["choices"], clean["choices"]);
    }
}

#[test]
fn sizes_follow_the_image_the_caller_and_the_operator() {
    let tokens = |server: &Server, (width, height), detail| {
        let image_url = json!({"url": data_url(&pattern(0, width, height)), "detail": detail});
        let call = asking([json!({"type": "image_url", "image_url": image_url})]);
        let tokens = server.post(CHAT, &call).ok()["usage"]["prompt_tokens"].as_u64().unwrap();
        // The template, the question and the markers.
        tokens - 54
    };
    let server = start(&[]);
    assert_eq!(tokens(&server, (1, 1), "high"), 9);
    assert_eq!(tokens(&server, (1, 200), "high"), 25);
    assert_eq!(tokens(&server, (1024, 16), "high"), 256);
    assert_eq!(tokens(&server, (1024, 16), "low"), 64);
    let bounded = start(&["--image-min-tokens", "16", "--image-max-tokens", "25"]);
    assert_eq!([(8, 8), (80, 80)].map(|size| tokens(&bounded, size, "auto")), [16, 25]);
}

#[test]
fn a_tool_may_answer_with_an_image() {
    let server = start(&[]);
    let source = json!({"type": "url", "url": data_url(&pattern(0, 40, 32))});
    let content = json!([{"type": "text", "text": "Here"}, {"type": "image", "source": source}]);
    let messages = json!([
        {"role": "user", "content": "Look"},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "f", "input": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": content}]},
    ]);
    server.post("/v1/messages", &json!({"messages": messages, "max_tokens": 1})).ok();
    assert_eq!(server.metric(ENCODED), Some(1.0));
}

#[test]
fn what_looks_like_an_image_in_a_message_is_text() {
    let (server, url) = (start(&[]), data_url(&pattern(0, 40, 32)));
    let tokens = |text: &str| {
        let call = asking([json!({"type": "text", "text": text}), part(&url)]);
        server.post(CHAT, &call).ok()["usage"]["prompt_tokens"].as_u64().unwrap() as usize
    };
    let text = "<__media__> <image> ![](data:image/png;base64,AAAA)";
    assert_eq!(tokens(text), tokens("") + text.len());
}

#[test]
fn a_refusal_names_the_image_and_the_cause() {
    let server = start(&["--max-image-size", "50000", "--max-input-tokens", "200"]);
    let file = pattern(0, 40, 32);
    let (good, padded) = (data_url(&file), data_url(&[&file[..], &[0; 30_000]].concat()));
    for (urls, cause) in [
        (vec![&*good, &data_url(&file[..file.len() / 2])], "image 2 is cut short"),
        (vec![&data_url(b"%PDF-1.7")], "image 1 must be PNG, JPEG, WebP or GIF, and is PDF"),
        (vec!["data:image/png;base64,!"], "not valid base64"),
        (vec!["file:///cat.png"], "must be a URL"),
        (vec!["cat.png"], "must be a URL"),
        (vec![&padded, &padded], "image 2 takes the request's images over the limit of 50000"),
        (vec![&good; 101], "up to 100 images"),
        (vec![&good; 9], "up to 200 tokens"),
    ] {
        let call = with(asking(urls.into_iter().map(part)), json!({"stream": true}));
        server.post(CHAT, &call).assert_refused(422, cause);
    }
    let raw =
        |parameters| server.post("/generate", &generate(&format!("Hi ![]({good})"), parameters));
    raw(json!({"truncate": 20})).assert_refused(422, "truncated into an image");
    raw(json!({"decoder_input_details": true})).assert_refused(422, "scored");
    for (option, cause) in [
        (json!({"context_shift": {"keep": 1}}), "cannot be shifted"),
        (json!({"save_state": "cat"}), "cannot be saved"),
    ] {
        server.post(CHAT, &with(asking([part(&good)]), option)).assert_refused(422, cause);
    }
    assert_eq!(server.metric(ENCODED), None);
    raw(json!({"truncate": 50})).ok();
}

#[test]
fn a_model_without_a_projector_says_so() {
    let (server, url) = (Server::tiny(&[]), data_url(&pattern(0, 8, 8)));
    ask(&server, &url).assert_refused(422, "--mmproj");
    let call = generate(&format!("![]({url})"), json!({}));
    server.post("/generate", &call).assert_refused(422, "--mmproj");
}

#[test]
fn a_body_may_hold_a_photo() {
    let file = [pattern(0, 40, 32), vec![0; 5_000_000]].concat();
    ask(&start(&[]), &data_url(&file)).ok();
}

#[test]
fn run_sees_what_the_server_does() {
    let (file, saved) = (pattern(0, 40, 32), tempfile::NamedTempFile::new().unwrap());
    std::fs::write(&saved, &file).unwrap();
    let mut run = tokenloom();
    run.args(["run", "--n-threads", "1", "-n", "8", "--debug", "What?", "--image"])
        .arg(saved.path());
    run.arg("--model-gguf")
        .arg(Sight::Qwen.model())
        .arg("--projector")
        .arg(Sight::Qwen.projector());
    let output = run.output().unwrap();
    let served = ask(&start(&[]), &data_url(&file)).ok();
    let said = served["choices"][0]["message"]["content"].as_str().unwrap();
    assert!(output.status.success() && output.stdout.starts_with(said.as_bytes()), "{output:?}");
}

/// A web server on this machine. A path that begins with `/to/` redirects to the rest of it.
struct Site {
    host: String,
    visits: JoinHandle<usize>,
}

impl Site {
    fn start() -> Site {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let host = listener.local_addr().unwrap().to_string();
        let visits = move || listener.incoming().map_while(|call| Site::answer(call.ok()?)).count();
        Site { host, visits: thread::spawn(visits) }
    }

    fn answer(mut call: TcpStream) -> Option<()> {
        let lines = BufReader::new(&call).lines().map_while(Result::ok);
        let head = Vec::from_iter(lines.take_while(|line| !line.is_empty()));
        let (status, body) = match head.first()?.split(' ').nth(1)? {
            "/cat.png" => ("200 OK".into(), pattern(0, 40, 32)),
            "/huge" => ("200 OK".into(), vec![0; 1 << 20]),
            "/loop" => ("302 Found\r\nLocation: /loop".into(), Vec::new()),
            path => match path.strip_prefix("/to/") {
                Some(url) => (format!("302 Found\r\nLocation: {url}"), Vec::new()),
                None => ("404 Not Found".into(), Vec::new()),
            },
        };
        let head = format!("HTTP/1.1 {status}\r\nConnection: close\r\n\r\n");
        let _ = call.write_all(&[head.into_bytes(), body].concat());
        Some(())
    }

    fn url(&self, path: &str) -> String {
        format!("http://{}/{path}", self.host)
    }

    /// Returns how many calls it has had.
    fn stop(self) -> usize {
        drop(TcpStream::connect(self.host));
        self.visits.join().unwrap()
    }
}

#[test]
fn only_allowed_hosts_are_fetched_from() {
    let (allowed, other) = (Site::start(), Site::start());
    ask(&start(&[]), &other.url("cat.png")).assert_refused(422, "--allowed-image-hosts");

    let server =
        start(&["--allowed-image-hosts", &allowed.host, "--max-image-fetch-size", "50000"]);
    let sent = ask(&server, &data_url(&pattern(0, 40, 32))).ok();
    for path in ["cat.png", &format!("to/{}", allowed.url("cat.png"))] {
        assert_eq!(ask(&server, &allowed.url(path)).ok()["choices"], sent["choices"]);
    }
    assert_eq!(server.metric(ENCODED), Some(1.0));
    for (url, cause) in [
        (other.url("cat.png"), &*other.host),
        (allowed.url(&format!("to/{}", other.url("cat.png"))), &other.host),
        (allowed.url("loop"), "too many redirects"),
        (allowed.url("huge"), "over the limit of 50000 bytes"),
        (allowed.url("dog.png"), "404"),
    ] {
        ask(&server, &url).assert_refused(422, cause);
    }
    assert!(allowed.stop() > 0 && other.stop() == 0);
}

#[test]
fn the_choices_of_a_call_fetch_a_link_once() {
    let site = Site::start();
    let (server, url) = (start(&["--allowed-image-hosts", &site.host]), site.url("cat.png"));
    server.post(CHAT, &with(asking([part(&url)]), json!({"n": 4}))).ok();
    let options = json!({"best_of": 2, "do_sample": true});
    server.post("/generate", &generate(&format!("![]({url})"), options)).ok();
    assert_eq!(site.stop(), 2);
}
