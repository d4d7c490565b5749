//! `tokenloom run`: one reply to standard output, or a chat on a terminal.

mod chat;
mod input;
mod reply;
mod state;

use super::flags::LoadArgs;
use crate::decode::{GrammarSource, Logprobs, Sampling, Stops};
use crate::engine::{Engine, Error, GenerateRequest, Image, Message, Prompt, SamplerOptions};
use anyhow::{Result, bail};
use reply::Printer;
use std::io::{self, ErrorKind, IsTerminal};
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

/// Reply to one prompt, or chat on a terminal
#[derive(Debug, clap::Args)]
#[command(allow_negative_numbers = true)]
pub struct Args {
    /// The prompt's words, of which - is standard input [default: standard input, or a chat]
    prompt: Vec<String>,
    /// Read the prompt from a file
    #[arg(long, short, value_name = "FILE", conflicts_with = "prompt")]
    file: Option<PathBuf>,
    /// An image to go before the prompt: PNG, JPEG, WebP or GIF; repeat it for several
    #[arg(long, value_name = "FILE")]
    image: Vec<PathBuf>,
    /// Instructions to go before the chat
    #[arg(long, value_name = "TEXT", conflicts_with = "raw")]
    system: Option<String>,
    /// Continue the prompt as it is, without the chat template
    #[arg(long)]
    raw: bool,
    /// Tokens in a reply [default: all the room left]
    #[arg(long, short = 'n', value_name = "N")]
    max_new_tokens: Option<NonZeroUsize>,
    /// End a reply before this text
    #[arg(long, value_name = "TEXT")]
    stop: Vec<String>,
    /// Reply with a JSON object
    #[arg(long, group = "format")]
    json: bool,
    /// Reply with JSON that fits a JSON Schema
    #[arg(long, value_name = "FILE", group = "format")]
    schema: Option<PathBuf>,
    /// Reply with a match of a regular expression
    #[arg(long, group = "format")]
    regex: Option<String>,
    /// Reply by the rules of a GBNF grammar
    #[arg(long, value_name = "FILE", group = "format", alias = "grammar-file")]
    grammar: Option<PathBuf>,
    /// After a reply, list its tokens with so many of the likeliest for each place
    #[arg(long, value_name = "N")]
    top_n_tokens: Option<usize>,
    /// Show the prompt after the chat template, and llama.cpp's log
    #[arg(long)]
    debug: bool,
    #[command(flatten)]
    state: state::Args,

    /// Sample, with these random numbers; any flag that shapes the distribution samples too
    #[arg(long, value_name = "N", help_heading = "Sampling")]
    seed: Option<u64>,
    #[command(flatten, next_help_heading = "Sampling")]
    samplers: SamplerOptions,
    #[command(flatten, next_help_heading = "Model")]
    load: LoadArgs,
}

pub async fn run(args: Args) -> Result<()> {
    match converse(args).await {
        // Whoever closed the pipe has all that they wanted.
        Err(error) if is_closed_pipe(&error) => Ok(()),
        Err(error) if matches!(error.downcast_ref(), Some(Error::Template(_))) => {
            bail!("{error}; --raw uses no chat template")
        }
        outcome => outcome,
    }
}

fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == ErrorKind::BrokenPipe)
}

async fn converse(args: Args) -> Result<()> {
    // First, so that a mistake in them costs no load.
    let (text, grammar) = (args.text()?, args.grammar()?);
    let images = args.image.iter().map(|path| input::read_bytes(path));
    let images = images.collect::<Result<Vec<_>>>()?;
    let began = Instant::now();
    let engine = args.start(grammar.is_some()).await?;
    let mut printer = Printer::new(&engine, began.elapsed(), args.debug);

    let mut messages = Vec::from_iter(args.system.iter().map(|text| Message::new("system", text)));
    let mut request = GenerateRequest {
        max_new_tokens: args.max_new_tokens.map(NonZeroUsize::get),
        shortens_reply: true,
        sampling: args.sampling(&engine)?,
        logprobs: args.top_n_tokens.map_or(Logprobs::None, |top| Logprobs::Model { top }),
        adapter: engine.loaded().adapters.first().cloned(),
        stops: Stops { strings: args.stop, keep: false },
        grammar,
        ..Prompt::chat([]).into()
    };
    request.state.save = args.state.state;
    let mut first = Message::new("user", "");
    images.iter().for_each(|file| first.add_image(Image::from_bytes(&file[..])));
    request.prompt = match text {
        None => return chat::run(printer, request, messages, first).await,
        Some(text) if args.raw => {
            Prompt::Text(images.iter().map(|file| Image::markdown(file)).chain([text]).collect())
        }
        Some(text) => {
            first.content += &text;
            messages.push(first);
            Prompt::chat(messages)
        }
    };
    printer.reply(request, &mut Message::default()).await
}

impl Args {
    pub fn log_levels(&self) -> &'static str {
        if self.debug { "info,llama.cpp=debug" } else { "warn" }
    }

    /// The prompt, or `None` for a chat.
    fn text(&self) -> Result<Option<String>> {
        let word = |word: &String| match word.as_str() {
            "-" => input::read(Path::new(word)),
            _ => Ok(word.clone()),
        };
        let text = match (&self.file, &self.prompt[..]) {
            (Some(file), _) => input::read(file)?,
            (None, []) if io::stdin().is_terminal() && !self.raw => return Ok(None),
            (None, []) => input::read(Path::new("-"))?,
            (None, words) => words.iter().map(word).collect::<Result<Vec<_>>>()?.join(" "),
        };
        if text.is_empty() {
            bail!("the prompt is empty: give it as arguments, in --file or on standard input");
        }
        Ok(Some(text))
    }

    fn grammar(&self) -> Result<Option<GrammarSource>> {
        let schema = self.schema.as_deref().map(input::read_json).transpose()?;
        let rules = self.grammar.as_deref().map(input::read).transpose()?;
        Ok((self.json.then(GrammarSource::any_object))
            .or(schema.map(GrammarSource::JsonSchema))
            .or(rules.map(GrammarSource::Gbnf))
            .or(self.regex.clone().map(GrammarSource::Regex)))
    }

    fn sampling(&self, engine: &Engine) -> Result<Sampling> {
        let seed = self.seed.unwrap_or_else(rand::random);
        let mut sampling = self.samplers.sampling(seed, engine.vocab())?;
        let is_asked = self.seed.is_some() || self.samplers.temperature.is_some();
        sampling.draw.take_if(|draw| !is_asked && draw.is_plain());
        Ok(sampling)
    }

    /// An engine with room for one sequence, and none of a server's limits.
    async fn start(&self, has_grammar: bool) -> Result<Engine> {
        let mut options = self.load.engine()?;
        if options.adapters.len() > 1 {
            bail!("a reply has one adapter, and --lora-adapters names several");
        }
        options.state_dir = self.state.dir();
        options.wishes.alone = true;
        options.batching.max_size = 1;
        options.batching.timeout = Duration::ZERO;
        options.limits.allow_grammars = has_grammar;
        options.limits.max_stop_sequences = usize::MAX;
        options.limits.max_top_n_tokens = usize::MAX;
        Ok(Engine::open_with(&self.load.source(), options).await?)
    }
}
