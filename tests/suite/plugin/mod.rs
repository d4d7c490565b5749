//! The glue, as TGI's router meets it.

mod recorder;
mod router;

/// Compiled, and never run.
#[allow(dead_code)]
mod binary {
    use super::router as text_generation_router;
    use metrics_of_tgi as metrics;
    include!("binary.rs");
}

use crate::engine::tiny_with;
use crate::http::adapters::lora;
use crate::support::images::{Sight, pattern};
use crate::support::tiny::{END, Kind, Tiny};
use router::infer::{Backend, GeneratedText, InferError, InferStreamResponse};
use router::validation::{Chunk, Image, ValidGenerateRequest, ValidGrammar, ValidParameters};
use router::{FinishReason, PrefillToken, Token};
use std::path::Path;
use tokenloom::backend::Event;
use tokenloom::decode::Penalties;
use tokenloom::engine::{Engine, GenerateRequest, Loaded, Options, ProjectorSource, Prompt};
use tokenloom::model::Source;
use tokio_stream::StreamExt;

const TOTAL_TOKENS: u32 = 4096;

async fn start_with(gguf: &Path, mut options: Options) -> (impl Backend + use<>, Engine) {
    options.wishes.threads = 1.try_into().ok();
    let located = Source { gguf: Some(gguf.into()), ..Source::default() }.locate().await.unwrap();
    let engine = Engine::start(Loaded::open(located, options).unwrap()).await.unwrap();
    (tokenloom::tgi_backend!(engine.clone(), router, metrics_of_tgi), engine)
}

async fn start() -> impl Backend {
    start_with(&Tiny::new(Kind::Llama).path(), Options::default()).await.0
}

/// What the router makes of a native call with no parameters but `max_new_tokens`, then changed.
fn valid(
    inputs: &str,
    budget: u32,
    change: impl FnOnce(&mut ValidGenerateRequest),
) -> ValidGenerateRequest {
    let mut request = ValidGenerateRequest {
        inputs: vec![Chunk::Text(inputs.into())],
        input_length: inputs.len() as u32,
        truncate: TOTAL_TOKENS - 1,
        add_special_tokens: true,
        parameters: ValidParameters {
            temperature: 1.0,
            top_p: 1.0,
            typical_p: 1.0,
            repetition_penalty: 1.0,
            seed: u64::MAX,
            ..Default::default()
        },
        ..Default::default()
    };
    request.stopping_parameters.max_new_tokens = budget.min(1024);
    request.stopping_parameters.max_total_new_tokens = budget;
    change(&mut request);
    request
}

fn regex(regex: &str) -> Option<ValidGrammar> {
    Some(ValidGrammar::Regex(regex.into()))
}

#[derive(Debug)]
struct Reply {
    prefill: Vec<PrefillToken>,
    /// Each with its alternatives.
    tokens: Vec<(Token, Vec<Token>)>,
    whole: GeneratedText,
}

/// Reads a stream, and checks what the router takes for granted.
async fn run(backend: &impl Backend, request: ValidGenerateRequest) -> Result<Reply, InferError> {
    let (mut stream, mut prefill, mut tokens) = (backend.schedule(request)?, vec![], vec![]);
    loop {
        match stream.next().await.unwrap()? {
            InferStreamResponse::Prefill(all) => prefill = all,
            InferStreamResponse::Intermediate { token, top_tokens } => {
                tokens.push((token, top_tokens))
            }
            InferStreamResponse::End {
                token,
                top_tokens,
                generated_text: whole,
                start,
                queued,
            } => {
                tokens.push((token, top_tokens));
                let shown = tokens.iter().filter(|(token, _)| !token.special);
                assert_eq!(shown.map(|(token, _)| &*token.text).collect::<String>(), whole.text);
                assert_eq!(tokens.len(), whole.generated_tokens as usize);
                assert!(queued <= start && stream.next().await.is_none());
                return Ok(Reply { prefill, tokens, whole });
            }
        }
    }
}

#[test]
fn the_docs_show_the_binary_that_is_compiled() {
    assert!(include_str!("../../../docs/plugin.md").contains(include_str!("binary.rs")));
}

#[tokio::test]
async fn a_reply_is_greedy_until_a_setting_asks_for_sampling() {
    let backend = start().await;
    let say = async |change: fn(&mut ValidGenerateRequest)| {
        let GeneratedText { text, seed, .. } =
            run(&backend, valid("Hi", 32, change)).await.unwrap().whole;
        (text, seed)
    };
    let greedy = say(|_| ()).await;
    assert_eq!(say(|r| r.parameters.top_k = 1).await, (greedy.0.clone(), Some(u64::MAX)));
    assert_eq!(greedy.1, None);
    let sampled = say(|r| r.parameters.do_sample = true).await;
    assert_eq!(sampled, say(|r| r.parameters.do_sample = true).await);
    assert_ne!(sampled.0, greedy.0);
    // A chat with a temperature of 0.
    assert_eq!(say(|r| (r.add_special_tokens, r.parameters.top_p) = (false, 0.9)).await, greedy);
}

#[tokio::test]
async fn penalties_follow_the_route() {
    let (backend, engine) = start_with(&Tiny::new(Kind::Llama).path(), Options::default()).await;
    let none = Penalties::default();
    for (is_native, sent, penalties) in [
        (true, (1.5, 2.0), Penalties { repetition: 1.5, share: 2.0, ..none }),
        (false, (2.0, 0.0), none),
        (false, (2.5, 0.25), Penalties { presence: 0.5, frequency: 0.25, ..none }),
    ] {
        let mut direct = GenerateRequest::new(Prompt::Text("Hi".into()));
        (direct.max_new_tokens, direct.sampling.penalties) = (Some(200), penalties);
        let texts = engine.generate(direct).await.unwrap().events.map(|event| match event {
            Ok(Event::Token(token) | Event::End(token, _)) => token.text,
            other => panic!("{other:?}"),
        });
        let request = valid("Hi", 200, |r| {
            r.add_special_tokens = is_native;
            (r.parameters.repetition_penalty, r.parameters.frequency_penalty) = sent;
        });
        assert_eq!(
            run(&backend, request).await.unwrap().whole.text,
            texts.collect::<String>().await
        );
    }
}

#[tokio::test]
async fn a_name_selects_an_adapter_only_if_that_is_loaded() {
    let adapter = lora(1, 0.4, 256);
    let options =
        Options { adapters: vec![("one".into(), adapter.path().into())], ..Options::default() };
    let (backend, _) = start_with(&Tiny::new(Kind::Llama).path(), options).await;
    let score = async |name: Option<&str>| {
        let request = valid("Hi", 1, |r| r.adapter_id = name.map(String::from));
        run(&backend, request).await.unwrap().tokens[0].0.logprob
    };
    assert_eq!(score(Some("two")).await, score(None).await);
    assert_ne!(score(Some("one")).await, score(None).await);
}

#[tokio::test]
async fn a_long_reply_is_one_sequence_of_exactly_its_budget() {
    let backend = start().await;
    let whole = run(&backend, valid("Hi", 1100, |_| ())).await.unwrap().whole;
    assert!(matches!(
        whole,
        GeneratedText { generated_tokens: 1100, finish_reason: FinishReason::Length, .. }
    ));
}

#[tokio::test]
async fn a_grammar_holds_and_characters_come_whole() {
    let request = valid("Hi", 32, |r| r.parameters.grammar = regex("🦀歪"));
    let Reply { tokens, whole, .. } = run(&start().await, request).await.unwrap();
    assert!(
        whole.text == "🦀歪" && matches!(whole.finish_reason, FinishReason::EndOfSequenceToken)
    );
    let (last, _) = tokens.last().unwrap();
    assert_eq!((last.id, &*last.text, last.special), (END, "<|im_end|>", true));
}

#[tokio::test]
async fn only_a_chat_withholds_its_stop_string() {
    let backend = start().await;
    for (is_native, stop, text) in [(true, "bc", "abc"), (false, "bc", "a"), (false, "de", "abcd")]
    {
        let request = valid("Hi", 32, |r| {
            (r.add_special_tokens, r.parameters.grammar) = (is_native, regex("abcd"));
            r.stopping_parameters.stop_sequences = vec![stop.into()];
        });
        let whole = run(&backend, request).await.unwrap().whole;
        assert_eq!(whole.text, text);
        assert_eq!(matches!(whole.finish_reason, FinishReason::StopSequence), stop == "bc");
    }
}

#[tokio::test]
async fn details_cover_a_truncated_prompt_which_keeps_bos() {
    let gguf = tiny_with(|metadata| metadata.set("tokenizer.ggml.add_bos_token", true));
    let (backend, _) = start_with(gguf.path(), Options::default()).await;
    let request = valid("abcdef", 2, |r| {
        (r.truncate, r.input_length, r.decoder_input_details, r.top_n_tokens) = (3, 3, true, 2);
    });
    let Reply { prefill, tokens, .. } = run(&backend, request).await.unwrap();
    assert_eq!(Vec::from_iter(prefill.iter().map(|token| &token.text)), ["<|im_start|>", "e", "f"]);
    assert!(prefill[0].logprob.is_nan() && prefill[1..].iter().all(|token| token.logprob < 0.0));
    for (token, top) in tokens {
        assert_eq!((top.len(), top[0].id, top[0].logprob), (2, token.id, token.logprob));
    }
}

#[tokio::test]
async fn an_image_reaches_the_model() {
    let mut options = Options::default();
    options.images.projector = ProjectorSource::File(Sight::Qwen.projector());
    let (backend, _) = start_with(&Sight::Qwen.model(), options).await;
    let say = async |seed| {
        let image = Image { data: pattern(seed, 32, 32), mimetype: "image/png".into() };
        let request = valid("Hi", 8, |r| r.inputs.insert(0, Chunk::Image(image)));
        run(&backend, request).await.unwrap().whole.text
    };
    assert_eq!(say(0).await, say(0).await);
    assert_ne!(say(0).await, say(1).await);
}

#[tokio::test]
async fn a_refusal_is_a_validation_error_and_harms_nothing() {
    let backend = start().await;
    for (request, cause) in [
        (valid("Hi", 99_999, |_| ()), "MaxTotalTokens(4096, 2, 99999)"),
        (valid("Hi", 8, |r| r.parameters.watermark = true), "`watermark`"),
        (valid("Hi", 8, |r| r.parameters.grammar = regex("(")), "InvalidGrammar"),
        (valid("Hi", 8, |r| r.inputs.push(Chunk::Image(Image::default()))), "--mmproj"),
    ] {
        let error = format!("{:?}", run(&backend, request).await.unwrap_err());
        assert!(error.starts_with("ValidationError") && error.contains(cause), "{error}");
    }
    assert!(backend.start_health() && backend.health(false).await);
}

#[tokio::test]
async fn a_dropped_stream_frees_its_place_and_the_routers_metrics_show_it() {
    metrics_of_tgi::set_global_recorder(recorder::Cells).unwrap();
    let mut options = Options::default();
    options.limits.max_concurrent_requests = 1.try_into().unwrap();
    let (backend, _) = start_with(&Tiny::new(Kind::Llama).path(), options).await;
    let mut long = backend.schedule(valid("Hi", TOTAL_TOKENS - 2, |_| ())).unwrap();
    let short = async || run(&backend, valid("Hi", 1, |_| ())).await;
    assert!(matches!(short().await, Err(InferError::Overloaded(_))));
    long.next().await.unwrap().unwrap();
    drop(long);
    recorder::wait_for("tgi_request_failure err=overloaded").await;
    recorder::wait_for("tgi_request_failure err=dropped").await;
    while let Err(error) = short().await {
        assert!(matches!(error, InferError::Overloaded(_)));
    }

    metrics::gauge!("gauge", "of" => "ours").increment(1);
    metrics::histogram!("histogram").record(1);
    recorder::wait_for("gauge of=ours").await;
    recorder::wait_for("histogram").await;
}
