//! Connections: how many there may be, how long each may keep us waiting, and what it may hold.

mod client;
mod transfer;
mod weight;

pub use transfer::{KeepsBody, Refused};

use axum::Router;
use axum::serve::Listener;
use client::{Client, Clients, Turn};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use std::num::NonZeroUsize;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;
use tokio::io::{self, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::time::timeout;

/// Of a request's line and headers.
const MAX_HEAD_BYTES: usize = 32 << 10;
/// What a client must send or take to have made progress.
const STRIDE: usize = 64 << 10;
/// How long a client has to stop sending, once its connection is closed.
const LINGER: Duration = Duration::from_secs(2);
const TIMED_OUT: &[u8] =
    b"HTTP/1.1 408 Request Timeout\r\nconnection: close\r\ncontent-length: 0\r\n\r\n";

#[derive(Clone, Copy, Debug)]
pub struct ConnectionLimits {
    /// Lowered to half of the files that the process may open.
    pub max_connections: NonZeroUsize,
    /// For a request's head, and for each 64 KiB of a body or a reply.
    pub client_timeout: Duration,
    /// Memory for the bodies of calls that have no reply yet, and for replies that are not yet read.
    pub max_buffer_bytes: usize,
}

impl Default for ConnectionLimits {
    fn default() -> ConnectionLimits {
        ConnectionLimits {
            max_connections: const { NonZeroUsize::new(4096).unwrap() },
            // Longer than load balancers keep an idle connection, so that they close it first.
            client_timeout: Duration::from_secs(75),
            max_buffer_bytes: 256 << 20,
        }
    }
}

/// Serves until `stop` resolves, and then until the open requests have their replies.
pub async fn serve(
    mut listener: TcpListener,
    routes: Router,
    limits: ConnectionLimits,
    stop: impl Future<Output = ()>,
) {
    let (clients, stopping) = (Clients::new(limits), watch::Sender::new(false));
    let accept = async {
        loop {
            let slot = clients.slot().await;
            // This one logs an error, and tries again.
            let (socket, _) = Listener::accept(&mut listener).await;
            let client = Client::new(clients.clone(), slot);
            tokio::spawn(attend(socket, client, routes.clone(), stopping.subscribe()));
        }
    };
    tokio::select! {
        () = stop => {}
        () = accept => {}
    }
    drop(listener);
    clients.stop();
    stopping.send_replace(true);
    stopping.closed().await;
}

async fn attend(
    mut socket: TcpStream,
    client: Arc<Client>,
    routes: Router,
    mut stopping: watch::Receiver<bool>,
) {
    // A token must not wait for the last one to be acknowledged. Only a dead socket refuses this.
    let _ = socket.set_nodelay(true);
    // Or the kernel would queue megabytes, and show no progress until a third of them has been read.
    #[cfg(target_os = "linux")]
    let _ = socket2::SockRef::from(&socket).set_tcp_notsent_lowat(2 * STRIDE as u32);
    let overdue = {
        let service = service_fn(|call| transfer::exchange(client.clone(), routes.clone(), call));
        let mut http = http1::Builder::new();
        http.max_header_size(MAX_HEAD_BYTES).max_buf_size(STRIDE);
        let mut connection = pin!(http.serve_connection(TokioIo::new(&mut socket), service));
        let (mut overdue, mut is_last) = (pin!(client.overdue()), false);
        loop {
            tokio::select! {
                // If it is we who were slow, the client's progress must be seen first.
                biased;
                _ = &mut connection => break None,
                turn = &mut overdue => break Some(turn),
                _ = stopping.changed(), if !is_last => {
                    is_last = true;
                    connection.as_mut().graceful_shutdown();
                }
            }
        }
    };
    drop(stopping);
    match overdue {
        Some(Turn::Body) => drop(socket.try_write(TIMED_OUT)),
        // Or the kernel would go on offering it what is left.
        Some(Turn::Reply) => drop(socket.set_zero_linger()),
        Some(Turn::Head) => {}
        None => drop(timeout(LINGER, linger(socket)).await),
    }
}

/// Closing a socket that has unread bytes resets it. A client that is refused in the middle of its
/// body would then never see why.
async fn linger(mut socket: TcpStream) -> io::Result<u64> {
    let _ = socket.shutdown().await;
    io::copy(&mut socket, &mut io::sink()).await
}
