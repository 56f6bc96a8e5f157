//! A small model that follows the samples, with a cache of its own, and says what it would write.

use std::collections::BTreeMap;
use std::time::Instant;

use cpu_kernels::Isa;

use super::Sample;
use super::chain::MAX_GUESSES;
use super::cost::StepCost;
use crate::Result;
use crate::api::SampleId;
use crate::model::Model;
use crate::sampling::{Distribution, Logits};
use crate::scheduler::{Batch, Limits, Scheduler};

/// A sample, and the guesses that it has so far.
type Question<'a> = (&'a Sample, &'a [u32]);
/// The likeliest token after those, and its probability.
type Answer = (SampleId, u32, f32);

pub(in crate::engine) struct DraftModel {
    model: Model,
    isa: Isa,
    scheduler: Scheduler,
    /// The most tokens that it can follow, and the ids that both models have.
    longest: usize,
    vocab_size: usize,
    followed: BTreeMap<SampleId, Progress>,
    cost: StepCost,
}

/// How much of a sample the scheduler has been given.
#[derive(Default)]
struct Progress {
    tokens: usize,
    guesses: usize,
}

impl DraftModel {
    pub fn new(model: Model, isa: Isa, limits: Limits, longest: usize, vocab_size: usize) -> Self {
        let (scheduler, followed, cost) =
            (Scheduler::new(limits), BTreeMap::new(), StepCost::default());
        Self { model, isa, scheduler, longest, vocab_size, followed, cost }
    }

    pub(super) fn seconds(&self, questions: usize) -> f32 {
        self.cost.seconds(questions)
    }

    /// The first round of a step. A sample with which it has yet to catch up gets no answer.
    pub(super) fn begin(&mut self, questions: Vec<Question>) -> Result<Vec<Answer>> {
        let mut before = std::mem::take(&mut self.followed);
        for &(sample, guesses) in &questions {
            let known = before.get(&sample.id).map(|progress| progress.tokens);
            let new = sample.tokens_from(known.unwrap_or(0));
            if sample.len() + MAX_GUESSES > self.longest
                || !self.knows(&new)
                || !self.knows(guesses)
            {
                continue;
            }
            match before.remove(&sample.id) {
                Some(_) => self.scheduler.extend(sample.id, &new),
                None => self.scheduler.add(sample.id, new, sample.len() - 1, None),
            }
            self.followed.insert(sample.id, Progress { tokens: sample.len(), guesses: 0 });
        }
        before.into_keys().for_each(|id| self.scheduler.remove(id));

        let (mut batch, mut complete) = (self.scheduler.schedule(), Vec::new());
        for (sample, guesses) in questions {
            let index =
                batch.chunks.iter().position(|c| c.id == sample.id && c.end() == sample.len());
            if index
                .is_some_and(|at| self.scheduler.guess(&mut batch, at, guesses) == guesses.len())
            {
                complete.push((sample.id, guesses.len()));
            }
        }
        self.answer(batch, &complete)
    }

    /// A later round, for samples that were answered in the last and have more guesses now.
    pub(super) fn go_on(&mut self, questions: Vec<Question>) -> Result<Vec<Answer>> {
        let (mut batch, mut complete) = (Batch::default(), Vec::new());
        for (sample, guesses) in questions {
            let new = &guesses[self.followed[&sample.id].guesses..];
            if self.knows(new)
                && self.scheduler.guess_further(&mut batch, sample.id, new) == new.len()
            {
                complete.push((sample.id, guesses.len()));
            }
        }
        self.answer(batch, &complete)
    }

    fn knows(&self, tokens: &[u32]) -> bool {
        tokens.iter().all(|&token| (token as usize) < self.vocab_size)
    }

    /// Runs `batch`, in which the `complete` samples reach the end of so many guesses.
    fn answer(&mut self, mut batch: Batch, complete: &[(SampleId, usize)]) -> Result<Vec<Answer>> {
        let mut answered = Vec::new();
        for chunk in &mut batch.chunks {
            let found = complete.iter().find(|(id, _)| *id == chunk.id);
            chunk.outputs = chunk.end() - usize::from(found.is_some())..chunk.end();
            if let Some(&(id, guesses)) = found {
                self.followed.entry(id).or_default().guesses = guesses;
                answered.push(id);
            }
        }
        if batch.chunks.is_empty() {
            self.scheduler.abandon(batch);
            return Ok(Vec::new());
        }
        let start = Instant::now();
        let hidden = self.model.forward(&batch)?;
        self.scheduler.commit(&batch);
        if answered.is_empty() {
            return Ok(Vec::new());
        }
        let answers = self.model.logits(&hidden)?.lend(|rows| {
            let best = |(id, logits): (SampleId, &Logits)| {
                // Logits that are not finite are only a failed guess.
                let shared = Logits::exact(&logits.values[..self.vocab_size]);
                let distribution = Distribution::new(self.isa, shared, false).ok()?;
                let token = distribution.likeliest();
                Some((id, token, distribution.logprob(token).exp()))
            };
            answered.iter().copied().zip(rows).filter_map(best).collect()
        })?;
        self.cost.note(&batch, start.elapsed());
        Ok(answers)
    }
}
