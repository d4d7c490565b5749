//! GGUF's weight formats, and the panels that they are packed in.
//!
//! A panel is 32 rows, transposed in 32-bit words: each lane of a vector holds one row's word. A
//! product then never adds across lanes. Bits only change places, so a packed matrix is exactly as
//! large as the file's.

use super::{Encoding, PANEL_ROWS, Span, floats};
use crate::kernels::simd::vectorize;
use crate::kernels::{Isa, Line};
use std::ops::Range;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(non_camel_case_types)] // GGUF's names
pub enum Format {
    Q4_0,
    Q8_0,
    Q4_K,
    /// The same weights, with fewer multiplications and more additions.
    Q4_K_Crossed,
    Q5_K,
    Q6_K,
    F16,
}

/// Evaluates `$quantized` or `$floats`, with `$F` as the type that reads `$format`.
macro_rules! with_format {
    ($format:expr, $F:ident => $body:expr) => {
        with_format!($format, $F => $body, $body)
    };
    ($format:expr, $F:ident => $quantized:expr, $floats:expr) => {{
        use $crate::kernels::product::unpack::*;
        with_format!($format, $F, [
            Q4_0: Q4Zero => $quantized,
            Q8_0: Q8Zero => $quantized,
            Q4_K: Q4K<false> => $quantized,
            Q4_K_Crossed: Q4K<true> => $quantized,
            Q5_K: Q5K => $quantized,
            Q6_K: Q6K => $quantized,
            F16: F16 => $floats
        ])
    }};
    ($format:expr, $F:ident, [$($name:ident: $type:ty => $body:expr),*]) => {
        match $format {$(
            Format::$name => {
                #[allow(dead_code)]
                type $F = $type;
                $body
            }
        )*}
    };
}
pub(super) use with_format;

impl Format {
    pub const ALL: [Format; 7] = {
        use Format::*;
        [Q4_0, Q8_0, Q4_K, Q4_K_Crossed, Q5_K, Q6_K, F16]
    };

    /// The fastest way to multiply these weights with an instruction set.
    pub fn fastest(self, isa: Isa) -> Format {
        if self == Format::Q4_K && isa.has_spare_adders() { Format::Q4_K_Crossed } else { self }
    }

    fn layout(self) -> Layout {
        with_format!(self, F => F::LAYOUT)
    }

    /// How this format's input is encoded.
    pub fn encoding(self) -> Encoding {
        let zero = match self {
            Format::Q4_0 => 8,
            Format::Q8_0 => 128,
            // Only the last has a zero point, but files mix the three.
            Format::Q4_K | Format::Q4_K_Crossed | Format::Q5_K | Format::Q6_K => 32,
            Format::F16 => 0,
        };
        Encoding { span: self.layout().span, zero }
    }

    /// The size of a row in a GGUF file.
    pub fn row_bytes(self, columns: usize) -> usize {
        columns / self.layout().span.columns() * self.layout().bytes()
    }

    pub fn panel_lines(self, columns: usize) -> usize {
        columns / self.layout().span.columns() * self.layout().lines()
    }

    /// Packs a matrix from GGUF's layout. Rows of zeros fill up the last panel.
    pub fn pack(self, isa: Isa, columns: usize, source: &[u8], panels: &mut [Line]) {
        let row_bytes = self.row_bytes(columns);
        let sources = source.chunks(PANEL_ROWS * row_bytes);
        for (rows, panel) in sources.zip(panels.chunks_exact_mut(self.panel_lines(columns))) {
            if rows.len() < PANEL_ROWS * row_bytes {
                panel.fill(Line::default());
            }
            with_format!(
                self,
                F => vectorize!(isa, |s| {
                    F::LAYOUT.pack(rows, row_bytes, panel);
                    for lines in panel.chunks_exact_mut(F::LAYOUT.lines()) {
                        respread::<_, F>(s, lines);
                    }
                }),
                vectorize!(isa, |s| floats::pack(s, rows, row_bytes, panel))
            );
        }
    }
}

/// Where the fields lie in one of GGUF's blocks.
pub struct Layout {
    pub(super) span: Span,
    /// The offsets of its 16-bit floats. Each becomes one line.
    pub(super) halves: &'static [usize],
    /// All its other bytes. Each word of them becomes two lines, after those of the floats.
    pub(super) words: Range<usize>,
    /// Bits to flip in each word, to make signed weights unsigned.
    pub(super) flip: u32,
}

impl Layout {
    const fn bytes(&self) -> usize {
        2 * self.halves.len() + self.words.end - self.words.start
    }

    pub const fn lines(&self) -> usize {
        self.bytes() * PANEL_ROWS / size_of::<Line>()
    }

    #[inline(always)]
    fn pack(&self, rows: &[u8], row_bytes: usize, panel: &mut [Line]) {
        for (index, lines) in panel.chunks_exact_mut(self.lines()).enumerate() {
            let (halves, words) = lines.split_at_mut(self.halves.len());
            let halves: &mut [[[u8; 2]; PANEL_ROWS]] = bytemuck::cast_slice_mut(halves);
            let words: &mut [[u32; PANEL_ROWS]] = bytemuck::cast_slice_mut(words);
            for (r, row) in (0..PANEL_ROWS).zip(rows.chunks_exact(row_bytes)) {
                let block = &row[index * self.bytes()..][..self.bytes()];
                for (half, &offset) in halves.iter_mut().zip(self.halves) {
                    half[r] = [block[offset], block[offset + 1]];
                }
                for (word, bytes) in words.iter_mut().zip(block[self.words.clone()].as_chunks().0) {
                    word[r] = u32::from_le_bytes(*bytes) ^ self.flip;
                }
            }
        }
    }
}
