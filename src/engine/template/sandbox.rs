//! Renders a template that nobody vouches for, in a process of its own.
//!
//! Fuel does not bound everything. A template can put a value inside itself, nest one deeper than
//! any stack, or compare two whose parts are shared many times over.

use super::Jinja;
use crate::model::fit::Host;
use rlimit::Resource;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use std::io::{self, ErrorKind, Read, Write};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::{OnceLock, mpsc};
use std::thread;
use std::time::{Duration, Instant};

/// The argument with which a program is asked to call [`run_sandbox`].
pub const SANDBOX_COMMAND: &str = "render-template";
/// Of the CPU for one rendering. No rendering starts after that long, either.
const SECONDS: u64 = 1;
/// By the clock, for a process that is starved or stuck, and so never spends its CPU time.
const DEADLINE: Duration = Duration::from_secs(5);
const MEMORY_MIB: u64 = 256;
const OUTPUT_MIB: usize = 8;
const MAX_ERROR_BYTES: usize = 1024;

type Outcome = Result<String, String>;

#[derive(Serialize, Deserialize)]
struct Source {
    text: String,
    bos: Option<String>,
    eos: Option<String>,
}

/// One template, for the few renderings of one request.
pub struct Sandbox {
    program: PathBuf,
    source: Source,
    made: Instant,
    /// Why the template is not tried again.
    broken: OnceLock<String>,
}

impl Sandbox {
    pub fn new(program: PathBuf, source: &str, bos: Option<&str>, eos: Option<&str>) -> Sandbox {
        let source =
            Source { text: source.into(), bos: bos.map(Into::into), eos: eos.map(Into::into) };
        Sandbox { program, source, made: Instant::now(), broken: OnceLock::new() }
    }

    pub fn render(&self, context: &Value) -> Outcome {
        if let Some(cause) = self.broken.get() {
            return Err(cause.clone());
        }
        let has_time = self.made.elapsed().as_secs() < SECONDS;
        let cause = match if has_time { self.spawn(context) } else { Ok(None) } {
            Ok(Some(outcome)) => return outcome,
            Ok(None) => format!(
                "it needs over {SECONDS} s, {MEMORY_MIB} MiB or half of the free memory, or nests its \
                 values too deeply"
            ),
            Err(error) => format!("the process that renders it failed: {error}"),
        };
        Err(self.broken.get_or_init(|| cause).clone())
    }

    /// `None` if the process was killed, as it is at any limit.
    fn spawn(&self, context: &Value) -> io::Result<Option<Outcome>> {
        let kept = ["TZ", "LD_LIBRARY_PATH"].map(|name| Some((name, std::env::var_os(name)?)));
        let mut command = Command::new(&self.program);
        command.arg(SANDBOX_COMMAND).env_clear().envs(kept.into_iter().flatten());
        let job = serde_json::to_vec(&(&self.source, context))?;
        let piped = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
        let mut child = piped.spawn()?;
        let output = exchange(&mut child, job).inspect_err(|_| drop(child.kill()));
        let status = child.wait()?;
        match (serde_json::from_slice(&output?), status.code()) {
            (Ok(outcome), _) => Ok(Some(outcome)),
            (_, None) => Ok(None),
            (_, Some(code)) => Err(io::Error::other(format!(
                "it exited with {code}, and did not answer `{SANDBOX_COMMAND}`"
            ))),
        }
    }
}

/// Gives a process its input, and returns its output.
fn exchange(child: &mut Child, job: Vec<u8>) -> io::Result<Vec<u8>> {
    let (mut stdin, mut stdout) = child.stdin.take().zip(child.stdout.take()).expect("piped");
    let (done, output) = mpsc::channel();
    thread::Builder::new().spawn(move || {
        // It reads to the end before it writes. If it dies first, it has no output.
        let _ = stdin.write_all(&job);
        drop(stdin);
        let mut bytes = Vec::new();
        done.send(stdout.read_to_end(&mut bytes).map(|_| bytes)).is_ok()
    })?;
    output.recv_timeout(DEADLINE).map_err(|_| {
        io::Error::new(ErrorKind::TimedOut, format!("it did not answer within {DEADLINE:?}"))
    })?
}

/// Limits this whole process for good, and renders from its standard input to its standard output.
pub fn run_sandbox() -> io::Result<()> {
    // At a container's limit the kernel would kill the largest process, which is the server.
    let free = Host::detect().map_err(io::Error::other)?.memory.free();
    let bytes = (MEMORY_MIB << 20).min(free / 2);
    for (resource, limit) in
        [(Resource::CORE, 0), (Resource::CPU, SECONDS), (Resource::DATA, bytes)]
    {
        let limit = limit.min(resource.get_hard()?);
        resource.set(limit, limit)?;
    }
    let (Source { text, bos, eos }, context): (_, Value) =
        serde_json::from_str(&io::read_to_string(io::stdin())?)?;
    let jinja = Jinja::new(&text, bos.as_deref(), eos.as_deref());
    let outcome: Outcome = match jinja.and_then(|jinja| jinja.render(&context)) {
        Ok(text) if text.len() <= OUTPUT_MIB << 20 => Ok(text),
        Ok(_) => Err(format!("it writes over {OUTPUT_MIB} MiB")),
        Err(error) => {
            let cause = error.to_string();
            Err(cause[..cause.floor_char_boundary(MAX_ERROR_BYTES)].to_owned())
        }
    };
    let mut stdout = io::stdout();
    stdout.write_all(&serde_json::to_vec(&outcome)?)?;
    stdout.flush()
}
