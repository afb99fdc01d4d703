//! The number of ranks, and their CPUs.

use std::collections::BTreeMap;

use crate::sys::{read_text, topology};
use crate::{Error, MAX_RANKS, Result};

pub fn parse_ranks(text: &str) -> Result<usize, String> {
    let ranks = text.trim().parse().ok().filter(|ranks| (1..=MAX_RANKS).contains(ranks));
    ranks.ok_or_else(|| format!("a job has 1 to {MAX_RANKS} ranks"))
}

/// The CPUs of each physical core. Cores that share a cache or a package are adjacent.
pub struct Cores(Vec<Vec<usize>>);

impl Cores {
    /// The cores that this process may use.
    pub fn allowed() -> Self {
        let read = |cpu, file: &str| read_text(format!("/sys/devices/system/cpu/cpu{cpu}/{file}"));
        Self::from_sysfs(topology::get_affinity().into_iter(), read)
    }

    fn from_sysfs(cpus: impl Iterator<Item = usize>, read: impl Fn(usize, &str) -> Option<String>) -> Self {
        let mut cores = BTreeMap::<_, Vec<usize>>::new();
        for cpu in cpus {
            // The first CPU of a sibling list identifies the list.
            let read_first_cpu = |file| topology::parse_range_list(&read(cpu, file)?)?.first().copied();
            let package = read_first_cpu("topology/core_siblings_list");
            let cache = read_first_cpu("cache/index3/shared_cpu_list");
            let core = read_first_cpu("topology/thread_siblings_list").unwrap_or(cpu);
            cores.entry((package, cache, core)).or_default().push(cpu);
        }
        Self(cores.into_values().collect())
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    /// One CPU of each core.
    pub fn list_first_cpus(&self) -> Vec<usize> {
        self.0.iter().map(|cpus| cpus[0]).collect()
    }

    /// Divides the cores equally among `rank_count` ranks. `None` if there are fewer CPUs than ranks.
    pub fn partition_equally(&self, rank_count: usize) -> Option<Vec<Vec<usize>>> {
        match self.count() / rank_count {
            0 => self.assign_hardware_threads(rank_count),
            share => Some(self.0.chunks(share).take(rank_count).map(<[_]>::concat).collect()),
        }
    }

    /// One core for each rank. `None` if there are fewer CPUs than ranks.
    pub fn assign_one_core_each(&self, rank_count: usize) -> Option<Vec<Vec<usize>>> {
        self.0.get(..rank_count).map(<[_]>::to_vec).or_else(|| self.assign_hardware_threads(rank_count))
    }

    /// One CPU for each rank, with no core used twice before all are used once.
    fn assign_hardware_threads(&self, rank_count: usize) -> Option<Vec<Vec<usize>>> {
        let list_threads =
            |(core, cpus): (usize, &Vec<usize>)| (0..cpus.len()).map(move |thread| (thread, core));
        let mut threads: Vec<_> = self.0.iter().enumerate().flat_map(list_threads).collect();
        threads.sort_unstable();
        let selected = threads.get_mut(..rank_count)?;
        selected.sort_unstable_by_key(|&(thread, core)| (core, thread));
        Some(selected.iter().map(|&(thread, core)| vec![self.0[core][thread]]).collect())
    }
}

/// Sets the affinity of the calling thread, which its children inherit, to `cpus`.
pub fn pin_to_cpus(cpus: &[usize]) -> Result<()> {
    topology::set_affinity(cpus)
        .map_err(|cause| Error::system(format_args!("pin a rank to CPUs {cpus:?}"), cause))
}

#[cfg(test)]
mod tests {
    use super::Cores;

    /// Four cores with CPUs `c` and `c + 4`. The even cores share one cache and the odd ones another.
    fn make_topology() -> Cores {
        Cores::from_sysfs(0..8, |cpu, file| match file {
            "topology/thread_siblings_list" => Some(format!("{},{}\n", cpu % 4, cpu % 4 + 4)),
            "cache/index3/shared_cpu_list" => Some(["0,2,4,6\n", "1,3,5,7\n"][cpu % 2].to_owned()),
            _ => Some("0-7\n".to_owned()),
        })
    }

    #[test]
    fn ranks_get_equal_shares_of_whole_cores_within_a_cache() {
        assert_eq!(make_topology().partition_equally(2).unwrap(), [[0, 4, 2, 6], [1, 5, 3, 7]]);
        assert_eq!(make_topology().partition_equally(3).unwrap(), [[0, 4], [2, 6], [1, 5]]);
        assert_eq!(make_topology().assign_one_core_each(2).unwrap(), [[0, 4], [2, 6]]);
    }

    #[test]
    fn cores_are_shared_only_once_all_are_taken() {
        assert_eq!(make_topology().partition_equally(5).unwrap(), [[0], [4], [2], [1], [3]]);
        assert_eq!(make_topology().partition_equally(9), None);
    }

    #[test]
    fn without_sysfs_every_cpu_is_a_core() {
        assert_eq!(
            Cores::from_sysfs([3, 5].into_iter(), |_, _| None).partition_equally(2).unwrap(),
            [[3], [5]]
        );
    }
}
