//! The engine as a backend of TGI's own router.
//!
//! That crate is not published, so nothing here can name its types. [`tgi_backend!`] copies them to
//! and from ours in the user's crate, and is the only part of this module that is meant to be used.
//!
//! [`tgi_backend!`]: crate::tgi_backend

mod glue;
mod recorder;
mod request;
mod response;

pub use recorder::{Change, Publish};
pub use request::Request;
pub use response::{End, Failure, Response, Token};
// The user's crate need not depend on these.
pub use {async_trait::async_trait, tokio, tokio_stream::wrappers::UnboundedReceiverStream};

use crate::backend::Event;
use crate::engine::Engine;
use response::Writer;
use tokio::sync::mpsc;
use tokio_stream::StreamExt;

pub struct Plugin {
    pub engine: Engine,
}

impl Plugin {
    pub fn new(engine: Engine, publish: Publish) -> Plugin {
        recorder::install(publish);
        Plugin { engine }
    }

    /// Does not block, so even a refusal comes in the stream. Dropping that cancels the request.
    pub fn schedule<R: Send + 'static, E: Send + 'static>(
        &self,
        request: Request,
        their_response: fn(Response) -> R,
        their_error: fn(Failure) -> E,
    ) -> UnboundedReceiverStream<Result<R, E>> {
        let (engine, (sender, responses)) = (self.engine.clone(), mpsc::unbounded_channel());
        tokio::spawn(async move {
            let send = |response| drop(sender.send(Ok(their_response(response))));
            // The router counts only the failures that it finds itself.
            let count =
                |cause| metrics::counter!("tgi_request_failure", "err" => cause).increment(1);
            tokio::select! {
                // The router lets go of a stream as soon as it has the last token.
                biased;
                outcome = relay(&engine, request, send) => if let Err(failure) = outcome {
                    count(failure.label());
                    let _ = sender.send(Err(their_error(failure)));
                },
                () = sender.closed() => count("dropped"),
            }
        });
        UnboundedReceiverStream::new(responses)
    }
}

/// If the worker dies, the stream just ends, which the router reports as an incomplete generation.
async fn relay(engine: &Engine, request: Request, send: impl Fn(Response)) -> Result<(), Failure> {
    let request = request.for_engine(engine.loaded())?;
    let mut writer = Writer::new(engine, request.sampling.draw.map(|draw| draw.seed));
    let mut events = engine.generate(request).await?.events;
    while let Some(event) = events.next().await {
        let event = event.map_err(crate::engine::Error::from)?;
        let is_last = matches!(event, Event::End(..));
        send(writer.response(event));
        if is_last {
            break;
        }
    }
    Ok(())
}
