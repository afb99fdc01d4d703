//! Operations in flight.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, TryLockError};
use std::time::{Duration, Instant};

use pyo3::prelude::*;
use shmcoll::raw::Buffer;
use shmcoll::{Error, ErrorKind, Op, Persistent};

use crate::arguments::{Argument, RetainedArguments};
use crate::array::{self, Access};
use crate::element::Element;
use crate::error::{check_signals, invalid_argument, parse_timeout, take_interruption, to_py_err};
use crate::extent::Extent;
use crate::ready_set::ReadySet;
use crate::status::Status;

pub type Operation = Op<'static, [Buffer; 2]>;
type RawRequest = Persistent<'static, [Buffer; 2]>;

/// The shortest sleep between attempts to lock a request that another thread is waiting for.
const LOCK_RETRY_INTERVAL: Duration = Duration::from_micros(50);

static ABANDONED: AtomicBool = AtomicBool::new(false);

/// Aborts detached operations. From now on a request that is dropped is leaked, with its arrays, and not waited for.
#[pyfunction]
pub fn abandon_requests(py: Python<'_>) {
    ABANDONED.store(true, Ordering::Relaxed);
    py.detach(shmcoll::raw::abort_detached);
}

/// An operation that holds its arrays.
///
/// Dropping it cancels an unmatched receive, aborts an operation whose last wait timed out, lets a send finish from a
/// copy of its array, and waits for anything else.
#[pyclass(frozen, weakref, module = "shmcoll")]
pub struct Request {
    /// Taken only to be dropped.
    inner: Option<Mutex<RawRequest>>,
    /// The array of an any-root broadcast.
    any_root_buffer: Option<(Extent, Element)>,
    /// Shared with the operation once that is detached.
    retained: Arc<Mutex<RetainedArguments>>,
    is_detached: AtomicBool,
}

impl Request {
    #[inline(never)]
    pub fn new(
        py: Python<'_>,
        comm: &shmcoll::Communicator,
        op: Operation,
        retained: RetainedArguments,
        start: bool,
    ) -> PyResult<Self> {
        let mut inner = comm.persistent(op).map_err(to_py_err)?;
        if start {
            py.detach(|| inner.start()).map_err(to_py_err)?;
        }
        Ok(Self {
            inner: Some(Mutex::new(inner)),
            any_root_buffer: None,
            retained: Arc::new(Mutex::new(retained)),
            is_detached: false.into(),
        })
    }

    pub fn rootless(mut self, extent: Extent, element: Element) -> Self {
        self.any_root_buffer = Some((extent, element));
        self
    }

    /// The request, unless another thread is using it.
    fn try_lock(&self) -> Option<MutexGuard<'_, RawRequest>> {
        match self.inner.as_ref()?.try_lock() {
            Ok(inner) => Some(inner),
            Err(TryLockError::Poisoned(inner)) => Some(inner.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        }
    }

    fn lock(&self) -> shmcoll::Result<MutexGuard<'_, RawRequest>> {
        self.try_lock().ok_or_else(|| {
            Error::new(
                ErrorKind::InvalidArgument,
                "the request is listed twice, or another thread waits for it",
            )
        })
    }

    fn check_attached(&self) -> PyResult<()> {
        if self.is_detached.load(Ordering::Relaxed) {
            Err(invalid_argument("the request has been detached"))
        } else {
            Ok(())
        }
    }

    fn finish(&self, timeout: Option<Duration>) -> shmcoll::Result<Status> {
        let mut wait_start = None;
        loop {
            let waited = wait_start.map_or(Duration::ZERO, |wait_start: Instant| wait_start.elapsed());
            match (self.try_lock(), timeout) {
                (Some(mut inner), None) => return Ok(Status::with_tag(inner.wait()?, inner.tag())),
                (Some(mut inner), Some(timeout)) => {
                    return Ok(Status::with_tag(
                        inner.wait_timeout(timeout.saturating_sub(waited))?,
                        inner.tag(),
                    ));
                }
                (None, Some(timeout)) if waited >= timeout => {
                    return Err(Error::new(
                        ErrorKind::Timeout,
                        format!("the request did not complete within {timeout:?}"),
                    ));
                }
                (None, _) => {
                    wait_start.get_or_insert_with(Instant::now);
                    std::thread::sleep(LOCK_RETRY_INTERVAL.max(waited / 16).min(40 * LOCK_RETRY_INTERVAL));
                    check_signals()?;
                }
            }
        }
    }
}

#[pymethods]
impl Request {
    /// Waits for the operation. If `timeout` passes first, it stays in flight.
    #[pyo3(signature = (timeout=None))]
    fn wait(&self, py: Python<'_>, timeout: Argument) -> PyResult<Status> {
        let timeout = parse_timeout(timeout)?;
        self.check_attached()?;
        py.detach(|| self.finish(timeout)).map_err(to_py_err)
    }

    /// Whether the operation has finished. Never waits.
    fn test(&self, py: Python<'_>) -> PyResult<bool> {
        self.check_attached()?;
        py.detach(|| self.try_lock().map_or(Ok(false), |mut inner| inner.test())).map_err(to_py_err)
    }

    /// Gives what `wait` does, through the running asyncio loop. Cancelling the await detaches the request.
    fn __await__<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        this.py()
            .import("shmcoll._asyncio")?
            .call_method1("await_request", (this,))?
            .call_method0("__await__")
    }

    /// Whether `wait` would return at once. If not, `token` is added to `ready_set` once it would. None if another
    /// thread is using the request.
    fn _poll_ready(&self, py: Python<'_>, ready_set: &ReadySet, token: u64) -> PyResult<Option<bool>> {
        self.check_attached()?;
        let waker = ready_set.0.create_waker(token);
        Ok(py.detach(|| self.try_lock().map(|mut inner| inner.poll_ready(&waker).is_ready())))
    }

    /// Starts the operation, with what its arrays hold now. The last start must have finished.
    fn start(&self, py: Python<'_>) -> PyResult<()> {
        py.detach(|| {
            let mut inner = self.lock()?;
            if self.is_detached.load(Ordering::Relaxed) {
                return Err(Error::new(ErrorKind::InvalidArgument, "the request has been detached"));
            }
            inner.start()
        })
        .map_err(to_py_err)
    }

    /// Returns at once, and lets the operation finish as other requests advance. It keeps its arrays alive, and they
    /// must not be changed until then. An unmatched receive is cancelled. The request cannot be used afterwards.
    fn detach(&self, py: Python<'_>) -> PyResult<()> {
        let retained = self.retained.clone();
        py.detach(|| {
            let mut inner = self.lock()?;
            self.is_detached.store(true, Ordering::Relaxed);
            // SAFETY: the callback keeps the arrays, and `start` refuses a detached request.
            unsafe { inner.detach_with(move |_| drop(retained)) }
        })
        .map_err(to_py_err)
    }

    /// Makes this rank the root of an any-root broadcast, which then delivers `message`.
    fn become_root(&self, py: Python<'_>, message: &Bound<'_, PyAny>) -> PyResult<()> {
        let (target, expected) = self
            .any_root_buffer
            .ok_or_else(|| invalid_argument("only an any-root broadcast can be given a root"))?;
        let mut owners = Vec::new();
        let (source, element) = array::get_contiguous_extent(message, Access::Read, false, &mut owners)?;
        if (source.len, element) != (target.len, expected) {
            return Err(invalid_argument(format!(
                "the message must be {} bytes of {expected}, not {} of {element}",
                target.len, source.len
            )));
        }
        // SAFETY: both arrays are kept, and the library does not access the target during this closure.
        let fill = |_: &mut _| unsafe { target.span().copy_from(source.span()) };
        py.detach(|| self.lock()?.become_root(fill)).map_err(to_py_err)
    }
}

impl Drop for Request {
    /// Finishes or detaches the operation before the arrays are released.
    fn drop(&mut self) {
        let inner = self.inner.take();
        if ABANDONED.load(Ordering::Relaxed) {
            return std::mem::forget((inner, self.retained.clone()));
        }
        // SAFETY: Python drops its objects, and `issue` its failures, with the GIL held. Unlike `attach`,
        // this also holds while the interpreter shuts down.
        let py = unsafe { Python::assume_attached() };
        // Signal handlers must not run while an exception is pending.
        let pending_exception = PyErr::take(py);
        py.detach(|| {
            if let Some(Ok(mut inner)) = inner.map(Mutex::into_inner)
                && !inner.has_timed_out()
                && inner.copy_send_buffer()
            {
                // SAFETY: the send no longer uses its array, and `inner` is dropped next.
                _ = unsafe { inner.detach_with(drop) };
            }
        });
        if take_interruption().is_some() {
            // A destructor cannot raise, so the next Python statement does.
            // SAFETY: it may be called at any time.
            unsafe { pyo3::ffi::PyErr_SetInterrupt() };
        }
        pending_exception.into_iter().for_each(|exception| exception.restore(py));
    }
}

fn extract_requests(requests: &Bound<'_, PyAny>) -> PyResult<Vec<Py<Request>>> {
    let convert = |request: PyResult<Bound<'_, PyAny>>| {
        let request = request?.cast_into::<Request>()?.unbind();
        request.get().check_attached().map(|()| request)
    };
    requests.try_iter()?.map(convert).collect()
}

fn find_any(
    requests: &Bound<'_, PyAny>,
    find: impl FnOnce(&mut [&mut RawRequest]) -> shmcoll::Result<Option<usize>> + Send,
) -> PyResult<Option<usize>> {
    let all = extract_requests(requests)?;
    let search = || {
        let mut locked =
            all.iter().map(|request| request.get().lock()).collect::<shmcoll::Result<Vec<_>>>()?;
        find(&mut locked.iter_mut().map(|inner| &mut **inner).collect::<Vec<_>>())
    };
    requests.py().detach(search).map_err(to_py_err)
}

/// Waits for all `requests`, and returns their statuses. Raises as soon as the communicator of one has failed.
#[pyfunction]
pub fn wait_all(py: Python<'_>, requests: &Bound<'_, PyAny>) -> PyResult<Vec<Status>> {
    let all = extract_requests(requests)?;
    // A request that is listed twice, or that another thread waits for, is left to the loop below.
    py.detach(|| {
        let mut locked: Vec<_> = all.iter().filter_map(|request| request.get().try_lock()).collect();
        shmcoll::wait_all(&mut locked.iter_mut().map(|inner| &mut **inner).collect::<Vec<_>>())
    })
    .map_err(to_py_err)?;
    all.iter().map(|request| request.get().wait(py, None)).collect()
}

/// Waits for one of the `requests` that no call has found finished yet. Returns its index, or None if there are none.
#[pyfunction]
#[pyo3(signature = (requests, timeout=None))]
pub fn wait_any(requests: &Bound<'_, PyAny>, timeout: Argument) -> PyResult<Option<usize>> {
    let timeout = parse_timeout(timeout)?;
    find_any(requests, |all| match timeout {
        Some(timeout) => shmcoll::wait_any_timeout(all, timeout),
        None => shmcoll::wait_any(all),
    })
}

/// The index of a request that this call finds finished, if there is one. Never waits.
#[pyfunction]
pub fn test_any(requests: &Bound<'_, PyAny>) -> PyResult<Option<usize>> {
    find_any(requests, |all| shmcoll::test_any(all))
}
