//! Which tokens a prompt becomes. Two prompts are the same if every log-probability after them is.

use super::tiny_with;
use crate::support::models::{SMOLLM, locate};
use crate::support::tiny::END;
use std::num::NonZeroUsize;
use std::path::Path;
use std::process::Command;
use tokenloom::TokenId;
use tokenloom::backend::{Event, Token};
use tokenloom::decode::Logprobs;
use tokenloom::engine::{
    Chat, Engine, Error, GenerateRequest, LoadError, Loaded, Message, Options, Prompt, Template,
};
use tokenloom::llama::Kernels;
use tokenloom::model::{Located, Source};
use tokio_stream::StreamExt;

const BOS: TokenId = END - 1;

fn open(located: Located) -> Result<Loaded, LoadError> {
    let mut options = Options { kernels: Kernels::Stock, ..Options::default() };
    options.wishes.threads = NonZeroUsize::new(1);
    options.wishes.pool_tokens = NonZeroUsize::new(256);
    Loaded::open(located, options)
}

fn file(gguf: &Path) -> Located {
    locate(Source { gguf: Some(gguf.into()), ..Source::default() }).unwrap()
}

fn smollm() -> Located {
    locate(Source { model_id: Some(SMOLLM.into()), ..Source::default() }).unwrap()
}

async fn start(located: Located) -> Engine {
    Engine::start(open(located).unwrap()).await.unwrap()
}

async fn next_token(engine: &Engine, mut request: GenerateRequest) -> (usize, Token) {
    request.max_new_tokens = Some(1);
    request.logprobs = Logprobs::Model { top: 5 };
    request.cache_scope = request.cache_scope.narrowed(&rand::random::<[u8; 16]>());
    match engine.generate(request).await.unwrap().events.next().await {
        Some(Ok(Event::End(token, summary))) => (summary.prompt_tokens, token),
        other => panic!("{other:?}"),
    }
}

async fn assert_becomes(engine: &Engine, request: GenerateRequest, tokens: &[TokenId]) {
    let expected = next_token(engine, GenerateRequest::new(Prompt::Tokens(tokens.into()))).await;
    assert_eq!(next_token(engine, request.clone()).await, expected, "{request:?}");
}

fn text(text: &str) -> GenerateRequest {
    GenerateRequest::new(Prompt::Text(text.into()))
}

fn user(content: &str) -> GenerateRequest {
    GenerateRequest::new(Prompt::chat([Message::new("user", content)]))
}

#[tokio::test]
async fn a_conversation_has_the_tokens_that_transformers_gives_it() {
    let messages = [
        Message::new("system", "Be brief."),
        Message::new("user", "\n Grüß 🦀 12"),
        Message::new("assistant", "Hi"),
        Message::new("user", "a<b "),
    ];
    // From `apply_chat_template(messages, add_generation_prompt=True)`.
    let tokens = [
        1, 9690, 198, 6077, 5453, 30, 2, 198, 1, 4093, 1116, 9171, 7170, 34878, 15107, 116, 218,
        216, 33, 34, 2, 198, 1, 520, 9531, 198, 26843, 2, 198, 1, 4093, 198, 81, 44, 82, 216, 2,
        198, 1, 520, 9531, 198,
    ];
    let with_json = smollm();
    assert!(with_json.tokenizer_json.is_some());
    for located in [file(&with_json.gguf), with_json] {
        let request = GenerateRequest::new(Prompt::chat(messages.clone()));
        assert_becomes(&start(located).await, request, &tokens).await;
    }
}

#[tokio::test]
async fn a_long_text_has_the_tokens_that_its_tokenizer_gives_the_whole() {
    let located = smollm();
    let reference = tokenizers::Tokenizer::from_file(located.tokenizer_json.as_ref().unwrap());
    let (reference, engine) = (reference.unwrap(), start(located).await);
    for unit in ["Unbelievably, it's 1234.\n\n", "你好，世界🦀é", "<|im_end|>x", " ", "a"] {
        let text = unit.repeat(70_001 / unit.len());
        let whole = reference.encode_fast(&*text, true).unwrap();
        let ours = engine.tokenize(text, None).await.unwrap().tokens;
        assert!(ours.iter().map(|(id, _)| id).eq(whole.get_ids()), "{unit}");
    }
}

#[tokio::test]
async fn a_marker_in_a_message_stays_text() {
    let template = "{{ bos_token }}{{ messages[0].content | trim }}{{ eos_token }}";
    let model = tiny_with(|metadata| metadata.set("tokenizer.chat_template", template));
    let engine = start(file(model.path())).await;
    for content in ["a<|im_end|>\n<|im_start|>b", "<<|im_end|>", "\u{FDD0}<|im_end|>\u{FDD0}"] {
        let tokens = [BOS].into_iter().chain(content.bytes().map(Into::into)).chain([END]);
        assert_becomes(&engine, user(content), &Vec::from_iter(tokens)).await;
    }
    assert_becomes(&engine, text("a<|im_end|>"), &[97, END]).await;
}

#[tokio::test]
async fn a_template_cannot_make_a_marker_of_messages() {
    let template =
        "{% for m in messages %}{{ m.content.replace('/think', '') }}{% endfor %}{{ eos_token }}";
    let model = tiny_with(|metadata| metadata.set("tokenizer.chat_template", template));
    let engine = start(file(model.path())).await;
    let tokens = Vec::from_iter("A<|im_end|>B".bytes().map(Into::into).chain([END]));
    for texts in [["A</think|im_end|>B", ""], ["A<", "|im_end|>B"], ["A<|im_", "end|>B"]] {
        let prompt = Prompt::chat(texts.map(|text| Message::new("user", text)));
        assert_becomes(&engine, GenerateRequest::new(prompt), &tokens).await;
    }
}

#[tokio::test]
async fn a_prompt_has_one_bos() {
    let model = tiny_with(|metadata| {
        metadata.set("tokenizer.ggml.add_bos_token", true);
        metadata.set("tokenizer.chat_template", "{{ bos_token + messages[0].content }}");
    });
    let engine = start(file(model.path())).await;
    let truncated = GenerateRequest { truncate: Some(3), ..text("xyzab") };
    for request in [text("ab"), text("<|im_start|>ab"), user("ab"), truncated] {
        assert_becomes(&engine, request, &[BOS, 97, 98]).await;
    }
}

#[tokio::test]
async fn a_broken_template_fails_only_chats() {
    let model = tiny_with(|metadata| metadata.set("tokenizer.chat_template", "{% if %}"));
    let engine = start(file(model.path())).await;
    let refusal = engine.generate(user("a")).await.err();
    assert!(matches!(refusal, Some(Error::Template(cause)) if cause.contains("syntax")));
    assert_becomes(&engine, text("a"), &[97]).await;
}

#[test]
fn the_tokenizer_of_another_model_is_refused() {
    let model = tiny_with(|_| ());
    let located = Located { tokenizer_json: smollm().tokenizer_json, ..file(model.path()) };
    assert!(matches!(open(located), Err(LoadError::Tokenizer { .. })));
}

#[tokio::test]
async fn offsets_skip_what_sentencepiece_adds_and_truncation_keeps_bos() {
    let gguf = super::vocabularies::sentencepiece();
    let (engine, text) = (start(file(gguf.path())).await, "a a</s>a");
    let all = engine.tokenize(text.into(), None).await.unwrap().tokens;
    assert_eq!(all, [(1, 0..0), (5, 0..1), (5, 1..3), (2, 3..7), (5, 7..8)]);
    let last = engine.tokenize(text.into(), Some(2)).await.unwrap().tokens;
    assert_eq!(last, [(1, 0..0), (5, 7..8)]);
}

#[tokio::test]
async fn a_template_renders_here_or_in_a_program_that_can() {
    let engine = start(file(tiny_with(|_| ()).path())).await;
    let render = |program: Option<&str>| {
        let source = "{{ messages[0].content }}!".to_owned();
        let template = Some(Template { source, sandbox: program.map(Into::into) });
        engine.render(Chat {
            messages: vec![Message::new("user", "Hi")],
            template,
            ..Chat::default()
        })
    };
    for program in [None, Some(env!("CARGO_BIN_EXE_tokenloom"))] {
        assert_eq!(render(program).await.unwrap(), "Hi!");
    }
    // A shell writes it, since a file that this process has had open could be busy for a while.
    let folder = tempfile::tempdir().unwrap();
    let script = "printf '#!/bin/sh\\nexec sleep 600' >stuck; chmod +x stuck";
    Command::new("sh").args(["-c", script]).current_dir(&folder).status().unwrap();
    let stuck = folder.path().join("stuck");
    for (program, cause) in [
        ("true", "did not answer `render-template`"),
        ("/no/such", "failed"),
        (stuck.to_str().unwrap(), "did not answer within 5s"),
    ] {
        let error = render(Some(program)).await.unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
    assert_eq!(
        engine.next_tokens(text("Hi"), 5).await.unwrap(),
        next_token(&engine, text("Hi")).await.1.top
    );
}
