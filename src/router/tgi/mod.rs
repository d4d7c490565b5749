//! TGI's own routes.

mod error;
mod reply;
mod request;

use super::State;
use super::failure::Failure;
use super::replies::{Replies, refused};
use super::sse::{self, Frames};
use axum::Json;
use axum::extract::Request;
use axum::response::{IntoResponse, Response};
use error::Error;
use reply::{Stream, Writer};
use request::Call;

#[derive(Clone, Copy, PartialEq)]
enum Route {
    /// Where `huggingface_hub` posts. It streams if the body says so.
    Root,
    Generate,
    GenerateStream,
}

pub async fn root(app: State, call: Request) -> Result<Response, Error> {
    respond(app, call, Route::Root).await
}

pub async fn generate(app: State, call: Request) -> Result<Response, Error> {
    respond(app, call, Route::Generate).await
}

pub async fn generate_stream(app: State, call: Request) -> Result<Response, Error> {
    respond(app, call, Route::GenerateStream).await
}

async fn respond(app: State, call: Request, route: Route) -> Result<Response, Error> {
    let call = Call::read(call).await.map_err(refused)?;
    let streams = route == Route::GenerateStream || route == Route::Root && call.stream;
    let started = async {
        let (request, shown) = call.request(streams, route == Route::Root).map_err(refused)?;
        let replies = Replies::start(&app.engine, vec![request]).await?;
        Ok::<_, Failure>((Writer { engine: app.engine.clone(), shown }, replies))
    };
    Ok(match started.await {
        Ok((writer, replies)) if streams => sse::respond(replies, Stream::new(writer)),
        Ok((writer, replies)) => {
            let (headers, replies) = replies.finish().await?;
            match writer.whole(&replies[0]) {
                whole if route == Route::Root => (headers, Json([whole])).into_response(),
                whole => (headers, Json(whole)).into_response(),
            }
        }
        // TGI's clients expect this refusal as the only event of a stream, with status 200.
        Err(failure) if streams => {
            let mut frames = Frames::default();
            frames.json(&Error::from(failure).json());
            frames.into_response()
        }
        Err(failure) => return Err(failure.into()),
    })
}
