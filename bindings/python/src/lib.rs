//! The native module of the Python package. `python/shmcoll/_native.pyi` documents its interface.

mod arguments;
mod array;
mod collectives;
mod communicator;
mod element;
mod error;
mod extent;
mod messages;
mod neighbours;
mod objects;
mod ready_set;
mod reduction;
mod request;
mod shared;
mod signature;
mod status;
mod tensor;

use pyo3::prelude::*;

#[pymodule(gil_used = true)]
mod _native {
    use super::*;

    #[pymodule_export]
    use crate::{
        communicator::{Communicator, ProgressThread},
        ready_set::ReadySet,
        request::{Request, abandon_requests, test_any, wait_all, wait_any},
        status::Status,
    };

    #[pymodule_export]
    const MAX_RANKS: usize = shmcoll::MAX_RANKS;

    /// Makes the kernel send `SIGKILL` to this process when its parent exits.
    #[pyfunction]
    fn die_with_parent() -> std::io::Result<()> {
        Ok(nix::sys::prctl::set_pdeathsig(nix::sys::signal::SIGKILL)?)
    }

    /// Runs the `shmcoll` command and returns its exit status.
    #[pyfunction]
    fn run_command(arguments: Vec<std::ffi::OsString>) -> u8 {
        shmcoll::cli::main(arguments)
    }
}
