//! Holds every operation of every set of this CPU to the portable one.

use super::*;
use bytemuck::{Pod, cast};
use rand::rngs::ChaCha8Rng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use std::array::from_fn;

type Words = [i32; LANES];
const ROUNDS: usize = 1500;

const EXTREME_FLOATS: [f32; 12] = [
    0.0,
    1e-45,
    f32::MIN_POSITIVE,
    0.5,
    1.0,
    1.5,
    2.5,
    127.0,
    16_777_216.0,
    f32::MAX,
    f32::INFINITY,
    f32::NAN,
];
/// Words of these hold the extremes of every width.
const EXTREME_BYTES: [u8; 6] = [0x00, 0x01, 0x7F, 0x80, 0x81, 0xFF];

/// Makes operands: vectors of one extreme, of extremes in all combinations, and of any value.
struct Operands(ChaCha8Rng);

impl Operands {
    fn mixed<T: Copy, const N: usize>(
        &mut self,
        extremes: &[T],
        mut any: impl FnMut(&mut ChaCha8Rng) -> T,
    ) -> [T; N] {
        let random = &mut self.0;
        match random.random_range(0..3) {
            0 => [*extremes.choose(random).unwrap(); N],
            1 => from_fn(|_| *extremes.choose(random).unwrap()),
            _ => from_fn(|_| any(random)),
        }
    }

    fn floats(&mut self) -> [f32; LANES] {
        let extremes = EXTREME_FLOATS.map(|x| [x, -x]);
        let spread = self.0.random_bool(0.5);
        self.mixed(extremes.as_flattened(), |random| match spread {
            true => f32::from_bits(random.random()),
            false => random.random_range(-200.0..200.0),
        })
    }

    fn bytes(&mut self) -> [u8; 4 * LANES] {
        self.mixed(&EXTREME_BYTES, |random| random.random())
    }

    fn ints(&mut self) -> Words {
        match self.0.random_bool(0.3) {
            true => {
                let extremes = [i32::MIN, i32::MAX, -0x7FFF_8000, 0x7FFF_7FFF, 0x8000, 0x7FFF];
                self.mixed(&extremes, |random| random.random())
            }
            false => cast(self.bytes()),
        }
    }
}

/// What an expression gives on some set, as words.
struct Results<S> {
    s: S,
    list: Vec<(&'static str, Vec<i32>)>,
}

impl<S: Simd> Results<S> {
    fn plain(&mut self, name: &'static str, values: impl Pod) {
        self.list.push((name, bytemuck::pod_collect_to_vec(&[values])));
    }

    fn ints(&mut self, name: &'static str, x: S::Ints) {
        let mut line = Line::default();
        self.s.store_line(x, &mut line);
        self.plain(name, line);
    }

    /// CPUs differ in which NaN they give.
    fn floats(&mut self, name: &'static str, x: S::Floats) {
        self.plain(name, self.s.lanes(x).map(|x| if x.is_nan() { f32::NAN } else { x }));
    }
}

/// Records each expression under its own text.
macro_rules! record {
    ($results:ident.$kind:ident: $($value:expr),* $(,)?) => {{
        $($results.$kind(stringify!($value), $value);)*
    }};
}

/// Runs `$operations` on each set with the same operands, and compares what it records.
macro_rules! agree {
    ($operations:ident) => {
        for round in 0..ROUNDS {
            let run = |isa| {
                let operands = &mut Operands(ChaCha8Rng::seed_from_u64(round as u64));
                vectorize_dots!(isa, |s| {
                    let mut results = Results { s, list: Vec::new() };
                    $operations(s, operands, &mut results);
                    results.list
                })
            };
            let expected = run(Isa::Portable(portable::Portable));
            for isa in Isa::available().filter(|isa| isa.is_vectorized()) {
                for (got, expected) in run(isa).iter().zip(&expected) {
                    assert_eq!(got, expected, "{} in round {round}", isa.name());
                }
            }
        }
    };
}

#[test]
fn floats_agree() {
    fn operations<S: Simd>(s: S, operands: &mut Operands, results: &mut Results<S>) {
        let values = operands.floats();
        let [a, b, c] = [values, operands.floats(), operands.floats()].map(|x| s.load(&x));
        let below = |limit: f32| s.load(&values.map(|x| x.min(limit)));
        let (lanes, ints) = (operands.0.random(), s.load_line(&Line(operands.ints())));
        record!(results.floats:
            s.splat(values[0]), s.add(a, b), s.sub(a, b), s.mul(a, b), s.div(a, b),
            s.mul_add(a, b, c), s.max(a, b), s.abs(a), s.select(lanes, a, b), s.convert(ints),
            s.floats(ints), s.exp2(below(127.0)), s.fold(a, Fold::Sum), s.fold(a, Fold::Max),
        );
        // Of bfloat16s whose products are not subnormal.
        let [x, y] = [(); 2].map(|_| {
            let halves =
                operands.mixed(&[0.0, 1e-9, -1e19], |random| random.random_range(-9.0..9.0));
            s.load_bytes(&cast::<[_; 2 * LANES], _>(halves.map(half::bf16::from_f32)))
        });
        record!(results.floats: s.dot_bf16(s.convert(ints), x, y));
        record!(results.ints: s.bits(a), s.round(below(2e9)));
        record!(results.plain: u32::from(s.at_least(a, b)));
    }
    agree!(operations);
}

#[test]
fn integers_agree() {
    fn operations<S: Simd>(s: S, operands: &mut Operands, results: &mut Results<S>) {
        let values = operands.ints();
        let [a, b, c] = [values, operands.ints(), operands.ints()].map(|x| s.load_line(&Line(x)));
        let bits = operands.0.random_range(0..32);
        let (halves, table) = (values.map(|x| x as u16), operands.0.random());
        record!(results.ints:
            s.splat_int(values[0]), s.add_ints(a, b), s.sub_ints(a, b), s.and(a, b), s.or(a, b),
            s.shift_left(a, bits), s.shift_right(a, bits), s.shift_right_signed(a, bits),
            s.round_nibbles(a), s.pair_shorts(a, b), s.add_bytes(a, b), s.dot_shorts(a, b, c),
            s.dot_quads(a, b, c), s.add_shorts(a, b), s.mul_shorts(a, b), s.widen_shorts(&halves),
            s.look_up(&table, s.and(a, s.splat_int(0x0F0F_0F0F))),
            s.scale_bytes(&cast(halves), operands.bytes()[0]),
        );
        let (mut bytes, mut shorts) = ([0; LANES], [0; LANES]);
        s.store_narrow(s.shift_right_signed(a, 24), &mut bytes);
        s.store_shorts(s.shift_right_signed(a, 16), &mut shorts);
        record!(results.plain: bytes, shorts);
    }
    agree!(operations);
}

#[test]
fn lanes_move_alike() {
    fn operations<S: Simd>(s: S, operands: &mut Operands, results: &mut Results<S>) {
        let mut vectors: [_; LANES] = from_fn(|_| s.load_bytes(&operands.bytes()));
        let [a, b, ..] = vectors;
        for run in [1, 2, 4, 8] {
            record!(results.ints: s.exchange(a, b, run)[0], s.exchange(a, b, run)[1]);
        }
        record!(results.ints: s.fold_each(vectors, Fold::IntSum));
        s.transpose(&mut vectors);
        vectors.into_iter().for_each(|transposed| record!(results.ints: transposed));
    }
    agree!(operations);
}

#[test]
fn byte_products_agree_at_every_width() {
    fn operations<S: Simd>(s: S, operands: &mut Operands, results: &mut Results<S>) {
        let bits = operands.0.random_range(1..=8);
        let words = *[4, 8].choose(&mut operands.0).unwrap();
        // A sum is nearest to overflow when all its words are alike.
        let (first, alike) = (operands.bytes(), operands.0.random_bool(0.5));
        let weights: [[_; 2]; 8] = from_fn(|_| {
            let lines = [(); 2].map(|_| if alike { first } else { operands.bytes() });
            lines.map(|line| s.load_bytes(&line.map(|byte| byte >> (8 - bits))))
        });
        let inputs: [[i8; 4 * LANES]; 3] =
            from_fn(|_| operands.bytes().map(|byte| (byte as i8).max(-127)));
        let quads: [Words; 3] = cast(inputs);

        let start = s.load_line(&Line(operands.ints()));
        let mut sums = [[start; 2]; 3];
        s.dot_bytes(&mut sums, &weights[..words], from_fn(|t| &quads[t][..words]), bits);
        for (sums, input) in sums.into_iter().zip(inputs) {
            let center = if bits == 8 && S::CENTERS_BYTES { 128 } else { 0 };
            let taken = input[..4 * words].iter().map(|&x| center * i32::from(x)).sum();
            for sum in sums {
                record!(results.ints: s.add_ints(sum, s.splat_int(taken)));
            }
        }
    }
    agree!(operations);
}

#[test]
fn every_half_widens_exactly() {
    let halves: Vec<f16> = (0..=u16::MAX).map(f16::from_bits).collect();
    for isa in Isa::available() {
        for halves in halves.as_chunks().0 {
            let wide = vectorize!(isa, |s| s.lanes(s.load_halves(halves)));
            let expected = halves.map(|half| half.to_f32_const().to_bits());
            assert_eq!(wide.map(f32::to_bits), expected, "{isa:?}");
        }
    }
}
