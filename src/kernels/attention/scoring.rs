//! What models do to a score, between the product with a key and the softmax.

use super::team::Member;
use super::{PAGE, Visit};
use crate::kernels::simd::{LANES, Simd};
use std::f32::consts::LOG2_E;

/// In the order that they apply.
#[derive(Clone, Copy)]
pub struct Scoring<'a> {
    pub scale: f32,
    /// Bends a score `x` to `cap * tanh(x / cap)`.
    pub cap: Option<f32>,
    pub bias: Option<Bias<'a>>,
    /// For each head, the score of one more cell, whose value is zero.
    pub sinks: Option<&'a [f32]>,
}

#[derive(Clone, Copy)]
pub enum Bias<'a> {
    /// ALiBi: minus the distance times a head's slope. The least is 2 to minus this power.
    Distance(f32),
    /// T5's: each row has a bucket for each of so many `cells`.
    Buckets { buckets: &'a [i32], cells: usize, table: &'a [BucketBiases] },
}

/// One head's bias for each bucket.
pub type BucketBiases = [f32; 1 << u8::BITS];

/// All of a query that its bias depends on.
#[derive(Clone, Copy)]
pub(super) struct Asker {
    member: Member,
    head: usize,
    slope: f32,
}

impl Scoring<'_> {
    pub fn plain(scale: f32) -> Self {
        Scoring { scale, cap: None, bias: None, sinks: None }
    }

    /// Whether [`bend`](Self::bend) changes nothing.
    pub(super) fn is_plain(&self) -> bool {
        self.cap.is_none() && self.bias.is_none()
    }

    #[inline(always)]
    pub(super) fn asker<S: Simd>(&self, s: S, member: Member, head: usize, heads: usize) -> Asker {
        let Some(Bias::Distance(least)) = self.bias else {
            return Asker { member, head, slope: 0.0 };
        };
        // Heads past the last power of two take the slopes between those of the others.
        let even = 1 << heads.ilog2();
        let rank = if head < even { head as f32 + 1.0 } else { (head - even) as f32 + 0.5 };
        Asker { member, head, slope: s.lanes(s.exp2(s.splat(-least * rank / even as f32)))[0] }
    }

    /// Caps and biases the scores `x` for one `vector` of a page. All are base-2 logarithms.
    #[inline(always)]
    pub(super) fn bend<S: Simd>(
        &self,
        s: S,
        mut x: S::Floats,
        asker: &Asker,
        visit: &Visit,
        vector: usize,
    ) -> S::Floats {
        if let Some(cap) = self.cap {
            let one = s.splat(1.0);
            let decay = s.exp2(s.mul(s.max(s.splat(-32.0 * cap), x), s.splat(-2.0 / cap)));
            x = s.mul(s.div(s.sub(one, decay), s.add(one, decay)), s.splat(cap * LOG2_E));
        }
        match self.bias {
            None => x,
            Some(Bias::Distance(_)) => {
                let first = (visit.page * PAGE + vector * LANES) as i32;
                let first = s.splat((first - asker.member.position as i32) as f32);
                let offsets = s.add(first, s.load(&std::array::from_fn(|lane| lane as f32)));
                s.mul_add(s.abs(offsets), s.splat(-asker.slope * LOG2_E), x)
            }
            Some(Bias::Buckets { buckets, cells, table }) => {
                let (buckets, table) = (&buckets[asker.member.row * cells..], &table[asker.head]);
                let mut biases = [0.0; LANES];
                for (bias, &cell) in biases.iter_mut().zip(&visit.cells[vector * LANES..]) {
                    *bias = table[usize::from(buckets[cell as usize] as u8)];
                }
                s.mul_add(s.load(&biases), s.splat(LOG2_E), x)
            }
        }
    }
}
