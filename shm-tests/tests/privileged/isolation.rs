//! Namespaces, users and cgroups for the calling process.

use std::fs;
use std::path::{Path, PathBuf};

use nix::NixPath;
use nix::sched::{CloneFlags, unshare};
use nix::unistd::{Gid, Uid, getegid, geteuid, setgid, setuid};

/// Enters new `namespaces` inside a user namespace, which needs no privilege, and keeps its ids.
pub fn enter(namespaces: CloneFlags) {
    enter_with_uid(namespaces, geteuid().as_raw());
}

/// As [`enter`], but this user appears as `inner_uid`.
pub fn enter_with_uid(namespaces: CloneFlags, inner_uid: u32) {
    let (user, group) = (geteuid(), getegid());
    unshare(CloneFlags::CLONE_NEWUSER | namespaces).expect("this test needs user namespaces");
    for (file, text) in [
        ("setgroups", "deny".into()),
        ("uid_map", format!("{inner_uid} {user} 1")),
        ("gid_map", format!("{group} {group} 1")),
    ] {
        fs::write(format!("/proc/self/{file}"), text).expect("this test needs user namespaces");
    }
}

pub fn become_another_user() {
    const NOBODY: u32 = 65534;
    setgid(Gid::from_raw(NOBODY)).and_then(|()| setuid(Uid::from_raw(NOBODY))).expect("this test needs root");
}

/// A new child of this process's control group, removed on drop.
pub struct Cgroup(PathBuf);

impl Cgroup {
    /// `limits` are a file and its text under version 1, and under version 2.
    pub fn new(controller: &str, limits: [(&str, &str); 2]) -> Self {
        let memberships = fs::read_to_string("/proc/self/cgroup").unwrap();
        let group_under = |name| {
            let mut entries = memberships.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
            entries
                .find(|(controllers, _)| controllers.split(',').any(|entry| entry == name))
                .map(|entry| entry.1)
        };
        let (parent, (file, text)) = match group_under(controller) {
            Some(group) => (format!("/sys/fs/cgroup/{controller}{group}"), limits[0]),
            None => (format!("/sys/fs/cgroup{}", group_under("").unwrap()), limits[1]),
        };
        let need = format!("this test needs the right to make a {controller} cgroup in {parent}");
        let group = Self(PathBuf::from(parent).join(format!("shmcoll-test-{}", std::process::id())));
        fs::create_dir(&group.0).and_then(|()| fs::write(group.0.join(file), text)).expect(&need);
        group
    }

    /// A child of this group. `limits` are as for [`Self::new`].
    pub fn create_child(&self, name: &str, controller: &str, limits: [(&str, &str); 2]) -> Self {
        let subtree_control = self.0.join("cgroup.subtree_control");
        let is_version_2 = subtree_control.exists();
        if is_version_2 {
            fs::write(subtree_control, format!("+{controller}")).unwrap();
        }
        let (child, (file, text)) = (Self(self.0.join(name)), limits[usize::from(is_version_2)]);
        fs::create_dir(&child.0).and_then(|()| fs::write(child.0.join(file), text)).unwrap();
        child
    }

    pub fn enter(&self) {
        fs::write(self.0.join("cgroup.procs"), "0").unwrap();
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        // After a failed assertion, ranks may still be inside.
        let empty = || {
            let members = fs::read_to_string(self.0.join("cgroup.procs")).unwrap_or_default();
            for pid in members.lines().map(|pid| nix::unistd::Pid::from_raw(pid.parse().unwrap())) {
                _ = nix::sys::signal::kill(pid, nix::sys::signal::SIGKILL);
            }
            fs::remove_dir(&self.0).is_ok() || !self.0.exists()
        };
        crate::fixture::wait_until("the test's cgroup is removed", empty);
    }
}

/// Mounts an empty tmpfs at `target`. The caller must be in a mount namespace of its own.
pub fn mount_tmpfs(target: &str) {
    // SAFETY: all arguments are C strings or null.
    let mount = |target: &std::ffi::CStr| unsafe {
        libc::mount(c"tmpfs".as_ptr(), target.as_ptr(), c"tmpfs".as_ptr(), 0, std::ptr::null())
    };
    nix::Error::result(target.with_nix_path(mount).unwrap()).unwrap();
}

/// Writes pairs of path and content, and creates their directories.
pub fn write_files(files: &[(&str, &str)]) {
    for (path, content) in files {
        fs::create_dir_all(Path::new(path).parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }
}
