//! The descriptor through which requests wake an event loop.

use std::os::fd::{AsFd, AsRawFd, RawFd};

use pyo3::prelude::*;

use crate::error::to_py_err;

/// The tokens of the requests that have become ready. Its descriptor is readable while there are any.
#[pyclass(frozen, module = "shmcoll._native")]
pub struct ReadySet(pub shmcoll::ReadySet);

#[pymethods]
impl ReadySet {
    #[new]
    fn new() -> PyResult<Self> {
        shmcoll::ReadySet::new().map(Self).map_err(to_py_err)
    }

    fn fileno(&self) -> RawFd {
        self.0.as_fd().as_raw_fd()
    }

    /// Removes and returns all tokens.
    fn take_tokens(&self) -> Vec<u64> {
        self.0.take_tokens()
    }
}
