//! A value with its index, for minloc and maxloc.

use std::fmt;

use bytemuck::{Pod, Zeroable};

mod sealed {
    /// The padding that C inserts around the index.
    pub trait Padded {
        type BeforeIndex: bytemuck::Pod;
        type AfterIndex: bytemuck::Pod;
    }
}

/// The values that a [`Loc`] can hold: `f32`, `f64`, `i16`, `i32` and `i64`.
pub trait LocValue: Pod + PartialOrd + sealed::Padded {}

/// A value and its index, laid out like C's `struct { T value; int index; }`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Loc<T: LocValue> {
    /// What minloc and maxloc compare.
    pub value: T,
    before_index: T::BeforeIndex,
    /// The index of the value. Of two equal values, the one with the lower index is selected.
    pub index: i32,
    after_index: T::AfterIndex,
}

macro_rules! loc_values {
    ($($type:ty: $before:literal, $after:literal;)*) => {$(
        impl sealed::Padded for $type {
            type BeforeIndex = [u8; $before];
            type AfterIndex = [u8; $after];
        }
        impl LocValue for $type {}
        const _: () = assert!(size_of::<Loc<$type>>() == size_of::<$type>() + $before + 4 + $after);
    )*};
}

loc_values! {
    f32: 0, 0;
    f64: 0, 4;
    i16: 2, 0;
    i32: 0, 0;
    i64: 0, 4;
}

// SAFETY: every field is `Zeroable`.
unsafe impl<T: LocValue> Zeroable for Loc<T> {}
// SAFETY: every field is `Pod`, and `loc_values` asserts that there is no implicit padding.
unsafe impl<T: LocValue> Pod for Loc<T> {}

impl<T: LocValue> Loc<T> {
    /// `value`, found at `index`.
    pub fn new(value: T, index: i32) -> Self {
        Self { value, index, ..Self::zeroed() }
    }
}

impl<T: LocValue> Default for Loc<T> {
    fn default() -> Self {
        Self::zeroed()
    }
}

impl<T: LocValue> PartialEq for Loc<T> {
    fn eq(&self, other: &Self) -> bool {
        self.value == other.value && self.index == other.index
    }
}

impl<T: LocValue + fmt::Debug> fmt::Debug for Loc<T> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Loc").field("value", &self.value).field("index", &self.index).finish()
    }
}
