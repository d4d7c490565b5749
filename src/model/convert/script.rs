//! Hands a model that we cannot convert to llama.cpp's Python script.

use crate::model::error::{At, Error};
use crate::model::repository::Repository;
use serde_json::Value;
use std::path::Path;
use std::process::{Command, Stdio};
use std::{env, io};

const SCRIPT: &str = "convert_hf_to_gguf.py";

/// Writes an unquantized GGUF file. `need` is what about the model calls for the script.
pub(super) fn run(
    repository: &Repository,
    need: &str,
    trust_remote_code: bool,
    out: &Path,
) -> Result<(), Error> {
    let path = env::var_os("PATH").unwrap_or_default();
    let script = env::split_paths(&path).map(|folder| folder.join(SCRIPT)).find(|s| s.is_file());
    let script = script.ok_or_else(|| {
        repository.refusal(format!(
            "{need} needs llama.cpp's {SCRIPT}, which is not on the PATH; put it there, or use a \
             GGUF file or repository of this model"
        ))
    })?;
    if !trust_remote_code && let Some(file) = file_with_code(repository)? {
        return Err(repository.refusal(format!(
            "{need} needs {SCRIPT}, which may run the code that {file} holds or names; if you \
             trust it, pass --trust-remote-code"
        )));
    }
    for file in repository.files.iter().filter(|file| super::reads(file)) {
        repository.fetch(file)?;
    }

    tracing::info!("converting {} with {}", repository.name, script.display());
    let mut command = Command::new(&script);
    command.arg(&repository.folder).args(["--outtype", "auto", "--outfile"]).arg(out);
    if !trust_remote_code {
        // It must not fetch what has not been looked at here.
        command.env("HF_HUB_OFFLINE", "1");
    }
    let status = command.stdin(Stdio::null()).stdout(io::stderr()).status().at(&script)?;
    if !status.success() {
        return Err(repository.refusal(format!("{SCRIPT} failed ({status}); its output is above")));
    }
    Ok(())
}

fn file_with_code(repository: &Repository) -> Result<Option<&String>, Error> {
    for file in &repository.files {
        let is_config = super::reads(file) && file.contains("config") && file.ends_with(".json");
        if file.ends_with(".py") || is_config && names_code(&repository.json(file)?) {
            return Ok(Some(file));
        }
    }
    Ok(None)
}

/// An `auto_map` can point at a class in any other repository.
fn names_code(settings: &Value) -> bool {
    let mut entries = settings.as_object().into_iter().flatten();
    entries.any(|(key, value)| key == "auto_map" || names_code(value))
}
