//! Communicators with a process topology, on which the neighbourhood collectives run.

use std::iter::zip;

use super::groups::compute_hash;
use super::{Communicator, op};
use crate::topology::{Dimension, Neighbours, compute_coordinates};
use crate::transport::Collective;
use crate::{Error, ErrorKind, Result};

impl Communicator {
    /// Creates a communicator whose ranks form a row-major grid, like `MPI_Cart_create`. All ranks must call it
    /// with the same `dimensions`, and keep their numbers.
    ///
    /// The lengths must multiply to [`Self::size`]; those that are 0 are chosen to be as equal as possible. Blocks
    /// `2 * d` and `2 * d + 1` of a neighbourhood collective belong to the lower and upper neighbour along
    /// dimension `d`.
    pub fn create_cartesian(&mut self, dimensions: &[Dimension]) -> Result<Communicator> {
        self.create_topology(Neighbours::from_grid(self.rank(), self.size(), dimensions))
    }

    /// Creates a communicator whose ranks form a directed graph, like `MPI_Dist_graph_create_adjacent`. All
    /// ranks must call it, and keep their numbers.
    ///
    /// This rank receives from `sources` and sends to `destinations`, each a rank or `None`. Both ends must list
    /// an edge. A rank may appear several times, and may be this one.
    pub fn create_graph(
        &mut self,
        sources: impl IntoIterator<Item: Into<Option<usize>>>,
        destinations: impl IntoIterator<Item: Into<Option<usize>>>,
    ) -> Result<Communicator> {
        let sources = sources.into_iter().map(Into::into).collect();
        let destinations = destinations.into_iter().map(Into::into).collect();
        self.create_topology(Neighbours::from_graph((self.rank(), self.size()), sources, destinations))
    }

    /// The sender of each receive block of a neighbourhood collective; `None` past the edge of a grid. Empty
    /// without a topology.
    pub fn sources(&self) -> &[Option<usize>] {
        self.group.info().neighbours.as_ref().map_or(&[], |neighbours| &neighbours.sources)
    }

    /// The receiver of each send block, as [`Self::sources`].
    pub fn destinations(&self) -> &[Option<usize>] {
        self.group.info().neighbours.as_ref().map_or(&[], |neighbours| &neighbours.destinations)
    }

    /// The dimensions of its grid, with the chosen lengths. Empty if it is not Cartesian.
    pub fn dimensions(&self) -> &[Dimension] {
        self.group.info().neighbours.as_ref().map_or(&[], |neighbours| &neighbours.dimensions)
    }

    /// This rank's position along each of [`Self::dimensions`].
    pub fn coordinates(&self) -> Vec<usize> {
        compute_coordinates(self.rank(), self.dimensions())
    }

    fn create_topology(&self, neighbours: Result<Neighbours>) -> Result<Communicator> {
        self.check()?;
        let neighbours = neighbours.and_then(|neighbours| self.connect_neighbours(neighbours));
        self.duplicate_with(Some(neighbours.map_err(|error| self.fail(error))?))
    }

    /// Tells each rank which cells hold its blocks, and checks that both ends of every edge agree.
    fn connect_neighbours(&self, mut neighbours: Neighbours) -> Result<Neighbours> {
        let (rank, grid_hash) = (self.rank(), compute_hash(&neighbours.dimensions) as usize);
        let cells = neighbours.list_cells(self.size());
        let sent: Vec<_> = cells.into_iter().map(|[first, count]| [first, count, grid_hash]).collect();
        let mut received = sent.clone();
        self.run(op::make_send_receive_op::<[usize; 3], _, _>(
            Collective::EdgeExchange,
            &sent,
            &mut received,
            0,
        ))?;
        let make_error = |peer, message| Error::naming(ErrorKind::Mismatch, [rank, peer], message);
        if let Some(peer) = zip(&sent, &received).position(|(own, other)| own[2] != other[2]) {
            return Err(make_error(peer, format!("ranks {rank} and {peer} passed different dimensions")));
        }
        match neighbours.connect(received.into_iter().map(|[first, count, _]| [first, count]).collect()) {
            Ok(()) => Ok(neighbours),
            Err([peer, sent_count, expected_count]) => Err(make_error(
                peer,
                format!(
                    "rank {peer} lists rank {rank} as a destination {sent_count} times, \
                     but rank {rank} lists it as a source {expected_count} times"
                ),
            )),
        }
    }
}
