//! Images through the library: against references, and the same in any batch.

use crate::support::images::{Sight, pattern, png};
use crate::support::models::{SMOLVLM, hub, locate};
use crate::support::tiny::{Kind, Tiny};
use image::{Rgb, RgbImage};
use std::path::Path;
use std::sync::Arc;
use tokenloom::TokenId;
use tokenloom::backend::{Batching, CacheScope, Event, LlamaBackend, Summary, Token};
use tokenloom::decode::{Logprobs, Penalties};
use tokenloom::engine::{
    Engine, GenerateRequest, Image, LoadError, Loaded, Message, Options, ProjectorSource, Prompt,
};
use tokenloom::llama::{Kernels, Model, Projector, ProjectorOptions, Settings, Tiles};
use tokenloom::model::Source;
use tokenloom::model::fit::Fit;
use tokio::task::JoinSet;
use tokio_stream::StreamExt;

fn load(model: &Path, projector: &Path, mut options: Options) -> Result<Loaded, LoadError> {
    options.wishes.threads = 1.try_into().ok();
    options.images.projector = ProjectorSource::File(projector.into());
    Loaded::open(locate(Source { gguf: Some(model.into()), ..Source::default() }).unwrap(), options)
}

async fn start(sight: Sight, change: impl FnOnce(&mut Options)) -> Engine {
    let mut options = Options::default();
    change(&mut options);
    Engine::start(load(&sight.model(), &sight.projector(), options).unwrap()).await.unwrap()
}

/// A greedy request, whose log-probabilities show a change in any logit.
fn request(prompt: Prompt, length: usize) -> GenerateRequest {
    let (max_new_tokens, logprobs) = (Some(length), Logprobs::Model { top: 2 });
    GenerateRequest { max_new_tokens, logprobs, ..GenerateRequest::new(prompt) }
}

/// A text in which each `@` is the next of these patterns.
fn showing(text: &str, patterns: &[(u32, u32, u32)]) -> Prompt {
    let images = patterns.iter().map(|&(seed, x, y)| Image::markdown(&pattern(seed, x, y)));
    Prompt::Text(images.fold(text.into(), |text, image| text.replacen('@', &image, 1)))
}

async fn reply(engine: Engine, request: GenerateRequest) -> (Vec<Token>, Summary) {
    let (mut events, mut tokens) = (engine.generate(request).await.unwrap().events, Vec::new());
    loop {
        match events.next().await.unwrap().unwrap() {
            Event::Token(token) => tokens.push(token),
            Event::End(token, summary) => return ([tokens, vec![token]].concat(), summary),
            Event::Prompt(_) => {}
        }
    }
}

#[track_caller]
fn assert_follows(tokens: &[Token], reference: &[(TokenId, f32)], tolerance: f32) {
    let ours = Vec::from_iter(tokens.iter().map(|token| (token.id, token.logprob.unwrap())));
    let agrees = |(a, b): (&(_, f32), &(_, f32))| a.0 == b.0 && (a.1 - b.1).abs() < tolerance;
    assert!(ours.len() == reference.len() && ours.iter().zip(reference).all(agrees), "{ours:?}");
}

/// The values are those of transformers, in float32.
#[tokio::test]
async fn smolvlm_says_what_transformers_does() {
    let drawing = RgbImage::from_fn(480, 120, |x, y| {
        let dy = y.abs_diff(60);
        Rgb(if x.abs_diff(120).pow(2) + dy.pow(2) < 45 * 45 {
            [220, 30, 30]
        } else if x.abs_diff(360).max(dy) < 40 {
            [30, 60, 220]
        } else {
            [255; 3]
        })
    });
    let mut options = Options::default();
    options.wishes.pool_tokens = 1024.try_into().ok();
    let loaded = Loaded::open(hub(&format!("{SMOLVLM}:f16")), options).unwrap();
    let mut message = Message::new("user", "");
    message.add_image(Image::from_bytes(png(&drawing)));
    message.content += "Which shapes and colours do you see?";

    let request = request(Prompt::chat([message]), 8);
    let (tokens, summary) = reply(Engine::start(loaded).await.unwrap(), request).await;
    assert_eq!(summary.prompt_tokens, 348);
    let reference =
        [(3814, -0.9713), (455, -0.8229), (284, -0.3388), (4461, -0.0294), (49279, -0.0058)];
    assert_follows(&tokens, &reference, 0.05);
}

/// The values are those of llama-server 0.5.0. Qwen's second image has more rows than a step.
#[tokio::test]
async fn other_kinds_of_models_say_what_llama_server_does() {
    let mut request =
        request(showing("Compare @ with @, please.", &[(1, 40, 24), (2, 200, 168)]), 4);
    // llama-server has no probabilities for a part of a character.
    request.sampling.logit_bias = (128..288).map(|id| (id, -100.0)).collect();
    for (sight, reference) in [
        (Sight::Gemma, [(11, -1.747), (100, -1.018), (96, -2.092), (18, -1.561)]),
        (Sight::Qwen, [(107, -2.506), (107, -1.304), (107, -0.963), (107, -1.270)]),
    ] {
        for kernels in [Kernels::Auto, Kernels::Stock] {
            let engine = start(sight, |options| options.kernels = kernels).await;
            assert_follows(&reply(engine, request.clone()).await.0, &reference, 0.2);
        }
    }
}

#[test]
fn windows_in_a_picture_are_those_of_stock_kernels() {
    let [ours, stock] = [Kernels::Auto, Kernels::Stock].map(|kernels| {
        let model = Arc::new(Model::load(&Sight::WindowedQwen.model(), kernels).unwrap());
        let options =
            ProjectorOptions { threads: 2, step_rows: 512, min_rows: None, max_rows: None };
        let projector = Projector::load(&Sight::WindowedQwen.projector(), &model, options).unwrap();
        // Each of the four windows has a brightness of its own.
        let pixel = |x, y| Rgb([(x / 112 * 60 + y / 112 * 120 + (x * y) % 60) as u8; 3]);
        let tiles = Tiles::cut(projector.into(), (160, 136), &RgbImage::from_fn(160, 136, pixel));
        let tile = tiles.unwrap().encode(|| true).unwrap().unwrap().remove(0);
        Vec::from_iter((0..tile.rows()).flat_map(|row| tile.row(row).0.to_vec()))
    });
    let error = ours.iter().zip(&stock).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max);
    assert!(ours.len() == 20 * 17 * 256 && error < 0.01, "{error}");
}

#[tokio::test]
async fn a_reply_is_the_same_batched_cached_drafted_and_preempted() {
    let of = |i: u32| {
        let text = format!("{}@@{}@ Go on", "a".repeat(i as usize / 4 * 7), "b".repeat(i as usize));
        let mut request = request(showing(&text, &[(0, 56, 40), (i % 2, 24, 64), (i, 32, 32)]), 90);
        request.sampling.penalties = Penalties { share: 0.1, ..Penalties::default() };
        request
    };
    for sight in [Sight::Gemma, Sight::Qwen] {
        let engine = start(sight, |options| options.batching.speculate = false).await;
        let mut alone = Vec::new();
        for i in 0..12 {
            let cache_scope = CacheScope::default().narrowed(&[i as u8]);
            alone.push(reply(engine.clone(), GenerateRequest { cache_scope, ..of(i) }).await.0);
        }
        let small = start(sight, |options| options.wishes.pool_tokens = 768.try_into().ok()).await;
        for (engine, what) in [(&engine, "batched"), (&engine, "cached"), (&small, "preempted")] {
            let mut replies = JoinSet::new();
            for i in 0..12 {
                let reply = reply(engine.clone(), of(i));
                replies.spawn(async move { (i as usize, reply.await) });
            }
            for (i, (tokens, summary)) in replies.join_all().await {
                assert!(tokens == alone[i], "{sight:?}: request {i} changed when {what}");
                // What has left Gemma's window may be gone.
                let computed = summary.prompt_tokens - summary.cached_tokens;
                assert!((sight, what) != (Sight::Qwen, "cached") || computed <= 16);
            }
        }
    }
}

#[tokio::test]
async fn a_draft_model_changes_no_reply() {
    for (sight, kind) in [(Sight::Gemma, Kind::SlidingWindow), (Sight::Qwen, Kind::Spatial)] {
        let small = Tiny { quantization: "q2_k", ..Tiny::new(kind) }.path();
        let drafting = start(sight, |options| options.draft_gguf = Some(small)).await;
        let plain = start(sight, |options| options.batching.speculate = false).await;
        for text in ["@Again", "Compare @"] {
            let request = request(showing(text, &[(0, 56, 40)]), 60);
            let expected = reply(plain.clone(), request.clone()).await.0;
            assert!(reply(drafting.clone(), request).await.0 == expected, "{sight:?}");
        }
    }
}

#[tokio::test]
async fn a_model_with_a_running_state_sees_the_same_batched_and_cached() {
    let loaded =
        load(&Tiny::new(Kind::Hybrid).path(), &Sight::Qwen.projector(), Options::default());
    let engine = Engine::start(loaded.unwrap()).await.unwrap();
    let of =
        |i: u32| request(showing(&format!("{}@?", "a".repeat(i as usize)), &[(i, 56, 40)]), 20);
    let mut together = JoinSet::new();
    for i in 0..8 {
        let reply = reply(engine.clone(), of(i));
        together.spawn(async move { (i, reply.await.0) });
    }
    for (i, tokens) in together.join_all().await {
        let (again, summary) = reply(engine.clone(), of(i)).await;
        assert!(again == tokens && summary.cached_tokens > 35, "request {i}: {summary:?}");
        let mut cold = of(i);
        cold.state.bypasses_cache = true;
        assert!(reply(engine.clone(), cold).await.0 == tokens, "request {i}");
    }
}

#[tokio::test]
async fn a_step_that_fails_on_an_image_fails_no_other_request() {
    // The backend's passes are shorter than an image, and the engine does not know.
    let (sight, mut settings) = (Sight::Gemma, Settings::default());
    settings.physical_batch = 32.try_into().ok();
    let model = Model::load_with(&sight.model(), Kernels::Auto, settings).unwrap();
    let loaded = load(&sight.model(), &sight.projector(), Options::default()).unwrap();
    let backend = LlamaBackend::start(model.into(), None, loaded.fit, Batching::default()).await;
    let engine = Engine::with_backend(loaded, Arc::new(backend.unwrap()));

    let text = || request(Prompt::Text("Go on".into()), 1000);
    let expected = reply(engine.clone(), text()).await.0;
    let fail = async {
        for _ in 0..3 {
            let generation = engine.generate(request(showing("A @", &[(0, 8, 8)]), 1)).await;
            let error = generation.unwrap().events.next().await.unwrap().unwrap_err();
            assert!(error.to_string().contains("more rows than one pass"), "{error}");
        }
    };
    let ((beside, _), ()) = tokio::join!(reply(engine.clone(), text()), fail);
    assert!(beside == expected && reply(engine, text()).await.0 == expected);
}

#[tokio::test]
async fn a_hit_whose_last_block_ends_in_an_image_covers_all_of_it() {
    // The markers have 16 bytes, and 14. Gemma's image has 36 rows, and Qwen's 35.
    for (sight, before) in [(Sight::Gemma, 13), (Sight::Qwen, 14)] {
        let before = "a".repeat(before);
        let asking =
            |question| request(showing(&format!("{before}@{question}"), &[(0, 56, 40)]), 4);
        let (used, fresh) = (start(sight, |_| ()).await, start(sight, |_| ()).await);
        reply(used.clone(), asking("What?")).await;
        let (tokens, summary) = reply(used, asking("Say")).await;
        assert_eq!(summary.cached_tokens, 65);
        assert!(tokens == reply(fresh, asking("Say")).await.0, "{sight:?}");
    }
}

#[tokio::test]
async fn the_prefix_cache_knows_an_image_by_its_content() {
    let engine = start(Sight::Qwen, |_| ()).await;
    let cached = async |seed, text| {
        let request = request(showing(text, &[(seed, 56, 40)]), 1);
        reply(engine.clone(), request).await.1.cached_tokens
    };
    // The marker before the image is spelled in 16 bytes, and the image has 35 rows.
    assert_eq!(cached(0, "@What is it?").await, 0);
    assert_eq!(cached(1, "@What is it?").await, 16);
    assert_eq!(cached(0, "@Where is it?").await, 64);
}

#[test]
fn encoding_pauses_in_each_layer_and_can_be_stopped() {
    let model = Arc::new(Model::load(&Sight::Qwen.model(), Kernels::Auto).unwrap());
    let options = ProjectorOptions { threads: 1, step_rows: 512, min_rows: None, max_rows: None };
    let projector = Projector::load(&Sight::Qwen.projector(), &model, options).unwrap();
    let tiles = Tiles::cut(projector.into(), (32, 32), &[99; 32 * 32 * 3]).unwrap();
    let encode = |stop_at| {
        let mut pauses = 0;
        let encoded = tiles.encode(|| {
            pauses += 1;
            pauses != stop_at
        });
        (encoded.unwrap().map(|tiles| tiles[0].rows()), pauses)
    };
    assert_eq!(encode(2), (None, 2));
    assert!(matches!(encode(0), (Some(16), 3..)));
}

#[test]
fn a_projector_that_cannot_be_used_is_refused_at_the_start() {
    let model = Sight::Gemma.model();
    let refusal =
        |projector: &Path, options| load(&model, projector, options).err().unwrap().to_string();
    let named = |kind| Sight::Gemma.projector_with(|file| file.set("clip.projector_type", kind));
    let cut = Sight::Gemma.projector_with(|_| ());
    cut.as_file().set_len(10_000).unwrap();
    for (projector, cause) in [
        (&*model, "not a projector"),
        (cut.path(), "cut short"),
        (named("hunyuanvl").path(), "a hunyuanvl projector is not supported"),
        (named("periscope").path(), "periscope"),
    ] {
        let refusal = refusal(projector, Options::default());
        assert!(refusal.contains(cause), "{refusal}");
    }
    let mut options = Options::default();
    options.settings.physical_batch = 32.try_into().ok();
    assert!(refusal(&Sight::Gemma.projector(), options).contains("32 tokens are too few"));
}

#[tokio::test]
async fn a_failed_step_spares_requests_that_cannot_take_it_back() {
    let running_state = |kind| (Tiny::new(kind).path(), Prompt::Text("Go on".into()), 600);
    for (gguf, prompt, length) in [
        // Its 1,600 rows take several steps.
        (Sight::Qwen.model(), showing("A @", &[(0, 320, 320)]), 4),
        running_state(Kind::Recurrent),
        running_state(Kind::Hybrid),
    ] {
        let settings = Settings { physical_batch: 32.try_into().ok(), ..Settings::default() };
        let model = Model::load_with(&gguf, Kernels::Auto, settings).unwrap();
        let [qwen, gemma] = [Sight::Qwen, Sight::Gemma]
            .map(|sight| load(&sight.model(), &sight.projector(), Options::default()).unwrap());
        let fit = Fit { state_slots: 6, ..qwen.fit };
        let backend = LlamaBackend::start(model.into(), None, fit, Batching::default()).await;
        let backend = Arc::new(backend.unwrap());
        // Gemma's images fail, since they need a longer pass.
        let [engine, faulty] = [qwen, gemma].map(|it| Engine::with_backend(it, backend.clone()));

        let sound = request(prompt, length);
        let alone = reply(engine.clone(), sound.clone()).await.0;
        engine.clear_cache(CacheScope::default()).await.unwrap();
        let fail = async {
            for _ in 0..8 {
                let mut generation = faulty.generate(showing("@", &[(0, 8, 8)])).await.unwrap();
                let error = generation.text().await.unwrap_err();
                assert!(error.to_string().contains("more rows than one pass"), "{error}");
            }
        };
        let mut beside = engine.generate(sound).await.unwrap();
        // Until its image is encoded, and it has begun.
        let is_running = async || {
            engine.cache_status(CacheScope::default()).await.unwrap().running_sequences > 0
        };
        while !is_running().await && beside.events.as_ref().is_empty() {}
        fail.await;
        for token in &alone {
            assert!(beside.next().await.unwrap().unwrap() == *token, "{gguf:?}");
        }
    }
}
