//! What Windows says of the machine, and what it is told.

use std::ptr::null_mut;

use windows_sys::Win32::System::SystemInformation::{
    GetSystemCpuSetInformation, GlobalMemoryStatusEx, MEMORYSTATUSEX, SYSTEM_CPU_SET_INFORMATION,
};
use windows_sys::Win32::System::Threading::{
    GetCurrentThread, SetThreadInformation, SetThreadSelectedCpuSets,
    THREAD_POWER_THROTTLING_CURRENT_VERSION, THREAD_POWER_THROTTLING_EXECUTION_SPEED,
    THREAD_POWER_THROTTLING_STATE, ThreadPowerThrottling,
};

use super::topology::{self, FastCores, WindowsCpu};

pub(super) fn fast_cores() -> FastCores {
    const MOST_CPUS: usize = 4096;
    const SIZE: usize = size_of::<SYSTEM_CPU_SET_INFORMATION>();
    let (mut records, mut bytes) = (vec![SYSTEM_CPU_SET_INFORMATION::default(); MOST_CPUS], 0);
    let room = (MOST_CPUS * SIZE) as u32;
    // SAFETY: the buffer is as long as it is said to be.
    unsafe { GetSystemCpuSetInformation(records.as_mut_ptr(), room, &mut bytes, null_mut(), 0) };
    // After a failure, or with records of a size to come, this takes none.
    let cpus = records.iter().take_while(|record| record.Size as usize == SIZE).map(|record| {
        // SAFETY: the union has one member, of plain numbers.
        let cpu = unsafe { record.Anonymous.CpuSet };
        let core = u32::from(cpu.Group) << 8 | u32::from(cpu.CoreIndex);
        WindowsCpu { id: cpu.Id, core, efficiency_class: cpu.EfficiencyClass }
    });
    topology::of_cpu_sets(&cpus.collect::<Vec<_>>())
}

/// Also opts out of the throttling that slows a program whose window is in the background.
pub(super) fn prepare_thread(cpus: &[u32]) {
    let unthrottled = THREAD_POWER_THROTTLING_STATE {
        Version: THREAD_POWER_THROTTLING_CURRENT_VERSION,
        ControlMask: THREAD_POWER_THROTTLING_EXECUTION_SPEED,
        StateMask: 0,
    };
    let (state, size) = ((&raw const unthrottled).cast(), size_of_val(&unthrottled) as u32);
    // SAFETY: both only read, as much as they are given.
    unsafe {
        SetThreadInformation(GetCurrentThread(), ThreadPowerThrottling, state, size);
        if !cpus.is_empty() {
            SetThreadSelectedCpuSets(GetCurrentThread(), cpus.as_ptr(), cpus.len() as u32);
        }
    }
}

pub(super) fn available_memory() -> Option<u64> {
    let length = size_of::<MEMORYSTATUSEX>() as u32;
    let mut status = MEMORYSTATUSEX { dwLength: length, ..MEMORYSTATUSEX::default() };
    // SAFETY: it writes one such record.
    let succeeded = unsafe { GlobalMemoryStatusEx(&mut status) } != 0;
    // The second is what this process can still commit, within its own limit and the system's.
    succeeded.then(|| status.ullAvailPhys.min(status.ullAvailPageFile))
}
