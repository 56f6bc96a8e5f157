//! Attention for fewer tokens and heads than threads: each token's pages are cut into stretches.
//!
//! Threads weigh the pages of a stretch and multiply their values, but add nothing across pages. A
//! second pass does that in position order, so the bits are those that one job would give.

use std::ops::Range;

use super::job::Job;
use super::softmax::Mass;
use crate::Cpu;
use crate::isa::dispatch;
use crate::memory::Scatter;
use crate::simd::ops::*;
use crate::simd::{MAX_LANES, Simd};
use crate::tile::EvenSplit;

/// What a job has worked out.
struct Stretch<'a> {
    job: &'a Job<'a>,
    /// What each query's mass starts as.
    starts: Vec<Mass>,
    /// For each page and query: its mass, and its weighted values, which are still to be scaled.
    masses: Vec<Mass>,
    sums: Vec<f32>,
}

/// `jobs` has the stretches of each token and KV head together, in order.
pub(super) fn attend_in_stretches(cpu: &Cpu, jobs: &[Job], out: &Scatter<f32>) {
    let (shape, group) = (jobs[0].heads.shape, jobs[0].group);
    let stretches = cpu.pool.map(jobs.len(), |item| Stretch::new(&jobs[item]));
    let wholes: Vec<_> = stretches.chunk_by(Stretch::has_same_queries).collect();
    let (queries, vectors) = (wholes.len() * group, shape.head_dim.div_ceil(MAX_LANES));
    let bands = EvenSplit::with_parts(vectors, 1).at_least(cpu.pool.threads().div_ceil(queries));
    cpu.pool.for_each(queries * bands.parts, |item| {
        let (query, band) = (item / bands.parts, bands.range(item % bands.parts));
        let dimensions = band.start * MAX_LANES..band.end * MAX_LANES;
        dispatch!(cpu.isa, |simd| add_up(
            simd,
            wholes[query / group],
            query % group,
            dimensions,
            out
        ))
    });
}

impl<'a> Stretch<'a> {
    fn new(job: &'a Job) -> Self {
        let len = job.count * job.heads.shape.padded_dim();
        let (mut masses, mut sums) = (Vec::new(), vec![0.0; job.block.visits.len() * len]);
        job.with_workspace(|work, _| {
            for (number, sums) in sums.chunks_mut(len).enumerate() {
                let values = job.weigh_page(number, work);
                masses.extend_from_slice(&work.masses);
                work.masses.iter_mut().for_each(|mass| mass.scale = 1.0);
                job.gather(values, work, sums);
            }
            let starts = (0..job.count).map(|query| work.no_mass(query)).collect();
            Self { job, starts, masses, sums }
        })
    }

    fn has_same_queries(&self, other: &Self) -> bool {
        self.job.head == other.job.head && self.job.block.tokens == other.job.block.tokens
    }
}

/// Writes some `dimensions` of one query's output, from all of its `stretches`.
#[inline(always)]
fn add_up<S: Simd>(
    simd: S,
    stretches: &[Stretch],
    query: usize,
    dimensions: Range<usize>,
    out: &Scatter<f32>,
) {
    let (f, job, mut total) = (simd.f32(), stretches[0].job, stretches[0].starts[query]);
    let mut gathered = vec![0.0; dimensions.len()];
    for Stretch { masses, sums, .. } in stretches {
        for entry in (query..masses.len()).step_by(job.count) {
            let scale = f.splat(total.add(simd, &masses[entry], &mut gathered));
            let sums = &sums[entry * job.heads.shape.padded_dim()..][dimensions.clone()];
            for (out, sums) in gathered.chunks_exact_mut(S::LANES).zip(sums.chunks_exact(S::LANES))
            {
                f.store(f.mul_add(f.load(sums), scale, f.load(out)), out);
            }
        }
    }
    // SAFETY: each query and band of dimensions has one job.
    unsafe { job.finish(simd, (query, &total), (dimensions.start, &mut gathered), out) };
}
