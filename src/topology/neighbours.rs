//! A rank's neighbours in a Cartesian grid or a directed graph, as in MPI's process topologies.

use super::{add_modulo, subtract_modulo};
use crate::{Error, Result};

/// One axis of a Cartesian grid.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Dimension {
    /// The number of ranks along it. In an argument, 0 lets the library choose.
    pub len: usize,
    /// Its two ends are neighbours.
    pub is_periodic: bool,
}

/// The edges that start or end at one rank. `None` stands for a missing neighbour, whose block is not accessed.
#[derive(Clone, Default)]
pub struct Neighbours {
    /// Empty for a graph.
    pub dimensions: Vec<Dimension>,
    /// The sender of each receive block.
    pub sources: Vec<Option<usize>>,
    /// The receiver of each send block.
    pub destinations: Vec<Option<usize>>,
    /// The edges to other ranks, ordered by peer. An edge's position is its `cell`.
    pub outgoing: Vec<Edge>,
    /// The edges from other ranks, ordered by peer.
    pub incoming: Vec<Edge>,
    /// The send block and the receive block of each edge from this rank to itself.
    pub loops: Vec<(usize, usize)>,
    /// The other ranks at either end of an edge, each once.
    pub peers: Vec<usize>,
}

/// One end of an edge between two ranks.
#[derive(Clone, Copy)]
pub struct Edge {
    pub peer: usize,
    /// The index of its block in this rank's buffer.
    pub block: usize,
    /// Its position among the outgoing edges of its sender.
    pub cell: usize,
}

impl Neighbours {
    /// For `rank` of `size` in a row-major grid: the lower and then the upper neighbour along each dimension.
    pub fn from_grid(rank: usize, size: usize, dimensions: &[Dimension]) -> Result<Self> {
        let dimensions = complete_dimensions(size, dimensions)?;
        let (mut ranks, mut stride) = (Vec::new(), size);
        for (&Dimension { len, is_periodic }, own) in
            dimensions.iter().zip(compute_coordinates(rank, &dimensions))
        {
            stride /= len;
            let steps = [
                (subtract_modulo(own, 1 % len, len), own > 0),
                (add_modulo(own, 1 % len, len), own + 1 < len),
            ];
            ranks.extend(steps.map(|(other, is_inside)| {
                (is_inside || is_periodic).then_some(rank - own * stride + other * stride)
            }));
        }
        // A block sent upwards arrives from below, which matters where both neighbours are the same rank.
        Ok(Self { dimensions, ..Self::new(rank, ranks.clone(), ranks, |block| block ^ 1) })
    }

    /// For `rank` of `size` in a directed graph. Parallel edges match in the order of the lists.
    pub fn from_graph(
        (rank, size): (usize, usize),
        sources: Vec<Option<usize>>,
        destinations: Vec<Option<usize>>,
    ) -> Result<Self> {
        match sources.iter().chain(&destinations).flatten().find(|&&peer| peer >= size) {
            Some(peer) => Err(Error::invalid(format!("neighbour {peer} is not one of the {size} ranks"))),
            None => Ok(Self::new(rank, sources, destinations, |block| block)),
        }
    }

    /// Parallel outgoing edges match in the order of `get_send_key(block)`.
    fn new(
        rank: usize,
        sources: Vec<Option<usize>>,
        destinations: Vec<Option<usize>>,
        get_send_key: fn(usize) -> usize,
    ) -> Self {
        let list_edges = |ranks: &[Option<usize>], get_key: fn(usize) -> usize| -> (Vec<Edge>, Vec<Edge>) {
            let make_edge =
                |(block, peer): (usize, &Option<usize>)| Some(Edge { peer: (*peer)?, block, cell: 0 });
            let mut edges: Vec<_> = ranks.iter().enumerate().filter_map(make_edge).collect();
            edges.sort_by_key(|edge| (edge.peer, get_key(edge.block)));
            edges.into_iter().partition(|edge| edge.peer != rank)
        };
        let (mut outgoing, loop_starts) = list_edges(&destinations, get_send_key);
        let (incoming, loop_ends) = list_edges(&sources, |block| block);
        outgoing.iter_mut().enumerate().for_each(|(cell, edge)| edge.cell = cell);
        let loops = loop_starts.iter().zip(&loop_ends).map(|(start, end)| (start.block, end.block)).collect();
        let mut peers: Vec<_> = outgoing.iter().chain(&incoming).map(|edge| edge.peer).collect();
        peers.sort_unstable();
        peers.dedup();
        Self { dimensions: Vec::new(), sources, destinations, outgoing, incoming, loops, peers }
    }

    /// For each of `size` ranks, the cell of the first edge to it and the number of edges to it.
    pub fn list_cells(&self, size: usize) -> Vec<[usize; 2]> {
        let mut cells = vec![[0; 2]; size];
        self.destinations.iter().flatten().for_each(|&peer| cells[peer][1] += 1);
        self.outgoing.iter().rev().for_each(|edge| cells[edge.peer][0] = edge.cell);
        cells
    }

    /// Sets the cells of the incoming edges from `cells`, each sender's entry for this rank in its
    /// [`Self::list_cells`]. Fails with a sender, its number of edges, and the number that this rank expects.
    pub fn connect(&mut self, mut cells: Vec<[usize; 2]>) -> Result<(), [usize; 3]> {
        let mut expected_counts = vec![0; cells.len()];
        self.sources.iter().flatten().for_each(|&peer| expected_counts[peer] += 1);
        if let Some(peer) = (0..cells.len()).find(|&peer| cells[peer][1] != expected_counts[peer]) {
            return Err([peer, cells[peer][1], expected_counts[peer]]);
        }
        for edge in &mut self.incoming {
            edge.cell = cells[edge.peer][0];
            cells[edge.peer][0] += 1;
        }
        Ok(())
    }
}

/// The position of `rank` in a row-major grid.
pub fn compute_coordinates(mut rank: usize, dimensions: &[Dimension]) -> Vec<usize> {
    let mut coordinates = vec![0; dimensions.len()];
    for (coordinate, dimension) in coordinates.iter_mut().zip(dimensions).rev() {
        (*coordinate, rank) = (rank % dimension.len, rank / dimension.len);
    }
    coordinates
}

/// Replaces the lengths of 0 so that the grid has `size` ranks, like `MPI_Dims_create`.
fn complete_dimensions(size: usize, dimensions: &[Dimension]) -> Result<Vec<Dimension>> {
    let lengths: Vec<_> = dimensions.iter().map(|dimension| dimension.len).collect();
    let fixed_size = lengths.iter().fold(1usize, |product, &len| product.saturating_mul(len.max(1)));
    let free_count = lengths.iter().filter(|&&len| len == 0).count();
    let factors = size.is_multiple_of(fixed_size).then(|| factorize(size / fixed_size, free_count, size));
    let mut factors = factors.flatten().ok_or_else(|| {
        Error::invalid(format!("a grid with dimensions {lengths:?} cannot have exactly {size} ranks"))
    })?;
    let complete = |&dimension: &Dimension| match dimension.len {
        0 => Dimension { len: factors.pop().unwrap_or(1), ..dimension },
        _ => dimension,
    };
    Ok(dimensions.iter().map(complete).collect())
}

/// At most `count` ascending factors of `product`, none above `max_factor`, with the largest as small as possible.
fn factorize(product: usize, count: usize, max_factor: usize) -> Option<Vec<usize>> {
    if product == 1 {
        return Some(Vec::new());
    }
    let other_count = count.checked_sub(1)?;
    (2..=max_factor.min(product)).filter(|&factor| product.is_multiple_of(factor)).find_map(|factor| {
        let mut factors = factorize(product / factor, other_count, factor)?;
        factors.push(factor);
        Some(factors)
    })
}
