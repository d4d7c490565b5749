//! `tokenloom serve`: from flags to a listening server, and on to a clean stop.

use super::flags::Args;
use super::telemetry;
use crate::engine::{Engine, Loaded};
use crate::router::{self, Metrics};
use anyhow::{Result, anyhow, bail};
use std::io;
use std::net::SocketAddr;
use std::time::Duration;
use tokio::net::TcpSocket;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;
use tokio::{task, time};

/// Connections that the kernel holds until they are accepted.
const BACKLOG: u32 = 1024;

pub async fn run(args: Args) -> Result<()> {
    args.inert.warn();
    let signals = count_signals()?;
    // Bound now, to report a taken port at once; opened last, since probes take that for ready.
    let address = args.network.address();
    let cannot_listen = |error| anyhow!("cannot listen on {address}: {error}");
    let socket = bind(address).map_err(cannot_listen)?;
    let routes = tokio::select! {
        routes = load(&args) => routes?,
        () = nth_signal(signals.clone(), 1) => return Ok(()),
    };
    let listener = socket.listen(BACKLOG).map_err(cannot_listen)?;
    tracing::info!("Listening on http://{}", listener.local_addr()?);

    let first_signal = nth_signal(signals.clone(), 1);
    let stop = async {
        first_signal.await;
        tracing::info!("Finishing the open requests; another signal stops at once");
    };
    let overdue = async {
        nth_signal(signals.clone(), 1).await;
        time::sleep(Duration::from_secs(args.network.graceful_termination_timeout.into())).await;
    };
    tokio::select! {
        served = router::serve(listener, routes, stop) => Ok(served?),
        () = overdue => bail!("requests were still open after --graceful-termination-timeout"),
        () = nth_signal(signals.clone(), 2) => bail!("stopped with requests open"),
    }
}

async fn load(args: &Args) -> Result<axum::Router> {
    let options = args.engine()?;
    let located = args.load.source().locate().await?;
    let loaded = task::spawn_blocking(|| Loaded::open(located, options)).await??;
    let metrics = Metrics::install(loaded.fit)?;
    let routes = router::routes(Engine::start(loaded).await?, metrics, args.router());
    Ok(telemetry::trace(routes))
}

fn bind(address: SocketAddr) -> io::Result<TcpSocket> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    Ok(socket)
}

/// How many times SIGINT or SIGTERM has come.
fn count_signals() -> io::Result<watch::Receiver<usize>> {
    let (sender, count) = watch::channel(0);
    for kind in [SignalKind::interrupt(), SignalKind::terminate()] {
        let (mut signals, sender) = (signal(kind)?, sender.clone());
        tokio::spawn(async move {
            while signals.recv().await.is_some() {
                sender.send_modify(|count| *count += 1);
            }
        });
    }
    Ok(count)
}

async fn nth_signal(mut signals: watch::Receiver<usize>, n: usize) {
    let _ = signals.wait_for(|&count| count >= n).await;
}
