//! Messages and multicast. A bad argument here concerns no other rank, so the group stays intact.

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use shmcoll::raw::Buffer;
use shmcoll::{DataType, Op, op};

use crate::arguments::{Argument, ArgumentParser};
use crate::array::Access;
use crate::communicator::{Communicator, Mode};
use crate::element::Element;
use crate::error::{parse_non_negative, parse_non_negative_list};
use crate::request::Operation;
use crate::status::Status;

/// The tag that a receive matches, or `None` for any.
#[inline]
pub fn parse_tag_filter(tag: &Bound<'_, PyAny>) -> PyResult<Option<u32>> {
    (!tag.is_none()).then(|| parse_non_negative("tag", tag)).transpose()
}

#[inline(always)]
fn apply_tag_filter<B>(tag: Option<u32>, build_op: impl FnOnce(u32) -> Op<'static, B>) -> Op<'static, B> {
    let op = build_op(tag.unwrap_or(0));
    if tag.is_some() { op } else { op.with_any_tag() }
}

#[inline]
pub fn parse_tag(tag: Argument) -> PyResult<u32> {
    tag.map_or(Ok(0), |tag| parse_non_negative("tag", tag))
}

#[inline]
pub fn parse_source(source: Argument) -> PyResult<Option<usize>> {
    source.map(|source| parse_non_negative("source", source)).transpose()
}

impl Communicator {
    /// The type with which a message of `element` is sent or received.
    #[inline(always)]
    pub fn message_type(&self, element: Element) -> DataType {
        match element {
            _ if self.torch_compatible => DataType::U8,
            // As `u8`, booleans would match any type.
            Element { boolean: true, .. } => DataType::named(1, "bool"),
            Element { data, .. } => data,
        }
    }

    /// Submits the send that `build_op` builds from `array`, and keeps `array` alive until it completes.
    #[inline(always)]
    fn submit_send(
        &self,
        array: &Bound<'_, PyAny>,
        build_op: impl FnOnce(Buffer, DataType) -> Operation,
    ) -> PyResult<Py<PyAny>> {
        let (py, inner) = (array.py(), self.lock_open()?);
        let mut parser = ArgumentParser::new(&inner, self.mode != Mode::Blocking);
        let op = build_op(parser.whole(array, Access::Read)?.0, self.message_type(parser.element()));
        Self::submit(py, self.mode, &inner, op, parser.retained, |_| Ok(py.None()))
    }

    /// Runs the receive or probe that `build_op` builds for a tag. It goes through a request, which reports the tag.
    pub fn wait_for_message<B: 'static + Send>(
        &self,
        py: Python<'_>,
        tag: Option<u32>,
        build_op: impl FnOnce(u32) -> Op<'static, B> + Send,
    ) -> PyResult<(B, Status)> {
        self.run_blocking(py, |inner| {
            let mut request = inner.start(apply_tag_filter(tag, build_op))?;
            let status = Status::with_tag(request.finish()?, request.tag());
            Ok((request.wait()?, status))
        })
    }
}

#[pymethods]
impl Communicator {
    /// Sends `array` to the rank `to`. It may wait for the receive.
    #[pyo3(signature = (array, to, tag=None))]
    fn send(&self, array: &Bound<'_, PyAny>, to: &Bound<'_, PyAny>, tag: Argument) -> PyResult<Py<PyAny>> {
        let (to, tag) = (parse_non_negative("the destination", to)?, parse_tag(tag)?);
        // SAFETY: `submit_send` keeps the array.
        self.submit_send(array, |data, element| unsafe { Op::raw_send(data, element, to, tag) })
    }

    /// Sends `array` to each of the ranks `to`, through one copy in shared memory.
    #[pyo3(signature = (array, to, tag=None))]
    fn multicast(
        &self,
        array: &Bound<'_, PyAny>,
        to: &Bound<'_, PyAny>,
        tag: Argument,
    ) -> PyResult<Py<PyAny>> {
        let (to, tag) = (parse_non_negative_list("a destination", to)?, parse_tag(tag)?);
        // SAFETY: `submit_send` keeps the array.
        self.submit_send(array, |data, element| unsafe { Op::raw_multicast(data, element, to, tag) })
    }

    /// Receives a message into the start of `out`, from `source` or else from any rank. A `tag` of None matches any.
    #[pyo3(signature = (out, source=None, tag=Some(0)), text_signature = "($self, out, source=None, tag=0)")]
    fn receive(
        &self,
        out: &Bound<'_, PyAny>,
        source: Argument,
        #[pyo3(from_py_with = parse_tag_filter)] tag: Option<u32>,
    ) -> PyResult<Py<PyAny>> {
        let (py, from, inner) = (out.py(), parse_source(source)?, self.lock_open()?);
        let mut parser = ArgumentParser::new(&inner, self.mode != Mode::Blocking);
        let (into, element) = (parser.whole(out, Access::Write)?.0, self.message_type(parser.element()));
        // SAFETY: the caller holds `out` during a blocking call, and a request holds `retained`.
        let build_op = move |tag| unsafe { Op::raw_receive(into, element, from, tag) };
        if tag.is_none() && self.mode == Mode::Blocking {
            return self.wait_for_message(py, tag, build_op)?.1.into_py_any(py);
        }
        Self::submit(py, self.mode, &inner, apply_tag_filter(tag, build_op), parser.retained, |status| {
            Status::with_tag(status, tag).into_py_any(py)
        })
    }

    /// Waits for a message and leaves it queued. Its `count` is in bytes. A `tag` of None matches any.
    #[pyo3(signature = (source=None, tag=Some(0)), text_signature = "($self, source=None, tag=0)")]
    fn probe(
        &self,
        py: Python<'_>,
        source: Argument,
        #[pyo3(from_py_with = parse_tag_filter)] tag: Option<u32>,
    ) -> PyResult<Status> {
        let from = parse_source(source)?;
        Ok(self.wait_for_message(py, tag, |tag| op::probe::<u8>(from, tag))?.1)
    }
}
