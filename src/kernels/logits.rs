//! Passes over a row of logits: all that sampling asks of the whole vocabulary.

use super::Isa;
use super::simd::{Fold, LANES, Simd, vectorize};
use std::f32::consts::LOG2_E;
use std::ops::Range;

/// Whole vectors, and a last one filled up with impossible tokens.
fn vectors(logits: &[f32]) -> (&[[f32; LANES]], [f32; LANES]) {
    let (whole, rest) = logits.as_chunks();
    let mut last = [f32::NEG_INFINITY; LANES];
    last[..rest.len()].copy_from_slice(rest);
    (whole, last)
}

/// The greatest logit that is a number.
pub fn peak(isa: Isa, logits: &[f32]) -> f32 {
    let (whole, last) = vectors(logits);
    vectorize!(isa, |s| {
        let mut peak = s.max(s.load(&last), s.splat(f32::NEG_INFINITY));
        for vector in whole {
            peak = s.max(s.load(vector), peak);
        }
        s.lanes(s.fold(peak, Fold::Max))[0]
    })
}

/// The sum of `exp((logit - peak) * sharpness)`.
pub fn mass(isa: Isa, logits: &[f32], peak: f32, sharpness: f32) -> f64 {
    let (whole, last) = vectors(logits);
    vectorize!(isa, |s| {
        let (peak, scale) = (s.splat(peak), s.splat(sharpness * LOG2_E));
        let mut total = 0.0;
        // Short runs, so that a sum near 1 does not swallow a long tail of tiny terms.
        for run in whole.chunks(64).chain([&[last][..]]) {
            let mut sum = s.splat(0.0);
            for vector in run {
                sum = s.add(sum, s.exp2(s.mul(s.sub(s.load(vector), peak), scale)));
            }
            total += f64::from(s.lanes(s.fold(sum, Fold::Sum))[0]);
        }
        total
    })
}

/// In nats, of the softmax of the logits.
pub fn entropy(isa: Isa, logits: &[f32], peak: f32) -> f64 {
    let (whole, last) = vectors(logits);
    let weighted = vectorize!(isa, |s| {
        // Without a floor, an impossible token would add infinity times zero.
        let (peak, scale, floor) = (s.splat(peak), s.splat(LOG2_E), s.splat(-80.0));
        let mut total = 0.0;
        for run in whole.chunks(64).chain([&[last][..]]) {
            let mut sum = s.splat(0.0);
            for vector in run {
                let depth = s.max(s.sub(s.load(vector), peak), floor);
                sum = s.mul_add(s.exp2(s.mul(depth, scale)), depth, sum);
            }
            total += f64::from(s.lanes(s.fold(sum, Fold::Sum))[0]);
        }
        total
    });
    let mass = mass(isa, logits, peak, 1.0);
    mass.ln() - weighted / mass
}

/// Calls `found` with the index of each logit in `band`, in order.
pub fn find(isa: Isa, logits: &[f32], band: Range<f32>, mut found: impl FnMut(usize)) {
    let (whole, last) = vectors(logits);
    vectorize!(isa, |s| {
        let (low, high) = (s.splat(band.start), s.splat(band.end));
        for (first, run) in [(0, whole), (whole.len(), &[last][..])] {
            for (i, vector) in run.iter().enumerate() {
                let vector = s.load(vector);
                let mut lanes = s.at_least(vector, low) & !s.at_least(vector, high);
                while lanes != 0 {
                    found((first + i) * LANES + lanes.trailing_zeros() as usize);
                    lanes &= lanes - 1;
                }
            }
        }
    })
}

/// Makes every token impossible whose bit in `allowed` is clear.
pub fn mask(isa: Isa, logits: &mut [f32], allowed: &[u32]) {
    let allowed: &[u16] = bytemuck::cast_slice(allowed);
    let (whole, rest) = logits.as_chunks_mut();
    for (i, logit) in rest.iter_mut().enumerate() {
        if allowed[whole.len()] >> i & 1 == 0 {
            *logit = f32::NEG_INFINITY;
        }
    }
    vectorize!(isa, |s| for (vector, &lanes) in whole.iter_mut().zip(allowed) {
        s.store(s.select(lanes, s.load(vector), s.splat(f32::NEG_INFINITY)), vector);
    })
}
