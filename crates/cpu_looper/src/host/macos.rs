//! What macOS says of the machine, and what it is told.

use sysctl::{Ctl, Sysctl};

use super::topology::{self, FastCores};

pub(super) fn fast_cores() -> FastCores {
    topology::of_sysctl(sysctl)
}

/// macOS places a thread by its quality of service alone. This one is for work that a user awaits.
pub(super) fn prepare_thread(_cpus: &[u32]) {
    // SAFETY: it takes no pointers, and changes only the calling thread.
    unsafe { libc::pthread_set_qos_class_self_np(libc::qos_class_t::QOS_CLASS_USER_INITIATED, 0) };
}

pub(super) fn available_memory() -> Option<u64> {
    topology::bytes_of_sysctl(topology::FREE_PAGES, sysctl)
}

pub(super) fn compressible_memory() -> u64 {
    topology::bytes_of_sysctl(topology::COMPRESSIBLE_PAGES, sysctl).unwrap_or(0)
}

fn sysctl(name: &str) -> Option<String> {
    Ctl::new(name).and_then(|entry| entry.value_string()).ok()
}
