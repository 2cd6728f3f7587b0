//! Spreading memory over a Linux machine's NUMA nodes.
//!
//! By default a page lies on the node of the thread that first touches it. Any thread may later read any weight, so no
//! node is the right one, and a lopsided share would leave the other nodes' memory channels idle.

#![expect(unsafe_code, reason = "libc has no wrappers for the system calls that place a mapping")]

use std::sync::LazyLock;

use libc::{c_int, c_ulong};

use crate::cores::{allowed_cpus, cpu_list};

/// One bit for each of the most nodes that Linux can have.
type NodeMask = [c_ulong; 1024 / c_ulong::BITS as usize];

/// Has the untouched pages of a range dealt out in turn to the nodes that this process runs on. It does nothing if that
/// is one node, or if the process was given a policy of its own, as by `numactl`.
pub fn interleave(start: *mut u8, bytes: usize) {
    static NODES: LazyLock<Vec<usize>> =
        LazyLock::new(|| nodes_in_use(|path| std::fs::read_to_string(path).ok()).unwrap_or_default());
    if NODES.len() > 1 && has_default_policy() {
        // A container may forbid this, which costs only speed.
        interleave_over(&NODES, start, bytes);
    }
}

fn nodes_in_use(read: impl Fn(&str) -> Option<String>) -> Option<Vec<usize>> {
    let allowed = allowed_cpus(&read)?;
    let cpus_of = |node: usize| cpu_list(&read(&format!("/sys/devices/system/node/node{node}/cpulist"))?);
    let nodes = cpu_list(&read("/sys/devices/system/node/has_memory")?)?;
    Some(
        nodes
            .into_iter()
            .filter(|&node| cpus_of(node).is_some_and(|cpus| !cpus.is_disjoint(&allowed)))
            .collect(),
    )
}

fn has_default_policy() -> bool {
    let mut mode: c_int = 0;
    // SAFETY: it writes one `c_int`, and is given no other memory.
    let status =
        unsafe { libc::syscall(libc::SYS_get_mempolicy, &raw mut mode, 0usize, 0usize, 0usize, 0usize) };
    status == 0 && mode == libc::MPOL_DEFAULT
}

/// Returns whether the system agreed.
fn interleave_over(nodes: &[usize], start: *mut u8, bytes: usize) -> bool {
    const WORD_BITS: usize = c_ulong::BITS as usize;
    let mut mask = NodeMask::default();
    nodes.iter().for_each(|node| mask[node / WORD_BITS] |= 1 << (node % WORD_BITS));
    // Linux reads one bit fewer than it is told.
    let bits = mask.len() * WORD_BITS + 1;
    // SAFETY: it reads only `mask`. It changes where pages will lie, and not what any address holds.
    unsafe {
        libc::syscall(
            libc::SYS_mbind,
            start,
            bytes,
            libc::MPOL_INTERLEAVE as usize,
            mask.as_ptr(),
            bits,
            0usize,
        ) == 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Pages;

    #[test]
    fn only_nodes_with_memory_and_an_allowed_core_are_used() {
        let nodes = |allowed: &str| {
            nodes_in_use(|path| match path.strip_prefix("/sys/devices/system/node/") {
                Some("has_memory") => Some("0-1,3\n".into()),
                Some("node0/cpulist") => Some("0-7,24-31\n".into()),
                Some("node1/cpulist") => Some("8-15\n".into()),
                Some("node2/cpulist") => Some("16-23\n".into()),
                // An expansion card has memory and no cores.
                Some(_) => Some("\n".into()),
                None => Some(format!("Cpus_allowed_list:\t{allowed}\n")),
            })
        };
        assert_eq!(nodes("0-31"), Some(vec![0, 1]));
        assert_eq!(nodes("9,16-23"), Some(vec![1]));
    }

    #[test]
    fn linux_records_the_policy() {
        // Containers, emulators and kernels without NUMA refuse these calls.
        if !has_default_policy() {
            return;
        }
        let nodes = nodes_in_use(|path| std::fs::read_to_string(path).ok()).unwrap();
        let pages = Pages::new(1 << 20).unwrap();
        assert!(interleave_over(&nodes, pages.start(), 1 << 20));
        let maps = std::fs::read_to_string("/proc/self/numa_maps").unwrap();
        assert!(maps.contains(&format!("{:x} interleave:", pages.start().addr())), "{maps}");
    }
}
