//! Process topologies and the neighbourhood collectives.

use std::iter::zip;

use pyo3::prelude::*;
use shmcoll::Collective::*;
use shmcoll::Dimension;

use crate::arguments::{Argument, SideArgs, or_none};
use crate::collectives::SubmitResult;
use crate::communicator::Communicator;
use crate::error::{invalid_argument, parse_non_negative, parse_non_negative_list};
use crate::signature::collective_methods;

fn parse_dimensions(lengths: &Bound<'_, PyAny>, periodic: Argument) -> PyResult<Vec<Dimension>> {
    let lengths = parse_non_negative_list("the length of a dimension", lengths)?;
    let count = lengths.len();
    let flags = periodic.map_or(Ok(vec![false; count]), |periodic| parse_periodic(periodic, count))?;
    Ok(zip(lengths, flags).map(|(len, is_periodic)| Dimension { len, is_periodic }).collect())
}

fn parse_periodic(periodic: &Bound<'_, PyAny>, dimension_count: usize) -> PyResult<Vec<bool>> {
    if let Ok(flag) = periodic.extract() {
        return Ok(vec![flag; dimension_count]);
    }
    let flags: PyResult<Vec<bool>> =
        periodic.try_iter().and_then(|flags| flags.map(|flag| flag?.extract()).collect());
    flags.ok().filter(|flags| flags.len() == dimension_count).ok_or_else(|| {
        invalid_argument(format!(
            "periodic must be a bool, or one bool for each of the {dimension_count} dimensions, not {periodic:?}"
        ))
    })
}

fn parse_neighbours(name: &str, ranks: &Bound<'_, PyAny>) -> PyResult<Vec<Option<usize>>> {
    let parse_rank =
        |rank: Bound<'_, PyAny>| (!rank.is_none()).then(|| parse_non_negative(name, &rank)).transpose();
    ranks.try_iter()?.map(|rank| parse_rank(rank?)).collect()
}

#[pymethods]
impl Communicator {
    /// The sender of each receive block of a neighbourhood collective, or None. Empty without a topology.
    #[getter]
    fn sources(&self) -> PyResult<Vec<Option<usize>>> {
        Ok(self.lock_open()?.sources().to_vec())
    }

    /// The receiver of each send block, as `sources`.
    #[getter]
    fn destinations(&self) -> PyResult<Vec<Option<usize>>> {
        Ok(self.lock_open()?.destinations().to_vec())
    }

    /// The number of ranks along each dimension of the grid. Empty if the communicator is not Cartesian.
    #[getter]
    fn dimensions(&self) -> PyResult<Vec<usize>> {
        Ok(self.lock_open()?.dimensions().iter().map(|dimension| dimension.len).collect())
    }

    /// Whether each of `dimensions` is periodic.
    #[getter]
    fn periodic(&self) -> PyResult<Vec<bool>> {
        Ok(self.lock_open()?.dimensions().iter().map(|dimension| dimension.is_periodic).collect())
    }

    /// This rank's index along each of `dimensions`.
    #[getter]
    fn coordinates(&self) -> PyResult<Vec<usize>> {
        Ok(self.lock_open()?.coordinates())
    }
}

collective_methods! {
    /// The same ranks as a row-major grid. The library chooses the lengths in `dimensions` that are 0.
    /// `periodic` is a bool, or one for each dimension.
    #[signature = "($self, dimensions, periodic=False)"]
    fn create_cartesian(comm, py, dimensions, periodic) -> PyResult<Self> {
        let comm = comm.get();
        let dimensions = parse_dimensions(&or_none(py, dimensions), periodic)
            .map_err(|cause| comm.reject_argument(py, "create_cartesian", cause))?;
        comm.run_blocking(py, |inner| inner.create_cartesian(&dimensions)).map(|inner| comm.wrap_subgroup(inner))
    }

    /// The same ranks as a directed graph. This rank receives from `sources` and sends to `destinations`, each
    /// a rank or None. Both ends must list an edge.
    #[signature = "($self, sources, destinations)"]
    fn create_graph(comm, py, sources, destinations) -> PyResult<Self> {
        let comm = comm.get();
        let parse_list = |name, ranks| {
            parse_neighbours(name, &or_none(py, ranks)).map_err(|cause| comm.reject_argument(py, "create_graph", cause))
        };
        let (sources, destinations) = (parse_list("a source", sources)?, parse_list("a destination", destinations)?);
        comm.run_blocking(py, |inner| inner.create_graph(sources, destinations)).map(|inner| comm.wrap_subgroup(inner))
    }

    /// Copies `send` to every destination. Block `i` of `out` comes from `sources[i]`, unless that is None.
    #[signature = "($self, send, out)"]
    fn neighbour_allgather(comm, py, send, out) -> SubmitResult {
        comm.get().submit_uniform(py, NeighbourAllgather, send, out, None, None)
    }

    /// A `neighbour_allgather` into an array with `counts`, or into a list of arrays.
    #[signature = "($self, send, out, *, counts=None, displacements=None)"]
    fn neighbour_allgatherv(comm, py, send, out, counts, displacements) -> SubmitResult {
        let out = SideArgs { array: out, counts, displacements };
        comm.get().collective(py, NeighbourAllgatherv, SideArgs::whole(send), out, None, None)
    }

    /// Block `i` of `send` goes to `destinations[i]`, and block `i` of `out` comes from `sources[i]`.
    #[signature = "($self, send, out)"]
    fn neighbour_alltoall(comm, py, send, out) -> SubmitResult {
        comm.get().submit_uniform(py, NeighbourAlltoall, send, out, None, None)
    }

    /// A `neighbour_alltoall` between arrays with counts, or lists of arrays.
    #[signature = "($self, send, out, *, send_counts=None, out_counts=None, send_displacements=None, out_displacements=None)"]
    fn neighbour_alltoallv(comm, py, send, out, send_counts, out_counts, send_displacements, out_displacements) -> SubmitResult {
        let send = SideArgs { array: send, counts: send_counts, displacements: send_displacements };
        let out = SideArgs { array: out, counts: out_counts, displacements: out_displacements };
        comm.get().collective(py, NeighbourAlltoallv, send, out, None, None)
    }

    /// A `neighbour_alltoall` between lists of views, which need not be contiguous and may belong to one array.
    #[signature = "($self, send, out)"]
    fn neighbour_alltoallw(comm, py, send, out) -> SubmitResult {
        comm.get().submit_uniform(py, NeighbourAlltoallw, send, out, None, None)
    }
}
