//! CPU affinity, and the cache and NUMA topology from sysfs.

use std::ffi::c_ulong;
use std::iter::repeat_n;
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::sched::sched_getcpu;
use smallvec::SmallVec;

use super::{read_number, read_text};

/// The last-level cache and NUMA node on which a rank runs. Ranks with equal values share that cache or node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Default)]
pub struct Place {
    /// The last-level cache, identified by the lowest CPU number that shares it.
    pub cache: u32,
    /// The NUMA node.
    pub node: u32,
}

impl Place {
    /// The value of a field if the rank's CPUs span several caches or nodes, or if sysfs does not report it.
    pub const UNKNOWN: u32 = u32::MAX;

    /// The cache and NUMA node that contain all of `cpus`.
    pub(crate) fn from_cpus(cpus: &[usize]) -> Self {
        Self::read(Path::new("/sys/devices/system/cpu"), cpus)
    }

    fn read(sysfs: &Path, cpus: &[usize]) -> Self {
        let first = sysfs.join(format!("cpu{}", cpus.first().unwrap_or(&0)));
        let find_lowest_if_superset = |list: &Path| {
            let members = parse_range_list(&read_text(first.join(list))?)?;
            cpus.iter().all(|cpu| members.binary_search(cpu).is_ok()).then_some(*members.first()? as u32)
        };
        let cache = || find_lowest_if_superset(&find_last_level_cache(&first)?.join("shared_cpu_list"));
        let node = || {
            let mut entries = first.read_dir().ok()?.flatten();
            let node =
                entries.find_map(|entry| entry.file_name().to_str()?.strip_prefix("node")?.parse().ok())?;
            find_lowest_if_superset(format!("node{node}/cpulist").as_ref()).map(|_| node)
        };
        Self { cache: cache().unwrap_or(Self::UNKNOWN), node: node().unwrap_or(Self::UNKNOWN) }
    }
}

/// The sysfs directory of the last-level cache of the CPU at `cpu_directory`.
fn find_last_level_cache(cpu_directory: &Path) -> Option<PathBuf> {
    (0..)
        .map(|index| cpu_directory.join(format!("cache/index{index}")))
        .map_while(|cache| Some((read_number::<u32>(cache.join("level"))?, cache)))
        .max()
        .map(|(_, cache)| cache)
}

/// The size of the last-level cache of this thread's first allowed CPU, if sysfs reports a plausible one.
pub fn read_cache_bytes() -> Option<usize> {
    let cpu_directory = format!("/sys/devices/system/cpu/cpu{}", get_affinity().first()?);
    let cache = find_last_level_cache(cpu_directory.as_ref())?;
    parse_cache_bytes(&read_text(cache.join("size"))?, &read_text(cache.join("shared_cpu_list"))?)
}

/// A virtual machine reports the cache of a whole socket, even if it has only a few of its CPUs.
fn parse_cache_bytes(size: &str, shared_cpu_list: &str) -> Option<usize> {
    const MIN_BYTES: usize = 2 << 20;
    const MAX_BYTES: usize = 128 << 20;
    const MAX_BYTES_PER_CPU: usize = 6 << 20;
    let bytes = size.trim().strip_suffix('K')?.parse::<usize>().ok()?.checked_mul(1024)?;
    let max_bytes = MAX_BYTES.min(parse_range_list(shared_cpu_list)?.len() * MAX_BYTES_PER_CPU);
    (MIN_BYTES..=max_bytes).contains(&bytes).then_some(bytes)
}

/// A set of CPUs in the kernel's format. Unlike `cpu_set_t`, it is not limited to 1,024 bits.
struct CpuMask(MaskWords);

/// Up to 1,024 bits are stored inline, since waits read the mask and must not allocate.
type MaskWords = SmallVec<c_ulong, 16>;

impl CpuMask {
    const WORD_BITS: usize = c_ulong::BITS as usize;
    const MIN_BITS: usize = 1024;
    const MAX_BITS: usize = 1 << 20;

    fn from_cpus(cpus: &[usize]) -> Self {
        let bit_count = cpus.iter().map(|cpu| cpu + 1).fold(Self::MIN_BITS, usize::max);
        let mut words: MaskWords = repeat_n(0, bit_count.div_ceil(Self::WORD_BITS)).collect();
        for cpu in cpus {
            words[cpu / Self::WORD_BITS] |= 1 << (cpu % Self::WORD_BITS);
        }
        Self(words)
    }

    /// The affinity of this thread.
    fn read_affinity() -> nix::Result<Self> {
        let mut bit_count = Self::MIN_BITS;
        loop {
            let mut words: MaskWords = repeat_n(0, bit_count / Self::WORD_BITS).collect();
            // SAFETY: `words` is writable for the `bit_count / 8` bytes that are passed as its length.
            let status = unsafe { libc::sched_getaffinity(0, bit_count / 8, words.as_mut_ptr().cast()) };
            match Errno::result(status) {
                // The kernel refuses a buffer that is shorter than its own mask.
                Err(Errno::EINVAL) if bit_count < Self::MAX_BITS => bit_count *= 2,
                result => return result.map(|_| Self(words)),
            }
        }
    }

    /// Makes it the affinity of this thread. The kernel extends a short mask with zeros.
    fn apply_affinity(&self) -> nix::Result<()> {
        // SAFETY: the words are readable for the length that is passed.
        let status = unsafe { libc::sched_setaffinity(0, size_of_val(&self.0[..]), self.0.as_ptr().cast()) };
        Errno::result(status).map(drop)
    }

    fn iter(&self) -> impl Iterator<Item = usize> {
        (0..self.0.len() * Self::WORD_BITS)
            .filter(|cpu| self.0[cpu / Self::WORD_BITS] >> (cpu % Self::WORD_BITS) & 1 == 1)
    }
}

/// The CPUs that this thread may run on, in ascending order. Falls back to the first 1,024 on an error.
pub fn get_affinity() -> Vec<usize> {
    CpuMask::read_affinity().map_or_else(|_| (0..CpuMask::MIN_BITS).collect(), |mask| mask.iter().collect())
}

/// Restricts this thread to `cpus`.
pub fn set_affinity(cpus: &[usize]) -> nix::Result<()> {
    CpuMask::from_cpus(cpus).apply_affinity()
}

/// Migrates this thread to one of its allowed CPUs, and then restores its affinity mask. `choose` receives
/// the number of allowed CPUs and may return an index into them. Returns that CPU on success.
pub fn migrate_thread(choose: impl FnOnce(usize) -> Option<usize>) -> Option<usize> {
    let allowed = CpuMask::read_affinity().ok()?;
    let cpu = allowed.iter().nth(choose(allowed.iter().count())?)?;
    if sched_getcpu() != Ok(cpu) {
        set_affinity(&[cpu]).ok()?;
        allowed.apply_affinity().ok()?;
    }
    Some(cpu)
}

/// Parses a list of CPUs or NUMA nodes such as `0-3,8`.
pub fn parse_range_list(text: &str) -> Option<Vec<usize>> {
    let mut cpus = Vec::new();
    for run in text.trim().split(',') {
        let (first, last) = run.split_once('-').unwrap_or((run, run));
        cpus.extend(first.parse::<usize>().ok()?..=last.parse().ok()?);
    }
    Some(cpus)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cache_and_numa_ids_are_known_only_if_all_cpus_share_them() {
        let sysfs = std::env::temp_dir().join(format!("sysfs-{}", crate::sys::process::generate_random_id()));
        for (file, text) in [
            ("cache/index0/level", "1\n"),
            ("cache/index0/shared_cpu_list", "5\n"),
            ("cache/index1/level", "3\n"),
            ("cache/index1/shared_cpu_list", "4-7,20\n"),
            ("node1/cpulist", "4-11,20\n"),
        ] {
            let path = sysfs.join("cpu5").join(file);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, text).unwrap();
        }
        assert_eq!(Place::read(&sysfs, &[5, 20]), Place { cache: 4, node: 1 });
        assert_eq!(Place::read(&sysfs, &[5, 8]), Place { cache: Place::UNKNOWN, node: 1 });
        assert_eq!(Place::read(&sysfs, &[5, 12]), Place { cache: Place::UNKNOWN, node: Place::UNKNOWN });
        std::fs::remove_dir_all(sysfs).unwrap();
    }

    #[test]
    fn implausible_cache_sizes_are_rejected() {
        assert_eq!(parse_cache_bytes("98304K\n", "0-7,16-23\n"), Some(96 << 20));
        for (size, cpus) in [("107520K", "0-3"), ("491520K", "0-191"), ("512K", "0"), ("", "0")] {
            assert_eq!(parse_cache_bytes(size, cpus), None, "{size}");
        }
    }

    #[test]
    fn migration_preserves_the_affinity_mask() {
        let before = get_affinity();
        let visited: Vec<_> = (0..before.len()).filter_map(|index| migrate_thread(|_| Some(index))).collect();
        assert_eq!((visited, migrate_thread(|_| None)), (before.clone(), None));
        assert_eq!(get_affinity(), before);
    }
}
