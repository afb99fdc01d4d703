//! Compares simulated costs and the bits of reduction results with the files in this directory.
//!
//! `SHMCOLL_WRITE_REGRESSION=1` rewrites the files. Costs change with the algorithms. Reduction results
//! must not change: `docs/reductions.md` specifies them.

mod costs;
mod reductions;

use std::path::Path;

/// Compares `rows` with the file `file_name`, whose first line is `header`, or rewrites that file.
fn check_recorded_rows(file_name: &str, header: &str, rows: &[String]) {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/simulator/regression").join(file_name);
    let actual = format!("# {header}\n{}\n", rows.join("\n"));
    if std::env::var_os("SHMCOLL_WRITE_REGRESSION").is_some_and(|value| value == "1") {
        std::fs::write(&path, &actual).unwrap_or_else(|error| panic!("writing {}: {error}", path.display()));
    }
    let expected =
        std::fs::read_to_string(&path).unwrap_or_else(|error| panic!("reading {}: {error}", path.display()));
    let differences: Vec<_> = std::iter::zip(expected.lines(), actual.lines())
        .filter(|(expected, actual)| expected != actual)
        .map(|(expected, actual)| format!("- {expected}\n+ {actual}\n"))
        .collect();
    assert!(
        differences.is_empty() && expected.lines().count() == actual.lines().count(),
        "{file_name} has {} lines and the test produced {}, of which {} differ:\n# {header}\n{}\
         If the change is intended, run the test with SHMCOLL_WRITE_REGRESSION=1.",
        expected.lines().count(),
        actual.lines().count(),
        differences.len(),
        differences.concat(),
    );
}
