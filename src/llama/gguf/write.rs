//! Writes a GGUF file in one pass, holding no tensor in memory.
//!
//! ggml's own writer takes C strings, and some vocabularies have a token with a NUL in it.

use super::MAGIC;
use crate::llama::sys;
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufWriter, Seek, Write};
use std::path::Path;

const VERSION: u32 = 3;
const ALIGNMENT: u64 = 32;

/// A type that metadata can have.
pub trait Value {
    const TYPE: sys::gguf_type;
    fn encode(&self, out: &mut Vec<u8>);
}

macro_rules! numbers {
    ($($number:ty: $name:ident),*) => {$(
        impl Value for $number {
            const TYPE: sys::gguf_type = sys::$name;
            fn encode(&self, out: &mut Vec<u8>) {
                out.extend(self.to_le_bytes());
            }
        }
    )*};
}
numbers!(u16: GGUF_TYPE_UINT16, u32: GGUF_TYPE_UINT32, u64: GGUF_TYPE_UINT64);
numbers!(u8: GGUF_TYPE_UINT8, i32: GGUF_TYPE_INT32, f32: GGUF_TYPE_FLOAT32);

impl Value for bool {
    const TYPE: sys::gguf_type = sys::GGUF_TYPE_BOOL;
    fn encode(&self, out: &mut Vec<u8>) {
        out.push(u8::from(*self));
    }
}

impl Value for &str {
    const TYPE: sys::gguf_type = sys::GGUF_TYPE_STRING;
    fn encode(&self, out: &mut Vec<u8>) {
        (self.len() as u64).encode(out);
        out.extend(self.as_bytes());
    }
}

impl<T: Value> Value for Vec<T> {
    const TYPE: sys::gguf_type = sys::GGUF_TYPE_ARRAY;
    fn encode(&self, out: &mut Vec<u8>) {
        T::TYPE.encode(out);
        (self.len() as u64).encode(out);
        self.iter().for_each(|item| item.encode(out));
    }
}

/// The keys and values of a file.
#[derive(Clone, Default)]
pub struct Metadata(BTreeMap<String, Vec<u8>>);

impl Metadata {
    pub fn set<T: Value>(&mut self, key: impl Into<String>, value: T) {
        let mut encoded = T::TYPE.to_le_bytes().to_vec();
        value.encode(&mut encoded);
        self.0.insert(key.into(), encoded);
    }
}

/// The number format of an unquantized tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Element {
    F32 = sys::GGML_TYPE_F32,
    F16 = sys::GGML_TYPE_F16,
    Bf16 = sys::GGML_TYPE_BF16,
}

impl Element {
    pub fn bytes(self) -> usize {
        if self == Element::F32 { 4 } else { 2 }
    }
}

/// A tensor to write.
pub struct Tensor<'a> {
    pub name: String,
    /// Outermost first, as in PyTorch.
    pub shape: Vec<usize>,
    pub element: Element,
    /// Writes the values, when their turn comes.
    pub values: Box<WriteValues<'a>>,
}

type WriteValues<'a> = dyn FnOnce(&mut dyn Write) -> io::Result<()> + 'a;

impl Tensor<'_> {
    pub fn from_f32(name: impl Into<String>, shape: &[usize], values: Vec<f32>) -> Self {
        let values =
            Box::new(move |out: &mut dyn Write| out.write_all(bytemuck::cast_slice(&values)));
        Tensor { name: name.into(), shape: shape.to_vec(), element: Element::F32, values }
    }

    pub fn bytes(&self) -> u64 {
        (self.shape.iter().product::<usize>() * self.element.bytes()) as u64
    }
}

pub fn write(path: &Path, metadata: &Metadata, tensors: Vec<Tensor>) -> io::Result<()> {
    let mut header = MAGIC.to_vec();
    VERSION.encode(&mut header);
    (tensors.len() as u64).encode(&mut header);
    (metadata.0.len() as u64).encode(&mut header);
    for (key, value) in &metadata.0 {
        key.as_str().encode(&mut header);
        header.extend(value);
    }
    let mut offset = 0;
    for tensor in &tensors {
        tensor.name.as_str().encode(&mut header);
        (tensor.shape.len() as u32).encode(&mut header);
        tensor.shape.iter().rev().for_each(|&size| (size as u64).encode(&mut header));
        (tensor.element as u32).encode(&mut header);
        offset.encode(&mut header);
        offset += aligned(tensor.bytes());
    }

    let mut out = BufWriter::with_capacity(1 << 20, File::create(path)?);
    let pad = |out: &mut BufWriter<File>, written: u64| {
        out.write_all(&vec![0; (aligned(written) - written) as usize])
    };
    out.write_all(&header)?;
    pad(&mut out, header.len() as u64)?;
    for tensor in tensors {
        let (start, bytes) = (out.stream_position()?, tensor.bytes());
        (tensor.values)(&mut out)?;
        assert_eq!(out.stream_position()? - start, bytes, "{} is not of its shape", tensor.name);
        pad(&mut out, bytes)?;
    }
    out.flush()
}

fn aligned(bytes: u64) -> u64 {
    bytes.next_multiple_of(ALIGNMENT)
}
