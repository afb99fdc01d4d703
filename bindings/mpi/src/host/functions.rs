//! Wrappers for the host functions that the layer calls internally.
//!
//! The host validates handles, as it would without the layer, so a wrapper is `unsafe` only if it takes a
//! pointer.

use std::ffi::{CStr, c_int, c_void};

use shmcoll::{Error, ErrorKind};

use super::handle::Handle;
use crate::error::{CallError, CallResult};

/// Calls the named host function. Returns its error code, or `None` if the symbol is undefined.
macro_rules! call_host {
    ($name:expr, $($argument:expr => $type:ty),*) => {{
        static FUNCTION: $crate::host::Function = $crate::host::Function::new(concat!($name, "\0"));
        FUNCTION.address().map(|address| {
            std::mem::transmute::<usize, unsafe extern "C" fn($($type),*) -> std::ffi::c_int>(address)($($argument),*)
        })
    }};
}
pub(crate) use call_host;

fn check_return_code(name: &str, code: Option<c_int>) -> CallResult {
    match code {
        Some(0) => Ok(()),
        Some(code) => Err(CallError::Host(code as isize)),
        None => Err(Error::new(ErrorKind::System, format!("the host MPI has no {name}")).into()),
    }
}

/// Declares functions, with their trailing output arguments as results.
macro_rules! functions {
    ($(pub $($word:ident)+ = $symbol:literal($($name:ident: $type:ty),*) $(-> ($($out:ident: $kind:ty),*))?;)*) => {$(
        #[allow(unused_parens, clippy::too_many_arguments, clippy::double_parens)]
        pub $($word)+($($name: $type),*) -> CallResult<($($($kind),*)?)> {
            $($(let mut $out = <$kind>::default();)*)?
            // SAFETY: the signature is the MPI standard's, and the outputs have room for the results.
            let code = unsafe { call_host!($symbol, $($name => $type),* $($(, &raw mut $out => *mut $kind)*)?) };
            check_return_code($symbol, code).map(|()| ($($($out),*)?))
        }
    )*};
}

pub type CopyAttribute =
    unsafe extern "C" fn(Handle, c_int, *mut c_void, *mut c_void, *mut c_void, *mut c_int) -> c_int;
pub type DeleteAttribute = unsafe extern "C" fn(Handle, c_int, *mut c_void, *mut c_void) -> c_int;

functions! {
    pub fn comm_rank = "PMPI_Comm_rank"(comm: Handle) -> (rank: c_int);
    pub fn comm_size = "PMPI_Comm_size"(comm: Handle) -> (size: c_int);
    pub fn comm_remote_size = "PMPI_Comm_remote_size"(comm: Handle) -> (size: c_int);
    pub fn comm_test_inter = "PMPI_Comm_test_inter"(comm: Handle) -> (flag: c_int);
    pub fn comm_group = "PMPI_Comm_group"(comm: Handle) -> (group: Handle);
    pub fn comm_split = "PMPI_Comm_split"(comm: Handle, colour: c_int, key: c_int) -> (new_comm: Handle);
    pub fn comm_split_type = "PMPI_Comm_split_type"(comm: Handle, kind: c_int, key: c_int, info: Handle) -> (new_comm: Handle);
    pub fn comm_free = "PMPI_Comm_free"(comm: &mut Handle);
    pub fn comm_set_errhandler = "PMPI_Comm_set_errhandler"(comm: Handle, handler: Handle);
    pub fn comm_call_errhandler = "PMPI_Comm_call_errhandler"(comm: Handle, code: c_int);
    pub fn comm_create_keyval = "PMPI_Comm_create_keyval"(copy: CopyAttribute, delete: DeleteAttribute, key: &mut c_int, extra: usize);
    pub fn comm_get_attr = "PMPI_Comm_get_attr"(comm: Handle, key: c_int) -> (value: usize, found: c_int);
    pub unsafe fn comm_set_attr = "PMPI_Comm_set_attr"(comm: Handle, key: c_int, value: usize);
    pub unsafe fn comm_get_name = "PMPI_Comm_get_name"(comm: Handle, name: *mut u8) -> (len: c_int);
    pub unsafe fn comm_set_name = "PMPI_Comm_set_name"(comm: Handle, name: *const u8);
    pub fn group_free = "PMPI_Group_free"(group: &mut Handle);
    pub unsafe fn group_translate_ranks = "PMPI_Group_translate_ranks"(from: Handle, count: c_int, ranks: *const c_int, to: Handle, translated: *mut c_int);
    pub fn info_get_nkeys = "PMPI_Info_get_nkeys"(info: Handle) -> (key_count: c_int);
    pub unsafe fn info_get = "PMPI_Info_get"(info: Handle, key: *const u8, max_len: c_int, value: *mut u8) -> (found: c_int);
    pub fn initialized = "PMPI_Initialized"(flag: &mut c_int);
    pub fn finalized = "PMPI_Finalized"(flag: &mut c_int);
    pub fn query_thread = "PMPI_Query_thread"(level: &mut c_int);
    pub unsafe fn get_library_version = "PMPI_Get_library_version"(text: *mut u8) -> (len: c_int);

    pub fn type_size = "PMPI_Type_size_x"(datatype: Handle) -> (size: isize);
    pub fn type_extent = "PMPI_Type_get_extent_x"(datatype: Handle) -> (lower: isize, extent: isize);
    pub fn type_true_extent = "PMPI_Type_get_true_extent_x"(datatype: Handle) -> (lower: isize, extent: isize);
    pub fn type_envelope = "PMPI_Type_get_envelope"(datatype: Handle) -> (ints: c_int, addresses: c_int, types: c_int, combiner: c_int);
    pub fn type_envelope_c = "PMPI_Type_get_envelope_c"(datatype: Handle) -> (ints: i64, addresses: i64, counts: i64, types: i64, combiner: c_int);
    pub unsafe fn type_contents = "PMPI_Type_get_contents"(datatype: Handle, ints: c_int, addresses: c_int, types: c_int) -> (int: c_int, address: isize, inner: Handle);
    pub unsafe fn type_contents_c = "PMPI_Type_get_contents_c"(datatype: Handle, ints: i64, addresses: i64, counts: i64, types: i64) -> (int: c_int, address: isize, count: i64, inner: Handle);
    pub fn type_contiguous = "PMPI_Type_contiguous"(count: c_int, inner: Handle) -> (new_type: Handle);
    pub unsafe fn type_create_struct = "PMPI_Type_create_struct"(count: c_int, lengths: *const c_int, offsets: *const isize, types: *const usize) -> (new_type: Handle);
    pub fn type_commit = "PMPI_Type_commit"(datatype: &mut Handle);
    pub fn type_free = "PMPI_Type_free"(datatype: &mut Handle);
    pub unsafe fn pack = "PMPI_Pack"(from: *mut u8, count: c_int, datatype: Handle, to: *mut u8, capacity: c_int, position: &mut c_int, comm: Handle);
    pub unsafe fn unpack = "PMPI_Unpack"(from: *mut u8, len: c_int, position: &mut c_int, to: *mut u8, count: c_int, datatype: Handle, comm: Handle);
    pub fn op_commutative = "PMPI_Op_commutative"(op: Handle) -> (flag: c_int);
    pub unsafe fn reduce_local = "PMPI_Reduce_local"(left: *mut u8, right: *mut u8, count: c_int, datatype: Handle, op: Handle);

    pub unsafe fn isend = "PMPI_Isend"(buffer: *const u8, count: c_int, datatype: Handle, destination: c_int, tag: c_int, comm: Handle) -> (request: Handle);
    pub unsafe fn irecv = "PMPI_Irecv"(buffer: *mut u8, count: c_int, datatype: Handle, source: c_int, tag: c_int, comm: Handle) -> (request: Handle);
    pub unsafe fn request_get_status = "PMPI_Request_get_status"(request: Handle, flag: &mut c_int, status: usize);
    pub unsafe fn test = "PMPI_Test"(request: &mut Handle, flag: &mut c_int, status: usize);
    pub unsafe fn wait = "PMPI_Wait"(request: &mut Handle, status: usize);
    pub fn cancel = "PMPI_Cancel"(request: &mut Handle);
    pub unsafe fn iprobe = "PMPI_Iprobe"(source: c_int, tag: c_int, comm: Handle, flag: &mut c_int, status: usize);
    pub unsafe fn sendrecv = "PMPI_Sendrecv"(send: *mut u8, send_count: c_int, send_type: Handle, to: c_int, send_tag: c_int, receive: *mut u8, count: c_int, datatype: Handle, from: c_int, tag: c_int, comm: Handle, status: usize);
    pub fn barrier = "PMPI_Barrier"(comm: Handle);
    pub fn ibarrier = "PMPI_Ibarrier"(comm: Handle) -> (request: Handle);
    pub unsafe fn bcast = "PMPI_Bcast"(buffer: *mut u8, count: c_int, datatype: Handle, root: c_int, comm: Handle);
    pub unsafe fn reduce = "PMPI_Reduce"(send: *mut u8, receive: *mut u8, count: c_int, datatype: Handle, op: Handle, root: c_int, comm: Handle);
    pub unsafe fn allgather = "PMPI_Allgather"(send: *const u8, send_count: c_int, send_type: Handle, receive: *mut u8, count: c_int, datatype: Handle, comm: Handle);
    pub unsafe fn allgatherv = "PMPI_Allgatherv"(send: usize, send_count: c_int, send_type: Handle, receive: *mut u8, counts: *const c_int, offsets: *const c_int, datatype: Handle, comm: Handle);
}

/// The value of `key` in `info`, truncated to 63 bytes.
pub fn get_info_value(info: Handle, key: &CStr) -> CallResult<Option<String>> {
    let mut value = [0; 64];
    // SAFETY: `key` is a C string, and `value` has room for `max_len` bytes and a terminator.
    let found = unsafe { info_get(info, key.as_ptr().cast(), value.len() as c_int - 1, value.as_mut_ptr())? };
    Ok((found != 0).then(|| CStr::from_bytes_until_nul(&value).unwrap_or_default().to_string_lossy().into()))
}

/// The first line of `MPI_Get_library_version`.
pub fn get_library_version_line() -> String {
    // Twice the greatest `MPI_MAX_LIBRARY_VERSION_STRING` of any known host.
    let mut text = vec![0; 16384];
    // SAFETY: there is room for the text.
    _ = unsafe { get_library_version(text.as_mut_ptr()) };
    let text = CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy();
    text.lines().next().unwrap_or("no name").into()
}

/// A key for an attribute that duplicates of a communicator do not inherit.
pub fn create_attribute_key(delete: DeleteAttribute) -> CallResult<c_int> {
    type Opaque = *mut c_void;
    unsafe extern "C" fn skip_copy(
        _: Handle,
        _: c_int,
        _: Opaque,
        _: Opaque,
        _: Opaque,
        copy: *mut c_int,
    ) -> c_int {
        // SAFETY: the host passes the address of its flag.
        unsafe { *copy = 0 };
        0
    }
    let mut key = 0;
    comm_create_keyval(skip_copy, delete, &mut key, 0).map(|()| key)
}
