//! Weakens the ordering on the source line that `SHMCOLL_LOOM_WEAKEN` names, as `path:line`.

use std::cell::Cell;
use std::panic::Location;
use std::sync::LazyLock;
use std::sync::atomic::Ordering::{self, AcqRel, Relaxed, SeqCst};

static TARGET: LazyLock<Option<(String, u32)>> = LazyLock::new(|| {
    let text = std::env::var("SHMCOLL_LOOM_WEAKEN").ok()?;
    let target = text.rsplit_once(':').and_then(|(path, line)| Some((path.to_owned(), line.parse().ok()?)));
    Some(target.expect("SHMCOLL_LOOM_WEAKEN is PATH:LINE"))
});

thread_local! {
    /// Each model has its own thread, and reports once that it reached the line.
    static ANNOUNCED: Cell<bool> = const { Cell::new(false) };
}

/// The ordering to use where the caller asks for `order`: one step weaker on the chosen line.
#[track_caller]
pub fn apply_weakening(order: Ordering) -> Ordering {
    let caller = Location::caller();
    match &*TARGET {
        Some((path, line)) if caller.line() == *line && caller.file().ends_with(path) => {
            if !ANNOUNCED.replace(true) {
                println!("reached the weakened line");
            }
            if order == SeqCst { AcqRel } else { Relaxed }
        }
        _ => order,
    }
}
