//! What clients get from a backend that fails.

use super::{CHAT, COMPLETIONS, chat, generate, with};
use crate::support::models::locate;
use crate::support::server::{Answer, JSON};
use crate::support::tiny::{Kind, Tiny};
use serde_json::{Value, json};
use std::future::pending;
use std::sync::Arc;
use tokenloom::backend::{Backend, Event, EventStream, GenerationError, Request, Token};
use tokenloom::engine::{Engine, Loaded, Options};
use tokenloom::model::Source;
use tokenloom::router::{self, Front, Metrics};
use tokio::net::TcpListener;
use tokio::runtime::Runtime;
use tokio::sync::mpsc;
use ureq::Agent;

/// Sends one token and then its error, or without one breaks off as a dead worker does.
struct Failing(Option<GenerationError>);

#[async_trait::async_trait]
impl Backend for Failing {
    fn schedule(&self, _: Request) -> Result<EventStream, GenerationError> {
        let (sender, events) = mpsc::unbounded_channel();
        let token =
            Token { id: 126, text: "~".into(), special: false, logprob: Some(0.0), top: vec![] };
        sender.send(Ok(Event::Token(token))).unwrap();
        self.0.iter().for_each(|error| sender.send(Err(error.clone())).unwrap());
        Ok(events.into())
    }

    async fn health(&self, _: bool) -> bool {
        self.0.is_some()
    }

    fn start_health(&self) -> bool {
        true
    }

    fn name(&self) -> &'static str {
        "failing"
    }
}

#[test]
fn each_dialect_reports_a_failed_generation_and_a_dead_worker() {
    let agent: Agent =
        Agent::config_builder().http_status_as_error(false).proxy(None).build().into();
    for (error, health, status, kind) in [
        (Some(GenerationError::Invalid("stub")), 200, 424, "generation"),
        (None, 503, 500, "incomplete_generation"),
    ] {
        let source = Source { gguf: Some(Tiny::new(Kind::Llama).path()), ..Source::default() };
        let loaded = Loaded::open(locate(source).unwrap(), Options::default()).unwrap();
        let runtime = Runtime::new().unwrap();
        let address = runtime.block_on(async {
            let engine = Engine::with_backend(loaded, Arc::new(Failing(error)));
            let front = Front::new(router::Options::default()).unwrap();
            front.open(engine, Metrics::default());
            let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
            let address = listener.local_addr().unwrap();
            tokio::spawn(router::serve(listener, front.routes(), Default::default(), pending()));
            address
        });
        let post = |path: &str, body: Value| {
            let call = agent.post(format!("http://{address}{path}")).header(JSON.0, JSON.1);
            Answer::from(call.send(body.to_string()).unwrap())
        };
        for probe in ["health", "readyz", "livez"] {
            let answer = agent.get(format!("http://{address}/{probe}")).call().unwrap();
            assert_eq!(answer.status(), health);
        }
        for (path, call, status, whole, streamed) in [
            ("/", generate("Hi", json!({})), status, kind, kind),
            (CHAT, chat("Hi", json!({})), 500, "server_error", "server_error"),
            (COMPLETIONS, json!({"prompt": "Hi"}), 500, "server_error", "server_error"),
            ("/v1/responses", json!({"input": "Hi"}), 500, "server_error", "response.failed"),
            ("/v1/messages", chat("Hi", json!({})), 500, "api_error", "api_error"),
        ] {
            post(path, call.clone()).assert_refused(status, &format!("\"{whole}\""));
            let stream = post(path, with(call, json!({"stream": true})));
            let mut events = stream.events();
            let last = events.pop().unwrap().to_string();
            assert!(last.contains(&format!("\"{streamed}\"")), "{stream:?}");
            assert!(stream.status == 200 && json!(events).to_string().contains('~'), "{stream:?}");
        }
    }
}
