//! Packed weights times a batch of tokens.
//!
//! Each token's sums take the same steps in the same order, whatever the other tokens are.

#[cfg(target_arch = "x86_64")]
mod amx;
mod bytes;
mod cross;
mod floats;
mod format;
mod input;
mod layout;
mod row;
#[cfg(test)]
mod tests;
mod unpack;
mod widen;

pub use format::Format;
pub use input::{Encoding, encode};
pub use row::read_row;

use super::Isa;
use super::rowwise::Activation;
use super::simd::{LANES, Line, Simd, vectorize, vectorize_dots};
use bytemuck::cast_slice;
use format::with_format;

/// Quantized columns that the kernel takes at a time.
const BLOCK: usize = 32;
pub const PANEL_ROWS: usize = 2 * LANES;
/// The most tokens in one pass over a panel, so that their sums stay in the first-level cache.
pub const MAX_TOKENS: usize = 128;
/// How many lines ahead the weights are fetched from memory.
const PREFETCH: usize = 160;

/// The columns of an input that are encoded together, and share a scale if they have one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Span {
    /// A vector of floats.
    Floats,
    /// The same, rounded to bfloat16.
    Bfloats,
    Block,
    /// Eight blocks.
    Super,
}

impl Span {
    /// The words that a vector of floats takes.
    const fn float_words(self) -> usize {
        if matches!(self, Span::Bfloats) { LANES / 2 } else { LANES }
    }

    const fn columns(self) -> usize {
        match self {
            Span::Floats | Span::Bfloats => LANES,
            Span::Block => BLOCK,
            Span::Super => 8 * BLOCK,
        }
    }
}

/// One token's results for a panel.
#[derive(Clone, Copy, Default)]
#[repr(C, align(64))]
pub struct Sums([[f32; LANES]; 2]);

/// The results of [`multiply`](Tile::multiply), and the room that it works in.
pub struct Tile {
    tokens: usize,
    totals: [Sums; MAX_TOKENS],
    /// Sums within a [`Span::Super`], before the input's scale. All zero between spans. For a
    /// format with factors, they hold the bits of integers.
    partials: [Sums; MAX_TOKENS],
}

impl Default for Tile {
    fn default() -> Tile {
        let zeros = [Sums::default(); MAX_TOKENS];
        Tile { tokens: 0, totals: zeros, partials: zeros }
    }
}

impl Tile {
    /// Multiplies a panel by the `input` of some `tokens`, laid out as `[block][token]`.
    pub fn multiply(
        &mut self,
        isa: Isa,
        format: Format,
        panel: &[Line],
        input: &[i32],
        tokens: usize,
    ) {
        self.tokens = tokens;
        let (totals, partials) = (&mut self.totals[..tokens], &mut self.partials[..tokens]);
        with_format!(
            format,
            F => match isa {
                #[cfg(target_arch = "x86_64")]
                Isa::Amx(s, tiles) if amx::takes::<F>(tokens) => s.enter(#[inline(always)] || {
                    totals.fill(Sums::default());
                    let tiles = &mut tiles.claim(&amx::CONFIG);
                    amx::multiply::<_, F>(s, tiles, panel, cast_slice(input), totals, partials)
                }),
                _ => vectorize_dots!(isa, |s| {
                    totals.fill(Sums::default());
                    bytes::multiply::<_, F>(s, panel, cast_slice(input), totals, partials)
                }),
            },
            vectorize!(isa, |s| {
                totals.fill(Sums::default());
                floats::multiply::<_, F>(s, panel, input, totals)
            })
        );
    }

    /// Replaces each result `x` by its `activation` times that of `up`.
    pub fn gate(&mut self, isa: Isa, activation: Activation, up: &Tile) {
        vectorize!(isa, |s| for (sums, up) in self.totals[..self.tokens].iter_mut().zip(&up.totals)
        {
            for v in 0..2 {
                s.store(
                    s.mul(activation.of(s, s.load(&sums.0[v])), s.load(&up.0[v])),
                    &mut sums.0[v],
                );
            }
        })
    }

    /// Copies each token's results to one of `outs`, which are shorter in a matrix's last panel.
    pub fn store<'a>(&self, isa: Isa, outs: impl Iterator<Item = &'a mut [f32]>) {
        vectorize!(isa, |s| for (sums, out) in self.totals[..self.tokens].iter().zip(outs) {
            match out.as_chunks_mut() {
                ([low, high], _) => {
                    s.store(s.load(&sums.0[0]), low);
                    s.store(s.load(&sums.0[1]), high);
                }
                (whole, rest) => {
                    whole.copy_from_slice(&sums.0[..whole.len()]);
                    rest.copy_from_slice(&sums.0[whole.len()][..rest.len()]);
                }
            }
        })
    }
}
