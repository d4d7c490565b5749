//! The fastest that a core can read memory, and multiply bytes.

use std::arch::x86_64::*;
use std::hint::black_box;
use tokenloom::kernels::{Isa, Line};

/// Multiplications and additions in one call of [`multiply`].
pub const OPERATIONS: f64 = (2 * 64 * CHAINS * STEPS) as f64;
const CHAINS: usize = 12;
const STEPS: usize = 4_000_000;

pub fn read(lines: &[Line]) {
    #[target_feature(enable = "avx2")]
    fn sum(lines: &[Line]) -> i32 {
        bytemuck::cast_slice(lines).iter().fold(0, |sum, word: &i32| sum ^ word)
    }
    assert!(is_x86_feature_detected!("avx2"));
    // SAFETY: just checked.
    black_box(unsafe { sum(lines) });
}

pub fn multiply(isa: Isa) {
    // SAFETY: an `Isa` exists only on a CPU that has its instructions.
    unsafe {
        match isa.name() {
            "avx512" => vnni(),
            "avx2" => avx2(),
            other => panic!("the peak of {other} is not known"),
        }
    }
}

#[target_feature(enable = "avx512f,avx512vnni")]
fn vnni() {
    let (mut sums, x) = black_box(([_mm512_set1_epi8(1); CHAINS], _mm512_set1_epi8(1)));
    for _ in 0..STEPS {
        for sum in &mut sums {
            *sum = _mm512_dpbusd_epi32(*sum, x, x);
        }
    }
    black_box(sums);
}

/// `vpmaddubsw` and a 16-bit add: the least that a product takes without VNNI.
#[target_feature(enable = "avx2")]
fn avx2() {
    let (mut sums, x) = black_box(([_mm256_set1_epi8(1); CHAINS], _mm256_set1_epi8(1)));
    for _ in 0..2 * STEPS {
        for sum in &mut sums {
            *sum = _mm256_add_epi16(*sum, _mm256_maddubs_epi16(x, *sum));
        }
    }
    black_box(sums);
}
