//! The one thread that computes. Pools of threads on the same cores stall each other, so
//! replies, texts and images take turns on it.

use super::cache::CacheCall;
use super::images::ImageOrder;
use super::job::Submission;
use super::texts::{Order, Texts};
use super::watchdog::Watchdog;
use super::waves::Waves;
use super::worker::Worker;
use super::{Batching, StartError};
use crate::llama::{Model, Role};
use crate::model::fit::Fit;
use crate::pulse::{self, Pulse};
use std::collections::VecDeque;
use std::sync::Arc;
use std::thread;
use tokio::sync::{mpsc, oneshot};

pub enum Message {
    Replies(Vec<Submission>),
    Texts(Order),
    Cache(CacheCall),
    Image(ImageOrder),
}

/// What computes replies, a step at a time.
pub trait Generator {
    fn accept(&mut self, group: Vec<Submission>);

    fn is_idle(&self) -> bool;

    fn step(&mut self);

    fn answer(&mut self, call: CacheCall) {
        call.answer_empty();
    }

    /// Lets its threads sleep, while another context computes.
    fn rest(&self) {}
}

/// Starts the thread, and returns its inbox and its watchdog once the model is warm.
pub async fn spawn(
    model: Arc<Model>,
    draft_model: Option<Arc<Model>>,
    fit: Fit,
    batching: Batching,
) -> Result<(mpsc::UnboundedSender<Message>, Watchdog), StartError> {
    let (sender, inbox) = mpsc::unbounded_channel();
    let (report, started) = oneshot::channel();
    let work = move || match Work::new(model, draft_model, fit, batching) {
        Ok(work) => {
            let _ = report.send(Ok(Pulse::of_this_thread()));
            work.run(inbox);
        }
        Err(error) => drop(report.send(Err(error))),
    };
    thread::Builder::new().name("worker".into()).spawn(work).or(Err(StartError::WorkerStopped))?;
    let pulse = started.await.unwrap_or(Err(StartError::WorkerStopped))?;
    Ok((sender, Watchdog::start(pulse)))
}

struct Work {
    /// An encoder has none.
    generator: Option<Box<dyn Generator>>,
    texts: Texts,
    images: VecDeque<ImageOrder>,
}

impl Work {
    fn new(
        model: Arc<Model>,
        draft_model: Option<Arc<Model>>,
        fit: Fit,
        batching: Batching,
    ) -> Result<Work, StartError> {
        let mut texts = Texts::new(model.clone(), fit);
        let generator: Option<Box<dyn Generator>> = match (model.role(), draft_model) {
            (Some(Role::Decoder), draft) => {
                Some(Box::new(Worker::new(model, draft, fit, batching)?))
            }
            (Some(_), Some(_)) => return Err(StartError::Draft("the served model is no decoder")),
            (Some(Role::EncoderDecoder), None) => Some(Box::new(Waves::new(model, fit, batching)?)),
            (Some(Role::Encoder), None) => {
                texts.warm_up().map_err(StartError::EncoderWarmUp)?;
                None
            }
            (None, _) => return Err(StartError::Unsupported),
        };
        Ok(Work { generator, texts, images: VecDeque::new() })
    }

    fn run(mut self, mut inbox: mpsc::UnboundedReceiver<Message>) {
        loop {
            if self.is_idle() && self.images.is_empty() {
                let Some(message) = pulse::rest(|| inbox.blocking_recv()) else { return };
                self.accept(message);
            }
            match self.images.pop_front() {
                None => self.turn(&mut inbox),
                Some(image) => image.run(|| {
                    self.turn(&mut inbox);
                    self.texts.rest();
                    self.generator.iter().for_each(|generator| generator.rest());
                    !self.is_idle()
                }),
            }
        }
    }

    /// Whether there is no step to take. Images take none.
    fn is_idle(&self) -> bool {
        self.texts.is_idle() && self.generator.iter().all(|generator| generator.is_idle())
    }

    fn turn(&mut self, inbox: &mut mpsc::UnboundedReceiver<Message>) {
        pulse::beat();
        while let Ok(message) = inbox.try_recv() {
            self.accept(message);
        }
        self.step();
    }

    fn accept(&mut self, message: Message) {
        match (message, &mut self.generator) {
            (Message::Texts(order), _) => self.texts.accept(order),
            (Message::Cache(call), Some(generator)) => generator.answer(call),
            (Message::Cache(call), None) => call.answer_empty(),
            (Message::Image(order), _) => self.images.push_back(order),
            (Message::Replies(group), Some(generator)) => generator.accept(group),
            (Message::Replies(group), None) => {
                group.into_iter().for_each(|one| one.refuse("the model does not generate text"));
            }
        }
    }

    fn step(&mut self) {
        if let Some(generator) = self.generator.as_mut().filter(|generator| !generator.is_idle()) {
            self.texts.rest();
            generator.step();
        }
        if !self.texts.is_idle() {
            self.generator.iter().for_each(|generator| generator.rest());
            self.texts.step();
        }
    }
}
