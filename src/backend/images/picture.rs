//! An image in a prompt. Its rows have stand-ins there: ids above any vocabulary, which follow from
//! its content. So the scheduler counts, shares and caches them as it does tokens.

use crate::TokenId;
use crate::llama::{Part, ProjectorError, Tile, Tiles};
use crate::schedule::TIED;
use std::sync::Arc;
use tokio::sync::OnceCell;

/// Set in every stand-in.
const STAND_IN: TokenId = 1 << 30;

/// Whether an id of a prompt stands for a row of an image.
pub fn is_stand_in(id: TokenId) -> bool {
    id & STAND_IN != 0
}

/// What a model makes of an image. Requests that share one have it encoded only once.
pub struct Picture {
    tokens: Vec<TokenId>,
    pub(super) tiles: OnceCell<Vec<Arc<Tile>>>,
}

impl Picture {
    /// `digest` is of all that the pixels follow from.
    pub fn new(layout: &[Part], digest: &[u8]) -> Picture {
        let mut bits = blake3::Hasher::new().update(digest).finalize_xof();
        let mut stand_in = |tie: TokenId| {
            let mut id = [0; size_of::<TokenId>()];
            bits.fill(&mut id);
            TokenId::from_le_bytes(id) % STAND_IN + STAND_IN + tie
        };
        let mut tokens = Vec::new();
        for &part in layout {
            match part {
                Part::Token(id) => tokens.push(id),
                Part::Tile { rows } => {
                    tokens
                        .extend((1..=rows).map(|row| stand_in(if row < rows { TIED } else { 0 })));
                }
            }
        }
        Picture { tokens, tiles: OnceCell::new() }
    }

    /// What a prompt holds in its place: the model's markers, and the stand-ins.
    pub fn tokens(&self) -> &[TokenId] {
        &self.tokens
    }
}

/// A picture in one request.
pub struct Shown {
    pub picture: Arc<Picture>,
    /// Blocks. It is called only when the picture's turn to be encoded comes, since tiles are large.
    pub cut: Arc<dyn Fn() -> Result<Tiles, ProjectorError> + Send + Sync>,
}

/// Pairs the encoded tiles of `images` with the runs of stand-ins in `prompt`, by the position of
/// the first. `None` if they do not match.
pub fn place(prompt: &[TokenId], images: &[Shown]) -> Option<Vec<(usize, Arc<Tile>)>> {
    let (mut placed, mut end) = (Vec::new(), 0);
    for image in images {
        for tile in image.picture.tiles.get()? {
            let start = end + prompt[end..].iter().position(|&id| is_stand_in(id))?;
            end = start + prompt[start..].iter().position(|id| id & TIED == 0)? + 1;
            placed.push((end - start == tile.rows()).then(|| (start, tile.clone()))?);
        }
    }
    (!prompt[end..].iter().any(|&id| is_stand_in(id))).then_some(placed)
}
