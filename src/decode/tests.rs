use super::distribution::Distribution;
use super::*;
use crate::TokenId;
use crate::kernels::Isa;
use crate::llama::reference::StockSampler;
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

const VERSIONS: [MirostatVersion; 2] = [MirostatVersion::One, MirostatVersion::Two];

fn dynamic(temperature: f32, range: f32, exponent: f32) -> Draw {
    Draw { temperature, dynamic: Some(DynamicTemperature { range, exponent }), ..Draw::seeded(0) }
}

fn every_draw() -> impl Iterator<Item = Draw> {
    let mirostat = |version| Some(Mirostat { tau: 2.5, ..Mirostat::new(version) });
    let steered = VERSIONS.into_iter().flat_map(move |version| {
        [1.0, 0.3].map(|typical_p| Draw {
            mirostat: mirostat(version),
            typical_p,
            ..Draw::seeded(0)
        })
    });
    let more = [Draw { tfs_z: 0.9, ..Draw::seeded(0) }, dynamic(1.0, 0.8, 2.0)];
    filters().into_iter().chain(more).chain(steered)
}

/// The tokens that a draw may give, by id, with their log-probabilities.
fn kept(draw: Draw, logits: &[f32]) -> Vec<(TokenId, f32)> {
    let top = choose(&drawn(draw), Logprobs::Filtered { top: logits.len() }, &[0], logits).top;
    let mut kept = Vec::from_iter(top.iter().map(|scored| (scored.id, scored.logprob)));
    kept.sort_by_key(|&(id, _)| id);
    kept
}

/// Like a language model's: Zipf's law with some noise, in a random order.
fn zipfian(count: usize, slope: f32, seed: u64) -> Vec<f32> {
    let random = &mut ChaCha8Rng::seed_from_u64(seed);
    let logit = |rank| 0.5 * random.random::<f32>() - slope * (rank as f32).ln();
    let mut logits = Vec::from_iter((1..=count).map(logit));
    rand::seq::SliceRandom::shuffle(&mut logits[..], random);
    logits
}

#[test]
fn temperatures_and_filters_agree_with_llama_cpp() {
    let others = [dynamic(1.0, 0.5, 1.0), dynamic(0.7, 1.0, 0.5), dynamic(1.5, 1.0, 3.0)];
    for (seed, draw) in (0..).zip(filters().into_iter().chain(others).cycle().take(27)) {
        let logits = zipfian(1003, 1.1 + seed as f32 / 20.0, seed);
        let (range, exponent) = draw.dynamic.map_or((0.0, 1.0), |d| (d.range, d.exponent));
        let chain = [
            StockSampler::temperature(draw.temperature, range, exponent),
            StockSampler::top_k(draw.top_k as i32),
            StockSampler::top_p(draw.top_p, 1),
            StockSampler::min_p(draw.min_p, 1),
            StockSampler::typical(draw.typical_p, 1),
        ];
        let all = Vec::from_iter((0..).zip(logits.clone()));
        let theirs = chain.into_iter().fold(all, |left, mut stock| stock.apply(left).kept);
        let total = theirs.iter().map(|&(_, logit)| f64::from(logit).exp()).sum::<f64>().ln();
        let ours = kept(draw, &logits);
        assert_eq!(ours.len(), theirs.len(), "{draw:?}");
        for ((id, logprob), (their_id, logit)) in ours.into_iter().zip(theirs) {
            assert!(id == their_id && (logprob - logit + total as f32).abs() < 2e-3, "{draw:?}");
        }
    }
}

#[test]
fn mirostat_keeps_step_with_llama_cpp() {
    let stock =
        [StockSampler::mirostat_1(2000, 1, 3.0, 0.2, 100), StockSampler::mirostat_2(1, 3.0, 0.2)];
    for (version, mut stock) in VERSIONS.into_iter().zip(stock) {
        let mirostat = Mirostat { version, tau: 3.0, eta: 0.2 };
        let mut bound = mirostat.first_bound();
        for step in 0..200 {
            let logits = zipfian(2000, 1.1 + (step % 7) as f32 / 10.0, step);
            let theirs = stock.apply((0..).zip(logits.clone()));
            let mut ours = Distribution::new(Isa::best(), &logits, 1.0).unwrap();
            mirostat.narrow(&mut ours, bound);
            let mut kept = ours.best(logits.len());
            kept.sort_unstable();
            assert!(
                kept.iter().eq(theirs.kept.iter().map(|(id, _)| id)),
                "{version:?}, step {step}"
            );
            bound = mirostat.next_bound(bound, ours.logprob(theirs.drawn.unwrap()));
        }
    }
}

#[test]
fn mirostat_reaches_its_target() {
    for (version, tau) in VERSIONS.into_iter().flat_map(|version| [(version, 2.0), (version, 5.0)])
    {
        let mirostat = Some(Mirostat { tau, ..Mirostat::new(version) });
        let sampling = drawn(Draw { mirostat, ..Draw::seeded(1) });
        let mut sampler = Sampler::new(sampling, Logprobs::Filtered { top: 0 }, None, &[0]);
        let nats = |step| -sampler.choose(&mut zipfian(1000, 1.1, step)).unwrap().logprob.unwrap();
        let bits = (0..1000).map(nats).sum::<f32>() / 1000.0 / 2f32.ln();
        assert!((bits - tau).abs() < 0.05, "{version:?}: {bits} for {tau}");
    }
}

/// llama.cpp has dropped this sampler. The first three counts are those that its tests expected.
#[test]
fn tail_free_cuts_where_the_curve_has_bent() {
    let count = |logits: &[f32], tfs_z| kept(Draw { tfs_z, ..Draw::seeded(0) }, logits).len();
    let line = [0.1, 0.15, 0.2, 0.25, 0.3].map(f32::ln);
    assert_eq!([0.25, 0.75, 0.99].map(|z| count(&line, z)), [1, 2, 2]);

    for (seed, z) in (0..).zip([0.5, 0.9, 0.95, 0.99]) {
        let logits = zipfian(20_000, 1.6, seed);
        let mut sorted = Vec::from_iter(logits.iter().map(|&logit| f64::from(logit).exp()));
        sorted.sort_by(|a, b| b.total_cmp(a));
        let bends = Vec::from_iter(sorted.windows(3).map(|p| (p[0] - 2.0 * p[1] + p[2]).abs()));
        let most = f64::from(z) * bends.iter().sum::<f64>();
        let expected = (1..).find(|&last| bends[..=last].iter().sum::<f64>() > most).unwrap();
        assert_eq!(count(&logits, z), expected, "{z}");
    }
}

#[test]
fn the_penalties_window_agrees_with_llama_cpp() {
    let random = &mut ChaCha8Rng::seed_from_u64(0);
    for window in [0, 1, 7, 64] {
        let (repetition, frequency, presence) = (1.3, 0.4, 0.7);
        let penalties = Penalties { repetition, frequency, presence, ..Penalties::default() };
        let penalties = Penalties { window: Some(window), ..penalties };
        let mut ours = penalties::History::new(penalties, &[]).unwrap();
        let mut stock = StockSampler::penalties(12, window as i32, repetition, frequency, presence);
        for _ in 0..100 {
            let mut logits = [(); 12].map(|()| random.random_range(-3.0..3.0));
            let theirs = stock.apply((0..).zip(logits)).kept;
            ours.penalize(&mut logits);
            assert!(
                logits.iter().zip(theirs).all(|(ours, (_, theirs))| (ours - theirs).abs() < 1e-5)
            );
            let token = random.random_range(0..12);
            ours.push(token);
            stock.accept(token);
        }
    }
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
    for draw in every_draw() {
        let mut counts = vec![0.0; logits.len()];
        for seed in 0..DRAWS {
            let choice = choose(&drawn(Draw { seed, ..draw }), Logprobs::None, &[0], &logits);
            counts[choice.token as usize] += 1.0;
        }
        for (token, logprob) in kept(draw, &logits) {
            let count = std::mem::take(&mut counts[token as usize]);
            let mean = f64::from(logprob).exp() * DRAWS as f64;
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
    let halved = Penalties { repetition: 2.0, ..off };
    assert_eq!(changed(Penalties { window: Some(3), ..halved }), [-4.0, 2.0, 2.0, 4.0]);
    assert_eq!(changed(Penalties { spared: Some(1), ..halved }), [-8.0, 4.0, 2.0, 4.0]);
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
    for (row, draw) in rows.iter().flat_map(|row| every_draw().map(move |draw| (row, draw))) {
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
