use super::*;
use half::f16;
use rand::rngs::ChaCha8Rng;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};
use std::array::from_fn;
use std::cell::RefCell;

const SCALE: f32 = 0.2;
/// Two sequences, whose first tokens are the same.
const LENGTH: usize = 200;
const SHARED: usize = 80;
const PRECISIONS: [Precision; 2] = [Precision::Shorts, Precision::Bytes];

/// A sequence and a position.
type Place = (usize, usize);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Lean {
    Alibi,
    Buckets,
}

#[derive(Clone, Copy, Debug)]
struct Form {
    shape: Shape,
    precisions: [Precision; 2],
    length: usize,
    window: usize,
    /// Whether a token sees the later ones too, within its window.
    looks_ahead: bool,
    /// Whether a value is the start of its key.
    is_latent: bool,
    cap: Option<f32>,
    lean: Option<Lean>,
    has_sinks: bool,
}

impl Form {
    fn new(heads: usize, kv_heads: usize, key_size: usize, value_size: usize) -> Form {
        Form {
            shape: Shape { heads, kv_heads, key_size, value_size },
            precisions: [Precision::Shorts; 2],
            length: LENGTH,
            window: usize::MAX / 2,
            looks_ahead: false,
            is_latent: false,
            cap: None,
            lean: None,
            has_sinks: false,
        }
    }

    fn token(&self, (sequence, position): Place) -> usize {
        if position < SHARED { position } else { sequence * self.length + position }
    }

    fn seen(&self, (sequence, position): Place) -> impl Iterator<Item = Place> {
        let end = self.length.min(position + if self.looks_ahead { self.window } else { 1 });
        ((position + 1).saturating_sub(self.window)..end).map(move |seen| (sequence, seen))
    }

    /// As the paper on ALiBi has them, with 8 for the least.
    fn slopes(heads: usize) -> Vec<f64> {
        let even = 1 << heads.ilog2();
        let all = |count| (1..=count).map(move |i| (-8.0 * f64::from(i) / f64::from(count)).exp2());
        all(even).chain(all(2 * even).step_by(2)).take(heads).collect()
    }
}

fn bucket(position: usize, seen: usize) -> u8 {
    (position.abs_diff(seen).isqrt() + 100 * usize::from(seen > position)) as u8
}

fn bucket_bias(head: usize, bucket: usize) -> f32 {
    ((bucket * 7 + head * 3) % 11) as f32 / 2.0
}

fn sink(head: usize) -> f32 {
    [4.3, -2.0, f32::NEG_INFINITY, 9.0][head % 4]
}

struct Text {
    form: Form,
    /// Queries, keys and values, by [`Form::token`] and head.
    vectors: [Vec<Vec<Vec<f32>>>; 3],
}

impl Text {
    fn new(form: Form, mut element: impl FnMut() -> f32) -> Text {
        let Shape { heads, kv_heads, key_size, value_size } = form.shape;
        let kinds = [(heads, key_size), (kv_heads, key_size), (kv_heads, value_size)];
        let mut vectors = kinds.map(|(heads, size)| {
            let mut head = |_| (0..size).map(|_| f16::from_f32(element()).to_f32()).collect();
            Vec::from_iter((0..2 * form.length).map(|_| (0..heads).map(&mut head).collect()))
        });
        if form.is_latent {
            vectors[2] = vectors[1].clone();
        }
        Text { form, vectors }
    }

    fn random(form: Form) -> Text {
        let mut random = ChaCha8Rng::seed_from_u64(1);
        // With a few outliers, as real models have.
        Text::new(form, || {
            random.random_range(-1.0..1.0) * if random.random_bool(0.02) { 8.0 } else { 1.0 }
        })
    }

    fn exact(&self, place: Place, head: usize) -> Vec<f64> {
        let Text { form, vectors } = self;
        let part = |kind: usize, place, head: usize| {
            vectors[kind][form.token(place)][head].iter().map(|&x| f64::from(x))
        };
        let (kv_head, slope) = (head / form.shape.group(), Form::slopes(form.shape.heads)[head]);
        let weight = |seen: Place| {
            let pairs = part(0, place, head).zip(part(1, seen, kv_head));
            let score = pairs.map(|(q, k)| q * k * f64::from(SCALE)).sum::<f64>();
            let score = form.cap.map(f64::from).map_or(score, |cap| cap * (score / cap).tanh());
            match form.lean {
                None => score,
                Some(Lean::Alibi) => score - slope * place.1.abs_diff(seen.1) as f64,
                Some(Lean::Buckets) => {
                    score + f64::from(bucket_bias(head, bucket(place.1, seen.1).into()))
                }
            }
        };
        let sink = form.has_sinks.then(|| sink(head).into());
        let scores: Vec<f64> = form.seen(place).map(weight).chain(sink).collect();
        let peak = scores.iter().copied().fold(f64::MIN, f64::max);
        let total: f64 = scores.iter().map(|score| (score - peak).exp()).sum();
        let mut out = vec![0.0; form.shape.value_size];
        for (seen, score) in form.seen(place).zip(scores) {
            let terms = part(2, seen, kv_head).map(|value| value * (score - peak).exp() / total);
            out.iter_mut().zip(terms).for_each(|(sum, term)| *sum += term);
        }
        out
    }

    /// The keys or the values, each token's in its cell.
    fn pool(&self, isa: Isa, side: usize, cells: &[usize]) -> (Format, Vec<u8>) {
        let tokens = &self.vectors[1 + side];
        let format = Format { precision: self.form.precisions[side], size: tokens[0][0].len() };
        let mut pool = vec![0x7F; self.form.shape.kv_heads * cells.len() * format.bytes()];
        for (heads, &cell) in tokens.iter().zip(cells) {
            let outs = pool.chunks_mut(format.bytes()).skip(cell).step_by(cells.len());
            encode(isa, format.precision, heads.iter().map(Vec::as_slice).zip(outs));
        }
        (format, pool)
    }

    /// Runs `steps` over a pool whose cells are in random order. Returns the result for each token
    /// and head, and the last step's plan.
    fn run(&self, isa: Isa, steps: &[Vec<Place>], threads: usize) -> (Vec<Vec<f32>>, Plan) {
        let form @ Form { shape, .. } = self.form;
        // Not a whole number of vectors, and the pool's last cell is in use.
        let count = 2 * form.length + 101;
        let mut cells = Vec::from_iter((0..count).rev());
        cells[1..].shuffle(&mut ChaCha8Rng::seed_from_u64(steps.len() as u64));
        let pools = [0, 1].map(|side| self.pool(isa, side, &cells));
        let [keys, values] =
            pools.each_ref().map(|(format, bytes)| Pool { format: *format, bytes });
        let sinks = Vec::from_iter((0..shape.heads).map(sink));
        let table = Vec::from_iter((0..shape.heads).map(|head| from_fn(|i| bucket_bias(head, i))));

        let mut results = vec![vec![f32::NAN; shape.value_size]; 2 * form.length * shape.heads];
        let parts =
            Vec::from_iter(results.iter_mut().map(|part| RefCell::new(Some(&mut part[..]))));
        let (mut history, mut work, mut plan) = <(History, Workspace, Plan)>::default();
        for rows in steps {
            let has_distances = form.lean == Some(Lean::Alibi);
            let mut mask = vec![f16::NEG_INFINITY; rows.len() * count];
            let mut buckets = vec![0; mask.len()];
            for (row, &place) in rows.iter().enumerate() {
                for seen in form.seen(place) {
                    let at = row * count + cells[form.token(seen)];
                    let distance = usize::from(has_distances) * place.1.abs_diff(seen.1);
                    (mask[at], buckets[at]) =
                        (f16::from_f32(-(distance as f32)), bucket(place.1, seen.1).into());
                }
            }
            let token = |row: usize| form.token(rows[row]);
            let written: Vec<i64> = (0..rows.len()).map(|row| cells[token(row)] as i64).collect();
            written.iter().for_each(|&cell| history.record(cell as usize));
            let positions: Vec<i32> = rows.iter().map(|&(_, position)| position as i32).collect();
            let mask = Mask {
                rows: rows.len(),
                cells: count,
                capacity: count,
                values: MaskValues::Halves(&mask),
                has_distances,
                history: &history,
                written: &written,
                positions: &positions,
            };
            plan = Plan::new(isa, shape, &mask, threads);

            let bias = form.lean.map(|lean| match lean {
                Lean::Alibi => Bias::Distance(8.0),
                Lean::Buckets => Bias::Buckets { buckets: &buckets, cells: count, table: &table },
            });
            let sinks = form.has_sinks.then_some(&sinks[..]);
            let scoring = Scoring { scale: SCALE, cap: form.cap, bias, sinks };
            let attention = Attention { shape, scoring, keys, values };
            let query = |row, head: usize| &self.vectors[0][token(row)][head][..];
            let out =
                |row, head: usize| parts[token(row) * shape.heads + head].take().expect("once");
            for task in (0..plan.tasks()).rev() {
                attention.run(isa, (&plan, task), &mut work, query, out);
            }
            (0..plan.merges())
                .for_each(|merge| attention.merge(isa, (&plan, merge), &mut work, out));
        }
        drop(parts);
        let computed = steps.iter().flatten().map(|&place| form.token(place));
        let mut ordered = vec![Vec::new(); 2 * form.length];
        computed.for_each(|at| ordered[at] = results[at * shape.heads..][..shape.heads].concat());
        (ordered, plan)
    }

    /// The greatest error, as a share of the greatest value.
    fn worst_error(&self, isa: Isa, steps: &[Vec<Place>]) -> f64 {
        let (results, _) = self.run(isa, steps, 2);
        let values = self.vectors[2].iter().flatten().flatten();
        let size = values.map(|&x| f64::from(x.abs())).fold(f64::MIN_POSITIVE, f64::max);
        let mut worst: f64 = 0.0;
        for place in steps.concat() {
            let heads = results[self.form.token(place)].chunks(self.form.shape.value_size);
            for (head, ours) in heads.enumerate() {
                assert!(ours.iter().all(|x| x.is_finite()));
                let pairs = ours.iter().zip(self.exact(place, head));
                worst = pairs.map(|(&x, y)| (f64::from(x) - y).abs() / size).fold(worst, f64::max);
            }
        }
        worst
    }
}

fn stretch(sequence: usize, positions: Range<usize>) -> Vec<Place> {
    positions.map(|position| (sequence, position)).collect()
}

fn whole_prompts() -> Vec<Vec<Place>> {
    vec![stretch(0, 0..LENGTH), stretch(1, SHARED..LENGTH)]
}

/// The shared part in odd chunks, and then both sequences side by side, `width` tokens a step.
fn side_by_side(width: usize) -> Vec<Vec<Place>> {
    let both = |first: usize| [1, 0].map(|s| stretch(s, first..LENGTH.min(first + width))).concat();
    let shared = [0..1, 1..67, 67..SHARED].map(|positions| stretch(0, positions));
    shared.into_iter().chain((SHARED..LENGTH).step_by(width).map(both)).collect()
}

fn forms() -> Vec<Form> {
    let ([shorts, bytes], plain) = (PRECISIONS, Form::new(6, 2, 64, 64));
    let mut forms = vec![
        plain,
        Form { window: 70, ..Form::new(4, 1, 64, 64) },
        Form { window: 9, ..Form::new(1, 1, 256, 256) },
        Form { window: 100, ..Form::new(2, 1, 72, 72) },
        Form::new(2, 2, 192, 128),
        Form::new(1, 1, 40, 96),
        Form { is_latent: true, ..Form::new(2, 1, 160, 128) },
        Form { is_latent: true, precisions: [bytes; 2], ..Form::new(2, 1, 96, 64) },
        Form { precisions: [bytes; 2], ..Form::new(2, 2, 128, 128) },
        Form { precisions: [bytes, shorts], ..Form::new(2, 1, 32, 80) },
        Form { precisions: [shorts, bytes], ..Form::new(2, 1, 64, 96) },
        Form { cap: Some(3.0), window: 90, ..plain },
        Form { has_sinks: true, window: 33, ..plain },
        Form { lean: Some(Lean::Alibi), ..plain },
        Form { lean: Some(Lean::Buckets), ..plain },
    ];
    forms.extend([2, 26, 32, 40, 80, 96, 112, 128].map(|size| Form::new(2, 2, size, size)));
    forms
}

fn assert_accurate(form: Form, steps: &[Vec<Place>]) {
    let error = Text::random(form).worst_error(Isa::best(), steps);
    let most = if form.precisions.contains(&Precision::Bytes) { 0.03 } else { 0.002 };
    assert!(error < most, "{form:?}: {error}");
}

#[test]
fn every_form_agrees_with_plain_arithmetic() {
    forms().into_iter().for_each(|form| assert_accurate(form, &whole_prompts()));
}

#[test]
fn a_row_may_see_later_ones() {
    for form in forms() {
        assert_accurate(Form { looks_ahead: true, ..form }, &[stretch(0, 0..LENGTH)]);
    }
}

#[test]
fn a_row_that_sees_no_cell_gives_zeros() {
    for has_sinks in [false, true] {
        let form = Form { window: 0, has_sinks, ..Form::new(4, 2, 64, 64) };
        assert_eq!(Text::random(form).worst_error(Isa::best(), &whole_prompts()), 0.0);
    }
}

#[test]
fn extremes_do_not_overflow() {
    for isa in Isa::available() {
        for (precision, most) in PRECISIONS.into_iter().zip([1e-3, 5e-3]) {
            for element in [0.0, 6e-8, -1.999, 1.976, 1.999, 40.0] {
                let cap = (element == 40.0 && precision == Precision::Bytes).then_some(50.0);
                let form = Form { precisions: [precision; 2], cap, ..Form::new(1, 1, 128, 128) };
                let error = Text::new(form, || element).worst_error(isa, &whole_prompts()[..1]);
                assert!(error < most, "{isa:?}, {precision:?}, all {element}: {error}");
            }
        }
    }
}

#[test]
fn a_row_s_bits_depend_on_nothing_but_what_it_sees() {
    for text in forms().into_iter().map(Text::random) {
        let (expected, _) = text.run(Isa::best(), &whole_prompts(), 1);
        for isa in Isa::available() {
            for (width, threads) in [(1, 2), (7, 16), (LENGTH, 3)] {
                let same = text.run(isa, &side_by_side(width), threads).0 == expected;
                assert!(same, "{isa:?}, {:?}, {width} tokens a step", text.form);
            }
        }
    }
}

#[test]
fn pages_that_threads_share_out_give_the_same_bits() {
    for form in forms() {
        let text = Text::random(Form { length: 600, window: form.window.max(540), ..form });
        let prompts = [stretch(0, 0..590), stretch(1, SHARED..590)];
        let last = [stretch(0, 590..591), [stretch(1, 590..592), stretch(0, 591..592)].concat()];
        let steps = [prompts, last].concat();
        let (expected, plan) = text.run(Isa::best(), &steps, 1);
        assert_eq!(plan.merges(), 0);
        for threads in [7, 16] {
            let (results, plan) = text.run(Isa::best(), &steps, threads);
            assert!(results == expected && plan.merges() > 0, "{form:?} on {threads} threads");
        }
    }
}

#[test]
fn sixty_four_threads_all_have_work_and_two_need_no_merge() {
    let plan = |kv_heads, rows, cells, threads| {
        let (values, history) = (MaskValues::Open, &History::default());
        let (written, positions) = (&[][..], &[][..]);
        let mask = Mask {
            rows,
            cells,
            capacity: cells,
            values,
            has_distances: false,
            history,
            written,
            positions,
        };
        Plan::new(Isa::best(), Form::new(4 * kv_heads, kv_heads, 64, 64).shape, &mask, threads)
    };
    for kv_heads in 3..=8 {
        for (rows, cells) in [(1, 6000), (5, 6000), (16, 2000), (128, 128), (512, 512)] {
            assert!(plan(kv_heads, rows, cells, 64).tasks() >= 64, "{kv_heads}, {rows}, {cells}");
            assert_eq!(plan(kv_heads, rows, cells, 2).merges(), 0);
        }
    }
}
