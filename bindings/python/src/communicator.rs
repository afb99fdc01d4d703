//! The communicator: joining, groups, and the submission of operations.

use std::path::PathBuf;
use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard};

use pyo3::marker::Ungil;
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use shmcoll::{Error, ErrorKind, Options};

use crate::arguments::{Argument, RetainedArguments, or_none};
use crate::error::{
    LayoutError, check_signals, invalid_argument, parse_non_negative, parse_non_negative_list, parse_timeout,
    reject_argument, store_interruption, to_py_err,
};
use crate::request::{Operation, Request};
use crate::signature::collective_methods;

/// What a call does with its operation.
#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    Blocking,
    Start,
    Persistent,
}

/// One rank's handle on a group of processes.
#[pyclass(frozen, weakref, module = "shmcoll")]
#[derive(Clone)]
pub struct Communicator {
    /// `None` once closed. Calls hold the lock for reading, and nothing waits to write.
    inner: Arc<RwLock<Option<shmcoll::Communicator>>>,
    /// The same for all groups that share a heap.
    pub heap_id: Arc<()>,
    pub mode: Mode,
    /// For the PyTorch backend. A `LayoutError` leaves the group intact, because the caller will try again
    /// with copies. Messages are untyped bytes, as with Gloo.
    pub torch_compatible: bool,
    /// This process's rank in the group, from 0.
    #[pyo3(get)]
    pub rank: usize,
    /// The number of ranks in the group.
    #[pyo3(get)]
    pub size: usize,
}

/// A read guard that prevents the communicator from being closed.
pub struct OpenGuard<'a>(RwLockReadGuard<'a, Option<shmcoll::Communicator>>);

impl std::ops::Deref for OpenGuard<'_> {
    type Target = shmcoll::Communicator;

    #[inline]
    fn deref(&self) -> &Self::Target {
        self.0.as_ref().expect("`lock_open` checked that the communicator is open")
    }
}

impl From<shmcoll::Communicator> for Communicator {
    fn from(inner: shmcoll::Communicator) -> Self {
        let (rank, size) = (inner.rank(), inner.size());
        Self {
            inner: Arc::new(RwLock::new(Some(inner))),
            heap_id: Arc::default(),
            mode: Mode::Blocking,
            torch_compatible: false,
            rank,
            size,
        }
    }
}

impl Communicator {
    #[inline]
    pub fn lock_open(&self) -> PyResult<OpenGuard<'_>> {
        let inner = self.inner.read().unwrap_or_else(PoisonError::into_inner);
        if inner.is_some() {
            Ok(OpenGuard(inner))
        } else {
            Err(invalid_argument("the communicator is closed"))
        }
    }

    /// Runs or starts `op`. Returns its request, or `report` applied to its status.
    #[inline(always)]
    pub fn submit(
        py: Python<'_>,
        mode: Mode,
        inner: &shmcoll::Communicator,
        op: Operation,
        retained: RetainedArguments,
        report: impl FnOnce(shmcoll::Status) -> PyResult<Py<PyAny>>,
    ) -> PyResult<Py<PyAny>> {
        match mode {
            Mode::Blocking => report(py.detach(|| inner.run(op)).map_err(to_py_err)?),
            _ => Ok(Py::new(py, Request::new(py, inner, op, retained, mode == Mode::Start)?)?.into_any()),
        }
    }

    /// Fails the communicator for an invalid argument of the collective `name`, and returns the exception.
    #[cold]
    pub fn reject_argument(&self, py: Python<'_>, name: &str, cause: PyErr) -> PyErr {
        match self.lock_open() {
            Ok(_) if self.torch_compatible && cause.is_instance_of::<LayoutError>(py) => cause,
            Ok(inner) => reject_argument(py, &inner, name, cause),
            Err(closed) => closed,
        }
    }

    /// Runs a call that has only a blocking form, without the GIL.
    pub fn run_blocking<T: Send>(
        &self,
        py: Python<'_>,
        call: impl FnOnce(&mut shmcoll::Communicator) -> shmcoll::Result<T> + Send,
    ) -> PyResult<T> {
        if self.mode != Mode::Blocking {
            return Err(self.reject_argument(
                py,
                "start",
                invalid_argument("this call has only a blocking form"),
            ));
        }
        let guard = self.lock_open()?;
        let mut inner = guard.share();
        py.detach(|| call(&mut inner)).map_err(to_py_err)
    }

    /// Parses the `root` argument of the collective `name`.
    pub fn parse_root(&self, py: Python<'_>, name: &str, root: Argument) -> PyResult<usize> {
        root.map_or(Ok(0), |root| parse_non_negative("root", root))
            .map_err(|cause| self.reject_argument(py, name, cause))
    }

    fn connect(
        py: Python<'_>,
        timeout: Argument,
        connect: impl FnOnce(Options) -> shmcoll::Result<shmcoll::Communicator> + Ungil + Send,
    ) -> PyResult<Self> {
        let options = parse_timeout(timeout)?
            .into_iter()
            .fold(Options::new().interrupt(check_signals), Options::timeout);
        py.detach(|| connect(options)).map(Self::from).map_err(to_py_err)
    }

    pub fn wrap_subgroup(&self, inner: shmcoll::Communicator) -> Self {
        Self { heap_id: self.heap_id.clone(), ..inner.into() }
    }

    fn take(&self) -> PyResult<Option<shmcoll::Communicator>> {
        Ok(self
            .inner
            .try_write()
            .map_err(|_| invalid_argument("another thread is using the communicator"))?
            .take())
    }
}

#[pymethods]
impl Communicator {
    /// Joins the whole job that `shmcoll run`, torchrun, mpirun or srun started. Rejects one that spans machines.
    #[staticmethod]
    #[pyo3(signature = (*, timeout=None))]
    fn from_env(py: Python<'_>, timeout: Argument) -> PyResult<Self> {
        Self::connect(py, timeout, |options| options.from_env())
    }

    /// As `from_env`, but joins only the job's ranks on this machine, numbered from 0.
    #[staticmethod]
    #[pyo3(signature = (*, timeout=None))]
    fn from_env_local(py: Python<'_>, timeout: Argument) -> PyResult<Self> {
        Self::connect(py, timeout, |options| options.from_env_local())
    }

    /// Joins the `size` processes of this user that pass the same `name`.
    #[staticmethod]
    #[pyo3(signature = (name, rank, size, *, timeout=None))]
    fn join(
        py: Python<'_>,
        name: &str,
        rank: &Bound<'_, PyAny>,
        size: &Bound<'_, PyAny>,
        timeout: Argument,
    ) -> PyResult<Self> {
        let (rank, size) = (parse_non_negative("rank", rank)?, parse_non_negative("size", size)?);
        Self::connect(py, timeout, |options| options.join(name, rank, size))
    }

    /// As `join`, with the rendezvous socket at `path`.
    #[staticmethod]
    #[pyo3(signature = (path, rank, size, *, timeout=None))]
    fn join_at(
        py: Python<'_>,
        path: PathBuf,
        rank: &Bound<'_, PyAny>,
        size: &Bound<'_, PyAny>,
        timeout: Argument,
    ) -> PyResult<Self> {
        let (rank, size) = (parse_non_negative("rank", rank)?, parse_non_negative("size", size)?);
        Self::connect(py, timeout, |options| options.join_at(path, rank, size))
    }

    /// Joins ranks that another library connects. `allgather(local)` returns every rank's bytes.
    #[staticmethod]
    #[pyo3(signature = (allgather, rank, size, *, timeout=None))]
    fn embed(
        py: Python<'_>,
        allgather: Py<PyAny>,
        rank: usize,
        size: usize,
        timeout: Argument,
    ) -> PyResult<Self> {
        let exchange = |py: Python<'_>, local: &[u8], all: &mut [u8]| {
            let parts = allgather.bind(py).call1((PyBytes::new(py, local),))?;
            let joined: Vec<u8> = PyBytes::new(py, b"").call_method1("join", (parts,))?.extract()?;
            if joined.len() != all.len() {
                return Err(invalid_argument(format!(
                    "allgather returned {} bytes, expected {}",
                    joined.len(),
                    all.len()
                )));
            }
            all.copy_from_slice(&joined);
            Ok(())
        };
        Self::connect(py, timeout, |options| {
            options.embed(rank, size, |local, all| {
                Python::attach(|py| exchange(py, local, all).map_err(|cause| store_interruption(py, cause)))
            })
        })
    }

    /// The same operations, which start and return a request.
    #[getter]
    fn start(&self) -> Self {
        Self { mode: Mode::Start, ..self.clone() }
    }

    /// The same operations, as requests that have not been started.
    #[getter]
    fn persistent(&self) -> Self {
        Self { mode: Mode::Persistent, ..self.clone() }
    }

    #[getter]
    fn _torch_compatible(&self) -> Self {
        Self { torch_compatible: true, ..self.clone() }
    }

    /// Fails the communicator when one wait lasts `timeout`. None disables the timeout.
    #[pyo3(signature = (timeout))]
    fn set_timeout(&self, timeout: Argument) -> PyResult<()> {
        self.lock_open()?.set_timeout(parse_timeout(timeout)?).map_err(to_py_err)
    }

    /// Raises the error that the communicator has failed with, if it has.
    fn check(&self) -> PyResult<()> {
        self.lock_open()?.check().map_err(to_py_err)
    }

    /// Fails the communicator, so that every rank which waits for this one learns the `reason`.
    fn abort(&self, py: Python<'_>, reason: &str) {
        if let Ok(guard) = self.lock_open() {
            let error = Error::naming(
                ErrorKind::PeerDied,
                [self.rank],
                format!("rank {} gave up: {reason}", self.rank),
            );
            let inner = &*guard;
            py.detach(|| inner.fail(error));
        }
    }

    /// Leaves the group, once this rank's collectives have completed on its partners too.
    fn close(&self, py: Python<'_>) -> PyResult<()> {
        self.take()?.map_or(Ok(()), |inner| py.detach(|| inner.close()).map_err(to_py_err))
    }

    /// Leaves the group without waiting.
    fn _leave(&self) -> PyResult<()> {
        self.take().map(drop)
    }

    /// Advances every request of this process as far as it can without waiting, as any test does.
    fn progress(&self, py: Python<'_>) -> PyResult<()> {
        let core = self.lock_open()?;
        py.detach(|| core.progress()).map_err(to_py_err)
    }

    /// Starts a thread that advances this rank's requests until the result is closed or dropped.
    fn progress_thread(&self) -> PyResult<ProgressThread> {
        Ok(ProgressThread(Some(self.lock_open()?.progress_thread().map_err(to_py_err)?)))
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    fn __exit__(
        &self,
        py: Python<'_>,
        _kind: Argument,
        exception: Argument,
        _traceback: Argument,
    ) -> PyResult<()> {
        let Some(exception) = exception else { return self.close(py) };
        self.abort(py, &format!("{exception:?}"));
        // Ignore the error if another thread still uses the communicator: it would mask the propagating exception.
        let _ = self._leave();
        Ok(())
    }

    fn __repr__(&self) -> String {
        format!("<shmcoll.Communicator: rank {} of {}>", self.rank, self.size)
    }
}

collective_methods! {
    /// Splits the ranks by `colour`, and orders each group by `key` and then by rank.
    #[signature = "($self, colour, key=0)"]
    fn split(comm, py, colour, key) -> PyResult<Option<Self>> {
        let comm = comm.get();
        let parse = || {
            let colour = colour.map(|colour| parse_non_negative("colour", colour)).transpose()?;
            Ok((colour, key.map_or(Ok(0), |key| key.extract())?))
        };
        let (colour, key) = parse().map_err(|cause| comm.reject_argument(py, "split", cause))?;
        Ok(comm.run_blocking(py, |inner| inner.split(colour, key))?.map(|inner| comm.wrap_subgroup(inner)))
    }

    /// The group of `ranks`, numbered in that order. Only they call it.
    #[signature = "($self, ranks)"]
    fn subgroup(comm, py, ranks) -> PyResult<Self> {
        let (comm, ranks) = (comm.get(), or_none(py, ranks));
        let ranks = parse_non_negative_list("a rank", &ranks).map_err(|cause| comm.reject_argument(py, "subgroup", cause))?;
        comm.run_blocking(py, |inner| inner.subgroup(&ranks)).map(|inner| comm.wrap_subgroup(inner))
    }

    /// The same ranks, with a sequence of calls and messages of their own.
    #[signature = "($self)"]
    fn duplicate(comm, py) -> PyResult<Self> {
        let comm = comm.get();
        comm.run_blocking(py, |inner| inner.duplicate()).map(|inner| comm.wrap_subgroup(inner))
    }
}

/// A thread that advances requests while the program computes.
#[pyclass(module = "shmcoll")]
pub struct ProgressThread(Option<shmcoll::ProgressThread>);

#[pymethods]
impl ProgressThread {
    /// Stops the thread.
    fn close(&mut self) {
        self.0 = None;
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    fn __exit__(&mut self, _kind: Argument, _exception: Argument, _traceback: Argument) {
        self.close();
    }
}
