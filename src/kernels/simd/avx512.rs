//! AVX-512 with VNNI: a vector is one register.

use super::{Fetch, LANES, Simd, dot_bytes_by_quads, dot_widened_bf16};
use half::f16;
use std::arch::x86_64::*;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Avx512 {
    pub(super) is_zen: bool,
    has_bf16: bool,
}

impl Avx512 {
    pub(super) fn detect() -> Option<Avx512> {
        let present = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
            && is_x86_feature_detected!("avx512vnni");
        present.then(|| Avx512 {
            is_zen: __cpuid(0).ebx.to_le_bytes() == *b"Auth",
            has_bf16: is_x86_feature_detected!("avx512bf16"),
        })
    }

    pub fn enter<R>(self, body: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")]
        fn run<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: `detect` has seen each of these features.
        unsafe { run(body) }
    }
}

in_order!("avx512vnni", zmm_reg: Ints, vpdpbusd = "vpdpbusd", vpdpwssd = "vpdpwssd");
in_order!("avx512f", zmm_reg: Ints, vdpbf16ps = "vdpbf16ps");

type Floats = __m512;
type Ints = __m512i;

impl Simd for Avx512 {
    const REGISTERS: usize = 32;
    type Floats = Floats;
    type Ints = Ints;

    intrinsics! {
        fn splat(value: f32) -> Floats = _mm512_set1_ps(value);
        fn load(values: &[f32; LANES]) -> Floats = _mm512_loadu_ps(values.as_ptr());
        fn store(x: Floats, values: &mut [f32; LANES]) = _mm512_storeu_ps(values.as_mut_ptr(), x);
        fn load_halves(values: &[f16; LANES]) -> Floats =
            _mm512_cvtph_ps(_mm256_loadu_si256(values.as_ptr().cast()));
        fn add(a: Floats, b: Floats) -> Floats = _mm512_add_ps(a, b);
        fn sub(a: Floats, b: Floats) -> Floats = _mm512_sub_ps(a, b);
        fn mul(a: Floats, b: Floats) -> Floats = _mm512_mul_ps(a, b);
        fn div(a: Floats, b: Floats) -> Floats = _mm512_div_ps(a, b);
        fn mul_add(a: Floats, b: Floats, c: Floats) -> Floats = _mm512_fmadd_ps(a, b, c);
        fn max(a: Floats, b: Floats) -> Floats = _mm512_max_ps(a, b);
        fn at_least(a: Floats, b: Floats) -> u16 = _mm512_cmp_ps_mask::<_CMP_GE_OQ>(a, b);
        fn select(lanes: u16, a: Floats, b: Floats) -> Floats = _mm512_mask_blend_ps(lanes, b, a);
        fn round(x: Floats) -> Ints = _mm512_cvtps_epi32(x);
        fn convert(x: Ints) -> Floats = _mm512_cvtepi32_ps(x);
        fn bits(x: Floats) -> Ints = _mm512_castps_si512(x);
        fn floats(bits: Ints) -> Floats = _mm512_castsi512_ps(bits);

        fn splat_int(value: i32) -> Ints = _mm512_set1_epi32(value);
        fn load_bytes(bytes: &[u8; 4 * LANES]) -> Ints = _mm512_loadu_si512(bytes.as_ptr().cast());
        fn widen_shorts(values: &[u16; LANES]) -> Ints =
            _mm512_cvtepu16_epi32(_mm256_loadu_si256(values.as_ptr().cast()));
        fn store_ints(x: Ints, values: &mut [i32; LANES]) =
            _mm512_storeu_si512(values.as_mut_ptr().cast(), x);
        fn store_narrow(x: Ints, values: &mut [i8; LANES]) =
            _mm_storeu_si128(values.as_mut_ptr().cast(), _mm512_cvtepi32_epi8(x));
        fn store_shorts(x: Ints, values: &mut [i16; LANES]) =
            _mm256_storeu_si256(values.as_mut_ptr().cast(), _mm512_cvtepi32_epi16(x));
        fn add_ints(a: Ints, b: Ints) -> Ints = _mm512_add_epi32(a, b);
        fn sub_ints(a: Ints, b: Ints) -> Ints = _mm512_sub_epi32(a, b);
        fn and(a: Ints, b: Ints) -> Ints = _mm512_and_si512(a, b);
        fn or(a: Ints, b: Ints) -> Ints = _mm512_or_si512(a, b);
        fn shift_left(x: Ints, bits: usize) -> Ints =
            _mm512_sll_epi32(x, _mm_cvtsi32_si128(bits as i32));
        fn shift_right(x: Ints, bits: usize) -> Ints =
            _mm512_srl_epi32(x, _mm_cvtsi32_si128(bits as i32));
        fn shift_right_signed(x: Ints, bits: usize) -> Ints =
            _mm512_sra_epi32(x, _mm_cvtsi32_si128(bits as i32));
        fn round_nibbles(x: Ints) -> Ints = _mm512_mulhrs_epi16(x, _mm512_set1_epi16(1 << 11));
        fn scale_bytes(bytes: &[i8; 2 * LANES], factor: u8) -> Ints = _mm512_maddubs_epi16(
            _mm512_set1_epi8(factor as i8),
            _mm512_cvtepu8_epi16(_mm256_loadu_si256(bytes.as_ptr().cast())),
        );
        fn pair_shorts(a: Ints, b: Ints) -> Ints =
            _mm512_mask_blend_epi16(0xAAAA_AAAA, a, _mm512_slli_epi32::<16>(b));
        fn dot_shorts(sum: Ints, a: Ints, b: Ints) -> Ints = vpdpwssd(sum, a, b);
        fn add_shorts(a: Ints, b: Ints) -> Ints = _mm512_add_epi16(a, b);
        fn mul_shorts(a: Ints, b: Ints) -> Ints = _mm512_mullo_epi16(a, b);
        fn look_up(table: &[u8; 16], indices: Ints) -> Ints = {
            let table = _mm512_broadcast_i32x4(_mm_loadu_si128(table.as_ptr().cast()));
            _mm512_shuffle_epi8(table, indices)
        };
        fn add_bytes(a: Ints, b: Ints) -> Ints = _mm512_add_epi8(a, b);
        fn dot_quads(sum: Ints, unsigned: Ints, signed: Ints) -> Ints =
            vpdpbusd(sum, unsigned, signed);

        fn exchange(a: Ints, b: Ints, run: usize) -> [Ints; 2] = {
            let lane = _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
            let step = _mm512_set1_epi32(run as i32);
            let odd = _mm512_test_epi32_mask(lane, step);
            let from_b = _mm512_set1_epi32((LANES - run) as i32);
            let first = _mm512_mask_add_epi32(lane, odd, lane, from_b);
            let second = _mm512_add_epi32(first, step);
            [_mm512_permutex2var_epi32(a, first, b), _mm512_permutex2var_epi32(a, second, b)]
        };

        fn prefetch(address: *const u8, when: Fetch) = match when {
            Fetch::Soon => _mm_prefetch::<_MM_HINT_T0>(address.cast()),
            Fetch::Later => _mm_prefetch::<_MM_HINT_T1>(address.cast()),
        };
    }

    #[inline(always)]
    fn multiplies_bf16(self) -> bool {
        self.has_bf16
    }

    #[inline(always)]
    fn dot_bf16(self, sum: Floats, a: Ints, b: Ints) -> Floats {
        if !self.has_bf16 {
            return dot_widened_bf16(self, sum, a, b);
        }
        // SAFETY: `detect` has seen the instruction.
        self.floats(unsafe { vdpbf16ps(self.bits(sum), a, b) })
    }

    #[inline(always)]
    fn dot_bytes<const V: usize, const T: usize>(
        self,
        sums: &mut [[Ints; V]; T],
        weights: &[[Ints; V]],
        inputs: [&[i32]; T],
        _bits: usize,
    ) {
        dot_bytes_by_quads(self, sums, weights, inputs);
    }
}
