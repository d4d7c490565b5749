//! Drawings, and tiny projectors with seeded random weights.

use super::tiny::{Builder, Kind, Tiny};
use base64::prelude::{BASE64_STANDARD, Engine};
use image::{ImageFormat, Rgb, RgbImage};
use std::io::Cursor;
use std::path::{Path, PathBuf};
use tempfile::NamedTempFile;
use tokenloom::llama::gguf::{self, Metadata, Tensor};

pub fn png(image: &RgbImage) -> Vec<u8> {
    let mut file = Cursor::new(Vec::new());
    image.write_to(&mut file, ImageFormat::Png).unwrap();
    file.into_inner()
}

/// A PNG file in which no two parts look alike.
pub fn pattern(seed: u32, width: u32, height: u32) -> Vec<u8> {
    let value = |x, y, channel| ((x / 3 + seed) * (y / 2 + channel) * 37 + x * channel) as u8;
    png(&RgbImage::from_fn(width, height, |x, y| Rgb([1, 2, 3].map(|c| value(x, y, c)))))
}

pub fn base64(file: &[u8]) -> String {
    BASE64_STANDARD.encode(file)
}

pub fn data_url(file: &[u8]) -> String {
    format!("data:image/png;base64,{}", base64(file))
}

/// How a tiny model sees.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Sight {
    /// Any image has 36 rows, which all see each other.
    Gemma,
    /// A row for each square of 8 pixels, at a position in two dimensions.
    Qwen,
    /// Qwen2.5-VL: in two layers of three, a patch sees only a window of 112 pixels.
    WindowedQwen,
}

impl Sight {
    pub fn model(self) -> PathBuf {
        let kind = if self == Sight::Gemma { Kind::SlidingWindow } else { Kind::Spatial };
        Tiny::new(kind).path()
    }

    /// The GGUF file, written on first use.
    pub fn projector(self) -> PathBuf {
        let key =
            blake3::hash(concat!(include_str!("images.rs"), include_str!("tiny.rs")).as_bytes());
        let folder = Path::new(env!("CARGO_TARGET_TMPDIR"));
        let path = folder.join(format!("mmproj-{self:?}-{}.gguf", &key.to_hex()[..12]));
        if !path.exists() {
            self.projector_with(|_| ()).persist(&path).unwrap();
        }
        path
    }

    pub fn projector_with(self, change: impl FnOnce(&mut Metadata)) -> NamedTempFile {
        let (mut metadata, tensors) = self.contents();
        change(&mut metadata);
        let file = NamedTempFile::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        gguf::write(file.path(), &metadata, tensors).unwrap();
        file
    }

    fn contents(self) -> (Metadata, Vec<Tensor<'static>>) {
        let (width, side, patch, out) = (64, 48, 4, Tiny::new(Kind::Llama).width);
        let layers = if self == Sight::WindowedQwen { 3 } else { 1 };
        let mut model = Builder::new("clip", Metadata::default());
        model.set("has_vision_encoder", true);
        model.set("use_gelu", true);
        model.set("vision.attention.layer_norm_epsilon", 1e-6_f32);
        model.set("vision.image_mean", vec![0.5_f32; 3]);
        model.set("vision.image_std", vec![0.5_f32; 3]);
        model.sizes(&[
            ("vision.image_size", side),
            ("vision.patch_size", patch),
            ("vision.embedding_length", width),
            ("vision.feed_forward_length", width),
            ("vision.projection_dim", out),
            ("vision.block_count", layers),
            ("vision.attention.head_count", 2),
        ]);
        let linear = |model: &mut Builder, name: &str, rows, columns| {
            model.matrix(name, rows, columns, 1.0);
            model.tensor(&format!("{name}.bias"), &[rows], 0.0, 0.1);
        };
        for layer in (0..layers).map(|index| format!("v.blk.{index}")) {
            for name in ["attn_q", "attn_k", "attn_v", "attn_out", "ffn_up", "ffn_down"] {
                linear(&mut model, &format!("{layer}.{name}"), width, width);
            }
            model.norm(&format!("{layer}.ln1"), width);
            model.norm(&format!("{layer}.ln2"), width);
        }
        model.tensor("v.patch_embd.weight", &[width, 3, patch, patch], 0.0, 0.4);
        if self == Sight::Gemma {
            model.set("projector_type", "gemma3");
            model.sizes(&[("vision.projector.scale_factor", 2)]);
            model.matrix("v.position_embd", (side / patch).pow(2), width, 1.0);
            model.norm("mm.soft_emb_norm", width);
            model.matrix("mm.input_projection", width, out, 2.0);
        } else {
            model.set("projector_type", "qwen2vl_merger");
            model.tensor("v.patch_embd.weight.1", &[width, 3, patch, patch], 0.0, 0.4);
            linear(&mut model, "mm.0", out, 4 * width);
            linear(&mut model, "mm.2", out, out);
        }
        if self == Sight::WindowedQwen {
            model.set("projector_type", "qwen2.5vl_merger");
            model.sizes(&[("vision.n_wa_pattern", layers)]);
        }
        (model.metadata, model.tensors)
    }
}
