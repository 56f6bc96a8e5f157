//! The scheduler under a fake model whose cache entry for a token is a hash of its whole prefix.
//! Reading a wrong, stale or unwritten slot therefore fails at once.

use std::collections::HashMap;

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::*;

/// Tiny, so that prefixes collide.
const VOCABULARY: u32 = 2;
const ROOMY: Limits = Limits {
    page_tokens: 4,
    pages: 200,
    max_sequences: 16,
    max_step_tokens: 16,
    reuse_prefixes: true,
};

fn hash(tokens: &[u32]) -> u64 {
    tokens
        .iter()
        .fold(7, |h: u64, &t| (h ^ u64::from(t)).wrapping_mul(0x100_0000_01b3).rotate_left(9))
}

struct Job {
    tokens: Vec<u32>,
    final_len: usize,
    next_output: usize,
}

struct Harness {
    scheduler: Scheduler,
    cache: Vec<Vec<u64>>,
    jobs: BTreeMap<SampleId, Job>,
    finished: HashMap<SampleId, Vec<u32>>,
    computed: usize,
    next_id: u64,
}

impl Harness {
    fn new(limits: Limits) -> Self {
        let cache = vec![vec![0; limits.page_tokens]; limits.pages];
        let (jobs, finished) = Default::default();
        Self { scheduler: Scheduler::new(limits), cache, jobs, finished, computed: 0, next_id: 0 }
    }

    fn add_from(&mut self, prompt: &[u32], new_tokens: usize, logits_from: usize) -> SampleId {
        self.next_id += 1;
        let (id, final_len) = ((self.next_id, 0), prompt.len() + new_tokens);
        self.scheduler.add(id, prompt.to_vec(), logits_from);
        self.jobs.insert(id, Job { tokens: prompt.to_vec(), final_len, next_output: logits_from });
        id
    }

    fn add(&mut self, prompt: &[u32], new_tokens: usize) -> SampleId {
        self.add_from(prompt, new_tokens, prompt.len() - 1)
    }

    fn cancel(&mut self, id: SampleId) {
        self.scheduler.remove(id);
        self.jobs.remove(&id);
    }

    fn step(&mut self) -> Batch {
        let limits = self.scheduler.limits;
        let batch = self.scheduler.schedule();
        let tokens: usize = batch.chunks.iter().map(|chunk| chunk.tokens.len()).sum();
        assert!(tokens <= limits.max_step_tokens && batch.chunks.len() <= limits.max_sequences);
        assert_eq!(tokens == 0, self.jobs.is_empty(), "no progress");
        self.computed += tokens;

        for &(from, to) in &batch.copies {
            self.cache[to as usize] = self.cache[from as usize].clone();
        }
        let slot = |chunk: &Chunk, position: usize| {
            (chunk.pages[position / limits.page_tokens] as usize, position % limits.page_tokens)
        };
        for chunk in &batch.chunks {
            assert_eq!(chunk.tokens, self.jobs[&chunk.id].tokens[chunk.start..chunk.end()]);
            for position in chunk.start..chunk.end() {
                let (page, offset) = slot(chunk, position);
                self.cache[page][offset] = hash(&self.jobs[&chunk.id].tokens[..=position]);
            }
        }
        self.scheduler.commit(&batch);

        for chunk in &batch.chunks {
            let job = self.jobs.get_mut(&chunk.id).unwrap();
            for position in 0..chunk.end() {
                let (page, offset) = slot(chunk, position);
                assert_eq!(self.cache[page][offset], hash(&job.tokens[..=position]));
            }
            for position in chunk.outputs.clone() {
                assert_eq!(position, job.next_output, "logits were skipped or repeated");
                job.next_output += 1;
            }
            if job.next_output == job.tokens.len() {
                let token = (hash(&job.tokens) >> 20) as u32 % VOCABULARY;
                job.tokens.push(token);
                if job.tokens.len() < job.final_len {
                    self.scheduler.push_token(chunk.id, token);
                } else {
                    self.finished.insert(chunk.id, job.tokens.clone());
                    self.cancel(chunk.id);
                }
            }
        }
        let sequences = self.scheduler.running.values().chain(self.scheduler.waiting.values());
        self.scheduler.pool.check(&sequences.flat_map(|s| s.pages.clone()).collect::<Vec<_>>());
        batch
    }

    /// Runs everything to its end, and returns how many tokens that took.
    fn drain(&mut self) -> usize {
        for _ in 0..10_000 {
            if self.jobs.is_empty() {
                assert_eq!(self.scheduler.pages_in_use(), 0);
                return std::mem::take(&mut self.computed);
            }
            self.step();
        }
        panic!("the work never ends");
    }
}

fn text(first: u32, len: u32) -> Vec<u32> {
    (first..first + len).collect()
}

#[test]
fn random_traffic_reads_only_its_own_prefix_and_loses_no_page() {
    let mut preemptions = 0;
    for seed in 0..300 {
        let rng = &mut ChaCha8Rng::seed_from_u64(seed);
        let limits = Limits {
            page_tokens: rng.random_range(1..6),
            pages: rng.random_range(3..16),
            max_sequences: rng.random_range(1..8),
            max_step_tokens: rng.random_range(1..20),
            reuse_prefixes: seed % 5 != 0,
        };
        let (mut harness, mut prompt) = (Harness::new(limits), Vec::new());
        let capacity = limits.pages * limits.page_tokens;
        for _ in 0..150 {
            match rng.random_range(0..10) {
                0..3 => {
                    prompt.truncate(rng.random_range(0..capacity));
                    let len = rng.random_range(1..capacity);
                    prompt.resize_with(len, || rng.random_range(0..VOCABULARY));
                    let logits_from = if rng.random_bool(0.2) { 0 } else { len - 1 };
                    harness.add_from(&prompt, rng.random_range(1..=capacity - len), logits_from);
                }
                3 => harness.cancel((rng.random_range(0..=harness.next_id), 0)),
                _ => _ = harness.step(),
            }
        }
        harness.drain();
        preemptions += harness.scheduler.preemptions;
    }
    assert!(preemptions > 100, "the pools were not tight enough to test preemption");
}

#[test]
fn requests_that_arrive_together_compute_their_prompt_once() {
    let mut harness = Harness::new(ROOMY);
    for _ in 0..16 {
        harness.add(&text(10, 51), 1);
    }
    // Each follower computes only the last token, for its logits.
    assert_eq!(harness.drain(), 51 + 15);
}

#[test]
fn generated_tokens_are_reused() {
    let mut harness = Harness::new(ROOMY);
    let parent = harness.add(&text(10, 9), 10);
    harness.drain();
    harness.add(&harness.finished[&parent].clone(), 1);
    assert_eq!(harness.drain(), 1);
}

#[test]
fn a_page_matches_only_after_the_same_pages() {
    let mut harness = Harness::new(ROOMY);
    let mut prompt = text(10, 12);
    harness.add(&prompt, 1);
    harness.drain();
    prompt[0] = 99;
    harness.add(&prompt, 1);
    assert_eq!(harness.drain(), 12);
}

#[test]
fn a_twin_takes_over_when_its_leader_is_cancelled() {
    let mut harness = Harness::new(ROOMY);
    let leader = harness.add(&text(10, 50), 1);
    harness.add(&text(10, 50), 1);
    harness.step();
    harness.cancel(leader);
    assert_eq!(harness.drain(), 50);
}

#[test]
fn a_stream_moves_in_every_step_of_a_long_prompt() {
    let mut harness = Harness::new(ROOMY);
    let stream = harness.add(&text(10, 3), 30);
    harness.step();
    harness.add(&text(100, 200), 1);
    for _ in 0..12 {
        let batch = harness.step();
        assert_eq!(batch.chunks.len(), 2);
        assert!(batch.chunks.iter().any(|chunk| chunk.id == stream && chunk.outputs.len() == 1));
    }
}

#[test]
fn the_least_recently_used_prefix_is_evicted() {
    let mut harness = Harness::new(Limits { pages: 7, ..ROOMY });
    let mut cost = |first| {
        harness.add(&text(first, 9), 1);
        harness.drain()
    };
    assert_eq!([cost(10), cost(30), cost(10), cost(50), cost(10)], [9, 9, 1, 9, 1]);
    assert!(cost(30) > 1);
}
