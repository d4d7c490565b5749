//! From rows of GGUF's blocks to a panel.
//!
//! A panel is 32 rows, transposed in 32-bit words: each lane of a vector holds one row's word. A
//! product then never adds across lanes. Bits only change places, so a packed matrix is exactly as
//! large as the file's.

use super::{PANEL_ROWS, Span};
use crate::kernels::Line;

/// Those of Q6_K.
const MAX_WORDS: usize = 52;

/// Where the fields lie in a unit of a row, which is mostly one of GGUF's blocks.
#[derive(Clone, Copy)]
pub struct Layout {
    /// Of its input.
    pub span: Span,
    pub columns: usize,
    pub bytes: usize,
    /// The bytes of each 16-bit field, in order. A field becomes one line. Each word of the other bytes becomes
    /// two lines, after those.
    pub halves: &'static [[usize; 2]],
}

impl Layout {
    pub const fn new(span: Span, bytes: usize, halves: &'static [[usize; 2]]) -> Layout {
        Layout { span, columns: span.columns(), bytes, halves }
    }

    pub const fn lines(&self) -> usize {
        self.bytes * PANEL_ROWS / size_of::<Line>()
    }

    /// Where each word begins, and then zeros.
    pub const fn word_starts(&self) -> [usize; MAX_WORDS] {
        let (mut starts, halves) = ([0; MAX_WORDS], self.halves.as_flattened());
        let (mut byte, mut word, mut half_byte) = (0, 0, 0);
        while byte < self.bytes {
            if half_byte < halves.len() && halves[half_byte] == byte {
                (byte, half_byte) = (byte + 1, half_byte + 1);
            } else {
                (starts[word], byte, word) = (byte, byte + 4, word + 1);
            }
        }
        starts
    }

    /// Transposes up to a panel's `rows`. It is quick only where all offsets are constants.
    #[inline(always)]
    pub fn pack(&self, word_starts: &[usize], rows: &[u8], row_bytes: usize, panel: &mut [Line]) {
        for (index, lines) in panel.chunks_exact_mut(self.lines()).enumerate() {
            let (halves, words) = lines.split_at_mut(self.halves.len());
            let halves: &mut [[[u8; 2]; PANEL_ROWS]] = bytemuck::cast_slice_mut(halves);
            let words: &mut [[[u8; 4]; PANEL_ROWS]] = bytemuck::cast_slice_mut(words);
            for (r, row) in (0..PANEL_ROWS).zip(rows.chunks_exact(row_bytes)) {
                let unit = &row[index * self.bytes..][..self.bytes];
                for (half, bytes) in halves.iter_mut().zip(self.halves) {
                    half[r] = bytes.map(|byte| unit[byte]);
                }
                for (word, &start) in words.iter_mut().zip(word_starts) {
                    word[r].copy_from_slice(&unit[start..start + 4]);
                }
            }
        }
    }
}
