//! Safe owners of llama.cpp's handles.
//!
//! llama.cpp aborts the process on much of what it dislikes, so every argument is checked here,
//! before it crosses the C boundary.

mod batch;
mod cells;
mod context;
#[cfg(all(target_arch = "x86_64", target_os = "linux"))]
mod cpu;
mod encoder;
mod encoder_decoder;
mod footprint;
pub mod gguf;
mod log;
mod model;
mod pass;
mod placement;
mod projector;
mod quantize;
#[cfg(test)]
pub(crate) mod reference;
mod role;
mod rope;
mod settings;
mod table;
mod vocab;

pub use cells::{CellLayout, Cells};
pub use context::{Context, ContextOptions, DecodeError, Row};
pub use encoder::{Encoder, Room, Span, Text, normalize};
pub use encoder_decoder::{EncoderDecoder, Source};
pub use model::{Kernels, Model};
pub use placement::Placed;
pub use projector::{Part, Projector, ProjectorError, ProjectorOptions, Tile, Tiles};
pub use quantize::{Quantization, UnknownQuantization};
pub use role::{Pooling, Role};
pub use rope::{Rope, RopeScaling, Yarn};
pub use settings::{CacheType, Gpu, Numa, Settings, Split};
pub use vocab::Vocab;

use llama_cpp_sys_2 as sys;
use std::ffi::{CString, c_int};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Once;

/// Why a model or a context could not be made.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot load {}: {cause}", path.display())]
    Load { path: PathBuf, cause: String },
    #[error("cannot create a context of {cells} tokens: {cause}")]
    Context { cells: usize, cause: String },
    #[error("this CPU lacks the instructions for --kernels {0}; `auto` picks a set that it has")]
    UnsupportedKernels(&'static str),
}

/// Starts llama.cpp, once for the process.
fn init() {
    static START: Once = Once::new();
    START.call_once(|| {
        log::forward();
        // SAFETY: takes no arguments, and `Once` keeps it from running twice.
        unsafe { sys::llama_backend_init() };
    });
}

/// Ends the process while other threads may still be in llama.cpp. An ordinary exit would destroy
/// its static tables under them, and so crash now and then.
pub fn exit(code: u8) -> ! {
    unsafe extern "C" {
        safe fn _exit(code: c_int) -> !;
    }
    let _ = io::stdout().flush();
    _exit(code.into())
}

fn c_path(path: &Path) -> Result<CString, String> {
    CString::new(path.as_os_str().as_encoded_bytes()).map_err(|error| error.to_string())
}
