//! Plain Rust, lane by lane.

use super::{Fetch, LANES, Simd};
use bytemuck::cast;
use half::f16;
use std::array::from_fn;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Portable;

impl Portable {
    pub fn enter<R>(self, body: impl FnOnce() -> R) -> R {
        body()
    }
}

type Floats = [f32; LANES];
type Ints = [i32; LANES];

macro_rules! plain {
    ($(fn $name:ident($($arg:ident: $type:ty),*) $(-> $result:ty)? = $body:expr;)*) => {$(
        fn $name(self, $($arg: $type),*) $(-> $result)? {
            $body
        }
    )*};
}

fn each_short(a: Ints, b: Ints, join: impl Fn(i16, i16) -> i16) -> Ints {
    let [a, b] = [a, b].map(cast::<Ints, [i16; 2 * LANES]>);
    cast::<[i16; 2 * LANES], Ints>(from_fn(|i| join(a[i], b[i])))
}

impl Simd for Portable {
    const REGISTERS: usize = 8;
    type Floats = Floats;
    type Ints = Ints;

    plain! {
        fn splat(value: f32) -> Floats = [value; LANES];
        fn load(values: &Floats) -> Floats = *values;
        fn store(x: Floats, values: &mut Floats) = *values = x;
        fn load_halves(values: &[f16; LANES]) -> Floats = values.map(f16::to_f32);
        fn add(a: Floats, b: Floats) -> Floats = from_fn(|i| a[i] + b[i]);
        fn sub(a: Floats, b: Floats) -> Floats = from_fn(|i| a[i] - b[i]);
        fn mul(a: Floats, b: Floats) -> Floats = from_fn(|i| a[i] * b[i]);
        fn div(a: Floats, b: Floats) -> Floats = from_fn(|i| a[i] / b[i]);
        fn mul_add(a: Floats, b: Floats, c: Floats) -> Floats =
            from_fn(|i| a[i].mul_add(b[i], c[i]));
        fn max(a: Floats, b: Floats) -> Floats = from_fn(|i| if a[i] > b[i] { a[i] } else { b[i] });
        fn at_least(a: Floats, b: Floats) -> u16 =
            (0..LANES).map(|i| u16::from(a[i] >= b[i]) << i).sum();
        fn select(lanes: u16, a: Floats, b: Floats) -> Floats =
            from_fn(|i| if lanes >> i & 1 == 1 { a[i] } else { b[i] });
        fn round(x: Floats) -> Ints = x.map(|x| x.round_ties_even() as i32);
        fn convert(x: Ints) -> Floats = x.map(|x| x as f32);
        fn bits(x: Floats) -> Ints = cast(x);
        fn floats(bits: Ints) -> Floats = cast(bits);

        fn splat_int(value: i32) -> Ints = [value; LANES];
        fn load_bytes(bytes: &[u8; 4 * LANES]) -> Ints = cast(*bytes);
        fn widen_shorts(values: &[u16; LANES]) -> Ints = values.map(i32::from);
        fn store_ints(x: Ints, values: &mut Ints) = *values = x;
        fn store_narrow(x: Ints, values: &mut [i8; LANES]) = *values = x.map(|x| x as i8);
        fn store_shorts(x: Ints, values: &mut [i16; LANES]) = *values = x.map(|x| x as i16);
        fn add_ints(a: Ints, b: Ints) -> Ints = from_fn(|i| a[i].wrapping_add(b[i]));
        fn sub_ints(a: Ints, b: Ints) -> Ints = from_fn(|i| a[i].wrapping_sub(b[i]));
        fn and(a: Ints, b: Ints) -> Ints = from_fn(|i| a[i] & b[i]);
        fn or(a: Ints, b: Ints) -> Ints = from_fn(|i| a[i] | b[i]);
        fn shift_left(x: Ints, bits: usize) -> Ints = x.map(|x| x << bits);
        fn shift_right(x: Ints, bits: usize) -> Ints = x.map(|x| (x as u32 >> bits) as i32);
        fn shift_right_signed(x: Ints, bits: usize) -> Ints = x.map(|x| x >> bits);
        fn round_nibbles(x: Ints) -> Ints =
            cast(cast::<Ints, [i16; 2 * LANES]>(x).map(|x| (x >> 4) + (x >> 3 & 1)));
        fn scale_bytes(bytes: &[i8; 2 * LANES], factor: u8) -> Ints =
            cast(bytes.map(|byte| i16::from(byte) * i16::from(factor)));
        fn pair_shorts(a: Ints, b: Ints) -> Ints = from_fn(|i| a[i] & 0xFFFF | b[i] << 16);
        fn dot_shorts(sum: Ints, a: Ints, b: Ints) -> Ints = from_fn(|i| {
            let low = i32::from(a[i] as i16) * i32::from(b[i] as i16);
            sum[i].wrapping_add(low).wrapping_add((a[i] >> 16) * (b[i] >> 16))
        });
        fn add_shorts(a: Ints, b: Ints) -> Ints = each_short(a, b, i16::wrapping_add);
        fn mul_shorts(a: Ints, b: Ints) -> Ints = each_short(a, b, i16::wrapping_mul);
        fn look_up(table: &[u8; 16], indices: Ints) -> Ints =
            cast(cast::<Ints, [u8; 4 * LANES]>(indices).map(|index| table[usize::from(index)]));
        fn add_bytes(a: Ints, b: Ints) -> Ints = {
            let [a, b] = [a, b].map(cast::<Ints, [u8; 4 * LANES]>);
            cast::<[u8; 4 * LANES], Ints>(from_fn(|i| a[i].wrapping_add(b[i])))
        };
        fn dot_quads(sum: Ints, unsigned: Ints, signed: Ints) -> Ints = from_fn(|i| {
            let pairs = unsigned[i].to_le_bytes().into_iter().zip(signed[i].to_le_bytes());
            sum[i].wrapping_add(pairs.map(|(w, x)| i32::from(w) * i32::from(x as i8)).sum())
        });
        fn exchange(a: Ints, b: Ints, run: usize) -> [Ints; 2] = [
            from_fn(|i| if i & run == 0 { a[i] } else { b[i - run] }),
            from_fn(|i| if i & run == 0 { a[i + run] } else { b[i] }),
        ];
        fn prefetch(_address: *const u8, _when: Fetch) = ();
    }

    #[inline(never)]
    fn dot_bytes<const V: usize, const T: usize>(
        self,
        sums: &mut [[Ints; V]; T],
        weights: &[[Ints; V]],
        inputs: [&[i32]; T],
        _bits: usize,
    ) {
        for (sums, input) in sums.iter_mut().zip(inputs) {
            for (weights, &input) in weights.iter().zip(input) {
                for v in 0..V {
                    sums[v] = self.dot_quads(sums[v], weights[v], self.splat_int(input));
                }
            }
        }
    }
}
