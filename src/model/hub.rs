//! Lists and downloads a hub repository, into the cache that Hugging Face's own tools use.

use super::progress::Progress;
use super::repository::Repository;
use super::{Error, cache};
use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use hf_hub::{HFClient, HFError, HFRepository, RepoTypeModel};
use std::collections::HashSet;
use std::path::{Component, Path, PathBuf};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;
use std::{env, fs, io, iter};
use tokio::runtime::Runtime;
use tokio::time::timeout;

type Failure = Box<dyn std::error::Error>;

/// In a repository's folder of the cache, and held during a download.
const LOCK: &str = ".tokenloom.lock";

/// One commit of a repository that the hub has answered for.
pub(super) struct Hub {
    client: HFRepository<RepoTypeModel>,
    runtime: Runtime,
    /// The repository's folder in the cache.
    root: PathBuf,
    revision: String,
    sha: String,
}

/// Asks the hub, and makes do with the cache if that is forbidden or fails, or if nothing can be
/// added to the cache.
pub(super) fn open(name: &str, revision: &str) -> Result<Repository, Error> {
    let root = hf_hub::resolve_cache_dir().join(format!("models--{}", name.replace('/', "--")));
    let offline = env::var("HF_HUB_OFFLINE")
        .is_ok_and(|value| ["1", "true", "yes", "on"].contains(&value.to_lowercase().as_str()));
    let mut commit = revision.to_owned();
    let cause = if offline {
        "HF_HUB_OFFLINE is set".to_owned()
    } else {
        match list(name, revision, &root) {
            Ok(repository) => match cache::lock_file(&root.join(LOCK)) {
                Ok(_) => return Ok(repository),
                Err(error) => {
                    commit = repository.sha.unwrap_or(commit);
                    cache::unwritable(&root, &error, "HF_HUB_CACHE")
                }
            },
            Err(failure) => explain(&failure),
        }
    };

    let sha = fs::read_to_string(root.join("refs").join(revision));
    let sha = sha.as_deref().unwrap_or(&commit).trim();
    let snapshot = root.join("snapshots").join(sha);
    if !snapshot.is_dir() {
        let cause = format!("it is neither a folder nor in the cache, and {cause}");
        return Err(Error::Repository { name: name.to_owned(), cause });
    }
    if !offline {
        tracing::warn!("using the cached files of {name}, since {cause}");
    }
    Ok(Repository { sha: Some(sha.to_owned()), ..Repository::in_folder(name, &snapshot)? })
}

fn list(name: &str, revision: &str, root: &Path) -> Result<Repository, Failure> {
    let runtime = Runtime::new()?;
    let (owner, model) = hf_hub::split_id(name);
    // TGI reads the token under two older names as well.
    let names = ["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_API_TOKEN"];
    let token = names.into_iter().flat_map(env::var).find(|token| !token.is_empty());
    let builder =
        token.into_iter().fold(HFClient::builder(), |builder, token| builder.token(token));
    let client = builder.build()?.model(owner, model);
    let patience = seconds("HF_HUB_ETAG_TIMEOUT", 10);
    let ask = async { timeout(patience, client.info().revision(revision).send()).await };
    let info = runtime.block_on(ask).map_err(|_| silence(patience))??;

    // These names become paths.
    let stays_inside = |name: &String| {
        Path::new(name).components().all(|part| matches!(part, Component::Normal(_)))
    };
    let sha = info.sha.filter(stays_inside).ok_or("it named no commit")?;
    let names = info.siblings.into_iter().flatten().map(|sibling| sibling.rfilename);
    let mut files = Vec::from_iter(names.filter(stays_inside));
    files.sort();
    Ok(Repository {
        name: name.to_owned(),
        folder: root.join("snapshots").join(&sha),
        files,
        sha: Some(sha.clone()),
        hub: Some(Hub {
            client,
            runtime,
            root: root.to_owned(),
            revision: revision.to_owned(),
            sha,
        }),
    })
}

impl Hub {
    pub fn download(&self, file: &str) -> Result<(), String> {
        self.try_download(file).map_err(|failure| explain(&failure))
    }

    fn try_download(&self, file: &str) -> Result<(), Failure> {
        // hf-hub gives up after ten seconds on another process that is downloading the file.
        let _lock = cache::lock(&self.root.join(LOCK))?;
        let progress = Arc::new(Progress::new(format!("downloading {file}")));
        let request = self.client.download_file().filename(file).revision(&self.sha);
        let patience = seconds("HF_HUB_DOWNLOAD_TIMEOUT", 300);
        let of_others = self.fragments();
        let outcome = self.runtime.block_on(async {
            let mut download = pin!(request.progress(progress.clone()).send());
            loop {
                let before = progress.done();
                match timeout(patience, &mut download).await {
                    Ok(result) => return Ok(result?),
                    Err(_) if progress.done() == before => return Err(silence(patience)),
                    Err(_) => {}
                }
            }
        });
        // hf-hub never resumes a download, and what it leaves may be what fills the disk.
        let path = outcome.inspect_err(|_| {
            self.fragments().difference(&of_others).for_each(|path| drop(fs::remove_file(path)));
        })?;

        // hf-hub would keep the body of an error reply as if it were the file.
        let length = fs::metadata(&path)?.len();
        if let Some(total) = progress.total().filter(|&total| total != length) {
            fs::remove_file(path.canonicalize()?)?;
            fs::remove_file(path)?;
            return Err(format!("it sent {length} bytes for a file of {total}").into());
        }
        Ok(())
    }

    /// The files of downloads that have not ended.
    fn fragments(&self) -> HashSet<PathBuf> {
        let blobs = fs::read_dir(self.root.join("blobs")).into_iter().flatten().flatten();
        let paths = blobs.map(|blob| blob.path());
        paths.filter(|path| path.extension() == Some("incomplete".as_ref())).collect()
    }

    /// Points the branch or tag at the commit.
    pub fn remember(&self) -> io::Result<()> {
        let path = self.root.join("refs").join(&self.revision);
        if self.revision == self.sha || fs::read_to_string(&path).is_ok_and(|sha| sha == self.sha) {
            return Ok(());
        }
        fs::create_dir_all(path.parent().expect("inside the cache"))?;
        // On a full disk, the commit that it names now must stay.
        let _lock = cache::lock(&self.root.join(LOCK))?;
        let next = self.root.join(".tokenloom.ref");
        fs::write(&next, &self.sha)?;
        fs::rename(next, path)
    }
}

impl ProgressHandler for Progress {
    fn on_progress(&self, event: &ProgressEvent) {
        let ProgressEvent::Download(event) = event else { return };
        match event {
            DownloadEvent::Start { total_bytes, .. } => self.expect(*total_bytes),
            DownloadEvent::AggregateProgress { bytes_completed, .. } => {
                self.reach(*bytes_completed)
            }
            DownloadEvent::Progress { files } => {
                files.iter().for_each(|file| self.reach(file.bytes_completed));
            }
            DownloadEvent::Complete => {}
        }
    }
}

fn explain(failure: &Failure) -> String {
    const TOKEN: &str = "a private or gated one needs an HF_TOKEN with access to it";
    match failure.downcast_ref() {
        Some(HFError::RevisionNotFound { revision, .. }) => {
            format!("the hub has no such repository with a revision `{revision}`")
        }
        Some(HFError::AuthRequired { .. } | HFError::Forbidden { .. }) => {
            format!("the hub refuses the repository, or has none of that name; {TOKEN}")
        }
        Some(HFError::Request { source, .. }) => {
            let causes = iter::successors(Some(source as &dyn std::error::Error), |e| e.source());
            format!("the hub cannot be reached: {source}: {}", causes.last().expect("not empty"))
        }
        Some(HFError::Io(error)) => format!("the cache cannot be written: {error}"),
        _ => format!("asking the hub failed: {failure}"),
    }
}

fn silence(patience: Duration) -> Failure {
    format!("it sent nothing for {} s", patience.as_secs()).into()
}

fn seconds(variable: &str, default: u64) -> Duration {
    let set = env::var(variable).ok().and_then(|value| value.parse().ok());
    Duration::from_secs(set.unwrap_or(default))
}
