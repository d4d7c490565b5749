//! TGI's own routes.

mod error;
pub mod platforms;
mod reply;
mod request;
pub mod tokenize;

pub use error::Error;

use super::State;
use super::body::Body;
use super::failure::{Cause, Failure};
use super::replies::{Replies, refused};
use super::sse::{self, Frames};
use axum::Json;
use axum::extract::Request;
use axum::response::{IntoResponse, Response};
use reply::{Stream, Writer};
use request::Call;

#[derive(Clone, Copy, PartialEq)]
enum Route {
    /// Where the official clients post. It streams if the body says so.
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
    let call = Body::read(call).await.and_then(Call::read).map_err(refused)?;
    let streams = route.streams(&call);
    Ok(match start(&app, call, route).await {
        Ok((writer, replies)) if streams => sse::respond(replies, Stream::new(writer)),
        Ok((writer, replies)) => {
            let (mut headers, replies) = replies.finish().await?;
            let best = replies[reply::best(&replies)].summary;
            headers.insert("x-prompt-tokens", best.prompt_tokens.into());
            headers.insert("x-generated-tokens", best.generated_tokens.into());
            match writer.whole(&replies) {
                whole if route == Route::Root => (headers, Json([whole])).into_response(),
                whole => (headers, Json(whole)).into_response(),
            }
        }
        // TGI's clients expect this refusal as the only event of a stream, with status 200.
        // They know an overload either way, and a proxy retries it only by its status.
        Err(failure) if streams && failure.cause() != Cause::Overloaded => {
            let mut frames = Frames::default();
            frames.json(&Error::from(failure).json());
            frames.into_response()
        }
        Err(failure) => return Err(failure.into()),
    })
}

async fn start(app: &State, call: Call, route: Route) -> Result<(Writer, Replies), Failure> {
    let max_best_of = app.admissible(app.options.max_best_of);
    let (requests, shown) =
        call.requests(route, max_best_of, app.engine.vocab()).map_err(refused)?;
    let replies = Replies::start(&app.engine, requests.into_iter()).await?;
    Ok((Writer { engine: app.engine.clone(), shown }, replies))
}

impl Route {
    fn streams(self, call: &Call) -> bool {
        self == Route::GenerateStream || self == Route::Root && call.stream
    }
}
