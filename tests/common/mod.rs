//! Helpers that wait for other processes.

use std::time::{Duration, Instant};

/// Waits until `condition` holds. Panics after 60 s.
pub fn wait_until(description: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !condition() {
        assert!(Instant::now() < deadline, "timed out waiting until {description}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// Waits until the process `pid` has exited, reaped or not.
pub fn wait_for_exit(pid: &str) {
    assert!(pid.parse::<u32>().is_ok(), "{pid:?} is not a pid");
    let ended =
        || std::fs::read_to_string(format!("/proc/{pid}/stat")).map_or(true, |stat| stat.contains(") Z "));
    wait_until(&format!("process {pid} ends"), ended);
}
