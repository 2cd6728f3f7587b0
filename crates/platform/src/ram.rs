//! How much memory the process can still take.

use std::path::Path;

use sysinfo::{MemoryRefreshKind, ProcessRefreshKind, ProcessesToUpdate, System};

/// The bytes of available memory, within the limits of the process's cgroups. `None` if the system does not say.
pub fn available_memory() -> Option<usize> {
    let mut system = System::new();
    system.refresh_memory_specifics(MemoryRefreshKind::nothing().with_ram());
    // On macOS, the "available" figure includes memory that programs are using.
    let bytes = if cfg!(target_os = "macos") {
        available_on_macos(
            system.total_memory(),
            system.used_memory(),
            resident_bytes(&mut system).unwrap_or(0),
        )
    } else {
        system.available_memory()
    };
    let bytes = usize::try_from(bytes).ok().filter(|&bytes| bytes > 0)?;
    Some(within_cgroups(bytes, |path| std::fs::read_to_string(path).ok()))
}

/// macOS keeps its memory nearly full, and compresses or swaps what other programs hold when more is wanted. So this
/// process may count on two thirds of it, as Metal does, however busy the moment.
fn available_on_macos(total: u64, used: u64, own: u64) -> u64 {
    total.saturating_sub(used).max((total / 3 * 2).saturating_sub(own))
}

fn resident_bytes(system: &mut System) -> Option<u64> {
    let own = sysinfo::get_current_pid().ok()?;
    let memory = ProcessRefreshKind::nothing().with_memory();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[own]), false, memory);
    Some(system.process(own)?.memory())
}

fn within_cgroups(mut least: usize, read: impl Fn(&Path) -> Option<String>) -> usize {
    let number = |path: &Path, label: &str| -> Option<usize> {
        read(path)?.lines().find_map(|line| line.strip_prefix(label)?.split_whitespace().next()?.parse().ok())
    };
    let groups = read("/proc/self/cgroup".as_ref()).unwrap_or_default();
    // The files of cgroup versions 2 and 1. The page cache does not count as used, since it can be reclaimed.
    let versions = [
        ("0::/", "/sys/fs/cgroup", "memory.max", "anon "),
        (":memory:/", "/sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss "),
    ];
    for (marker, root, limit, used) in versions {
        let own = groups.lines().find_map(|line| line.split_once(marker)).map_or("", |(_, own)| own);
        for group in Path::new(own).ancestors().map(|group| Path::new(root).join(group)) {
            let used = number(&group.join("memory.stat"), used).unwrap_or(0);
            least =
                number(&group.join(limit), "").map_or(least, |limit| least.min(limit.saturating_sub(used)));
        }
    }
    least
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_busy_mac_still_has_two_thirds_of_its_memory_less_what_this_process_holds() {
        assert_eq!([8, 23].map(|used| available_on_macos(24, used, 6)), [16, 10]);
        assert!(resident_bytes(&mut System::new()) > Some(0));
    }

    #[test]
    fn the_tightest_of_the_system_and_the_cgroups_counts() {
        let with_limit = |limit: &str| {
            within_cgroups(10240, |path| match path.to_str()? {
                "/proc/self/cgroup" => Some("0::/outer/inner\n".into()),
                "/sys/fs/cgroup/outer/inner/memory.max" => Some("max\n".into()),
                "/sys/fs/cgroup/outer/memory.max" => Some(limit.into()),
                "/sys/fs/cgroup/outer/memory.stat" => Some("anon 1000\nfile 3000\n".into()),
                _ => None,
            })
        };
        assert_eq!(["5000", "max"].map(with_limit), [4000, 10240]);
        assert_eq!(within_cgroups(7, |_| None), 7);
    }
}
