//! The size, extent and contiguity of MPI datatypes.

use std::ffi::{c_int, c_short};
use std::sync::LazyLock;

use crate::error::{BAD_ARGUMENT, CallResult};
use crate::host::{self, Abi, Handle};
use crate::layer::Layer;

#[derive(Clone, Copy)]
pub struct TypeLayout {
    pub handle: Handle,
    /// The packed size of one element, in bytes.
    pub size: usize,
    /// The stride between elements in memory, in bytes.
    pub extent: isize,
    density: Density,
}

/// Word-sized, since copying a `bool` with its padding stalls the processor on every call.
#[derive(Clone, Copy, PartialEq)]
#[repr(usize)]
enum Density {
    Dense,
    /// A value and an `int`, transferred with their padding, as shmcoll's reducers require.
    PaddedPair,
    Noncontiguous,
}

impl TypeLayout {
    #[inline]
    pub const fn dense(handle: Handle, size: usize) -> Self {
        Self { handle, size, extent: size as isize, density: Density::Dense }
    }

    /// For a reduction of pairs that take `size` bytes in memory.
    pub const fn padded_pair(handle: Handle, size: usize) -> Self {
        Self { density: Density::PaddedPair, ..Self::dense(handle, size) }
    }

    /// The offsets and lengths of a padded pair's value and index. The program may keep other data between them.
    pub fn pair_fields(&self) -> Option<[(usize, usize); 2]> {
        let half = self.size / 2;
        let value = if half == size_of::<c_int>() { size_of::<c_short>() } else { half };
        (self.density == Density::PaddedPair).then_some([(0, value), (half, size_of::<c_int>())])
    }

    /// Whether its displacements may be addresses, for use with `MPI_BOTTOM`.
    #[inline(always)]
    pub fn may_start_at_null(&self) -> bool {
        self.density == Density::Noncontiguous
    }

    /// Whether the memory layout equals the packed layout.
    #[inline(always)]
    pub fn is_dense(&self) -> bool {
        self.density == Density::Dense
    }

    #[inline(always)]
    pub fn of(layer: &Layer, handle: Handle) -> CallResult<Self> {
        match layer.predefined.dense_size(layer.abi.key(handle)) {
            Some(size) => Ok(Self::dense(handle, size)),
            _ if layer.abi.is_null(handle, layer.abi.type_null) => Err(BAD_ARGUMENT),
            _ => Self::query_host(&layer.abi, handle).map_err(|_| BAD_ARGUMENT),
        }
    }

    #[inline(never)]
    fn query_host(abi: &Abi, handle: Handle) -> CallResult<Self> {
        let (size, (lower_bound, extent)) = (host::type_size(handle)?, host::type_extent(handle)?);
        let dense = lower_bound == 0 && extent == size && is_in_order(abi, handle)?;
        Ok(Self {
            handle,
            size: size as usize,
            extent,
            density: if dense { Density::Dense } else { Density::Noncontiguous },
        })
    }
}

/// Whether the host has the `_c` type queries. The `int` queries fail on a type created with big counts.
static HAS_BIG_COUNT_QUERIES: LazyLock<bool> =
    LazyLock::new(|| host::find_function(c"PMPI_Type_get_envelope_c").is_some());

/// 0 for a named type, 1 for a duplicate and 2 for a contiguous one.
fn get_combiner(abi: &Abi, datatype: Handle) -> CallResult<c_int> {
    let combiner = if *HAS_BIG_COUNT_QUERIES {
        host::type_envelope_c(datatype)?.4
    } else {
        host::type_envelope(datatype)?.3
    };
    Ok(combiner - abi.combiner_named)
}

/// Whether a type only repeats a named one. A type without gaps may still reorder its elements.
fn is_in_order(abi: &Abi, datatype: Handle) -> CallResult<bool> {
    match get_combiner(abi, datatype)? {
        0 => return Ok(true),
        1 | 2 => {}
        _ => return Ok(false),
    }
    // SAFETY: there is room for one item of each kind, and these two combiners have no more.
    let mut inner = unsafe {
        if *HAS_BIG_COUNT_QUERIES {
            host::type_contents_c(datatype, 1, 1, 1, 1)?.3
        } else {
            host::type_contents(datatype, 1, 1, 1)?.2
        }
    };
    let dense = TypeLayout::query_host(abi, inner)?.is_dense();
    // Predefined types must not be freed, and Fortran's parameterised ones (14 to 16) count as such.
    if !matches!(get_combiner(abi, inner)?, 0 | 14..=16) {
        host::type_free(&mut inner)?;
    }
    Ok(dense)
}
