//! What this process may use: instruction set, cores and memory.

use cpu_kernels::{Isa, Pool};

use super::system;
use crate::{Error, Result};

const ISA_VARIABLE: &str = "SCAFFOLD_CPU_ISA";

pub(crate) fn isa() -> Result<Isa> {
    let available = Isa::available();
    let wanted = std::env::var(ISA_VARIABLE).unwrap_or_default();
    let found = available.iter().find(|isa| wanted.is_empty() || isa.name() == wanted);
    found.copied().ok_or_else(|| {
        let names = available.iter().map(|isa| isa.name()).collect::<Vec<_>>().join(", ");
        Error::Request(format!("{ISA_VARIABLE} is {wanted:?}, but this CPU runs only: {names}"))
    })
}

/// The instruction set that engines use: the fastest here, unless `SCAFFOLD_CPU_ISA` names another.
pub fn isa_name() -> Result<&'static str> {
    Ok(isa()?.name())
}

/// The performance cores that this process may use, within its CPU quota.
pub fn default_threads() -> usize {
    let allowed = std::thread::available_parallelism().map_or(1, usize::from);
    match system::fast_cores().count {
        0 => allowed,
        count => count.min(allowed),
    }
}

/// By default the threads keep off slow cores, since each job of a step waits for its last thread.
/// Whoever gives a number may want those too, or may be sharing the machine among processes.
pub(crate) fn start_pool(threads: Option<usize>) -> Result<Pool> {
    let cpus = if threads.is_none() { system::fast_cores().cpus } else { Vec::new() };
    Pool::prepared_by(threads.unwrap_or_else(default_threads), move || {
        system::prepare_thread(&cpus)
    })
    .map_err(|error| Error::Load(format!("cannot start threads: {error}")))
}

/// The bytes that this process can still take, under its container's limit and its own.
pub(crate) fn available_memory() -> usize {
    system::available_memory().and_then(|bytes| bytes.try_into().ok()).unwrap_or(usize::MAX)
}

/// The same for weights, which a user cannot do without. A Mac keeps little free, and makes room.
pub(crate) fn memory_for_weights() -> usize {
    #[cfg(target_os = "macos")]
    return available_memory().saturating_add(system::compressible_memory() as usize);
    #[cfg(not(target_os = "macos"))]
    available_memory()
}

/// Checks that `bytes` could be allocated, because a failed allocation ends the process. The error
/// reads on from the name of whatever needs them.
pub(crate) fn check_memory_for(bytes: usize) -> Result<(), String> {
    // Asking the system costs more than a small allocation does.
    const ALWAYS_THERE: usize = 32 << 20;
    if bytes < ALWAYS_THERE || bytes < available_memory() {
        return Ok(());
    }
    Err(format!("would need {} MiB, which is more memory than is available", bytes >> 20))
}

/// [`check_memory_for`] what a parser builds from `bytes` of text that hold `values` values.
pub(crate) fn room_to_parse(bytes: usize, values: usize) -> Result<()> {
    // The most seen, which is for a token in all of a tokenizer's tables.
    const VALUE_BYTES: usize = 300;
    check_memory_for(4 * bytes + values * VALUE_BYTES)
        .map_err(|lack| Error::Load(format!("parsing it {lack}")))
}
