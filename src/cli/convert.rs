//! `tokenloom convert`: safetensors to a GGUF file, by hand.

use crate::model::{Quantization, Source};
use std::path::PathBuf;

/// Convert a model from safetensors to a GGUF file
#[derive(Debug, clap::Args)]
pub struct Args {
    /// A hub repository or a folder
    #[arg(value_name = "REPO_OR_FOLDER")]
    model_id: String,
    /// The file to write; an image projector goes beside it, as mmproj-OUT.gguf
    #[arg(value_name = "OUT.gguf")]
    out: PathBuf,
    /// One of llama.cpp's types, such as q8_0, q4_0, q4_k_m or f16 [default: q8_0, and f16 for BERT]
    #[arg(long, value_name = "TYPE")]
    quantize: Option<Quantization>,
    /// A branch, tag or commit of the repository
    #[arg(long)]
    revision: Option<String>,
    /// Let convert_hf_to_gguf.py run code that the repository brings or names
    #[arg(long)]
    trust_remote_code: bool,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let Args { model_id, out, quantize, revision, trust_remote_code } = args;
    let model_id = Some(model_id);
    let source = Source { gguf: None, model_id, revision, quantize, trust_remote_code };
    Ok(source.convert(&out).await?)
}
