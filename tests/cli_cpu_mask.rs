//! `shmcoll run` under a kernel whose CPU mask is longer than 1,024 bits.
#![cfg(feature = "cli")]

use std::process::Command;

use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter, SeccompRule,
};

/// Makes `sched_getaffinity` reject a mask shorter than 4,096 bits, as such a kernel does.
fn mock_long_cpu_mask() {
    let is_short = SeccompCondition::new(1, SeccompCmpArgLen::Dword, SeccompCmpOp::Lt, 512).unwrap();
    let rules = [(libc::SYS_sched_getaffinity, vec![SeccompRule::new(vec![is_short]).unwrap()])];
    let (refusal, architecture) =
        (SeccompAction::Errno(libc::EINVAL as u32), std::env::consts::ARCH.try_into().unwrap());
    let filter = SeccompFilter::new(rules.into(), SeccompAction::Allow, refusal, architecture).unwrap();
    seccompiler::apply_filter(&BpfProgram::try_from(filter).unwrap()).unwrap();
}

#[test]
fn ranks_are_pinned_as_with_a_short_mask() {
    let read_affinities = || {
        let mut command = Command::new(env!("CARGO_BIN_EXE_shmcoll"));
        command.args(["run", "-n", "2", "--", "grep", "Cpus_allowed_list", "/proc/self/status"]);
        let output = command.output().unwrap();
        assert!(output.status.success(), "{output:?}");
        let mut lines: Vec<_> = String::from_utf8_lossy(&output.stdout).lines().map(String::from).collect();
        lines.sort();
        lines
    };
    shmcoll::testing::isolate(|| {
        let expected = read_affinities();
        mock_long_cpu_mask();
        assert_eq!(read_affinities(), expected);
    });
}
