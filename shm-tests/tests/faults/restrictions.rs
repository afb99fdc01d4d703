//! Applies container restrictions to the calling process.

use nix::sys::resource::{Resource, setrlimit};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter, SeccompRule,
};

/// Makes a system call fail with `EPERM`.
pub fn deny_syscall(call: libc::c_long) {
    deny_matching(call, vec![]);
}

/// Denies both ways to free part of a file, as some sandboxes do.
pub fn deny_hole_punching() {
    deny_syscall(libc::SYS_fallocate);
    let advice = libc::MADV_REMOVE as u64;
    let is_removal = SeccompCondition::new(2, SeccompCmpArgLen::Dword, SeccompCmpOp::Eq, advice).unwrap();
    deny_matching(libc::SYS_madvise, vec![SeccompRule::new(vec![is_removal]).unwrap()]);
}

fn deny_matching(call: libc::c_long, rules: Vec<SeccompRule>) {
    let (deny_action, machine) =
        (SeccompAction::Errno(libc::EPERM as u32), std::env::consts::ARCH.try_into().unwrap());
    let filter =
        SeccompFilter::new([(call, rules)].into(), SeccompAction::Allow, deny_action, machine).unwrap();
    seccompiler::apply_filter(&BpfProgram::try_from(filter).unwrap()).expect("this test needs seccomp");
}

pub fn limit(resource: Resource, maximum: u64) {
    setrlimit(resource, maximum, maximum).unwrap();
}
