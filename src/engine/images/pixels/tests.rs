use super::*;
use image::codecs::gif::GifEncoder;
use image::codecs::jpeg::JpegEncoder;
use image::{Frame, ImageEncoder, Rgb, Rgba, RgbaImage};
use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};

const FORMATS: [ImageFormat; 4] =
    [ImageFormat::Png, ImageFormat::Jpeg, ImageFormat::WebP, ImageFormat::Gif];

/// Red on the left, and blue on the right.
fn flag(width: u32, height: u32) -> RgbImage {
    RgbImage::from_fn(width, height, |x, _| {
        Rgb(if x < width / 2 { [255, 0, 0] } else { [0, 0, 255] })
    })
}

fn file(image: impl Into<DynamicImage>, format: ImageFormat) -> Vec<u8> {
    let mut file = Cursor::new(Vec::new());
    image.into().write_to(&mut file, format).unwrap();
    file.into_inner()
}

fn read(file: &[u8]) -> Result<RgbImage, ImageFault> {
    let pixels = Pixels::open(file, false)?;
    let size = pixels.size;
    pixels.read().inspect(|image| assert_eq!(image.dimensions(), size))
}

#[track_caller]
fn assert_near(image: &RgbImage, expected: &RgbImage) {
    assert_eq!(image.dimensions(), expected.dimensions());
    let gaps = image.iter().zip(expected.iter()).map(|(a, b)| a.abs_diff(*b));
    assert!(gaps.max() <= Some(4));
}

#[test]
fn every_format_and_depth_gives_the_same_pixels() {
    let image = DynamicImage::from(flag(32, 16));
    for format in FORMATS {
        assert_near(&read(&file(image.clone(), format)).unwrap(), &image.to_rgb8());
    }
    let deep: [DynamicImage; 4] = [
        image.to_rgb16().into(),
        image.to_rgba16().into(),
        image.to_luma8().into(),
        image.to_luma_alpha16().into(),
    ];
    for image in deep {
        assert_near(&read(&file(image.clone(), ImageFormat::Png)).unwrap(), &image.to_rgb8());
    }
}

#[test]
fn what_is_clear_is_white() {
    let image = RgbaImage::from_fn(3, 1, |x, _| Rgba([0, 100, 255, [0, 128, 255][x as usize]]));
    let flat = read(&file(image, ImageFormat::Png)).unwrap();
    assert_eq!(*flat, [255, 255, 255, 127, 177, 255, 0, 100, 255]);
}

#[test]
fn an_animation_is_its_first_frame() {
    let mut file = Vec::new();
    let frames = [flag(8, 8), RgbImage::new(8, 8)];
    let frames = frames.map(|frame| Frame::new(DynamicImage::from(frame).into_rgba8()));
    GifEncoder::new(&mut file).encode_frames(frames).unwrap();
    assert_eq!(read(&file).unwrap(), flag(8, 8));
}

#[test]
fn a_photo_is_turned_upright() {
    // One entry, whose tag is the orientation. 6 asks for a quarter turn clockwise.
    let exif = b"MM\0*\0\0\0\x08\0\x01\x01\x12\0\x03\0\0\0\x01\0\x06\0\0\0\0\0\0";
    let mut file = Vec::new();
    let mut encoder = JpegEncoder::new_with_quality(&mut file, 95);
    encoder.set_exif_metadata(exif.into()).unwrap();
    imageops::rotate270(&flag(32, 16)).write_with_encoder(encoder).unwrap();
    // Phones append a short video.
    file.extend(b"ftypmp42");
    assert_near(&read(&file).unwrap(), &flag(32, 16));
}

#[test]
fn inks_become_light() {
    let segment = |marker, body: &[u8]| [&[0xFF, marker, 0, body.len() as u8 + 2], body].concat();
    let one_code = |table, symbol| [&[table, 1][..], &[0; 15], &[symbol]].concat();
    let file = [
        vec![0xFF, 0xD8],
        segment(0xEE, b"Adobe\0\x64\0\0\0\0\0"),
        segment(0xDB, &[&[0][..], &[8; 64]].concat()),
        segment(0xC0, &[8, 0, 8, 0, 8, 4, 1, 17, 0, 2, 17, 0, 3, 17, 0, 4, 17, 0]),
        segment(0xC4, &[one_code(0, 7), one_code(16, 0)].concat()),
        segment(0xDA, &[4, 1, 0, 2, 0, 3, 0, 4, 0, 0, 63, 0]),
        // One flat block for each of cyan, magenta, yellow and black: none, full, full and none.
        vec![0x7F, 0, 0, 0x0F, 0xEF, 0xFF, 0xD9],
    ];
    assert_near(&read(&file.concat()).unwrap(), &RgbImage::from_pixel(8, 8, Rgb([255, 0, 0])));
}

#[test]
fn a_coarse_image_keeps_its_shape_and_never_grows() {
    for (size, expected) in [((1000, 10), (512, 6)), ((40, 30), (40, 30))] {
        let file = file(flag(size.0, size.1), ImageFormat::Png);
        assert_eq!(Pixels::open(&file, true).unwrap().read().unwrap().dimensions(), expected);
    }
}

#[test]
fn a_cut_file_is_refused_unless_no_pixel_is_lost() {
    let random = &mut ChaCha8Rng::seed_from_u64(0);
    let noise = RgbImage::from_fn(12, 10, |_, _| Rgb(random.random()));
    for format in FORMATS {
        let file = file(noise.clone(), format);
        let whole = read(&file).unwrap();
        for length in 16..file.len() {
            match read(&file[..length]) {
                Ok(image) => assert!(image == whole, "{format:?} at {length}"),
                Err(fault) => assert!(fault.to_string().contains("cut short"), "{fault}"),
            }
        }
    }
}

#[test]
fn a_damaged_file_is_read_or_refused() {
    let random = &mut ChaCha8Rng::seed_from_u64(0);
    for format in FORMATS {
        let whole = file(flag(20, 12), format);
        let refused = (0..300).filter(|_| {
            let mut file = whole.clone();
            file[random.random_range(0..whole.len())] ^= 1 << random.random_range(0..8);
            read(&file).is_err()
        });
        assert!(refused.count() > 0);
    }
}

#[test]
fn a_refusal_names_its_cause() {
    let mut huge = file(flag(2, 2), ImageFormat::Gif);
    huge[6..10].fill(0xFF);
    for (file, cause) in [
        (&huge[..], "64000000 pixels. Given: 65535x65535"),
        (&file(flag(201, 1), ImageFormat::Png), "200 times"),
        (b"", "is empty"),
        (b"BM1234", "is BMP"),
        (b"\0\0\0\x18ftypheic", "is HEIC"),
        (b"\n<svg>", "is SVG"),
        (b"a cat", "none of them"),
    ] {
        let fault = read(file).unwrap_err().to_string();
        assert!(fault.contains(cause), "{fault}");
    }
}
