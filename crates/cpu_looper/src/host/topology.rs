//! Reading each system's description of a machine: its performance cores, and on macOS its memory.
//!
//! All of it compiles everywhere, so that any machine tests it on descriptions of the others.
#![cfg_attr(not(test), allow(dead_code))]

use std::collections::BTreeSet;

#[derive(Debug, PartialEq)]
pub(super) struct FastCores {
    /// Physical cores. Zero if the system does not say.
    pub count: usize,
    /// The system's numbers for their CPUs, if there are slow ones to keep off.
    pub cpus: Vec<u32>,
}

/// A hardware thread.
struct Cpu {
    id: u32,
    core: u32,
    is_fast: bool,
}

/// Where there are only slow CPUs, they are the fast ones.
fn fastest(mut cpus: Vec<Cpu>) -> FastCores {
    let is_mixed = cpus.iter().any(|cpu| cpu.is_fast != cpus[0].is_fast);
    cpus.retain(|cpu| cpu.is_fast || !is_mixed);
    let count = cpus.iter().map(|cpu| cpu.core).collect::<BTreeSet<_>>().len();
    FastCores { count, cpus: cpus.iter().filter(|_| is_mixed).map(|cpu| cpu.id).collect() }
}

/// Linux, from the files under `/sys/devices`.
pub(super) fn of_sysfs(
    allowed: impl Iterator<Item = u32>,
    read: impl Fn(&str) -> Option<String>,
) -> FastCores {
    let first_number = |cpu: u32, name: &str| -> Option<u32> {
        read(&format!("system/cpu/cpu{cpu}/{name}"))?.split([',', '-', '\n']).next()?.parse().ok()
    };
    // Intel's mixed chips list their performance cores. Arm's give each core a capacity, which
    // differs a little among cores of one kind.
    let listed = read("cpu_core/cpus");
    let capacities: Vec<_> = allowed.map(|id| (id, first_number(id, "cpu_capacity"))).collect();
    let most = capacities.iter().filter_map(|&(_, capacity)| capacity).max().unwrap_or(0);
    let cpus = capacities.into_iter().map(|(id, capacity)| Cpu {
        id,
        core: first_number(id, "topology/thread_siblings_list").unwrap_or(id),
        is_fast: match &listed {
            Some(list) => is_listed(id, list),
            None => capacity.is_none_or(|capacity| 4 * capacity >= 3 * most),
        },
    });
    fastest(cpus.collect())
}

/// In a list such as `0-3,8`.
fn is_listed(cpu: u32, list: &str) -> bool {
    list.trim().split(',').any(|range| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        first.parse().is_ok_and(|first: u32| first <= cpu)
            && last.parse().is_ok_and(|last: u32| cpu <= last)
    })
}

pub(super) struct WindowsCpu {
    pub id: u32,
    pub core: u32,
    /// Higher on faster cores.
    pub efficiency_class: u8,
}

pub(super) fn of_cpu_sets(cpus: &[WindowsCpu]) -> FastCores {
    let best = cpus.iter().map(|cpu| cpu.efficiency_class).max();
    let ranked = cpus.iter().map(|&WindowsCpu { id, core, efficiency_class }| Cpu {
        id,
        core,
        is_fast: Some(efficiency_class) == best,
    });
    fastest(ranked.collect())
}

/// macOS. Level 0 is the fastest, and some chips have a second level of performance cores.
pub(super) fn of_sysctl(read: impl Fn(&str) -> Option<String>) -> FastCores {
    let of_level = |level: usize, name: &str| read(&format!("hw.perflevel{level}.{name}"));
    let is_fast = |&level: &usize| {
        level == 0 || of_level(level, "name").is_some_and(|name| name != "Efficiency")
    };
    let counts = (0..).take_while(is_fast).map(|level| match of_level(level, "physicalcpu") {
        // Before macOS 12 there are no levels.
        None if level == 0 => read("hw.physicalcpu"),
        count => count,
    });
    let count = counts.filter_map(|count| count?.parse::<usize>().ok()).sum();
    FastCores { count, cpus: Vec::new() }
}

/// What macOS can give with no swapping or compressing: free pages, purgeable ones and cached files.
pub(super) const FREE_PAGES: &[&str] = &["free", "purgeable", "pageable_external"];
/// What programs are using, and macOS compresses at need.
pub(super) const COMPRESSIBLE_PAGES: &[&str] = &["pageable_internal"];

pub(super) fn bytes_of_sysctl(
    kinds: &[&str],
    read: impl Fn(&str) -> Option<String>,
) -> Option<u64> {
    let number = |name: &str| read(name)?.parse::<u64>().ok();
    let pages = kinds.iter().map(|kind| number(&format!("vm.page_{kind}_count")));
    Some(pages.sum::<Option<u64>>()? * number("hw.pagesize")?)
}

#[cfg(test)]
mod tests {
    //! The figures are from published listings. The two for Linux come from hwloc's recordings,
    //! which leave out `cpu_core`; that list, and Windows' ids, follow from the numbering of CPUs.

    use super::*;

    fn sysctl(listing: &str) -> impl Fn(&str) -> Option<String> {
        move |name| {
            let value =
                |line: &str| Some(line.trim().strip_prefix(name)?.strip_prefix(": ")?.into());
            listing.lines().find_map(value)
        }
    }

    fn cores(count: usize, cpus: impl IntoIterator<Item = u32>) -> FastCores {
        FastCores { count, cpus: cpus.into_iter().collect() }
    }

    /// The values of one file of each CPU.
    fn of_each_cpu(name: &str, values: &str, path: &str) -> Option<String> {
        let is_asked = |&(cpu, _): &(usize, _)| path == format!("system/cpu/cpu{cpu}/{name}");
        values.split(' ').enumerate().find(is_asked).map(|(_, value)| format!("{value}\n"))
    }

    #[test]
    fn a_core_i7_1370p_on_linux_uses_its_six_performance_cores_or_what_it_is_allowed() {
        let siblings =
            "0-1 0-1 2-3 2-3 4-5 4-5 6-7 6-7 8-9 8-9 10-11 10-11 12 13 14 15 16 17 18 19";
        let uniform = |path: &str| of_each_cpu("topology/thread_siblings_list", siblings, path);
        let mixed = |path: &str| match path {
            "cpu_core/cpus" => Some("0-11\n".into()),
            _ => uniform(path),
        };
        assert_eq!(of_sysfs(0..20, mixed), cores(6, 0..12));
        assert_eq!(of_sysfs(9..14, mixed), cores(2, 9..12));
        assert_eq!(of_sysfs(12..20, mixed), cores(8, []));
        assert_eq!(of_sysfs(0..20, uniform), cores(14, []));
        assert_eq!(of_sysfs(0..4, |_| None), cores(4, []));
    }

    #[test]
    fn a_gb10_on_linux_uses_its_ten_large_cores_though_their_capacities_differ() {
        let capacities =
            "718 718 718 718 718 997 997 997 997 997 731 731 731 731 731 1017 1017 1017 1017 1024";
        let read = |path: &str| of_each_cpu("cpu_capacity", capacities, path);
        assert_eq!(of_sysfs(0..20, read), cores(10, (5..10).chain(15..20)));
    }

    #[test]
    fn a_core_i5_14600k_on_windows_uses_its_six_performance_cores() {
        let cpu = |at: u32| {
            let (core, efficiency_class) = if at < 12 { (at / 2 * 2, 1) } else { (at, 0) };
            WindowsCpu { id: 256 + at, core, efficiency_class }
        };
        let all: Vec<_> = (0..20).map(cpu).collect();
        assert_eq!(of_cpu_sets(&all), cores(6, 256..268));
        assert_eq!(of_cpu_sets(&all[..12]), cores(6, []));
        assert_eq!(of_cpu_sets(&[]), cores(0, []));
    }

    #[test]
    fn a_mac_uses_every_core_but_those_for_efficiency() {
        let m1_on_macos_11 = "hw.physicalcpu: 8";
        let m1_pro_on_macos_12 = "hw.physicalcpu: 10
            hw.perflevel0.physicalcpu: 8
            hw.perflevel1.physicalcpu: 2";
        let m4_pro = "hw.perflevel0.name: Performance
            hw.perflevel0.physicalcpu: 8
            hw.perflevel1.name: Efficiency
            hw.perflevel1.physicalcpu: 4";
        let m5_pro = "hw.perflevel0.name: Super
            hw.perflevel0.physicalcpu: 5
            hw.perflevel1.name: Performance
            hw.perflevel1.physicalcpu: 10";
        let counts = [m1_on_macos_11, m1_pro_on_macos_12, m4_pro, m5_pro, ""]
            .map(|listing| of_sysctl(sysctl(listing)).count);
        assert_eq!(counts, [8, 8, 8, 15, 0]);
    }

    #[test]
    fn a_swapping_mac_has_little_memory_to_give() {
        let listing = "hw.pagesize: 16384
            vm.page_free_count: 906
            vm.page_speculative_count: 10976
            vm.page_purgeable_count: 661
            vm.page_pageable_external_count: 88829";
        assert_eq!(bytes_of_sysctl(FREE_PAGES, sysctl(listing)), Some(1_481_048_064));
        assert_eq!(bytes_of_sysctl(FREE_PAGES, sysctl("hw.pagesize: 16384")), None);
        let another = "hw.pagesize: 16384\nvm.page_pageable_internal_count: 327680";
        assert_eq!(bytes_of_sysctl(COMPRESSIBLE_PAGES, sysctl(another)), Some(5 << 30));
    }
}
