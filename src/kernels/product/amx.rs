//! Quantized weights times many tokens, with the dot products in AMX tiles.
//!
//! An unpacked block already has the shape that a tile wants, and so have the inputs of 16 tokens.
//! Vectors still scale each block's dot products, just as in [`bytes`], so the bits are the same.
//! That leaves them 3 of every 11 instructions.
//!
//! Tiles exchange data with vectors only through memory, and slowly. So each step passes through
//! four stages, one at a time, and no stage waits for what was begun just before it.

use super::bytes::{self, Scale, Weights};
use super::input::Block;
use super::unpack::{Scaling, Unpack, WORDS};
use super::{BLOCK, PANEL_ROWS, Span, Sums};
use crate::kernels::simd::amx::{Config, Tiles};
use crate::kernels::simd::{LANES, Line, Simd};
use bytemuck::{Zeroable, cast_slice, cast_slice_mut};

/// Tokens in a step.
const GROUP: usize = 16;
const STAGES: usize = 4;

/// Tiles are not renamed, so steps take turns with two banks: 0 and 1 hold the dot products of an
/// even step and 4 its input, and 2, 3 and 5 those of an odd one. The weights are in 6 and 7.
pub const CONFIG: Config = {
    let (dots, input, weights) = ((GROUP, LANES), (GROUP, WORDS), (WORDS, LANES));
    Config::new([dots, dots, dots, dots, input, input, weights, weights])
};

/// Whether tiles can multiply so many `tokens`. With two scales in a block, they would take twice
/// the steps and gain nothing.
#[inline(always)]
pub fn takes<F: Unpack>(tokens: usize) -> bool {
    tokens >= GROUP && F::SCALING != Scaling::Paired && !F::CROSSED
}

/// One block of a panel, for a group of tokens from the `first` on.
#[derive(Clone, Copy)]
struct Step {
    block: usize,
    first: usize,
}

/// As [`bytes::multiply`], with `tiles` set up as [`CONFIG`].
#[inline(always)]
pub fn multiply<S: Simd, F: Unpack>(
    s: S,
    tiles: &mut impl Tiles,
    panel: &[Line],
    input: &[Block],
    totals: &mut [Sums],
    partials: &mut [Sums],
) {
    let (tokens, blocks, lines) = (totals.len(), F::LAYOUT.columns / BLOCK, F::LAYOUT.lines());
    let is_long = F::LAYOUT.span == Span::Super;
    let unit = |block: usize| &panel[block / blocks * lines..][..lines];
    // A tile is always full, so the last group reaches back into the one before.
    let overlap = |first: usize| (first + GROUP).saturating_sub(tokens);

    let (mut weights, mut dots): ([[Line; 2]; WORDS], [[[Line; 2]; GROUP]; 2]) = Zeroable::zeroed();
    let (mut unit_scales, mut scales) = ([[s.splat_int(0); 2]; 8], [[Scale::zero(s); 2]; STAGES]);
    let mut steps = (0..panel.len() / lines * blocks)
        .flat_map(|block| (0..tokens).step_by(GROUP).map(move |first| Step { block, first }));
    let (mut stages, mut is_odd) = ([steps.next(), None, None, None], false);
    while let [to_unpack, to_multiply, to_store, to_scale] = stages
        && stages.iter().any(Option::is_some)
    {
        if let Some(Step { block, first }) = to_multiply {
            if first == 0 {
                tiles.load::<6>(cast_slice(&weights), PANEL_ROWS);
                tiles.load::<7>(&cast_slice(&weights)[LANES..], PANEL_ROWS);
            }
            let input = &input[block * tokens + first - overlap(first)..];
            match is_odd {
                false => start::<0, 1, 4>(tiles, input),
                true => start::<2, 3, 5>(tiles, input),
            }
        }
        if to_store.is_some() {
            match is_odd {
                false => store::<2, 3>(tiles, &mut dots[1]),
                true => store::<0, 1>(tiles, &mut dots[0]),
            }
        }
        if let Some(Step { block, first: 0 }) = to_unpack {
            if block.is_multiple_of(blocks) {
                unit_scales = bytes::scales::<S, F>(s, unit(block));
            }
            let unpacked =
                Weights::<S, 2>::unpack::<F>(s, unit(block), block % blocks, 0, &unit_scales);
            bytes::prefetch::<S, F>(s, unit(block), block % blocks, 0);
            // Centered weights need no bias, which would take a fourth vector instruction.
            let center = s.splat_int(i32::from_le_bytes([-bytes::zero_point::<F>() as u8; 4]));
            for word in 0..WORDS {
                for v in 0..2 {
                    s.store_line(
                        s.add_bytes(unpacked.words[word][v], center),
                        &mut weights[word][v],
                    );
                }
            }
            scales[block % STAGES] = unpacked.scales;
        }
        if let Some(Step { block, first }) = to_scale {
            let sums = if is_long { &mut partials[first..] } else { &mut totals[first..] };
            let (dots, scales) =
                (&dots[usize::from(is_odd)][overlap(first)..], scales[block % STAGES]);
            for ((sums, dots), input) in
                sums.iter_mut().zip(dots).zip(&input[block * tokens + first..])
            {
                for v in 0..2 {
                    let dots = [s.load_line(&dots[v]); 2];
                    s.store(scales[v].add::<F>(s, s.load(&sums.0[v]), dots, input), &mut sums.0[v]);
                }
            }
            if is_long && first + GROUP >= tokens && (block + 1).is_multiple_of(blocks) {
                let input = &input[(block + 1 - blocks) * tokens..];
                bytes::close_span::<S, F>(
                    s,
                    unit(block),
                    input,
                    partials,
                    &Sums::default(),
                    totals,
                );
            }
        }
        (stages, is_odd) = ([steps.next(), to_unpack, to_multiply, to_store], !is_odd);
    }
}

/// Starts the products of a group's `input` with the low and the high rows of the weights.
#[inline(always)]
fn start<const LOW: usize, const HIGH: usize, const INPUT: usize>(
    tiles: &mut impl Tiles,
    input: &[Block],
) {
    tiles.load::<INPUT>(cast_slice(input), size_of::<Block>() / size_of::<i32>());
    tiles.zero::<LOW>();
    tiles.dot::<LOW, INPUT, 6>();
    tiles.zero::<HIGH>();
    tiles.dot::<HIGH, INPUT, 7>();
}

#[inline(always)]
fn store<const LOW: usize, const HIGH: usize>(
    tiles: &mut impl Tiles,
    dots: &mut [[Line; 2]; GROUP],
) {
    tiles.store::<LOW>(cast_slice_mut(dots), PANEL_ROWS);
    tiles.store::<HIGH>(&mut cast_slice_mut(dots)[LANES..], PANEL_ROWS);
}
