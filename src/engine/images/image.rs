//! An image as a caller gives it, and its place in a text.

use super::ImageFault;
use base64::Engine;
use base64::alphabet::STANDARD;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use regex::Regex;
use std::fmt;
use std::sync::{Arc, LazyLock};

const BASE64: GeneralPurpose = GeneralPurpose::new(
    &STANDARD,
    GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
);

/// Holds an image's place in a text. It is drawn for each process, so no text has it by chance, and
/// digits come through whatever a template does to them.
pub(in crate::engine) static MARK: LazyLock<String> =
    LazyLock::new(|| format!("{:039}", rand::random::<u128>()));

/// A PNG, JPEG, WebP or GIF file. Clones share its bytes, which are read only with the request.
#[derive(Clone)]
pub struct Image {
    pub(super) source: Source,
    pub(super) is_coarse: bool,
}

#[derive(Clone)]
pub(super) enum Source {
    File(Arc<[u8]>),
    Base64(Arc<str>),
    #[cfg_attr(not(feature = "fetch"), allow(dead_code))]
    Link(Arc<str>),
}

impl Image {
    /// The contents of a file.
    pub fn from_bytes(file: impl Into<Arc<[u8]>>) -> Image {
        Image { source: Source::File(file.into()), is_coarse: false }
    }

    pub fn from_base64(file: &str) -> Image {
        Image { source: Source::Base64(file.into()), is_coarse: false }
    }

    /// A `data:` URL in base64, or a link to a host that the [options](super::ImageOptions) allow.
    pub fn from_url(url: &str) -> Image {
        let url = url.trim();
        let is_data = |head: &str| {
            let head = head.to_ascii_lowercase();
            head.starts_with("data:") && head.trim_end().ends_with("base64")
        };
        match url.split_once(',') {
            Some((head, file)) if is_data(head) => Image::from_base64(file),
            _ => Image { source: Source::Link(url.into()), is_coarse: false },
        }
    }

    /// Has it scaled down to 512 pixels a side first, as OpenAI's `detail: low` does.
    pub fn coarse(self) -> Image {
        Image { is_coarse: true, ..self }
    }

    /// A file in the form that [`Prompt::Text`](crate::engine::Prompt::Text) takes.
    pub fn markdown(file: &[u8]) -> String {
        format!("![](data:;base64,{})", BASE64.encode(file))
    }

    /// Blocks. A link must have been fetched.
    pub(super) fn file(&self) -> Result<Arc<[u8]>, ImageFault> {
        match &self.source {
            Source::File(file) => Ok(file.clone()),
            Source::Base64(text) => from_base64(text).map(Arc::from),
            Source::Link(_) => {
                Err(ImageFault::Fetch("this build lacks the `fetch` feature".into()))
            }
        }
    }

    /// Takes the images that `text` has in TGI's form, and leaves a [`MARK`] for each. To a model
    /// that does not `see`, a link is only text.
    pub(in crate::engine) fn extract(text: &mut String, sees: bool) -> Vec<Image> {
        static START: LazyLock<Regex> = LazyLock::new(|| {
            Regex::new(r"!\[\]\((?i-u:data:|https?://)").expect("a valid pattern")
        });
        let (mut images, mut marked, mut rest) = (Vec::new(), String::new(), text.as_str());
        while let Some(start) = START.find(rest)
            && let Some((link, after)) = rest[start.start()..].split_once(')')
        {
            if sees || !start.as_str().ends_with('/') {
                images.push(Image::from_url(&link["![](".len()..]));
                marked.extend([&rest[..start.start()], &MARK]);
            } else {
                marked += &rest[..rest.len() - after.len()];
            }
            rest = after;
        }
        if !images.is_empty() {
            *text = marked + rest;
        }
        images
    }
}

/// Takes lines of any length, either alphabet, and padding or none.
fn from_base64(text: &str) -> Result<Vec<u8>, ImageFault> {
    let file = BASE64.decode(text).or_else(|_| {
        let text = text.replace('-', "+").replace('_', "/");
        BASE64.decode(String::from_iter(text.split_ascii_whitespace()))
    });
    file.map_err(|error| ImageFault::Base64(error.to_string()))
}

impl fmt::Debug for Image {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Image").finish_non_exhaustive()
    }
}
