//! A chat on a terminal.

use super::reply::Printer;
use super::state;
use crate::cli::note;
use crate::engine::{self, GenerateRequest, Message, Prompt};
use anyhow::Result;
use rustyline::error::ReadlineError;
use rustyline::{Behavior, Config, DefaultEditor};
use tokio::signal::ctrl_c;

/// Each turn is `request`, for the conversation so far, which begins with `opening`. The user's
/// first line is added to `first`.
pub async fn run(
    mut printer: Printer<'_>,
    request: GenerateRequest,
    opening: Vec<Message>,
    first: Message,
) -> Result<()> {
    // On the terminal itself, so that redirected output has only the replies.
    let config = Config::builder().behavior(Behavior::PreferTerm).auto_add_history(true);
    let mut editor = DefaultEditor::with_config(config.build())?;
    note("Ctrl-C stops a reply, /clear forgets the chat, and Ctrl-D ends it.");
    let mut history = opening.clone();
    loop {
        // It blocks the runtime, which has nothing to do between replies.
        let line = match editor.readline("> ") {
            Err(ReadlineError::Eof | ReadlineError::Interrupted) => return Ok(()),
            line => line?,
        };
        match line.trim() {
            "" => continue,
            "/exit" => return Ok(()),
            "/clear" => {
                history.clone_from(&opening);
                state::forget(printer.engine, &request).await?;
                continue;
            }
            _ => {}
        }

        let mut messages = history.clone();
        let asked = if history.len() == opening.len() { &first } else { &Message::new("user", "") };
        messages.push_mut(asked.clone()).content += &line;
        let turn = GenerateRequest { prompt: Prompt::chat(messages.clone()), ..request.clone() };
        let mut said = Message::new("assistant", "");
        let outcome = tokio::select! {
            biased;
            interrupted = ctrl_c() => interrupted.map_err(Into::into),
            outcome = printer.reply(turn, &mut said) => outcome,
        };
        printer.end_line()?;
        match outcome {
            Ok(()) => {
                messages.push(said);
                history = messages;
            }
            // A message that is too long, say, costs only its own turn.
            Err(error) if error.is::<engine::Error>() => note(format!("error: {error}")),
            Err(error) => return Err(error),
        }
    }
}
