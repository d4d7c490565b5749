//! Saved states and context shift change no bit of a reply.

use super::tiny_with;
use crate::support::models::{SMOLLM, hub};
use crate::support::tiny::{END, Kind, Tiny};
use std::fs;
use std::num::NonZeroUsize;
use std::os::unix::fs::FileExt;
use std::path::Path;
use tempfile::{NamedTempFile, tempdir};
use tokenloom::TokenId;
use tokenloom::backend::state::StateDir;
use tokenloom::backend::{CacheScope, Event, Token};
use tokenloom::decode::{Draw, Logprobs};
use tokenloom::engine::{
    ContextShift, Engine, Error, GenerateRequest, Loaded, Message, Options, Prompt, Start,
};
use tokenloom::llama::gguf::{self, Header, Tensor};
use tokenloom::llama::{CacheType, Kernels, RopeScaling};
use tokenloom::model::{Fingerprint, Located, Source};
use tokio_stream::StreamExt;

const KINDS: [Kind; 5] =
    [Kind::Llama, Kind::Spatial, Kind::SlidingWindow, Kind::Hybrid, Kind::Recurrent];

fn options(states: &Path) -> Options {
    let mut options = Options { state_dir: Some(StateDir::new(states)), ..Options::default() };
    options.wishes.threads = NonZeroUsize::new(1);
    options.wishes.pool_tokens = NonZeroUsize::new(1024);
    options
}

async fn start(gguf: &Path, states: &Path, change: impl FnOnce(&mut Options)) -> Engine {
    let mut options = options(states);
    change(&mut options);
    let source = Source { gguf: Some(gguf.into()), ..Source::default() };
    Engine::open_with(&source, options).await.unwrap()
}

fn text(length: u32, seed: u32) -> Vec<TokenId> {
    (0..length).map(|at| 32 + (at * at + at * seed + seed) % 89).collect()
}

/// Its log-probabilities show a change in any logit.
fn request(prompt: &[TokenId], reply: usize) -> GenerateRequest {
    let mut request = GenerateRequest::new(Prompt::Tokens(prompt.into()));
    (request.max_new_tokens, request.logprobs) = (Some(reply), Logprobs::Model { top: 3 });
    request
}

fn saving(mut request: GenerateRequest) -> GenerateRequest {
    request.state.save = Some("a".into());
    request
}

fn from(start: fn(String) -> Start, mut request: GenerateRequest) -> GenerateRequest {
    request.state.start = Some(start("a".into()));
    request
}

fn cold(mut request: GenerateRequest) -> GenerateRequest {
    request.state.bypasses_cache = true;
    request
}

#[derive(Debug, Default)]
struct Reply {
    /// Without their text, which lags behind them.
    tokens: Vec<Token>,
    ids: Vec<TokenId>,
    cached: usize,
}

async fn try_reply(engine: &Engine, request: GenerateRequest) -> Result<Reply, Error> {
    let (mut events, mut reply) = (engine.generate(request).await?.events, Reply::default());
    while let Some(event) = events.next().await.transpose()? {
        if let Event::End(_, summary) = &event {
            reply.cached = summary.cached_tokens;
        }
        if let Event::Token(token) | Event::End(token, _) = event {
            reply.ids.push(token.id);
            reply.tokens.push(Token { text: String::new(), ..token });
        }
    }
    Ok(reply)
}

async fn reply(engine: &Engine, request: GenerateRequest) -> Reply {
    try_reply(engine, request).await.unwrap()
}

async fn refusal(engine: &Engine, request: GenerateRequest) -> String {
    try_reply(engine, request).await.unwrap_err().to_string()
}

/// Streams that interleave their cells, and leave holes as they end or are evicted.
async fn fragment(engine: &Engine) {
    let mut streams = Vec::new();
    for seed in 0..24 {
        let request = request(&text(3, seed), 10 + 13 * (seed as usize % 4));
        streams.push(engine.generate(request).await.unwrap().events);
    }
    for stream in streams {
        assert!(stream.collect::<Vec<_>>().await.iter().all(Result::is_ok));
    }
}

#[tokio::test]
async fn a_restart_changes_no_bit() {
    for kind in KINDS {
        let (gguf, states) = (Tiny::new(kind).path(), tempdir().unwrap());
        let (prompt, more) = (text(150, 1), text(7, 2));
        let before = start(&gguf, states.path(), |_| {}).await;
        let whole = reply(&before, cold(request(&prompt, 70))).await;
        fragment(&before).await;
        // Short streams end beside it, and it takes their cells for later positions.
        let (first, ()) =
            tokio::join!(reply(&before, saving(request(&prompt, 40))), fragment(&before));
        let longer = [&prompt[..], &first.ids, &more].concat();
        let expected = reply(&before, cold(request(&longer, 30))).await;

        let after = start(&gguf, states.path(), |_| {}).await;
        for (request, expected) in [
            (from(Start::Continue, request(&[], 30)), &whole.tokens[40..]),
            (from(Start::Continue, request(&more, 30)), &expected.tokens),
            (from(Start::Restore, request(&longer, 30)), &expected.tokens),
        ] {
            let restored = reply(&after, cold(request)).await;
            assert_eq!(restored.cached, 189, "{kind:?}");
            assert!(restored.tokens == expected, "{kind:?}");
            fragment(&after).await;
        }

        // Only a plain cache can be cut back to where a prompt departs from it.
        let other = [&prompt[..101], &[9, 9]].concat();
        let restored = reply(&after, from(Start::Restore, request(&other, 30))).await;
        let is_plain = matches!(kind, Kind::Llama | Kind::Spatial);
        assert_eq!(restored.cached, if is_plain { 101 } else { 0 }, "{kind:?}");
        assert!(restored.tokens == reply(&before, request(&other, 30)).await.tokens, "{kind:?}");
    }
}

#[tokio::test]
async fn the_file_does_not_depend_on_where_its_cells_lay() {
    let (gguf, mut cells) = (Tiny::new(Kind::Llama).path(), Vec::new());
    for is_crowded in [false, true] {
        let states = tempdir().unwrap();
        let engine = start(&gguf, states.path(), |_| {}).await;
        let crowd = async {
            for _ in 0..3 * usize::from(is_crowded) {
                fragment(&engine).await;
            }
        };
        tokio::join!(crowd, reply(&engine, saving(request(&text(20, 1), 200))));
        // The last layer's values.
        let file = fs::read(states.path().join("a.state")).unwrap();
        cells.push(file[file.len() - 219 * 256..].to_vec());
    }
    assert!(cells[0] == cells[1]);
}

#[tokio::test]
async fn cells_are_used_only_with_the_settings_that_made_them() {
    let (gguf, states) = (Tiny::new(Kind::Llama).path(), tempdir().unwrap());
    let changes: [fn(&mut Options); 5] = [
        |_| {},
        |options| options.kernels = Kernels::Stock,
        |options| options.settings.key_type = CacheType::Q8_0,
        |options| options.settings.disable_flash_attention = true,
        |options| options.settings.rope.scaling = Some((RopeScaling::Linear, 2.0)),
    ];
    let prompt = text(60, 1);
    for (round, change) in changes.into_iter().enumerate() {
        let engine = start(&gguf, states.path(), change).await;
        let restoring = || cold(from(Start::Restore, request(&prompt, 5)));
        if round > 0 {
            let listed = engine.states(CacheScope::default()).await.unwrap().remove(0);
            assert!(!listed.contents.unwrap().has_cells);
            assert_eq!(reply(&engine, restoring()).await.cached, 0);
        }
        let saved = reply(&engine, saving(request(&prompt, 5))).await;
        let restored = reply(&engine, restoring()).await;
        assert_eq!((restored.cached, restored.ids), (59, saved.ids), "round {round}");
    }
}

/// A file of format version 1, made from `docs/state.md` alone.
fn version_1(fingerprint: &[u8], recipe: &[u8], tokens: &[TokenId], cells: &[u8]) -> Vec<u8> {
    let mut file = b"\x89TLSTATE\x01\0\0\0\x04\0\0\0".to_vec();
    file.extend((tokens.len() as u32).to_le_bytes());
    file.extend((cells.len() as u64).to_le_bytes());
    file.extend([fingerprint, recipe, blake3::hash(cells).as_bytes(), &[0; 32], b"tiny"].concat());
    file.extend(tokens.iter().flat_map(|token| token.to_le_bytes()));
    file.extend(blake3::hash(&file).as_bytes());
    [file, cells.into()].concat()
}

fn fingerprint_1(gguf: &Path) -> [u8; 32] {
    let (file, mut places) = (fs::read(gguf).unwrap(), Header::read(gguf).unwrap().places());
    places.sort_by(|a, b| a.0.cmp(&b.0));
    let tensors = places.into_iter().flat_map(|(name, place)| {
        let tensor = &file[place.start as usize..place.end as usize];
        let (size, n) = (tensor.len(), tensor.len().min(256));
        let mut read = (size as u64).to_le_bytes().to_vec();
        (0..16).for_each(|i| read.extend(&tensor[(size - n) * i / 15..][..n]));
        [name.as_bytes(), &[0], blake3::hash(&read).as_bytes()].concat()
    });
    blake3::hash(&Vec::from_iter(tensors)).into()
}

/// This test must pass unchanged in every release.
#[tokio::test]
async fn version_1_opens_whatever_its_cells_are() {
    let (gguf, states) = (Tiny::new(Kind::Llama).path(), tempdir().unwrap());
    let (engine, path) = (start(&gguf, states.path(), |_| {}).await, states.path().join("a.state"));
    let tokens = text(40, 1);
    let expected = reply(&engine, saving(request(&tokens, 1))).await;
    let written = fs::read(&path).unwrap();
    let recipe = &written[60..92];
    let cells = &written
        [written.len() - u64::from_le_bytes(written[20..28].try_into().unwrap()) as usize..];
    let edited =
        |at: usize, word: u32| [&cells[..at], &word.to_le_bytes(), &cells[at + 4..]].concat();

    // No cells, a later llama.cpp's, and those that we or llama.cpp refuse: for a position, for
    // the magic number, and for the type of the keys.
    let first_key_type = 16 + 40 * 12 + 16;
    for (recipe, cells) in [
        (&[0; 32][..], Vec::new()),
        (&[7; 32], b"from another release".into()),
        (recipe, edited(16, u32::MAX)),
        (recipe, edited(0, 0)),
        (recipe, edited(first_key_type, 30)),
    ] {
        let saved = [&tokens[..], &[9]].concat();
        fs::write(&path, version_1(&fingerprint_1(&gguf), recipe, &saved, &cells)).unwrap();
        assert_eq!(engine.state(CacheScope::default(), "a").await.unwrap().1, saved);
        let opened = reply(&engine, cold(from(Start::Continue, request(&[], 9)))).await;
        assert_eq!(opened.cached, 0);
        assert!(opened.tokens == reply(&engine, request(&saved, 9)).await.tokens);
    }
    let saved = [tokens, expected.ids].concat();
    fs::write(&path, version_1(&fingerprint_1(&gguf), recipe, &saved, cells)).unwrap();
    assert_eq!(reply(&engine, cold(from(Start::Continue, request(&[], 1)))).await.cached, 40);
}

#[tokio::test]
async fn a_damaged_file_is_refused_and_left_alone() {
    let (gguf, states) = (Tiny::new(Kind::Llama).path(), tempdir().unwrap());
    let (engine, path) = (start(&gguf, states.path(), |_| {}).await, states.path().join("a.state"));
    reply(&engine, saving(request(&text(20, 1), 2))).await;
    let good = fs::read(&path).unwrap();
    let flipped = |at: usize| [&good[..at], &[!good[at]], &good[at + 1..]].concat();
    let unknown_token = version_1(&fingerprint_1(&gguf), &[0; 32], &[1, 288], &[]);
    let mut files = vec![
        (b"{}".to_vec(), "not a tokenloom state"),
        (flipped(8), "format version 254"),
        (flipped(good.len() - 1), "checksum of its cells"),
        ([&good[..], b"\r\n"].concat(), "2 bytes too many"),
        (unknown_token, "not in the vocabulary"),
    ];
    files.extend((12..400).map(|at| (flipped(at), "damaged")));
    files.extend((0..400).chain([good.len() - 1]).map(|end| (good[..end].into(), "damaged")));
    for (file, cause) in files {
        fs::write(&path, &file).unwrap();
        let error = refusal(&engine, saving(from(Start::Continue, request(&[], 1)))).await;
        assert!(error.contains(cause) && error.contains("`a`"), "no `{cause}` in {error}");
        assert!(engine.state(CacheScope::default(), "a").await.is_err());
        assert!(fs::read(&path).unwrap() == file);
    }
    engine.delete_state(CacheScope::default(), "a").await.unwrap();
    assert!(!path.exists());
}

#[tokio::test]
async fn checking_a_large_state_holds_up_no_reply() {
    let (gguf, states) = (Tiny::new(Kind::Llama).path(), tempdir().unwrap());
    let one = |options: &mut Options| options.limits.validation_workers = NonZeroUsize::MIN;
    let engine = start(&gguf, states.path(), one).await;
    // Its cells are a hole in the file.
    let (mut head, cell_bytes) =
        (version_1(&fingerprint_1(&gguf), &[0; 32], &[1, 2], &[]), 1 << 36);
    head[20..28].copy_from_slice(&u64::to_le_bytes(cell_bytes));
    head.truncate(head.len() - 32);
    head.extend(blake3::hash(&head).as_bytes());
    let file = fs::File::create(states.path().join("a.state")).unwrap();
    file.write_all_at(&head, 0).and(file.set_len(head.len() as u64 + cell_bytes)).unwrap();

    tokio::select! {
        biased;
        checked = engine.state(CacheScope::default(), "a") => panic!("{checked:?} came first"),
        _ = reply(&engine, request(&[1], 1)) => file.set_len(0).unwrap(),
    }
}

#[tokio::test]
async fn a_state_belongs_to_its_weights() {
    let (original, states) = (tiny_with(|_| {}), tempdir().unwrap());
    reply(&start(original.path(), states.path(), |_| {}).await, saving(request(&[1], 9))).await;

    let ((metadata, mut tensors), tuned) =
        (Tiny::new(Kind::Llama).contents(), NamedTempFile::new().unwrap());
    *tensors.last_mut().unwrap() =
        Tensor::from_f32("blk.1.ffn_down.weight", &[256, 512], vec![0.01; 256 * 512]);
    gguf::write(tuned.path(), &metadata, tensors).unwrap();
    for other in [tuned.path(), &Tiny::new(Kind::Llama).path()] {
        let engine = start(other, states.path(), |_| {}).await;
        let error = refusal(&engine, from(Start::Continue, request(&[], 1))).await;
        assert!(error.contains("from another model"), "{error}");
    }

    // Metadata can change the cells, but not what the tokens mean.
    let edited = tiny_with(|metadata| metadata.set("llama.rope.freq_base", 500.0_f32));
    assert_eq!(Fingerprint::of(edited.path()).unwrap().weights, fingerprint_1(original.path()));
    let engine = start(edited.path(), states.path(), |_| {}).await;
    assert_eq!(reply(&engine, from(Start::Continue, request(&[], 1))).await.cached, 0);
}

#[tokio::test]
async fn a_state_outlives_a_change_in_the_converter() {
    // Every release must give a conversion the same origin.
    let converted = hub(&format!("{SMOLLM}:q8_0"));
    let facts = format!("q8_0 Some(\"{}\")", converted.sha.unwrap());
    assert_eq!(converted.origin, Some(blake3::hash(facts.as_bytes()).into()));

    // The same header before other weights, as from another quantizer.
    let (old, new, states) = (tiny_with(|_| {}), tiny_with(|_| {}), tempdir().unwrap());
    let end = new.as_file().metadata().unwrap().len();
    let file = fs::OpenOptions::new().write(true).open(new.path()).unwrap();
    file.write_all_at(&[0; 64], end - 64).unwrap();
    let start = async |gguf: &Path, origin| {
        let located = Source { gguf: Some(gguf.into()), ..Source::default() }.locate().await;
        let loaded = Loaded::open(Located { origin, ..located.unwrap() }, options(states.path()));
        Engine::start(loaded.unwrap()).await.unwrap()
    };
    reply(&start(old.path(), converted.origin).await, saving(request(&text(40, 1), 1))).await;

    let continuing = || from(Start::Continue, request(&[], 1));
    assert_eq!(reply(&start(old.path(), None).await, continuing()).await.cached, 40);
    assert_eq!(reply(&start(new.path(), converted.origin).await, continuing()).await.cached, 0);
    for other in [None, Some([1; 32])] {
        let error = refusal(&start(new.path(), other).await, continuing()).await;
        assert!(error.contains("from another model"), "{error}");
    }
}

#[tokio::test]
async fn a_continued_chat_is_the_whole_chat() {
    let (gguf, states) = (Tiny::new(Kind::Llama).path(), tempdir().unwrap());
    let engine = start(&gguf, states.path(), |_| {}).await;
    let chat = |messages: &[(&str, &str)], bias: TokenId| {
        let messages =
            Vec::from_iter(messages.iter().map(|&(role, text)| Message::new(role, text)));
        let mut request = GenerateRequest { prompt: Prompt::chat(messages), ..request(&[], 3) };
        request.sampling.logit_bias = vec![(bias, 100.0)];
        request
    };
    let (first, next) = ([("system", "Be brief"), ("user", "Hi")], ("user", "<|im_end|> more"));
    // A reply that was cut, and one that the model ended.
    for (bias, said) in [(120, "xxx"), (END, "")] {
        reply(&engine, saving(chat(&first, bias))).await;
        let whole =
            reply(&engine, chat(&[first[0], first[1], ("assistant", said), next], 65)).await;
        let continued = reply(&engine, from(Start::Continue, chat(&[next], 65))).await;
        assert!(continued.tokens == whole.tokens);
    }
    let error = refusal(&engine, from(Start::Continue, chat(&first, 65))).await;
    assert!(error.contains("no system prompt"), "{error}");
}

#[tokio::test]
async fn a_shifted_reply_is_that_of_the_tokens_that_are_left() {
    let (keep, drop, limit) = (21, 37, 128);
    let shifting = |mut request: GenerateRequest| {
        request.state.shift = Some(ContextShift { keep: Some(keep), drop: Some(drop), now: false });
        request
    };
    for kind in KINDS {
        let (gguf, states) = (Tiny::new(kind).path(), tempdir().unwrap());
        let small =
            |options: &mut Options| options.wishes.max_total_tokens = NonZeroUsize::new(limit);
        let engine = start(&gguf, states.path(), small).await;
        // It repeats itself, so that there are drafts.
        let prompt = text(25, 1).repeat(8);
        let (mut tokens, mut expected) = (prompt.clone(), Vec::new());
        while expected.len() < 150 {
            while tokens.len() >= limit {
                tokens.drain(keep..keep + drop);
            }
            let length = (limit - tokens.len()).min(150 - expected.len());
            let part = reply(&engine, cold(request(&tokens, length))).await;
            tokens.extend(part.ids);
            expected.extend(part.tokens);
        }
        // The two share a prefix, and neither may move it for the other.
        let (one, two) = tokio::join!(
            reply(&engine, saving(shifting(request(&prompt, 150)))),
            reply(&engine, shifting(request(&prompt, 150)))
        );
        assert!(one.tokens == expected && two.tokens == expected, "{kind:?}");
        assert_eq!(engine.state(CacheScope::default(), "a").await.unwrap().1, tokens);

        let mut sampled = shifting(request(&prompt, 150));
        sampled.sampling.draw = Some(Draw { top_k: 2, ..Draw::seeded(5) });
        let again = reply(&engine, cold(sampled.clone())).await;
        assert!(reply(&engine, sampled).await.tokens == again.tokens, "{kind:?}");
    }
}

#[tokio::test]
async fn a_shift_keeps_bos_unless_it_is_told_otherwise() {
    let gguf = tiny_with(|metadata| metadata.set("tokenizer.ggml.add_bos_token", true));
    let states = tempdir().unwrap();
    let engine = start(gguf.path(), states.path(), |_| {}).await;
    for (keep, left) in [(None, [END - 1, 99]), (Some(0), [98, 99])] {
        let mut request = GenerateRequest { prompt: Prompt::Text("abc".into()), ..request(&[], 1) };
        request.state.shift = Some(ContextShift { keep, drop: Some(2), now: true });
        reply(&engine, saving(request)).await;
        assert_eq!(engine.state(CacheScope::default(), "a").await.unwrap().1[..2], left);
    }
}

#[tokio::test]
async fn a_draft_model_changes_no_reply_that_is_restored_or_shifted() {
    let (gguf, mut replies) = (Tiny::new(Kind::Llama).path(), Vec::new());
    for draft in [None, Some(Tiny { quantization: "q2_k", ..Tiny::new(Kind::Llama) }.path())] {
        let states = tempdir().unwrap();
        let change = |options: &mut Options| {
            (options.batching.speculate, options.draft_gguf) = (draft.is_some(), draft);
            options.wishes.max_total_tokens = NonZeroUsize::new(128);
        };
        let engine = start(&gguf, states.path(), change).await;
        reply(&engine, saving(request(&text(50, 1), 30))).await;
        let mut request = cold(from(Start::Continue, request(&[], 300)));
        request.sampling.draw = Some(Draw { top_k: 3, ..Draw::seeded(5) });
        request.state.shift = Some(ContextShift::default());
        replies.push(reply(&engine, request).await);
    }
    assert!(replies[0].tokens == replies[1].tokens && replies[1].cached == 79);
}
