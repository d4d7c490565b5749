use super::{assert_close, engine};
use crate::support::models::{FLAN_T5, hub};
use crate::support::server::Server;
use serde_json::{Value, json};
use std::num::NonZeroUsize;
use tokenloom::backend::Token;
use tokenloom::blocking::Generation;
use tokenloom::decode::Logprobs;
use tokenloom::llama::Kernels;
use tokenloom::{GenerateRequest, Prompt, TokenId};

const GERMAN: &str = "translate English to German: The house is wonderful.";
const CAPITAL: &str = "Answer the question: what is the capital of France?";
const FRENCH: &str =
    "translate English to French: The weaver lifts the threads, and the cloth grows row by row.";

/// Long enough for every bucket of relative positions.
fn summary() -> String {
    let weaving = "The threads that run along the cloth are the warp, and those that cross it are \
        the weft. ";
    let cards = "In 1804 Jacquard showed a loom that read its pattern from punched cards.";
    format!("summarize: {}{cards}", weaving.repeat(8))
}

fn request(prompt: &str, length: usize) -> GenerateRequest {
    let (max_new_tokens, logprobs) = (Some(length), Logprobs::Model { top: 0 });
    GenerateRequest { max_new_tokens, logprobs, ..Prompt::Text(prompt.into()).into() }
}

fn read(reply: Generation) -> (Vec<TokenId>, Vec<f32>) {
    reply.map(Result::unwrap).map(|Token { id, logprob, .. }| (id, logprob.unwrap())).unzip()
}

#[test]
fn replies_in_one_wave_are_the_references() {
    let expected: [(&str, &[TokenId], &[f32]); 4] = [
        (GERMAN, &[644, 4598, 229, 9685, 5, 1], &[-0.796, -0.397, -0.257, -1.82, -0.312, -0.024]),
        (CAPITAL, &[1410, 1], &[-2.205, -0.027]),
        (FRENCH, &[312, 3, 40, 31, 9, 26], &[-0.985, -1.383, -2.929, -2.057, -2.291, -2.835]),
        (&summary(), &[3, 2, 3, 2, 3, 2], &[-2.674, -2.392, -1.526, -0.263, -0.188, -0.024]),
    ];
    for kernels in [Kernels::Auto, Kernels::Stock] {
        let engine = engine(&hub(&format!("{FLAN_T5}:f16")).gguf, |options| {
            options.kernels = kernels;
            options.batching.timeout = std::time::Duration::from_millis(200);
        });
        let replies = expected.map(|(prompt, ..)| engine.generate(request(prompt, 6)).unwrap());
        for ((found, scores), (_, ids, logprobs)) in replies.map(read).into_iter().zip(expected) {
            assert_eq!(found, ids);
            assert_close(&scores, logprobs, 0.02);
        }
    }
}

#[test]
fn a_reply_is_the_same_while_others_join_leave_and_crowd_it_out() {
    let engine = engine(&hub(&format!("{FLAN_T5}:f16")).gguf, |options| {
        options.wishes.pool_tokens = NonZeroUsize::new(256);
    });
    // One token over and over, whose probability shows all that the model sees.
    let start = |(prompt, length)| {
        let mut request = request(prompt, length);
        request.sampling.logit_bias = vec![(629, 100.0)];
        engine.generate(request).unwrap()
    };
    let summary = summary();
    let cases = [(GERMAN, 110), (&summary, 20), (CAPITAL, 110), (FRENCH, 110)];
    let alone = cases.map(|case| read(start(case)).1);

    // Each starts only once those before it are running.
    let mut cancelled = start((FRENCH, 200));
    cancelled.next();
    let together = cases.map(|case| {
        let mut reply = start(case);
        reply.next();
        reply
    });
    drop(cancelled);
    for (reply, alone) in together.into_iter().zip(alone) {
        assert_eq!(read(reply).1, alone[1..]);
    }
}

#[test]
fn every_generation_route_serves_it() {
    let server = Server::start(&hub(&format!("{FLAN_T5}:f16")).gguf, &[]);
    let messages = json!([{"role": "user", "content": GERMAN}]);
    let greedy = |key: &str, value: Value| json!({key: value, "temperature": 0, "max_tokens": 20});
    for (route, body, pointer) in [
        ("/generate", json!({"inputs": GERMAN}), "/generated_text"),
        ("/v1/completions", greedy("prompt", json!(GERMAN)), "/choices/0/text"),
        (
            "/v1/chat/completions",
            greedy("messages", messages.clone()),
            "/choices/0/message/content",
        ),
        ("/v1/messages", greedy("messages", messages), "/content/0/text"),
        ("/v1/responses", json!({"input": GERMAN, "temperature": 0}), "/output/0/content/0/text"),
    ] {
        assert_eq!(server.post(route, &body).ok().pointer(pointer).unwrap(), "Das Haus ist schön.");
    }

    let call = |parameters| json!({"inputs": GERMAN, "parameters": parameters});
    let events = server.post("/generate_stream", &call(json!({"stop": ["ist"]}))).events();
    assert_eq!(events.len(), 3);
    assert_eq!(events[2]["generated_text"], "Das Haus ist");
    let grammar = json!({"type": "regex", "value": "Ein (Haus|Hund) am See"});
    let forced = server.post("/generate", &call(json!({"grammar": grammar}))).ok();
    assert_eq!(forced["generated_text"], "Ein Haus am See");

    let braces = json!({"type": "json", "value": {"type": "object"}});
    let with_tools = json!({
        "messages": [{"role": "user", "content": GERMAN}],
        "tools": [{"type": "function", "function": {"name": "translate"}}],
    });
    for (route, body, cause) in [
        ("/generate", json!({"inputs": "word ".repeat(512)}), "512 tokens. Given: 513"),
        ("/generate", call(json!({"decoder_input_details": true})), "or score its prompt"),
        ("/generate", call(json!({"grammar": braces})), "the model has no token for"),
        ("/v1/chat/completions", with_tools, "cannot call tools"),
        ("/v1/embeddings", json!({"input": "a"}), "cannot embed texts; it can generate text"),
    ] {
        server.post(route, &body).assert_refused(422, cause);
    }
}
