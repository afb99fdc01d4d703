//! Wrappers for Linux system calls, /proc and /sys.

pub mod biased;
pub mod cgroup;
pub mod children;
pub mod descriptor;
pub mod exit;
pub mod fork;
pub mod futex;
pub mod guarded_file;
pub mod mapping;
pub mod membarrier;
pub mod memfd;
pub mod memory;
pub mod numa;
pub mod process;
#[cfg(feature = "cli")]
pub mod process_tree;
pub mod socket;
#[cfg(feature = "cli")]
pub mod standard_streams;
pub mod stopwatch;
#[cfg(feature = "cli")]
pub mod terminal;
pub mod thread;
pub mod topology;

use std::path::Path;
use std::str::FromStr;

use nix::errno::Errno;

/// Repeats `call` for as long as signals interrupt it.
fn retry_on_eintr<T>(mut call: impl FnMut() -> nix::Result<T>) -> nix::Result<T> {
    loop {
        match call() {
            Err(Errno::EINTR) => {}
            result => return result,
        }
    }
}

/// The text of a file in /proc or /sys.
pub fn read_text(path: impl AsRef<Path>) -> Option<String> {
    use std::io::Read;
    // These files report a length of 0, so without preallocation they would be read in many small calls.
    let mut bytes = Vec::with_capacity(4096);
    std::fs::File::open(path).ok()?.read_to_end(&mut bytes).ok()?;
    Some(String::from_utf8_lossy(&bytes).into_owned())
}

/// The number that a file starts with.
pub fn read_number<T: FromStr>(path: impl AsRef<Path>) -> Option<T> {
    read_text(path)?.split_whitespace().next()?.parse().ok()
}

/// The number after `key` in a table with one key per line.
pub fn parse_table_entry(table: &str, key: &str) -> Option<u64> {
    table.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        (words.next()? == key).then(|| words.next()?.parse().ok())?
    })
}

/// `CLOCK_MONOTONIC`, which all processes of a machine can compare.
pub fn read_monotonic_time() -> std::time::Duration {
    nix::time::clock_gettime(nix::time::ClockId::CLOCK_MONOTONIC).map(Into::into).unwrap_or_default()
}
