//! The benchmark's element types, input values and buffers.

use bytemuck::Pod;
use half::{bf16, f16};

use crate::{Communicator, Error, ErrorKind, Result, SharedBuffer};

pub trait Element: Pod + PartialEq + Send + Sync {
    /// Sums of integers that stay below this limit are exact, or wrap, in any order.
    const EXACT_SUM_LIMIT: u32;

    fn from_integer(number: u32) -> Self;
    fn add(self, other: Self) -> Self;
}

macro_rules! elements {
    ($($type:ty: $exact:expr, $from_integer:expr, $add:expr;)*) => {$(
        impl Element for $type {
            const EXACT_SUM_LIMIT: u32 = $exact;

            #[inline]
            fn from_integer(number: u32) -> Self {
                $from_integer(number as i32)
            }

            #[inline]
            fn add(self, other: Self) -> Self {
                $add(self, other)
            }
        }
    )*};
}

elements! {
    f32: 1 << f32::MANTISSA_DIGITS, |n| n as f32, std::ops::Add::add;
    f64: u32::MAX, f64::from, std::ops::Add::add;
    f16: 1 << f16::MANTISSA_DIGITS, |n| f16::from_f32(n as f32), std::ops::Add::add;
    bf16: 1 << bf16::MANTISSA_DIGITS, |n| bf16::from_f32(n as f32), std::ops::Add::add;
    i32: u32::MAX, i32::from, i32::wrapping_add;
    i64: u32::MAX, i64::from, i64::wrapping_add;
    u8: u32::MAX, |n| n as u8, u8::wrapping_add;
}

/// Generates small integers, hashed so that a misplaced block is detected.
#[derive(Clone, Copy)]
pub struct ValueGenerator {
    mask: u32,
}

impl ValueGenerator {
    /// Limits the values so that a sum of `addend_count` is exact in `T`. `None` if only zero qualifies.
    pub fn new<T: Element>(addend_count: usize) -> Option<Self> {
        let bits = (T::EXACT_SUM_LIMIT / addend_count as u32).checked_ilog2().filter(|&bits| bits > 0)?;
        Some(Self { mask: (1 << bits.min(10)) - 1 })
    }

    #[inline]
    pub fn generate(self, from: usize, i: usize, iteration: usize) -> u32 {
        (((i as u32).wrapping_mul(2654435761) >> 22) + from as u32 * 13 + iteration as u32) & self.mask
    }
}

/// Where buffers are allocated.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Source {
    /// The ordinary allocator
    Private,
    /// The shared heap
    Shared,
}

/// One buffer, padded by a cache line, with all pages faulted in.
pub enum Buffer<T: Pod> {
    Private(Vec<T>),
    Shared(SharedBuffer<T>),
}

impl<T: Pod> Buffer<T> {
    pub fn new(comm: &Communicator, source: Source, len: usize) -> Result<Self> {
        let len = len + 64 / size_of::<T>();
        let mut buffer = match source {
            Source::Shared => Self::Shared(comm.alloc(len)?),
            Source::Private => {
                let mut elements = Vec::new();
                elements.try_reserve_exact(len).map_err(|cause| {
                    Error::new(ErrorKind::OutOfResources, format!("cannot allocate {len} elements: {cause}"))
                })?;
                elements.resize(len, T::zeroed());
                Self::Private(elements)
            }
        };
        std::hint::black_box(buffer.elements()).fill(T::zeroed());
        Ok(buffer)
    }

    pub fn elements(&mut self) -> &mut [T] {
        match self {
            Self::Private(elements) => elements,
            Self::Shared(elements) => elements,
        }
    }
}
