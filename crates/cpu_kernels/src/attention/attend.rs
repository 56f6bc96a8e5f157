//! Attention for a batch, in one job for each block of queries and KV head.

use super::job::{Job, Workspace};
use super::softmax::Mass;
use super::spread::attend_in_stretches;
use super::{AttentionPlan, CachedHeads};
use crate::isa::dispatch;
use crate::memory::{Scatter, filled_vec};
use crate::{Cpu, Pages};

/// How a query's products with the keys become the logits of its softmax.
#[derive(Clone, Copy)]
pub struct Scoring<'a> {
    pub scale: f32,
    /// For each query head, one more logit, which has no value and only takes weight from the rest.
    pub sinks: Option<&'a [f32]>,
}

impl CachedHeads<'_> {
    /// For each token of `plan`, what its query heads gather from the cache, side by side.
    /// `qkv` has a row for each token, which starts with its queries. Its keys are stored already.
    pub fn attend(
        self,
        cpu: &Cpu,
        pages: &Pages,
        plan: &AttentionPlan,
        qkv: &[f32],
        scoring: Scoring,
    ) -> Vec<f32> {
        let (shape, row_len) = (self.shape, qkv.len() / plan.tokens.max(1));
        assert_eq!(plan.group * shape.kv_heads, shape.query_heads);
        assert_eq!(qkv.len(), plan.tokens * row_len);
        let job = |item: usize| {
            let (head, block) = (item / plan.blocks.len(), &plan.blocks[item % plan.blocks.len()]);
            let (group, count) = (plan.group, block.tokens.len() * plan.group);
            Job {
                isa: cpu.isa,
                heads: self,
                pages,
                qkv,
                row_len,
                scoring,
                head,
                block,
                group,
                count,
            }
        };
        let jobs = shape.kv_heads * plan.blocks.len();
        let fill = |out: &Scatter<f32>| {
            if plan.has_stretches() {
                return attend_in_stretches(cpu, &(0..jobs).map(job).collect::<Vec<_>>(), out);
            }
            cpu.pool.for_each(jobs, |item| {
                let job = job(item);
                job.with_workspace(|work, gathered| run(&job, work, gathered, out))
            })
        };
        // SAFETY: the jobs cover every token and head, and each writes all of its outputs.
        unsafe { filled_vec(plan.tokens * shape.query_heads * shape.head_dim, fill) }
    }
}

fn run(job: &Job, work: &mut Workspace, gathered: &mut [f32], out: &Scatter<f32>) {
    let stride = job.heads.shape.padded_dim();
    let mut totals: Vec<Mass> = (0..job.count).map(|query| work.no_mass(query)).collect();
    for (number, visit) in job.block.visits.iter().enumerate() {
        let values = job.weigh_page(number, work);
        dispatch!(job.isa, |simd| {
            for query in visit.queries.clone() {
                let (page, row) =
                    (&mut work.masses[query], &mut gathered[query * stride..][..stride]);
                page.scale = totals[query].add(simd, page, row);
            }
        });
        job.gather(values, work, gathered);
    }
    dispatch!(job.isa, |simd| {
        for (total, row) in totals.iter().enumerate().zip(gathered.chunks_mut(stride)) {
            // SAFETY: this query's output belongs to this job alone.
            unsafe { job.finish(simd, total, (0, row), out) };
        }
    })
}
