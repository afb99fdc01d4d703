//! The element types of buffers and reductions.

use std::any::TypeId;
use std::fmt;
use std::num::NonZeroU16;

use bytemuck::Pod;
use half::{bf16, f16};
use num_complex::Complex;

use super::Loc;

/// The bit position of the fingerprint in a [`DataType::code`].
pub const FINGERPRINT_SHIFT: u32 = 40;

/// Generates `DataType` from one row per built-in type: variant, Rust type, name.
macro_rules! data_types {
    ($($variant:ident: $type:ty = $name:literal,)*) => {
        /// The type of a buffer's elements.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum DataType {
            $(#[doc = concat!("`", stringify!($type), "`.")] $variant,)*
            /// Any other plain data, by its size in bytes.
            Opaque(u32),
            /// Plain data of a type that a binding can describe: see [`DataType::named`]. It matches an
            /// `Opaque` of its size, but no `Named` with another fingerprint.
            Named {
                /// The bytes in one element.
                size: u32,
                /// A hash of the type's description.
                fingerprint: NonZeroU16,
            },
        }

        /// Numbers the variants, which `as` cannot do for an enum with a field.
        enum Discriminant {
            $($variant,)*
            Opaque,
        }

        impl DataType {
            /// The data type of `T`. `usize` and `isize` map to the integers of the same width.
            #[inline]
            pub fn of<T: Pod>() -> Self {
                const { assert!(size_of::<T>() <= u32::MAX as usize, "an element must be under 4 GiB") };
                match TypeId::of::<T>() {
                    $(id if id == TypeId::of::<$type>() => Self::$variant,)*
                    id if id == TypeId::of::<usize>() => Self::U64,
                    id if id == TypeId::of::<isize>() => Self::I64,
                    _ => Self::Opaque(size_of::<T>() as u32),
                }
            }

            /// The bytes in one element.
            #[inline]
            pub const fn size(self) -> usize {
                match self {
                    $(Self::$variant => size_of::<$type>(),)*
                    Self::Opaque(size) | Self::Named { size, .. } => size as usize,
                }
            }

            /// A unique code below 2^56. Only a fingerprint uses bits 40 and above.
            #[inline]
            pub const fn code(self) -> u64 {
                match self {
                    $(Self::$variant => Discriminant::$variant as u64,)*
                    Self::Opaque(size) => (size as u64) << 8 | Discriminant::Opaque as u64,
                    Self::Named { size, fingerprint } => {
                        (fingerprint.get() as u64) << FINGERPRINT_SHIFT | (size as u64) << 8 | Discriminant::Opaque as u64
                    }
                }
            }

            /// The type whose [`code`](Self::code) this is, if any.
            pub fn from_code(code: u64) -> Option<Self> {
                let size = (code >> 8) as u32;
                let record = NonZeroU16::new((code >> FINGERPRINT_SHIFT) as u16)
                    .map_or(Self::Opaque(size), |fingerprint| Self::Named { size, fingerprint });
                [$(Self::$variant,)* record].into_iter().find(|candidate| candidate.code() == code)
            }
        }

        impl fmt::Display for DataType {
            fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                match self {
                    $(Self::$variant => formatter.pad($name),)*
                    Self::Opaque(size) => formatter.pad(&format!("{size}-byte records")),
                    Self::Named { size, fingerprint } => {
                        formatter.pad(&format!("{size}-byte elements with type fingerprint {fingerprint:04x}"))
                    }
                }
            }
        }
    };
}

data_types! {
    U8: u8 = "u8",
    I8: i8 = "i8",
    U16: u16 = "u16",
    I16: i16 = "i16",
    U32: u32 = "u32",
    I32: i32 = "i32",
    U64: u64 = "u64",
    I64: i64 = "i64",
    U128: u128 = "u128",
    I128: i128 = "i128",
    F16: f16 = "f16",
    BF16: bf16 = "bf16",
    F32: f32 = "f32",
    F64: f64 = "f64",
    ComplexF32: Complex<f32> = "complex f32",
    ComplexF64: Complex<f64> = "complex f64",
    F32Loc: Loc<f32> = "f32 with index",
    F64Loc: Loc<f64> = "f64 with index",
    I64Loc: Loc<i64> = "i64 with index",
    I32Loc: Loc<i32> = "i32 with index",
    I16Loc: Loc<i16> = "i16 with index",
}

impl DataType {
    /// The type of `size` bytes with this canonical `description`, such as `datetime64[s]`.
    pub fn named(size: u32, description: &str) -> Self {
        // FNV-1a, since ranks built by different compilers must compute the same hash.
        let step = |hash: u32, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193);
        let hash = description.bytes().fold(0x811c_9dc5, step);
        Self::Named { size, fingerprint: NonZeroU16::MIN.saturating_add((hash % u32::from(u16::MAX)) as u16) }
    }

    /// Whether two [codes](Self::code) are equal, or differ only in a fingerprint that one of them lacks.
    #[inline]
    pub(crate) fn codes_match(left: u64, right: u64) -> bool {
        left == right || left.min(right) == left.max(right) & ((1 << FINGERPRINT_SHIFT) - 1)
    }
}
