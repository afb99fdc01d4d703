//! Conversion between library errors and Python exceptions.

use std::cell::Cell;
use std::time::Duration;

use pyo3::exceptions::PyException;
use pyo3::prelude::*;
use shmcoll::{Error, ErrorKind};

pyo3::import_exception!(shmcoll._errors, InvalidArgumentError);
pyo3::import_exception!(shmcoll._errors, LayoutError);
pyo3::import_exception!(shmcoll._errors, SignatureError);

thread_local! {
    /// The exception raised inside a callback, stored until the interrupted call returns.
    static PENDING_EXCEPTION: Cell<Option<PyErr>> = const { Cell::new(None) };
}

/// Stores a callback's `exception` for [`to_py_err`], and returns the error that interrupts the call.
pub fn store_interruption(py: Python<'_>, exception: PyErr) -> Error {
    let error = Error::new(
        ErrorKind::Interrupted,
        format!(
            "a wait was interrupted by {}",
            exception.value(py).repr().map_or("an exception".into(), |text| text.to_string())
        ),
    );
    PENDING_EXCEPTION.set(Some(exception));
    error
}

pub fn take_interruption() -> Option<PyErr> {
    PENDING_EXCEPTION.take()
}

/// Runs Python's signal handlers on behalf of a wait.
pub fn check_signals() -> shmcoll::Result<()> {
    Python::try_attach(|py| py.check_signals().map_err(|exception| store_interruption(py, exception)))
        .unwrap_or(Ok(()))
}

/// The exception for `error`.
#[cold]
pub fn to_py_err(error: impl Into<Error>) -> PyErr {
    let error: Error = error.into();
    take_interruption().unwrap_or_else(|| to_exception(&format!("{:?}", error.kind()), &error))
}

fn to_exception(kind: &str, error: &Error) -> PyErr {
    Python::attach(|py| {
        let details = (kind, error.to_string(), error.ranks());
        let exception =
            py.import("shmcoll._errors").and_then(|errors| errors.call_method1("create_error", details));
        exception.map_or_else(|failure| failure, PyErr::from_value)
    })
}

#[cold]
pub fn invalid_argument(message: impl Into<String>) -> PyErr {
    InvalidArgumentError::new_err(message.into())
}

/// Fails `comm` because this rank cannot make the call `name`, so that its peers do not wait for it.
#[cold]
pub fn reject_argument(py: Python<'_>, comm: &shmcoll::Communicator, name: &str, cause: PyErr) -> PyErr {
    if let Err(earlier) = comm.check() {
        return to_py_err(earlier);
    }
    let error =
        Error::naming(ErrorKind::InvalidArgument, [comm.rank()], format!("{name}: {}", cause.value(py)));
    let error = comm.fail(error);
    if !cause.is_instance_of::<PyException>(py) || cause.is_instance_of::<LayoutError>(py) {
        return cause;
    }
    if cause.is_instance_of::<SignatureError>(py) {
        return to_exception("Signature", &error);
    }
    let exception = to_py_err(error);
    exception.set_cause(py, (!cause.is_instance_of::<InvalidArgumentError>(py)).then_some(cause));
    exception
}

/// Parses a rank, count or tag.
#[inline]
pub fn parse_non_negative<T: TryFrom<i64>>(name: &str, value: &Bound<'_, PyAny>) -> PyResult<T> {
    let number = value.extract::<i64>().ok().and_then(|number| T::try_from(number).ok());
    number.ok_or_else(|| {
        invalid_argument(format!(
            "{name} must be an integer from 0 to 2**{} - 1, not {value:?}",
            (8 * size_of::<T>()).min(63)
        ))
    })
}

pub fn parse_non_negative_list(name: &str, values: &Bound<'_, PyAny>) -> PyResult<Vec<usize>> {
    values.try_iter()?.map(|value| parse_non_negative(name, &value?)).collect()
}

/// Parses a timeout in seconds or as a `timedelta`. An infinite timeout becomes `None`.
pub fn parse_timeout(timeout: Option<&Bound<'_, PyAny>>) -> PyResult<Option<Duration>> {
    let Some(timeout) = timeout else { return Ok(None) };
    let seconds = timeout.extract::<f64>().or_else(|_| timeout.call_method0("total_seconds")?.extract());
    match seconds {
        Ok(seconds) if seconds >= 0.0 => Ok(Duration::try_from_secs_f64(seconds).ok()),
        _ => Err(invalid_argument(format!(
            "a timeout must be 0 or more seconds, or a timedelta, not {timeout:?}"
        ))),
    }
}
