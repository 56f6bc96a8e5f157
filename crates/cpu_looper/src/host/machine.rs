//! What this process may use: instruction set, cores and memory.

use cpu_kernels::Isa;
use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};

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

/// The least of the CPU quota, the affinity mask and the physical cores.
pub fn default_threads() -> usize {
    std::thread::available_parallelism()
        .map_or(1, |allowed| allowed.get().min(num_cpus::get_physical()))
}

/// The bytes that this process can still take, under its container's limit and its own.
pub(crate) fn available_memory() -> usize {
    let mut system = System::new();
    system.refresh_memory();
    let process = sysinfo::get_current_pid().ok().and_then(|pid| {
        let memory = ProcessRefreshKind::nothing().with_memory();
        system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), false, memory);
        system.process(pid).map(|process| (process.cgroup_limits(), process.virtual_memory()))
    });
    let (own_group, address_space) = process.unwrap_or_default();
    // Systemd and Slurm limit a process's own group, and Docker the root that it shows. A group's
    // "free" counts the page cache as used, the model file included.
    let groups = [own_group, system.cgroup_limits()].into_iter().flatten();
    let container = groups.map(|limit| limit.total_memory.saturating_sub(limit.rss)).min();
    let host = Some(system.available_memory()).filter(|&bytes| bytes > 0);
    let own = address_space_limit().map(|limit| limit.saturating_sub(address_space));
    let least = [host, container, own].into_iter().flatten().min();
    least.and_then(|bytes| bytes.try_into().ok()).unwrap_or(usize::MAX)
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

fn address_space_limit() -> Option<u64> {
    #[cfg(unix)]
    return rustix::process::getrlimit(rustix::process::Resource::As).current;
    #[cfg(not(unix))]
    None
}
