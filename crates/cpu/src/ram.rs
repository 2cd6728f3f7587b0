//! How much memory the process can still take.

use std::path::Path;

/// What Linux has available, within the limits of the process's cgroups. `None` elsewhere.
pub fn available_memory() -> Option<usize> {
    available(|path| std::fs::read_to_string(path).ok())
}

fn available(read: impl Fn(&Path) -> Option<String>) -> Option<usize> {
    let number = |path: &Path, label: &str| -> Option<usize> {
        read(path)?.lines().find_map(|line| line.strip_prefix(label)?.split_whitespace().next()?.parse().ok())
    };
    let system = number("/proc/meminfo".as_ref(), "MemAvailable:")?.saturating_mul(1024);
    let groups = read("/proc/self/cgroup".as_ref()).unwrap_or_default();
    // Versions 2 and 1. Cached files are not counted as used, since they give way.
    let versions = [
        ("0::/", "/sys/fs/cgroup", "memory.max", "anon "),
        (":memory:/", "/sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss "),
    ];
    let mut least = system;
    for (marker, root, limit, used) in versions {
        let own = groups.lines().find_map(|line| line.split_once(marker)).map_or("", |(_, own)| own);
        for group in Path::new(own).ancestors().map(|group| Path::new(root).join(group)) {
            let used = number(&group.join("memory.stat"), used).unwrap_or(0);
            least =
                number(&group.join(limit), "").map_or(least, |limit| least.min(limit.saturating_sub(used)));
        }
    }
    Some(least)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tightest_of_the_system_and_the_cgroups_counts() {
        let with_limit = |limit: &str| {
            available(|path| match path.to_str()? {
                "/proc/meminfo" => Some("MemTotal: 99 kB\nMemAvailable:   10 kB\n".into()),
                "/proc/self/cgroup" => Some("0::/outer/inner\n".into()),
                "/sys/fs/cgroup/outer/inner/memory.max" => Some("max\n".into()),
                "/sys/fs/cgroup/outer/memory.max" => Some(limit.into()),
                "/sys/fs/cgroup/outer/memory.stat" => Some("anon 1000\nfile 3000\n".into()),
                _ => None,
            })
        };
        assert_eq!(["5000", "max"].map(with_limit), [Some(4000), Some(10240)]);
        assert_eq!(available(|_| None), None);
    }
}
