//! NEON with the dot-product extension: a vector is four registers.

use super::{Fetch, LANES, Simd, unroll};
use half::f16;
use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Neon(());

impl Neon {
    pub(super) fn detect() -> Option<Neon> {
        is_aarch64_feature_detected!("dotprod").then_some(Neon(()))
    }

    pub fn enter<R>(self, body: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "neon,dotprod")]
        fn run<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: `detect` has seen the extension, and with it NEON.
        unsafe { run(body) }
    }
}

type Floats = [float32x4_t; 4];
type Ints = [int32x4_t; 4];

/// Evaluates an expression for each quarter of a vector.
macro_rules! quarters {
    ($quarter:ident => $body:expr) => {
        quarters!($quarter in [0, 1, 2, 3] => $body)
    };
    ($quarter:ident in [$($index:literal),*] => $body:expr) => {
        [$({
            let $quarter: usize = $index;
            $body
        }),*]
    };
}

/// Applies an instruction for narrower or wider lanes to registers of `i32`s.
macro_rules! recast {
    ($instruction:expr, $($register:expr),*) => {
        bytemuck::cast($instruction($(bytemuck::cast($register)),*))
    };
}

impl Simd for Neon {
    const REGISTERS: usize = 8;
    const CENTERS_BYTES: bool = true;
    type Floats = Floats;
    type Ints = Ints;

    intrinsics! {
        fn splat(value: f32) -> Floats = [vdupq_n_f32(value); 4];
        fn load(values: &[f32; LANES]) -> Floats = quarters!(q => vld1q_f32(values.as_ptr().add(4 * q)));
        fn store(x: Floats, values: &mut [f32; LANES]) =
            values.as_mut_ptr().cast::<Floats>().write_unaligned(x);
        fn load_halves(values: &[f16; LANES]) -> Floats =
            quarters!(q => fcvtl(vld1_u16(values.as_ptr().add(4 * q).cast())));
        fn add(a: Floats, b: Floats) -> Floats = quarters!(q => vaddq_f32(a[q], b[q]));
        fn sub(a: Floats, b: Floats) -> Floats = quarters!(q => vsubq_f32(a[q], b[q]));
        fn mul(a: Floats, b: Floats) -> Floats = quarters!(q => vmulq_f32(a[q], b[q]));
        fn div(a: Floats, b: Floats) -> Floats = quarters!(q => vdivq_f32(a[q], b[q]));
        fn mul_add(a: Floats, b: Floats, c: Floats) -> Floats =
            quarters!(q => vfmaq_f32(c[q], a[q], b[q]));
        // `fmax` and `fmaxnm` both treat NaN otherwise.
        fn max(a: Floats, b: Floats) -> Floats =
            quarters!(q => vbslq_f32(vcgtq_f32(a[q], b[q]), a[q], b[q]));
        fn at_least(a: Floats, b: Floats) -> u16 = {
            let [a, b, c, d] = quarters!(q => vandq_u32(vcgeq_f32(a[q], b[q]), lane_bits(q)));
            vaddvq_u32(vorrq_u32(vorrq_u32(a, b), vorrq_u32(c, d))) as u16
        };
        fn select(lanes: u16, a: Floats, b: Floats) -> Floats =
            quarters!(q => vbslq_f32(vtstq_u32(vdupq_n_u32(lanes.into()), lane_bits(q)), a[q], b[q]));
        fn round(x: Floats) -> Ints = quarters!(q => vcvtnq_s32_f32(x[q]));
        fn convert(x: Ints) -> Floats = quarters!(q => vcvtq_f32_s32(x[q]));
        fn bits(x: Floats) -> Ints = quarters!(q => vreinterpretq_s32_f32(x[q]));
        fn floats(bits: Ints) -> Floats = quarters!(q => vreinterpretq_f32_s32(bits[q]));

        fn splat_int(value: i32) -> Ints = [vdupq_n_s32(value); 4];
        fn load_bytes(bytes: &[u8; 4 * LANES]) -> Ints =
            quarters!(q => vreinterpretq_s32_u8(vld1q_u8(bytes.as_ptr().add(16 * q))));
        fn widen_shorts(values: &[u16; LANES]) -> Ints =
            quarters!(q => vreinterpretq_s32_u32(vmovl_u16(vld1_u16(values.as_ptr().add(4 * q)))));
        fn store_ints(x: Ints, values: &mut [i32; LANES]) =
            values.as_mut_ptr().cast::<Ints>().write_unaligned(x);
        fn store_narrow(x: Ints, values: &mut [i8; LANES]) = {
            let [low, high] = low_shorts(x);
            vst1q_s8(values.as_mut_ptr(), vmovn_high_s16(vmovn_s16(low), high))
        };
        fn store_shorts(x: Ints, values: &mut [i16; LANES]) =
            values.as_mut_ptr().cast::<[int16x8_t; 2]>().write_unaligned(low_shorts(x));
        fn add_ints(a: Ints, b: Ints) -> Ints = quarters!(q => vaddq_s32(a[q], b[q]));
        fn sub_ints(a: Ints, b: Ints) -> Ints = quarters!(q => vsubq_s32(a[q], b[q]));
        fn and(a: Ints, b: Ints) -> Ints = quarters!(q => vandq_s32(a[q], b[q]));
        fn or(a: Ints, b: Ints) -> Ints = quarters!(q => vorrq_s32(a[q], b[q]));
        fn shift_left(x: Ints, bits: usize) -> Ints =
            quarters!(q => vshlq_s32(x[q], vdupq_n_s32(bits as i32)));
        fn shift_right(x: Ints, bits: usize) -> Ints =
            quarters!(q => recast!(vshlq_u32, x[q], vdupq_n_s32(-(bits as i32))));
        fn shift_right_signed(x: Ints, bits: usize) -> Ints =
            quarters!(q => vshlq_s32(x[q], vdupq_n_s32(-(bits as i32))));
        fn round_nibbles(x: Ints) -> Ints = quarters!(q => recast!(vrshrq_n_s16::<4>, x[q]));
        fn scale_bytes(bytes: &[i8; 2 * LANES], factor: u8) -> Ints = quarters!(q => {
            let wide = vmovl_s8(vld1_s8(bytes.as_ptr().add(8 * q)));
            vreinterpretq_s32_s16(vmulq_n_s16(wide, factor.into()))
        });
        fn pair_shorts(a: Ints, b: Ints) -> Ints = quarters!(q => recast!(vtrn1q_s16, a[q], b[q]));
        // There is no pairwise form. A kernel parts each operand once for many products.
        fn dot_shorts(sum: Ints, a: Ints, b: Ints) -> Ints = {
            let mut sum = sum;
            for (a, b) in [(low_shorts(a), low_shorts(b)), (high_shorts(a), high_shorts(b))] {
                sum = quarters!(q => match q % 2 {
                    0 => vmlal_s16(sum[q], vget_low_s16(a[q / 2]), vget_low_s16(b[q / 2])),
                    _ => vmlal_high_s16(sum[q], a[q / 2], b[q / 2]),
                });
            }
            quarters!(q => in_place(sum[q]))
        };
        fn add_shorts(a: Ints, b: Ints) -> Ints = quarters!(q => recast!(vaddq_s16, a[q], b[q]));
        fn mul_shorts(a: Ints, b: Ints) -> Ints = quarters!(q => recast!(vmulq_s16, a[q], b[q]));
        fn look_up(table: &[u8; 16], indices: Ints) -> Ints =
            quarters!(q => recast!(vqtbl1q_u8, *table, indices[q]));
        fn add_bytes(a: Ints, b: Ints) -> Ints = quarters!(q => recast!(vaddq_s8, a[q], b[q]));
        // `sdot` takes signed bytes, so it multiplies 128 less, and then -128.
        fn dot_quads(sum: Ints, unsigned: Ints, signed: Ints) -> Ints = quarters!(q => {
            let zero = vdupq_n_s32(0);
            let centered = sdot(sum[q], center(unsigned[q]), signed[q]);
            vsubq_s32(centered, sdot(zero, center(zero), signed[q]))
        });

        fn exchange(a: Ints, b: Ints, run: usize) -> [Ints; 2] = match run {
            1 => [quarters!(q => vtrn1q_s32(a[q], b[q])), quarters!(q => vtrn2q_s32(a[q], b[q]))],
            2 => [
                quarters!(q => recast!(vtrn1q_s64, a[q], b[q])),
                quarters!(q => recast!(vtrn2q_s64, a[q], b[q])),
            ],
            4 => [[a[0], b[0], a[2], b[2]], [a[1], b[1], a[3], b[3]]],
            _ => [[a[0], a[1], b[0], b[1]], [a[2], a[3], b[2], b[3]]],
        };

        fn prefetch(address: *const u8, when: Fetch) = match when {
            Fetch::Soon => asm!("prfm pldl1keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags)),
            Fetch::Later => asm!("prfm pldl2keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags)),
        };
    }

    #[inline(always)]
    fn dot_bytes<const V: usize, const T: usize>(
        self,
        sums: &mut [[Ints; V]; T],
        weights: &[[Ints; V]],
        inputs: [&[i32]; T],
        bits: usize,
    ) {
        unroll!(i in [0, 1, 2, 3, 4, 5, 6, 7] => if i < weights.len() {
            for t in 0..T {
                let four = &inputs[t].as_chunks().0[i / 4];
                for v in 0..V {
                    sums[t][v] = self.dot_word(sums[t][v], weights[i][v], bits, four, i % 4);
                }
            }
        });
    }
}

impl Neon {
    intrinsics! {
        // One register holds four words of input, and each is multiplied where it lies.
        fn dot_word(sum: Ints, weights: Ints, bits: usize, inputs: &[i32; 4], word: usize) -> Ints =
            quarters!(q => {
                let weights = if bits == 8 { center(weights[q]) } else { weights[q] };
                let inputs = vld1q_s32(inputs.as_ptr());
                match word {
                    0 => sdot_lane::<0>(sum[q], weights, inputs),
                    1 => sdot_lane::<1>(sum[q], weights, inputs),
                    2 => sdot_lane::<2>(sum[q], weights, inputs),
                    _ => sdot_lane::<3>(sum[q], weights, inputs),
                }
            });
    }
}

/// Each lane's bit in a mask of the whole vector.
#[inline(always)]
fn lane_bits(quarter: usize) -> uint32x4_t {
    bytemuck::cast([1u32, 2, 4, 8].map(|bit| bit << (4 * quarter)))
}

#[inline]
#[target_feature(enable = "neon")]
fn low_shorts([a, b, c, d]: Ints) -> [int16x8_t; 2] {
    [recast!(vuzp1q_s16, a, b), recast!(vuzp1q_s16, c, d)]
}

#[inline]
#[target_feature(enable = "neon")]
fn high_shorts([a, b, c, d]: Ints) -> [int16x8_t; 2] {
    [recast!(vuzp2q_s16, a, b), recast!(vuzp2q_s16, c, d)]
}

/// Takes 128 off each unsigned byte.
#[inline]
#[target_feature(enable = "neon")]
fn center(bytes: int32x4_t) -> int32x4_t {
    recast!(veorq_s8, bytes, vdupq_n_s8(i8::MIN))
}

/// The intrinsic takes a type that cannot be made without the `fp16` feature.
#[inline(always)]
fn fcvtl(halves: uint16x4_t) -> float32x4_t {
    let floats;
    // SAFETY: the instruction is part of NEON, and touches only these registers.
    unsafe {
        asm!(
            "fcvtl {:v}.4s, {:v}.4h",
            lateout(vreg) floats,
            in(vreg) halves,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    floats
}

/// Keeps a sum in its place in the code. Left to itself, the compiler loads all operands first, and
/// spills registers to do so.
#[inline(always)]
fn in_place(mut sum: int32x4_t) -> int32x4_t {
    // SAFETY: there is no instruction.
    unsafe { asm!("/* {:v} */", inout(vreg) sum, options(nomem, nostack, preserves_flags)) };
    sum
}

// Stable Rust has no intrinsics for `sdot`.
#[inline]
#[target_feature(enable = "dotprod")]
fn sdot(mut sum: int32x4_t, a: int32x4_t, b: int32x4_t) -> int32x4_t {
    // SAFETY: the instruction is enabled here, and touches only these registers.
    unsafe {
        asm!(
            "sdot {:v}.4s, {:v}.16b, {:v}.16b",
            inout(vreg) sum,
            in(vreg) a,
            in(vreg) b,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sum
}

/// With one lane of `b` for all. It is not `pure`, so that it keeps its place among the others.
#[inline]
#[target_feature(enable = "dotprod")]
fn sdot_lane<const LANE: usize>(mut sum: int32x4_t, a: int32x4_t, b: int32x4_t) -> int32x4_t {
    // SAFETY: as above.
    unsafe {
        asm!(
            "sdot {:v}.4s, {:v}.16b, {:v}.4b[{}]",
            inout(vreg) sum,
            in(vreg) a,
            in(vreg) b,
            const LANE,
            options(nomem, nostack, preserves_flags),
        );
    }
    sum
}
