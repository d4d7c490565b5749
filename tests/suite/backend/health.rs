//! A worker that is stuck, and one that is only slow or idle.

use super::{Reply, Setup, load, request};
use crate::support::tiny::{Kind, Tiny};
use std::pin::Pin;
use std::sync::{Arc, Barrier};
use std::task::{Context, Wake, Waker};
use std::time::Duration;
use tokenloom::backend::Backend;
use tokenloom::llama::{self, ContextOptions, Kernels};
use tokenloom::pulse::Pulse;
use tokio::{task, time};
use tokio_stream::Stream;

/// The worker wakes a stream when it sends a token, and this holds it there between two meetings.
struct Trap(Barrier);

impl Wake for Trap {
    fn wake(self: Arc<Trap>) {
        self.0.wait();
        self.0.wait();
    }
}

/// Whether it is healthy once so many seconds have passed, which takes none.
async fn health_after(seconds: u64, backend: &impl Backend) -> bool {
    time::pause();
    time::sleep(Duration::from_secs(seconds)).await;
    time::resume();
    backend.health(true).await
}

#[tokio::test]
async fn a_worker_is_unhealthy_while_it_is_stuck() {
    let backend = Setup::plain(&Tiny::new(Kind::Llama).path()).start().await;
    // A loaded machine may take a while to let the worker come to rest.
    let mut tries = 0..1000;
    while !health_after(100, &backend).await {
        assert!(tries.next().is_some(), "an idle worker is taken for stuck");
        time::sleep(Duration::from_millis(10)).await;
    }

    let trap = Arc::new(Trap(Barrier::new(2)));
    let meet = || {
        let trap = trap.clone();
        task::spawn_blocking(move || trap.0.wait())
    };
    let (mut stream, waker) = (backend.schedule(request(&[1], 5, 0)).unwrap(), trap.clone());
    let waker = Waker::from(waker);
    assert!(Pin::new(&mut stream).poll_next(&mut Context::from_waker(&waker)).is_pending());
    meet().await.unwrap();
    assert!(health_after(55, &backend).await);
    assert!(!health_after(10, &backend).await);

    meet().await.unwrap();
    assert_eq!(Reply::read(stream).await.tokens.len(), 5);
    assert!(health_after(2, &backend).await);
}

#[test]
fn a_step_beats_many_times_in_each_layer() {
    for kernels in [Kernels::Auto, Kernels::Stock] {
        let model = load(&Tiny::new(Kind::Llama).path(), kernels);
        let options = ContextOptions { cells: 256, sequences: 1, rows: 1, threads: 2 };
        let (mut context, pulse) =
            (llama::Context::new(model, options).unwrap(), Pulse::of_this_thread());
        let before = pulse.count().unwrap();
        context.warm_up().unwrap();
        assert!(pulse.count().unwrap() - before >= 10, "{kernels:?}");
    }
}
