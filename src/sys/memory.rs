//! The memory and address space available to this process.

use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};

use super::process::read_status_field;
use super::topology::parse_range_list;
use super::{parse_table_entry, read_text};

/// The machine's RAM in bytes.
pub fn read_total_bytes() -> usize {
    nix::sys::sysinfo::sysinfo().map_or(64 << 30, |info| info.ram_total() as usize)
}

/// The bytes that this process can allocate without swapping, if /proc reports them.
pub fn read_available_bytes() -> Option<u64> {
    let on_machine = parse_table_entry(&read_text("/proc/meminfo")?, "MemAvailable:")? << 10;
    Some(read_available_on_allowed_nodes().map_or(on_machine, |on_nodes| on_nodes.min(on_machine)))
}

/// The bytes available on the NUMA nodes of `cpuset.mems`, if that excludes any node with memory.
fn read_available_on_allowed_nodes() -> Option<u64> {
    let all_nodes = parse_range_list(&read_text("/sys/devices/system/node/has_memory")?)?;
    if all_nodes.len() == 1 {
        return None;
    }
    let allowed_nodes = parse_range_list(&read_status_field("Mems_allowed_list:")?)?;
    if all_nodes.iter().all(|node| allowed_nodes.contains(node)) {
        return None;
    }
    all_nodes.into_iter().filter(|node| allowed_nodes.contains(node)).map(read_available_on_node).sum()
}

/// An estimate like `MemAvailable`, which the kernel does not give for a single node.
fn read_available_on_node(node: usize) -> Option<u64> {
    let table = read_text(format!("/sys/devices/system/node/node{node}/meminfo"))?
        .replace(&format!("Node {node} "), "");
    let reclaimable =
        ["Active(file):", "Inactive(file):", "SReclaimable:"].map(|key| parse_table_entry(&table, key));
    let unused = parse_table_entry(&table, "MemFree:")? + reclaimable.into_iter().flatten().sum::<u64>();
    // Approximates the watermarks, below which the kernel keeps free pages for itself.
    let reserved = parse_table_entry(&table, "MemTotal:")? / 256;
    Some(unused.saturating_sub(reserved) << 10)
}

/// The address space that `ulimit -v` still allows, if it is set.
pub fn read_available_address_space() -> Option<usize> {
    let limit = read_soft_limit(Resource::RLIMIT_AS)?;
    let used = read_text("/proc/self/status").and_then(|status| parse_table_entry(&status, "VmSize:"));
    Some(limit.saturating_sub((used.unwrap_or(0) << 10) as usize))
}

/// `ulimit -f` in bytes, if it is set. A longer file would raise SIGXFSZ.
pub fn read_file_size_limit() -> Option<usize> {
    read_soft_limit(Resource::RLIMIT_FSIZE)
}

fn read_soft_limit(resource: Resource) -> Option<usize> {
    let (soft, _) = getrlimit(resource).ok()?;
    (soft != RLIM_INFINITY).then_some(soft as usize)
}
