//! The limits that control groups, version 1 or 2, set on this process.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use procfs_core::process::MountInfo;
use procfs_core::{FromBufRead, ProcessCGroups};

use super::{parse_table_entry, read_number, read_text};

/// The CPU bandwidth limit of a cgroup.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CpuQuota {
    /// Thousandths of a CPU. Never 0.
    pub millicpus: u32,
    /// Equal for processes that share this quota.
    pub group: u32,
}

/// The cgroups of this process, updated if it is moved to others. The default value has no limits.
#[derive(Debug, Default)]
pub struct Cgroups(Option<Mutex<Directories>>);

/// The directories of this process's groups and of their visible ancestors.
#[derive(Debug, Default)]
struct Directories {
    /// The text of /proc/self/cgroup for which they were found.
    memberships: String,
    cpu: Vec<PathBuf>,
    memory: Vec<PathBuf>,
}

impl Cgroups {
    pub fn for_current_process() -> Self {
        Self(Some(Mutex::default()))
    }

    /// The quotas of this process's group and of its ancestors, tightest first.
    pub fn read_cpu_quotas(&self) -> Vec<CpuQuota> {
        let Some(directories) = self.lock_directories() else { return Vec::new() };
        let mut quotas: Vec<_> = directories.cpu.iter().filter_map(|group| read_cpu_quota(group)).collect();
        quotas.sort_by_key(|quota| quota.millicpus);
        quotas
    }

    /// The bytes that can still be charged, if some limit leaves fewer than `required`.
    pub fn find_memory_shortage(&self, required: u64) -> Option<u64> {
        self.lock_directories()?.memory.iter().filter_map(|group| find_group_shortage(group, required)).min()
    }

    fn lock_directories(&self) -> Option<MutexGuard<'_, Directories>> {
        let mut directories = self.0.as_ref()?.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(memberships) = read_text("/proc/self/cgroup")
            && memberships != directories.memberships
            && let Some(mountinfo) = read_text("/proc/self/mountinfo")
        {
            *directories = Directories::find(memberships, &mountinfo);
        }
        Some(directories)
    }
}

impl Directories {
    fn find(memberships: String, mountinfo: &str) -> Self {
        // A machine may have thousands of other mounts, which are not worth parsing.
        let lines = mountinfo.lines().filter(|line| line.contains(" - cgroup"));
        let mounts: Vec<_> = lines.filter_map(|line| MountInfo::from_line(line).ok()).collect();
        let find = |controller| find_for_controller(controller, &memberships, &mounts).unwrap_or_default();
        Self { cpu: find("cpu"), memory: find("memory"), memberships }
    }
}

/// The directories that hold the limits of `controller`, in version 1 if that has it.
fn find_for_controller(controller: &str, memberships: &str, mounts: &[MountInfo]) -> Option<Vec<PathBuf>> {
    let groups = ProcessCGroups::from_buf_read(memberships.as_bytes()).ok()?.0;
    let version_1 = groups.iter().find(|group| group.controllers.iter().any(|name| name == controller));
    let group = version_1.or_else(|| groups.iter().find(|group| group.hierarchy == 0))?;
    let has_controller = |mount: &&MountInfo| match version_1 {
        Some(_) => mount.fs_type == "cgroup" && mount.super_options.contains_key(controller),
        None => mount.fs_type == "cgroup2",
    };
    mounts.iter().filter(has_controller).find_map(|mount| find_in_mount(mount, group.pathname.as_ref()))
}

/// The directories of `group` and of its ancestors, if `mount` contains that group.
fn find_in_mount(mount: &MountInfo, group: &Path) -> Option<Vec<PathBuf>> {
    let (root, mount_point) = (unescape_path(&mount.root), unescape_path(mount.mount_point.to_str()?));
    let common_count = root.components().zip(group.components()).take_while(|(a, b)| a == b).count();
    let suffix: PathBuf = group.components().skip(common_count).collect();
    // A mount from outside this cgroup namespace has a root such as /../.., which hides one name a level.
    let hidden_levels: Vec<_> = root.components().skip(common_count).collect();
    if suffix.starts_with("..") || hidden_levels.iter().any(|level| *level != Component::ParentDir) {
        return None;
    }
    let directory = match hidden_levels.len() {
        0 => Some(mount_point.join(suffix)).filter(|directory| directory.is_dir()),
        depth => search_own_group(&mount_point, depth, &suffix),
    }?;
    Some(directory.ancestors().take_while(|path| path.starts_with(&mount_point)).map(PathBuf::from).collect())
}

/// The group that lists this process, among those at `directory`, then any `depth` names, then `suffix`.
fn search_own_group(directory: &Path, depth: usize, suffix: &Path) -> Option<PathBuf> {
    if depth == 0 {
        let group = directory.join(suffix);
        let members = read_text(group.join("cgroup.procs"))?;
        let own_pid = std::process::id();
        return members.lines().any(|pid| pid.parse() == Ok(own_pid)).then_some(group);
    }
    (directory.read_dir().ok()?.flatten())
        .filter(|entry| entry.file_type().is_ok_and(|file_type| file_type.is_dir()))
        .find_map(|entry| search_own_group(&entry.path(), depth - 1, suffix))
}

/// Decodes the octal escapes of mountinfo, such as `\040` for a space, which `procfs_core` leaves in.
fn unescape_path(field: &str) -> PathBuf {
    let mut parts = field.split('\\');
    let mut bytes = Vec::from(parts.next().unwrap_or_default());
    for part in parts {
        let escape = part.get(..3).and_then(|digits| u8::from_str_radix(digits, 8).ok());
        bytes.push(escape.unwrap_or(b'\\'));
        bytes.extend(part.bytes().skip(if escape.is_some() { 3 } else { 0 }));
    }
    OsString::from_vec(bytes).into()
}

fn read_cpu_quota(group: &Path) -> Option<CpuQuota> {
    // No limit reads "max" or -1, neither of which parses.
    let (time, period): (u64, u64) = match read_text(group.join("cpu.max")) {
        Some(text) => {
            let (time, period) = text.trim().split_once(' ')?;
            (time.parse().ok()?, period.parse().ok()?)
        }
        None => (read_number(group.join("cpu.cfs_quota_us"))?, read_number(group.join("cpu.cfs_period_us"))?),
    };
    let millicpus = time.saturating_mul(1000).checked_div(period)?.clamp(1, u32::MAX.into()) as u32;
    // The low 32 bits of a cgroup's inode number are unique among existing groups.
    Some(CpuQuota { millicpus, group: group.metadata().ok()?.ino() as u32 })
}

fn find_group_shortage(group: &Path, required: u64) -> Option<u64> {
    // Above memory.high the kernel throttles the group until it has reclaimed, which shared memory prevents.
    const VERSIONS: [(&[&str], &str, [&str; 2]); 2] = [
        (&["memory.max", "memory.high"], "memory.current", ["active_file", "inactive_file"]),
        (&["memory.limit_in_bytes"], "memory.usage_in_bytes", ["total_active_file", "total_inactive_file"]),
    ];
    VERSIONS.iter().find_map(|(limits, usage, page_cache)| {
        let limit: u64 = limits.iter().filter_map(|file| read_number(group.join(file))).min()?;
        let usage: u64 = read_number(group.join(usage))?;
        if limit.saturating_sub(usage) >= required {
            return None;
        }
        let statistics = read_text(group.join("memory.stat")).unwrap_or_default();
        let reclaimable: u64 = page_cache.iter().filter_map(|key| parse_table_entry(&statistics, key)).sum();
        Some(limit.saturating_sub(usage.saturating_sub(reclaimable)))
            .filter(|&available| available < required)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs `test` on a temporary directory that holds `files`, which are pairs of path and content.
    fn with_files(files: &[(&str, &str)], test: impl FnOnce(&Path)) {
        let base = std::env::temp_dir().join(format!("cgroup-{}", crate::sys::process::generate_random_id()));
        for (file, text) in files {
            std::fs::create_dir_all(base.join(file).parent().unwrap()).unwrap();
            std::fs::write(base.join(file), text).unwrap();
        }
        test(&base);
        std::fs::remove_dir_all(base).unwrap();
    }

    #[test]
    fn groups_are_found_in_both_versions_with_escapes_and_hidden_names() {
        let pid = std::process::id().to_string();
        let files = [("c pu/a/tasks", ""), ("all/x/c/cgroup.procs", "0"), ("all/y/c/cgroup.procs", &pid)];
        with_files(&files, |base| {
            let mountinfo = format!(
                "1 0 0:1 /p\\134x2d {0}/c\\040pu rw - cgroup cgroup rw,cpu,cpuacct\n\
                 2 0 0:2 /../.. {0}/all rw - cgroup2 none rw",
                base.display()
            );
            let found = Directories::find("3:cpu,cpuacct:/p\\x2d/a\n0::/../c".into(), &mountinfo);
            assert_eq!(found.cpu, ["c pu/a", "c pu"].map(|path| base.join(path)));
            assert_eq!(found.memory, ["all/y/c", "all/y", "all"].map(|path| base.join(path)));
        });
    }

    #[test]
    fn ancestor_limits_apply_and_page_cache_counts_as_free() {
        let files = [
            ("inner/cpu.max", "max 100000\n"),
            ("inner/memory.max", "max\n"),
            ("cpu.max", "150000 100000\n"),
            ("memory.max", "1000\n"),
            ("memory.current", "900\n"),
            ("memory.stat", "shmem 500\ninactive_file 30\nactive_file 20\n"),
        ];
        with_files(&files, |outer| {
            let chain = vec![outer.join("inner"), outer.into()];
            let memberships = read_text("/proc/self/cgroup").unwrap_or_default();
            let groups = Cgroups(Some(Directories { memberships, cpu: chain.clone(), memory: chain }.into()));
            assert_eq!(groups.read_cpu_quotas()[0].millicpus, 1500);
            assert_eq!(
                (groups.find_memory_shortage(150), groups.find_memory_shortage(151)),
                (None, Some(150))
            );
        });
    }
}
