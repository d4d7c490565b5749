//! From a file to upright pixels in RGB. Its header is judged before any pixel is read.

use super::ImageFault;
use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageError, ImageFormat, ImageReader, RgbImage, imageops};
use std::io::{Cursor, ErrorKind};

/// More than a phone's camera has.
pub const MAX_PIXELS: u64 = 64_000_000;
/// llama.cpp aborts if scaling leaves nothing of the shorter side.
pub const MAX_ASPECT_RATIO: u32 = 200;
const COARSE_SIDE: u32 = 512;

/// A file whose header has been read.
pub struct Pixels<'a> {
    decoder: Box<dyn ImageDecoder + 'a>,
    orientation: Orientation,
    /// Once it is upright, and scaled down if it is to be coarse.
    pub size: (u32, u32),
}

impl Pixels<'_> {
    /// The bytes decide the format, since names and media types are often wrong.
    pub fn open(file: &[u8], is_coarse: bool) -> Result<Pixels<'_>, ImageFault> {
        let format = image::guess_format(file).ok().filter(ImageFormat::reading_enabled);
        let format = format.ok_or_else(|| ImageFault::Format(other_format(file)))?;
        if format == ImageFormat::Jpeg && !jpeg_is_whole(file) {
            return Err(ImageFault::CutShort);
        }
        let mut decoder = ImageReader::with_format(Cursor::new(file), format).into_decoder()?;
        let (width, height) = decoder.dimensions();
        let (short, long) = (width.min(height), width.max(height));
        if u64::from(width) * u64::from(height) > MAX_PIXELS {
            return Err(ImageFault::Pixels { width, height });
        }
        if short == 0 || long.div_ceil(short) > MAX_ASPECT_RATIO {
            return Err(ImageFault::Shape { width, height });
        }

        let orientation = decoder.orientation()?;
        let mut turned = DynamicImage::new_luma8(2, 1);
        turned.apply_orientation(orientation);
        let (width, height) = if turned.width() == 2 { (width, height) } else { (height, width) };
        let kept = if is_coarse { long.min(COARSE_SIDE) } else { long };
        let scaled = |side| (u64::from(side) * u64::from(kept)).div_ceil(long.into()) as u32;
        Ok(Pixels {
            decoder: Box::new(decoder),
            orientation,
            size: (scaled(width), scaled(height)),
        })
    }

    /// The memory to read them: the decoder's own work, a turned copy, and RGB for us and for mtmd.
    pub fn peak_bytes(&self) -> u64 {
        let (width, height) = self.decoder.dimensions();
        2 * self.decoder.total_bytes() + 6 * u64::from(width) * u64::from(height)
    }

    /// Reads the pixels only to see that it can.
    pub fn check(self) -> Result<(), ImageFault> {
        Ok(DynamicImage::from_decoder(self.decoder).map(drop)?)
    }

    /// Of an animation, the first frame.
    pub fn read(self) -> Result<RgbImage, ImageFault> {
        let mut image = DynamicImage::from_decoder(self.decoder)?;
        image.apply_orientation(self.orientation);
        let image = if image.has_alpha() { on_white(image) } else { image.into_rgb8() };
        let (width, height) = self.size;
        let is_scaled = image.dimensions() != self.size;
        Ok(if is_scaled { imageops::thumbnail(&image, width, height) } else { image })
    }
}

/// Under a clear pixel there is mostly black, on which dark text would vanish.
fn on_white(image: DynamicImage) -> RgbImage {
    let image = image.into_rgba8();
    let mut flat = RgbImage::new(image.width(), image.height());
    for (to, from) in flat.pixels_mut().zip(image.pixels()) {
        let [red, green, blue, alpha] = from.0.map(u16::from);
        to.0 = [red, green, blue].map(|value| 255 - (((255 - value) * alpha + 127) / 255) as u8);
    }
    flat
}

/// The decoder fills what is missing with grey, and says nothing. A whole file has an end marker
/// after the start of its first scan. Thumbnails, which have their own, lie before that.
fn jpeg_is_whole(file: &[u8]) -> bool {
    const START_OF_SCAN: u8 = 0xDA;
    const END: [u8; 2] = [0xFF, 0xD9];
    let mut rest = &file[2..];
    loop {
        let skipped = match *rest {
            [0xFF, START_OF_SCAN, ..] => return rest.windows(2).rev().any(|pair| pair == END),
            [0xFF, 0xC0..=0xFE, high, low, ..] => 2 + usize::from(u16::from_be_bytes([high, low])),
            _ => 1,
        };
        let Some(after) = rest.get(skipped..) else { return false };
        rest = after;
    }
}

/// What a file is, if not one that we read.
fn other_format(file: &[u8]) -> String {
    match (file, image::guess_format(file)) {
        ([], _) => "empty".into(),
        (_, Ok(format)) => format!("{format:?}").to_uppercase(),
        ([_, _, _, _, b'f', b't', b'y', b'p', ..], _) => "HEIC or a video".into(),
        _ if file.starts_with(b"%PDF") => "PDF".into(),
        _ if file.trim_ascii_start().starts_with(b"<") => "SVG or a web page".into(),
        _ => "none of them".into(),
    }
}

impl From<ImageError> for ImageFault {
    fn from(error: ImageError) -> ImageFault {
        match error {
            ImageError::IoError(error) if error.kind() == ErrorKind::UnexpectedEof => {
                ImageFault::CutShort
            }
            other => ImageFault::Damaged(other.to_string()),
        }
    }
}

#[cfg(test)]
mod tests;
