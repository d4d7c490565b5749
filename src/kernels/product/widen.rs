//! How each floating-point format lies in a panel, and what multiplies it.

// GGUF's names.
#![allow(non_camel_case_types, clippy::upper_case_acronyms)]

use super::Span;
use super::layout::Layout;
use crate::kernels::simd::{Fetch, LANES, Line, Simd, padded};
use bytemuck::{cast_ref, cast_slice_mut};
use half::f16;

/// How to read a format, in units of 16 columns.
pub trait Widen {
    const LAYOUT: Layout;

    /// Puts a word of 16 rows into the two lines that it has with the other 16.
    #[inline(always)]
    fn place<S: Simd>(s: S, word: S::Ints, vector: usize, lines: &mut [Line; 2]) {
        s.store_line(word, &mut lines[vector]);
    }

    fn column<S: Simd>(s: S, unit: &[Line], column: usize, vector: usize) -> S::Floats;

    /// The weights that meet the `index`th word of a unit's input.
    #[inline(always)]
    fn operand<S: Simd>(s: S, unit: &[Line], index: usize, vector: usize) -> S::Ints {
        s.bits(Self::column(s, unit, index, vector))
    }

    #[inline(always)]
    fn mul_add<S: Simd>(s: S, weights: S::Ints, input: S::Ints, sum: S::Floats) -> S::Floats {
        s.mul_add(s.floats(weights), s.floats(input), sum)
    }
}

/// Each line is a column.
pub struct F16;

impl Widen for F16 {
    const LAYOUT: Layout = Layout::new(Span::Floats, 2 * LANES, &[]);

    #[inline(always)]
    fn place<S: Simd>(s: S, word: S::Ints, vector: usize, lines: &mut [Line; 2]) {
        let columns: &mut [[[i16; LANES]; 2]] = cast_slice_mut(lines);
        s.store_shorts(s.shift_right_signed(s.shift_left(word, 16), 16), &mut columns[0][vector]);
        s.store_shorts(s.shift_right_signed(word, 16), &mut columns[1][vector]);
    }

    #[inline(always)]
    fn column<S: Simd>(s: S, unit: &[Line], column: usize, vector: usize) -> S::Floats {
        s.load_halves(&cast_ref::<_, [[f16; LANES]; 2]>(&unit[column])[vector])
    }
}

pub struct BF16;

impl Widen for BF16 {
    const LAYOUT: Layout = F16::LAYOUT;

    #[inline(always)]
    fn column<S: Simd>(s: S, unit: &[Line], column: usize, vector: usize) -> S::Floats {
        s.widen_bf16(BF16_Paired::operand(s, unit, column / 2, vector))[column % 2]
    }
}

/// The same weights, two columns at a time, with an input that is rounded to their format.
pub struct BF16_Paired;

impl Widen for BF16_Paired {
    const LAYOUT: Layout = Layout { span: Span::Bfloats, ..BF16::LAYOUT };

    #[inline(always)]
    fn column<S: Simd>(s: S, unit: &[Line], column: usize, vector: usize) -> S::Floats {
        BF16::column(s, unit, column, vector)
    }

    #[inline(always)]
    fn operand<S: Simd>(s: S, unit: &[Line], index: usize, vector: usize) -> S::Ints {
        F32::operand(s, unit, index, vector)
    }

    #[inline(always)]
    fn mul_add<S: Simd>(s: S, weights: S::Ints, input: S::Ints, sum: S::Floats) -> S::Floats {
        s.dot_bf16(sum, weights, input)
    }
}

pub struct F32;

impl Widen for F32 {
    const LAYOUT: Layout = Layout::new(Span::Floats, 4 * LANES, &[]);

    #[inline(always)]
    fn column<S: Simd>(s: S, unit: &[Line], column: usize, vector: usize) -> S::Floats {
        s.floats(s.load_line(&unit[2 * column + vector]))
    }
}

/// Transposes up to a panel's `rows`. An image encoder's weights are packed anew for each product,
/// so this must be quick.
#[inline(always)]
pub fn pack<S: Simd, F: Widen>(s: S, rows: &[u8], row_bytes: usize, panel: &mut [Line]) {
    for (vector, rows) in rows.chunks(LANES * row_bytes).enumerate() {
        for (index, places) in panel.as_chunks_mut().0.chunks_mut(LANES).enumerate() {
            let next = rows.as_ptr_range().end.cast::<Line>().wrapping_add(index * LANES);
            s.prefetch_lines(next, LANES, Fetch::Later);
            let mut words = [s.splat_int(0); LANES];
            for (word, row) in words.iter_mut().zip(rows.chunks_exact(row_bytes)) {
                *word = s.load_bytes(&padded(row, index));
            }
            s.transpose(&mut words);
            for (lines, word) in places.iter_mut().zip(words) {
                F::place(s, word, vector, lines);
            }
        }
    }
}
