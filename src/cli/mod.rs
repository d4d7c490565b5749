//! The `tokenloom` command.

mod convert;
mod flags;
mod inspect;
mod run;
mod serve;
mod telemetry;

use crate::engine::{SANDBOX_COMMAND, run_sandbox};
use clap::{Parser, Subcommand};
use std::fmt::Display;
use std::io::{self, Write};

/// Serves GGUF models through the APIs of Text Generation Inference and OpenAI
#[derive(Parser)]
#[command(version, args_conflicts_with_subcommands = true)]
struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    serve: flags::Args,
}

#[derive(Subcommand)]
enum Command {
    Serve(Box<flags::Args>),
    Run(Box<run::Args>),
    Convert(convert::Args),
    #[command(name = SANDBOX_COMMAND, hide = true)]
    Sandbox,
    Inspect(inspect::Args),
}

/// Runs the command that the process was given, and ends the process.
// One thread carries many thousands of tokens a second, and leaves the cores to the model.
#[tokio::main(flavor = "current_thread")]
pub async fn main() {
    let cli = Cli::parse();
    let command = cli.command.unwrap_or(Command::Serve(cli.serve.into()));
    let telemetry = match &command {
        Command::Serve(args) => args.telemetry.clone(),
        Command::Run(args) => telemetry::Args::logging(args.log_levels()),
        Command::Sandbox | Command::Convert(_) | Command::Inspect(_) => telemetry::Args::default(),
    };
    let work = async {
        match command {
            Command::Serve(args) => serve::run(*args).await,
            Command::Run(args) => run::run(*args).await,
            Command::Convert(args) => convert::run(args).await,
            Command::Sandbox => Ok(run_sandbox()?),
            Command::Inspect(args) => inspect::run(args),
        }
    };
    let outcome = telemetry::observe(&telemetry, work).await;
    match &outcome {
        Err(error) if telemetry.json_output => tracing::error!("{error}"),
        Err(error) => note(format_args!("error: {error}")),
        Ok(()) => {}
    }
    // Returning would wait for a download or a load that a signal has cut short.
    crate::llama::exit(outcome.is_err().into())
}

/// Writes a line to standard error, unless nobody reads that any more.
fn note(line: impl Display) {
    let _ = writeln!(io::stderr(), "{line}");
}
