//! Communicators with a Cartesian or graph topology, and their queries.

use std::ffi::c_int;
use std::mem::MaybeUninit;

use shmcoll::Result;

use crate::buffers::{check_array, slice_from_raw};
use crate::comm::{Comm, Exclusive, create_subgroup, with_comm};
use crate::errors::{Code, init_output, to_non_negative};

/// In place of a neighbour's rank, as `MPI_PROC_NULL`: its block is not accessed.
pub const SHMCOLL_NO_RANK: c_int = -2;

/// One axis of a Cartesian grid.
#[repr(C)]
pub struct Dimension {
    /// The number of ranks along it. In `shmcoll_create_cartesian`, 0 lets the library choose.
    len: c_int,
    /// Its two ends are neighbours.
    is_periodic: bool,
}

/// The same ranks as a row-major grid, whose lengths must multiply to the size of `comm`. All ranks call it,
/// with the same `dimensions`. Blocks `2 * d` and `2 * d + 1` of a neighbourhood collective belong to the
/// lower and upper neighbour along dimension `d`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn shmcoll_create_cartesian(
    comm: Exclusive,
    dimensions: *const Dimension,
    dimension_count: usize,
    group: Option<&mut MaybeUninit<Option<Box<Comm>>>>,
) -> Code {
    create_subgroup(comm, group, |comm| {
        // SAFETY: the header requires `dimension_count` dimensions.
        let dimensions = unsafe { slice_from_raw(dimensions, dimension_count, "the array of dimensions") }?;
        let parse_dimension = |&Dimension { len, is_periodic }| {
            Ok(shmcoll::Dimension { len: to_non_negative(len, "the length of a dimension")?, is_periodic })
        };
        comm.create_cartesian(&dimensions.iter().map(parse_dimension).collect::<Result<Vec<_>>>()?).map(Some)
    })
}

/// The same ranks as a directed graph. All ranks call it. This rank receives from `sources` and sends to
/// `destinations`, each a rank or `SHMCOLL_NO_RANK`. Both ends must list an edge. Parallel edges match in
/// the order of the arrays.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn shmcoll_create_graph(
    comm: Exclusive,
    sources: *const c_int,
    source_count: usize,
    destinations: *const c_int,
    destination_count: usize,
    group: Option<&mut MaybeUninit<Option<Box<Comm>>>>,
) -> Code {
    create_subgroup(comm, group, |comm| {
        // SAFETY: the header requires `source_count` sources.
        let sources = unsafe { slice_from_raw(sources, source_count, "the array of sources") }?;
        // SAFETY: the header requires `destination_count` destinations.
        let destinations =
            unsafe { slice_from_raw(destinations, destination_count, "the array of destinations") }?;
        comm.create_graph(
            parse_neighbours(sources, "a source")?,
            parse_neighbours(destinations, "a destination")?,
        )
        .map(Some)
    })
}

fn parse_neighbours(ranks: &[c_int], name: &str) -> Result<Vec<Option<usize>>> {
    ranks
        .iter()
        .map(|&rank| (rank != SHMCOLL_NO_RANK).then(|| to_non_negative(rank, name)).transpose())
        .collect()
}

fn encode_neighbour(rank: &Option<usize>) -> c_int {
    rank.map_or(SHMCOLL_NO_RANK, |rank| rank as c_int)
}

/// Writes the number of `values` to `count`, and the first `capacity` of them to `array`.
unsafe fn write_array<T>(
    values: impl ExactSizeIterator<Item = T>,
    (array, capacity): (*mut T, usize),
    name: &str,
    count: Option<&mut MaybeUninit<usize>>,
) -> Result<()> {
    init_output(count, "count", values.len())?;
    check_array(array, capacity, name)?;
    for (index, value) in values.take(capacity).enumerate() {
        // SAFETY: the caller guarantees `capacity` writable elements.
        unsafe { array.add(index).write(value) };
    }
    Ok(())
}

/// The sender of each receive block of a neighbourhood collective, or `SHMCOLL_NO_RANK`. Sets `*count` to
/// their number, which is 0 without a topology, and writes the first `capacity` of them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn shmcoll_get_sources(
    comm: Option<&Comm>,
    sources: *mut c_int,
    capacity: usize,
    count: Option<&mut MaybeUninit<usize>>,
) -> Code {
    with_comm(comm, |comm| {
        let values = comm.sources().iter().map(encode_neighbour);
        // SAFETY: the header requires `capacity` elements.
        unsafe { write_array(values, (sources, capacity), "the array of sources", count) }
    })
}

/// The receiver of each send block, as `shmcoll_get_sources`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn shmcoll_get_destinations(
    comm: Option<&Comm>,
    destinations: *mut c_int,
    capacity: usize,
    count: Option<&mut MaybeUninit<usize>>,
) -> Code {
    with_comm(comm, |comm| {
        let values = comm.destinations().iter().map(encode_neighbour);
        // SAFETY: the header requires `capacity` elements.
        unsafe { write_array(values, (destinations, capacity), "the array of destinations", count) }
    })
}

/// The dimensions of the grid, with the chosen lengths. Sets `*count` to their number, which is 0 if `comm`
/// is not Cartesian, and writes the first `capacity` of them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn shmcoll_get_dimensions(
    comm: Option<&Comm>,
    dimensions: *mut Dimension,
    capacity: usize,
    count: Option<&mut MaybeUninit<usize>>,
) -> Code {
    with_comm(comm, |comm| {
        let encode_dimension =
            |&shmcoll::Dimension { len, is_periodic }| Dimension { len: len as c_int, is_periodic };
        let values = comm.dimensions().iter().map(encode_dimension);
        // SAFETY: the header requires `capacity` elements.
        unsafe { write_array(values, (dimensions, capacity), "the array of dimensions", count) }
    })
}

/// This rank's index along each dimension, as `shmcoll_get_dimensions`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn shmcoll_get_coordinates(
    comm: Option<&Comm>,
    coordinates: *mut c_int,
    capacity: usize,
    count: Option<&mut MaybeUninit<usize>>,
) -> Code {
    with_comm(comm, |comm| {
        let values = comm.coordinates().into_iter().map(|coordinate| coordinate as c_int);
        // SAFETY: the header requires `capacity` elements.
        unsafe { write_array(values, (coordinates, capacity), "the array of coordinates", count) }
    })
}
