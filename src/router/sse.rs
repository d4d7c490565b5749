//! Server-sent events. Those that are ready go out together.

use super::failure::Failure;
use super::replies::Replies;
use crate::backend::{Event, Summary, Token};
use crate::decode::Choice;
use axum::body::{Body, Bytes};
use axum::response::{IntoResponse, Response};
use futures_util::stream;
use serde::Serialize;
use std::convert::Infallible;
use std::task::{Poll, ready};
use std::time::Duration;
use tokio::time::{Instant, sleep};

/// After so long a silence a comment is sent, so that proxies keep the connection.
const KEEP_ALIVE: Duration = Duration::from_secs(15);
/// A write takes no more events once it is this long, since nothing counts its memory.
const WRITE_BYTES: usize = 32 << 10;

/// How a dialect spells a stream.
pub trait Encoder: Send + 'static {
    /// What is sent without waiting for the model.
    fn begin(&mut self, _frames: &mut Frames) {}

    /// Comes before the first token of a request that has its prompt scored.
    fn prompt(&mut self, _frames: &mut Frames, _index: usize, _scores: Vec<Choice>) {}

    /// `index` is that of the prompt. Its last token comes with a summary.
    fn token(
        &mut self,
        frames: &mut Frames,
        index: usize,
        token: &Token,
        summary: Option<&Summary>,
    );

    /// Called once, with the failure if there was one.
    fn end(&mut self, frames: &mut Frames, failure: Option<Failure>);
}

#[derive(Default)]
pub struct Frames(Vec<u8>);

impl Frames {
    pub fn json(&mut self, data: &impl Serialize) {
        self.0.extend_from_slice(b"data: ");
        serde_json::to_writer(&mut self.0, data).expect("replies have only string keys");
        self.0.extend_from_slice(b"\n\n");
    }

    pub fn raw(&mut self, frame: &str) {
        self.0.extend_from_slice(frame.as_bytes());
    }

    /// Keeps the buffer, which has grown to the size of a write.
    fn take(&mut self) -> Bytes {
        let bytes = Bytes::copy_from_slice(&self.0);
        self.0.clear();
        bytes
    }
}

impl IntoResponse for Frames {
    fn into_response(self) -> Response {
        event_stream(self.0.into())
    }
}

pub fn respond(mut replies: Replies, mut encoder: impl Encoder) -> Response {
    let headers = replies.headers();
    let (mut frames, mut silence, mut ended) =
        (Frames::default(), Box::pin(sleep(KEEP_ALIVE)), false);
    encoder.begin(&mut frames);
    let writes = stream::poll_fn(move |cx| {
        while !ended
            && frames.0.len() < WRITE_BYTES
            && let Poll::Ready(next) = replies.poll_next(cx)
        {
            match next {
                Some(Ok((index, Event::Prompt(scores)))) => {
                    encoder.prompt(&mut frames, index, scores)
                }
                Some(Ok((index, Event::Token(token)))) => {
                    encoder.token(&mut frames, index, &token, None)
                }
                Some(Ok((index, Event::End(token, summary)))) => {
                    encoder.token(&mut frames, index, &token, Some(&summary))
                }
                last => {
                    encoder.end(&mut frames, last.and_then(Result::err));
                    ended = true;
                }
            }
        }
        if frames.0.is_empty() {
            if ended {
                return Poll::Ready(None);
            }
            ready!(silence.as_mut().poll(cx));
            frames.raw(":\n\n");
        }
        silence.as_mut().reset(Instant::now() + KEEP_ALIVE);
        Poll::Ready(Some(Ok::<_, Infallible>(frames.take())))
    });
    (headers, event_stream(Body::from_stream(writes))).into_response()
}

fn event_stream(body: Body) -> Response {
    let headers = [
        ("content-type", "text/event-stream"),
        ("cache-control", "no-cache"),
        ("x-accel-buffering", "no"),
    ];
    (headers, body).into_response()
}
