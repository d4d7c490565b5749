//! The small steps between products. Each changes one token's row in place.

use super::Isa;
use super::simd::{Fold, LANES, Simd, unroll, vectorize};
use std::f32::consts::LOG2_E;

/// A row, as whole vectors.
pub type Row = [[f32; LANES]];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Binary {
    Add,
    Multiply,
    /// The activation of `x`, times `y`.
    Gate(Activation),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activation {
    Relu,
    Silu,
    /// With the hyperbolic tangent.
    Gelu,
    QuickGelu,
}

impl Activation {
    #[inline(always)]
    pub(super) fn of<S: Simd>(self, s: S, x: S::Floats) -> S::Floats {
        // All but the first are `x` times the logistic function of `x` times this.
        let slope = match self {
            Activation::Relu => return s.max(s.splat(0.0), x),
            Activation::Silu => s.splat(1.0),
            Activation::Gelu => s.mul_add(s.mul(x, x), s.splat(0.071_354_82), s.splat(1.595_769)),
            Activation::QuickGelu => s.splat(1.702),
        };
        let decay = s.exp2(s.mul(s.max(s.splat(-87.0), s.mul(x, slope)), s.splat(-LOG2_E)));
        s.div(x, s.add(s.splat(1.0), decay))
    }
}

pub fn activate(isa: Isa, activation: Activation, row: &mut Row) {
    vectorize!(isa, |s| for vector in row {
        s.store(activation.of(s, s.load(vector)), vector);
    })
}

/// Cuts `row` into equal parts, and multiplies each by one of `factors`.
pub fn scale(isa: Isa, row: &mut Row, factors: &[f32]) {
    vectorize!(isa, |s| for (part, &factor) in
        row.chunks_mut(row.len() / factors.len()).zip(factors)
    {
        for vector in part {
            s.store(s.mul(s.load(vector), s.splat(factor)), vector);
        }
    })
}

/// Combines `row` with `other`, which repeats if it is shorter.
pub fn combine(isa: Isa, how: Binary, row: &mut Row, other: &Row) {
    vectorize!(isa, |s| for part in row.chunks_mut(other.len()) {
        for (vector, other) in part.iter_mut().zip(other) {
            let (x, y) = (s.load(vector), s.load(other));
            let result = match how {
                Binary::Add => s.add(x, y),
                Binary::Multiply => s.mul(x, y),
                Binary::Gate(activation) => s.mul(activation.of(s, x), y),
            };
            s.store(result, vector);
        }
    })
}

/// Takes from each stretch of `width` values its mean.
pub fn center(isa: Isa, row: &mut Row, width: usize) {
    vectorize!(isa, |s| for part in row.chunks_mut(width / LANES) {
        let mut sum = s.splat(0.0);
        for vector in part.iter() {
            sum = s.add(sum, s.load(vector));
        }
        let mean = s.div(s.fold(sum, Fold::Sum), s.splat(width as f32));
        for vector in part {
            s.store(s.sub(s.load(vector), mean), vector);
        }
    })
}

/// Divides each stretch of `width` values by its root mean square.
pub fn normalize(isa: Isa, row: &mut Row, width: usize, epsilon: f32) {
    vectorize!(isa, |s| for part in row.chunks_mut(width / LANES) {
        let mut squares = [s.splat(0.0); 2];
        for vector in part.iter() {
            squares = [squares[1], s.mul_add(s.load(vector), s.load(vector), squares[0])];
        }
        let sum = s.lanes(s.fold(s.add(squares[0], squares[1]), Fold::Sum))[0];
        let factor = s.splat((sum / width as f32 + epsilon).sqrt().recip());
        for vector in part {
            s.store(s.mul(s.load(vector), factor), vector);
        }
    })
}

/// Multiplies each stretch of `width` values, a power of two, by the Hadamard matrix that is its
/// own inverse. That spreads an outlier over its whole stretch.
pub fn mix(isa: Isa, row: &mut Row, width: usize) {
    let (factor, vectors) = ((width as f32).sqrt().recip(), width / LANES);
    vectorize!(isa, |s| for part in row.chunks_mut(vectors) {
        for vector in part.iter_mut() {
            let mut x = s.mul(s.load(vector), s.splat(factor));
            unroll!(run in [1, 2, 4, 8] => {
                let signs = std::array::from_fn(|lane| if lane & run == 0 { 1.0 } else { -1.0 });
                let [a, b] = s.exchange(s.bits(x), s.bits(x), run);
                x = s.mul_add(s.floats(b), s.load(&signs), s.floats(a));
            });
            s.store(x, vector);
        }
        for level in 0..vectors.ilog2() {
            for pair in 0..vectors / 2 {
                let low = pair + (pair >> level << level);
                let high = low + (1 << level);
                let [a, b] = [s.load(&part[low]), s.load(&part[high])];
                s.store(s.add(a, b), &mut part[low]);
                s.store(s.sub(a, b), &mut part[high]);
            }
        }
    })
}

/// Which two values of a head a rotary embedding turns together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pairing {
    Neighbours,
    /// A value of the first half, and its counterpart in the second.
    Halves,
}

impl Pairing {
    /// The two heads whose rotations [`rotate`] takes: in one, the first value of every pair is 1
    /// and the second 0; in the other, the reverse.
    pub fn basis(self, head_size: usize) -> Vec<f32> {
        let member = |i: usize| match self {
            Pairing::Neighbours => i % 2,
            Pairing::Halves => 2 * i / head_size,
        };
        let head = |which| (0..head_size).map(move |i| f32::from(u8::from(member(i) == which)));
        head(0).chain(head(1)).collect()
    }
}

/// Turns each head of `row` as the [basis](Pairing::basis) has been `turned`.
pub fn rotate(isa: Isa, pairing: Pairing, row: &mut Row, turned: &Row) {
    let (first, second) = turned.split_at(turned.len() / 2);
    vectorize!(isa, |s| for head in row.chunks_exact_mut(first.len()) {
        match pairing {
            Pairing::Neighbours => {
                for i in 0..head.len() {
                    let x = s.bits(s.load(&head[i]));
                    let [a, b] = s.exchange(x, x, 1);
                    let pair = [s.floats(a), s.floats(b)];
                    s.store(weigh_pair(s, pair, &first[i], &second[i]), &mut head[i]);
                }
            }
            Pairing::Halves => {
                let half = head.len() / 2;
                for low in 0..half {
                    let pair = [s.load(&head[low]), s.load(&head[low + half])];
                    for i in [low, low + half] {
                        s.store(weigh_pair(s, pair, &first[i], &second[i]), &mut head[i]);
                    }
                }
            }
        }
    })
}

#[inline(always)]
fn weigh_pair<S: Simd>(
    s: S,
    [a, b]: [S::Floats; 2],
    x: &[f32; LANES],
    y: &[f32; LANES],
) -> S::Floats {
    s.mul_add(a, s.load(x), s.mul(b, s.load(y)))
}
