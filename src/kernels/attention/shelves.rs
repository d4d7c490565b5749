//! Where each head of each cell lies in a layer's keys or values.

/// Enough cells for a head's to be read as a stream, and few enough that a pool which is little
/// used touches little memory. llama.cpp's pools are multiples of it.
const SHELF: usize = 256;

/// Cells lie as `[shelf][KV head][cell]`. If they do not fill whole shelves, they all share one.
#[derive(Clone, Copy)]
pub struct Shelves {
    pub cells: usize,
    pub heads: usize,
}

impl Shelves {
    /// How many heads of cells come before this one. It is the sum of what each argument adds.
    pub fn slot(self, cell: usize, head: usize) -> usize {
        match self.cells.is_multiple_of(SHELF) {
            true => (cell / SHELF * self.heads + head) * SHELF + cell % SHELF,
            false => head * self.cells + cell,
        }
    }
}
