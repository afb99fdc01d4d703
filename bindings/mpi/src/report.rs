//! The call counters for `SHMCOLL_REPORT=1`.

use std::ffi::c_int;
use std::fmt::Write;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::collective_id::{CollectiveId, NAMES};
use crate::error::{CallResult, REASONS, Reason, print_message};
use crate::host::{self, Abi};

/// One column for accelerated calls, then one per fallback reason.
const COLUMNS: usize = 1 + REASONS.len();

/// One row per collective.
#[derive(Default)]
pub struct Report([[AtomicU64; COLUMNS]; NAMES.len()]);

impl Report {
    #[inline]
    pub fn record_call(&self, collective: CollectiveId, fallback: Option<Reason>) {
        self.0[collective as usize][fallback.map_or(0, |reason| 1 + reason as usize)].fetch_add(1, Relaxed);
    }

    /// All ranks call it, and rank 0 prints the sums.
    pub fn print(&self, abi: &Abi) -> CallResult {
        let Abi { world, uint64, sum, .. } = *abi;
        let mut local_counts: Vec<u64> =
            self.0.as_flattened().iter().map(|calls| calls.load(Relaxed)).collect();
        let (mut all, count) = (local_counts.clone(), local_counts.len() as c_int);
        // SAFETY: both arrays have `count` elements of this type.
        unsafe {
            host::reduce(
                local_counts.as_mut_ptr().cast(),
                all.as_mut_ptr().cast(),
                count,
                uint64,
                sum,
                0,
                world,
            )?
        };
        if host::comm_rank(world)? == 0 {
            print_message(format_table(&all, host::comm_size(world)?));
        }
        Ok(())
    }
}

fn format_table(counts: &[u64], rank_count: c_int) -> String {
    let mut text = format!(
        "calls of all {rank_count} ranks\n{:<26}{:>12}{:>12}  why",
        "collective", "accelerated", "host"
    );
    let (mut accelerated, mut all) = (0, 0);
    for (name, row) in NAMES.iter().zip(counts.chunks(COLUMNS)).filter(|(_, row)| *row != [0; COLUMNS]) {
        let fallback: u64 = row[1..].iter().sum();
        let reasons = REASONS.iter().zip(&row[1..]).filter(|&(_, &calls)| calls > 0);
        let details: Vec<_> = reasons.map(|(reason, calls)| format!("{reason}: {calls}")).collect();
        text += format!("\n{name:<26}{:>12}{fallback:>12}  {}", row[0], details.join(", ")).trim_end();
        (accelerated, all) = (accelerated + row[0], all + row[0] + fallback);
    }
    let percentage = 100.0 * accelerated as f64 / all.max(1) as f64;
    _ = write!(
        text,
        "\n{:<26}{accelerated:>12}{:>12}  {percentage:.1}% accelerated",
        "total",
        all - accelerated
    );
    text
}
