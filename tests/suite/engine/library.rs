//! Whole replies without `async`, and sequences that are driven step by step.

use crate::support::tiny::{END, Kind, Tiny, VOCABULARY};
use std::num::NonZeroUsize;
use std::thread;
use tokenloom::backend::FinishReason;
use tokenloom::blocking::Engine;
use tokenloom::decode::{Draw, GrammarSource, Mirostat, MirostatVersion, Penalties, Sampling};
use tokenloom::engine::{Options, Part, Section, SequenceError};
use tokenloom::model::Source;
use tokenloom::{GenerateRequest, Prompt, TokenId};

fn engine(kind: Kind, total: usize) -> Engine {
    let mut options = Options::default();
    options.wishes.threads = NonZeroUsize::new(1);
    options.wishes.max_total_tokens = NonZeroUsize::new(total);
    Engine::open_with(&Source { gguf: Some(Tiny::new(kind).path()), ..Source::default() }, options)
        .unwrap()
}

fn ids(text: &str) -> Vec<TokenId> {
    text.bytes().map(TokenId::from).collect()
}

#[test]
fn a_reply_streams_to_its_end_from_any_thread() {
    let engine = engine(Kind::Llama, 80);
    let mut reply = engine.generate(Prompt::user("Hi")).unwrap();
    assert!(reply.summary().is_none());
    let text: String = reply.by_ref().map(|token| token.unwrap().text).collect();
    let summary = *reply.summary().unwrap();
    assert_eq!(summary.finish_reason, FinishReason::Length);
    assert_eq!(summary.prompt_tokens + summary.generated_tokens, 80);
    assert!(reply.next().is_none() && !summary.sampling.is_zero());

    let mut again = engine.generate(Prompt::user("Hi")).unwrap();
    drop(engine);
    assert_eq!(thread::spawn(move || again.text().unwrap()).join().unwrap(), text);
}

#[test]
fn a_blocking_reply_can_be_parsed() {
    let grammar = Some(GrammarSource::Regex("yes".into()));
    let request = GenerateRequest { grammar, ..Prompt::user("Hi").into() };
    let mut reply = engine(Kind::Llama, 80).generate(request).unwrap();
    let tokens = Vec::from_iter(reply.by_ref().map(Result::unwrap));
    let answer = Part { section: Section::Answer, text: "yes".into() };
    assert_eq!(reply.parser.parse(&tokens, true), [answer]);
}

#[test]
fn a_missing_model_is_named() {
    let error = Engine::open("no/such/model.gguf").err().unwrap().to_string();
    assert!(error.contains("cannot use no/such/model.gguf"), "{error}");
}

#[test]
fn a_sequence_says_what_the_engine_does() {
    let mirostat = Some(Mirostat::new(MirostatVersion::Two));
    let sampling = Sampling {
        draw: Some(Draw { mirostat, ..Draw::seeded(7) }),
        penalties: Penalties { frequency: 0.5, ..Penalties::default() },
        logit_bias: vec![(END, -100.0)],
    };
    // More than one pass.
    let prompt = ids(&"warp and weft, ".repeat(40));
    for kind in [Kind::Llama, Kind::SlidingWindow, Kind::Hybrid, Kind::Recurrent] {
        let engine = engine(kind, 630);
        let request = GenerateRequest::new(Prompt::Tokens(prompt.clone()));
        let reply = engine.generate(GenerateRequest { sampling: sampling.clone(), ..request });
        let expected = Vec::from_iter(reply.unwrap().map(|token| token.unwrap().id));

        let mut sequence = engine.sequence().unwrap();
        sequence.configure(sampling.clone(), None).unwrap();
        for cut in [600, 7] {
            for part in prompt.chunks(cut) {
                sequence.feed(part).unwrap();
                assert_eq!(sequence.logits().unwrap().len(), VOCABULARY);
            }
            let reply = Vec::from_iter((0..30).map(|_| sequence.sample().unwrap()));
            assert_eq!(reply, expected, "{kind:?}");
            sequence.clear();
        }
    }
}

#[test]
fn the_caller_can_steer_within_a_grammar() {
    let mut sequence = engine(Kind::Llama, 64).sequence().unwrap();
    let grammar = GrammarSource::Regex("(yes|no)!".into());
    sequence.configure(Sampling::default(), Some(grammar)).unwrap();
    sequence.feed(&ids("?")).unwrap();
    let refusal = sequence.accept(b'x'.into()).unwrap_err();
    assert_eq!(refusal.to_string(), "the grammar does not allow token 120 here");
    assert!(sequence.accept(END).is_err());
    sequence.accept(b'n'.into()).unwrap();
    sequence.sample().unwrap();
    sequence.accept(b'!'.into()).unwrap();
    assert!(sequence.accept(b'!'.into()).is_err());
    assert_eq!(sequence.sample().unwrap(), END);

    sequence.feed(&ids("?")).unwrap();
    sequence.logits().unwrap()[usize::from(b'y')] = 1e3;
    (0..4).for_each(|_| drop(sequence.sample()));
    sequence.accept(END).unwrap();
    assert_eq!(sequence.tokens(), [ids("?no!"), vec![END], ids("?yes!"), vec![END]].concat());
}

#[test]
fn misuse_is_an_error_that_changes_nothing() {
    let mut sequence = engine(Kind::Recurrent, 4).sequence().unwrap();
    assert!(matches!(sequence.logits(), Err(SequenceError::Empty)));
    assert!(matches!(sequence.sample(), Err(SequenceError::Empty)));
    sequence.clear();
    sequence.feed(&[]).unwrap();
    for unknown in [VOCABULARY as TokenId, TokenId::MAX] {
        assert!(matches!(sequence.feed(&[1, unknown]), Err(SequenceError::Invalid(_))));
        assert!(matches!(sequence.accept(unknown), Err(SequenceError::Invalid(_))));
        let sampling = Sampling { logit_bias: vec![(unknown, 1.0)], ..Sampling::default() };
        assert!(sequence.configure(sampling, None).is_err());
    }
    let draw = Some(Draw { temperature: f32::NAN, ..Draw::seeded(0) });
    assert!(sequence.configure(Sampling { draw, ..Sampling::default() }, None).is_err());
    assert!(
        sequence.configure(Sampling::default(), Some(GrammarSource::Regex("(".into()))).is_err()
    );
    assert!(matches!(sequence.feed(&[1; 5]), Err(SequenceError::Full(4))));

    sequence.accept(1).unwrap();
    sequence.logits().unwrap().fill(f32::NAN);
    assert!(matches!(sequence.sample(), Err(SequenceError::Choice(_))));
    sequence.feed(&[2, 3, 4]).unwrap();
    assert!(matches!(sequence.sample(), Err(SequenceError::Full(4))));
    assert!(matches!(sequence.accept(5), Err(SequenceError::Full(4))));
    assert!(sequence.logits().unwrap().iter().all(|logit| logit.is_finite()));
    assert_eq!(sequence.tokens(), [1, 2, 3, 4]);
}
