//! One row of a packed matrix as floats, for an embedding that is also the output matrix.

use super::format::with_format;
use super::unpack::{Packed, Scaling, Unpack, WORDS, Zero};
use super::{BLOCK, Format};
use crate::kernels::Isa;
use crate::kernels::simd::{LANES, Line, Simd, vectorize};
use bytemuck::cast;

/// Writes the `row`th row of a `panel` to `out`.
pub fn read_row(isa: Isa, format: Format, panel: &[Line], row: usize, out: &mut [f32]) {
    let (vector, lane, layout) = (row / LANES, row % LANES, format.layout());
    let units = panel.chunks_exact(layout.lines()).zip(out.chunks_mut(layout.columns));
    with_format!(
        format,
        F => vectorize!(isa, |s| for (lines, out) in units {
            for (block, out) in out.as_chunks_mut().0.iter_mut().enumerate() {
                dequantize::<_, F>(s, Packed::new::<F>(s, lines, vector), block, lane, out);
            }
        }),
        vectorize!(isa, |s| for (lines, out) in units {
            for (column, out) in out.iter_mut().enumerate() {
                *out = s.lanes(F::column(s, lines, column, vector))[lane];
            }
        })
    )
}

#[inline(always)]
fn dequantize<S: Simd, F: Unpack>(
    s: S,
    packed: Packed<S>,
    block: usize,
    lane: usize,
    out: &mut [f32; BLOCK],
) {
    let mut words = [0; WORDS];
    for (word, weights) in words.iter_mut().zip(packed.weights::<F>(block)) {
        *word = pick(s, weights, lane);
    }
    let scale = s.lanes(F::scale(packed, block))[lane];
    let factors: [i16; 2] = cast(pick(s, F::factors(packed, block), lane));
    let minimums: [i16; 2] = cast(pick(s, F::minimums(packed, block), lane));
    let halves = cast::<_, [[u8; BLOCK / 2]; 2]>(words).into_iter().zip(out.chunks_mut(BLOCK / 2));
    for (half, (weights, out)) in halves.enumerate() {
        let (zero, offset) = match F::ZERO {
            Zero::Level(zero) => (zero, 0.0),
            Zero::Offset => (0, s.lanes(packed.half(1))[lane]),
            Zero::Minimum => {
                let minimum = minimums[if F::SCALING == Scaling::Float { 0 } else { half }];
                (0, -f32::from(minimum) * s.lanes(packed.half(1))[lane])
            }
        };
        let scale = scale * f32::from(factors[half]);
        for (weight, out) in weights.into_iter().zip(out) {
            *out = (i32::from(weight) - zero) as f32 * scale + offset;
        }
    }
}

#[inline(always)]
fn pick<S: Simd>(s: S, x: S::Ints, lane: usize) -> i32 {
    let mut line = Line::default();
    s.store_line(x, &mut line);
    line.0[lane]
}
