//! The element type of an array or tensor.

use pyo3::prelude::*;
use shmcoll::DataType;

use crate::error::invalid_argument;

#[derive(Clone, Copy, PartialEq)]
pub struct Element {
    pub data: DataType,
    /// Booleans are transferred as bytes, but have their own reduction rules.
    pub boolean: bool,
}

impl Element {
    pub const BYTE: Self = Self::of(DataType::U8);
    pub const BOOLEAN: Self = Self { data: DataType::U8, boolean: true };

    pub const fn of(data: DataType) -> Self {
        Self { data, boolean: false }
    }

    /// An opaque type, transferred as bytes. Ranks compare its `description`.
    pub fn named(size: usize, description: &str) -> PyResult<Self> {
        let size = size.try_into().map_err(|_| invalid_argument("an element must be under 4 GiB"))?;
        Ok(Self::of(DataType::named(size, description)))
    }
}

impl std::fmt::Display for Element {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        if self.boolean { out.write_str("bool") } else { self.data.fmt(out) }
    }
}
