//! Where the engine runs: this machine's cores and memory, and the other ranks.

mod cores;
mod machine;
mod ranks;

pub(crate) use cores::book_cores;
pub(crate) use machine::{available_memory, check_memory_for, isa, room_to_parse};
pub use machine::{default_threads, isa_name};
pub(crate) use ranks::Ranks;
