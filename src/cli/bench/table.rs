//! The result table that rank 0 prints.

use std::io::Write;

use indicatif::{BinaryBytes, ProgressBar, ProgressStyle};

use super::arguments::{Arguments, parse_size};
use super::measurement::{Comparison, Timing};
use super::ops::{Op, get_value_name};
use crate::{Error, Result};

pub struct Table {
    raw: bool,
    /// Drawn only between cases, and only on a terminal. Dropping it erases it.
    progress: ProgressBar,
}

impl Table {
    pub fn start(arguments: &Arguments, oversubscribed: bool, case_count: usize) -> Result<Self> {
        if arguments.raw {
            return Ok(Self { raw: true, progress: ProgressBar::hidden() });
        }
        let style =
            ProgressStyle::with_template("{bar:40} {pos}/{len} {msg}").expect("the template is valid");
        let table = Self { raw: false, progress: ProgressBar::new(case_count as u64).with_style(style) };
        let (ranks, placement) = (arguments.ranks, if oversubscribed { "crowded" } else { "pinned" });
        let (buffers, element) = (get_value_name(&arguments.buffers), get_value_name(&arguments.element));
        let form = get_value_name(&arguments.form);
        table.print(&format!("{ranks} ranks ({placement}), {buffers} buffers of {element}, {form} calls"))?;
        if arguments.all_algorithms {
            table.print_comparison_columns(["op", "size", "selected", "latency", "ratio", "forced"])?;
        } else {
            table.print_columns(["op", "size", "latency", "bandwidth", "algorithm"])?;
        }
        Ok(table)
    }

    pub fn show_progress(&self, op: Op, bytes: usize) {
        self.progress.set_message(format!("{op}, {}", format_size(bytes)));
    }

    pub fn print_row(&self, op: Op, bytes: usize, timing: &Timing) -> Result<()> {
        let Timing { ns, line_transfer_before: before, line_transfer_after: after, algorithm } = *timing;
        self.progress.inc(1);
        if self.raw {
            return self.print(&format!("{op} {bytes} {ns:.0} {before:.0} {after:.0}"));
        }
        let bandwidth = if bytes == 0 { "-".to_owned() } else { format!("{:.2} GB/s", bytes as f64 / ns) };
        let algorithm = algorithm.map_or_else(|| "-".to_owned(), |algorithm| algorithm.to_string());
        let (size, latency) = (format_size(bytes), format_latency(ns));
        self.print_columns([&op.to_string(), &size, &latency, &bandwidth, &algorithm])
    }

    pub fn print_comparison(&self, op: Op, bytes: usize, comparison: &Comparison) -> Result<()> {
        let Comparison { selected, selected_ns, ref forced_ns } = *comparison;
        self.progress.inc(1);
        let selected = selected.map_or("-", |algorithm| algorithm.name());
        let best_ns = forced_ns.iter().map(|&(_, ns)| ns).fold(selected_ns, f64::min);
        let ratio = format!("{:.2}", selected_ns / best_ns);
        if self.raw {
            let forced: String =
                forced_ns.iter().map(|(algorithm, ns)| format!(" {algorithm}={ns:.0}")).collect();
            return self.print(&format!("{op} {bytes} {selected} {selected_ns:.0} {ratio}{forced}"));
        }
        let forced: Vec<_> =
            forced_ns.iter().map(|&(algorithm, ns)| format!("{algorithm} {}", format_latency(ns))).collect();
        let (size, latency) = (format_size(bytes), format_latency(selected_ns));
        self.print_comparison_columns([
            &op.to_string(),
            &size,
            selected,
            &latency,
            &ratio,
            &forced.join(", "),
        ])
    }

    fn print_comparison_columns(
        &self,
        [op, size, selected, latency, ratio, forced]: [&str; 6],
    ) -> Result<()> {
        self.print(
            format!("{op:<16} {size:>11}  {selected:<19} {latency:>11} {ratio:>6}  {forced}").trim_end(),
        )
    }

    fn print_columns(&self, [op, size, latency, bandwidth, algorithm]: [&str; 5]) -> Result<()> {
        self.print(&format!("{op:<16} {size:>11} {latency:>11} {bandwidth:>12}  {algorithm}"))
    }

    fn print(&self, line: &str) -> Result<()> {
        let written = self.progress.suspend(|| writeln!(std::io::stdout(), "{line}"));
        written.map_err(|cause| Error::system("print the table", cause))
    }
}

/// Formats `bytes` without rounding, so that similar sizes remain distinguishable.
fn format_size(bytes: usize) -> String {
    let rounded = BinaryBytes(bytes as u64).to_string().replace(".00", "");
    if parse_size(&rounded) == Ok(bytes) { rounded } else { format!("{bytes} B") }
}

fn format_latency(ns: f64) -> String {
    match ns {
        ..1e3 => format!("{ns:.0} ns"),
        ..1e6 => format!("{:.2} µs", ns / 1e3),
        _ => format!("{:.2} ms", ns / 1e6),
    }
}
