//! AVX2 with FMA and F16C, and the same with AVX-VNNI's dot products: a vector is two registers.

use super::{Fetch, LANES, Simd, dot_bytes_by_quads, unroll};
use half::f16;
use std::arch::x86_64::*;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Avx<const VNNI: bool>(());
pub type Avx2 = Avx<false>;
pub type AvxVnni = Avx<true>;

impl<const VNNI: bool> Avx<VNNI> {
    pub(super) fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c")
            && (!VNNI || is_x86_feature_detected!("avxvnni"));
        present.then_some(Avx(()))
    }
}

impl Avx2 {
    pub fn enter<R>(self, body: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c")]
        fn run<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: `detect` has seen each of these features.
        unsafe { run(body) }
    }
}

impl AvxVnni {
    pub fn enter<R>(self, body: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c,avxvnni")]
        fn run<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: `detect` has seen each of these features.
        unsafe { run(body) }
    }
}

// Without the prefix, these would be AVX-512's instructions of the same name.
in_order!("avxvnni", ymm_reg: __m256i, vpdpbusd = "{{vex}} vpdpbusd", vpdpwssd = "{{vex}} vpdpwssd");

type Floats = [__m256; 2];
type Ints = [__m256i; 2];

/// Evaluates an expression for both halves of a vector.
macro_rules! halves {
    ($half:ident => $body:expr) => {
        [halves!($half = 0 => $body), halves!($half = 1 => $body)]
    };
    ($half:ident = $index:literal => $body:expr) => {{
        let $half: usize = $index;
        $body
    }};
}

impl<const VNNI: bool> Simd for Avx<VNNI> {
    const REGISTERS: usize = 8;
    const CENTERS_BYTES: bool = !VNNI;
    type Floats = Floats;
    type Ints = Ints;

    intrinsics! {
        fn splat(value: f32) -> Floats = [_mm256_set1_ps(value); 2];
        fn load(values: &[f32; LANES]) -> Floats =
            halves!(h => _mm256_loadu_ps(values.as_ptr().add(8 * h)));
        fn store(x: Floats, values: &mut [f32; LANES]) =
            values.as_mut_ptr().cast::<Floats>().write_unaligned(x);
        fn load_halves(values: &[f16; LANES]) -> Floats =
            halves!(h => _mm256_cvtph_ps(_mm_loadu_si128(values.as_ptr().add(8 * h).cast())));
        fn add(a: Floats, b: Floats) -> Floats = halves!(h => _mm256_add_ps(a[h], b[h]));
        fn sub(a: Floats, b: Floats) -> Floats = halves!(h => _mm256_sub_ps(a[h], b[h]));
        fn mul(a: Floats, b: Floats) -> Floats = halves!(h => _mm256_mul_ps(a[h], b[h]));
        fn div(a: Floats, b: Floats) -> Floats = halves!(h => _mm256_div_ps(a[h], b[h]));
        fn mul_add(a: Floats, b: Floats, c: Floats) -> Floats =
            halves!(h => _mm256_fmadd_ps(a[h], b[h], c[h]));
        fn max(a: Floats, b: Floats) -> Floats = halves!(h => _mm256_max_ps(a[h], b[h]));
        fn at_least(a: Floats, b: Floats) -> u16 = u16::from_le_bytes(
            halves!(h => _mm256_movemask_ps(_mm256_cmp_ps::<_CMP_GE_OQ>(a[h], b[h])) as u8),
        );
        fn select(lanes: u16, a: Floats, b: Floats) -> Floats = halves!(h => {
            let to_sign = _mm256_setr_epi32(31, 30, 29, 28, 27, 26, 25, 24);
            let signs = _mm256_sllv_epi32(_mm256_set1_epi32(i32::from(lanes) >> (8 * h)), to_sign);
            _mm256_blendv_ps(b[h], a[h], _mm256_castsi256_ps(signs))
        });
        fn round(x: Floats) -> Ints = halves!(h => _mm256_cvtps_epi32(x[h]));
        fn convert(x: Ints) -> Floats = halves!(h => _mm256_cvtepi32_ps(x[h]));
        fn bits(x: Floats) -> Ints = halves!(h => _mm256_castps_si256(x[h]));
        fn floats(bits: Ints) -> Floats = halves!(h => _mm256_castsi256_ps(bits[h]));

        fn splat_int(value: i32) -> Ints = [_mm256_set1_epi32(value); 2];
        fn load_bytes(bytes: &[u8; 4 * LANES]) -> Ints =
            halves!(h => _mm256_loadu_si256(bytes.as_ptr().add(32 * h).cast()));
        fn widen_shorts(values: &[u16; LANES]) -> Ints =
            halves!(h => _mm256_cvtepu16_epi32(_mm_loadu_si128(values.as_ptr().add(8 * h).cast())));
        fn store_ints(x: Ints, values: &mut [i32; LANES]) =
            values.as_mut_ptr().cast::<Ints>().write_unaligned(x);
        fn store_narrow(x: Ints, values: &mut [i8; LANES]) = {
            let [low, high] = to_shorts(x);
            _mm_storeu_si128(values.as_mut_ptr().cast(), _mm_packs_epi16(low, high))
        };
        fn store_shorts(x: Ints, values: &mut [i16; LANES]) =
            values.as_mut_ptr().cast::<[__m128i; 2]>().write_unaligned(to_shorts(x));
        fn add_ints(a: Ints, b: Ints) -> Ints = halves!(h => _mm256_add_epi32(a[h], b[h]));
        fn sub_ints(a: Ints, b: Ints) -> Ints = halves!(h => _mm256_sub_epi32(a[h], b[h]));
        fn and(a: Ints, b: Ints) -> Ints = halves!(h => _mm256_and_si256(a[h], b[h]));
        fn or(a: Ints, b: Ints) -> Ints = halves!(h => _mm256_or_si256(a[h], b[h]));
        fn shift_left(x: Ints, bits: usize) -> Ints =
            halves!(h => _mm256_sll_epi32(x[h], _mm_cvtsi32_si128(bits as i32)));
        fn shift_right(x: Ints, bits: usize) -> Ints =
            halves!(h => _mm256_srl_epi32(x[h], _mm_cvtsi32_si128(bits as i32)));
        fn shift_right_signed(x: Ints, bits: usize) -> Ints =
            halves!(h => _mm256_sra_epi32(x[h], _mm_cvtsi32_si128(bits as i32)));
        fn round_nibbles(x: Ints) -> Ints =
            halves!(h => _mm256_mulhrs_epi16(x[h], _mm256_set1_epi16(1 << 11)));
        fn scale_bytes(bytes: &[i8; 2 * LANES], factor: u8) -> Ints = halves!(h => {
            let wide = _mm256_cvtepu8_epi16(_mm_loadu_si128(bytes.as_ptr().add(16 * h).cast()));
            _mm256_maddubs_epi16(_mm256_set1_epi8(factor as i8), wide)
        });
        fn pair_shorts(a: Ints, b: Ints) -> Ints =
            halves!(h => _mm256_blend_epi16::<0xAA>(a[h], _mm256_slli_epi32::<16>(b[h])));
        fn dot_shorts(sum: Ints, a: Ints, b: Ints) -> Ints = halves!(h => match VNNI {
            true => vpdpwssd(sum[h], a[h], b[h]),
            false => in_place(_mm256_add_epi32(sum[h], _mm256_madd_epi16(a[h], b[h]))),
        });
        fn add_shorts(a: Ints, b: Ints) -> Ints = halves!(h => in_place(_mm256_add_epi16(a[h], b[h])));
        fn mul_shorts(a: Ints, b: Ints) -> Ints = halves!(h => _mm256_mullo_epi16(a[h], b[h]));
        fn look_up(table: &[u8; 16], indices: Ints) -> Ints = {
            let table = _mm256_broadcastsi128_si256(_mm_loadu_si128(table.as_ptr().cast()));
            halves!(h => _mm256_shuffle_epi8(table, indices[h]))
        };
        fn add_bytes(a: Ints, b: Ints) -> Ints = halves!(h => _mm256_add_epi8(a[h], b[h]));
        fn dot_quads(sum: Ints, unsigned: Ints, signed: Ints) -> Ints = halves!(h => if VNNI {
            vpdpbusd(sum[h], unsigned[h], signed[h])
        } else {
            // One product in each 16-bit sum cannot saturate.
            let mut sum = sum[h];
            for byte in [0x00FF, !0x00FF] {
                let part = _mm256_and_si256(unsigned[h], _mm256_set1_epi16(byte));
                let products = _mm256_maddubs_epi16(part, signed[h]);
                sum = _mm256_add_epi32(sum, _mm256_madd_epi16(products, _mm256_set1_epi16(1)));
            }
            sum
        });

        fn exchange(a: Ints, b: Ints, run: usize) -> [Ints; 2] = match run {
            1 => [
                halves!(h => _mm256_blend_epi32::<0xAA>(a[h], _mm256_slli_epi64::<32>(b[h]))),
                halves!(h => _mm256_blend_epi32::<0xAA>(_mm256_srli_epi64::<32>(a[h]), b[h])),
            ],
            2 => [
                halves!(h => _mm256_unpacklo_epi64(a[h], b[h])),
                halves!(h => _mm256_unpackhi_epi64(a[h], b[h])),
            ],
            4 => [
                halves!(h => _mm256_permute2x128_si256::<0x20>(a[h], b[h])),
                halves!(h => _mm256_permute2x128_si256::<0x31>(a[h], b[h])),
            ],
            _ => [[a[0], b[0]], [a[1], b[1]]],
        };

        fn prefetch(address: *const u8, when: Fetch) = match when {
            Fetch::Soon => _mm_prefetch::<_MM_HINT_T0>(address.cast()),
            Fetch::Later => _mm_prefetch::<_MM_HINT_T1>(address.cast()),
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
        if VNNI {
            return dot_bytes_by_quads(self, sums, weights, inputs);
        }
        // So many pairs of products fit a 16-bit sum.
        let run = 1 << 7usize.saturating_sub(bits);
        let mut shorts = [[self.splat_int(0); V]; T];
        unroll!(i in [0, 1, 2, 3, 4, 5, 6, 7] => if i < weights.len() {
            for t in 0..T {
                let input = self.splat_int(inputs[t][i]);
                for v in 0..V {
                    let pairs = self.multiply_pairs(weights[i][v], input, bits);
                    let sum = &mut shorts[t][v];
                    *sum = if i.is_multiple_of(run) { pairs } else { self.add_shorts(*sum, pairs) };
                    if (i + 1).is_multiple_of(run) || i + 1 == weights.len() {
                        sums[t][v] = self.dot_shorts(sums[t][v], *sum, self.splat_int(0x0001_0001));
                    }
                }
            }
        });
    }
}

impl<const VNNI: bool> Avx<VNNI> {
    intrinsics! {
        fn multiply_pairs(weights: Ints, inputs: Ints, bits: usize) -> Ints = halves!(h => {
            if bits < 8 {
                _mm256_maddubs_epi16(weights[h], inputs[h])
            } else {
                // Whole bytes would saturate. Centered ones do not, but leave their sign to the input.
                let centered = _mm256_xor_si256(weights[h], _mm256_set1_epi8(i8::MIN));
                _mm256_maddubs_epi16(_mm256_abs_epi8(centered), _mm256_sign_epi8(inputs[h], centered))
            }
        });
    }
}

#[inline]
#[target_feature(enable = "avx2")]
fn to_shorts(x: Ints) -> [__m128i; 2] {
    halves!(h => _mm_packs_epi32(_mm256_castsi256_si128(x[h]), _mm256_extracti128_si256::<1>(x[h])))
}

/// Keeps a sum in its place in the code. Left to itself, the compiler regroups the additions into
/// trees, which need more registers than there are.
#[inline]
#[target_feature(enable = "avx2")]
fn in_place(mut sum: __m256i) -> __m256i {
    // SAFETY: there is no instruction.
    unsafe {
        std::arch::asm!("/* {} */", inout(ymm_reg) sum, options(nomem, nostack, preserves_flags))
    };
    sum
}
