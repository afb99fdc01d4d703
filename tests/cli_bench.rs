//! `shmcoll bench`. It verifies every result, so exit status 0 implies correct data.

use std::process::Command;

use shmcoll::testing::isolate;

const EVERY_OP: &str = "barrier,bcast,reduce,allreduce,gather,scatter,allgather,alltoall,reduce_scatter,\
    gatherv,scatterv,allgatherv,alltoallv,alltoallw,reduce_scatter_v,scan,exscan,pingpong";

/// Its stdout on success, and otherwise its stderr.
fn run_bench<'a>(arguments: impl IntoIterator<Item = &'a str>) -> Result<String, String> {
    let output = Command::new(env!("CARGO_BIN_EXE_shmcoll")).arg("bench").args(arguments).output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
}

fn read_raw_rows(arguments: &str) -> Vec<Vec<String>> {
    let output = run_bench(arguments.split(' ').chain(["--raw"])).unwrap();
    output.lines().map(|line| line.split(' ').map(str::to_owned).collect()).collect()
}

#[test]
fn every_operation_runs_in_every_form() {
    for flags in [
        "--ranks 3",
        "--ranks 2 --in-place --type f64 --buffers shared --through-read",
        "--ranks 3 --form nonblocking --in-place --closure --type bf16 --misalign 2",
        "--ranks 3 --form persistent --type u8 --buffers shared",
    ] {
        isolate(|| {
            let rows = read_raw_rows(&format!("--ops {EVERY_OP} --sizes 3000 {flags}"));
            assert!(rows.iter().map(|row| row[0].as_str()).eq(EVERY_OP.split(',')), "{flags}: {rows:?}");
        });
    }
}

#[test]
fn raw_lines_are_those_of_the_yardstick() {
    isolate(|| {
        let rows = read_raw_rows("--ranks 1 --ops barrier,bcast --sizes 8,2k");
        let cells: Vec<_> = rows.iter().map(|row| row[..2].join(" ")).collect();
        assert_eq!(cells, ["barrier 0", "bcast 8", "bcast 2048"]);
        assert!(rows.iter().all(|row| row[2].parse::<u64>().is_ok() && row[3..] == ["0", "0"]), "{rows:?}");
    });
}

#[test]
fn the_table_shows_sizes_as_typed_and_the_forced_algorithm() {
    isolate(|| {
        let table = run_bench([
            "--ops",
            "Broadcast",
            "--sizes",
            "64k, 64 KiB,64KB",
            "--algorithm",
            "scatter-allgather",
        ]);
        let table = table.unwrap();
        let as_expected =
            |line: &&str| line.contains(" 64 KiB ") && line.ends_with("GB/s  scatter-allgather");
        assert_eq!(table.lines().filter(as_expected).count(), 3, "{table}");
    });
}

#[test]
fn all_algorithms_lists_those_that_ran_and_the_ratio_to_the_best() {
    isolate(|| {
        let rows = read_raw_rows("--ranks 3 --ops allreduce --sizes 8,128k --all-algorithms");
        assert_eq!(rows.len(), 2);
        for (row, has_inline) in rows.iter().zip([true, false]) {
            let (names, times): (Vec<_>, Vec<_>) =
                row[5..].iter().map(|cell| cell.split_once('=').unwrap()).unzip();
            assert!(names.contains(&row[2].as_str()) && !names.contains(&"scatter-allgather"), "{row:?}");
            assert_eq!(names.contains(&"inline"), has_inline, "{row:?}");
            let parse = |text: &str| text.parse::<f64>().unwrap();
            let best_ns = times.into_iter().map(parse).fold(parse(&row[3]), f64::min);
            assert!((parse(&row[3]) / best_ns / parse(&row[4]) - 1.0).abs() < 0.03, "{row:?}");
        }
        let table = run_bench("--ops pingpong --sizes 8 --all-algorithms".split(' ')).unwrap();
        assert!(table.contains(" ratio  forced\n") && table.ends_with(" 1.00\n"), "{table}");
    });
}

#[test]
fn bad_input_names_its_cause() {
    isolate(|| {
        for (arguments, cause) in [
            ("--ops bcats", "the operations are barrier, bcast"),
            ("--sizes 6", "6 bytes is not a whole number of f32"),
            ("--sizes lots", "write a size like"),
            ("--sizes 9000t", "the maximum size is 256 TiB"),
            ("--ranks 1025", "1 to 1024 ranks"),
            ("--ranks 1 --ops pingpong", "at least 2 ranks"),
            ("--algorithm quick", "scatter-allgather"),
            ("--algorithm flat --all-algorithms", "cannot be used with"),
        ] {
            let errors = run_bench(arguments.split(' ')).unwrap_err();
            assert!(errors.contains(cause), "{arguments}: {errors}");
        }
    });
}
