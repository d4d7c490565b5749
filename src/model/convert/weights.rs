//! Streams tensors out of safetensors files, renamed and laid out as llama.cpp wants them.

use crate::llama::gguf::{Element, Tensor};
use crate::model::error::{At, Error};
use crate::model::file;
use crate::model::repository::Repository;
use half::{bf16, f16};
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use serde::Deserialize;
use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

/// Where a module's weight goes, and its bias if it has one.
pub(super) struct Rule {
    /// The names that the module may have. The first that is there is taken.
    from: Vec<String>,
    to: String,
    shape: Vec<usize>,
    optional: bool,
    layout: Layout,
}

/// What happens to a tensor's values on their way.
#[derive(Clone, Copy, Default)]
struct Layout {
    rotary_head: Option<usize>,
    /// Makes them F32, and multiplies them by this.
    factor: Option<f32>,
}

impl Rule {
    pub fn new(from: &str, to: &str, shape: &[usize]) -> Rule {
        let (from, to, shape) = (vec![from.to_owned()], to.to_owned(), shape.to_vec());
        Rule { from, to, shape, optional: false, layout: Layout::default() }
    }

    /// Makes the rules for the parts of a module.
    pub fn within(from: String, to: String) -> impl Fn(&str, &str, &[usize]) -> Rule {
        move |part, name, shape| {
            Rule::new(&format!("{from}.{part}"), &format!("{to}.{name}"), shape)
        }
    }

    /// Of the modules that share a weight, a checkpoint may keep any.
    pub fn or(mut self, from: &str) -> Rule {
        self.from.push(from.to_owned());
        self
    }

    pub fn optional_if(self, optional: bool) -> Rule {
        Rule { optional, ..self }
    }

    /// Transformers rotates the two halves of a head against each other, and llama.cpp neighbours,
    /// so the rows of each head of this size are interleaved.
    pub fn rotary(self, head: usize) -> Rule {
        Rule { layout: Layout { rotary_head: Some(head), ..self.layout }, ..self }
    }

    /// For a table that goes into other operations than a matrix product.
    pub fn in_f32(self) -> Rule {
        self.times(1.0)
    }

    pub fn times(self, factor: f32) -> Rule {
        Rule { layout: Layout { factor: Some(factor), ..self.layout }, ..self }
    }
}

/// The tensors of all shards, by name.
pub(super) struct Weights(BTreeMap<String, Stored>);

struct Stored {
    file: PathBuf,
    start: u64,
    info: TensorInfo,
}

#[derive(Deserialize)]
struct Index {
    weight_map: BTreeMap<String, String>,
}

impl Weights {
    pub fn open(repository: &Repository) -> Result<Weights, Error> {
        let shards = if repository.has("model.safetensors") {
            BTreeSet::from(["model.safetensors".to_owned()])
        } else {
            let index: Index = repository.json("model.safetensors.index.json")?;
            index.weight_map.into_values().collect()
        };
        let mut tensors = BTreeMap::new();
        for shard in shards {
            let file = repository.fetch(&shard)?;
            let (data_start, header) = read_header(&file).at(&file)?;
            for (name, info) in header.tensors() {
                let start = data_start + info.data_offsets.0 as u64;
                tensors.insert(name, Stored { file: file.clone(), start, info: info.clone() });
            }
        }
        Ok(Weights(tensors))
    }

    /// Applies the rules. A tensor that none of them takes means a model that we would get wrong.
    pub fn arrange(
        mut self,
        rules: Vec<Rule>,
        unused: &[&str],
    ) -> Result<Vec<Tensor<'static>>, String> {
        let mut tensors = Vec::new();
        for rule in rules {
            for (kind, shape) in [("weight", &rule.shape[..]), ("bias", &rule.shape[..1])] {
                let names = Vec::from_iter(rule.from.iter().map(|from| format!("{from}.{kind}")));
                match names.iter().find_map(|name| self.0.remove_entry(name)) {
                    Some((name, stored)) => {
                        let tensor =
                            stored.tensor(format!("{}.{kind}", rule.to), shape, rule.layout);
                        tensors.push(tensor.map_err(|cause| format!("the tensor {name} {cause}"))?);
                    }
                    None if kind == "bias" || rule.optional => {}
                    None => return Err(format!("the tensor {} is missing", names[0])),
                }
            }
        }
        match self.0.keys().find(|name| !unused.iter().any(|part| name.contains(part))) {
            Some(name) => Err(format!("the tensor {name} is unknown")),
            None => Ok(tensors),
        }
    }
}

impl Stored {
    fn tensor(
        self,
        name: String,
        shape: &[usize],
        layout: Layout,
    ) -> Result<Tensor<'static>, String> {
        if self.info.shape != shape {
            return Err(format!("is {:?}, but config.json implies {shape:?}", self.info.shape));
        }
        let stored = match self.info.dtype {
            Dtype::F32 => Element::F32,
            Dtype::F16 => Element::F16,
            Dtype::BF16 => Element::Bf16,
            other => return Err(format!("is {other}, not F32, F16 or BF16")),
        };
        // ggml's element-wise operations take their vectors in F32.
        let factor = layout.factor.or((shape.len() == 1).then_some(1.0));
        let values = Box::new(move |out: &mut dyn Write| {
            self.read_rows(layout.rotary_head.unwrap_or(1), stored, |row| {
                let Some(factor) = factor else { return out.write_all(row) };
                let mut values = row.chunks(stored.bytes()).map(|value| widen(stored, value));
                values.try_for_each(|value| out.write_all(&(value * factor).to_le_bytes()))
            })
        });
        let element = if factor.is_some() { Element::F32 } else { stored };
        Ok(Tensor { name, shape: shape.to_vec(), element, values })
    }

    /// Visits the rows a group at a time, alternating between the two halves of each group.
    fn read_rows(
        &self,
        group: usize,
        element: Element,
        mut visit: impl FnMut(&[u8]) -> io::Result<()>,
    ) -> io::Result<()> {
        let shape = &self.info.shape;
        let row_bytes = shape[1..].iter().product::<usize>() * element.bytes();
        let mut file = io::BufReader::with_capacity(1 << 20, File::open(&self.file)?);
        file.seek(SeekFrom::Start(self.start))?;
        let mut rows = vec![0; group * row_bytes];
        for _ in 0..shape[0] / group {
            file.read_exact(&mut rows)?;
            for row in (0..group).map(|index| index / 2 + index % 2 * group / 2) {
                visit(&rows[row * row_bytes..][..row_bytes])?;
            }
        }
        Ok(())
    }
}

fn widen(element: Element, bytes: &[u8]) -> f32 {
    match element {
        Element::F32 => bytemuck::pod_read_unaligned(bytes),
        Element::F16 => bytemuck::pod_read_unaligned::<f16>(bytes).to_f32(),
        Element::Bf16 => bytemuck::pod_read_unaligned::<bf16>(bytes).to_f32(),
    }
}

/// The header, and where the data after it starts.
fn read_header(path: &Path) -> Result<(u64, Metadata), Box<dyn std::error::Error>> {
    let mut file = File::open(path)?;
    let length = file.metadata()?.len();
    let mut start = Vec::new();
    (&file).take(64).read_to_end(&mut start)?;
    let Some((&size, [b'{', ..])) = start.split_first_chunk() else {
        return Err(file::impostor(&start).unwrap_or("it is not a safetensors file").into());
    };
    let size = u64::from_le_bytes(size);
    file.seek(SeekFrom::Start(8))?;
    let header: Metadata = serde_json::from_reader(io::BufReader::new(file.take(size)))
        .map_err(|error| format!("its header is cut short or damaged ({error})"))?;
    let data_start = size.saturating_add(8);
    file::check_length(length, data_start.saturating_add(header.data_len() as u64))?;
    Ok((data_start, header))
}
