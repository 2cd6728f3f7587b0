//! How many threads are worth running.

use std::collections::BTreeSet;

/// One thread for each physical performance core that this process may use, within its cgroup's
/// quota. A core's second thread shares its multipliers, and efficiency cores make the others wait.
pub fn default_threads() -> usize {
    // `available_parallelism` honours the affinity mask and the cgroup quota.
    let allowed = std::thread::available_parallelism().map_or(1, usize::from);
    performance_cores().map_or(allowed, |cores| cores.clamp(1, allowed))
}

fn performance_cores() -> Option<usize> {
    #[cfg(target_os = "macos")]
    if let Some(cores) = apple_cores(|key| {
        <sysctl::Ctl as sysctl::Sysctl>::new(key).and_then(|key| sysctl::Sysctl::value_string(&key)).ok()
    }) {
        return Some(cores);
    }
    linux_cores(|path| std::fs::read_to_string(path).ok()).or_else(sysinfo::System::physical_core_count)
}

/// Apple Silicon sorts its cores into levels, fastest first. The M5 Pro and Max have "Super" and then "Performance"
/// cores, and the others end with "Efficiency" cores. `None` on an Intel Mac.
#[cfg(any(target_os = "macos", test))]
fn apple_cores(read: impl Fn(&str) -> Option<String>) -> Option<usize> {
    let about = |level: usize, key: &str| read(&format!("hw.perflevel{level}.{key}"));
    let is_fast =
        |&level: &usize| level == 0 || about(level, "name").is_some_and(|name| name != "Efficiency");
    (0..).take_while(is_fast).map(|level| about(level, "physicalcpu")?.parse::<usize>().ok()).sum()
}

/// The logical processors that this process may run on.
pub(crate) fn allowed_cpus(read: impl Fn(&str) -> Option<String>) -> Option<BTreeSet<usize>> {
    cpu_list(read("/proc/self/status")?.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:"))?)
}

fn linux_cores(read: impl Fn(&str) -> Option<String>) -> Option<usize> {
    let mut cpus = allowed_cpus(&read)?;
    // Only Intel's hybrid processors have this file.
    let fast = read("/sys/devices/cpu_core/cpus").and_then(|list| cpu_list(&list));
    if let Some(fast) = fast.filter(|fast| !fast.is_disjoint(&cpus)) {
        cpus = &cpus & &fast;
    }
    // Arm processors have up to three sizes of core. All but the smallest are used.
    let about = |cpu: usize, file: &str| read(&format!("/sys/devices/system/cpu/cpu{cpu}/{file}"));
    let capacity =
        |&cpu: &usize| about(cpu, "cpu_capacity").and_then(|text| text.trim().parse().ok()).unwrap_or(0u32);
    let greatest = cpus.iter().map(capacity).max()?;
    cpus.retain(|cpu| capacity(cpu) >= greatest / 2);
    let siblings = |cpu| about(cpu, "topology/thread_siblings_list");
    let cores: BTreeSet<String> = cpus.into_iter().filter_map(siblings).collect();
    (!cores.is_empty()).then_some(cores.len())
}

/// Parses a list such as `0-3,8`.
pub(crate) fn cpu_list(list: &str) -> Option<BTreeSet<usize>> {
    let mut cpus = BTreeSet::new();
    for part in list.trim().split(',') {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        cpus.extend(first.parse::<usize>().ok()?..=last.parse().ok()?);
    }
    Some(cpus)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Four performance cores with two threads each, then eight efficiency cores.
    fn hybrid_cores(allowed: &str) -> Option<usize> {
        linux_cores(|path| match path {
            "/proc/self/status" => Some(format!("Name:\tshohin\nCpus_allowed_list:\t{allowed}\n")),
            "/sys/devices/cpu_core/cpus" => Some("0-7\n".into()),
            _ if path.ends_with("cpu_capacity") => None,
            _ => {
                let cpu: usize =
                    path.strip_prefix("/sys/devices/system/cpu/cpu")?.split('/').next()?.parse().ok()?;
                Some(if cpu < 8 { format!("{}-{}\n", cpu & !1, cpu | 1) } else { format!("{cpu}\n") })
            }
        })
    }

    #[test]
    fn counts_the_physical_performance_cores_that_are_allowed() {
        assert_eq!(hybrid_cores("0-15"), Some(4));
        assert_eq!(hybrid_cores("0,1,4,9-12"), Some(2));
        assert_eq!(hybrid_cores("10-12"), Some(3));
        assert_eq!(linux_cores(|_| None), None);
    }

    #[test]
    fn counts_every_level_of_apple_cores_but_the_efficiency_cores() {
        let cores = |levels: &[(&str, usize)]| {
            apple_cores(|key| {
                let (level, key) = key.strip_prefix("hw.perflevel")?.split_once('.')?;
                let (name, cores) = levels.get(level.parse::<usize>().ok()?)?;
                Some(if key == "name" { name.to_string() } else { cores.to_string() })
            })
        };
        assert_eq!(cores(&[("Performance", 8), ("Efficiency", 2)]), Some(8));
        assert_eq!(cores(&[("Super", 4), ("Efficiency", 6)]), Some(4));
        assert_eq!(cores(&[("Super", 6), ("Performance", 12)]), Some(18));
        assert_eq!(cores(&[]), None);
    }

    #[test]
    fn leaves_out_the_little_cores_of_a_phone() {
        let cores = linux_cores(|path| match path.strip_prefix("/sys/devices/system/cpu/cpu") {
            Some(rest) if rest.ends_with("cpu_capacity") => Some(
                ["280", "280", "280", "855", "855", "855", "855", "1024"][rest[..1].parse::<usize>().ok()?]
                    .into(),
            ),
            Some(rest) => Some(rest[..1].into()),
            None => (path == "/proc/self/status").then(|| "Cpus_allowed_list:\t0-7".into()),
        });
        assert_eq!(cores, Some(5));
    }
}
