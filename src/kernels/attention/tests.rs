use super::*;
use half::f16;
use rand::rngs::ChaCha8Rng;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};
use std::cell::RefCell;
use std::ops::Range;

/// Not a whole number of vectors.
const CELLS: usize = 501;
const SCALE: f32 = 0.2;
/// Two sequences, whose first tokens are the same.
const LENGTH: usize = 200;
const SHARED: usize = 80;

/// A sequence and a position.
type Place = (usize, usize);

struct Text {
    shape: Shape,
    window: usize,
    /// Whether a token sees the later ones too, within its window.
    looks_ahead: bool,
    /// Queries, keys and values, by [`Text::token`].
    vectors: [Vec<Vec<f32>>; 3],
}

impl Text {
    fn new(shape: Shape, window: usize, mut element: impl FnMut() -> f32) -> Text {
        let vectors = [shape.heads, shape.kv_heads, shape.kv_heads].map(|heads| {
            let mut half = |_| f16::from_f32(element()).to_f32();
            (0..2 * LENGTH).map(|_| (0..heads * shape.head_size).map(&mut half).collect()).collect()
        });
        Text { shape, window, looks_ahead: false, vectors }
    }

    fn token((sequence, position): Place) -> usize {
        if position < SHARED { position } else { sequence * LENGTH + position }
    }

    fn seen(&self, (sequence, position): Place) -> impl Iterator<Item = usize> + Clone {
        let ahead = if self.looks_ahead { self.window } else { 1 };
        let positions = (position + 1).saturating_sub(self.window)..LENGTH.min(position + ahead);
        positions.map(move |position| Text::token((sequence, position)))
    }

    fn exact(&self, place: Place, head: usize) -> Vec<f64> {
        let size = self.shape.head_size;
        let part = |kind: usize, token: usize, head: usize| {
            self.vectors[kind][token][head * size..][..size].iter().map(|&x| f64::from(x))
        };
        let kv_head = head / self.shape.group();
        let score = |token| {
            let pairs = part(0, Text::token(place), head).zip(part(1, token, kv_head));
            pairs.map(|(q, k)| q * k * f64::from(SCALE)).sum::<f64>()
        };
        let scores: Vec<f64> = self.seen(place).map(score).collect();
        let peak = scores.iter().copied().fold(f64::MIN, f64::max);
        let total: f64 = scores.iter().map(|score| (score - peak).exp()).sum();
        let mut out = vec![0.0; size];
        for (token, score) in self.seen(place).zip(scores) {
            let terms = part(2, token, kv_head).map(|value| value * (score - peak).exp() / total);
            out.iter_mut().zip(terms).for_each(|(sum, term)| *sum += term);
        }
        out
    }

    /// Runs `steps` over a pool whose cells are in random order. Returns each token's result.
    fn run(&self, isa: Isa, steps: &[Vec<Place>], threads: usize) -> Vec<Vec<f32>> {
        let Shape { heads, kv_heads, head_size } = self.shape;
        let mut cells: Vec<usize> = (0..CELLS).collect();
        cells.shuffle(&mut ChaCha8Rng::seed_from_u64(steps.len() as u64));
        let [keys, values] = [(1, Side::Key), (2, Side::Value)].map(|(kind, side)| {
            let mut pool = vec![i16::MAX; kv_heads * CELLS * head_size];
            for (vector, &cell) in self.vectors[kind].iter().zip(&cells) {
                let outs = pool.chunks_mut(head_size).skip(cell).step_by(CELLS);
                encode(isa, side, vector.chunks(head_size).zip(outs));
            }
            pool
        });
        let attention = Attention { shape: self.shape, scale: SCALE, keys: &keys, values: &values };

        let mut results = vec![vec![0.0; heads * head_size]; 2 * LENGTH];
        let parts = results.iter_mut().flat_map(|result| result.chunks_mut(head_size));
        let parts: Vec<_> = parts.map(|part| RefCell::new(Some(part))).collect();
        let (mut history, mut work) = (History::default(), Workspace::default());
        for rows in steps {
            let mut mask = vec![f16::NEG_INFINITY; rows.len() * CELLS];
            for (line, &row) in mask.chunks_mut(CELLS).zip(rows) {
                self.seen(row).for_each(|token| line[cells[token]] = f16::ZERO);
            }
            let token = |row: usize| Text::token(rows[row]);
            let written: Vec<i64> = (0..rows.len()).map(|row| cells[token(row)] as i64).collect();
            written.iter().for_each(|&cell| history.record(cell as usize));
            let positions: Vec<i32> = rows.iter().map(|&(_, position)| position as i32).collect();
            let mask = Mask {
                rows: rows.len(),
                cells: CELLS,
                values: MaskValues::Halves(&mask),
                history: &history,
                written: &written,
                positions: &positions,
            };
            let plan = Plan::new(isa, self.shape, &mask, threads);
            let query = |row, head| &self.vectors[0][token(row)][head * head_size..][..head_size];
            let out = |row, head: usize| parts[token(row) * heads + head].take().expect("once");
            (0..plan.tasks())
                .for_each(|task| attention.run(isa, (&plan, task), &mut work, query, out));
        }
        drop(parts);
        results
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

fn texts() -> impl Iterator<Item = Text> {
    let forms = [
        (6, 2, 64, LENGTH),
        (2, 2, 128, LENGTH),
        (4, 1, 64, 70),
        (1, 1, 256, 9),
        (3, 3, 32, LENGTH),
        (2, 1, 72, 100),
        (1, 1, 96, LENGTH),
    ];
    forms.into_iter().map(|(heads, kv_heads, head_size, window)| {
        let mut random = ChaCha8Rng::seed_from_u64(1);
        // With a few outliers, as real models have.
        let element =
            || random.random_range(-1.0..1.0) * if random.random_bool(0.02) { 8.0 } else { 1.0 };
        Text::new(Shape { heads, kv_heads, head_size }, window, element)
    })
}

/// The greatest error, as a share of the greatest exact result for the same head.
fn worst_error(text: &Text, isa: Isa, steps: &[Vec<Place>]) -> f64 {
    let results = text.run(isa, steps, 2);
    let mut worst: f64 = 0.0;
    for place in steps.concat() {
        for (head, ours) in results[Text::token(place)].chunks(text.shape.head_size).enumerate() {
            assert!(ours.iter().all(|x| x.is_finite()));
            let exact = text.exact(place, head);
            let size = exact.iter().map(|x| x.abs()).fold(f64::MIN_POSITIVE, f64::max);
            let errors = ours.iter().zip(exact).map(|(&x, exact)| (f64::from(x) - exact).abs());
            worst = errors.map(|error| error / size).fold(worst, f64::max);
        }
    }
    worst
}

#[test]
fn errors_stay_under_the_step_of_the_int8_that_follows() {
    for text in texts() {
        let error = worst_error(&text, Isa::best(), &whole_prompts());
        assert!(error < 1.0 / 127.0, "{:?}: {error}", text.shape);
    }
}

#[test]
fn a_row_may_see_later_ones() {
    for text in texts() {
        let text = Text { looks_ahead: true, ..text };
        let error = worst_error(&text, Isa::best(), &[stretch(0, 0..LENGTH)]);
        assert!(error < 1.0 / 127.0, "{:?}: {error}", text.shape);
    }
}

#[test]
fn extremes_do_not_overflow() {
    let shape = Shape { heads: 1, kv_heads: 1, head_size: 128 };
    for isa in Isa::available() {
        for element in [0.0, 6e-8, -1.999, 1.999, 40.0] {
            let error = worst_error(&Text::new(shape, LENGTH, || element), isa, &whole_prompts());
            assert!(error < 1e-3, "{isa:?}, all {element}: {error}");
        }
    }
}

#[test]
fn a_row_s_bits_depend_on_nothing_but_what_it_sees() {
    for text in texts() {
        let expected = text.run(Isa::best(), &whole_prompts(), 1);
        for isa in Isa::available() {
            for (width, threads) in [(1, 2), (7, 16), (LENGTH, 3)] {
                let same = text.run(isa, &side_by_side(width), threads) == expected;
                assert!(same, "{isa:?}, {:?}, {width} tokens a step", text.shape);
            }
        }
    }
}
