//! The descendants of a process and the state of their signals, from /proc.

use std::collections::HashMap;
use std::ffi::CStr;
use std::os::unix::fs::FileExt;

use nix::sys::prctl;
use nix::sys::signal::Signal;
use nix::unistd::{Pid, getpgid};
use procfs_core::process::Stat;

use super::process::{iter_processes, read_stat, read_status_field};

pub struct ProcessInfo {
    pub pid: Pid,
    pub parent: Pid,
    pub group: Pid,
    /// `None` if /proc hides the process.
    pub stat: Option<Stat>,
}

impl ProcessInfo {
    pub fn is_stopped(&self) -> bool {
        self.stat.as_ref().is_some_and(|stat| stat.state == 'T')
    }

    pub fn has_default_action(&self, signal: Signal) -> bool {
        self.stat.as_ref().is_none_or(|stat| !contains_signal(stat.sigignore | stat.sigcatch, signal))
    }
}

/// The descendants of `root`, parents first. `known_children` are listed even if /proc hides them.
pub fn list_descendants(root: Pid, known_children: &[Pid]) -> Vec<ProcessInfo> {
    let mut children_by_parent = HashMap::<Pid, Vec<ProcessInfo>>::new();
    // The /proc of another PID namespace numbers processes differently.
    if std::fs::read_link("/proc/self").is_ok_and(|target| target == Pid::this().to_string()) {
        for stat in iter_processes() {
            let [pid, parent, group] = [stat.pid, stat.ppid, stat.pgrp].map(Pid::from_raw);
            let process = ProcessInfo { pid, parent, group, stat: Some(stat) };
            children_by_parent.entry(parent).or_default().push(process);
        }
    }
    let mut descendants = children_by_parent.remove(&root).unwrap_or_default();
    for &pid in known_children {
        if descendants.iter().all(|process| process.pid != pid)
            && let Ok(group) = getpgid(Some(pid))
        {
            descendants.push(ProcessInfo { pid, parent: root, group, stat: None });
        }
    }
    let mut index = 0;
    while let Some(process) = descendants.get(index) {
        descendants.extend(children_by_parent.remove(&process.pid).unwrap_or_default());
        index += 1;
    }
    descendants
}

/// Whether this process ignores `signal`.
pub fn is_ignored(signal: Signal) -> bool {
    is_in_status_mask("SigIgn:", signal)
}

/// Whether `signal` was sent to this process and has not been delivered.
pub fn is_pending(signal: Signal) -> bool {
    is_in_status_mask("ShdPnd:", signal)
}

fn is_in_status_mask(key: &str, signal: Signal) -> bool {
    let mask = read_status_field(key).and_then(|digits| u64::from_str_radix(&digits, 16).ok());
    mask.is_some_and(|mask| contains_signal(mask, signal))
}

fn contains_signal(mask: u64, signal: Signal) -> bool {
    mask & (1 << (signal as u32 - 1)) != 0
}

/// Replaces the name and, where the kernel allows it, the command line that `ps` and `pkill` see.
/// `std::env::args` is meaningless afterwards.
pub fn rename_self(name: &CStr) {
    let _ = prctl::set_name(name);
    if let Some(Stat { arg_start: Some(start), arg_end: Some(end), .. }) = read_stat("self")
        && start < end
        && let Ok(memory) = std::fs::File::options().write(true).open("/proc/self/mem")
    {
        // The last byte stays NUL, so every argument remains terminated.
        let mut arguments = name.to_bytes().to_vec();
        arguments.resize((end - start - 1) as usize, 0);
        let _ = memory.write_all_at(&arguments, start);
    }
}
