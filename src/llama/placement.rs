//! Where the tiles of images lie in sequences, and the positions that follow from that.

use super::{Row, Tile};
use std::ops::Range;
use std::sync::Arc;

/// A tile, and the rows of a sequence that stand for it.
pub struct Placed {
    pub tile: Arc<Tile>,
    pub sequence: usize,
    /// The position of its first row.
    pub start: usize,
}

impl Placed {
    pub fn positions(&self) -> Range<usize> {
        self.start..self.start + self.tile.rows()
    }

    pub(super) fn holds(&self, row: &Row) -> bool {
        row.sequence == self.sequence && self.positions().contains(&row.position)
    }
}

/// How far llama.cpp's positions in a sequence lag behind ours, which count rows. With M-RoPE a
/// tile takes only as many as its longer side has rows.
#[derive(Clone, Default)]
pub(super) struct Lags {
    /// The end of each such tile, and the lag from there on.
    steps: Vec<(usize, usize)>,
}

impl Lags {
    /// llama.cpp's position for one of ours, which is not inside a tile.
    pub fn apply(&self, position: usize) -> usize {
        let step = self.steps.iter().rfind(|&&(end, _)| end <= position);
        position - step.map_or(0, |&(_, lag)| lag)
    }

    /// Records that the sequence has come to the end of a tile.
    pub fn pass(&mut self, placed: &Placed) {
        if placed.tile.span < placed.tile.rows() {
            let end = placed.positions().end;
            self.steps.push((end, end - self.apply(placed.start) - placed.tile.span));
        }
    }

    /// Those of the sequence's first `length` rows.
    pub fn up_to(&self, length: usize) -> Lags {
        Lags { steps: self.steps.iter().copied().filter(|&(end, _)| end <= length).collect() }
    }
}
