//! Where the engine runs: this machine's cores and memory, and the other ranks.

mod cores;
mod machine;
mod ranks;
#[cfg_attr(target_os = "linux", path = "linux.rs")]
#[cfg_attr(target_os = "macos", path = "macos.rs")]
#[cfg_attr(windows, path = "windows.rs")]
mod system;
mod topology;

pub(crate) use cores::book_cores;
pub(crate) use machine::{
    available_memory, check_memory_for, isa, memory_for_weights, room_to_parse, start_pool,
};
pub use machine::{default_threads, isa_name};
pub(crate) use ranks::Ranks;
