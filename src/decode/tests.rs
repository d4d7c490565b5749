use super::*;
use crate::TokenId;
use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};

fn choose(sampling: &Sampling, logprobs: Logprobs, prompt: &[TokenId], logits: &[f32]) -> Choice {
    let mut sampler = Sampler::new(sampling.clone(), logprobs, None, prompt);
    sampler.choose(&mut logits.to_vec()).unwrap()
}

fn drawn(draw: Draw) -> Sampling {
    Sampling { draw: Some(draw), ..Sampling::default() }
}

fn logits(count: usize, spread: f32) -> Vec<f32> {
    let random = &mut ChaCha8Rng::seed_from_u64(count as u64);
    (0..count).map(|_| spread * random.random::<f32>().powi(8)).collect()
}

/// The tokens that survive and their probabilities, likeliest first, found by sorting.
fn by_sorting(logits: &[f32], draw: Draw) -> Vec<(TokenId, f64)> {
    fn normalize(tokens: &mut [(TokenId, f64)]) {
        let total: f64 = tokens.iter().map(|(_, p)| p).sum();
        tokens.iter_mut().for_each(|(_, p)| *p /= total);
    }
    fn keep_mass(tokens: &mut Vec<(TokenId, f64)>, mass: f32) {
        let mut before = 0.0;
        tokens.retain(|(_, p)| (before < f64::from(mass), before += p).0);
        tokens.sort_by(|a, b| b.1.total_cmp(&a.1));
        normalize(tokens);
    }
    let weights = logits.iter().map(|&logit| f64::from(logit / draw.temperature).exp());
    let mut tokens: Vec<_> = (0..).zip(weights).collect();
    tokens.sort_by(|a, b| b.1.total_cmp(&a.1));
    tokens.truncate(if draw.top_k > 0 { draw.top_k } else { usize::MAX });
    normalize(&mut tokens);
    keep_mass(&mut tokens, draw.top_p);
    let least = tokens[0].1 * f64::from(draw.min_p);
    tokens.retain(|&(_, p)| p >= least);
    normalize(&mut tokens);
    let entropy: f64 = tokens.iter().map(|(_, p)| -p * p.ln()).sum();
    tokens.sort_by(|a, b| (a.1.ln() + entropy).abs().total_cmp(&(b.1.ln() + entropy).abs()));
    keep_mass(&mut tokens, draw.typical_p);
    tokens
}

fn filters() -> [Draw; 6] {
    let plain = Draw::seeded(0);
    [
        plain,
        Draw { temperature: 0.6, top_k: 7, ..plain },
        Draw { temperature: 1.5, top_p: 0.8, ..plain },
        Draw { min_p: 0.05, ..plain },
        Draw { typical_p: 0.6, ..plain },
        Draw { temperature: 2.0, top_k: 40, top_p: 0.9, min_p: 0.01, typical_p: 0.9, ..plain },
    ]
}

#[test]
fn filters_keep_what_sorting_would() {
    for (logits, draw) in
        [logits(1003, 12.0), logits(61, 6.0)].iter().flat_map(|l| filters().map(|d| (l, d)))
    {
        let kept = choose(&drawn(draw), Logprobs::Filtered { top: logits.len() }, &[0], logits).top;
        let expected = by_sorting(logits, draw);
        assert_eq!(kept.len(), expected.len(), "{draw:?}");
        for (kept, (_, probability)) in kept.iter().zip(expected) {
            assert!((f64::from(kept.logprob) - probability.ln()).abs() < 1e-4, "{draw:?}");
        }
    }
}

#[test]
fn draws_follow_the_probabilities() {
    const DRAWS: u64 = 10_000;
    let logits = logits(61, 6.0);
    for draw in filters() {
        let mut counts = vec![0.0; logits.len()];
        for seed in 0..DRAWS {
            let choice = choose(&drawn(Draw { seed, ..draw }), Logprobs::None, &[0], &logits);
            counts[choice.token as usize] += 1.0;
        }
        for (token, probability) in by_sorting(&logits, draw) {
            let (count, mean) =
                (std::mem::take(&mut counts[token as usize]), probability * DRAWS as f64);
            assert!((count - mean).abs() < 4.5 * mean.sqrt() + 1.0, "{draw:?}: token {token}");
        }
        assert!(counts.iter().all(|&count| count == 0.0), "{draw:?} drew a filtered token");
    }
}

#[test]
fn every_bit_of_the_seed_counts() {
    let reply = |seed| {
        let mut sampler = Sampler::new(drawn(Draw::seeded(seed)), Logprobs::None, None, &[0]);
        [(); 8].map(|()| sampler.choose(&mut [0.0; 100]).unwrap().token)
    };
    assert_eq!(reply(u64::from(u32::MAX)), reply(u64::from(u32::MAX)));
    assert!((0..64).all(|bit| reply(1 << bit) != reply(0)));
}

#[test]
fn the_model_s_own_logprobs_ignore_the_chain() {
    let sampling =
        Sampling { logit_bias: vec![(0, 9.0)], ..drawn(Draw { top_k: 1, ..Draw::seeded(0) }) };
    let logits = [0.25f32.ln(), 0.75f32.ln()];
    let own = choose(&sampling, Logprobs::Model { top: 1 }, &[0], &logits);
    assert_eq!((own.token, own.top[0].id), (0, 1));
    assert!((own.logprob.unwrap() - logits[0]).abs() < 1e-6);
    assert_eq!(choose(&sampling, Logprobs::Filtered { top: 0 }, &[0], &logits).logprob, Some(0.0));
}

#[test]
fn penalties_follow_their_formulas() {
    let changed = |penalties| {
        let sampling = Sampling { penalties, ..Sampling::default() };
        let mut sampler = Sampler::new(sampling, Logprobs::None, None, &[0, 1]);
        for _ in 0..2 {
            assert_eq!(sampler.choose(&mut [0.0, 0.0, 50.0, 0.0]).unwrap().token, 2);
        }
        let mut logits = [-4.0, 4.0, 4.0, 4.0];
        sampler.choose(&mut logits).unwrap();
        logits
    };
    let off = Penalties::default();
    assert_eq!(changed(Penalties { repetition: 2.0, ..off }), [-8.0, 2.0, 2.0, 4.0]);
    assert_eq!(changed(Penalties { share: 1.0, ..off }), [-4.25, 3.75, 3.5, 4.0]);
    assert_eq!(changed(Penalties { frequency: 1.0, ..off }), [-4.0, 4.0, 2.0, 4.0]);
    assert_eq!(changed(Penalties { presence: 1.0, ..off }), [-4.0, 4.0, 3.0, 4.0]);
}

#[test]
fn no_logits_and_no_temperature_make_it_panic() {
    let rows = [
        [f32::NAN; 2],
        [f32::NEG_INFINITY; 2],
        [f32::INFINITY, 0.0],
        [f32::NAN, 1.0],
        [f32::MAX, f32::MIN],
    ];
    for (row, draw) in rows.iter().flat_map(|row| filters().map(|draw| (row, draw))) {
        for temperature in [1e-45, 1.0, f32::MAX] {
            let sampling = drawn(Draw { temperature, ..draw });
            let mut sampler = Sampler::new(sampling, Logprobs::Filtered { top: 2 }, None, &[0]);
            match sampler.choose(&mut row.clone()) {
                Ok(choice) => assert!(row[choice.token as usize].is_finite()),
                Err(error) => assert!(!row[1].is_finite() || row[0].is_infinite(), "{error}"),
            }
        }
    }
}
