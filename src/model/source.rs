//! From what the operator names to a checked GGUF file.

use super::convert::Conversion;
use super::repository::Repository;
use super::{Error, Quantization, cache, check_tokenizer, choose, file, read_tokenizer};
use crate::llama::Model;
use std::ffi::OsString;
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
    /// The type to convert to, or to pick among GGUF files, unless `model_id` names one. `None`
    /// leaves the choice to the architecture and to what there is.
    pub quantize: Option<Quantization>,
    /// Lets `convert_hf_to_gguf.py` run on a repository that brings or names code.
    pub trust_remote_code: bool,
}

/// A model that is ready to load.
#[derive(Clone, Debug)]
pub struct Located {
    /// Checked, and the first part of a split file.
    pub gguf: PathBuf,
    /// The image projector that the folder or repository has for the model.
    pub projector: Option<PathBuf>,
    pub name: String,
    /// The commit of the hub repository that the weights are from.
    pub sha: Option<String>,
    /// If `gguf` is our conversion: a hash of what it was made from, and of its type.
    pub origin: Option<[u8; 32]>,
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

    /// Converts the safetensors of `model_id` into `out`, and any image projector into a file beside
    /// it, with `mmproj-` before the name. Each appears whole or not at all.
    pub async fn convert(&self, out: &Path) -> Result<(), Error> {
        let out = out.to_owned();
        self.in_background(move |source| {
            let (repository, tag) = source.open()?;
            let (model, projector) = source.conversions(&repository, tag)?;
            model.write(source.trust_remote_code, &out)?;
            if let Some(projector) = projector {
                let mut name = OsString::from("mmproj-");
                name.extend(out.file_name());
                projector.write(source.trust_remote_code, &out.with_file_name(name))?;
            }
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
        if let Some(quantization) = self.quantize {
            warn!("--quantize {quantization} has no effect on --model-gguf");
        }
        let file_name = gguf.file_name().unwrap_or_default().to_string_lossy();
        let name = self.model_id.clone().unwrap_or_else(|| file::stem(&file_name).to_owned());
        let alone = Located {
            gguf,
            projector: None,
            name,
            sha: None,
            origin: None,
            tokenizer_json: None,
            chat_template: None,
        };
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
        let demanded = self.quantize.map(|quantization| quantization.to_string());
        let wanted = tag.or(demanded.as_deref());
        let chosen = choose::gguf(&repository.files, wanted, repository.has_safetensors());
        let (gguf, projector, origin) = match chosen.map_err(|cause| repository.error(cause))? {
            Some(name) => {
                (fetch_model(&repository, name)?, fetch_projector(&repository, name, wanted)?, None)
            }
            None => {
                let cached = |conversion: Conversion, file_name| {
                    cache::converted(&repository, conversion.quantization, file_name, |out| {
                        conversion.write(self.trust_remote_code, out)
                    })
                };
                let (model, projector) = self.conversions(&repository, tag)?;
                let origin = cache::origin(&repository, model.quantization)?;
                let model = cached(model, "model.gguf")?;
                let projector = projector.map(|projector| cached(projector, "mmproj.gguf"));
                (model, projector.transpose()?, Some(origin))
            }
        };
        let mut located = Located { projector, origin, ..self.accompany(gguf, &repository)? };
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
            projector: None,
            name: self.model_id.clone().unwrap_or_default(),
            sha: repository.sha.clone(),
            origin: None,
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

    fn conversions<'a>(
        &self,
        from: &'a Repository,
        tag: Option<&str>,
    ) -> Result<(Conversion<'a>, Option<Conversion<'a>>), Error> {
        let tagged = tag.map(str::parse).transpose().map_err(|cause| from.refusal(cause))?;
        Conversion::of(from, tagged.or(self.quantize))
    }
}

fn fetch_model(repository: &Repository, name: &str) -> Result<PathBuf, Error> {
    info!("using {name} of {}", repository.name);
    for part in file::parts(name) {
        repository.fetch(&part)?;
    }
    file::check(&repository.folder.join(name))
}

fn fetch_projector(
    repository: &Repository,
    model: &str,
    wanted: Option<&str>,
) -> Result<Option<PathBuf>, Error> {
    let Some(name) = choose::projector(&repository.files, model, wanted) else {
        if let Some(other) = repository.files.iter().find(|name| choose::is_projector(name)) {
            info!("leaving out {other}, which is named for another model; see --mmproj");
        }
        return Ok(None);
    };
    info!("using {name} for images");
    let path = repository.fetch(name)?;
    file::check_projector(&path)?;
    Ok(Some(path))
}

fn check_pair(tokenizer_json: &Path, gguf: &Path) -> tokenizers::Result<()> {
    Ok(check_tokenizer(&read_tokenizer(tokenizer_json)?, Model::load_vocab(gguf)?.vocab())?)
}
