//! The committed header matches the source, and the C tests call every function in it.

use std::fs;
use std::path::Path;

#[test]
fn the_header_is_current_and_every_function_is_tested() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let config = cbindgen::Config::from_file(root.join("cbindgen.toml")).unwrap();
    let bindings = cbindgen::Builder::new().with_config(config).with_src(root.join("src/lib.rs")).generate();
    let mut generated = Vec::new();
    bindings.unwrap().write(&mut generated);
    let path = root.join("include/shmcoll.h");
    if std::env::var_os("SHMCOLL_WRITE_HEADER").is_some() {
        fs::write(&path, &generated).unwrap();
    }
    let header = fs::read_to_string(path).unwrap();
    assert!(header.as_bytes() == generated, "shmcoll.h is stale; its first lines say how to regenerate it");

    let tests = ["api.c", "callbacks.c", "check.h", "collectives.c", "descriptors.c", "neighbours.c"]
        .map(|file| fs::read_to_string(root.join("tests").join(file)).unwrap());
    let declarations = header.lines().filter(|line| line.starts_with(char::is_alphabetic));
    let names = declarations.filter_map(|line| line.split_once('(')?.0.rsplit([' ', '*']).next());
    let functions: Vec<_> =
        names.filter(|name| name.starts_with("shmcoll_") && !name.ends_with("_of")).collect();
    assert!(functions.contains(&"shmcoll_barrier"));
    for function in functions {
        assert!(tests.iter().any(|test| test.contains(&format!("{function}("))), "{function} has no test");
    }
}
