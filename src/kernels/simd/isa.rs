//! The choice among instruction sets.

#[cfg(target_arch = "aarch64")]
use super::neon::Neon;
use super::portable::Portable;
use super::{Fetch, Line, Simd};
#[cfg(target_arch = "x86_64")]
use super::{
    amx::Amx,
    avx2::{Avx2, AvxVnni},
    avx512::Avx512,
};
use std::sync::LazyLock;

/// An instruction set that this CPU has: only detection makes one. A set that extends another
/// holds that one too, and leaves to it whatever the extension would not speed up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Isa {
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512),
    #[cfg(target_arch = "x86_64")]
    AvxVnni(Avx2, AvxVnni),
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2),
    /// Never the best, until it has been measured on a CPU that has it.
    #[cfg(target_arch = "x86_64")]
    Amx(Avx512, Amx),
    #[cfg(target_arch = "aarch64")]
    Neon(Neon),
    /// Plain Rust: the meaning of each operation, which tests hold the others to.
    Portable(Portable),
}

/// Compiles `$body` once for each instruction set, and runs the version for `$isa`.
///
/// Only inlined code gets the set's instructions. So every function that takes a [`Simd`] is
/// `#[inline(always)]`, and loops are written as loops, not as closures for iterators.
macro_rules! vectorize {
    ($isa:expr, |$simd:ident| $body:expr) => {{
        use $crate::kernels::Isa;
        match $isa {
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512($simd) | Isa::Amx($simd, _) => $simd.enter(
                #[inline(always)]
                || $body,
            ),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2($simd) | Isa::AvxVnni($simd, _) => $simd.enter(
                #[inline(always)]
                || $body,
            ),
            #[cfg(target_arch = "aarch64")]
            Isa::Neon($simd) => $simd.enter(
                #[inline(always)]
                || $body,
            ),
            Isa::Portable($simd) => $simd.enter(|| $body),
        }
    }};
}
pub(in crate::kernels) use vectorize;

/// [`vectorize`] for a body that spends its time in dot products. Only these are worth a version
/// for AVX-VNNI.
macro_rules! vectorize_dots {
    ($isa:expr, |$simd:ident| $body:expr) => {
        match $isa {
            #[cfg(target_arch = "x86_64")]
            $crate::kernels::Isa::AvxVnni(_, $simd) => $simd.enter(
                #[inline(always)]
                || $body,
            ),
            other => $crate::kernels::simd::vectorize!(other, |$simd| $body),
        }
    };
}
pub(in crate::kernels) use vectorize_dots;

impl Isa {
    /// The sets of this CPU, in order of preference. Each is detected only once it is reached.
    pub fn available() -> impl Iterator<Item = Isa> {
        let sets: [fn() -> Option<Isa>; _] = [
            #[cfg(target_arch = "x86_64")]
            || Some(Isa::Avx512(Avx512::detect()?)),
            #[cfg(target_arch = "x86_64")]
            || Some(Isa::AvxVnni(Avx2::detect()?, AvxVnni::detect()?)),
            #[cfg(target_arch = "x86_64")]
            || Some(Isa::Avx2(Avx2::detect()?)),
            #[cfg(target_arch = "x86_64")]
            || Some(Isa::Amx(Avx512::detect()?, Amx::detect()?)),
            #[cfg(target_arch = "aarch64")]
            || Some(Isa::Neon(Neon::detect()?)),
            || Some(Isa::Portable(Portable)),
        ];
        sets.into_iter().filter_map(|detect| detect())
    }

    pub fn best() -> Isa {
        // Every request asks, and in a virtual machine `cpuid` traps to the host.
        static BEST: LazyLock<Isa> =
            LazyLock::new(|| Isa::available().next().expect("the portable set runs anywhere"));
        *BEST
    }

    pub fn name(self) -> &'static str {
        match self {
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512(_) => "avx512",
            #[cfg(target_arch = "x86_64")]
            Isa::AvxVnni(..) => "avx-vnni",
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2(_) => "avx2",
            #[cfg(target_arch = "x86_64")]
            Isa::Amx(..) => "amx",
            #[cfg(target_arch = "aarch64")]
            Isa::Neon(_) => "neon",
            Isa::Portable(_) => "portable",
        }
    }

    /// Starts to bring some memory into the cache.
    pub fn prefetch(self, lines: &[Line]) {
        vectorize!(self, |s| s.prefetch_lines(lines.as_ptr(), lines.len(), Fetch::Later))
    }

    /// Whether vectors can be added without holding up the multipliers.
    pub fn has_spare_adders(self) -> bool {
        #[cfg(target_arch = "x86_64")]
        if let Isa::Avx512(set) = self {
            return set.is_zen;
        }
        false
    }

    /// Whether one instruction multiplies pairs of bfloat16s.
    pub fn multiplies_bf16(self) -> bool {
        vectorize!(self, |s| s.multiplies_bf16())
    }

    /// About how many tokens a quantized weight multiplies in the time that one byte takes to read.
    pub fn tokens_per_byte(self) -> f32 {
        match self {
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512(_) | Isa::Amx(..) => 16.0,
            #[cfg(target_arch = "x86_64")]
            Isa::AvxVnni(..) => 8.0,
            _ => 5.0,
        }
    }

    pub fn is_vectorized(self) -> bool {
        !matches!(self, Isa::Portable(_))
    }
}
