//! The identifiers and names of the intercepted collectives.

macro_rules! define_collective_ids {
    ($($name:ident,)*) => {
        /// A collective's index in [`NAMES`].
        #[derive(Clone, Copy)]
        #[allow(non_camel_case_types)]
        pub enum CollectiveId {
            $($name,)*
        }

        pub const NAMES: &[&str] = &[$(stringify!($name),)*];
    };
}

define_collective_ids! {
    MPI_Barrier,
    MPI_Bcast,
    MPI_Gather,
    MPI_Gatherv,
    MPI_Scatter,
    MPI_Scatterv,
    MPI_Allgather,
    MPI_Allgatherv,
    MPI_Alltoall,
    MPI_Alltoallv,
    MPI_Alltoallw,
    MPI_Reduce,
    MPI_Allreduce,
    MPI_Reduce_scatter_block,
    MPI_Reduce_scatter,
    MPI_Scan,
    MPI_Exscan,
}
