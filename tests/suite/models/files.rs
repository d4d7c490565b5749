//! GGUF files on disk: whole, split, and not what they should be.

use super::checkpoint::Checkpoint;
use super::{assert_refused, by_id, load, logits};
use crate::support::models::locate;
use crate::support::tiny::{Kind, Tiny};
use std::fs;
use std::path::{Path, PathBuf};
use tokenloom::llama::gguf::{self, Metadata};
use tokenloom::model::Source;

fn by_file(path: &Path) -> Source {
    Source { gguf: Some(path.to_owned()), ..Source::default() }
}

/// Writes a tiny model in three parts.
pub fn write_split(folder: &Path, stem: &str) -> [PathBuf; 3] {
    let (mut metadata, mut tensors) = Tiny::new(Kind::Llama).contents();
    let total = tensors.len();
    [1_u16, 2, 3].map(|number| {
        let mut metadata = std::mem::take(&mut metadata);
        metadata.set("split.no", number - 1);
        metadata.set("split.count", 3_u16);
        metadata.set("split.tensors.count", total as i32);
        let path = folder.join(format!("{stem}-{number:05}-of-00003.gguf"));
        let share = tensors.drain(..total.div_ceil(3).min(tensors.len())).collect();
        gguf::write(&path, &metadata, share).unwrap();
        path
    })
}

#[test]
fn a_bad_file_is_named_with_its_cause() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.gguf");
    assert_refused(Source::default(), "no model given");
    assert_refused(by_file(&path), "model.gguf: No such file");
    assert_refused(by_file(folder.path()), "it is a folder");
    assert_refused(by_id(folder.path()), "it has no model.safetensors");
    assert_refused(by_id(&path), "there is no such folder");

    let whole = fs::read(Tiny::new(Kind::Llama).path()).unwrap();
    let safetensors =
        fs::read(Checkpoint::new().write().path().join("model-1.safetensors")).unwrap();
    for (contents, cause) in [
        (&b""[..], "it is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS pointer"),
        (b"\n<!doctype html>", "web page"),
        (b"tjgg\x03\0\0\0", "GGML format"),
        (b"Entry not found", "not a GGUF file"),
        (&safetensors, "safetensors"),
        (&whole[..whole.len() - 100], "it is cut short, at"),
    ] {
        fs::write(&path, contents).unwrap();
        assert_refused(by_file(&path), cause);
    }
    for length in (4..8000).step_by(41) {
        fs::write(&path, &whole[..length]).unwrap();
        assert_refused(by_file(&path), "cut short");
    }
    assert_refused(by_id(&path), "pass a GGUF file as --model-gguf");

    let mut projector = Metadata::default();
    projector.set("general.architecture", "clip");
    gguf::write(&path, &projector, Vec::new()).unwrap();
    assert_refused(by_file(&path), "image projector");
}

#[test]
fn a_split_model_loads_from_any_part_and_a_missing_part_is_named() {
    let folder = tempfile::tempdir().unwrap();
    let parts = write_split(folder.path(), "tiny");
    for part in &parts {
        let located = locate(by_file(part)).unwrap();
        assert_eq!((&located.gguf, located.name.as_str()), (&parts[0], "tiny"));
    }
    assert_eq!(locate(by_id(&folder)).unwrap().gguf.file_name(), parts[0].file_name());
    let whole = Tiny { quantization: "f32", ..Tiny::new(Kind::Llama) }.path();
    assert_eq!(logits(&load(&parts[0]), &[1, 2, 3]), logits(&load(&whole), &[1, 2, 3]));

    let renamed = folder.path().join("renamed.gguf");
    fs::rename(&parts[1], &renamed).unwrap();
    assert_refused(by_file(&parts[2]), "tiny-00002-of-00003.gguf: No such file");
    assert_refused(
        by_id(format!("{}:tiny", folder.path().display())),
        "00002-of-00003.gguf is missing",
    );
    assert_refused(by_file(&renamed), "one of 3 parts");
}

#[test]
fn beside_a_file_the_id_gives_only_name_tokenizer_and_template() {
    let (gguf, folder) = (Tiny::new(Kind::Llama).path(), Checkpoint::new().write());
    let located = locate(Source { gguf: Some(gguf.clone()), ..by_id(&folder) }).unwrap();
    assert_eq!((&located.gguf, Path::new(&located.name)), (&gguf, folder.path()));
    assert!(located.tokenizer_json.unwrap().is_file());
    assert_eq!(located.chat_template.unwrap(), "{{ older }}");

    let located = locate(Source { gguf: Some(gguf), ..by_id("just a name") }).unwrap();
    assert_eq!((located.name.as_str(), located.tokenizer_json), ("just a name", None));
}
