//! What the operator decides about images, and the projector that follows from it.

use crate::engine::LoadError;
use crate::llama::{Model, Part, Projector, ProjectorError, ProjectorOptions};
use crate::model::fit::Fit;
use crate::model::{Located, check_projector};
use std::num::NonZeroU16;
use std::path::{Path, PathBuf};
use std::sync::Arc;

#[derive(Clone, Debug)]
pub struct ImageOptions {
    pub projector: ProjectorSource,
    /// Smaller images are scaled up to about so many tokens, if the projector can do that.
    pub min_tokens: Option<NonZeroU16>,
    /// Larger images are scaled down to about so many tokens, if the projector can do that.
    pub max_tokens: Option<NonZeroU16>,
    /// Of all the image files in one request.
    pub max_bytes: usize,
    /// For encoded images.
    pub cache_bytes: usize,
    /// Where images may be fetched from.
    #[cfg(feature = "fetch")]
    pub hosts: Vec<super::Host>,
}

#[derive(Clone, Debug, Default)]
pub enum ProjectorSource {
    /// That of the model's folder or repository, if it has one.
    #[default]
    Located,
    File(PathBuf),
    None,
}

impl Default for ImageOptions {
    fn default() -> ImageOptions {
        ImageOptions {
            projector: ProjectorSource::default(),
            min_tokens: None,
            max_tokens: None,
            max_bytes: 64_000_000,
            cache_bytes: 256 << 20,
            #[cfg(feature = "fetch")]
            hosts: Vec::new(),
        }
    }
}

impl ImageOptions {
    pub(in crate::engine) fn file<'a>(&'a self, located: &'a Located) -> Option<&'a Path> {
        match &self.projector {
            ProjectorSource::Located => located.projector.as_deref(),
            ProjectorSource::File(path) => Some(path),
            ProjectorSource::None => None,
        }
    }

    pub(super) fn load_projector(
        &self,
        located: &Located,
        model: &Arc<Model>,
        fit: Fit,
    ) -> Result<Option<Projector>, LoadError> {
        let Some(path) = self.file(located) else {
            let unused =
                |_| Err(LoadError::Images("a limit on image tokens needs a projector".into()));
            return self.min_tokens.or(self.max_tokens).map_or(Ok(None), unused);
        };
        let is_named = matches!(self.projector, ProjectorSource::File(_));
        let advice = if is_named { "" } else { "; --no-mmproj serves text alone" };
        let failed = |cause: &dyn ToString| LoadError::Images(cause.to_string() + advice);
        check_projector(path).map_err(|error| failed(&error))?;
        let options = ProjectorOptions {
            threads: fit.threads,
            step_rows: fit.step_rows,
            min_rows: self.min_tokens,
            max_rows: self.max_tokens,
        };
        let projector = Projector::load(path, model, options).map_err(|error| failed(&error))?;

        let [small, large] = [projector.layout((1, 1)), projector.largest_layout()].map(|layout| {
            let tiles = layout?.into_iter().filter(|part| matches!(part, Part::Tile { .. }));
            Ok::<usize, ProjectorError>(tiles.map(Part::rows).sum())
        });
        let (small, large) = (small.map_err(|e| failed(&e))?, large.map_err(|e| failed(&e))?);
        tracing::info!("Loaded {}: a square image takes {small} to {large} tokens", path.display());
        if self.min_tokens.is_some_and(|least| small < least.get().into()) {
            tracing::warn!("--image-min-tokens: this projector still goes down to {small} tokens");
        }
        if self.max_tokens.is_some_and(|most| large > most.get().into()) {
            tracing::warn!("--image-max-tokens: this projector still goes up to {large} tokens");
        }
        Ok(Some(projector))
    }
}
