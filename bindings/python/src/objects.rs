//! Collectives and messages of pickled objects.

use pyo3::prelude::*;
use pyo3::types::PyBytes;
use shmcoll::{Counted, op};

use crate::arguments::{Argument, or_none};
use crate::communicator::Communicator;
use crate::error::{invalid_argument, parse_non_negative};
use crate::messages::{parse_source, parse_tag, parse_tag_filter};
use crate::signature::collective_methods;

type Object<'py> = Bound<'py, PyAny>;

fn pickle_object<'py>(object: &Object<'py>) -> PyResult<Bound<'py, PyBytes>> {
    const NEWEST_PROTOCOL: i32 = -1;
    Ok(object.py().import("pickle")?.call_method1("dumps", (object, NEWEST_PROTOCOL))?.cast_into()?)
}

fn unpickle_object<'py>(py: Python<'py>, bytes: &[u8]) -> PyResult<Object<'py>> {
    py.import("pickle")?.call_method1("loads", (PyBytes::new(py, bytes),))
}

fn unpickle_all<'py>(py: Python<'py>, (bytes, lengths): (Vec<u8>, Vec<usize>)) -> PyResult<Vec<Object<'py>>> {
    let mut rest = &bytes[..];
    lengths.into_iter().map(|len| unpickle_object(py, rest.split_off(..len).unwrap_or_default())).collect()
}

impl Communicator {
    fn pickle_or_reject<'py>(&self, name: &str, object: &Object<'py>) -> PyResult<Bound<'py, PyBytes>> {
        pickle_object(object).map_err(|cause| self.reject_argument(object.py(), name, cause))
    }

    pub fn broadcast_pickled<'py>(
        &self,
        py: Python<'py>,
        value: Argument<'_, 'py>,
        root: Argument,
    ) -> PyResult<Object<'py>> {
        let root = self.parse_root(py, "broadcast_object", root)?;
        let local_value = (root == self.rank).then(|| or_none(py, value));
        let mut bytes = match &local_value {
            Some(value) => self.pickle_or_reject("broadcast_object", value)?.as_bytes().to_vec(),
            None => Vec::new(),
        };
        self.run_blocking(py, |inner| inner.broadcast_vec(&mut bytes, root))?;
        local_value.map_or_else(|| unpickle_object(py, &bytes), Ok)
    }
}

collective_methods! {
    /// Returns the root's `value` on every rank.
    #[signature = "($self, value=None, root=0)"]
    fn broadcast_object(comm, py, value, root) -> PyResult<Object<'py>> {
        comm.get().broadcast_pickled(py, value, root)
    }

    /// Returns the list of all ranks' `value` on the root, and None elsewhere.
    #[signature = "($self, value, root=0)"]
    fn gather_object(comm, py, value, root) -> PyResult<Option<Vec<Object<'py>>>> {
        let comm = comm.get();
        let root = comm.parse_root(py, "gather_object", root)?;
        let pickled = comm.pickle_or_reject("gather_object", &or_none(py, value))?;
        let bytes = pickled.as_bytes();
        let all = comm.run_blocking(py, |inner| inner.gather_vec(bytes, root))?;
        (root == comm.rank).then(|| unpickle_all(py, all)).transpose()
    }

    /// Returns the list of all ranks' `value`.
    #[signature = "($self, value)"]
    fn allgather_object(comm, py, value) -> PyResult<Vec<Object<'py>>> {
        let pickled = comm.get().pickle_or_reject("allgather_object", &or_none(py, value))?;
        let bytes = pickled.as_bytes();
        unpickle_all(py, comm.get().run_blocking(py, |inner| inner.allgather_vec(bytes))?)
    }

    /// Returns this rank's item of the root's `values`.
    #[signature = "($self, values=None, root=0)"]
    fn scatter_object(comm, py, values, root) -> PyResult<Object<'py>> {
        let comm = comm.get();
        let root = comm.parse_root(py, "scatter_object", root)?;
        let (mut bytes, mut lengths, mut starts) = (Vec::new(), Vec::new(), Vec::new());
        let mut pack = || {
            for value in
                values.ok_or_else(|| invalid_argument("the root needs an object for each rank"))?.try_iter()?
            {
                let pickled = pickle_object(&value?)?;
                starts.push(bytes.len());
                lengths.push(pickled.as_bytes().len());
                bytes.extend_from_slice(pickled.as_bytes());
            }
            if lengths.len() != comm.size {
                return Err(invalid_argument(format!("expected {} objects, one per rank, but got {}", comm.size, lengths.len())));
            }
            Ok(())
        };
        if root == comm.rank {
            pack().map_err(|cause| comm.reject_argument(py, "scatter_object", cause))?;
        }
        let local_value = comm.run_blocking(py, |inner| {
            let mut len = [0];
            inner.scatter(&lengths, &mut len, root)?;
            let mut local_value = vec![0; len[0]];
            inner.scatterv(Counted::new(&bytes, &lengths, &starts), &mut local_value, root).map(|()| local_value)
        })?;
        unpickle_object(py, &local_value)
    }
}

#[pymethods]
impl Communicator {
    /// Sends `value` to the rank `to`.
    #[pyo3(signature = (value, to, tag=None))]
    fn send_object(
        &self,
        py: Python<'_>,
        value: &Object<'_>,
        to: &Object<'_>,
        tag: Argument,
    ) -> PyResult<()> {
        let (to, tag, pickled) =
            (parse_non_negative("the destination", to)?, parse_tag(tag)?, pickle_object(value)?);
        let bytes = pickled.as_bytes();
        self.run_blocking(py, |inner| inner.send(bytes, to, tag))
    }

    /// Returns the next object from `source`, or else from any rank. A `tag` of None matches any.
    #[pyo3(signature = (source=None, tag=Some(0)), text_signature = "($self, source=None, tag=0)")]
    fn receive_object<'py>(
        &self,
        py: Python<'py>,
        source: Argument,
        #[pyo3(from_py_with = parse_tag_filter)] tag: Option<u32>,
    ) -> PyResult<Object<'py>> {
        let from = parse_source(source)?;
        unpickle_object(py, &self.wait_for_message(py, tag, |tag| op::receive_view::<u8>(from, tag))?.0)
    }
}
