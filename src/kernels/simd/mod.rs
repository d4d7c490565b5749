//! The few vector operations that the kernels are written in.

/// Implements [`Simd`] methods as inlined expressions of intrinsics.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! intrinsics {
    ($(fn $name:ident($($arg:ident: $type:ty),*) $(-> $result:ty)? = $body:expr;)*) => {$(
        #[inline(always)]
        fn $name(self, $($arg: $type),*) $(-> $result)? {
            // SAFETY: `self` exists only on a CPU with these instructions, and each pointer comes
            // from a reference to an array of the vector's size.
            unsafe { $body }
        }
    )*};
}

/// Defines an x86 dot product that is kept whole and in its place. Left to itself, the compiler runs
/// each chain of sums to its end before the next, spills registers to do so, and loses the overlap
/// that hides their latency. It also splits `vpdpwssd` in two.
#[cfg(target_arch = "x86_64")]
macro_rules! in_order {
    ($feature:literal, $class:ident: $type:ty, $($name:ident = $instruction:literal),*) => {$(
        #[inline]
        #[target_feature(enable = $feature)]
        fn $name(mut sum: $type, a: $type, b: $type) -> $type {
            // SAFETY: the instruction is enabled here, and touches only these registers.
            unsafe {
                std::arch::asm!(
                    concat!($instruction, " {}, {}, {}"),
                    inout($class) sum,
                    in($class) a,
                    in($class) b,
                    options(nomem, nostack, preserves_flags),
                );
            }
            sum
        }
    )*};
}

#[cfg(target_arch = "x86_64")]
#[allow(unsafe_code)]
pub mod amx;
#[cfg(target_arch = "x86_64")]
#[allow(unsafe_code)]
mod avx2;
#[cfg(target_arch = "x86_64")]
#[allow(unsafe_code)]
mod avx512;
mod isa;
#[cfg(target_arch = "aarch64")]
#[allow(unsafe_code)]
mod neon;
mod portable;
#[cfg(test)]
mod tests;

pub use isa::Isa;
pub(super) use isa::{vectorize, vectorize_dots};

use half::f16;
use std::hint::black_box;

pub const LANES: usize = 16;

/// The bits of one vector, on a cache line of their own.
#[derive(Clone, Copy, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
pub struct Line(pub [i32; LANES]);

/// Operations on vectors of [`LANES`] 32-bit lanes.
pub trait Simd: Copy {
    /// How many such vectors the registers hold.
    const REGISTERS: usize;
    /// Whether [`dot_bytes`](Self::dot_bytes) takes 128 off 8-bit weights, for want of an
    /// instruction that multiplies whole bytes of which only one has a sign.
    const CENTERS_BYTES: bool = false;
    type Floats: Copy;
    type Ints: Copy;

    fn splat(self, value: f32) -> Self::Floats;
    fn load(self, values: &[f32; LANES]) -> Self::Floats;
    fn store(self, x: Self::Floats, values: &mut [f32; LANES]);
    fn load_halves(self, values: &[f16; LANES]) -> Self::Floats;
    fn add(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn sub(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn mul(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn div(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// `a * b + c`, rounded once.
    fn mul_add(self, a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats;
    /// Gives `b` if either is NaN.
    fn max(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// A bit for each lane in which `a >= b`.
    fn at_least(self, a: Self::Floats, b: Self::Floats) -> u16;
    /// `a` in the lanes whose bit is set, and `b` in the others.
    fn select(self, lanes: u16, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// To the nearest integer, ties to even. Sets differ on NaN, and above `i32`'s range.
    fn round(self, x: Self::Floats) -> Self::Ints;
    fn convert(self, x: Self::Ints) -> Self::Floats;
    fn bits(self, x: Self::Floats) -> Self::Ints;
    fn floats(self, bits: Self::Ints) -> Self::Floats;

    fn splat_int(self, value: i32) -> Self::Ints;
    fn load_bytes(self, bytes: &[u8; 4 * LANES]) -> Self::Ints;
    /// Gives each value a lane, with zeros above it.
    fn widen_shorts(self, values: &[u16; LANES]) -> Self::Ints;
    fn store_ints(self, x: Self::Ints, values: &mut [i32; LANES]);
    /// Stores each lane, which must lie in `i8`'s range, as one byte.
    fn store_narrow(self, x: Self::Ints, values: &mut [i8; LANES]);
    /// The same in `i16`'s range, as two bytes.
    fn store_shorts(self, x: Self::Ints, values: &mut [i16; LANES]);
    fn add_ints(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    fn sub_ints(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    fn and(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    fn or(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    fn shift_left(self, x: Self::Ints, bits: usize) -> Self::Ints;
    /// Shifts zeros in.
    fn shift_right(self, x: Self::Ints, bits: usize) -> Self::Ints;
    /// Copies the sign in.
    fn shift_right_signed(self, x: Self::Ints, bits: usize) -> Self::Ints;
    /// Divides each `i16` by 16, to the nearest integer, ties upward.
    fn round_nibbles(self, x: Self::Ints) -> Self::Ints;
    /// Each of `bytes` times `factor`, as an `i16`.
    fn scale_bytes(self, bytes: &[i8; 2 * LANES], factor: u8) -> Self::Ints;
    /// The low 16 bits of each lane of `a` and of `b`, side by side.
    fn pair_shorts(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    /// Adds to each lane of `sum` the two products of the `i16`s in that lane of `a` and `b`.
    fn dot_shorts(self, sum: Self::Ints, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    /// Wraps around within each `i16`.
    fn add_shorts(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    /// The low 16 bits of each product of `i16`s.
    fn mul_shorts(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    /// Replaces each byte, which is below 16, by that entry of the `table`.
    fn look_up(self, table: &[u8; 16], indices: Self::Ints) -> Self::Ints;
    /// Wraps around within each byte.
    fn add_bytes(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    /// Adds to each lane of `sum` the four products of the bytes in that lane of the others.
    fn dot_quads(self, sum: Self::Ints, unsigned: Self::Ints, signed: Self::Ints) -> Self::Ints;

    /// Cuts both vectors into runs of `run` lanes (1, 2, 4 or 8), and swaps the odd runs of `a`
    /// with the even runs of `b`.
    fn exchange(self, a: Self::Ints, b: Self::Ints, run: usize) -> [Self::Ints; 2];

    /// Adds to each lane of `sums[t][v]`, for every `i`, the four products of the unsigned bytes in
    /// that lane of `weights[i][v]` and the signed bytes of `inputs[t][i]`. The weights have at
    /// most `bits` bits, no input is -128, and there are four or eight of `i`.
    fn dot_bytes<const V: usize, const T: usize>(
        self,
        sums: &mut [[Self::Ints; V]; T],
        weights: &[[Self::Ints; V]],
        inputs: [&[i32]; T],
        bits: usize,
    );

    /// Whether [`dot_bf16`](Self::dot_bf16) is one instruction.
    #[inline(always)]
    fn multiplies_bf16(self) -> bool {
        false
    }

    /// Adds to each lane of `sum` the two products of the bfloat16s in that lane of `a` and `b`,
    /// the high ones first. Subnormal numbers may count as zero.
    #[inline(always)]
    fn dot_bf16(self, sum: Self::Floats, a: Self::Ints, b: Self::Ints) -> Self::Floats {
        dot_widened_bf16(self, sum, a, b)
    }

    /// The low and the high bfloat16 of each lane.
    #[inline(always)]
    fn widen_bf16(self, pairs: Self::Ints) -> [Self::Floats; 2] {
        let high = self.and(pairs, self.splat_int(!0xFFFF));
        [self.floats(self.shift_left(pairs, 16)), self.floats(high)]
    }

    /// Starts to bring a cache line near. The address need not be valid.
    fn prefetch(self, address: *const u8, when: Fetch);

    #[inline(always)]
    fn prefetch_lines(self, first: *const Line, count: usize, when: Fetch) {
        // Kept a loop: from one instruction that steps line by line the hardware sees a stream,
        // and joins in. Unrolled, this costs a quarter of the bandwidth.
        for line in 0..black_box(count) {
            self.prefetch(first.wrapping_add(black_box(line)).cast(), when);
        }
    }

    #[inline(always)]
    fn load_line(self, line: &Line) -> Self::Ints {
        self.load_bytes(bytemuck::cast_ref(line))
    }

    #[inline(always)]
    fn store_line(self, x: Self::Ints, line: &mut Line) {
        self.store_ints(x, &mut line.0);
    }

    #[inline(always)]
    fn lanes(self, x: Self::Floats) -> [f32; LANES] {
        let mut values = [0.0; LANES];
        self.store(x, &mut values);
        values
    }

    #[inline(always)]
    fn abs(self, x: Self::Floats) -> Self::Floats {
        self.floats(self.and(self.bits(x), self.splat_int(i32::MAX)))
    }

    /// 2 to the power of `exponent`, which lies in -127..=127. The least gives zero.
    #[inline(always)]
    fn power_of_two(self, exponent: Self::Ints) -> Self::Floats {
        self.floats(self.shift_left(self.add_ints(exponent, self.splat_int(127)), 23))
    }

    /// 2 to the power of `x`, which is at most 127, to about one part in four million. Gives
    /// exactly zero from -127 down.
    #[inline(always)]
    fn exp2(self, x: Self::Floats) -> Self::Floats {
        let x = self.max(self.splat(-127.0), x);
        let whole = self.round(x);
        let fraction = self.sub(x, self.convert(whole));
        // A minimax fit on -0.5..=0.5.
        let mut power = self.splat(0.001_326_472_7);
        for term in [0.009_671_513, 0.055_507_336, 0.240_222_42, std::f32::consts::LN_2, 1.0] {
            power = self.mul_add(power, fraction, self.splat(term));
        }
        self.mul(power, self.power_of_two(whole))
    }

    /// Folds the lanes of `x` into one value, which fills every lane of the result.
    #[inline(always)]
    fn fold(self, x: Self::Floats, how: Fold) -> Self::Floats {
        let mut x = self.bits(x);
        for run in [8, 4, 2, 1] {
            x = how.join(self, self.exchange(x, x, run));
        }
        self.floats(x)
    }

    /// Folds the lanes of each vector, for a quarter of what that costs one by one. Lane `i` of
    /// the result belongs to `vectors[i]`.
    #[inline(always)]
    fn fold_each(self, mut vectors: [Self::Ints; LANES], how: Fold) -> Self::Ints {
        unroll!(run in [8, 4, 2, 1] => for i in 0..run {
            vectors[i] = how.join(self, self.exchange(vectors[i], vectors[i + run], run));
        });
        vectors[0]
    }

    #[inline(always)]
    fn transpose(self, vectors: &mut [Self::Ints; LANES]) {
        unroll!(run in [8, 4, 2, 1] => for pair in 0..LANES / 2 {
            let i = pair + pair / run * run;
            [vectors[i], vectors[i + run]] = self.exchange(vectors[i], vectors[i + run], run);
        });
    }
}

#[inline(always)]
fn dot_widened_bf16<S: Simd>(s: S, sum: S::Floats, a: S::Ints, b: S::Ints) -> S::Floats {
    let (a, b) = (s.widen_bf16(a), s.widen_bf16(b));
    s.mul_add(a[0], b[0], s.mul_add(a[1], b[1], sum))
}

/// [`Simd::dot_bytes`] for a set whose [`Simd::dot_quads`] is one instruction.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn dot_bytes_by_quads<S: Simd, const V: usize, const T: usize>(
    s: S,
    sums: &mut [[S::Ints; V]; T],
    weights: &[[S::Ints; V]],
    inputs: [&[i32]; T],
) {
    unroll!(i in [0, 1, 2, 3, 4, 5, 6, 7] => if i < weights.len() {
        for t in 0..T {
            let input = s.splat_int(inputs[t][i]);
            for v in 0..V {
                sums[t][v] = s.dot_quads(sums[t][v], weights[i][v], input);
            }
        }
    });
}

/// The `index`th run of `N` values, filled up with zeros past their end.
#[inline(always)]
pub(super) fn padded<T: Copy + Default, const N: usize>(values: &[T], index: usize) -> [T; N] {
    let rest = values.get(index * N..).unwrap_or_default();
    rest.first_chunk().copied().unwrap_or_else(|| {
        let mut run = [T::default(); N];
        run[..rest.len()].copy_from_slice(rest);
        run
    })
}

/// Fills `out`, which has room for `N` values or fewer.
#[inline(always)]
pub(super) fn store_first<T: Copy, const N: usize>(values: [T; N], out: &mut [T]) {
    match out.first_chunk_mut() {
        Some(whole) => *whole = values,
        None => out.copy_from_slice(&values[..out.len()]),
    }
}

/// Repeats a loop's body for each value, where the compiler must see that value as a constant.
macro_rules! unroll {
    ($name:ident in [$($value:expr),*] => $body:expr) => {$({
        let $name: usize = $value;
        $body;
    })*};
}
pub(super) use unroll;

/// When prefetched memory will be used.
#[derive(Clone, Copy)]
pub enum Fetch {
    Soon,
    /// After more has been read than the first-level cache holds.
    Later,
}

/// How lanes are folded together.
#[derive(Clone, Copy)]
pub enum Fold {
    Sum,
    Max,
    IntSum,
}

impl Fold {
    #[inline(always)]
    pub(super) fn join<S: Simd>(self, s: S, [a, b]: [S::Ints; 2]) -> S::Ints {
        match self {
            Fold::Sum => s.bits(s.add(s.floats(a), s.floats(b))),
            Fold::Max => s.bits(s.max(s.floats(a), s.floats(b))),
            Fold::IntSum => s.add_ints(a, b),
        }
    }
}
