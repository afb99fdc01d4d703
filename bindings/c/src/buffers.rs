//! Validation of C pointers, counts and layouts, and their conversion to buffers.

use std::ffi::c_void;
use std::sync::Arc;

use shmcoll::raw::{Buffer, Indices, Span};
use shmcoll::{DataType, Index, Layout, Result};

use crate::elements::{Type, UserOperation, parse_data_type};
use crate::errors::invalid_argument;

/// Elements that a call reads. They must not change until it has finished.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Input(*const c_void);

/// Elements that a call writes. They must not be accessed until it has finished.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Output(*mut c_void);

/// A count or a displacement for each block, in elements: `SHMCOLL_COUNTS(array)`. The array is not
/// copied, so it must stay unchanged for the lifetime of the call or its request.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Counts {
    values: *const c_void,
    /// 4 for `int32_t`, or 8 for `int64_t` and `size_t`.
    width: usize,
}

/// `len` elements from `offset` on.
#[repr(C)]
pub struct Run {
    offset: usize,
    len: usize,
}

/// The layout of a block in a buffer, in elements. The call copies it.
#[repr(C)]
pub struct BlockLayout {
    /// The first run.
    first: Run,
    /// The number of runs. Without `runs`, 0 is rejected unless `first` is empty.
    count: usize,
    /// The distance between the starts of consecutive runs: a tile's leading dimension.
    stride: usize,
    /// If not null, the `count` runs, in place of `first` and `stride`.
    runs: *const Run,
}

/// Library-owned data that an operation points to, which must outlive it.
#[derive(Default)]
pub struct RetainedArguments {
    layouts: Vec<Vec<Layout>>,
    pub operation: Option<Arc<UserOperation>>,
    /// The buffer of an any-root broadcast.
    pub any_root_buffer: Option<Span>,
}

/// `SHMCOLL_IN_PLACE`.
const IN_PLACE: usize = usize::MAX;

/// A call's send or receive pointer, with its name for error messages.
#[derive(Clone, Copy)]
pub struct UserBuffer {
    start: *mut u8,
    name: &'static str,
}

impl From<Input> for UserBuffer {
    fn from(input: Input) -> Self {
        Self { start: input.0.cast_mut().cast(), name: "the send buffer" }
    }
}

impl From<Output> for UserBuffer {
    fn from(output: Output) -> Self {
        Self { start: output.0.cast(), name: "the receive buffer" }
    }
}

impl UserBuffer {
    pub fn is_in_place(self) -> bool {
        self.start.addr() == IN_PLACE
    }

    /// `count` units of `unit` bytes.
    #[inline]
    pub fn span(self, count: usize, unit: usize) -> Result<Span> {
        let name = self.name;
        match count.checked_mul(unit).filter(|&bytes| bytes <= isize::MAX as usize) {
            _ if self.is_in_place() => Err(invalid_argument(format!("{name} cannot be in place"))),
            None => Err(invalid_argument(format!("the length of {name} overflows, or is negative"))),
            Some(1..) if self.start.is_null() => Err(invalid_argument(format!("{name} is null"))),
            // SAFETY: only C constructs an `Input` or an `Output`, which the header requires to cover these bytes.
            Some(bytes) => Ok(unsafe { Span::new(self.start, bytes) }),
        }
    }
}

/// Validates the pointer and length of a C array. It may be null if it is empty.
pub fn check_array<T>(start: *const T, len: usize, name: &str) -> Result<()> {
    match len {
        0 => Ok(()),
        _ if start.is_null() || !start.is_aligned() => {
            Err(invalid_argument(format!("{name} is null or misaligned")))
        }
        _ if len > isize::MAX as usize / size_of::<T>() => {
            Err(invalid_argument(format!("the length of {name} overflows")))
        }
        _ => Ok(()),
    }
}

/// A C array. It may be null if it is empty.
pub unsafe fn slice_from_raw<'a, T>(start: *const T, len: usize, name: &str) -> Result<&'a [T]> {
    check_array(start, len, name)?;
    // SAFETY: the caller guarantees `len` elements.
    Ok(if len == 0 { &[] } else { unsafe { std::slice::from_raw_parts(start, len) } })
}

/// A validated array of counts.
pub enum CountSlice<'a> {
    I32(&'a [i32]),
    I64(&'a [i64]),
}

impl CountSlice<'_> {
    /// A negative value counts as 0 here, and is reported when the call is validated.
    pub fn get(&self, rank: usize) -> usize {
        match self {
            Self::I32(values) => values[rank].max(0) as usize,
            Self::I64(values) => values[rank].max(0) as usize,
        }
    }

    pub fn indices(&self) -> Indices {
        fn to_indices(values: &[impl Index]) -> Indices {
            // SAFETY: the header requires the array of a `Counts` to outlive the operation.
            unsafe { Indices::new(values) }
        }
        match self {
            Self::I32(values) => to_indices(values),
            Self::I64(values) => to_indices(values),
        }
    }
}

impl Counts {
    pub fn as_slice(&self, rank_count: usize, name: &str) -> Result<CountSlice<'_>> {
        // SAFETY: only C constructs a `Counts`, with a value of this width for each rank.
        unsafe {
            match self.width {
                4 => slice_from_raw(self.values.cast(), rank_count, name).map(CountSlice::I32),
                8 => slice_from_raw(self.values.cast(), rank_count, name).map(CountSlice::I64),
                width => Err(invalid_argument(format!("{name} has values of {width} bytes, not of 4 or 8"))),
            }
        }
    }
}

impl BlockLayout {
    fn layout(&self) -> Result<Layout> {
        if self.runs.is_null() {
            if self.count == 0 && self.first.len > 0 {
                return Err(invalid_argument(format!(
                    "a layout has first.len {} but count 0; set count to 1 for a single run, or first.len to 0 for none",
                    self.first.len
                )));
            }
            return Ok(Layout::strided(self.first.offset, self.first.len, self.count, self.stride));
        }
        // SAFETY: only C constructs a `BlockLayout`, with `count` runs.
        let runs = unsafe { slice_from_raw(self.runs, self.count, "runs") }?;
        Ok(Layout::blocks(runs.iter().map(|run| (run.offset, run.len))))
    }
}

/// Builds the buffers of one call.
pub struct Buffers {
    pub element: DataType,
    /// The number of ranks with a block in the next buffer: all of them, or the destinations or sources.
    pub rank_count: usize,
    pub retained: RetainedArguments,
}

impl Buffers {
    #[inline]
    pub fn new(element: Type, rank_count: usize) -> Result<Self> {
        Ok(Self { element: parse_data_type(element)?, rank_count, retained: RetainedArguments::default() })
    }

    /// `count` elements.
    #[inline]
    pub fn single_block(&self, user_buffer: impl Into<UserBuffer>, count: usize) -> Result<Buffer> {
        unless_in_place(user_buffer, |user_buffer| {
            user_buffer.span(count, self.element.size()).map(Buffer::whole)
        })
    }

    /// `count` elements for each rank.
    #[inline]
    pub fn block_per_rank(&self, user_buffer: impl Into<UserBuffer>, count: usize) -> Result<Buffer> {
        self.single_block(user_buffer, count.saturating_mul(self.rank_count))
    }

    pub fn counted(
        &self,
        user_buffer: impl Into<UserBuffer>,
        counts: Counts,
        displacements: Counts,
    ) -> Result<Buffer> {
        unless_in_place(user_buffer, |user_buffer| {
            let counts = counts.as_slice(self.rank_count, "the array of counts")?;
            let displacements = displacements.as_slice(self.rank_count, "the array of displacements")?;
            let used = (0..self.rank_count).filter(|&rank| counts.get(rank) > 0);
            let end = used.map(|rank| displacements.get(rank) + counts.get(rank)).max().unwrap_or(0);
            Ok(Buffer::counted(
                user_buffer.span(end, self.element.size())?,
                counts.indices(),
                displacements.indices(),
            ))
        })
    }

    /// A layout for each rank.
    pub unsafe fn laid_out(
        &mut self,
        user_buffer: impl Into<UserBuffer>,
        block_layouts: *const BlockLayout,
    ) -> Result<Buffer> {
        unless_in_place(user_buffer, |user_buffer| {
            // SAFETY: the caller guarantees a valid array.
            let block_layouts =
                unsafe { slice_from_raw(block_layouts, self.rank_count, "the array of layouts") }?;
            let layouts = block_layouts.iter().map(BlockLayout::layout).collect::<Result<Vec<_>>>()?;
            let end = layouts.iter().map(|layout| layout.extent().end).max().unwrap_or(0);
            Ok(self.retain_layouts(user_buffer.span(end, self.element.size())?, layouts))
        })
    }

    /// `count` elements, or those of them that `layout` selects.
    #[inline]
    pub fn message(
        &mut self,
        user_buffer: impl Into<UserBuffer>,
        count: usize,
        layout: Option<&BlockLayout>,
    ) -> Result<Buffer> {
        let span = user_buffer.into().span(count, self.element.size())?;
        layout.map_or(Ok(Buffer::whole(span)), |layout| Ok(self.retain_layouts(span, vec![layout.layout()?])))
    }

    fn retain_layouts(&mut self, span: Span, layouts: Vec<Layout>) -> Buffer {
        // SAFETY: `retained` outlives the operation, and moving a vector leaves its elements in place.
        let buffer = unsafe { Buffer::laid_out(span, &layouts) };
        self.retained.layouts.push(layouts);
        buffer
    }
}

#[inline]
fn unless_in_place(
    user_buffer: impl Into<UserBuffer>,
    build: impl FnOnce(UserBuffer) -> Result<Buffer>,
) -> Result<Buffer> {
    let user_buffer = user_buffer.into();
    if user_buffer.is_in_place() { Ok(Buffer::IN_PLACE) } else { build(user_buffer) }
}
