//! Arrays in shared memory, which keep that memory for as long as they live.

use std::ffi::c_int;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use pyo3::prelude::*;
use pyo3::types::PyBytes;
use pyo3::{IntoPyObjectExt, ffi};
use shmcoll::{Op, SharedBuffer, SharedView};

use crate::arguments::Argument;
use crate::array::{self, Access};
use crate::communicator::Communicator;
use crate::error::{invalid_argument, to_py_err};
use crate::messages::{parse_source, parse_tag_filter};
use crate::signature::collective_methods;
use crate::status::Status;

enum Ownership {
    /// A writable buffer, with the identity of its heap.
    Owned(SharedBuffer<u8>, Arc<()>),
    /// Moved into a broadcast that has not succeeded. The communicator keeps it mapped.
    Moved(#[expect(dead_code)] shmcoll::Communicator),
    View(#[expect(dead_code)] SharedView<u8>),
}

/// The `base` of a shared array.
#[pyclass(frozen, module = "shmcoll")]
struct SharedMemory {
    ownership: Mutex<Ownership>,
    address: usize,
    #[pyo3(get)]
    nbytes: usize,
}

impl SharedMemory {
    fn from_view(view: SharedView<u8>) -> Self {
        Self {
            address: view.as_ptr().expose_provenance(),
            nbytes: view.len(),
            ownership: Mutex::new(Ownership::View(view)),
        }
    }

    /// Locked only with the GIL held.
    fn lock_ownership(&self) -> MutexGuard<'_, Ownership> {
        self.ownership.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn is_writable(&self) -> bool {
        matches!(*self.lock_ownership(), Ownership::Owned(..))
    }

    fn take_buffer(&self, inner: &shmcoll::Communicator) -> PyResult<SharedBuffer<u8>> {
        inner.check().map_err(to_py_err)?;
        let mut ownership = self.lock_ownership();
        match std::mem::replace(&mut *ownership, Ownership::Moved(inner.share())) {
            Ownership::Owned(buffer, _) => Ok(buffer),
            other => {
                *ownership = other;
                Err(invalid_argument("the array was already moved into a broadcast"))
            }
        }
    }
}

#[pymethods]
impl SharedMemory {
    unsafe fn __getbuffer__(this: Bound<'_, Self>, view: *mut ffi::Py_buffer, flags: c_int) -> PyResult<()> {
        let memory = this.get();
        let (start, len) = (std::ptr::with_exposed_provenance_mut(memory.address), memory.nbytes as isize);
        // SAFETY: Python passes a valid `view`, which holds `this` and so the memory.
        match unsafe {
            ffi::PyBuffer_FillInfo(view, this.as_ptr(), start, len, (!memory.is_writable()).into(), flags)
        } {
            0 => Ok(()),
            _ => Err(PyErr::fetch(this.py())),
        }
    }
}

fn import_array_helpers(py: Python<'_>) -> PyResult<Bound<'_, PyModule>> {
    py.import("shmcoll._arrays")
}

#[pymethods]
impl Communicator {
    fn _allocate(&self, py: Python<'_>, nbytes: usize) -> PyResult<SharedMemory> {
        let inner = self.lock_open()?.share();
        let mut buffer = py.detach(|| inner.alloc::<u8>(nbytes)).map_err(to_py_err)?;
        Ok(SharedMemory {
            address: buffer.as_mut_ptr().expose_provenance(),
            nbytes,
            ownership: Mutex::new(Ownership::Owned(buffer, self.heap_id.clone())),
        })
    }

    fn _owns_memory(&self, memory: &Bound<'_, PyAny>) -> bool {
        let is_owned = |ownership: &Ownership| matches!(ownership, Ownership::Owned(_, heap_id) if Arc::ptr_eq(heap_id, &self.heap_id));
        memory.cast::<SharedMemory>().is_ok_and(|memory| is_owned(&memory.get().lock_ownership()))
    }

    /// A new array of zeros in the shared heap, which peers read and write directly.
    #[pyo3(signature = (shape, dtype=None))]
    fn zeros<'py>(
        this: &Bound<'py, Self>,
        shape: &Bound<'py, PyAny>,
        dtype: Argument<'_, 'py>,
    ) -> PyResult<Bound<'py, PyAny>> {
        import_array_helpers(this.py())?.call_method1("zeros", (this, shape, dtype))
    }

    /// Receives a message of any length as a flat read-only array. A multicast is not copied.
    #[pyo3(signature = (dtype, source=None, tag=Some(0)), text_signature = "($self, dtype, source=None, tag=0)")]
    fn receive_view(
        &self,
        py: Python<'_>,
        dtype: &Bound<'_, PyAny>,
        source: Argument,
        #[pyo3(from_py_with = parse_tag_filter)] tag: Option<u32>,
    ) -> PyResult<Py<PyAny>> {
        let (from, numpy) = (parse_source(source)?, py.import("numpy")?);
        let dtype = import_array_helpers(py)?.call_method1("validate_dtype", (dtype,))?;
        let empty = numpy.call_method1("frombuffer", (PyBytes::new(py, b""), &dtype))?;
        let element =
            self.message_type(array::get_contiguous_extent(&empty, Access::Read, false, &mut Vec::new())?.1);
        let (view, status) =
            self.wait_for_message(py, tag, |tag| Op::raw_receive_view(element, from, tag))?;
        let array = numpy.call_method1("frombuffer", (SharedMemory::from_view(view), dtype))?;
        (&array, Status { count: array.len()?, ..status }).into_py_any(py)
    }
}

collective_methods! {
    /// Returns the root's `array` on every rank as one read-only array in shared memory.
    #[signature = "($self, array=None, root=0)"]
    fn broadcast_view(this, py, array, root) -> PyResult<Bound<'py, PyAny>> {
        let comm = this.get();
        let index = comm.parse_root(py, "broadcast_view", root)?;
        let reject_argument = |cause| comm.reject_argument(py, "broadcast_view", cause);
        let prepare_root_memory = || {
            import_array_helpers(py)?
                .call_method1("to_read_only_shared", (this, array))?
                .extract::<(Bound<SharedMemory>, Bound<PyAny>)>()
        };
        let (root_memory, metadata) = (index == comm.rank).then(prepare_root_memory).transpose().map_err(reject_argument)?.unzip();
        let metadata = comm.broadcast_pickled(py, metadata.as_ref(), root)?;
        let buffer =
            root_memory.as_ref().map(|memory| memory.get().take_buffer(&*comm.lock_open()?)).transpose().map_err(reject_argument)?;
        let view = comm.run_blocking(py, |inner| inner.broadcast_view(buffer, index))?;
        let memory = match root_memory {
            Some(memory) => {
                *memory.get().lock_ownership() = Ownership::View(view);
                memory
            }
            None => Bound::new(py, SharedMemory::from_view(view))?,
        };
        import_array_helpers(py)?.call_method1("wrap_memory", (memory, metadata))
    }
}
