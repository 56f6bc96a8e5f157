//! Linear layers.
//!
//! A matrix is packed into *panels* of two vectors' worth of outputs, each laid out in the order
//! in which a tile reads it. A product streams every panel past all the rows of the batch once.

mod balance;
mod coded_row;
mod float_tile;
mod grouped;
mod inputs;
mod int_tile;
mod layout;
mod pack;
mod part;
pub mod probe;
mod product;
mod table;
mod tiling;
mod unpack;

use balance::Balance;
pub use balance::to_divisors;
pub use coded_row::CodedRow;
pub use grouped::{GroupedProduct, Routes};
use layout::Layout;
pub use layout::{CodeFormat, FloatType};
pub use pack::Precision;
pub use product::Product;
pub use table::Table;

use crate::Isa;
use crate::memory::Buffer;

/// The weights of a linear layer or an embedding table, packed for one instruction set.
pub struct Matrix {
    isa: Isa,
    layout: Layout,
    outputs: usize,
    inputs: usize,
    /// Outputs per panel.
    width: usize,
    panel_bytes: usize,
    panels: Buffer,
    /// Only rotated codes have one.
    balance: Option<Balance>,
}

impl Matrix {
    pub fn outputs(&self) -> usize {
        self.outputs
    }

    pub fn inputs(&self) -> usize {
        self.inputs
    }

    #[inline]
    fn panel(&self, index: usize) -> &[u8] {
        &self.panels[index * self.panel_bytes..][..self.panel_bytes]
    }
}
