//! Detection of oversubscription: whether all ranks can run at the same time.

use crate::sys::cgroup::CpuQuota;

const QUOTA_WORDS: usize = 8;
const AFFINITY_WORDS: usize = 40;
/// The length of an encoded [`CpuLimits`].
pub const CPU_LIMITS_WORDS: usize = QUOTA_WORDS + AFFINITY_WORDS;
/// The CPUs that one affinity word describes.
const CHUNK_CPUS: usize = 32;

/// The CPU affinity and quotas of a rank.
#[derive(Debug, PartialEq)]
pub struct CpuLimits {
    /// In ascending order.
    pub cpus: Vec<usize>,
    /// The quotas of its cgroup and of that group's ancestors, tightest first.
    pub quotas: Vec<CpuQuota>,
}

impl CpuLimits {
    /// A quota word holds the cgroup in its high half and the millicpus in its low half. An affinity word
    /// holds the index and the mask of a chunk of CPUs likewise, so CPU numbers may exceed 1,024. Unused
    /// words are 0.
    ///
    /// Chunks past `AFFINITY_WORDS` are dropped. A contiguous mask still keeps more CPUs than a job has ranks.
    pub fn encode(&self) -> [u64; CPU_LIMITS_WORDS] {
        let mut words = [0; CPU_LIMITS_WORDS];
        let (quota_words, affinity_words) = words.split_at_mut(QUOTA_WORDS);
        for (word, quota) in quota_words.iter_mut().zip(&self.quotas) {
            *word = u64::from(quota.group) << 32 | u64::from(quota.millicpus);
        }
        let chunks = self.cpus.chunk_by(|a, b| a / CHUNK_CPUS == b / CHUNK_CPUS);
        for (word, chunk) in affinity_words.iter_mut().zip(chunks) {
            let index = (chunk[0] / CHUNK_CPUS) as u64;
            *word = chunk.iter().fold(index << 32, |word, cpu| word | 1 << (cpu % CHUNK_CPUS));
        }
        words
    }

    pub fn decode(words: [u64; CPU_LIMITS_WORDS]) -> Self {
        let (quota_words, affinity_words) = words.split_at(QUOTA_WORDS);
        let decode_quota = |&word: &u64| CpuQuota { millicpus: word as u32, group: (word >> 32) as u32 };
        let decode_chunk = |&word: &u64| {
            // The cast to `u16` bounds the tables in `is_oversubscribed`, even if the word is corrupt.
            let first_cpu = usize::from((word >> 32) as u16) * CHUNK_CPUS;
            (0..CHUNK_CPUS).filter(move |bit| word >> bit & 1 == 1).map(move |bit| first_cpu + bit)
        };
        Self {
            cpus: affinity_words.iter().take_while(|&&word| word != 0).flat_map(decode_chunk).collect(),
            quotas: quota_words.iter().take_while(|&&word| word != 0).map(decode_quota).collect(),
        }
    }
}

/// True if the ranks cannot be assigned distinct CPUs, or if a cgroup has more ranks than its quota has CPUs.
pub fn is_oversubscribed(ranks: &[CpuLimits]) -> bool {
    let quotas = || ranks.iter().flat_map(|rank| &rank.quotas);
    let count_ranks_in = |group| quotas().filter(|quota| quota.group == group).count() as u32;
    let cpu_count = ranks.iter().flat_map(|rank| &rank.cpus).max().map_or(0, |cpu| cpu + 1);
    let mut owners = vec![None; cpu_count];
    quotas().any(|quota| count_ranks_in(quota.group) * 1000 > quota.millicpus)
        || !(0..ranks.len()).all(|rank| assign_cpu(rank, ranks, &mut owners, &mut vec![false; cpu_count]))
}

/// Assigns `rank` a CPU, reassigning other ranks if necessary: one augmenting path of a bipartite matching.
/// `owners` and `visited` are indexed by CPU.
fn assign_cpu(rank: usize, ranks: &[CpuLimits], owners: &mut [Option<usize>], visited: &mut [bool]) -> bool {
    let cpus = || ranks[rank].cpus.iter().copied();
    let found = cpus().find(|&cpu| owners[cpu].is_none()).or_else(|| {
        cpus().find(|&cpu| {
            !std::mem::replace(&mut visited[cpu], true)
                && owners[cpu].is_some_and(|other| assign_cpu(other, ranks, owners, visited))
        })
    });
    found.inspect(|&cpu| owners[cpu] = Some(rank)).is_some()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_rank_needs_a_distinct_cpu() {
        let check_masks = |masks: &[&[usize]]| {
            is_oversubscribed(
                &masks
                    .iter()
                    .map(|cpus| CpuLimits { cpus: cpus.to_vec(), quotas: vec![] })
                    .collect::<Vec<_>>(),
            )
        };
        assert!(!check_masks(&[&[0, 1, 2], &[0, 1], &[0]]));
        assert!(check_masks(&[&[0, 1], &[0, 1], &[0, 1]]));
        assert!(check_masks(&[&[0], &[1, 2, 3], &[0]]));
    }

    #[test]
    fn encoding_keeps_large_cpu_numbers_and_nested_quotas() {
        let quotas = vec![CpuQuota { millicpus: 1000, group: 7 }, CpuQuota { millicpus: 1500, group: 0 }];
        let cpu_limits = CpuLimits { cpus: (0..1024).chain([1055, 8191]).collect(), quotas };
        assert_eq!(CpuLimits::decode(cpu_limits.encode()), cpu_limits);
    }

    #[test]
    fn a_quota_applies_only_to_ranks_in_its_cgroup() {
        let check_groups = |groups: [u32; 2]| {
            is_oversubscribed(&groups.map(|group| CpuLimits {
                cpus: vec![0, 1],
                quotas: vec![CpuQuota { millicpus: 1500, group }],
            }))
        };
        assert!(check_groups([7, 7]));
        assert!(!check_groups([7, 8]));
    }
}
