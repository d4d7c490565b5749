//! One image on its way through a projector: cut into tiles, and then encoded tile by tile.

use super::{Projector, ProjectorError};
use crate::TokenId;
use crate::llama::{log, sys};
use std::cell::Cell;
use std::ffi::c_void;
use std::panic::{self, AssertUnwindSafe};
use std::ptr::{self, NonNull};
use std::slice;
use std::sync::{Arc, PoisonError};

/// mtmd's names for the nodes that end each half of a layer. Encoding pauses after them.
const PAUSES: [&[u8]; 2] = [b"ffn_inp-", b"layer_out-"];

/// Says whether to go on.
type Pause<'a> = &'a mut dyn FnMut() -> bool;

thread_local! {
    /// The [`Pause`] of the encoding that this thread is in. mtmd takes its callback only once.
    static PAUSE: Cell<*mut c_void> = const { Cell::new(ptr::null_mut()) };
}

/// A piece of what an image becomes in a prompt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    /// One of the model's markers.
    Token(TokenId),
    Tile {
        rows: usize,
    },
}

impl Part {
    pub fn rows(self) -> usize {
        if let Part::Tile { rows } = self { rows } else { 1 }
    }
}

/// An encoded tile. Many projectors make only one of an image.
pub struct Tile {
    values: Vec<f32>,
    /// Of each row, from the tile's first position: in time, height and width.
    offsets: Vec<[u32; 3]>,
    /// The positions that it takes. With M-RoPE they are fewer than its rows.
    pub(in crate::llama) span: usize,
    pub(in crate::llama) is_causal: bool,
}

impl Tile {
    pub fn rows(&self) -> usize {
        self.offsets.len()
    }

    pub fn row(&self, index: usize) -> (&[f32], [u32; 3]) {
        let width = self.values.len() / self.rows();
        (&self.values[index * width..][..width], self.offsets[index])
    }
}

/// An image that has been scaled and cut, and takes 12 bytes for each pixel of that.
pub struct Tiles {
    projector: Arc<Projector>,
    chunks: Chunks,
}

impl Tiles {
    /// `rgb` has three bytes for each pixel. Any thread may do this while another encodes.
    pub fn cut(
        projector: Arc<Projector>,
        (width, height): (u32, u32),
        rgb: &[u8],
    ) -> Result<Tiles, ProjectorError> {
        Ok(Tiles { chunks: Chunks::new(&projector, width, height, Some(rgb))?, projector })
    }

    /// Encodes them all, and calls `pause` twice in each layer. That may compute anything but an
    /// image on this thread, and says whether to go on. If it says no, the result is `None`.
    pub fn encode(
        &self,
        mut pause: impl FnMut() -> bool,
    ) -> Result<Option<Vec<Tile>>, ProjectorError> {
        let images = self.chunks.iter().filter(|chunk| !chunk.image().is_null());
        images.map(|chunk| self.encode_one(chunk, &mut pause)).collect()
    }

    fn encode_one(&self, chunk: Chunk, pause: Pause) -> Result<Option<Tile>, ProjectorError> {
        if !pause() {
            return Ok(None);
        }
        let Projector { raw, encoding, .. } = &*self.projector;
        let _encoding = encoding.lock().unwrap_or_else(PoisonError::into_inner);
        // A panic must not unwind through mtmd, so it waits here.
        let mut outcome = Ok(true);
        let mut guarded: Pause = &mut || {
            if matches!(outcome, Ok(true)) {
                outcome = panic::catch_unwind(AssertUnwindSafe(&mut *pause));
            }
            matches!(outcome, Ok(true))
        };
        let outer = PAUSE.replace((&raw mut guarded).cast());
        // SAFETY: the chunk is this projector's, and the lock is held.
        let encode = || unsafe { sys::mtmd_encode_chunk(raw.as_ptr(), chunk.0) } == 0;
        let encoded = log::explained(|| encode().then_some(()));
        PAUSE.set(outer);
        if !outcome.unwrap_or_else(|payload| panic::resume_unwind(payload)) {
            return Ok(None);
        }
        encoded.map_err(ProjectorError)?;

        // SAFETY: mtmd has checked that its rows are as wide as the model's, and keeps them until
        // it encodes again. Each index is that of a row of this image.
        unsafe {
            let values = sys::mtmd_get_output_embd(raw.as_ptr());
            let offset = |index| sys::mtmd_image_tokens_get_decoder_pos(chunk.image(), 0, index);
            Ok(Some(Tile {
                values: slice::from_raw_parts(values, chunk.rows() * self.projector.width()).into(),
                offsets: (0..chunk.rows()).map(offset).map(|at| [at.t, at.y, at.x]).collect(),
                span: sys::mtmd_input_chunk_get_n_pos(chunk.0) as usize,
                is_causal: self.projector.is_causal(),
            }))
        }
    }
}

/// ggml first `asks` of each node whether to stop after it. It calls again once it has stopped, when
/// its threads are at rest.
pub(super) unsafe extern "C" fn at_node(
    node: *mut sys::ggml_tensor,
    asks: bool,
    _: *mut c_void,
) -> bool {
    // SAFETY: ggml passes a live node. `encode_one` is further up this thread's stack, and does not
    // touch its closure meanwhile.
    unsafe {
        if asks {
            let name: &[u8] = bytemuck::cast_slice(&(*node).name);
            return PAUSES.iter().any(|prefix| name.starts_with(prefix));
        }
        PAUSE.get().cast::<Pause>().as_mut().is_none_or(|pause| pause())
    }
}

/// What mtmd makes of one image: stretches of tokens, and tiles.
pub(super) struct Chunks(NonNull<sys::mtmd_input_chunks>);

// SAFETY: they are plain data.
unsafe impl Send for Chunks {}

impl Chunks {
    /// Without `rgb` the tiles have only their sizes.
    pub fn new(
        projector: &Projector,
        width: u32,
        height: u32,
        rgb: Option<&[u8]>,
    ) -> Result<Chunks, ProjectorError> {
        assert!(rgb.is_none_or(|rgb| rgb.len() == width as usize * height as usize * 3));
        // SAFETY: the pixels are as many as mtmd copies, and the bitmap outlives its one use.
        unsafe {
            let chunks = Chunks(NonNull::new(sys::mtmd_input_chunks_init()).expect("memory"));
            let bitmap =
                sys::mtmd_bitmap_init(width, height, rgb.map_or(ptr::null(), <[_]>::as_ptr));
            let part = &sys::mtmd_input_part { text: ptr::null(), bitmap };
            let (context, out) = (projector.raw.as_ptr(), chunks.0.as_ptr());
            let cut =
                || sys::mtmd_tokenize_from_parts(context, out, &ptr::from_ref(part), 1, false);
            let outcome = log::explained(|| (cut() == 0).then_some(chunks));
            sys::mtmd_bitmap_free(bitmap);
            outcome.map_err(ProjectorError)
        }
    }

    pub fn layout(&self) -> Vec<Part> {
        let parts = |chunk: Chunk| match chunk.image().is_null() {
            true => chunk.tokens().iter().copied().map(Part::Token).collect(),
            false => vec![Part::Tile { rows: chunk.rows() }],
        };
        self.iter().flat_map(parts).collect()
    }

    fn iter(&self) -> impl Iterator<Item = Chunk<'_>> {
        let raw = self.0.as_ptr();
        // SAFETY: every index is in range, and a chunk lives as long as its list.
        unsafe {
            (0..sys::mtmd_input_chunks_size(raw))
                .map(move |index| Chunk(&*sys::mtmd_input_chunks_get(raw, index)))
        }
    }
}

impl Drop for Chunks {
    fn drop(&mut self) {
        // SAFETY: they are ours to free, and nothing borrows from them.
        unsafe { sys::mtmd_input_chunks_free(self.0.as_ptr()) };
    }
}

#[derive(Clone, Copy)]
struct Chunk<'a>(&'a sys::mtmd_input_chunk);

impl<'a> Chunk<'a> {
    /// Null for a stretch of tokens.
    fn image(self) -> *const sys::mtmd_image_tokens {
        // SAFETY: only reads the chunk.
        unsafe { sys::mtmd_input_chunk_get_tokens_image(self.0) }
    }

    fn rows(self) -> usize {
        // SAFETY: only reads the chunk.
        unsafe { sys::mtmd_input_chunk_get_n_tokens(self.0) }
    }

    fn tokens(self) -> &'a [TokenId] {
        let mut count = 0;
        // SAFETY: the result is null, or so many tokens that live in the chunk.
        unsafe {
            let first = sys::mtmd_input_chunk_get_tokens_text(self.0, &mut count);
            if first.is_null() { &[] } else { slice::from_raw_parts(first.cast(), count) }
        }
    }
}
