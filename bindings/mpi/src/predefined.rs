//! The predefined types and operations, which are looked up without a host call.

use shmcoll::DataType::{self, *};
use shmcoll::ReduceOp;

use crate::host::{self, Abi, Family, Handle, hash_to_slot};

/// The MPI standard's datatype groups, which determine the valid operations.
#[derive(Clone, Copy, PartialEq)]
pub enum Class {
    Integer,
    /// Fortran's integers, and those for addresses and counts: no logical operations.
    Index,
    Float,
    Complex,
    Logical,
    Byte,
    Pair,
    /// A pair whose padding is no part of its data.
    PaddedPair,
    Text,
}

impl Class {
    #[inline]
    pub fn supports(self, op: ReduceOp) -> bool {
        use {Class::*, ReduceOp::*};
        match op {
            Sum | Product => matches!(self, Integer | Index | Float | Complex),
            Min | Max => matches!(self, Integer | Index | Float),
            LogicalAnd | LogicalOr | LogicalXor => matches!(self, Integer | Logical),
            BitAnd | BitOr | BitXor => matches!(self, Integer | Index | Byte),
            MinLoc | MaxLoc => matches!(self, Pair | PaddedPair),
            Average => false,
        }
    }
}

/// Each type's MPICH handle and Open MPI symbol. The host reduces the opaque types.
const TYPES: &[(u32, &str, DataType, Class)] = &[
    (0x4c00_040a, "float", F32, Class::Float),
    (0x4c00_080b, "double", F64, Class::Float),
    (0x4c00_0405, "int", I32, Class::Integer),
    (0x4c00_010d, "byte", U8, Class::Byte),
    (0x4c00_0101, "char", U8, Class::Text),
    (0x4c00_040e, "wchar", U32, Class::Text),
    (0x4c00_010f, "packed", U8, Class::Text),
    (0x4c00_0118, "signed_char", I8, Class::Integer),
    (0x4c00_0102, "unsigned_char", U8, Class::Integer),
    (0x4c00_0203, "short", I16, Class::Integer),
    (0x4c00_0204, "unsigned_short", U16, Class::Integer),
    (0x4c00_0406, "unsigned", U32, Class::Integer),
    (0x4c00_0807, "long", I64, Class::Integer),
    (0x4c00_0808, "unsigned_long", U64, Class::Integer),
    (0x4c00_0809, "long_long_int", I64, Class::Integer),
    (0x4c00_0819, "unsigned_long_long", U64, Class::Integer),
    (0x4c00_0137, "int8_t", I8, Class::Integer),
    (0x4c00_0238, "int16_t", I16, Class::Integer),
    (0x4c00_0439, "int32_t", I32, Class::Integer),
    (0x4c00_083a, "int64_t", I64, Class::Integer),
    (0x4c00_013b, "uint8_t", U8, Class::Integer),
    (0x4c00_023c, "uint16_t", U16, Class::Integer),
    (0x4c00_043d, "uint32_t", U32, Class::Integer),
    (0x4c00_083e, "uint64_t", U64, Class::Integer),
    (0x4c00_0843, "aint", I64, Class::Index),
    (0x4c00_0844, "offset", I64, Class::Index),
    (0x4c00_0845, "count", I64, Class::Index),
    (0x4c00_100c, "long_double", Opaque(16), Class::Float),
    (0x4c00_013f, "c_bool", U8, Class::Logical),
    (0x4c00_0133, "cxx_bool", U8, Class::Logical),
    (0x4c00_0840, "c_float_complex", ComplexF32, Class::Complex),
    (0x4c00_1041, "c_double_complex", ComplexF64, Class::Complex),
    (0x4c00_2042, "c_long_double_complex", Opaque(32), Class::Complex),
    (0x4c00_0834, "cxx_cplex", ComplexF32, Class::Complex),
    (0x4c00_1035, "cxx_dblcplex", ComplexF64, Class::Complex),
    (0x4c00_2036, "cxx_ldblcplex", Opaque(32), Class::Complex),
    (0x4c00_0816, "2int", I32Loc, Class::Pair),
    (0x8c00_0000, "float_int", F32Loc, Class::Pair),
    (0x8c00_0001, "double_int", F64Loc, Class::PaddedPair),
    (0x8c00_0002, "long_int", I64Loc, Class::PaddedPair),
    (0x8c00_0003, "short_int", I16Loc, Class::PaddedPair),
    (0x8c00_0004, "longdbl_int", Opaque(32), Class::PaddedPair),
    (0x4c00_011a, "character", U8, Class::Text),
    (0x4c00_041d, "logical", Opaque(4), Class::Logical),
    (0x4c00_041b, "integer", I32, Class::Index),
    (0x4c00_012d, "integer1", I8, Class::Index),
    (0x4c00_022f, "integer2", I16, Class::Index),
    (0x4c00_0430, "integer4", I32, Class::Index),
    (0x4c00_0831, "integer8", I64, Class::Index),
    (0x4c00_041c, "real", F32, Class::Float),
    (0x4c00_0427, "real4", F32, Class::Float),
    (0x4c00_0829, "real8", F64, Class::Float),
    (0x4c00_081f, "dblprec", F64, Class::Float),
    (0x4c00_081e, "cplex", ComplexF32, Class::Complex),
    (0x4c00_0828, "complex8", ComplexF32, Class::Complex),
    (0x4c00_102a, "complex16", ComplexF64, Class::Complex),
    (0x4c00_1022, "dblcplex", ComplexF64, Class::Complex),
    (0x4c00_0820, "2integer", I32Loc, Class::Pair),
    (0x4c00_0821, "2real", Opaque(8), Class::Pair),
    (0x4c00_1023, "2dblprec", Opaque(16), Class::Pair),
];

/// The most used come first. The last two are for one-sided calls only.
const OPERATIONS: [(u32, &str, Option<ReduceOp>); 14] = [
    (0x5800_0003, "op_sum", Some(ReduceOp::Sum)),
    (0x5800_0001, "op_max", Some(ReduceOp::Max)),
    (0x5800_0002, "op_min", Some(ReduceOp::Min)),
    (0x5800_0004, "op_prod", Some(ReduceOp::Product)),
    (0x5800_0005, "op_land", Some(ReduceOp::LogicalAnd)),
    (0x5800_0007, "op_lor", Some(ReduceOp::LogicalOr)),
    (0x5800_0009, "op_lxor", Some(ReduceOp::LogicalXor)),
    (0x5800_0006, "op_band", Some(ReduceOp::BitAnd)),
    (0x5800_0008, "op_bor", Some(ReduceOp::BitOr)),
    (0x5800_000a, "op_bxor", Some(ReduceOp::BitXor)),
    (0x5800_000b, "op_minloc", Some(ReduceOp::MinLoc)),
    (0x5800_000c, "op_maxloc", Some(ReduceOp::MaxLoc)),
    (0x5800_000d, "op_replace", None),
    (0x5800_000e, "op_no_op", None),
];

#[derive(Clone, Copy)]
pub struct Type {
    key: usize,
    pub element: DataType,
    /// The size in memory, including padding.
    pub size: u32,
    pub class: Class,
}

const SLOTS: usize = 256;

pub struct Predefined {
    /// A hash table with linear probing.
    types: [Option<Type>; SLOTS],
    /// Indexed like [`OPERATIONS`].
    operations: [usize; OPERATIONS.len()],
}

impl Predefined {
    pub fn detect(abi: &Abi) -> Self {
        let mut types = [None; SLOTS];
        for &(value, name, element, class) in TYPES {
            // Fortran's sizes depend on how the host was built. MPICH has the size in the handle.
            let has_expected_size = |&handle: &Handle| {
                abi.family == Family::Mpich
                    || host::type_extent(handle).is_ok_and(|(_, extent)| extent as usize == element.size())
            };
            let Some(Handle(key)) = abi.family.handle(value, name).filter(has_expected_size) else {
                continue;
            };
            let mut slot = hash_to_slot(key, SLOTS);
            while types[slot].is_some() {
                slot = (slot + 1) % SLOTS;
            }
            types[slot] = Some(Type { key, element, size: element.size() as u32, class });
        }
        let operations =
            OPERATIONS.map(|(value, name, _)| abi.family.handle(value, name).unwrap_or_default().0);
        Self { types, operations }
    }

    #[inline]
    pub fn find_datatype(&self, key: usize) -> Option<&Type> {
        let mut slot = hash_to_slot(key, SLOTS);
        while self.types[slot].as_ref()?.key != key {
            slot = (slot + 1) % SLOTS;
        }
        self.types[slot].as_ref()
    }

    /// The size of a type whose memory layout equals its packed layout.
    #[inline]
    pub fn dense_size(&self, key: usize) -> Option<usize> {
        self.find_datatype(key)
            .filter(|known| known.class != Class::PaddedPair)
            .map(|known| known.size as usize)
    }

    /// Returns `None` for a user-defined operation, and `Some(None)` for a predefined one that is not a reduction.
    #[inline]
    pub fn find_operation(&self, key: usize) -> Option<Option<ReduceOp>> {
        self.operations.iter().position(|&known| known == key).map(|index| OPERATIONS[index].2)
    }
}
