//! Texts in, vectors out. Requests take turns, a text at a time, to fill each pass.

use super::GenerationError;
use super::telemetry::{InTransit, Load, Step};
use crate::llama::{Encoder, Model, Room, Span, Text};
use crate::model::fit::Fit;
use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;
use tokio::sync::{OwnedSemaphorePermit, oneshot};

/// A context for longer texts than this is freed once nothing waits. It is quick to make beside
/// the time that such a text takes.
const KEPT_TOKENS: usize = 1024;

/// Texts to embed or to score. None is empty, and each is within the fit and the vocabulary.
#[derive(Default)]
pub struct EncodeRequest {
    pub texts: Vec<Text>,
    /// Held until the worker has let go of the request.
    pub permit: Option<OwnedSemaphorePermit>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Encoded {
    /// For each text, a vector of unit length or, from a reranker, one logit.
    pub vectors: Vec<Vec<f32>>,
    /// When the backend took the request.
    pub queued: Instant,
    /// When its first pass began.
    pub started: Instant,
}

/// Resolves once every text has its vector. Dropping it cancels the request.
pub type Encoding = oneshot::Receiver<Result<Encoded, GenerationError>>;

/// A request on its way to the worker, and in its care.
pub struct Order {
    request: EncodeRequest,
    reply: oneshot::Sender<Result<Encoded, GenerationError>>,
    vectors: Vec<Vec<f32>>,
    /// The next text that no pass has finished, and how many of its tokens passes have taken.
    next: (usize, usize),
    queued: Instant,
    /// Until then it counts as queued.
    started: Result<Instant, InTransit>,
    failure: Option<GenerationError>,
}

impl Order {
    pub fn new(request: EncodeRequest) -> (Order, Encoding) {
        let (reply, encoding) = oneshot::channel();
        let (queued, started) = (Instant::now(), Err(InTransit::new()));
        let (vectors, next) = (Vec::new(), (0, 0));
        (Order { request, reply, vectors, next, queued, started, failure: None }, encoding)
    }

    pub fn refuse(mut self, fault: &'static str) {
        self.failure = Some(GenerationError::Invalid(fault));
        self.end();
    }

    fn is_over(&self) -> bool {
        self.failure.is_some() || self.vectors.len() == self.request.texts.len()
    }

    fn is_within_a_text(&self) -> bool {
        self.next.1 > 0
    }

    fn end(self) {
        let Order { request, reply, vectors, queued, started, failure, .. } = self;
        let started = started.unwrap_or(queued);
        // First, so that a client that has its reply can be admitted again at once.
        drop(request);
        let _ = reply.send(failure.map_or(Ok(Encoded { vectors, queued, started }), Err));
    }
}

/// An order's part in a pass.
#[derive(Debug, PartialEq, Eq)]
struct Part {
    order: usize,
    text: usize,
    positions: Range<usize>,
}

pub struct Texts {
    model: Arc<Model>,
    fit: Fit,
    /// Made when it is first needed, and no larger than the texts call for.
    encoder: Option<Encoder>,
    /// The first has the next turn.
    orders: VecDeque<Order>,
    load: Load,
}

impl Texts {
    pub fn new(model: Arc<Model>, fit: Fit) -> Texts {
        Texts { model, fit, encoder: None, orders: VecDeque::new(), load: Load::default() }
    }

    /// Touches every weight, and has llama.cpp size its buffers for a full pass.
    pub fn warm_up(&mut self) -> Result<(), GenerationError> {
        let length = Room::of(&self.model).tokens.min(self.fit.max_text_tokens);
        let text = Text { tokens: vec![0; length], second_segment: None };
        let (order, mut encoding) = Order::new(EncodeRequest { texts: vec![text], permit: None });
        self.accept(order);
        self.step();
        encoding.try_recv().expect("one pass holds the text").map(drop)
    }

    pub fn accept(&mut self, order: Order) {
        let (texts, vocabulary) = (&order.request.texts, self.model.vocab().size());
        let fits = |text: &Text| (1..=self.fit.max_text_tokens).contains(&text.tokens.len());
        if self.model.pooling().is_none() {
            order.refuse("the model gives no vectors");
        } else if texts.is_empty() || !texts.iter().all(fits) {
            order.refuse("it has no text, or one that is empty or too long");
        } else if texts.iter().flat_map(|text| &text.tokens).any(|&id| id as usize >= vocabulary) {
            order.refuse("a token id is not in the vocabulary");
        } else {
            self.orders.push_back(order);
        }
    }

    pub fn is_idle(&self) -> bool {
        self.orders.is_empty()
    }

    fn running(&self) -> usize {
        self.orders.iter().filter(|order| order.started.is_ok()).count()
    }

    /// Lets its threads sleep, while another context computes.
    pub fn rest(&self) {
        self.encoder.iter().for_each(|encoder| encoder.context().rest());
    }

    /// Computes one pass.
    pub fn step(&mut self) {
        let began = Instant::now();
        self.orders.retain(|order| !order.reply.is_closed());
        let (parts, turn) = plan(&mut self.orders, Room::of(&self.model));
        if !parts.is_empty() {
            let (mut step, running) = (Step::planned(began, true), self.running());
            for part in &parts {
                let started = &mut self.orders[part.order].started;
                *started = Ok(*started.as_ref().unwrap_or(&began));
            }
            step.admitted(self.running() - running, running);
            self.load.report(
                0,
                self.running(),
                parts.iter().map(|part| part.positions.len()).sum(),
            );
            let outcome = self.compute(&parts);
            step.forwarded(outcome.is_ok());
            self.settle(&parts, outcome);
            step.end();
        }
        self.orders.rotate_left(turn);
        let (over, open): (VecDeque<_>, _) = self.orders.drain(..).partition(Order::is_over);
        self.orders = open;
        self.load.report(0, self.running(), 0);
        over.into_iter().for_each(Order::end);
        self.encoder.take_if(|encoder| self.orders.is_empty() && encoder.longest() > KEPT_TOKENS);
    }

    fn compute(&mut self, parts: &[Part]) -> Result<Vec<Option<Vec<f32>>>, GenerationError> {
        let spans = Vec::from_iter(parts.iter().map(|part| Span {
            text: &self.orders[part.order].request.texts[part.text],
            positions: part.positions.clone(),
        }));
        // Only a text that is longer than a pass needs more, and then no other is half read.
        let longest = spans.iter().map(|span| span.text.tokens.len()).max().unwrap_or(0);
        let encoder = match self.encoder.take().filter(|encoder| encoder.longest() >= longest) {
            Some(encoder) => encoder,
            None => {
                let size = longest.next_power_of_two().min(self.fit.max_text_tokens);
                Encoder::new(self.model.clone(), size, self.fit.threads)
                    .map_err(|error| GenerationError::Context(error.to_string()))?
            }
        };
        Ok(self.encoder.insert(encoder).read(&spans)?)
    }

    fn settle(
        &mut self,
        parts: &[Part],
        mut outcome: Result<Vec<Option<Vec<f32>>>, GenerationError>,
    ) {
        for (index, part) in parts.iter().enumerate() {
            let order = &mut self.orders[part.order];
            match outcome.as_mut().map(|vectors| vectors[index].take()) {
                Ok(Some(vector)) if !vector.iter().all(|value| value.is_finite()) => {
                    order.failure = Some(GenerationError::NotFinite);
                }
                Ok(vector) => order.vectors.extend(vector),
                Err(error) => order.failure = Some(error.clone()),
            }
        }
    }
}

/// Takes a text from each order in turn, until one does not fit. Returns the pass, and the order
/// whose turn is next.
fn plan(orders: &mut VecDeque<Order>, room: Room) -> (Vec<Part>, usize) {
    let half_read = orders.iter().position(Order::is_within_a_text);
    let (mut parts, mut tokens, mut passed_over) = (Vec::new(), 0, 0);
    for turn in (0..orders.len()).cycle() {
        let (text, start) = orders[turn].next;
        let length = orders[turn].request.texts.get(text).map_or(0, |text| text.tokens.len());
        let is_long = length > room.tokens;
        if length == 0 || is_long && half_read.is_some_and(|other| other != turn) {
            passed_over += 1;
            if passed_over == orders.len() {
                break;
            }
            continue;
        }
        let end = if room.cuts_texts { length.min(start + room.tokens) } else { length };
        // A long text has its passes to itself.
        tokens += if is_long { room.tokens } else { length };
        if tokens > room.tokens || parts.len() == room.texts {
            return (parts, turn);
        }
        parts.push(Part { order: turn, text, positions: start..end });
        orders[turn].next = if end == length { (text + 1, 0) } else { (text, end) };
        if is_long {
            return (parts, turn + 1);
        }
        passed_over = 0;
    }
    (parts, 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The passes for orders with texts of these lengths. A part is its order's name and its size.
    fn passes(orders: &[(char, &[usize])], cuts_texts: bool) -> String {
        let order = |&(name, lengths): &(char, &[usize])| {
            let text = |&length| Text { tokens: vec![name.into(); length], second_segment: None };
            Order::new(EncodeRequest { texts: lengths.iter().map(text).collect(), permit: None }).0
        };
        let (mut orders, mut passes) = (VecDeque::from_iter(orders.iter().map(order)), Vec::new());
        loop {
            let (parts, turn) = plan(&mut orders, Room { texts: 3, tokens: 10, cuts_texts });
            if parts.is_empty() {
                return passes.join(" | ");
            }
            let spell = |Part { order, positions, .. }: Part| {
                let name = char::from_u32(orders[order].request.texts[0].tokens[0]).unwrap();
                format!("{name}{}", positions.len())
            };
            passes.push(Vec::from_iter(parts.into_iter().map(spell)).join(" "));
            orders.rotate_left(turn);
        }
    }

    #[test]
    fn a_small_request_does_not_wait_for_a_large_one() {
        let orders = [('a', &[4; 5][..]), ('b', &[3]), ('c', &[1; 4])];
        assert_eq!(passes(&orders, false), "a4 b3 c1 | a4 c1 a4 | c1 a4 c1 | a4");
    }

    #[test]
    fn a_long_text_has_its_passes_to_itself() {
        let orders = [('a', &[2, 25][..]), ('b', &[2, 2, 9])];
        assert_eq!(passes(&orders, false), "a2 b2 | a25 | b2 | b9");
        assert_eq!(passes(&orders, true), "a2 b2 | a10 | b2 | a10 | b9 | a5");
    }

    #[test]
    fn only_one_text_at_a_time_is_half_read() {
        let orders = [('a', &[15, 11][..]), ('b', &[12]), ('c', &[3])];
        assert_eq!(passes(&orders, true), "a10 | c3 | a5 | b10 | b2 | a10 | a1");
    }
}
