//! The ABI differences between the MPICH family and Open MPI.

use std::ffi::c_int;
use std::sync::OnceLock;

use super::functions::get_library_version_line;
use super::handle::Handle;
use super::symbols::{find_variable, host_defines};

#[derive(Clone, Copy, PartialEq)]
pub enum Family {
    Mpich,
    OpenMpi,
}

/// The host's constants.
#[derive(Clone, Copy)]
pub struct Abi {
    pub family: Family,
    handle_bits: usize,
    pub world: Handle,
    pub comm_self: Handle,
    pub comm_null: Handle,
    pub type_null: Handle,
    pub op_null: Handle,
    pub info_null: Handle,
    pub errors_return: Handle,
    pub byte: Handle,
    pub uint64: Handle,
    pub sum: Handle,
    pub in_place: usize,
    pub status_ignore: usize,
    pub root: c_int,
    pub type_shared: c_int,
    /// `MPI_COMBINER_DUP` and `MPI_COMBINER_CONTIGUOUS` follow it.
    pub combiner_named: c_int,
    pub error_other: c_int,
}

pub const UNDEFINED: c_int = -32766;
pub const THREAD_MULTIPLE: c_int = 3;
pub const ERROR_COUNT: c_int = 2;

impl Family {
    /// A predefined handle, from its value in MPICH and its name in Open MPI.
    pub fn handle(self, value: u32, name: &str) -> Option<Handle> {
        match self {
            Self::Mpich => Some(Handle(value as usize)),
            Self::OpenMpi => find_variable(&format!("ompi_mpi_{name}")).map(Handle),
        }
    }

    fn detect() -> Option<Self> {
        let version = get_library_version_line();
        if host_defines(c"MPIR_Dup_fn") {
            return Some(Self::Mpich);
        }
        let known = ["Open MPI v4.", "Open MPI v5."].iter().any(|start| version.starts_with(start));
        (known && host_defines(c"OMPI_C_MPI_COMM_DUP_FN")).then_some(Self::OpenMpi)
    }
}

impl Abi {
    /// Returns `None` if the host's ABI is unknown.
    pub fn detect() -> Option<&'static Self> {
        static ABI: OnceLock<Option<Abi>> = OnceLock::new();
        ABI.get_or_init(|| Self::new(Family::detect()?)).as_ref()
    }

    fn new(family: Family) -> Option<Self> {
        let mpich = family == Family::Mpich;
        Some(Self {
            family,
            handle_bits: if mpich { u32::MAX as usize } else { usize::MAX },
            world: family.handle(0x4400_0000, "comm_world")?,
            comm_self: family.handle(0x4400_0001, "comm_self")?,
            comm_null: family.handle(0x0400_0000, "comm_null")?,
            type_null: family.handle(0x0c00_0000, "datatype_null")?,
            op_null: family.handle(0x1800_0000, "op_null")?,
            info_null: family.handle(0x1c00_0000, "info_null")?,
            errors_return: family.handle(0x5400_0001, "errors_return")?,
            byte: family.handle(0x4c00_010d, "byte")?,
            uint64: family.handle(0x4c00_083e, "uint64_t")?,
            sum: family.handle(0x5800_0003, "op_sum")?,
            in_place: if mpich { usize::MAX } else { 1 },
            status_ignore: if mpich { 1 } else { 0 },
            root: if mpich { -3 } else { -4 },
            type_shared: if mpich { 1 } else { 0 },
            combiner_named: if mpich { 1 } else { 0 },
            error_other: if mpich { 15 } else { 16 },
        })
    }

    #[inline]
    pub fn key(&self, handle: Handle) -> usize {
        handle.0 & self.handle_bits
    }

    /// Whether `handle` is the `null` of its kind, or zero.
    pub fn is_null(&self, handle: Handle, null: Handle) -> bool {
        [0, null.0].contains(&self.key(handle))
    }

    /// # Safety
    /// `handles` must be a C array of more than `index` handles.
    pub unsafe fn handle_at(&self, handles: *const u8, index: usize) -> Handle {
        // SAFETY: guaranteed by the caller, with the width that this host's handles have.
        Handle(unsafe {
            match self.family {
                Family::Mpich => *handles.cast::<u32>().add(index) as usize,
                Family::OpenMpi => *handles.cast::<usize>().add(index),
            }
        })
    }

    /// Two handles as a C array.
    pub fn make_handle_pair(&self, first: Handle, second: Handle) -> [usize; 2] {
        match self.family {
            Family::Mpich => [self.key(first) | self.key(second) << 32, 0],
            Family::OpenMpi => [first.0, second.0],
        }
    }
}
