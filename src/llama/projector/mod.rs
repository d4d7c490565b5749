//! An image projector, through llama.cpp's mtmd: from pixels to rows that a model reads like tokens.

mod tiles;

pub use tiles::{Part, Tile, Tiles};

use super::gguf::Header;
use super::{Error, Model, log, sys};
use crate::device::DeviceBox;
use std::num::NonZeroU16;
use std::path::Path;
use std::ptr::{self, NonNull};
use std::sync::{Arc, Mutex};

/// Kinds whose images cannot be computed right here, by their `clip.projector_type`.
const REFUSED: [(&str, &str); 3] = [
    ("cogvlm", "its model cannot compute images and text in one step"),
    ("deepseek4v", "its rows depend on where in the prompt an image is"),
    ("hunyuanvl", "its positions depend on how many images come before"),
];
/// An image with sides of this length takes as many rows as any.
const LARGE: u32 = 4096;

#[derive(Clone, Copy, Debug)]
pub struct ProjectorOptions {
    pub threads: usize,
    /// Rows that a context computes at once.
    pub step_rows: usize,
    /// Smaller images are scaled up to about so many rows, if the projector can do that.
    pub min_rows: Option<NonZeroU16>,
    /// Larger images are scaled down to about so many rows, if the projector can do that.
    pub max_rows: Option<NonZeroU16>,
}

#[derive(Clone, Debug, thiserror::Error)]
#[error("the projector failed on an image: {0}")]
pub struct ProjectorError(pub String);

pub struct Projector {
    raw: NonNull<sys::mtmd_context>,
    /// Held while mtmd encodes, and until its result has been copied.
    encoding: Mutex<()>,
    /// `raw` points to its vocabulary.
    model: Arc<Model>,
    /// Dropped after `raw`, which points to it.
    _device: Option<DeviceBox>,
}

// SAFETY: mtmd ties a context to no thread.
unsafe impl Send for Projector {}
// SAFETY: mtmd documents tokenizing as thread-safe, and `encoding` serializes all else.
unsafe impl Sync for Projector {}

impl Projector {
    /// Loads the `mmproj` file that belongs to `model`.
    pub fn load(
        path: &Path,
        model: &Arc<Model>,
        options: ProjectorOptions,
    ) -> Result<Projector, Error> {
        let load = || {
            if !model.generates_text() {
                return Err("only a model that is a decoder alone takes a projector".into());
            }
            check_kind(&Header::read(path)?)?;
            let pass_rows = model.settings.physical_batch.map_or(usize::MAX, |n| n.get() as usize);
            let pass_rows = pass_rows.min(options.step_rows);
            let mut projector = Projector::read(path, model, options)?;
            if !projector.fits(pass_rows)? {
                drop(projector);
                let max_rows = NonZeroU16::new(pass_rows as u16);
                projector = Projector::read(path, model, ProjectorOptions { max_rows, ..options })?;
                tracing::info!("Images are scaled down to the {pass_rows} tokens of one pass");
            }
            projector.fits(pass_rows)?.then_some(projector).ok_or(format!(
                "an image must be computed in one pass, and {pass_rows} tokens are too few for that"
            ))
        };
        load().map_err(|cause| Error::Load { path: path.to_owned(), cause })
    }

    fn read(
        path: &Path,
        model: &Arc<Model>,
        options: ProjectorOptions,
    ) -> Result<Projector, String> {
        let path = super::c_path(path)?;
        let device = model.isa().map(|isa| DeviceBox::new(isa).with_threads(options.threads));
        // SAFETY: returns a plain value.
        let mut params = unsafe { sys::mtmd_context_params_default() };
        params.use_gpu = device.is_some() || model.settings.uses_gpu();
        params.device = device.as_ref().map_or(ptr::null_mut(), DeviceBox::handle);
        params.n_threads = options.threads as i32;
        params.flash_attn_type = match (model.settings.disable_flash_attention, &device) {
            (true, _) => sys::LLAMA_FLASH_ATTN_TYPE_DISABLED,
            (false, Some(_)) => sys::LLAMA_FLASH_ATTN_TYPE_ENABLED,
            (false, None) => sys::LLAMA_FLASH_ATTN_TYPE_AUTO,
        };
        [params.image_min_tokens, params.image_max_tokens] =
            [options.min_rows, options.max_rows].map(|rows| rows.map_or(-1, |n| n.get().into()));
        params.cb_eval = Some(tiles::at_node);
        params.print_timings = false;

        // SAFETY: the path outlives the call, and the projector keeps the model and the device.
        let load = || unsafe { sys::mtmd_init_from_file(path.as_ptr(), model.raw(), params) };
        let raw = log::explained(|| NonNull::new(load()))?;
        Ok(Projector { raw, encoding: Mutex::new(()), model: model.clone(), _device: device })
    }

    /// Whether any image can be computed in passes of so many rows.
    fn fits(&self, pass_rows: usize) -> Result<bool, String> {
        let parts = self.largest_layout().map_err(|ProjectorError(cause)| cause)?;
        Ok(self.is_causal() || parts.iter().all(|part| part.rows() <= pass_rows))
    }

    /// What an image of this size becomes in a prompt. It takes no time to speak of.
    pub fn layout(&self, (width, height): (u32, u32)) -> Result<Vec<Part>, ProjectorError> {
        let parts = tiles::Chunks::new(self, width, height, None)?.layout();
        // mtmd writes -1 for a marker that it cannot find.
        let is_unknown = |part: &Part| matches!(*part, Part::Token(id) if id as usize >= self.model.vocab().size());
        if parts.iter().any(is_unknown) {
            return Err(ProjectorError("the model lacks its markers, so it is another's".into()));
        }
        Ok(parts)
    }

    pub fn largest_layout(&self) -> Result<Vec<Part>, ProjectorError> {
        self.layout((LARGE, LARGE))
    }

    /// The memory that one encoded row takes.
    pub fn row_bytes(&self) -> usize {
        self.width() * size_of::<f32>()
    }

    fn width(&self) -> usize {
        // SAFETY: only reads the model.
        unsafe { sys::llama_model_n_embd_inp(self.model.raw()) as usize }
    }

    /// Whether a row of an image sees only those before it, as a token does.
    fn is_causal(&self) -> bool {
        // SAFETY: only reads the context, and null stands for any image.
        !unsafe { sys::mtmd_decode_use_non_causal(self.raw.as_ptr(), ptr::null()) }
    }
}

impl Drop for Projector {
    fn drop(&mut self) {
        // SAFETY: it is ours to free, and tiles keep their projector alive.
        unsafe { sys::mtmd_free(self.raw.as_ptr()) };
    }
}

fn check_kind(header: &Header) -> Result<(), String> {
    if !header.is_set(c"clip.has_vision_encoder") {
        return Err("it is not a projector (mmproj) for images".into());
    }
    let kind = header.text(c"clip.projector_type").or(header.text(c"clip.vision.projector_type"));
    match REFUSED.iter().find(|(name, _)| Some(*name) == kind.as_deref()) {
        Some((name, why)) => Err(format!("a {name} projector is not supported, since {why}")),
        None => Ok(()),
    }
}
