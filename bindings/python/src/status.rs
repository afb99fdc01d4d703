//! The `Status` class.

use pyo3::prelude::*;

/// The result of a completed operation.
#[pyclass(frozen, get_all, eq, module = "shmcoll")]
pub struct Status {
    /// The sender of a message, or the root of a collective.
    pub source: usize,
    /// The length of a message, in elements.
    pub count: usize,
    /// The tag of a message, or None for a collective.
    pub tag: Option<u32>,
}

#[pymethods]
impl Status {
    #[new]
    #[pyo3(signature = (source, count, tag=None))]
    fn new(source: usize, count: usize, tag: Option<u32>) -> Self {
        Self { source, count, tag }
    }

    fn __getnewargs__(&self) -> (usize, usize, Option<u32>) {
        (self.source, self.count, self.tag)
    }

    fn __repr__(&self) -> String {
        let tag = self.tag.map(|tag| format!(", tag={tag}")).unwrap_or_default();
        format!("Status(source={}, count={}{tag})", self.source, self.count)
    }
}

/// Tags are compared only if both sides have one, so that `Status(source, count)` equals a status with any tag.
impl PartialEq for Status {
    fn eq(&self, other: &Self) -> bool {
        (self.source, self.count) == (other.source, other.count)
            && self.tag.zip(other.tag).is_none_or(|(left, right)| left == right)
    }
}

impl Status {
    pub fn with_tag(status: shmcoll::Status, tag: Option<u32>) -> Self {
        Self { source: status.source, count: status.len, tag }
    }
}
