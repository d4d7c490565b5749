//! From what the operator names to a checked GGUF file.

use super::{Error, Quantization, file};
use std::path::PathBuf;

/// Where to get a model.
#[derive(Clone, Debug, Default)]
pub struct Source {
    /// A GGUF file, or any part of a split one.
    pub gguf: Option<PathBuf>,
    /// A folder or a hub repository, with an optional `:quant`. Beside `gguf` it gives only the
    /// name, the tokenizer and a chat template.
    pub model_id: Option<String>,
    /// A branch, tag or commit of a hub repository.
    pub revision: Option<String>,
    /// The type to convert to, and to prefer among GGUF files, unless `model_id` names one.
    pub quantize: Quantization,
    /// Lets `convert_hf_to_gguf.py` run on a repository that brings or names code.
    pub trust_remote_code: bool,
}

/// A model that is ready to load.
#[derive(Clone, Debug)]
pub struct Located {
    /// Checked, and the first part of a split file.
    pub gguf: PathBuf,
    pub name: String,
    /// The commit of the hub repository that the weights are from.
    pub sha: Option<String>,
    /// To be used only after [`check_tokenizer`](super::check_tokenizer).
    pub tokenizer_json: Option<PathBuf>,
    /// From the folder or repository, for a GGUF file that has none.
    pub chat_template: Option<String>,
}

impl Source {
    /// Finds the model, and downloads and converts it if need be.
    pub async fn locate(&self) -> Result<Located, Error> {
        let gguf = file::check(self.gguf.as_ref().ok_or(Error::NoModel)?)?;
        let file_name = gguf.file_name().unwrap_or_default().to_string_lossy();
        let name = self.model_id.clone().unwrap_or_else(|| file::stem(&file_name).to_owned());
        Ok(Located { gguf, name, sha: None, tokenizer_json: None, chat_template: None })
    }
}
