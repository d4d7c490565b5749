//! Why a request's images were not taken.

use super::MAX_IMAGES;
use super::pixels::{MAX_ASPECT_RATIO, MAX_PIXELS};
use crate::llama::ProjectorError;

#[derive(Debug, thiserror::Error)]
pub enum ImageError {
    #[error("this model takes no images, since it was loaded without a projector (--mmproj)")]
    NoProjector,
    #[error("a request may have up to {MAX_IMAGES} images. Given: {0}")]
    Count(usize),
    #[error("a prompt with images cannot be {0}")]
    Unsupported(&'static str),
    /// Images are numbered from 1, through the whole prompt.
    #[error("image {number} {fault}")]
    Fault { number: usize, fault: ImageFault },
}

/// What is wrong with one image.
#[derive(Debug, thiserror::Error)]
pub enum ImageFault {
    #[error("must be a URL that begins like `data:image/png;base64,` or with `http(s)://`")]
    Url,
    #[error("is not valid base64: {0}")]
    Base64(String),
    #[error("is on {0}, which --allowed-image-hosts does not name; send it as a `data:` URL")]
    Host(String),
    #[error("could not be fetched: {0}")]
    Fetch(String),
    #[error("takes the request's images over the limit of {0} bytes")]
    Bytes(usize),
    #[error("must be PNG, JPEG, WebP or GIF, and is {0}")]
    Format(String),
    #[error("is cut short")]
    CutShort,
    #[error("is damaged or cut short: {0}")]
    Damaged(String),
    #[error("may have up to {MAX_PIXELS} pixels. Given: {width}x{height}")]
    Pixels { width: u32, height: u32 },
    #[error("takes {needed} MiB to read, and this server has {room} for that; scale it down")]
    Memory { needed: u64, room: u64 },
    #[error("may be up to {MAX_ASPECT_RATIO} times as long as it is wide. Given: {width}x{height}")]
    Shape { width: u32, height: u32 },
    #[error("is of no use to the projector: {}", .0.0)]
    Projector(#[from] ProjectorError),
}
