//! The arithmetic of a transformer: slices in, slices out.
//!
//! Every kernel keeps one promise: **a row's result depends on that row alone**, bit for bit,
//! whatever the other rows, the tiling and the thread count. No sum is split among threads or
//! reordered by the size of the batch.
//!
//! Kernels are written once, over a small set of vector operations, and compiled for each
//! instruction set. An [`Isa`] picks among them at run time.

// A tile indexes several arrays of registers by one counter; iterators would hide that.
#![allow(clippy::needless_range_loop)]

mod attention;
mod delta_net;
mod isa;
mod linear;
mod logits;
mod mapping;
mod memory;
mod narrow;
mod pages;
mod pool;
mod quantize;
mod rows;
mod short_conv;
mod simd;
mod tile;

pub use attention::{
    AttentionPlan, CachedHeads, EntryType, HeadShape, PAGE_TOKENS, Place, Scoring,
};
pub use delta_net::{DeltaRule, DeltaShape, Scan};
pub use isa::Isa;
#[doc(hidden)]
pub use linear::probe;
pub use linear::{
    CodeFormat, CodedRow, FloatType, GroupedProduct, Matrix, Precision, Product, Routes, Table,
    to_divisors,
};
pub use logits::{all_finite, log_sum_exp, max_logit, scaled_exp};
pub use memory::Arena;
pub use pages::{Area, Pages};
pub use pool::Pool;
pub use rows::{Activation, HeadRotation, Norm, RowOp};
pub use short_conv::ShortConv;

/// Where kernels run: an instruction set and a pool of threads.
pub struct Cpu {
    pub isa: Isa,
    pub pool: Pool,
}
