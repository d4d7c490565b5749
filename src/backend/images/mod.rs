//! A request's images are encoded before it is scheduled, one image at a time on the worker.

mod picture;

pub use picture::{Picture, Shown, is_stand_in, place};

use super::GenerationError;
use super::job::Submission;
use super::thread::Message;
use crate::llama::{ProjectorError, Tile, Tiles};
use metrics::{counter, histogram};
use std::sync::Arc;
use std::time::Instant;
use tokio::runtime::Handle;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot};

/// Images whose tiles are in memory: one that is being encoded, and the next.
const CUT_AT_ONCE: usize = 2;

/// The way to the worker for requests with images.
#[derive(Clone)]
pub struct Detour {
    worker: mpsc::UnboundedSender<Message>,
    runtime: Handle,
    room: Arc<Semaphore>,
}

/// An image for the worker to encode.
pub struct ImageOrder {
    tiles: Tiles,
    reply: oneshot::Sender<Result<Vec<Tile>, ProjectorError>>,
    _room: OwnedSemaphorePermit,
}

impl Detour {
    pub fn new(worker: mpsc::UnboundedSender<Message>) -> Detour {
        Detour { worker, runtime: Handle::current(), room: Arc::new(Semaphore::new(CUT_AT_ONCE)) }
    }

    /// Passes a request on once its images are encoded. If it is cancelled, the work stops, or falls
    /// to another request that waits for the same image.
    pub fn submit(&self, submission: Submission) {
        let detour = self.clone();
        self.runtime.spawn(async move {
            let outcome = tokio::select! {
                outcome = detour.encode(&submission.request.images) => outcome,
                () = submission.events.closed() => return,
            };
            match outcome {
                Ok(()) => drop(detour.worker.send(Message::Replies(vec![submission]))),
                Err(error) => drop(submission.events.send(Err(error))),
            }
        });
    }

    async fn encode(&self, images: &[Shown]) -> Result<(), GenerationError> {
        for image in images {
            image.picture.tiles.get_or_try_init(|| self.encode_anew(image)).await?;
            counter!("tokenloom_images_total").increment(1);
        }
        Ok(())
    }

    async fn encode_anew(&self, image: &Shown) -> Result<Vec<Arc<Tile>>, GenerationError> {
        let room = self.room.clone().acquire_owned().await.expect("it is never closed");
        let (cut, (reply, encoded)) = (image.cut.clone(), oneshot::channel());
        let order = move || cut().map(|tiles| ImageOrder { tiles, reply, _room: room });
        let order = self.runtime.spawn_blocking(order).await;
        let order = order.map_err(|panic| ProjectorError(panic.to_string()))??;
        self.worker.send(Message::Image(order)).or(Err(GenerationError::WorkerStopped))?;
        let tiles = encoded.await.or(Err(GenerationError::WorkerStopped))??;
        Ok(tiles.into_iter().map(Arc::new).collect())
    }
}

impl ImageOrder {
    /// Encodes the image. In each pause it offers `other_work` as much time as it has just had: it
    /// calls that until the time is spent, or until it says that no work is left.
    pub fn run(self, mut other_work: impl FnMut() -> bool) {
        let began = Instant::now();
        let mut resumed = began;
        let outcome = self.tiles.encode(|| {
            let (paused, share) = (Instant::now(), resumed.elapsed());
            while other_work() && paused.elapsed() < share {}
            resumed = Instant::now();
            !self.reply.is_closed()
        });
        if let Some(outcome) = outcome.transpose() {
            counter!("tokenloom_images_encoded_total").increment(1);
            histogram!("tokenloom_image_encoding_duration").record(began.elapsed());
            let _ = self.reply.send(outcome);
        }
    }
}
