//! `--state`: a conversation that goes on from one run to the next.

use crate::backend::state::{StateDir, StateError};
use crate::engine::{Engine, Error, GenerateRequest, Prompt, Start};
use std::path::PathBuf;

#[derive(Debug, clap::Args)]
#[group(skip)]
pub struct Args {
    /// Go on from the state of this name, if there is one, and save each reply to it
    #[arg(long, value_name = "NAME", conflicts_with = "image")]
    pub state: Option<String>,
    /// The folder for --state
    #[arg(long, env, value_name = "FOLDER", default_value = ".")]
    state_dir: PathBuf,
}

impl Args {
    pub fn dir(&self) -> Option<StateDir> {
        self.state.as_ref().map(|_| StateDir::new(&self.state_dir))
    }
}

/// If the state that a request saves to exists, that stands for all but the last message.
pub async fn resume(engine: &Engine, request: &mut GenerateRequest) -> Result<(), Error> {
    let Some(name) = &request.state.save else { return Ok(()) };
    if engine.states(request.cache_scope).await?.iter().any(|state| state.name == *name) {
        request.state.start = Some(Start::Continue(name.clone()));
        if let Prompt::Chat(chat) = &mut request.prompt {
            chat.messages = Vec::from_iter(chat.messages.pop());
        }
    }
    Ok(())
}

/// Deletes the state that a request saves to.
pub async fn forget(engine: &Engine, request: &GenerateRequest) -> Result<(), Error> {
    let Some(name) = &request.state.save else { return Ok(()) };
    match engine.delete_state(request.cache_scope, name).await {
        Err(Error::State(StateError::Missing(_))) => Ok(()),
        outcome => outcome,
    }
}
