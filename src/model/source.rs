//! From what the operator names to a checked GGUF file.

use super::repository::Repository;
use super::{Error, Quantization, cache, check_tokenizer, choose, convert, file, read_tokenizer};
use crate::llama::Model;
use std::path::{Path, PathBuf};
use std::thread;
use tokio::sync::oneshot;
use tracing::{info, warn};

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
        self.in_background(|source| match &source.gguf {
            Some(gguf) => source.locate_file(gguf),
            None => source.locate_repository(),
        })
        .await
    }

    /// Converts the safetensors of `model_id` into `out`, which appears whole or not at all.
    pub async fn convert(&self, out: &Path) -> Result<(), Error> {
        let out = out.to_owned();
        self.in_background(move |source| {
            let (repository, tag) = source.open()?;
            let quantization = source.conversion_type(&repository, tag)?;
            convert::convert(&repository, quantization, source.trust_remote_code, &out)?;
            repository.remember();
            Ok(())
        })
        .await
    }

    /// A runtime would wait at its shutdown for `spawn_blocking`, and this work can take an hour.
    async fn in_background<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Source) -> T + Send + 'static,
    ) -> T {
        let (source, (sender, result)) = (self.clone(), oneshot::channel());
        thread::spawn(move || _ = sender.send(work(&source)));
        result.await.expect("the thread that gets the model panicked")
    }

    fn locate_file(&self, gguf: &Path) -> Result<Located, Error> {
        let gguf = file::check(gguf)?;
        if self.quantize != Quantization::default() {
            warn!("--quantize {} has no effect on --model-gguf", self.quantize);
        }
        let file_name = gguf.file_name().unwrap_or_default().to_string_lossy();
        let name = self.model_id.clone().unwrap_or_else(|| file::stem(&file_name).to_owned());
        let alone = Located { gguf, name, sha: None, tokenizer_json: None, chat_template: None };
        if self.model_id.is_none() {
            if self.revision.is_some() {
                warn!("--revision has no effect without --model-id");
            }
            return Ok(alone);
        }
        let accompanied =
            self.open().and_then(|(repository, _)| self.accompany(alone.gguf.clone(), &repository));
        Ok(match accompanied {
            Ok(located) => Located { sha: None, ..located },
            Err(error) => {
                warn!("--model-id gives only the name, and the GGUF file the tokenizer: {error}");
                alone
            }
        })
    }

    fn locate_repository(&self) -> Result<Located, Error> {
        let (repository, tag) = self.open()?;
        // The default type is a preference, and any other a demand.
        let demanded =
            (self.quantize != Quantization::default()).then(|| self.quantize.to_string());
        let wanted = tag.or(demanded.as_deref());
        let chosen = choose::gguf(&repository.files, wanted, repository.has_safetensors());
        let gguf = match chosen.map_err(|cause| repository.error(cause))? {
            Some(name) => {
                info!("using {name} of {}", repository.name);
                for part in file::parts(name) {
                    repository.fetch(&part)?;
                }
                file::check(&repository.folder.join(name))?
            }
            None => {
                let quantization = self.conversion_type(&repository, tag)?;
                cache::converted(&repository, quantization, |out| {
                    convert::convert(&repository, quantization, self.trust_remote_code, out)
                })?
            }
        };
        let mut located = self.accompany(gguf, &repository)?;
        // Nobody asked for this tokenizer, so it must not keep the model from being served.
        if let Some(json) = &located.tokenizer_json
            && let Err(cause) = check_pair(json, &located.gguf)
        {
            warn!("using the GGUF vocabulary, not {}: {cause}", json.display());
            located.tokenizer_json = None;
        }
        Ok(located)
    }

    /// Adds to the weights what else the repository has for them.
    fn accompany(&self, gguf: PathBuf, repository: &Repository) -> Result<Located, Error> {
        let located = Located {
            gguf,
            name: self.model_id.clone().unwrap_or_default(),
            sha: repository.sha.clone(),
            tokenizer_json: repository.fetch_if_there("tokenizer.json")?,
            chat_template: repository.chat_template()?,
        };
        repository.remember();
        Ok(located)
    }

    /// What `model_id` names, and its `:quant`.
    fn open(&self) -> Result<(Repository, Option<&str>), Error> {
        let id = self.model_id.as_deref().ok_or(Error::NoModel)?;
        let (name, tag) = match id.rsplit_once(':') {
            Some((name, tag)) if !Path::new(id).exists() && !id.contains("://") => {
                (name, Some(tag))
            }
            _ => (id, None),
        };
        Ok((Repository::open(name, self.revision.as_deref())?, tag))
    }

    fn conversion_type(&self, from: &Repository, tag: Option<&str>) -> Result<Quantization, Error> {
        tag.map_or(Ok(self.quantize), str::parse).map_err(|cause| from.refusal(cause))
    }
}

fn check_pair(tokenizer_json: &Path, gguf: &Path) -> tokenizers::Result<()> {
    Ok(check_tokenizer(&read_tokenizer(tokenizer_json)?, Model::load_vocab(gguf)?.vocab())?)
}
