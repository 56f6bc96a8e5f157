//! What the layers of one step share: where its rows stand, the cache and the other ranks.

use std::borrow::Cow;

use candle_core::{DType, Device, Tensor};
use cpu_kernels::{
    AttentionPlan, CachedHeads, Cpu, DeltaRule, HeadShape, Pages, Place, Scan, Scoring, ShortConv,
};

use super::layout::Layout;
use super::ops::{Linear, map_rows, with_values};
use super::rope::Rope;
use crate::Result;
use crate::host::Ranks;
use crate::scheduler::{Batch, Preparation, Role};

/// A batch, flattened to one row per token.
pub(super) struct Context<'a> {
    pub cpu: &'a Cpu,
    pub ranks: &'a Ranks,
    pub tokens: Vec<usize>,
    pub places: Vec<Place<'a>>,
    /// The same among the window bundles.
    window_places: Vec<Place<'a>>,
    scans: Vec<Scan>,
    /// For each RoPE, the angles of every row.
    angles: Vec<Vec<f32>>,
    pages: &'a mut Pages,
    layout: &'a Layout,
    /// The rows whose logits are wanted.
    outputs: Vec<u32>,
    /// Whether layers give results for `outputs` alone.
    only_outputs: bool,
    /// By window and group, made on first use.
    plans: Vec<((Option<usize>, HeadShape), AttentionPlan)>,
}

impl<'a> Context<'a> {
    /// Readies the batch's pages, too.
    pub fn new(
        cpu: &'a Cpu,
        ranks: &'a Ranks,
        (pages, layout): (&'a mut Pages, &'a Layout),
        ropes: &[Rope],
        batch: &'a Batch,
    ) -> Self {
        let (mut tokens, mut places, mut outputs) = (Vec::new(), Vec::new(), Vec::new());
        let (mut window_places, mut scans) = (Vec::new(), Vec::new());
        for chunk in &batch.chunks {
            let first_row = tokens.len();
            let row_of = |position: usize| first_row + position - chunk.start;
            outputs.extend(chunk.outputs.clone().map(|position| row_of(position) as u32));
            for (&token, position) in chunk.tokens.iter().zip(chunk.start..) {
                tokens.push(token as usize);
                places.push(Place { pages: &chunk.pages, position });
                if !chunk.windows.is_empty() {
                    window_places.push(Place { pages: &chunk.windows, position });
                }
            }
            scans.extend(chunk.state.map(|state| Scan {
                rows: first_row..tokens.len(),
                state,
                is_new: chunk.start == 0,
                snapshots: chunk.snapshots.iter().map(|&(at, to)| (row_of(at), to)).collect(),
            }));
        }
        for preparation in &batch.preparations {
            match *preparation {
                Preparation::Bundle(role, ref all) => {
                    pages.bundle(all, role as u8, role != Role::State)
                }
                Preparation::Copy { from, to } => pages.copy(cpu, from, to),
            }
        }
        let written = places.iter().chain(&window_places).map(|place| place.page());
        pages.fault_in(cpu, written.chain(scans.iter().flat_map(Scan::bundles)));
        let positions = || places.iter().map(|place| place.position);
        let angles = ropes.iter().map(|rope| rope.angles(positions())).collect();
        Self {
            cpu,
            ranks,
            tokens,
            places,
            window_places,
            scans,
            angles,
            pages,
            layout,
            outputs,
            only_outputs: false,
            plans: Vec::new(),
        }
    }

    /// From here on, only the rows that give logits are wanted. There may be none.
    pub fn want_only_outputs(&mut self) {
        if self.outputs.len() < self.tokens.len() {
            self.only_outputs = true;
            self.plans.clear();
        }
    }

    /// The wanted rows of `x`, which has either every row or just those.
    pub fn wanted(&self, x: &Tensor) -> Result<Tensor> {
        if self.only_outputs { self.outputs_in(x) } else { Ok(x.clone()) }
    }

    /// The outputs' rows of `x`, which has either every row or just those.
    pub fn outputs_in(&self, x: &Tensor) -> Result<Tensor> {
        Ok(match self.outputs.len() {
            count if x.dim(0)? == count => x.clone(),
            0 => x.narrow(0, 0, 0)?,
            _ => x.index_select(&Tensor::new(self.outputs.as_slice(), &Device::Cpu)?, 0)?,
        })
    }

    /// A mixer's last layer, for the wanted rows of `x`.
    pub fn project_wanted(
        &self,
        out: &Linear,
        x: &Tensor,
        residual: Option<&Tensor>,
    ) -> Result<Tensor> {
        let x = self.wanted(x)?;
        match x.dim(0)? {
            0 => Ok(Tensor::zeros((0, out.outputs()), DType::F32, &Device::Cpu)?),
            _ => out.forward(self.cpu, None, &x, residual),
        }
    }

    /// One RoPE's angles for `rows` rows: all of them, or the wanted ones.
    pub fn angles(&self, rope: usize, rows: usize) -> Cow<'_, [f32]> {
        let (all, len) = (&self.angles[rope], self.angles[rope].len() / self.tokens.len());
        match rows == self.tokens.len() {
            true => Cow::Borrowed(all),
            false => self
                .outputs
                .iter()
                .flat_map(|&row| &all[row as usize * len..][..len])
                .copied()
                .collect(),
        }
    }

    /// Caches the keys and values of every row.
    pub fn store(
        &mut self,
        layer: usize,
        (shape, sizes): (HeadShape, &[f32]),
        qkv: &Tensor,
    ) -> Result<()> {
        let (role, areas) = &self.layout.areas[layer];
        let places = if *role == Role::Window { &self.window_places } else { &self.places };
        with_values(qkv, |qkv| {
            CachedHeads { shape, areas, sizes }.store(self.cpu, self.pages, places, qkv)
        })
    }

    /// Attention for the wanted rows, which `qkv` holds, over what `layer` has cached.
    pub fn attend(
        &mut self,
        layer: usize,
        (shape, sizes): (HeadShape, &[f32]),
        window: Option<usize>,
        scoring: Scoring,
        qkv: &Tensor,
    ) -> Result<Tensor> {
        let (role, areas) = &self.layout.areas[layer];
        let key = (window, shape);
        let known = self.plans.iter().position(|(planned, _)| *planned == key);
        let index = known.unwrap_or_else(|| {
            self.plans.push((key, self.plan(*role, key)));
            self.plans.len() - 1
        });
        let (heads, plan) = (CachedHeads { shape, areas, sizes }, &self.plans[index].1);
        map_rows(qkv, |qkv| heads.attend(self.cpu, self.pages, plan, qkv, scoring))
    }

    fn plan(&self, role: Role, (window, shape): (Option<usize>, HeadShape)) -> AttentionPlan {
        let places = if role == Role::Window { &self.window_places } else { &self.places };
        if !self.only_outputs {
            return AttentionPlan::new(places, shape, window, self.cpu.pool.threads());
        }
        let kept: Vec<Place> = self.outputs.iter().map(|&row| places[row as usize]).collect();
        AttentionPlan::new(&kept, shape, window, self.cpu.pool.threads())
    }

    /// Takes every row through a convolution, with the inputs that `layer` has cached.
    pub fn convolve(&mut self, layer: usize, kernel: &ShortConv, x: &Tensor) -> Result<Tensor> {
        let cached = (&mut *self.pages, &self.layout.areas[layer].1[..]);
        map_rows(x, |x| kernel.apply(self.cpu, cached, &self.window_places, x))
    }

    /// Takes each sequence's state in `layer` through its rows.
    pub fn scan(&mut self, layer: usize, rule: &DeltaRule, x: &Tensor) -> Result<Tensor> {
        let states = (&mut *self.pages, &self.layout.areas[layer].1[..]);
        map_rows(x, |x| rule.apply(self.cpu, states, &self.scans, x))
    }

    /// Adds up all ranks' `partial`, in rank order. A library's all-reduce picks its order by the
    /// size of the message, which would make a result depend on its batch.
    pub fn sum_over_ranks(&self, partial: Tensor) -> Result<Tensor> {
        let ranks = self.ranks.size();
        if ranks == 1 {
            return Ok(partial);
        }
        let (rows, width) = partial.dims2()?;
        let all = with_values(&partial, |values| self.ranks.gather(values))??;
        let all = Tensor::from_vec(all, (ranks, rows, width), &Device::Cpu)?;
        Ok((1..ranks).try_fold(all.get(0)?, |sum, rank| sum + all.get(rank)?)?)
    }
}
