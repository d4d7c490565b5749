//! `tokenloom serve`: from flags to a listening server, and on to a clean stop.

use super::flags::Args;
use super::telemetry;
use crate::engine::{Engine, Loaded};
use crate::router::{self, Front, Metrics};
use anyhow::{Result, anyhow, bail};
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;
use tokio::net::{TcpListener, TcpSocket};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::oneshot;
use tokio::{task, time};

/// Connections that the kernel holds until they are accepted.
const BACKLOG: u32 = 1024;

pub async fn run(args: Args) -> Result<()> {
    // First, since the kernel drops a signal for which PID 1 has no handler.
    let mut signals = Signals::new()?;
    args.inert.warn();
    let address = args.network.address();
    let listener = listen(address).map_err(|why| cannot_listen(address, why))?;
    let address = listener.local_addr()?;
    let (front, (close, closed)) = (Front::new(args.router())?, oneshot::channel::<()>());
    let routes = telemetry::trace(front.routes());
    let closed = async { _ = closed.await };
    let server = tokio::spawn(router::serve(listener, routes, args.connections()?, closed));
    tracing::info!("Answering probes on http://{address} while the model loads");

    let args = Arc::new(args);
    let (engine, metrics) = tokio::select! {
        loaded = load(args.clone()) => loaded?,
        _ = signals.next() => return Ok(()),
    };
    front.open(engine, metrics);
    tracing::info!("Ready. Listening on http://{address}");

    // Load balancers take a while to notice. A person at a terminal has none, and waits.
    let is_interrupt = signals.next().await == SignalKind::interrupt();
    let delay = if is_interrupt { 0 } else { args.network.shutdown_delay };
    front.drain();
    tracing::info!(
        "Closing the port in {delay} s, and then finishing the open requests; another signal stops \
         at once"
    );
    let drained = async {
        time::sleep(Duration::from_secs(delay.into())).await;
        drop(close);
        let limit = Duration::from_secs(args.network.graceful_termination_timeout.into());
        time::timeout(limit, server).await
    };
    tokio::select! {
        drained = drained => match drained {
            Ok(served) => Ok(served?),
            Err(_) => bail!("requests were still open after --graceful-termination-timeout"),
        },
        _ = signals.next() => bail!("stopped by a second signal"),
    }
}

/// Whatever reads a file is on another thread, since this one answers the probes.
async fn load(args: Arc<Args>) -> Result<(Engine, Metrics)> {
    let source = args.load.source();
    let options = task::spawn_blocking(move || args.engine()).await??;
    let located = source.locate().await?;
    let loaded = task::spawn_blocking(|| Loaded::open(located, options)).await??;
    let metrics = Metrics::install(&loaded)?;
    Ok((Engine::start(loaded).await?, metrics))
}

fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

fn cannot_listen(address: SocketAddr, why: io::Error) -> anyhow::Error {
    let remedy = if why.kind() == io::ErrorKind::PermissionDenied && address.port() < 1024 {
        "; use a port from 1024 up, or set the sysctl net.ipv4.ip_unprivileged_port_start=0"
    } else {
        ""
    };
    anyhow!("cannot listen on {address}: {why}{remedy}")
}

/// Those that ask the server to stop.
struct Signals {
    interrupt: Signal,
    terminate: Signal,
}

impl Signals {
    fn new() -> io::Result<Signals> {
        let interrupt = signal(SignalKind::interrupt())?;
        Ok(Signals { interrupt, terminate: signal(SignalKind::terminate())? })
    }

    async fn next(&mut self) -> SignalKind {
        tokio::select! {
            _ = self.interrupt.recv() => SignalKind::interrupt(),
            _ = self.terminate.recv() => SignalKind::terminate(),
        }
    }
}
