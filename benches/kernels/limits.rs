//! The fastest that a core can read memory, and multiply bytes.

use std::arch::asm;
use std::hint::black_box;
use tokenloom::kernels::{Isa, Line};

/// Multiplications and additions in one call of [`multiply`].
pub const OPERATIONS: f64 = (2 * 64 * CHAINS * STEPS) as f64;
const CHAINS: usize = 12;
const STEPS: usize = 4_000_000;

pub fn read(lines: &[Line]) {
    #[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2"))]
    unsafe fn sum(lines: &[Line]) -> i32 {
        bytemuck::cast_slice(lines).iter().fold(0, |sum, word: &i32| sum ^ word)
    }
    assert!(Isa::best().is_vectorized());
    // SAFETY: on x86, each vectorized set includes AVX2.
    black_box(unsafe { sum(lines) });
}

/// Repeats instructions that multiply so many `bytes`, on each of the [`CHAINS`] registers `\r`.
macro_rules! chains {
    ($bytes:literal, $($instruction:literal),*) => {
        for _ in 0..STEPS * 64 / $bytes {
            // SAFETY: an `Isa` exists only on a CPU that has its instructions, and these write only
            // registers that a call may write.
            unsafe {
                asm!(
                    ".irp r, 0,1,2,3,4,5,6,7,8,9,10,11", $($instruction,)* ".endr",
                    clobber_abi("C"),
                    options(raw, nomem, nostack),
                )
            }
        }
    };
}

pub fn multiply(isa: Isa) {
    match isa.name() {
        // Tiles are held to the same peak, which they should pass.
        #[cfg(target_arch = "x86_64")]
        "avx512" | "amx" => chains!(64, r"vpdpbusd zmm\r, zmm14, zmm15"),
        #[cfg(target_arch = "x86_64")]
        "avx-vnni" => chains!(32, r"{vex} vpdpbusd ymm\r, ymm14, ymm15"),
        // The least that a product takes without VNNI.
        #[cfg(target_arch = "x86_64")]
        "avx2" => chains!(32, "vpmaddubsw ymm13, ymm14, ymm15", r"vpaddw ymm\r, ymm\r, ymm13"),
        #[cfg(target_arch = "aarch64")]
        "neon" => chains!(16, ".arch_extension dotprod", r"sdot v\r\().4s, v14.16b, v15.16b"),
        other => panic!("the peak of {other} is not known"),
    }
}
