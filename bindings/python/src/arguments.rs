//! Conversion of a collective's Python arguments to a `Call`.

use pyo3::prelude::*;
use pyo3::types::{PyList, PyTuple};
use shmcoll::Collective::{self, *};
use shmcoll::Layout;
use shmcoll::raw::{Buffer, Call, Indices};

use crate::array::{self, Access, StridedView};
use crate::element::Element;
use crate::error::{LayoutError, invalid_argument, parse_non_negative, parse_non_negative_list};
use crate::extent::{Extent, Owners};
use crate::reduction::get_reducer;

pub type Argument<'a, 'py> = Option<&'a Bound<'py, PyAny>>;

/// The object that the caller passed, for a parameter where None is a value like any other.
pub fn or_none<'py>(py: Python<'py>, argument: Argument<'_, 'py>) -> Bound<'py, PyAny> {
    argument.cloned().unwrap_or_else(|| py.None().into_bound(py))
}

/// The unvalidated send or receive arguments of a collective.
#[derive(Clone, Copy, Default)]
pub struct SideArgs<'a, 'py> {
    pub array: Argument<'a, 'py>,
    pub counts: Argument<'a, 'py>,
    pub displacements: Argument<'a, 'py>,
}

impl<'a, 'py> SideArgs<'a, 'py> {
    #[inline(always)]
    pub fn whole(array: Argument<'a, 'py>) -> Self {
        Self { array, counts: None, displacements: None }
    }
}

/// Owns everything that an operation points to. Moving it invalidates none of those pointers.
#[derive(Default)]
pub struct RetainedArguments {
    pub owners: Owners,
    indices: Vec<Vec<usize>>,
    layouts: Vec<Vec<Layout>>,
}

/// The number of blocks in a buffer, and the noun for their owners in error messages.
type BlockOwners = (usize, &'static str);

/// The validated send or receive buffer of a collective.
struct Side {
    buffer: Buffer,
    extent: Extent,
    /// Each rank's block, for the forms with counts or layouts.
    blocks: Vec<Extent>,
}

impl Side {
    const ABSENT: Self = Self { buffer: Buffer::IN_PLACE, extent: Extent::EMPTY, blocks: Vec::new() };

    fn extents(&self) -> &[Extent] {
        if self.blocks.is_empty() { std::slice::from_ref(&self.extent) } else { &self.blocks }
    }

    fn block(&self, rank: usize, size: usize) -> Extent {
        let len = self.extent.len / size;
        self.blocks.get(rank).copied().unwrap_or(Extent { start: self.extent.start + rank * len, len })
    }
}

/// Parses the arguments of one operation.
///
/// The results point into the arguments and into [`Self::retained`], which must both outlive them. With
/// `retains_arguments`, `retained` also holds references to the arguments.
pub struct ArgumentParser<'a> {
    comm: &'a shmcoll::Communicator,
    rank: usize,
    size: usize,
    retains_arguments: bool,
    element: Option<Element>,
    pub retained: RetainedArguments,
}

impl<'a> ArgumentParser<'a> {
    #[inline(always)]
    pub fn new(comm: &'a shmcoll::Communicator, retains_arguments: bool) -> Self {
        Self {
            comm,
            rank: comm.rank(),
            size: comm.size(),
            retains_arguments,
            element: None,
            retained: RetainedArguments::default(),
        }
    }

    #[inline(always)]
    pub fn element(&self) -> Element {
        self.element.unwrap_or(Element::BYTE)
    }

    #[inline(always)]
    pub fn collective(
        &mut self,
        collective: Collective,
        send: SideArgs,
        out: SideArgs,
        op: Argument,
        root: Argument,
    ) -> PyResult<Call> {
        let root = root.map_or(Ok(0), |root| parse_non_negative("root", root))?;
        if root >= self.size {
            return Err(invalid_argument(format!("root {root} is not one of the {} ranks", self.size)));
        }
        let is_reduction =
            matches!(collective, Reduce | Allreduce | Scan | Exscan | ReduceScatter | ReduceScatterv);
        let is_neighbourhood = matches!(
            collective,
            NeighbourAllgather
                | NeighbourAllgatherv
                | NeighbourAlltoall
                | NeighbourAlltoallv
                | NeighbourAlltoallw
        );
        let (is_root, none) = (root == self.rank, SideArgs::default());
        let (send, out) = match collective {
            Gather | Gatherv if !is_root => (send, none),
            Scatter | Scatterv if !is_root => (none, out),
            Reduce if !is_root => (SideArgs::whole(send.array.or(out.array)), none),
            Reduce | Allreduce | Scan | Exscan if out.array.is_none() => (none, send),
            _ => (send, out),
        };
        let missing = match collective {
            Barrier => None,
            Gather | Gatherv | Reduce if !is_root => send.array.is_none().then_some("send"),
            Scatter | Scatterv if is_root => send.array.is_none().then_some("send"),
            ReduceScatter | ReduceScatterv if send.array.is_none() => Some("send"),
            _ if is_neighbourhood && send.array.is_none() => Some("send"),
            _ => out.array.is_none().then_some("receive into"),
        };
        if let Some(purpose) = missing {
            return Err(invalid_argument(format!("rank {} needs an array to {purpose}", self.rank)));
        }
        let access = if collective == Broadcast && is_root { Access::Read } else { Access::Write };
        let counts = out.counts;
        let [receivers, senders] = match is_neighbourhood {
            true => [(self.comm.destinations().len(), "destination"), (self.comm.sources().len(), "source")],
            false => [(self.size, "rank"); 2],
        };
        let is_send_counted = matches!(collective, Scatterv | Alltoallv | NeighbourAlltoallv);
        let is_out_counted =
            matches!(collective, Gatherv | Allgatherv | Alltoallv | NeighbourAllgatherv | NeighbourAlltoallv);
        let mut send = self.parse_side(send, Access::Read, collective, is_send_counted, receivers)?;
        let mut out = self.parse_side(out, access, collective, is_out_counted, senders)?;
        if send.extent.overlaps(out.extent) {
            self.resolve_overlap(collective, &mut send, &mut out)?;
        }
        if collective == ReduceScatterv {
            let counts = self.parse_counts(counts)?;
            // SAFETY: see the type's contract.
            out.buffer = Buffer::packed(unsafe { out.extent.span() }, self.retain_indices(counts));
        }
        let element = self.element();
        let reducer = if is_reduction { Some(get_reducer(op, element)?) } else { None };
        Ok(Call { collective, element: element.data, send: send.buffer, receive: out.buffer, root, reducer })
    }

    /// Makes the call in-place if one buffer is this rank's block of the other. Rejects any other overlap.
    #[cold]
    fn resolve_overlap(&self, collective: Collective, send: &mut Side, out: &mut Side) -> PyResult<()> {
        let local_block = |side: &Side| side.block(self.rank, self.size);
        match collective {
            Gather | Gatherv | Allgather | Allgatherv if send.extent == local_block(out) => {
                *send = Side::ABSENT
            }
            Scatter | Scatterv if out.extent == local_block(send) => *out = Side::ABSENT,
            Reduce | Allreduce | Scan | Exscan | Alltoall if send.extent == out.extent => {
                *send = Side::ABSENT
            }
            // Views with gaps may interleave, so the library compares their elements.
            Alltoallw | NeighbourAlltoallw => {}
            _ if send
                .extents()
                .iter()
                .any(|sent| out.extents().iter().any(|&received| sent.overlaps(received))) =>
            {
                return Err(LayoutError::new_err("the send and receive arrays overlap"));
            }
            _ => {}
        }
        Ok(())
    }

    #[inline(always)]
    fn parse_side(
        &mut self,
        side_args: SideArgs,
        access: Access,
        collective: Collective,
        counted: bool,
        block_owners: BlockOwners,
    ) -> PyResult<Side> {
        match side_args.array {
            None => Ok(Side::ABSENT),
            Some(views) if matches!(collective, Alltoallw | NeighbourAlltoallw) => {
                self.parse_views(views, access, block_owners)
            }
            Some(array) if counted => self.parse_counted(array, side_args, access, block_owners),
            Some(array) => {
                let (buffer, extent) = self.whole(array, access)?;
                Ok(Side { buffer, extent, blocks: Vec::new() })
            }
        }
    }

    #[inline(always)]
    pub fn whole(&mut self, array: &Bound<'_, PyAny>, access: Access) -> PyResult<(Buffer, Extent)> {
        let extent = self.parse_array(array, access, self.retains_arguments)?;
        // SAFETY: see the type's contract.
        Ok((Buffer::whole(unsafe { extent.span() }), extent))
    }

    #[inline(always)]
    fn parse_array(
        &mut self,
        array: &Bound<'_, PyAny>,
        access: Access,
        retains_arguments: bool,
    ) -> PyResult<Extent> {
        let (extent, element) =
            array::get_contiguous_extent(array, access, retains_arguments, &mut self.retained.owners)?;
        self.check_element_type(element).map(|()| extent)
    }

    #[inline(always)]
    fn check_element_type(&mut self, element: Element) -> PyResult<()> {
        match self.element.replace(element) {
            Some(other) if other != element => Err(invalid_argument(format!(
                "the arrays have different element types: {other} and {element}"
            ))),
            _ => Ok(()),
        }
    }

    /// An array with counts, or a list with an array for each rank.
    fn parse_counted(
        &mut self,
        array: &Bound<'_, PyAny>,
        side_args: SideArgs,
        access: Access,
        block_owners: BlockOwners,
    ) -> PyResult<Side> {
        let (extent, blocks, counts, displacements);
        if array.is_instance_of::<PyList>() || array.is_instance_of::<PyTuple>() {
            if side_args.counts.or(side_args.displacements).is_some() {
                return Err(invalid_argument("a list of arrays takes no counts or displacements"));
            }
            blocks = self.parse_per_rank(array, block_owners, |parser, array| {
                // Another thread could empty the list.
                parser.retained.owners.push(array.clone().unbind());
                parser.parse_array(array, access, parser.retains_arguments)
            })?;
            extent = Extent::bounding(&blocks);
            counts = blocks.iter().map(|block| block.len / self.element_size()).collect();
            displacements = self.compute_offsets(&blocks, extent)?;
        } else {
            extent = self.parse_array(array, access, self.retains_arguments)?;
            counts = self.parse_counts(side_args.counts)?;
            displacements = match side_args.displacements {
                Some(displacements) => parse_non_negative_list("a displacement", displacements)?,
                None => counts
                    .iter()
                    .scan(0usize, |next, &count| Some(std::mem::replace(next, next.saturating_add(count))))
                    .collect(),
            };
            let bytes = |elements: usize| elements.saturating_mul(self.element_size());
            let block = |(&offset, &count)| Extent {
                start: extent.start.saturating_add(bytes(offset)),
                len: bytes(count),
            };
            blocks = displacements.iter().zip(&counts).map(block).collect();
        }
        // SAFETY: see the type's contract. Of the bytes between the arrays of a list, none is used.
        let span = unsafe { extent.span() };
        Ok(Side {
            buffer: Buffer::counted(span, self.retain_indices(counts), self.retain_indices(displacements)),
            extent,
            blocks,
        })
    }

    /// A list with a view for each rank.
    fn parse_views(
        &mut self,
        views: &Bound<'_, PyAny>,
        access: Access,
        block_owners: BlockOwners,
    ) -> PyResult<Side> {
        let views = self.parse_per_rank(views, block_owners, |parser, view| {
            let view = StridedView::from_object(
                view,
                access,
                parser.retains_arguments,
                &mut parser.retained.owners,
            )?;
            parser.check_element_type(view.element).map(|()| view)
        })?;
        let blocks: Vec<_> = views.iter().map(|view| view.extent).collect();
        let extent = Extent::bounding(&blocks);
        let layouts: Vec<_> = views
            .iter()
            .zip(self.compute_offsets(&blocks, extent)?)
            .map(|(view, offset)| view.layout(offset))
            .collect();
        // SAFETY: as in `parse_counted`, and the layouts go into `retained`.
        let buffer = unsafe { Buffer::laid_out(extent.span(), &layouts) };
        self.retained.layouts.push(layouts);
        Ok(Side { buffer, extent, blocks })
    }

    fn parse_per_rank<T>(
        &mut self,
        list: &Bound<'_, PyAny>,
        (block_count, owner): BlockOwners,
        mut parse_item: impl FnMut(&mut Self, &Bound<'_, PyAny>) -> PyResult<T>,
    ) -> PyResult<Vec<T>> {
        let all: Vec<T> = list.try_iter()?.map(|item| parse_item(self, &item?)).collect::<PyResult<_>>()?;
        if all.len() != block_count {
            return Err(invalid_argument(format!(
                "expected {block_count} arrays, one per {owner}, but got {}",
                all.len()
            )));
        }
        Ok(all)
    }

    /// At least 1, to avoid division by zero. The library rejects zero-sized elements.
    fn element_size(&self) -> usize {
        self.element().data.size().max(1)
    }

    /// The offsets of `blocks` in `extent`, in elements.
    fn compute_offsets(&self, blocks: &[Extent], extent: Extent) -> PyResult<Vec<usize>> {
        let offset = |block: &Extent| match if block.len == 0 { 0 } else { block.start - extent.start } {
            bytes if bytes.is_multiple_of(self.element_size()) => Ok(bytes / self.element_size()),
            _ => Err(LayoutError::new_err(
                "the offsets between the list's arrays are not multiples of the element size; use slices of one array",
            )),
        };
        blocks.iter().map(offset).collect()
    }

    fn parse_counts(&self, counts: Argument) -> PyResult<Vec<usize>> {
        parse_non_negative_list(
            "a count",
            counts.ok_or_else(|| invalid_argument("an array needs a count for each block"))?,
        )
    }

    fn retain_indices(&mut self, values: Vec<usize>) -> Indices {
        // SAFETY: the values go into `retained`, where they stay unchanged.
        let indices = unsafe { Indices::new(&values) };
        self.retained.indices.push(values);
        indices
    }
}
