//! The tile instructions in plain Rust, as Intel's reference defines them, so that a kernel can be
//! tested on any CPU. Where the instruction would fault, the model panics.

use super::{Config, Tiles};

/// A tile's rows, each of its configured bytes.
type Tile = Vec<Vec<u8>>;

pub struct Model([Tile; 8]);

impl Model {
    /// `ldtilecfg`, which reads the configuration as bytes at fixed offsets.
    pub fn new(config: &Config) -> Model {
        let bytes = bytemuck::bytes_of(config);
        assert_eq!((bytes.len(), bytes[0]), (64, 1));
        assert!([1..16, 32..48, 56..64].into_iter().flatten().all(|reserved| bytes[reserved] == 0));
        Model(std::array::from_fn(|tile| {
            let width = u16::from_le_bytes([bytes[16 + 2 * tile], bytes[17 + 2 * tile]]);
            let rows = bytes[48 + tile];
            assert!(
                (1..=16).contains(&rows) && (4..=64).contains(&width) && width.is_multiple_of(4)
            );
            vec![vec![0; width.into()]; rows.into()]
        }))
    }
}

impl Tiles for Model {
    fn load<const TILE: usize>(&mut self, words: &[i32], stride: usize) {
        for (index, row) in self.0[TILE].iter_mut().enumerate() {
            let source = &words[index * stride..][..row.len() / 4];
            row.copy_from_slice(bytemuck::cast_slice(source));
        }
    }

    fn store<const TILE: usize>(&mut self, words: &mut [i32], stride: usize) {
        for (index, row) in self.0[TILE].iter().enumerate() {
            let place = &mut words[index * stride..][..row.len() / 4];
            bytemuck::cast_slice_mut(place).copy_from_slice(row);
        }
    }

    fn zero<const TILE: usize>(&mut self) {
        self.0[TILE].iter_mut().for_each(|row| row.fill(0));
    }

    fn dot<const SUMS: usize, const A: usize, const B: usize>(&mut self) {
        let [sums, a, b] = self.0.get_disjoint_mut([SUMS, A, B]).expect("three different tiles");
        assert_eq!((sums.len(), a[0].len(), sums[0].len()), (a.len(), 4 * b.len(), b[0].len()));
        for (sums, a) in sums.iter_mut().zip(a) {
            for (k, b) in b.iter().enumerate() {
                for (n, sum) in sums.as_chunks_mut().0.iter_mut().enumerate() {
                    let product = |i| i32::from(a[4 * k + i] as i8) * i32::from(b[4 * n + i] as i8);
                    let added = (0..4).map(product).sum();
                    *sum = i32::from_le_bytes(*sum).wrapping_add(added).to_le_bytes();
                }
            }
        }
    }
}
