//! Tensor parallelism: several processes that each keep a share of every layer.
//!
//! Rank 0 schedules, embeds and samples. It sends each batch to the others, and all ranks then run
//! the layers in step, adding up their partial results twice per layer.

use std::ops::Range;
use std::sync::Arc;

use candle_core::{Device, Tensor};

use crate::model::with_values;
use crate::scheduler::Batch;
use crate::{Error, Result};

/// The two collective operations that ranks need. Every rank calls them in the same order.
pub trait Communicator: Send + Sync {
    fn rank(&self) -> usize;

    fn size(&self) -> usize;

    /// Returns rank 0's `message` on every rank. The wait may be long, so it should not spin.
    fn broadcast(&self, message: &[u8]) -> Result<Vec<u8>>;

    /// Returns every rank's `values`, which have one length, end to end in rank order.
    fn all_gather(&self, values: &[f32]) -> Result<Vec<f32>>;
}

/// This process among the ranks, of which there is usually just one.
#[derive(Clone)]
pub(crate) struct Ranks(pub Option<Arc<dyn Communicator>>);

impl Ranks {
    pub fn is_leader(&self) -> bool {
        self.0.as_ref().is_none_or(|ranks| ranks.rank() == 0)
    }

    pub fn size(&self) -> usize {
        self.0.as_ref().map_or(1, |ranks| ranks.size())
    }

    /// This rank's part of `0..len`, cut at multiples of `unit`. It may be empty. The leader has
    /// other work, so it gets no more than the rest.
    pub fn share(&self, len: usize, unit: usize) -> Range<usize> {
        let rank = self.0.as_ref().map_or(0, |ranks| ranks.rank());
        let edge = |rank: usize| len.min(rank * len.div_ceil(unit) / self.size() * unit);
        edge(rank)..edge(rank + 1)
    }

    /// Adds up all ranks' `partial`, in rank order. A library's all-reduce picks its order by the
    /// size of the message, which would make a result depend on its batch.
    pub fn sum(&self, partial: Tensor) -> Result<Tensor> {
        let Some(ranks) = &self.0 else { return Ok(partial) };
        let mut total = with_values(&partial, |values| ranks.all_gather(values))??;
        let (sum, others) = total.split_at_mut(partial.elem_count());
        for other in others.chunks(sum.len()) {
            sum.iter_mut().zip(other).for_each(|(sum, value)| *sum += value);
        }
        total.truncate(partial.elem_count());
        Ok(Tensor::from_vec(total, partial.shape(), &Device::Cpu)?)
    }

    /// The least of all ranks' `count`.
    pub fn least(&self, count: u32) -> Result<u32> {
        let Some(ranks) = &self.0 else { return Ok(count) };
        let counts = ranks.all_gather(&[f32::from_bits(count)])?;
        Ok(counts.into_iter().map(f32::to_bits).fold(count, u32::min))
    }

    /// On the leader: sends the others their next batch, or `None` to dismiss them.
    pub fn send(&self, batch: Option<&Batch>) -> Result<()> {
        let Some(ranks) = &self.0 else { return Ok(()) };
        ranks.broadcast(&serde_json::to_vec(&batch).map_err(garbled)?).map(drop)
    }

    /// On the other ranks: what the leader sends next.
    pub fn receive(&self) -> Result<Option<Batch>> {
        let Some(ranks) = &self.0 else { return Ok(None) };
        serde_json::from_slice(&ranks.broadcast(&[])?).map_err(garbled)
    }
}

fn garbled(error: serde_json::Error) -> Error {
    Error::Engine(format!("a message between ranks is garbled: {error}"))
}
