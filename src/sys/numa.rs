//! NUMA memory policies.

use std::ffi::{c_int, c_ulong};
use std::ptr::null_mut;

use nix::errno::Errno;

use super::read_text;
use super::topology::{Place, get_affinity, parse_range_list};

const MPOL_DEFAULT: c_int = 0;
const MPOL_PREFERRED: c_int = 1;
/// The kernel's largest `MAX_NUMNODES`.
const MAX_NODES: usize = 1024;
const WORD_BITS: usize = c_ulong::BITS as usize;

/// The node that contains all CPUs of this thread. `None` on a machine with one node, and unless the thread
/// is known to have the default memory policy.
pub fn detect_preferred_node() -> Option<u32> {
    let nodes = parse_range_list(&read_text("/sys/devices/system/node/has_memory")?)?;
    if nodes.len() < 2 || read_policy_mode(None) != Ok(MPOL_DEFAULT) {
        return None;
    }
    Some(Place::from_cpus(&get_affinity()).node).filter(|&node| nodes.contains(&(node as usize)))
}

/// The mode of the policy at `address`, or else of this thread's policy.
pub fn read_policy_mode(address: Option<*mut u8>) -> nix::Result<c_int> {
    const MPOL_F_ADDR: c_ulong = 2;
    let (address, flags) = address.map_or((null_mut(), 0), |address| (address, MPOL_F_ADDR));
    let (mut mode, mask) = (MPOL_DEFAULT, null_mut::<c_ulong>());
    // SAFETY: the kernel writes only `mode`, since the mask is null, and does not dereference `address`.
    let status =
        unsafe { libc::syscall(libc::SYS_get_mempolicy, &raw mut mode, mask, 0usize, address, flags) };
    Errno::result(status).map(|_| mode)
}

/// Makes `node` the preferred node for new pages of the `len` bytes at `start`. `None` removes the policy.
pub(super) fn set_preferred_node(start: *mut u8, len: usize, node: Option<u32>) -> nix::Result<()> {
    let mut mask: [c_ulong; _] = [0; MAX_NODES / WORD_BITS];
    if let Some(node) = node.map(|node| node as usize) {
        *mask.get_mut(node / WORD_BITS).ok_or(Errno::EINVAL)? = 1 << (node % WORD_BITS);
    }
    let mode = if node.is_some() { MPOL_PREFERRED } else { MPOL_DEFAULT } as c_ulong;
    // SAFETY: the kernel reads one bit fewer than the count, so only `mask`. A policy changes no contents.
    let status =
        unsafe { libc::syscall(libc::SYS_mbind, start, len, mode, mask.as_ptr(), MAX_NODES + 1, 0usize) };
    Errno::result(status).map(drop)
}
