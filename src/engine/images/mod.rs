//! Images: from what a caller gives to pictures that the backend can have encoded.

mod cache;
mod error;
#[cfg(feature = "fetch")]
mod fetch;
mod image;
mod options;
mod pixels;
mod prompt;
mod room;

pub use error::{ImageError, ImageFault};
#[cfg(feature = "fetch")]
pub use fetch::Host;
pub use image::Image;
pub(super) use image::MARK;
pub use options::{ImageOptions, ProjectorSource};

use super::{Error, Invalid, LoadError};
use crate::backend::{CacheScope, Picture, Shown};
use crate::llama::{Model, Projector, ProjectorError, Tiles};
use crate::model::Located;
use crate::model::fit::Fit;
use cache::Cache;
use pixels::Pixels;
use room::Room;
use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use tokio::sync::Semaphore;
use tokio::task;

const MAX_IMAGES: usize = 100;
/// Files that are decoded at once. Each takes a core from the model.
const READERS: usize = 2;

/// The files that one call's links have given, by URL.
pub type Downloads = HashMap<Arc<str>, Arc<[u8]>>;

/// A model's projector, and the images that it has seen.
pub struct Images {
    projector: Arc<Projector>,
    max_bytes: usize,
    cache: Mutex<Cache>,
    readers: Arc<Semaphore>,
    room: Arc<Room>,
    #[cfg(feature = "fetch")]
    fetcher: fetch::Fetcher,
}

impl Images {
    /// `None` if the model is to have no projector. Blocks while it reads the weights.
    pub fn load(
        options: ImageOptions,
        located: &Located,
        model: &Arc<Model>,
        fit: Fit,
    ) -> Result<Option<Arc<Images>>, LoadError> {
        let Some(projector) = options.load_projector(located, model, fit)? else {
            return Ok(None);
        };
        let cache_bytes = options.cache_bytes.min((fit.image_bytes / 4) as usize);
        let room = fit.image_bytes - cache_bytes as u64;
        if cache_bytes < options.cache_bytes {
            let [cache, room] = [cache_bytes as u64 >> 20, room >> 20];
            tracing::info!(
                "Memory is left for {cache} MiB of cached images, and {room} to read one"
            );
        }
        Ok(Some(Arc::new(Images {
            room: Arc::new(Room::new(room)),
            cache: Mutex::new(Cache::new(cache_bytes / projector.row_bytes())),
            projector: Arc::new(projector),
            max_bytes: options.max_bytes,
            readers: Arc::new(Semaphore::new(READERS)),
            #[cfg(feature = "fetch")]
            fetcher: fetch::Fetcher::new(options.hosts).map_err(LoadError::Images)?,
        })))
    }

    /// Fetches an image if it is a link, and checks it. It takes its size from the bytes that the
    /// request has `left`. Without a scope, the cache is left out.
    async fn read(
        self: &Arc<Images>,
        (number, image): (usize, Image),
        scope: Option<CacheScope>,
        left: &mut usize,
        #[cfg_attr(not(feature = "fetch"), expect(unused))] downloads: &mut Downloads,
    ) -> Result<Shown, Error> {
        let refused = |fault| Invalid::from(ImageError::Fault { number, fault });
        let (images, limit) = (self.clone(), *left);
        #[cfg(feature = "fetch")]
        let image = self.fetcher.resolve(image, limit, downloads).await.map_err(refused)?;
        let reader = self.readers.clone().acquire_owned().await;
        let task = task::spawn_blocking(move || {
            let _reader = reader;
            let file = image.file()?;
            let left = limit.checked_sub(file.len()).ok_or(ImageFault::Bytes(images.max_bytes))?;
            Ok((images.show(image, &file, scope)?, left))
        });
        let shown;
        (shown, *left) = task.await.or(Err(Error::Panicked))?.map_err(refused)?;
        Ok(shown)
    }

    fn show(
        &self,
        image: Image,
        file: &[u8],
        scope: Option<CacheScope>,
    ) -> Result<Shown, ImageFault> {
        let is_coarse = image.is_coarse;
        let digest = blake3::Hasher::new().update(&[is_coarse.into()]).update(file).finalize();
        let key = scope.map(|scope| (scope, digest));
        let picture = match key.and_then(|key| self.cache().get(key)) {
            Some(known) => known,
            None => {
                let pixels = Pixels::open(file, is_coarse)?;
                let layout = self.projector.layout(pixels.size)?;
                let _claim = self.room.claim(pixels.peak_bytes())?;
                pixels.check()?;
                let picture = Arc::new(Picture::new(&layout, digest.as_bytes()));
                key.map_or(picture.clone(), |key| self.cache().add(key, picture))
            }
        };
        // It is decoded again then. Until that, all the choices of a request share one copy.
        let (projector, room) = (self.projector.clone(), self.room.clone());
        let cut = move || {
            let pixels = image.file().and_then(|file| {
                let pixels = Pixels::open(&file, is_coarse)?;
                Ok((room.claim(pixels.peak_bytes())?, pixels.read()?))
            });
            let (_claim, pixels) = pixels.map_err(|fault| ProjectorError(format!("it {fault}")))?;
            Tiles::cut(projector.clone(), pixels.dimensions(), &pixels)
        };
        Ok(Shown { picture, cut: Arc::new(cut) })
    }

    /// Forgets the images that a caller has sent.
    pub fn forget(&self, scope: CacheScope) {
        self.cache().clear(scope);
    }

    fn cache(&self) -> MutexGuard<'_, Cache> {
        self.cache.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
