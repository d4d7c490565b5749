//! A context that turns each text into one vector.

use super::pass::Input;
use super::{Context, ContextOptions, DecodeError, Error, Model, Pooling, sys};
use crate::TokenId;
use std::ffi::{CStr, c_void};
use std::ops::Range;
use std::slice;
use std::sync::Arc;

/// The sequence of the text that is read in parts. The others follow it.
const IN_PARTS: usize = 0;

/// What is embedded or scored.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Text {
    pub tokens: Vec<TokenId>,
    /// In a query with a document, where the document begins.
    pub second_segment: Option<usize>,
}

/// A text's part in one pass.
#[derive(Clone)]
pub struct Span<'a> {
    pub text: &'a Text,
    pub positions: Range<usize>,
}

impl Span<'_> {
    fn ends_text(&self) -> bool {
        self.positions.end == self.text.tokens.len()
    }

    fn sequence(&self, index: usize) -> usize {
        if self.positions.len() < self.text.tokens.len() { IN_PARTS } else { IN_PARTS + 1 + index }
    }
}

/// What a pass of an [`Encoder`] holds.
#[derive(Clone, Copy, Debug)]
pub struct Room {
    pub texts: usize,
    pub tokens: usize,
    /// Whether a text of more tokens than that is read in parts. If not, it has a pass to itself.
    pub cuts_texts: bool,
}

impl Room {
    pub fn of(model: &Model) -> Room {
        let cuts_texts = model.reads_in_parts();
        // llama.cpp keeps a row of logits for each token, and fills a mask for each pair of them.
        // A decoder's passes also take turns with the steps of its replies.
        let tokens = model.pass_tokens(if cuts_texts { 256 } else { 512 });
        // Each sequence of a model with a running state takes memory for one.
        Room { texts: if model.has_running_state() { 3 } else { 63 }, tokens, cuts_texts }
    }
}

pub struct Encoder {
    context: Context,
    pooling: Pooling,
    longest: usize,
    /// What the text that is read in parts has pooled to so far.
    unfinished: Vec<f32>,
}

impl Encoder {
    /// For texts of up to `longest` tokens. The model must have a pooling.
    pub fn new(model: Arc<Model>, longest: usize, threads: usize) -> Result<Encoder, Error> {
        let (room, pooling) = (Room::of(&model), model.pooling().expect("a model with a pooling"));
        let (longest, sequences) = (longest.max(room.tokens), room.texts + 1);
        let longest = longest.min(model.learned_positions().unwrap_or(usize::MAX));
        let rows = if room.cuts_texts { room.tokens } else { longest.max(room.tokens) };
        let rows = rows.next_multiple_of(sequences);
        let cells = if room.cuts_texts { longest + rows } else { rows };
        let options = ContextOptions { cells, sequences, rows, threads };
        let context = Context::for_encoding(model, options, |params| {
            params.embeddings = true;
            // llama.cpp's own mean is of one pass, and its sums depend on the other texts in it.
            if pooling == Pooling::Rank {
                params.pooling_type = sys::LLAMA_POOLING_TYPE_RANK;
            }
            if room.cuts_texts {
                params.cb_eval = Some(skip_logits);
            }
        })?;
        Ok(Encoder { context, pooling, longest, unfinished: Vec::new() })
    }

    pub fn longest(&self) -> usize {
        self.longest
    }

    pub fn context(&self) -> &Context {
        &self.context
    }

    /// Computes one pass. Each span that ends its text gives a vector of unit length, or, under
    /// [`Pooling::Rank`], one logit. Only one text at a time can be read in parts.
    pub fn read(&mut self, spans: &[Span]) -> Result<Vec<Option<Vec<f32>>>, DecodeError> {
        if spans.iter().any(|span| span.text.tokens.len() > self.longest) {
            return Err(DecodeError(format!("a text has over {} tokens", self.longest)));
        }
        if spans.iter().any(|span| span.positions.start == 0 && !span.ends_text()) {
            self.context.truncate(IN_PARTS, 0);
        }
        let computed = self.compute(spans);
        for (index, span) in spans.iter().enumerate().filter(|(_, span)| span.ends_text()) {
            self.context.truncate(span.sequence(index), 0);
        }
        computed?;

        let mut rows = 0..0;
        let finish = |(index, span): (usize, &Span)| {
            rows = rows.end..rows.end + span.positions.len();
            match self.pooling {
                Pooling::Rank => span.ends_text().then(|| vec![self.logit(span.sequence(index))]),
                _ => self.pool(span, rows.clone()),
            }
        };
        Ok(spans.iter().enumerate().map(finish).collect())
    }

    fn compute(&mut self, spans: &[Span]) -> Result<(), DecodeError> {
        let model = self.context.model().clone();
        let in_second_segment = &second_segment(&model);
        self.context.encode(spans.iter().enumerate().flat_map(|(index, span)| {
            span.positions.clone().map(move |position| {
                let token = span.text.tokens[position];
                let input = match (in_second_segment, span.text.second_segment) {
                    (Some(embed), Some(start)) if position >= start => Input::Vector(embed(token)),
                    _ => Input::Token(token),
                };
                (input, span.sequence(index), position)
            })
        }))
    }

    fn pool(&mut self, span: &Span, rows: Range<usize>) -> Option<Vec<f32>> {
        let width = self.context.model().dimensions();
        // SAFETY: without llama.cpp's pooling, a pass leaves a state for each of its rows, in a
        // buffer that only the next pass touches.
        let states = unsafe {
            let states = sys::llama_get_embeddings(self.context.raw());
            assert!(!states.is_null(), "the model gives no states");
            slice::from_raw_parts(states.add(rows.start * width), rows.len() * width)
        };
        let is_sequel = span.positions.start > 0;
        let mut sum =
            if is_sequel { std::mem::take(&mut self.unfinished) } else { vec![0.0; width] };
        let counted = match self.pooling {
            Pooling::Cls => 0..1,
            Pooling::Last => span.text.tokens.len() - 1..usize::MAX,
            _ => 0..usize::MAX,
        };
        for (position, state) in span.positions.clone().zip(states.chunks(width)) {
            if counted.contains(&position) {
                sum.iter_mut().zip(state).for_each(|(sum, value)| *sum += value);
            }
        }
        if !span.ends_text() {
            self.unfinished = sum;
            return None;
        }
        normalize(&mut sum);
        Some(sum)
    }

    fn logit(&self, sequence: usize) -> f32 {
        // SAFETY: the last pass has left this sequence a value for each row of the classifier.
        unsafe {
            let scores = sys::llama_get_embeddings_seq(self.context.raw(), sequence as i32);
            assert!(!scores.is_null(), "sequence {sequence} has no score");
            match self.context.model().says_yes_or_no() {
                true => {
                    let [yes, no] = scores.cast::<[f32; 2]>().read();
                    (yes + f32::MIN_POSITIVE).ln() - (no + f32::MIN_POSITIVE).ln()
                }
                false => *scores,
            }
        }
    }
}

/// Scales a vector to unit length.
pub fn normalize(vector: &mut [f32]) {
    let length = vector.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt();
    let scale = length.max(f64::MIN_POSITIVE).recip();
    vector.iter_mut().for_each(|value| *value = (f64::from(*value) * scale) as f32);
}

/// BERT marks a token with its segment, but llama.cpp gives every one the first mark. So the
/// second segment goes in as embeddings, with the difference between the two marks added.
fn second_segment(model: &Model) -> Option<impl Fn(TokenId) -> Vec<f32>> {
    let marks = model.table(c"token_types.weight").filter(|marks| marks.rows() > 1)?;
    let (tokens, first, second) = (model.table(c"token_embd.weight")?, marks.row(0), marks.row(1));
    Some(move |token: TokenId| {
        let mut embedding = tokens.row(token as usize);
        for ((value, first), second) in embedding.iter_mut().zip(&first).zip(&second) {
            *value += second - first;
        }
        embedding
    })
}

/// A decoder's graph computes logits for every token that gives a state. ggml shows this function
/// each node before it runs the graph, and passes over one whose flag is cleared.
unsafe extern "C" fn skip_logits(node: *mut sys::ggml_tensor, _: bool, _: *mut c_void) -> bool {
    // SAFETY: ggml passes a live node that nothing computes yet. A product has its first source,
    // and every name is terminated.
    unsafe {
        if (*node).op == sys::GGML_OP_MUL_MAT
            && let b"output.weight" | b"token_embd.weight" =
                CStr::from_ptr((*(*node).src[0]).name.as_ptr()).to_bytes()
        {
            (*node).flags &= !(sys::GGML_TENSOR_FLAG_COMPUTE as i32);
        }
    }
    false
}
