//! What Linux says of the machine, and what it is told.

use std::fs;

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};

use super::topology::{self, FastCores};

pub(super) fn fast_cores() -> FastCores {
    let mask = sched_getaffinity(None).unwrap_or_default();
    let allowed = (0..CpuSet::MAX_CPU as u32).filter(|&cpu| mask.is_set(cpu as usize));
    topology::of_sysfs(allowed, |path| fs::read_to_string(format!("/sys/devices/{path}")).ok())
}

pub(super) fn prepare_thread(cpus: &[u32]) {
    if !cpus.is_empty() {
        let mut mask = CpuSet::new();
        cpus.iter().for_each(|&cpu| mask.set(cpu as usize));
        let _ = sched_setaffinity(None, &mask);
    }
}

pub(super) fn available_memory() -> Option<u64> {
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
    let limit = rustix::process::getrlimit(rustix::process::Resource::As).current;
    let own = limit.map(|limit| limit.saturating_sub(address_space));
    [host, container, own].into_iter().flatten().min()
}

#[cfg(test)]
mod tests {
    use cpu_kernels::Pool;

    use super::*;

    #[test]
    fn prepared_threads_keep_to_their_cpus_and_the_rest_do_not() {
        let mask = || sched_getaffinity(None).unwrap();
        let (before, (sender, masks)) = (mask(), std::sync::mpsc::channel());
        let first = (0..).find(|&cpu| before.is_set(cpu)).unwrap();
        drop(Pool::prepared_by(3, move || {
            prepare_thread(&[first as u32]);
            sender.send((mask().count(), mask().is_set(first))).unwrap();
        }));
        assert_eq!(masks.iter().collect::<Vec<_>>(), [(1, true); 2]);
        assert_eq!(mask().count(), before.count());
    }
}
