//! The collectives on arrays. Arguments arrive unconverted, so that a bad one can fail the group.

use pyo3::prelude::*;
use shmcoll::Collective::{self, *};
use shmcoll::Op;

use crate::arguments::{Argument, ArgumentParser, SideArgs, or_none};
use crate::array::Access;
use crate::communicator::{Communicator, Mode};
use crate::request::Request;
use crate::signature::collective_methods;

pub type SubmitResult = PyResult<Py<PyAny>>;

impl Communicator {
    #[inline(always)]
    pub fn collective(
        &self,
        py: Python<'_>,
        collective: Collective,
        send: SideArgs,
        out: SideArgs,
        op: Argument,
        root: Argument,
    ) -> SubmitResult {
        let inner = self.lock_open()?;
        let mut parser = ArgumentParser::new(&inner, self.mode != Mode::Blocking);
        match parser.collective(collective, send, out, op, root) {
            Ok(call) => {
                // SAFETY: the caller holds the arguments during a blocking call, and a request holds `retained`.
                let op = unsafe { Op::raw_collective(call) };
                Self::submit(py, self.mode, &inner, op, parser.retained, |_| Ok(py.None()))
            }
            Err(cause) => Err(self.reject_argument(py, collective.name(), cause)),
        }
    }

    #[inline(always)]
    pub fn submit_uniform(
        &self,
        py: Python<'_>,
        collective: Collective,
        send: Argument,
        out: Argument,
        op: Argument,
        root: Argument,
    ) -> SubmitResult {
        self.collective(py, collective, SideArgs::whole(send), SideArgs::whole(out), op, root)
    }

    fn start_any_root(&self, py: Python<'_>, array: Argument) -> PyResult<Request> {
        let inner = self.lock_open()?;
        let mut parser = ArgumentParser::new(&inner, true);
        let (receive, extent) = parser
            .whole(&or_none(py, array), Access::Write)
            .map_err(|cause| self.reject_argument(py, AnyRootBroadcast.name(), cause))?;
        let element = parser.element();
        // SAFETY: the request holds `retained`.
        let op = unsafe {
            Op::raw_collective(shmcoll::raw::Call {
                receive,
                ..shmcoll::raw::Call::new(AnyRootBroadcast, element.data)
            })
        };
        Ok(Request::new(py, &inner, op, parser.retained, self.mode != Mode::Persistent)?
            .rootless(extent, element))
    }
}

collective_methods! {
    /// Completes once all ranks have called it.
    #[signature = "($self)"]
    fn barrier(comm, py) -> SubmitResult {
        comm.get().submit_uniform(py, Barrier, None, None, None, None)
    }

    /// Copies the root's `array` into every other rank's.
    #[signature = "($self, array, root=0)"]
    fn broadcast(comm, py, array, root) -> SubmitResult {
        comm.get().submit_uniform(py, Broadcast, None, array, None, root)
    }

    /// Starts a broadcast into `array` whose root is the rank that later calls `become_root`.
    #[signature = "($self, array)"]
    fn broadcast_any_root(comm, py, array) -> PyResult<Request> {
        comm.get().start_any_root(py, array)
    }

    /// Reduces all ranks' `send` into the root's `out`, or in place without one.
    #[signature = "($self, send, out=None, op='sum', root=0)"]
    fn reduce(comm, py, send, out, op, root) -> SubmitResult {
        comm.get().submit_uniform(py, Reduce, send, out, op, root)
    }

    /// Reduces all ranks' `send` into every rank's `out`, or in place without one.
    #[signature = "($self, send, out=None, op='sum')"]
    fn allreduce(comm, py, send, out, op) -> SubmitResult {
        comm.get().submit_uniform(py, Allreduce, send, out, op, None)
    }

    /// Reduces the `send` of this rank and all lower ones.
    #[signature = "($self, send, out=None, op='sum')"]
    fn scan(comm, py, send, out, op) -> SubmitResult {
        comm.get().submit_uniform(py, Scan, send, out, op, None)
    }

    /// Reduces the `send` of all lower ranks. Rank 0's result is unchanged.
    #[signature = "($self, send, out=None, op='sum')"]
    fn exscan(comm, py, send, out, op) -> SubmitResult {
        comm.get().submit_uniform(py, Exscan, send, out, op, None)
    }

    /// Reduces all ranks' `send` and gives each rank an equal block of the result.
    #[signature = "($self, send, out, op='sum')"]
    fn reduce_scatter(comm, py, send, out, op) -> SubmitResult {
        comm.get().submit_uniform(py, ReduceScatter, send, out, op, None)
    }

    /// A `reduce_scatter` in which rank `i` gets `counts[i]` elements.
    #[signature = "($self, send, out, op='sum', *, counts)"]
    fn reduce_scatterv(comm, py, send, out, op, counts) -> SubmitResult {
        let out = SideArgs { counts, ..SideArgs::whole(out) };
        comm.get().collective(py, ReduceScatterv, SideArgs::whole(send), out, op, None)
    }

    /// Gathers each rank's `send` into its block of the root's `out`.
    #[signature = "($self, send, out=None, root=0)"]
    fn gather(comm, py, send, out, root) -> SubmitResult {
        comm.get().submit_uniform(py, Gather, send, out, None, root)
    }

    /// A `gather` into an array with `counts`, or into a list of arrays.
    #[signature = "($self, send, out=None, root=0, *, counts=None, displacements=None)"]
    fn gatherv(comm, py, send, out, root, counts, displacements) -> SubmitResult {
        let out = SideArgs { array: out, counts, displacements };
        comm.get().collective(py, Gatherv, SideArgs::whole(send), out, None, root)
    }

    /// Sends each rank its block of the root's `send`.
    #[signature = "($self, send, out, root=0)"]
    fn scatter(comm, py, send, out, root) -> SubmitResult {
        comm.get().submit_uniform(py, Scatter, send, out, None, root)
    }

    /// A `scatter` from an array with `counts`, or from a list of arrays.
    #[signature = "($self, send, out, root=0, *, counts=None, displacements=None)"]
    fn scatterv(comm, py, send, out, root, counts, displacements) -> SubmitResult {
        let send = SideArgs { array: send, counts, displacements };
        comm.get().collective(py, Scatterv, send, SideArgs::whole(out), None, root)
    }

    /// A `gather` to every rank.
    #[signature = "($self, send, out)"]
    fn allgather(comm, py, send, out) -> SubmitResult {
        comm.get().submit_uniform(py, Allgather, send, out, None, None)
    }

    /// A `gatherv` to every rank.
    #[signature = "($self, send, out, *, counts=None, displacements=None)"]
    fn allgatherv(comm, py, send, out, counts, displacements) -> SubmitResult {
        let out = SideArgs { array: out, counts, displacements };
        comm.get().collective(py, Allgatherv, SideArgs::whole(send), out, None, None)
    }

    /// Block `j` of rank `i`'s `send` becomes block `i` of rank `j`'s `out`.
    #[signature = "($self, send, out)"]
    fn alltoall(comm, py, send, out) -> SubmitResult {
        comm.get().submit_uniform(py, Alltoall, send, out, None, None)
    }

    /// An `alltoall` between arrays with counts, or lists of arrays.
    #[signature = "($self, send, out, *, send_counts=None, out_counts=None, send_displacements=None, out_displacements=None)"]
    fn alltoallv(comm, py, send, out, send_counts, out_counts, send_displacements, out_displacements) -> SubmitResult {
        let send = SideArgs { array: send, counts: send_counts, displacements: send_displacements };
        let out = SideArgs { array: out, counts: out_counts, displacements: out_displacements };
        comm.get().collective(py, Alltoallv, send, out, None, None)
    }

    /// An `alltoall` between lists of views, which need not be contiguous.
    #[signature = "($self, send, out)"]
    fn alltoallw(comm, py, send, out) -> SubmitResult {
        comm.get().submit_uniform(py, Alltoallw, send, out, None, None)
    }
}
