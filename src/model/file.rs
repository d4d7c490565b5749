//! Checks a GGUF file, and all its parts, before llama.cpp can abort on it.

use super::error::{At, Error};
use crate::llama::gguf::{Header, MAGIC};
use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

/// Checks the model that `path` is, or is any part of. Returns the file to load.
pub fn check(path: &Path) -> Result<PathBuf, Error> {
    let (first, header) = read_parts(path)?.swap_remove(0);
    let kind = header.text(c"general.type");
    match (header.text(c"general.architecture").as_deref(), kind.as_deref()) {
        (Some("clip"), _) => Err("it is an image projector (mmproj), not a model"),
        (_, Some("adapter")) => Err("it is a LoRA adapter, not a model"),
        (None, _) => Err("it names no architecture, so it is not a model"),
        _ => Ok(first),
    }
    .at(path)
}

/// The files that `path` is one of, in order, each with its header. There is at least one.
pub(super) fn read_parts(path: &Path) -> Result<Vec<(PathBuf, Header)>, Error> {
    let header = read_header(path).at(path)?;
    let count = header.parts();
    if count == 1 {
        return Ok(vec![(path.to_owned(), header)]);
    }
    // llama.cpp finds the other parts by their names.
    let parts = parts(&path.to_string_lossy());
    if parts.len() != count {
        let name = format!("NAME-00001-of-{count:05}.gguf");
        return Err(format!("it is one of {count} parts, which need names like {name}")).at(path);
    }
    let read = |(number, part): (usize, PathBuf)| {
        let explain = |cause| format!("{cause} (part {number} of {count})");
        read_header(&part).map_err(explain).at(&part).map(|header| (part, header))
    };
    (1..).zip(parts.into_iter().map(PathBuf::from)).map(read).collect()
}

/// Checks that a projector's file is whole.
pub fn check_projector(path: &Path) -> Result<(), Error> {
    read_header(path).map(drop).at(path)
}

/// The names of all parts of the model that `name` belongs to, in order.
pub(super) fn parts(name: &str) -> Vec<String> {
    let Some((stem, count)) = split(name) else { return vec![name.to_owned()] };
    (1..=count).map(|number| format!("{stem}-{number:05}-of-{count:05}.gguf")).collect()
}

/// A model's name, without the extension and the number of the part.
pub(super) fn stem(name: &str) -> &str {
    split(name).map_or(name.trim_end_matches(".gguf"), |(stem, _)| stem)
}

fn split(name: &str) -> Option<(&str, u16)> {
    let (rest, count) = name.strip_suffix(".gguf")?.rsplit_once("-of-")?;
    let (stem, number) = rest.rsplit_once('-')?;
    let parse = |digits: &str| digits.parse().ok().filter(|&n: &u16| n > 0 && digits.len() == 5);
    parse(number).and(Some((stem, parse(count)?)))
}

pub(super) fn read_header(path: &Path) -> Result<Header, String> {
    let facts = fs::metadata(path).map_err(|error| error.to_string())?;
    if facts.is_dir() {
        return Err("it is a folder; pass a folder as --model-id".into());
    }
    if !facts.is_file() {
        return Err("it is not a regular file".into());
    }
    let mut start = Vec::new();
    let read = File::open(path).and_then(|file| file.take(64).read_to_end(&mut start));
    read.map_err(|error| error.to_string())?;
    if !start.starts_with(MAGIC) {
        return Err(impostor(&start).unwrap_or("it is not a GGUF file").into());
    }
    let header = Header::read(path)
        .map_err(|cause| format!("its header is cut short or damaged ({cause})"))?;
    check_length(facts.len(), header.needed_bytes())?;
    Ok(header)
}

pub(super) fn check_length(length: u64, needed: u64) -> Result<(), String> {
    if length < needed {
        return Err(format!("it is cut short, at {length} of {needed} bytes; download it again"));
    }
    Ok(())
}

/// What a file that should hold weights is instead, if its first bytes tell.
pub(super) fn impostor(start: &[u8]) -> Option<&'static str> {
    Some(match start {
        [] => "it is empty",
        [_, _, _, _, 0, 0, 0, 0, b'{', ..] => {
            "it is a safetensors file, not GGUF; pass its folder as --model-id"
        }
        [b'l' | b'f' | b't', b'm' | b'j', b'g', b'g', ..] => {
            "it has the GGML format that came before GGUF, which llama.cpp no longer reads"
        }
        _ if start.starts_with(b"version https://git-lfs") => {
            "it is a Git LFS pointer, not the weights; run `git lfs pull`"
        }
        _ if start.trim_ascii_start().starts_with(b"<") => {
            "it is a web page, not the weights; on the hub, use the /resolve/ link, not /blob/"
        }
        _ => return None,
    })
}
