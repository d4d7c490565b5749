//! The flags for models that see.

use super::either;
use crate::engine::{Host, ImageOptions, ProjectorSource};
use clap::builder::BoolishValueParser;
use std::num::NonZeroU16;
use std::path::PathBuf;

#[derive(Debug, clap::Args)]
pub struct ImageArgs {
    /// The model's image projector, in a GGUF file [default: that of --model-id]
    #[arg(long, env, value_name = "FILE", visible_alias = "projector")]
    mmproj: Option<PathBuf>,
    /// Load no projector, and take text alone
    #[arg(long, env, value_parser = BoolishValueParser::new(), conflicts_with = "mmproj")]
    no_mmproj: bool,
    /// Scale smaller images up to about so many tokens [default: the projector's]
    #[arg(long, env, value_name = "N")]
    image_min_tokens: Option<NonZeroU16>,
    /// Scale larger images down to about so many tokens [default: the projector's]
    #[arg(long, env, value_name = "N")]
    image_max_tokens: Option<NonZeroU16>,
    /// The size of all the image files in a request
    #[arg(long, value_name = "BYTES", alias = "max-image-fetch-size")]
    #[arg(env = either(&["MAX_IMAGE_FETCH_SIZE", "MAX_IMAGE_SIZE"]))]
    #[arg(default_value_t = ImageOptions::default().max_bytes)]
    max_image_size: usize,
    /// Memory for images that have been encoded
    #[arg(long, env, value_name = "BYTES", default_value_t = ImageOptions::default().cache_bytes)]
    image_cache_size: usize,
    /// Where images may be fetched from, as NAME, NAME:PORT or *.DOMAIN [default: nowhere]
    #[arg(long, env, value_name = "HOST", value_delimiter = ',')]
    allowed_image_hosts: Vec<Host>,
}

impl ImageArgs {
    pub fn options(&self) -> ImageOptions {
        ImageOptions {
            projector: match &self.mmproj {
                Some(file) => ProjectorSource::File(file.clone()),
                None if self.no_mmproj => ProjectorSource::None,
                None => ProjectorSource::Located,
            },
            min_tokens: self.image_min_tokens,
            max_tokens: self.image_max_tokens,
            max_bytes: self.max_image_size,
            cache_bytes: self.image_cache_size,
            hosts: self.allowed_image_hosts.clone(),
        }
    }
}
