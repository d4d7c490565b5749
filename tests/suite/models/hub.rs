//! The binary against a mock hub on loopback.

use super::checkpoint::Checkpoint;
use super::files::write_split;
use super::{assert_says, log_of, tokenloom};
use crate::support::tiny::{Kind, Tiny};
use axum::extract::State;
use axum::http::{HeaderMap, Method, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use axum::{Json, Router};
use serde_json::json;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::{fs, future, mem};
use tempfile::TempDir;
use tokio::net::TcpListener;
use tokio::runtime::Runtime;

const TOKEN: &str = "hf_test";

#[derive(Clone, Copy, PartialEq)]
enum Fault {
    Silence,
    StalledDownload,
    /// Describes a file, then refuses it.
    RefusedDownload,
}

/// A folder, served as the private repository `owner/model`.
struct Served {
    folder: PathBuf,
    commit: u32,
    fault: Option<Fault>,
    downloads: Vec<String>,
}

pub struct MockHub {
    served: Arc<Mutex<Served>>,
    endpoint: String,
    home: TempDir,
    _runtime: Runtime,
}

impl MockHub {
    pub fn serving(folder: &Path) -> MockHub {
        let served =
            Served { folder: folder.to_owned(), commit: 1, fault: None, downloads: vec![] };
        let served = Arc::new(Mutex::new(served));
        let runtime = Runtime::new().unwrap();
        let listener = runtime.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let routes = Router::new().fallback(answer).with_state(served.clone());
        runtime.spawn(async { axum::serve(listener, routes).await });
        MockHub { served, endpoint, home: tempfile::tempdir().unwrap(), _runtime: runtime }
    }

    fn serve(&self, model_id: &str) -> Command {
        let mut command = tokenloom(self.home.path());
        command.args(["--port", "0", "--n-threads", "1", "--model-id", model_id]);
        self.direct(&mut command).env("HF_HOME", self.home.path().join("hf"));
        command
    }

    /// Has a command ask this hub.
    pub fn direct<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        command.env("HF_ENDPOINT", &self.endpoint).env("HF_TOKEN", TOKEN)
    }

    pub fn commit(&self) {
        self.served.lock().unwrap().commit += 1;
    }

    fn set_fault(&self, fault: Option<Fault>) {
        self.served.lock().unwrap().fault = fault;
    }

    /// Since the last call.
    fn downloads(&self) -> Vec<String> {
        mem::take(&mut self.served.lock().unwrap().downloads)
    }
}

async fn answer(
    State(served): State<Arc<Mutex<Served>>>,
    method: Method,
    uri: Uri,
    headers: HeaderMap,
) -> Response {
    let fault = served.lock().unwrap().fault;
    let is_download = method == Method::GET && uri.path().contains("/resolve/");
    if fault == Some(Fault::Silence) || is_download && fault == Some(Fault::StalledDownload) {
        future::pending::<()>().await;
    }
    if headers.get("authorization").is_none_or(|value| *value != format!("Bearer {TOKEN}")) {
        return StatusCode::UNAUTHORIZED.into_response();
    }
    let mut served = served.lock().unwrap();
    let sha = format!("{:040}", served.commit);
    if uri.path() == "/api/models/owner/model/revision/main" {
        let names = fs::read_dir(&served.folder).unwrap().map(|entry| entry.unwrap().file_name());
        let files = Vec::from_iter(names.map(|name| json!({ "rfilename": name.to_str() })));
        return Json(json!({ "id": "owner/model", "sha": sha, "siblings": files })).into_response();
    }
    let Some(name) = uri.path().strip_prefix(&format!("/owner/model/resolve/{sha}/")) else {
        return StatusCode::NOT_FOUND.into_response();
    };
    if is_download {
        if fault == Some(Fault::RefusedDownload) {
            return (StatusCode::FORBIDDEN, "expired").into_response();
        }
        served.downloads.push(name.to_owned());
    }
    let contents = fs::read(served.folder.join(name)).unwrap();
    let etag = format!("\"{}\"", blake3::hash(&contents));
    ([("etag", etag), ("x-repo-commit", sha)], contents).into_response()
}

fn gguf_repository() -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    for name in ["tiny-Q8_0.gguf", "mmproj-other-Q8_0.gguf"] {
        fs::copy(Tiny::new(Kind::Llama).path(), folder.path().join(name)).unwrap();
    }
    write_split(folder.path(), "tiny-F32");
    folder
}

#[test]
fn only_the_chosen_gguf_is_downloaded() {
    let folder = gguf_repository();
    let hub = MockHub::serving(folder.path());
    assert_says(log_of(&mut hub.serve("owner/model")).unwrap(), "downloading tiny-Q8_0.gguf");
    assert_eq!(hub.downloads(), ["tiny-Q8_0.gguf"]);

    log_of(&mut hub.serve("owner/model:f32")).unwrap();
    assert_eq!(hub.downloads(), [1, 2, 3].map(|n| format!("tiny-F32-0000{n}-of-00003.gguf")));

    let error = log_of(&mut hub.serve("owner/model:q4_0")).unwrap_err();
    assert_says(error, "no q4_0 file, only tiny-F32-00001-of-00003.gguf, tiny-Q8_0.gguf");
}

#[test]
fn safetensors_are_converted_once_for_each_commit_and_then_need_no_hub() {
    let folder = Checkpoint::new().write();
    let hub = MockHub::serving(folder.path());
    let converts = |command: &mut Command| log_of(command).unwrap().contains("converting");
    let serve = || hub.serve("owner/model");
    assert!(converts(&mut serve()));
    assert!(hub.home.path().join("hf/tokenloom").is_dir());
    hub.downloads();
    assert!(!converts(&mut serve()));
    assert!(converts(serve().args(["--quantize", "q4_0"])));

    hub.commit();
    assert!(!converts(serve().env("HF_HUB_OFFLINE", "1")));
    assert!(converts(&mut serve()));
    assert_eq!(hub.downloads(), [""; 0]);

    hub.set_fault(Some(Fault::Silence));
    assert_says(log_of(serve().env("HF_HUB_ETAG_TIMEOUT", "1")).unwrap(), "using the cached files");
}

/// Permissions do not hold for root, but nobody can create a file where a folder is.
fn make_unwritable(repository: &Path) {
    let lock = repository.join(".tokenloom.lock");
    _ = fs::remove_file(&lock);
    fs::create_dir_all(lock).unwrap();
}

#[test]
fn a_cache_that_cannot_be_written_serves_what_it_holds() {
    let folder = Checkpoint::new().write();
    let hub = MockHub::serving(folder.path());
    let (home, serve) = (hub.home.path(), || hub.serve("owner/model"));
    log_of(&mut serve()).unwrap();
    make_unwritable(&home.join("hf/hub/models--owner--model"));
    hub.served.lock().unwrap().commit += 1;
    let log = log_of(&mut serve()).unwrap();
    assert!(log.contains("using the cached files") && !log.contains("converting"), "{log}");

    // As TGI leaves it, with only the safetensors.
    fs::remove_dir_all(home.join("hf/tokenloom")).unwrap();
    fs::write(home.join("hf/tokenloom"), "").unwrap();
    let error = log_of(serve().env("XDG_CACHE_HOME", home.join("hf"))).unwrap_err();
    assert_says(error, "or set TOKENLOOM_CACHE");
    let fallback = format!("converting into {}", home.join(".cache/tokenloom").display());
    assert_says(log_of(&mut serve()).unwrap(), &fallback);
    assert!(!log_of(&mut serve()).unwrap().contains("converting"));
}

#[test]
fn a_cache_that_cannot_be_written_and_lacks_the_model_is_named_with_the_remedy() {
    let folder = gguf_repository();
    let hub = MockHub::serving(folder.path());
    make_unwritable(&hub.home.path().join("hf/hub/models--owner--model"));
    let error = log_of(&mut hub.serve("owner/model")).unwrap_err();
    assert_says(&error, "models--owner--model cannot be written");
    assert_says(&error, "or set HF_HUB_CACHE");
}

#[test]
fn a_failure_of_the_hub_is_explained() {
    let folder = gguf_repository();
    let hub = MockHub::serving(folder.path());
    let serve = || hub.serve("owner/model");
    assert_says(log_of(serve().env_remove("HF_TOKEN")).unwrap_err(), "needs an HF_TOKEN");
    assert_says(log_of(serve().args(["--revision", "v9"])).unwrap_err(), "revision `v9`");
    assert_says(log_of(serve().env("HF_HUB_OFFLINE", "1")).unwrap_err(), "HF_HUB_OFFLINE is set");

    hub.set_fault(Some(Fault::StalledDownload));
    assert_says(
        log_of(serve().env("HF_HUB_DOWNLOAD_TIMEOUT", "1")).unwrap_err(),
        "nothing for 1 s",
    );
    hub.set_fault(Some(Fault::RefusedDownload));
    assert_says(log_of(&mut serve()).unwrap_err(), "it sent 7 bytes");
    hub.set_fault(None);
    log_of(&mut serve()).unwrap();
}

#[test]
fn a_gguf_file_is_served_whatever_the_hub_does() {
    let folder = Checkpoint::new().write();
    let hub = MockHub::serving(folder.path());
    let gguf = Checkpoint::convert(&folder, "q8_0").unwrap();
    let serve = || {
        log_of(hub.serve("owner/model").env("MODEL_GGUF", &gguf).env("HF_HUB_ETAG_TIMEOUT", "2"))
    };
    hub.set_fault(Some(Fault::Silence));
    assert_says(serve().unwrap(), "--model-id gives only the name");
    hub.set_fault(None);
    assert_says(serve().unwrap(), "Loaded owner/model");
    assert_eq!(hub.downloads(), ["tokenizer.json", "tokenizer_config.json"]);
}
