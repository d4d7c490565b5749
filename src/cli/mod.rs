//! The `tokenloom` command.

mod convert;
mod serve;

use clap::{Parser, Subcommand};
use std::io::{self, IsTerminal};
use std::process;
use tracing_subscriber::EnvFilter;
use tracing_subscriber::filter::LevelFilter;

/// Serves GGUF models through the APIs of Text Generation Inference and OpenAI
#[derive(Parser)]
#[command(version, args_conflicts_with_subcommands = true)]
struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    serve: serve::Args,
}

#[derive(Subcommand)]
enum Command {
    Serve(Box<serve::Args>),
    Convert(convert::Args),
}

/// Runs the command that the process was given, and ends the process.
// One thread carries many thousands of tokens a second, and leaves the cores to the model.
#[tokio::main(flavor = "current_thread")]
pub async fn main() {
    let cli = Cli::parse();
    start_log();
    let outcome = match cli.command.unwrap_or(Command::Serve(cli.serve.into())) {
        Command::Serve(args) => serve::run(*args).await,
        Command::Convert(args) => convert::run(args).await,
    };
    if let Err(error) = &outcome {
        eprintln!("error: {error}");
    }
    // Returning would wait for a download or a load that a signal has cut short.
    process::exit(outcome.is_err().into())
}

fn start_log() {
    let filter = EnvFilter::builder().with_default_directive(LevelFilter::INFO.into());
    let filter = filter.with_env_var("LOG_LEVEL").from_env_lossy();
    tracing_subscriber::fmt()
        // Its trace spells out every prompt.
        .with_env_filter(filter.add_directive("tokenizers=warn".parse().expect("a directive")))
        .with_writer(io::stderr)
        .with_ansi(io::stderr().is_terminal())
        .init();
}
