//! One row of a packed matrix as floats, for an embedding that is also the output matrix.

use super::format::with_format;
use super::unpack::{Packed, Unpack, WORDS, Zero};
use super::{BLOCK, Format};
use crate::kernels::Isa;
use crate::kernels::simd::{LANES, Line, Simd, vectorize};

/// Writes the `row`th row of a `panel` to `out`.
pub fn read_row(isa: Isa, format: Format, panel: &[Line], row: usize, out: &mut [f32]) {
    let (vector, lane) = (row / LANES, row % LANES);
    with_format!(
        format,
        F => vectorize!(isa, |s| dequantize::<_, F>(s, panel, vector, lane, out)),
        vectorize!(isa, |s| for (column, out) in panel.iter().zip(out) {
            *out = s.lanes(F::widen(s, column, vector))[lane];
        })
    )
}

#[inline(always)]
fn dequantize<S: Simd, F: Unpack>(
    s: S,
    panel: &[Line],
    vector: usize,
    lane: usize,
    out: &mut [f32],
) {
    let spans = out.chunks_exact_mut(F::LAYOUT.span.columns());
    for (lines, out) in panel.chunks_exact(F::LAYOUT.lines()).zip(spans) {
        let packed = Packed::new::<F>(s, lines, vector);
        for (block, out) in out.chunks_exact_mut(BLOCK).enumerate() {
            let (zero, minimum) = match F::ZERO {
                Zero::Middle => (1 << (F::BITS - 1), 0.0),
                Zero::Minimum => {
                    let (pair, scale) = packed.minimums(block);
                    (0, s.lanes(s.mul(s.convert(s.and(pair, s.splat_int(0xFF))), scale))[lane])
                }
            };
            let (mut words, mut line) = ([0; WORDS], Line::default());
            for (word, weights) in words.iter_mut().zip(packed.weights::<F>(block)) {
                s.store_line(weights, &mut line);
                *word = line.0[lane];
            }
            let groups = bytemuck::bytes_of(&words).chunks(BLOCK / F::GROUPS);
            for (group, (weights, out)) in groups.zip(out.chunks_mut(BLOCK / F::GROUPS)).enumerate()
            {
                let scale = s.lanes(F::scale(packed, block * F::GROUPS + group))[lane];
                for (&weight, out) in weights.iter().zip(out) {
                    *out = (i32::from(weight) - zero) as f32 * scale - minimum;
                }
            }
        }
    }
}
