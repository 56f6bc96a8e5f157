//! Deciding what each step computes, and where its keys, values and states go.
//!
//! A sequence is its tokens and a count of those computed. There are no prefill and decode phases:
//! each step spends a budget of tokens on whatever is not computed yet. Nothing here knows of the
//! model, so all of it is tested with a fake one.

mod batch;
mod limits;
mod pool;
mod prefix_tree;
mod prefixes;
mod sequence;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

pub(crate) use batch::{Batch, Chunk, Preparation};
pub(crate) use limits::{Limits, Needs, Role};
use pool::PagePool;
use prefix_tree::common_prefix;
use sequence::Sequence;

use crate::api::SampleId;

type PageId = u32;

pub(crate) struct Scheduler {
    limits: Limits,
    pool: PagePool,
    // Both are in order of age. The oldest goes first and the youngest gives way, so the oldest
    // always makes progress.
    waiting: BTreeMap<SampleId, Sequence>,
    running: BTreeMap<SampleId, Sequence>,
    pub preemptions: usize,
}

impl Scheduler {
    pub fn new(limits: Limits) -> Self {
        let pool = PagePool::new(limits.pages, limits.needs);
        Self { limits, pool, waiting: BTreeMap::new(), running: BTreeMap::new(), preemptions: 0 }
    }

    pub fn running(&self) -> usize {
        self.running.len()
    }

    /// As users count them: a page and its window bundle are one.
    pub fn pages_in_use(&self) -> usize {
        (self.limits.pages - self.pool.available()) / (1 + self.limits.needs.window_pages)
    }

    /// Queues a sequence. It must fit in the pool by itself, now and as it grows. A later prompt is
    /// likely to leave this one at `turn_end`.
    pub fn add(
        &mut self,
        id: SampleId,
        tokens: Vec<u32>,
        logits_from: usize,
        turn_end: Option<usize>,
    ) {
        assert!(logits_from < tokens.len());
        let mut sequence = Sequence::new(tokens, logits_from);
        // Its siblings need the logits of the last token, so they start before that.
        sequence.forks.insert(sequence.tokens.len() - 1);
        sequence.forks.extend(turn_end.filter(|&end| end >= self.limits.needs.page_tokens));
        self.waiting.insert(id, sequence);
    }

    /// Extends a sequence by the tokens that were sampled for it. Those that were guessed right
    /// are not computed again, and the other guesses are dropped.
    pub fn extend(&mut self, id: SampleId, tokens: &[u32]) {
        let sequence = self.running.get_mut(&id).or(self.waiting.get_mut(&id));
        let sequence = sequence.expect("a known sequence");
        let end = sequence.computed + sequence.extend(&mut self.pool, tokens);
        if self.limits.reuse_prefixes {
            sequence.publish(&mut self.pool, end);
        }
        sequence.advance(&mut self.pool, end);
    }

    /// Forgets a sequence. What it computed stays cached until the room is needed.
    pub fn remove(&mut self, id: SampleId) {
        if let Some(mut sequence) = self.running.remove(&id).or_else(|| self.waiting.remove(&id)) {
            sequence.stop(&mut self.pool, self.limits.reuse_prefixes);
        }
    }

    /// Plans one step. Run it, then [`commit`](Self::commit) it before any other call.
    pub fn schedule(&mut self) -> Batch {
        self.reserve_for_running();
        let mut chunks = Vec::new();
        // Every running sequence gets one token first, so a long prompt never stalls a stream.
        let mut budget = self.limits.max_step_tokens - self.running.len();
        for (&id, sequence) in &mut self.running {
            let len = sequence.reserve(&mut self.pool, sequence.uncomputed().min(1 + budget));
            budget -= len - 1;
            chunks.push(sequence.chunk(id, len));
        }
        self.admit(&mut chunks, budget);
        chunks.iter_mut().for_each(|chunk| self.plan_snapshots(chunk));
        // Attention reads a page once for neighbours that share it.
        chunks.sort_by(|a, b| a.pages.cmp(&b.pages));
        Batch { preparations: std::mem::take(&mut self.pool.preparations), chunks }
    }

    /// How many more tokens a step may have than `batch` does.
    pub fn spare_tokens(&self, batch: &Batch) -> usize {
        self.limits.max_step_tokens.saturating_sub(batch.tokens())
    }

    /// Has chunk number `index`, which reaches the end of its sequence, compute `guesses` too.
    /// They preempt nobody, so some may be left out. Returns how many are in. The sequence must
    /// be [extended](Self::extend) or removed before the next [`schedule`](Self::schedule).
    pub fn guess(&mut self, batch: &mut Batch, index: usize, guesses: &[u32]) -> usize {
        let chunk = &mut batch.chunks[index];
        let (sequence, before) = (self.running.get_mut(&chunk.id), chunk.tokens.len());
        sequence.expect("a running sequence").guess(&mut self.pool, chunk, guesses);
        batch.preparations.append(&mut self.pool.preparations);
        chunk.tokens.len() - before
    }

    /// Likewise in a chunk of their own, for a sequence whose tokens and guesses are all computed.
    pub fn guess_further(&mut self, batch: &mut Batch, id: SampleId, guesses: &[u32]) -> usize {
        batch.chunks.push(self.running[&id].chunk_after_guesses(id));
        let count = self.guess(batch, batch.chunks.len() - 1, guesses);
        batch.chunks.pop_if(|chunk| chunk.tokens.is_empty());
        count
    }

    /// Takes back a batch that has no chunks. The next one makes its preparations.
    pub fn abandon(&mut self, batch: Batch) {
        assert!(batch.chunks.is_empty() && self.pool.preparations.is_empty());
        self.pool.preparations = batch.preparations;
    }

    /// Records that `batch` ran. Only now, once written, do its pages become shareable.
    pub fn commit(&mut self, batch: &Batch) {
        for chunk in &batch.chunks {
            let sequence = self.running.get_mut(&chunk.id).expect("a running sequence");
            let known = chunk.end().min(sequence.tokens.len());
            if self.limits.reuse_prefixes {
                sequence.publish(&mut self.pool, known);
                sequence.publish_snapshots(&mut self.pool, chunk);
            }
            sequence.advance(&mut self.pool, known);
        }
    }

    /// Gives each running sequence a slot for its next token, preempting if the pool is full.
    fn reserve_for_running(&mut self) {
        while !self.running.values_mut().all(|sequence| sequence.reserve(&mut self.pool, 1) == 1) {
            let (id, mut youngest) = self.running.pop_last().expect("a running sequence");
            youngest.stop(&mut self.pool, self.limits.reuse_prefixes);
            self.waiting.insert(id, youngest);
            self.preemptions += 1;
        }
    }

    /// Starts waiting sequences, oldest first, while there are tokens and pages for them.
    fn admit(&mut self, chunks: &mut Vec<Chunk>, mut budget: usize) {
        let Limits { needs: Needs { page_tokens, .. }, max_sequences, .. } = self.limits;
        let candidates: Vec<SampleId> = self.waiting.keys().take(max_sequences).copied().collect();
        for id in candidates {
            if budget == 0 || self.running.len() == max_sequences {
                break;
            }
            let sequence = self.waiting.get_mut(&id).expect("a waiting sequence");
            let reusable = &sequence.tokens[..sequence.logits_from];
            let mut hit = self.pool.prefixes.longest(reusable);
            let leads = |other: &mut Sequence| will_lead(self.limits, other, reusable, hit.tokens);
            if self.running.values_mut().any(leads) {
                continue;
            }
            if hit.matched >= hit.tokens + page_tokens {
                sequence.forks.insert(hit.matched);
            }
            while !sequence.start(&mut self.pool, &hit) {
                if !self.running.is_empty() {
                    return;
                }
                // It fits alone, but not beside the originals of its copies.
                assert!(hit.tokens > 0, "a sequence is too long for the pool");
                let shorter = (hit.tokens - 1) / page_tokens * page_tokens;
                hit = self.pool.prefixes.longest(&sequence.tokens[..shorter]);
            }
            let len = sequence.reserve(&mut self.pool, budget.min(sequence.uncomputed()));
            budget -= len;
            chunks.push(sequence.chunk(id, len));
            self.running.extend(self.waiting.remove_entry(&id));
        }
    }

    /// Snapshots come last, and take only pages that nobody else needs now.
    fn plan_snapshots(&mut self, chunk: &mut Chunk) {
        if self.limits.reuse_prefixes && chunk.state.is_some() {
            let forks = self.running[&chunk.id].forks.range(chunk.start + 1..=chunk.end());
            let with_room = |&position: &usize| Some((position, self.pool.allocate(Role::State)?));
            chunk.snapshots = forks.filter_map(with_room).collect();
        }
    }
}

/// Whether `other` is about to compute more of `tokens` than the `cached` ones, so that it pays to
/// wait. One that is only generating does not count: following it would gain one token per step.
/// If need be, `other` is told to keep its state where the two part.
fn will_lead(limits: Limits, other: &mut Sequence, tokens: &[u32], cached: usize) -> bool {
    if !limits.reuse_prefixes || other.uncomputed() <= 1 {
        return false;
    }
    let (common, known) = (common_prefix(tokens, &other.tokens), cached.max(other.computed));
    if common <= known || limits.needs.state_pages == 0 {
        return common > known;
    }
    // A snapshot is worth its room if it saves a page of tokens.
    let planned = other.forks.range(known + 1..=common).next_back().copied();
    let is_worthwhile = common >= planned.unwrap_or(cached) + limits.needs.page_tokens;
    other.forks.extend(is_worthwhile.then_some(common));
    is_worthwhile || planned.is_some()
}
