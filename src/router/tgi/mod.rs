//! TGI's own routes.

mod error;
mod reply;
mod request;

use super::State;
use super::replies::{Replies, refused};
use super::sse::{self, Frames};
use axum::Json;
use axum::extract::Request;
use axum::response::{IntoResponse, Response};
use error::Error;
use reply::{Stream, Writer};

pub async fn generate(app: State, call: Request) -> Result<Response, Error> {
    let (writer, replies) = start(&app, call, false).await?;
    let (headers, replies) = replies.finish().await?;
    Ok((headers, Json(writer.whole(&replies[0]))).into_response())
}

/// TGI's clients expect a refusal here as the only event of a stream, with status 200.
pub async fn generate_stream(app: State, call: Request) -> Response {
    match start(&app, call, true).await {
        Ok((writer, replies)) => sse::respond(replies, Stream::new(writer)),
        Err(error) if error.is_plain_text() => error.into_response(),
        Err(error) => {
            let mut frames = Frames::default();
            frames.json(&error.json());
            frames.into_response()
        }
    }
}

async fn start(app: &State, call: Request, streams: bool) -> Result<(Writer, Replies), Error> {
    let (request, shown) = request::read(call, streams).await.map_err(refused)?;
    let writer = Writer { engine: app.engine.clone(), shown };
    Ok((writer, Replies::start(&app.engine, vec![request]).await?))
}
