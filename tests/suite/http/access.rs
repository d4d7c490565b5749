use super::{CHAT, COMPLETIONS, chat, generate, with};
use crate::support::server::{Answer, JSON, Server, tokenloom};
use crate::support::tiny::{Kind, Tiny};
use serde_json::json;

const ALLOW_ORIGIN: &str = "access-control-allow-origin";

#[test]
fn the_exact_key_opens_every_working_route() {
    let mut command = tokenloom();
    let server = Server::spawn(
        command
            .env("MODEL_GGUF", Tiny::new(Kind::Llama).path())
            .env("API_KEY", "Abc")
            .env("AIP_PREDICT_ROUTE", "/predict"),
    );
    let plain = generate("a", json!({}));
    let prompts = json!({"input": "a", "max_output_tokens": 8, "instances": [plain]});
    let call = with(chat("a", prompts), plain);
    let native = ["/", "/generate", "/generate_stream", "/tokenize", "/chat_tokenize"];
    let wrapped = ["/invocations", "/vertex", "/predict"];
    let dialects =
        [CHAT, COMPLETIONS, "/v1/responses", "/v1/messages", "/v1/messages/count_tokens"];
    for path in native.into_iter().chain(wrapped).chain(dialects) {
        let prompt = json!({"prompt": (path == COMPLETIONS).then_some("a")});
        let call = with(call.clone(), prompt).to_string();
        let post = |header| Answer::from(server.send(path, &[JSON, header], &call));
        for wrong in [("x", "Abc"), ("authorization", "Bearer aBC"), ("x-api-key", "Ab")] {
            let refusal = post(wrong);
            refusal.assert_refused(401, "API key");
            assert_eq!(refusal.json()["error"].is_object(), path.starts_with("/v1/"));
        }
        for right in [("authorization", "bearer Abc"), ("x-api-key", "Abc")] {
            assert_eq!(post(right).status, 200, "{path}");
        }
    }
    let probes = ["/", "/health", "/ping", "/readyz", "/livez", "/metrics"];
    for path in probes.into_iter().chain(["/info", "/v1/models", "/docs"]) {
        assert_eq!(server.get(path).status, 200, "{path}");
    }
}

#[test]
fn only_listed_origins_may_call_and_they_may_send_a_key() {
    let (listed, other) = ("https://a.example", "https://b.example");
    let server = Server::tiny(&["--api-key", "k", "--cors-allow-origin", listed]);
    let allowed = server.preflight(CHAT, listed);
    assert_eq!(allowed.status, 200);
    assert_eq!(allowed.headers[ALLOW_ORIGIN], listed);
    assert_eq!(allowed.headers["access-control-allow-headers"], "authorization");
    assert!(!server.preflight(CHAT, other).headers.contains_key(ALLOW_ORIGIN));
    assert!(!Server::tiny(&[]).preflight(CHAT, listed).headers.contains_key(ALLOW_ORIGIN));
    let open = Server::tiny(&["--cors-allow-origin", "*"]);
    assert_eq!(open.preflight(CHAT, other).headers[ALLOW_ORIGIN], "*");
}
