//! The replies to one call, whatever its dialect: their events, their timing and their metrics.

use super::failure::{Cause, Failure};
use super::metrics;
use crate::backend::{Event, EventStream, Summary, Token};
use crate::decode::Choice;
use crate::engine::{Engine, GenerateRequest, ReplyParser};
use axum::http::{HeaderMap, HeaderValue};
use futures_util::StreamExt;
use std::future::poll_fn;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

/// Dropping it, as a closed connection does, cancels the replies that are unfinished.
pub struct Replies {
    arrived: Instant,
    prompt_characters: usize,
    pub prompt_tokens: usize,
    /// One for each prompt, for a dialect to take.
    pub parsers: Vec<ReplyParser>,
    /// Each with the index of its prompt.
    unfinished: Vec<(usize, EventStream)>,
}

/// A reply that is complete.
pub struct Reply {
    /// Empty, unless the request had its prompt scored.
    pub prompt: Vec<Choice>,
    pub tokens: Vec<Token>,
    pub summary: Summary,
}

impl Reply {
    pub fn text(&self) -> String {
        self.tokens.iter().map(|token| token.text.as_str()).collect()
    }
}

/// Counts a call that failed before it reached the engine.
pub fn refused(failure: Failure) -> Failure {
    metrics::arrived(1);
    counted(failure, 1)
}

pub fn counted(failure: Failure, requests: usize) -> Failure {
    metrics::failed(failure.cause().label(), requests);
    // Only the kind: a message may quote a prompt or a reply.
    if let cause @ (Cause::Generation | Cause::Incomplete) = failure.cause() {
        tracing::error!(cause = cause.label(), "A request failed");
    }
    failure
}

impl Replies {
    /// Starts all the requests, or none.
    pub async fn start(
        engine: &Engine,
        requests: impl ExactSizeIterator<Item = GenerateRequest>,
    ) -> Result<Replies, Failure> {
        let (arrived, count) = (Instant::now(), requests.len());
        metrics::arrived(count);
        let mut requests = requests.peekable();
        if count > 1 && requests.peek().is_some_and(|request| request.state.save.is_some()) {
            let cause = "`save_state` saves one reply, and several are asked for";
            return Err(counted(Failure::invalid(cause), count));
        }
        let mut unanswered = Unanswered(count);
        let started = engine.generate_all(requests).await;
        unanswered.0 = 0;
        let started = started.map_err(|error| counted(error.into(), count))?;
        started.iter().for_each(metrics::validated);
        let prompt_characters = started.iter().map(|one| one.prompt_characters).sum();
        let prompt_tokens = started.iter().map(|one| one.prompt_tokens).sum();
        let each = started.into_iter().enumerate().map(|(i, one)| (one.parser, (i, one.events)));
        let (parsers, unfinished) = each.unzip();
        Ok(Replies { arrived, prompt_characters, prompt_tokens, parsers, unfinished })
    }

    /// The next event of any reply. A failure ends them all.
    pub fn poll_next(&mut self, cx: &mut Context) -> Poll<Option<Result<(usize, Event), Failure>>> {
        for place in 0..self.unfinished.len() {
            let (index, events) = &mut self.unfinished[place];
            let (index, Poll::Ready(next)) = (*index, events.poll_next_unpin(cx)) else { continue };
            let event = match next {
                Some(event) => event.map_err(|error| Failure::Engine(error.into())),
                None => Err(Failure::Incomplete),
            };
            if let Ok(Event::End(_, summary)) = &event {
                self.unfinished.remove(place);
                metrics::succeeded(&self.timing(summary), summary.generated_tokens);
            }
            let event = event.map_err(|failure| counted(failure, self.unfinished.drain(..).len()));
            return Poll::Ready(Some(event.map(|event| (index, event))));
        }
        if self.unfinished.is_empty() { Poll::Ready(None) } else { Poll::Pending }
    }

    /// Waits for every reply, and returns them in the order of their prompts, with TGI's headers.
    pub async fn finish(mut self) -> Result<(HeaderMap, Vec<Reply>), Failure> {
        let mut prompts = vec![Vec::new(); self.unfinished.len()];
        let mut tokens = vec![Vec::new(); self.unfinished.len()];
        let mut ended = Vec::new();
        while let Some(event) = poll_fn(|cx| self.poll_next(cx)).await {
            match event? {
                (index, Event::Prompt(scores)) => prompts[index] = scores,
                (index, Event::Token(token)) => tokens[index].push(token),
                (index, Event::End(token, summary)) => {
                    tokens[index].push(token);
                    ended.push((index, summary, self.timing(&summary)));
                }
            }
        }

        let mut headers = self.headers();
        let figures = |(_, summary, timing): &(_, Summary, Timing)| {
            let milliseconds = |time: Duration| time.as_millis() as usize;
            [
                ("x-total-time", milliseconds(timing.total)),
                ("x-validation-time", milliseconds(timing.validation)),
                ("x-queue-time", milliseconds(timing.queue)),
                ("x-inference-time", milliseconds(timing.inference)),
                ("x-time-per-token", milliseconds(timing.per_token)),
                ("x-prompt-tokens", summary.prompt_tokens),
                ("x-generated-tokens", summary.generated_tokens),
            ]
        };
        let sums = ended.iter().map(figures).reduce(|sums, more| {
            std::array::from_fn(|column| (sums[column].0, sums[column].1 + more[column].1))
        });
        for (name, sum) in sums.into_iter().flatten() {
            headers.insert(name, sum.into());
        }
        let seconds = self.arrived.elapsed().as_secs_f64().to_string();
        headers.insert("x-compute-time", seconds.parse().expect("a number is a valid header"));

        ended.sort_by_key(|&(index, ..)| index);
        let replies = prompts.into_iter().zip(tokens).zip(ended);
        let reply = |((prompt, tokens), (_, summary, _))| Reply { prompt, tokens, summary };
        Ok((headers, replies.map(reply).collect()))
    }

    /// The headers that are known before the first token.
    pub fn headers(&self) -> HeaderMap {
        let mut headers = HeaderMap::new();
        headers.insert("x-compute-type", HeaderValue::from_static("cpu+optimized"));
        headers.insert("x-compute-characters", self.prompt_characters.into());
        headers
    }

    fn timing(&self, summary: &Summary) -> Timing {
        let inference = summary.started.elapsed();
        Timing {
            total: self.arrived.elapsed(),
            validation: summary.queued - self.arrived,
            queue: summary.started - summary.queued,
            inference,
            per_token: inference / summary.generated_tokens.max(1) as u32,
        }
    }
}

impl Drop for Replies {
    fn drop(&mut self) {
        metrics::dropped(self.unfinished.len());
    }
}

/// So many requests, whose caller may leave before the engine has answered.
pub struct Unanswered(pub usize);

impl Drop for Unanswered {
    fn drop(&mut self) {
        metrics::dropped(self.0);
    }
}

/// Where the time of a reply that has just ended went.
pub struct Timing {
    pub total: Duration,
    pub validation: Duration,
    pub queue: Duration,
    pub inference: Duration,
    pub per_token: Duration,
}
