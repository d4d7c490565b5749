//! Intel's AMX: eight registers that each hold a small matrix, and a product of two of them.
//!
//! Stable Rust has no intrinsics for it, so the compiler never touches those registers itself.

#[cfg(test)]
pub mod model;

use std::arch::asm;
use std::arch::x86_64::__cpuid_count;
use std::cell::Cell;
use std::marker::PhantomData;

/// The tile instructions that a kernel needs. Each names its registers by number.
pub trait Tiles {
    /// Fills a tile from rows that begin `stride` words apart.
    fn load<const TILE: usize>(&mut self, words: &[i32], stride: usize);
    fn store<const TILE: usize>(&mut self, words: &mut [i32], stride: usize);
    fn zero<const TILE: usize>(&mut self);
    /// Adds to `SUMS[m][n]`, for every `k`, the four products of the signed bytes in the words
    /// `A[m][k]` and `B[k][n]`.
    fn dot<const SUMS: usize, const A: usize, const B: usize>(&mut self);
}

/// The shape of each tile, as `ldtilecfg` reads it.
#[derive(Clone, Copy, bytemuck::NoUninit)]
#[repr(C, align(64))]
pub struct Config {
    palette: u8,
    reserved: [u8; 15],
    row_bytes: [u16; 16],
    rows: [u8; 16],
}

impl Config {
    /// From each tile's rows, and the words in a row: 16 at most of either.
    pub const fn new(shapes: [(usize, usize); 8]) -> Config {
        let mut config =
            Config { palette: 1, reserved: [0; 15], row_bytes: [0; 16], rows: [0; 16] };
        let mut tile = 0;
        while tile < shapes.len() {
            let (rows, words) = shapes[tile];
            assert!(matches!((rows, words), (1..=16, 1..=16)));
            (config.rows[tile], config.row_bytes[tile]) = (rows as u8, 4 * words as u16);
            tile += 1;
        }
        config
    }

    /// The words from a tile's first in memory to its last.
    #[inline(always)]
    fn extent(&self, tile: usize, stride: usize) -> usize {
        let last_row = stride.saturating_mul(usize::from(self.rows[tile]) - 1);
        last_row.saturating_add(usize::from(self.row_bytes[tile]) / 4)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Amx(());

impl Amx {
    /// Also asks the system for the tiles, which makes every signal's frame 8 KiB larger. The CPU
    /// must have AVX-512, and so that leaf of `cpuid`.
    pub(super) fn detect() -> Option<Amx> {
        const TILE_AND_INT8: u32 = 0b11 << 24;
        let present = __cpuid_count(7, 0).edx & TILE_AND_INT8 == TILE_AND_INT8;
        (present && is_permitted()).then_some(Amx(()))
    }

    /// Sets up this thread's tiles, for one product. Between products the system then need not save
    /// them, and other code may use them as it likes.
    #[inline(always)]
    pub fn claim(self, config: &'static Config) -> Registers {
        assert!(!IS_CLAIMED.replace(true), "the tiles are in use");
        // SAFETY: `detect` has seen the instructions, and `Config::new` makes only valid shapes.
        unsafe {
            asm!("ldtilecfg [{}]", in(reg) config, options(readonly, nostack, preserves_flags))
        };
        Registers { config, thread: PhantomData }
    }
}

/// Linux 5.16 and later grant the tiles to a whole process at once, and kill one that has not asked.
#[cfg(target_os = "linux")]
fn is_permitted() -> bool {
    const ARCH_REQ_XCOMP_PERM: libc::c_long = 0x1023;
    const XFEATURE_XTILEDATA: libc::c_long = 18;
    // SAFETY: the call takes no pointer.
    unsafe { libc::syscall(libc::SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA) == 0 }
}

#[cfg(not(target_os = "linux"))]
fn is_permitted() -> bool {
    false
}

/// One thread's tiles, while they have these shapes.
pub struct Registers {
    config: &'static Config,
    thread: PhantomData<*mut ()>,
}

thread_local!(static IS_CLAIMED: Cell<bool> = const { Cell::new(false) });

impl Drop for Registers {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: there are tiles, and nothing needs them any more.
        unsafe { asm!("tilerelease", options(nomem, nostack, preserves_flags)) };
        IS_CLAIMED.set(false);
    }
}

impl Tiles for Registers {
    #[inline(always)]
    fn load<const TILE: usize>(&mut self, words: &[i32], stride: usize) {
        let words = &words[..self.config.extent(TILE, stride)];
        // SAFETY: the tiles are set up, and every row lies within `words`.
        unsafe {
            asm!(
                "tileloadd tmm{}, [{} + 4 * {}]",
                const TILE,
                in(reg) words.as_ptr(),
                in(reg) stride,
                options(readonly, nostack, preserves_flags),
            );
        }
    }

    #[inline(always)]
    fn store<const TILE: usize>(&mut self, words: &mut [i32], stride: usize) {
        let words = &mut words[..self.config.extent(TILE, stride)];
        // SAFETY: as above.
        unsafe {
            asm!(
                "tilestored [{} + 4 * {}], tmm{}",
                in(reg) words.as_mut_ptr(),
                in(reg) stride,
                const TILE,
                options(nostack, preserves_flags),
            );
        }
    }

    #[inline(always)]
    fn zero<const TILE: usize>(&mut self) {
        // SAFETY: the tiles are set up, and it touches nothing else.
        unsafe { asm!("tilezero tmm{}", const TILE, options(nomem, nostack, preserves_flags)) };
    }

    #[inline(always)]
    fn dot<const SUMS: usize, const A: usize, const B: usize>(&mut self) {
        // SAFETY: as above. The CPU itself checks that the shapes match.
        unsafe {
            asm!(
                "tdpbssd tmm{}, tmm{}, tmm{}",
                const SUMS,
                const A,
                const B,
                options(nomem, nostack, preserves_flags),
            );
        }
    }
}
