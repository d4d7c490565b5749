//! The files of a model, alike in a folder and on the hub.

use super::error::{At, Error};
#[cfg(feature = "hub")]
use super::hub::Hub;
use serde::de::DeserializeOwned;
use serde_json::Value;
use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::{fs, io};

pub(super) struct Repository {
    pub name: String,
    /// Where the files are, or will be once fetched.
    pub folder: PathBuf,
    /// Sorted, and relative to the folder.
    pub files: Vec<String>,
    /// The commit, of a hub repository.
    pub sha: Option<String>,
    /// Absent when all files are on disk.
    #[cfg(feature = "hub")]
    pub hub: Option<Hub>,
}

impl Repository {
    pub fn open(name: &str, revision: Option<&str>) -> Result<Repository, Error> {
        let path = Path::new(name);
        if path.is_dir() {
            if revision.is_some() {
                tracing::warn!("--revision has no effect on the folder {name}");
            }
            return Repository::in_folder(name, path);
        }
        let cause = if path.is_file() {
            "it is a file; pass a GGUF file as --model-gguf, or else its folder"
        } else if !is_hub_name(name) {
            "there is no such folder, and it is not a hub name like OWNER/MODEL"
        } else {
            #[cfg(feature = "hub")]
            return super::hub::open(name, revision.unwrap_or("main"));
            #[cfg(not(feature = "hub"))]
            "there is no such folder, and this build lacks the `hub` feature"
        };
        Err(Error::Repository { name: name.to_owned(), cause: cause.to_owned() })
    }

    pub fn in_folder(name: &str, folder: &Path) -> Result<Repository, Error> {
        let folder = folder.canonicalize().at(folder)?;
        let mut files = Vec::new();
        for entry in visible_entries(&folder).at(&folder)? {
            // Split models often have a folder for each type.
            match visible_entries(&folder.join(&entry)) {
                Ok(inner) => files.extend(inner.iter().map(|inner| format!("{entry}/{inner}"))),
                Err(_) => files.push(entry),
            }
        }
        files.sort();
        Ok(Repository {
            name: name.to_owned(),
            folder,
            files,
            sha: None,
            #[cfg(feature = "hub")]
            hub: None,
        })
    }

    pub fn has(&self, file: &str) -> bool {
        self.files.iter().any(|name| name == file)
    }

    pub fn has_safetensors(&self) -> bool {
        self.has("model.safetensors") || self.has("model.safetensors.index.json")
    }

    /// Where a file is, once it is on disk.
    pub fn fetch(&self, file: &str) -> Result<PathBuf, Error> {
        if !self.has(file) {
            return Err(self.error(format!("{file} is missing")));
        }
        let path = self.folder.join(file);
        #[cfg(feature = "hub")]
        if let Some(hub) = self.hub.as_ref().filter(|_| !path.exists()) {
            hub.download(file).map_err(|cause| self.error(format!("{file}: {cause}")))?;
        }
        Ok(path)
    }

    pub fn fetch_if_there(&self, file: &str) -> Result<Option<PathBuf>, Error> {
        self.has(file).then(|| self.fetch(file)).transpose()
    }

    pub fn text(&self, file: &str) -> Result<String, Error> {
        let path = self.fetch(file)?;
        fs::read_to_string(&path).at(&path)
    }

    pub fn json<T: DeserializeOwned>(&self, file: &str) -> Result<T, Error> {
        let text = self.text(file)?;
        // Python writes `Infinity`, which JSON lacks, into the settings of some models.
        let lenient = |_| serde_json::from_str(&text.replace("Infinity", "1e308"));
        serde_json::from_str(&text).or_else(lenient).at(&self.folder.join(file))
    }

    /// A JSON file that a model may do without: null if it does.
    pub fn settings(&self, file: &str) -> Result<Value, Error> {
        if self.has(file) { self.json(file) } else { Ok(Value::Null) }
    }

    pub fn chat_template(&self) -> Result<Option<String>, Error> {
        if self.has("chat_template.jinja") {
            return self.text("chat_template.jinja").map(Some);
        }
        Ok(configured_template(&self.settings("tokenizer_config.json")?))
    }

    /// Records, once all that is needed is on disk, that this commit is the one to use offline.
    pub fn remember(&self) {
        #[cfg(feature = "hub")]
        if let Some(Err(error)) = self.hub.as_ref().map(Hub::remember) {
            tracing::warn!("cannot record {} for offline use: {error}", self.name);
        }
    }

    pub fn error(&self, cause: impl Display) -> Error {
        Error::Repository { name: self.name.clone(), cause: cause.to_string() }
    }

    pub fn refusal(&self, cause: impl Display) -> Error {
        Error::Convert { name: self.name.clone(), cause: cause.to_string() }
    }
}

/// The chat template in a `tokenizer_config.json`.
pub fn configured_template(settings: &Value) -> Option<String> {
    let template = match &settings["chat_template"] {
        Value::Array(named) => &named.iter().find(|one| one["name"] == "default")?["template"],
        only => only,
    };
    template.as_str().map(String::from)
}

fn is_hub_name(name: &str) -> bool {
    let is_word = |word: &str| {
        word.starts_with(|first: char| first != '.')
            && word.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter))
    };
    name.splitn(2, '/').all(is_word)
}

fn visible_entries(folder: &Path) -> io::Result<Vec<String>> {
    let mut names = Vec::new();
    for entry in fs::read_dir(folder)? {
        names.extend(entry?.file_name().into_string().ok().filter(|name| !name.starts_with('.')));
    }
    Ok(names)
}
