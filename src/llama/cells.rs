//! One sequence's part of the KV pool, as the bytes that llama.cpp gives and takes.
//!
//! llama.cpp writes cells in the order of the pool, and believes the positions that it reads back.
//! So the bytes are walked here first: to check them, and to put the cells in the order of their
//! positions, which is the order that our attention sums them in.
//!
//! After a magic number and a sequence id, there is a section for each cache of keys and values
//! (two for a sliding window), and then one for a running state, if the model has it.

use super::{Context, Model, Settings, log, sys};
use std::ffi::CStr;

/// Raise it when our kernels come to write other bytes into the pool for the same tokens.
const OUR_CELLS_VERSION: u32 = 2;

/// Cells that have been checked, and are in order.
pub struct Cells {
    bytes: Vec<u8>,
    length: usize,
}

/// What must be known of a model to walk its cells.
#[derive(Clone, Copy, Debug, Default)]
pub struct CellLayout {
    /// Whether a cell also has a place in a picture.
    is_spatial: bool,
    /// Whether its values are part of its keys.
    is_latent: bool,
    has_window: bool,
    has_running_state: bool,
}

impl Cells {
    /// Checks what [`Context::export`] gave, and keeps at most the first `most` positions.
    ///
    /// Gives `None` for bytes of an unknown form, and if positions would have to be cut from a
    /// running state or from a window that has moved.
    pub fn new(bytes: Vec<u8>, layout: CellLayout, most: usize) -> Option<Cells> {
        let mut walk = Walk { bytes, read: 0, written: 0, layout, most };
        walk.pass(8)?;
        let mut lengths = Vec::new();
        // There a cache has a cell's one sequence, and a running state has 0.
        while walk.peek(12) == Some(1) {
            lengths.push(walk.cache()?);
        }
        if layout.has_running_state {
            lengths.push(walk.running_state()?);
        }
        let (&length, Walk { mut bytes, read, written, .. }) = (lengths.first()?, walk);
        let is_whole = read == bytes.len() && lengths.iter().all(|&other| other == length);
        bytes.truncate(written);
        is_whole.then_some(Cells { bytes, length: length.min(most) })
    }

    /// The position that a sequence goes on from.
    pub fn length(&self) -> usize {
        self.length
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }
}

/// Rewrites the bytes in place. They only ever shrink.
struct Walk {
    bytes: Vec<u8>,
    read: usize,
    written: usize,
    layout: CellLayout,
    most: usize,
}

/// Which rows of a section's tables are kept, in their new order.
struct Order {
    rows: usize,
    kept: Vec<usize>,
    is_sorted: bool,
}

impl Walk {
    /// Returns the position after its last cell.
    fn cache(&mut self) -> Option<usize> {
        self.expect(1)?;
        let rows = self.peek(0)?;
        self.read += 4;
        // A position, a count of sequences, perhaps a place, and a sequence.
        let record = if self.layout.is_spatial { 24 } else { 12 };
        let position =
            |row| self.peek(row * record).filter(|_| self.peek(row * record + 4) == Some(1));
        let positions: Vec<usize> = (0..rows).map(position).collect::<Option<_>>()?;
        let mut kept = Vec::from_iter(0..rows);
        kept.sort_unstable_by_key(|&row| positions[row]);
        let first = positions[*kept.first()?];
        let has_no_gap = kept.iter().map(|&row| positions[row]).eq(first..first + rows);
        let has_moved = self.layout.has_window && first + rows <= self.most;
        (has_no_gap && (first == 0 || has_moved)).then_some(())?;
        kept.truncate(self.most);
        self.put(&u32::try_from(kept.len()).ok().filter(|&count| count > 0)?.to_le_bytes());
        let order = Order { rows, is_sorted: kept.iter().copied().eq(0..kept.len()), kept };
        self.table(record, &order)?;

        let (is_transposed, layers) = (self.word()? != 0, self.word()?);
        // How keys and values are rotated.
        self.pass(8)?;
        for _ in 0..layers {
            let width = self.row_width()?;
            self.table(width, &order)?;
        }
        for _ in 0..if self.layout.is_latent { 0 } else { layers } {
            let (width, tables) = match is_transposed {
                true => (self.word().and(self.word())?, self.word()?),
                false => (self.row_width()?, 1),
            };
            (0..tables).try_for_each(|_| self.table(width, &order))?;
        }
        Some(first + rows)
    }

    /// Returns the position after its last token.
    fn running_state(&mut self) -> Option<usize> {
        self.expect(1)?;
        let length = Some(self.word()? + 1).filter(|&length| length <= self.most)?;
        // It names no sequence, and is not transposed.
        self.expect(0).and(self.expect(0))?;
        let _layers = self.word()?;
        while self.read < self.bytes.len() {
            let width = self.row_width()?;
            self.pass(width)?;
        }
        Some(length)
    }

    /// A row of `width` bytes for each cell.
    fn table(&mut self, width: usize, order: &Order) -> Option<()> {
        let size = width.checked_mul(order.rows).filter(|&size| size > 0)?;
        let table = self.bytes[self.read..].get(..size)?;
        if order.is_sorted {
            let kept = width * order.kept.len();
            self.pass(kept)?;
            self.read += size - kept;
        } else {
            let rows = Vec::from_iter(order.kept.iter().map(|&row| &table[row * width..][..width]));
            self.put(&rows.concat());
            self.read += size;
        }
        Some(())
    }

    /// A type, and a size in 64 bits.
    fn row_width(&mut self) -> Option<usize> {
        let (_kind, width) = (self.word()?, self.word()?);
        self.expect(0).and(Some(width))
    }

    fn expect(&mut self, word: usize) -> Option<()> {
        (self.word()? == word).then_some(())
    }

    fn word(&mut self) -> Option<usize> {
        let word = self.peek(0)?;
        self.pass(4).and(Some(word))
    }

    /// No count, size or position is negative.
    fn peek(&self, ahead: usize) -> Option<usize> {
        let word = self.bytes.get(self.read + ahead..)?.first_chunk()?;
        i32::from_le_bytes(*word).try_into().ok()
    }

    fn pass(&mut self, size: usize) -> Option<()> {
        self.bytes[self.read..].get(..size)?;
        if self.written < self.read {
            self.bytes.copy_within(self.read..self.read + size, self.written);
        }
        (self.read, self.written) = (self.read + size, self.written + size);
        Some(())
    }

    fn put(&mut self, bytes: &[u8]) {
        self.bytes[self.written..][..bytes.len()].copy_from_slice(bytes);
        self.written += bytes.len();
    }
}

impl Model {
    pub fn cell_layout(&self) -> CellLayout {
        // SAFETY: only reads the model.
        let rope = unsafe { sys::llama_model_rope_type(self.raw()) };
        CellLayout {
            is_spatial: matches!(rope, sys::LLAMA_ROPE_TYPE_MROPE | sys::LLAMA_ROPE_TYPE_IMROPE),
            is_latent: self.architecture_value("attention.key_length_mla").unwrap_or(0) > 0,
            has_window: self.sliding_window().is_some(),
            has_running_state: self.has_running_state(),
        }
    }

    /// All, besides the model's files and the tokens, that decides the bytes of the cells in a pool
    /// of this size. A setting counts unless it is known not to.
    pub fn cell_recipe(&self, pool: usize) -> String {
        let Settings { disable_mmap, mlock, numa, batch_threads, physical_batch, .. } =
            Settings::default();
        let settings =
            Settings { disable_mmap, mlock, numa, batch_threads, physical_batch, ..self.settings };
        // llama.cpp picks the factors of LongRoPE by the size of the pool.
        let original = self.architecture_value::<usize>("rope.scaling.original_context_length");
        let is_long = original.map(|original| pool > original);
        // SAFETY: it is a constant string.
        let llama = unsafe { CStr::from_ptr(sys::llama_version()) };
        // Its arithmetic, which gives even our kernels RoPE's angles, differs between x86 and Arm.
        let versions = (env!("CARGO_PKG_VERSION"), llama, std::env::consts::ARCH);
        let ours = self
            .isa()
            .map(|isa| (OUR_CELLS_VERSION, isa.has_spare_adders(), isa.multiplies_bf16()));
        format!("{:?}", (versions, ours, settings, is_long))
    }
}

impl Context {
    /// How many bytes [`export`](Self::export) gives.
    pub fn export_size(&mut self, sequence: usize) -> usize {
        // SAFETY: the id is in range.
        unsafe { sys::llama_state_seq_get_size(self.raw.as_ptr(), self.id(sequence)) }
    }

    /// Copies a sequence out, for [`Cells::new`]. It is empty if llama.cpp fails.
    pub fn export(&mut self, sequence: usize) -> Vec<u8> {
        let mut bytes = vec![0; self.export_size(sequence)];
        let (start, size, id) = (bytes.as_mut_ptr(), bytes.len(), self.id(sequence));
        // SAFETY: at most `size` bytes are written.
        let written = unsafe { sys::llama_state_seq_get_data(self.raw.as_ptr(), start, size, id) };
        bytes.truncate(written);
        bytes
    }

    /// Fills an empty sequence. It stays empty if llama.cpp refuses the cells, and says why.
    pub fn import(&mut self, sequence: usize, cells: &Cells) -> Result<(), String> {
        self.warm_up().map_err(|error| error.to_string())?;
        let (start, size, id) = (cells.bytes.as_ptr(), cells.bytes.len(), self.id(sequence));
        // SAFETY: at most `size` bytes are read. The positions have been checked, and llama.cpp
        // compares every type and size with its own.
        let read = || unsafe { sys::llama_state_seq_set_data(self.raw.as_ptr(), start, size, id) };
        log::explained(|| (read() == size).then_some(()))
            .inspect_err(|_| self.truncate(sequence, 0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    const ALL: usize = usize::MAX;

    fn bytes(words: &[u32]) -> Vec<u8> {
        [&[0xaf14_3cd8, 7], words].concat().into_iter().flat_map(u32::to_le_bytes).collect()
    }

    /// Two layers, in which every word of a cell tells its position.
    fn cache(positions: &[u32], layout: CellLayout, is_transposed: bool) -> Vec<u32> {
        let mut words = vec![1, positions.len() as u32];
        for &at in positions {
            words.extend(
                [&[at, 1], &[at, at, 9][..3 * usize::from(layout.is_spatial)], &[7]].concat(),
            );
        }
        words.extend([is_transposed.into(), 2, 0, 0]);
        let rows =
            |salt| [1, 8, 0].into_iter().chain(positions.iter().flat_map(move |&p| [p, salt]));
        words.extend([10, 11].into_iter().flat_map(rows));
        for salt in [12, 13].into_iter().filter(|_| !layout.is_latent) {
            match is_transposed {
                true => words.extend([&[0, 4, 2], positions, positions].concat()),
                false => words.extend(rows(salt)),
            }
        }
        words
    }

    fn walked(words: &[u32], layout: CellLayout, most: usize) -> Option<(usize, Vec<u8>)> {
        Cells::new(bytes(words), layout, most).map(|cells| (cells.length, cells.bytes))
    }

    #[test]
    fn cells_are_sorted_and_cut_in_every_layout() {
        for bits in 0..8 {
            let [is_spatial, is_latent, is_transposed] = [1, 2, 4].map(|bit| bits & bit > 0);
            let layout = CellLayout { is_spatial, is_latent, ..CellLayout::default() };
            let of = |positions: &[u32]| cache(positions, layout, is_transposed).repeat(2);
            for given in [of(&[2, 0, 3, 1]), of(&[0, 1, 2, 3])] {
                assert_eq!(walked(&given, layout, ALL), Some((4, bytes(&of(&[0, 1, 2, 3])))));
                assert_eq!(walked(&given, layout, 2), Some((2, bytes(&of(&[0, 1])))));
                assert_eq!(walked(&given, layout, 0), None);
            }
        }
    }

    #[test]
    fn a_moved_window_and_a_running_state_are_whole_or_nothing() {
        let plain = CellLayout::default();
        let full = cache(&[0, 1, 2], plain, false);
        for (layout, rest) in [
            (CellLayout { has_window: true, ..plain }, cache(&[1, 2], plain, false)),
            (CellLayout { has_running_state: true, ..plain }, vec![1, 2, 0, 0, 1, 0, 4, 0, 99]),
        ] {
            let words = [&full[..], &rest].concat();
            assert_eq!(walked(&words, layout, 3), Some((3, bytes(&words))));
            assert_eq!(walked(&words, layout, 2), None);
            assert_eq!(walked(&words, plain, 3), None);
        }
    }

    #[test]
    fn positions_must_be_those_of_one_sequence() {
        let layout = CellLayout::default();
        for positions in [&[][..], &[0, 2], &[0, 0], &[1, 2], &[u32::MAX, 0]] {
            assert_eq!(walked(&cache(positions, layout, false), layout, ALL), None);
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(0),
            ..ProptestConfig::default()
        })]

        #[test]
        fn what_passes_of_damaged_bytes_is_well_formed(
            at in 0..50_usize,
            word in prop_oneof![0..9_u32, any::<u32>()],
            is_transposed: bool,
        ) {
            let layout = CellLayout::default();
            let mut words = cache(&[2, 0, 1], layout, is_transposed);
            prop_assert_eq!(walked(&words[..at], layout, ALL), None);
            words[at] = word;
            if let Some(cells) = Cells::new(bytes(&words), layout, 2) {
                let again = Cells::new(cells.bytes.clone(), layout, ALL).map(|cells| cells.bytes);
                prop_assert_eq!(again, Some(cells.bytes));
            }
        }
    }
}
