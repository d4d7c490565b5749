//! One call and its reply on a connection. They keep the client's clock, and claim their memory.
//!
//! Large bodies may fill the budget. Small ones and replies have as much again, so that a flood of
//! large bodies turns away neither an ordinary call nor one that has been admitted.

use super::STRIDE;
use super::client::{Claim, Client, SMALL_BYTES, Turn};
use super::weight::Scale;
use crate::engine::Error::Overloaded;
use crate::router::failure::{advise_retry, in_any_dialect};
use axum::body::{Body, Bytes, HttpBody};
use axum::extract::Request;
use axum::http::header::CONNECTION;
use axum::http::{HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::{BoxError, Router};
use hyper::body::{Frame, Incoming, SizeHint};
use std::convert::Infallible;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use tower::ServiceExt;

/// For keeping a piece of a body, which may be a single byte.
const PIECE_BYTES: usize = 64;

/// Why a body was not read to its end.
#[derive(Debug, thiserror::Error)]
pub enum Refused {
    #[error("The request body needs over {0} bytes of memory, the limit of --max-buffer-bytes")]
    Heavy(usize),
    #[error("other calls hold the memory that the body needs")]
    Crowded,
}

/// The extension of a reply that holds what was made of its call's body, until it ends.
#[derive(Clone)]
pub struct KeepsBody;

pub async fn exchange(
    client: Arc<Client>,
    routes: Router,
    call: Request<Incoming>,
) -> Result<Response<Download>, Infallible> {
    client.set_turn(None);
    // It outlasts the body, for what is made of that.
    let (claim, uri) = (Arc::new(Claim::new(client.clone())), call.uri().clone());
    let call = call.map(|body| Upload::new(body, claim.clone()));
    let mut reply = routes.oneshot(call).await?;
    let _kept = reply.extensions().get::<KeepsBody>().and(Some(claim));

    client.set_turn(Some(Turn::Reply));
    // Or busy clients would keep their connections for good, and a probe would never get one.
    if client.is_crowded() {
        reply.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    }
    let claim = Claim::new(client);
    // A stream has no size, and is made only as it is read.
    let size = reply.body().size_hint().lower() as usize;
    if size > SMALL_BYTES && claim.total() / 2 > claim.budget() {
        let error = in_any_dialect(&uri, &Overloaded.to_string(), "overloaded", "overloaded");
        reply = advise_retry((StatusCode::TOO_MANY_REQUESTS, error).into_response());
    } else {
        claim.grow(size);
    }
    Ok(reply.map(|body| Download { body, rest: Bytes::new(), claim, _kept }))
}

struct Upload {
    body: Incoming,
    claim: Arc<Claim>,
    scale: Scale,
    /// Bytes until the client's clock starts anew.
    owed: usize,
}

impl Upload {
    fn new(body: Incoming, claim: Arc<Claim>) -> Upload {
        Upload { body, claim, scale: Scale::default(), owed: 0 }
    }

    fn take(&mut self, piece: &[u8]) -> Result<Bytes, Refused> {
        self.owed = self.owed.saturating_sub(piece.len());
        let weight = self.claim.grow(self.scale.weigh(piece) + PIECE_BYTES);
        let (budget, total) = (self.claim.budget(), self.claim.total());
        // By what is declared, or large bodies would fill the second share with their beginnings.
        let is_large =
            self.body.size_hint().lower().saturating_add(weight as u64) > SMALL_BYTES as u64;
        // One reply can be over any budget, and its client may take an hour to read it.
        let load = if is_large { total } else { self.claim.total_of_small().min(total / 2) };
        if weight > budget {
            Err(Refused::Heavy(budget))
        } else if load > budget {
            Err(Refused::Crowded)
        } else {
            // The piece itself would keep a whole buffer of hyper's alive.
            Ok(Bytes::copy_from_slice(piece))
        }
    }
}

impl HttpBody for Upload {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        if self.owed == 0 {
            self.owed = STRIDE;
            self.claim.client.set_turn(Some(Turn::Body));
        }
        let Some(frame) = ready!(Pin::new(&mut self.body).poll_frame(cx)?) else {
            self.claim.client.set_turn(None);
            return Poll::Ready(None);
        };
        Poll::Ready(Some(Ok(match frame.into_data() {
            Ok(piece) => Frame::data(self.take(&piece)?),
            Err(trailers) => trailers,
        })))
    }
}

/// hyper asks for more only once the socket has taken most of what it has.
pub struct Download {
    body: Body,
    rest: Bytes,
    claim: Claim,
    /// That of the call's body.
    _kept: Option<Arc<Claim>>,
}

impl HttpBody for Download {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        if self.rest.is_empty() {
            self.claim.client.set_turn(None);
            let Some(frame) = ready!(Pin::new(&mut self.body).poll_frame(cx)?) else {
                return Poll::Ready(None);
            };
            self.rest = frame.into_data().unwrap_or_default();
        }
        self.claim.client.set_turn(Some(Turn::Reply));
        let length = self.rest.len().min(STRIDE);
        // A copy, or the last piece would keep the whole reply after its claim is gone.
        let piece = Bytes::copy_from_slice(&self.rest.split_to(length));
        Poll::Ready(Some(Ok(Frame::data(piece))))
    }

    fn is_end_stream(&self) -> bool {
        self.rest.is_empty() && self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        let unread = self.body.size_hint().exact().map(|bytes| bytes + self.rest.len() as u64);
        unread.map_or_else(SizeHint::new, SizeHint::with_exact)
    }
}

impl Drop for Download {
    fn drop(&mut self) {
        self.claim.client.set_turn(Some(Turn::Head));
    }
}
