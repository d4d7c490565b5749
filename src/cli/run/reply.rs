//! Shows a reply: its answer on standard output, and all else on standard error.

use super::state;
use crate::backend::{FinishReason, Summary, Token};
use crate::cli::note;
use crate::engine::{Engine, GenerateRequest, Message, Part, Prompt, Section};
use anyhow::Result;
use std::io::{self, Write};
use std::time::{Duration, Instant};

pub struct Printer<'a> {
    pub engine: &'a Engine,
    /// Until it has been reported.
    load: Option<Duration>,
    shows_prompt: bool,
    /// The section whose last line is unfinished.
    open_line: Option<Section>,
}

impl<'a> Printer<'a> {
    pub fn new(engine: &'a Engine, load: Duration, shows_prompt: bool) -> Printer<'a> {
        Printer { engine, load: Some(load), shows_prompt, open_line: None }
    }

    /// Streams a reply, and reports on it. `said` has all that was shown, even if this is cancelled.
    pub async fn reply(&mut self, mut request: GenerateRequest, said: &mut Message) -> Result<()> {
        state::resume(self.engine, &mut request).await?;
        if self.shows_prompt {
            self.show_prompt(request.prompt.clone()).await?;
        }
        let (most, draw, asked) = (request.max_new_tokens, request.sampling.draw, Instant::now());
        let mut generation = self.engine.generate(request).await?;
        let (mut tokens, mut first_token) = (Vec::new(), None);
        while let Some(token) = generation.next().await {
            first_token.get_or_insert_with(|| asked.elapsed());
            tokens.push(token.inspect_err(|_| drop(self.end_line()))?);
            let is_last = generation.summary().is_some();
            for part in generation.parser.parse(&tokens[tokens.len() - 1..], is_last) {
                self.show(part, said)?;
            }
        }
        let total = asked.elapsed();
        self.end_line()?;

        tokens.iter().for_each(|token| self.show_odds(token));
        if let Some((summary, first_token)) = generation.summary().zip(first_token) {
            let is_cut = summary.finish_reason == FinishReason::Length;
            if is_cut && most != Some(summary.generated_tokens) {
                let limit = self.engine.loaded().fit.max_total_tokens;
                note(format!("The reply was cut at {limit} tokens in all; see --max-total-tokens"));
            }
            let seed = draw.map_or(String::new(), |draw| format!(", seed {}", draw.seed));
            note(self.timings(summary, first_token, total) + &seed);
        }
        Ok(())
    }

    pub fn end_line(&mut self) -> io::Result<()> {
        self.open_line.take().map_or(Ok(()), |section| write(&section, "\n"))
    }

    fn show(&mut self, Part { section, text }: Part, said: &mut Message) -> io::Result<()> {
        if text.is_empty() {
            return Ok(());
        }
        if self.open_line.as_ref() != Some(&section) {
            self.end_line()?;
        }
        match section {
            Section::Reasoning => said.reasoning += &text,
            _ => said.content += &text,
        }
        write(&section, &text)?;
        self.open_line = (!text.ends_with('\n')).then_some(section);
        Ok(())
    }

    async fn show_prompt(&self, prompt: Prompt) -> Result<()> {
        let prompt = match prompt {
            Prompt::Chat(chat) => self.engine.tokenize_chat(chat).await?,
            Prompt::Text(text) => self.engine.tokenize(text, None).await?,
            _ => return Ok(()),
        };
        let ids = Vec::from_iter(prompt.tokens.iter().map(|(id, _)| id));
        note(format!("prompt: {:?}\ntokens: {ids:?}", prompt.text));
        Ok(())
    }

    fn show_odds(&self, token: &Token) {
        let Some(logprob) = token.logprob else { return };
        let odds = |id, logprob: f32| format!("{:?} {:.3}", self.engine.spell(id), logprob.exp());
        let others = Vec::from_iter(token.top.iter().map(|other| odds(other.id, other.logprob)));
        note(format!("{:>6} {:<24} {}", token.id, odds(token.id, logprob), others.join(", ")));
    }

    fn timings(&mut self, summary: &Summary, first_token: Duration, total: Duration) -> String {
        let Summary { prompt_tokens, cached_tokens, generated_tokens, sampling, .. } = summary;
        let load = self.load.take().map_or(String::new(), |load| format!("load {load:.2?}, "));
        // The first token's time is the prompt's.
        let rate = match generated_tokens - 1 {
            0 => String::new(),
            more => {
                format!(" at {:.1} tokens/s", more as f64 / (total - first_token).as_secs_f64())
            }
        };
        format!(
            "{load}first token {first_token:.2?} ({prompt_tokens} prompt tokens, {cached_tokens} \
             cached), sampling {sampling:.2?}, {generated_tokens} generated{rate}"
        )
    }
}

fn write(section: &Section, text: &str) -> io::Result<()> {
    let out: &mut dyn Write =
        if *section == Section::Reasoning { &mut io::stderr() } else { &mut io::stdout() };
    out.write_all(text.as_bytes())?;
    out.flush()
}
