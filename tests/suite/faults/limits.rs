//! Input at each stated limit and one past it, under caps on memory and time.

use super::{CAPS, Raw, beside_a_bystander, mebibytes, seeing, tiny_after};
use crate::http::{CHAT, COMPLETIONS, chat, generate, with};
use crate::support::images::{data_url, pattern};
use crate::support::server::{Answer, JSON, Server};
use image::{GrayImage, ImageFormat};
use serde_json::{Map, Value, json};
use std::io::Cursor;
use std::time::Instant;

/// `call` must succeed with the `limit`, and be refused with one more.
#[track_caller]
fn check(what: &str, limit: usize, (status, cause): (u16, &str), call: impl Fn(usize) -> Answer) {
    let timed = |size| {
        let began = Instant::now();
        (call(size), began.elapsed())
    };
    let ((at, time_at), (past, time_past)) = (timed(limit), timed(limit + 1));
    println!("{what}: {limit} in {time_at:.0?}, and one more refused in {time_past:.0?}");
    assert_eq!(at.status, 200, "{what}: {:.300}", at.text);
    let is_refused = past.status == status && past.text.contains(cause);
    assert!(is_refused, "{what}: {} {:.300}", past.status, past.text);
}

fn watched(server: Server, checks: impl FnOnce(&Server)) {
    beside_a_bystander(&server, || checks(&server));
    println!("peak memory: {} MiB", mebibytes(&server, "VmHWM"));
}

fn nested(levels: usize) -> Value {
    (0..levels).fold(json!(0), |inner, _| json!([inner]))
}

#[test]
fn of_a_request() {
    let states = tempfile::tempdir().unwrap();
    watched(tiny_after(CAPS, &["--state-dir", states.path().to_str().unwrap()]), |server| {
        let chatting = |options| server.post(CHAT, &chat("Hi", options));
        let completing = |call| server.post(COMPLETIONS, &with(json!({"max_tokens": 1}), call));
        check("body", 2_000_000, (413, "length limit"), |bytes| {
            let call = chat("Hi", json!({})).to_string();
            server.send(CHAT, &[JSON], &(" ".repeat(bytes - call.len()) + &call)).into()
        });
        check("nesting", 127, (422, "nesting"), |n| chatting(json!({"x": nested(n - 1)})));
        check("prompt", 4095, (422, "4095"), |n| completing(json!({"prompt": "a".repeat(n)})));
        check("prompt and reply", 4096, (422, "4096"), |n| {
            completing(json!({"prompt": "a".repeat(4000), "max_tokens": n - 4000}))
        });
        check("stop strings", 32, (422, "`stop`"), |n| chatting(json!({"stop": vec!["zz"; n]})));
        check("a stop string", 1024, (422, "`stop`"), |n| chatting(json!({"stop": "z".repeat(n)})));
        check("alternatives", 20, (422, "top_logprobs"), |n| {
            chatting(json!({"logprobs": true, "top_logprobs": n}))
        });
        check("choices", 32, (422, "`n`"), |n| chatting(json!({"n": n})));
        check("prompts", 32, (422, "`prompt`"), |n| completing(json!({"prompt": vec!["a"; n]})));
        check("best_of", 2, (422, "`best_of`"), |n| {
            server.post("/generate", &generate("a", json!({"best_of": n, "do_sample": true})))
        });
        check("instances", 32, (422, "`instances`"), |n| {
            server.post("/vertex", &json!({"instances": vec![generate("a", json!({})); n]}))
        });
        check("a bias", 100, (422, "logit_bias"), |n| chatting(json!({"logit_bias": {"97": n}})));
        check("a model's name", 4096, (422, "`model`"), |n| {
            chatting(json!({"model": "m".repeat(n)}))
        });
        check("a tool's name", 128, (422, "name"), |n| {
            chatting(json!({"tools": [{"type": "function", "function": {"name": "a".repeat(n)}}]}))
        });
        check("a state's name", 128, (422, "name"), |n| {
            chatting(json!({"save_state": "a".repeat(n)}))
        });
        check("shifts", 64, (422, "64 times"), |n| {
            // The first token fills the context, and ends the reply.
            let (prompt, shift) = ("a".repeat(4095), json!({"drop": 1}));
            let ends = json!({"logit_bias": {"257": 100}, "max_tokens": 1 + n});
            completing(with(json!({"prompt": prompt, "context_shift": shift}), ends))
        });
        check("texts to embed", 2048, (422, "`input`"), |n| {
            server.post("/v1/embeddings", &json!({"input": vec!["a"; n], "dimensions": 2}))
        });
        check("a page of /vocab", 10_000, (422, "limit"), |n| {
            server.get(&format!("/vocab?limit={n}"))
        });
    });
}

#[test]
fn of_a_head() {
    let server = Server::tiny(&[]);
    let status = |headers: String| {
        Raw::sending(&server, &format!("GET /health HTTP/1.1\r\n{headers}\r\n")).status()
    };
    let sized = |bytes: usize| status(format!("x: {}\r\n", "a".repeat(bytes - 29)));
    assert_eq!([32_768, 32_769, 1_000_000].map(sized), [200, 431, 431]);
    assert_eq!([100, 101].map(|count| status("x: a\r\n".repeat(count))), [200, 431]);
}

#[test]
fn of_the_model_as_data() {
    watched(
        tiny_after(CAPS, &["--payload-limit=32000000", "--max-buffer-bytes=268435456"]),
        |server| {
            // These replies are too long to read.
            let answer = |path, call| {
                let reply = server.open(path, &call);
                match reply.status().as_u16() {
                    200 => Answer { status: 200, headers: Default::default(), text: String::new() },
                    _ => reply.into(),
                }
            };
            check("tokens of a text", 1 << 21, (422, "2097152"), |n| {
                answer("/tokenize", json!({"content": "a ".repeat(n)[..n]}))
            });
            check("text of tokens", 16 << 20, (422, "16 MiB"), |bytes| {
                // `<|im_start|>`, and `a`.
                let tokens = [vec![256; bytes / 12], vec![97; bytes % 12]].concat();
                answer("/detokenize", json!({"tokens": tokens}))
            });
            check("a template's output", 8 << 20, (422, "8 MiB"), |n| {
                let template = format!("{{{{ 'a' * {n} if messages[0].content == 'Long' }}}}");
                answer("/apply-template", chat("Long", json!({"chat_template": template})))
            });
            // At 404 bytes each, they come to 256 MiB.
            let lists = |n| answer("/tokenize", json!({"content": "a", "x": vec![[0]; n]}));
            assert_eq!(lists(660_000).status, 200);
            lists(670_000).assert_refused(413, "--max-buffer-bytes");
        },
    );
}

#[test]
fn of_grammars() {
    watched(tiny_after(CAPS, &[]), |server| {
        let held =
            |format| server.post(CHAT, &chat("Hi", json!({"grammar": format, "max_tokens": 2})));
        let schema =
            |schema| held(json!({"type": "json_schema", "json_schema": {"schema": schema}}));
        let gbnf = |items: String| held(json!(format!("root ::= {items}")));
        check("a schema", 256 << 10, (422, "size in bytes"), |n| {
            schema(json!({"title": "a".repeat(n - r#"{"title":""}"#.len())}))
        });
        check("a schema's nesting", 100, (422, "nesting"), |n| {
            schema(json!({"const": nested(n - 2)}))
        });
        check("properties", 5000, (422, "properties"), |n| {
            let properties = (0..n).map(|name| (name.to_string(), json!({"type": "null"})));
            schema(json!({"properties": Map::from_iter(properties)}))
        });
        check("multipleOf", 1 << 20, (422, "`multipleOf`"), |n| {
            schema(json!({"type": "integer", "multipleOf": n}))
        });
        check("a regular expression", 16 << 10, (422, "regular expressions"), |n| {
            held(json!({"type": "regex", "value": "a|b".to_owned() + &"c".repeat(n - 3)}))
        });
        check("GBNF", 256 << 10, (422, "size in bytes"), |n| {
            gbnf(format!("[ab] #{}", " ".repeat(n - 15)))
        });
        check("GBNF's nesting", 100, (422, "nesting"), |n| {
            gbnf("(".repeat(n) + "[ab]" + &")".repeat(n))
        });
        check("GBNF's rules", 20_000, (422, "rules and groups"), |n| gbnf("([ab])".repeat(n - 1)));
        check("GBNF's repeats", 5000, (422, "repeats"), |n| gbnf("[ab]+ \"c\" ".repeat(n)));
        check("a count in GBNF", 100_000, (422, "a count"), |n| gbnf(format!("[ab]{{{n}}}")));
        check("a chain in GBNF", 1000, (422, "a chain"), |n| {
            let links =
                String::from_iter((1..n).map(|link| format!("r{link} ::= r{}\n", link + 1)));
            gbnf(format!("r1\n{links}r{n} ::= [ab]"))
        });
    });
}

#[test]
fn of_images() {
    watched(seeing(&["--image-max-tokens", "16", "--max-image-size", "2000000"]), |server| {
        let showing = |file: &[u8], count| {
            let image = json!({"url": data_url(file), "detail": "low"});
            let parts = vec![json!({"type": "image_url", "image_url": image}); count];
            server.post(CHAT, &chat("", json!({"messages": [{"role": "user", "content": parts}]})))
        };
        let black = |width: usize, height| {
            let (image, mut file) = (GrayImage::new(width as u32, height), Cursor::new(Vec::new()));
            image.write_to(&mut file, ImageFormat::Png).unwrap();
            showing(file.get_ref(), 1)
        };
        let file = pattern(0, 16, 16);
        check("images", 100, (422, "100 images"), |n| showing(&file, n));
        check("bytes of images", 2_000_000, (422, "2000000 bytes"), |n| {
            showing(&[&file[..], &vec![0; n - file.len()]].concat(), 1)
        });
        check("an image's shape", 200, (422, "times as long"), |n| black(n, 1));
        check("columns of 8,000 pixels", 8000, (422, "pixels"), |n| black(n, 8000));
        check("a body with images", 32_000_000, (413, "length limit"), |bytes| {
            server
                .send("/tokenize", &[JSON], &(" ".repeat(bytes - 15) + r#"{"content":"a"}"#))
                .into()
        });
    });
}
