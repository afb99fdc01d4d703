//! The interposed MPI functions. Their safety contracts are the MPI standard's.
#![allow(non_snake_case, clippy::too_many_arguments)]

use std::ffi::{c_int, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};

use shmcoll::{Collective, Error};

use crate::big_count::{
    self, Narrow, get_group_size, get_peer_count, get_peer_count_at_root, get_peer_count_unless_in_place,
};
use crate::collective_id::{CollectiveId, NAMES};
use crate::comm_state::CommState;
use crate::data_movement::{BufferArgs, CountedArgs, Datatypes};
use crate::error::{CallError, CallResult, print_message};
use crate::host::{self, Handle, call_host};
use crate::layer::Layer;
use crate::reductions::Operands;
use crate::{heap, registry, setup};

/// Runs a collective and returns its error code, or `None` to fall back to the host.
#[inline(always)]
fn intercept(
    collective: CollectiveId,
    comm: Handle,
    run: impl FnOnce(&CommState) -> CallResult,
) -> Option<c_int> {
    let layer = Layer::get().or_else(|| setup::start_layer_late(comm))?;
    let mut state = None;
    let result = catch_unwind(AssertUnwindSafe(|| {
        let state = *state.insert(registry::get_comm_state(layer, comm)?);
        state.drive_host_periodically()?;
        run(state)
    }));
    let fallback = match result.unwrap_or_else(|panic| Err(Error::from_panic(&*panic).into())) {
        Ok(()) => None,
        Err(CallError::Fallback(reason)) => Some(reason),
        Err(error) => return Some(raise_error(layer, collective, comm, state, error)),
    };
    if let Some(report) = &layer.report {
        report.record_call(collective, fallback);
    }
    fallback.is_none().then_some(0)
}

/// Reports `error` to standard error, to waiting peers and to the communicator's error handler.
#[cold]
fn raise_error(
    layer: &Layer,
    collective: CollectiveId,
    comm: Handle,
    state: Option<&CommState>,
    error: CallError,
) -> c_int {
    let code = if let CallError::Host(code) = error { code as c_int } else { layer.abi.error_other };
    let error = Error::from(error);
    print_message(format_args!("{}: {error}", NAMES[collective as usize]));
    state.map(|state| state.local.fail(error));
    _ = host::comm_call_errhandler(comm, code);
    code
}

/// Aborts, as the dynamic linker would for an undefined symbol.
#[cold]
fn abort_on_missing_symbol(name: &str) -> c_int {
    print_message(format_args!("{name} was called, but no library in the process defines it"));
    std::process::abort()
}

/// Forwards a call to the definition that the program would have reached without the layer.
macro_rules! forward {
    ($name:ident($($argument:expr => $type:ty),*)) => {
        call_host!(stringify!($name), $($argument => $type),*).unwrap_or_else(|| abort_on_missing_symbol(stringify!($name)))
    };
}

/// Defines each collective's `int` and big-count forms, in which `N` is the type of counts and
/// displacements. An array is followed by its length.
macro_rules! collectives {
    ($state:ident, $comm:ident; $(
        $name:ident, $big:ident($($argument:ident: $type:ty $(= $len:expr)?),*) => $run:expr;
    )*) => {
        mod int_forms {
            use super::*;
            type N = c_int;
            $(
                #[unsafe(no_mangle)]
                unsafe extern "C" fn $name($($argument: $type,)* $comm: Handle) -> c_int {
                    // SAFETY: the program's arguments are forwarded with the meaning that MPI gives them.
                    unsafe {
                        intercept(CollectiveId::$name, $comm, |$state| $run)
                            .unwrap_or_else(|| forward!($name($($argument => $type,)* $comm => Handle)))
                    }
                }
            )*
        }

        mod big_forms {
            use super::*;
            type N = i64;
            $(
                #[unsafe(no_mangle)]
                unsafe extern "C" fn $big($($argument: $type,)* $comm: Handle) -> c_int {
                    // SAFETY: as for the `int` form, and each array has the length given for it.
                    unsafe {
                        intercept(CollectiveId::$name, $comm, |$state| $run)
                            .or_else(|| call_host!(stringify!($big), $($argument => $type,)* $comm => Handle))
                            .or_else(|| {
                                let arrays = &mut Vec::new();
                                let ($($argument,)*) = ($($argument.narrow(0 $(+ $len)?, arrays)?,)*);
                                Some(forward!($name($($argument => <$type as Narrow>::Narrowed,)* $comm => Handle)))
                            })
                            .unwrap_or_else(|| big_count::raise_count_overflow(stringify!($big), $comm))
                    }
                }
            )*
        }
    };
}

collectives! {
    state, comm;

    MPI_Bcast, MPI_Bcast_c(buffer: *mut u8, count: N, datatype: Handle, root: c_int)
        => state.broadcast(BufferArgs::new(buffer, count, datatype), root);

    MPI_Gather, MPI_Gather_c(
        send: *mut u8, send_count: N, send_type: Handle, receive: *mut u8, count: N, datatype: Handle, root: c_int
    ) => state.gather(BufferArgs::new(send, send_count, send_type), BufferArgs::new(receive, count, datatype), root);

    MPI_Gatherv, MPI_Gatherv_c(
        send: *mut u8, send_count: N, send_type: Handle,
        receive: *mut u8, counts: *const N = get_peer_count_at_root(comm, root), offsets: *const N = get_peer_count_at_root(comm, root),
        datatype: Handle, root: c_int
    ) => state.gather_or_scatter_counted(
        Collective::Gatherv,
        BufferArgs::new(send, send_count, send_type),
        CountedArgs::new(receive, counts, offsets, Datatypes::Uniform(datatype)),
        Some(root),
    );

    MPI_Scatter, MPI_Scatter_c(
        send: *mut u8, send_count: N, send_type: Handle, receive: *mut u8, count: N, datatype: Handle, root: c_int
    ) => state.scatter(BufferArgs::new(send, send_count, send_type), BufferArgs::new(receive, count, datatype), root);

    MPI_Scatterv, MPI_Scatterv_c(
        send: *mut u8, counts: *const N = get_peer_count_at_root(comm, root), offsets: *const N = get_peer_count_at_root(comm, root),
        send_type: Handle, receive: *mut u8, count: N, datatype: Handle, root: c_int
    ) => state.gather_or_scatter_counted(
        Collective::Scatterv,
        BufferArgs::new(receive, count, datatype),
        CountedArgs::new(send, counts, offsets, Datatypes::Uniform(send_type)),
        Some(root),
    );

    MPI_Allgather, MPI_Allgather_c(
        send: *mut u8, send_count: N, send_type: Handle, receive: *mut u8, count: N, datatype: Handle
    ) => state.allgather(BufferArgs::new(send, send_count, send_type), BufferArgs::new(receive, count, datatype));

    MPI_Allgatherv, MPI_Allgatherv_c(
        send: *mut u8, send_count: N, send_type: Handle,
        receive: *mut u8, counts: *const N = get_peer_count(comm), offsets: *const N = get_peer_count(comm), datatype: Handle
    ) => state.gather_or_scatter_counted(
        Collective::Allgatherv,
        BufferArgs::new(send, send_count, send_type),
        CountedArgs::new(receive, counts, offsets, Datatypes::Uniform(datatype)),
        None,
    );

    MPI_Alltoall, MPI_Alltoall_c(
        send: *mut u8, send_count: N, send_type: Handle, receive: *mut u8, count: N, datatype: Handle
    ) => state.alltoall(BufferArgs::new(send, send_count, send_type), BufferArgs::new(receive, count, datatype));

    MPI_Alltoallv, MPI_Alltoallv_c(
        send: *mut u8, send_counts: *const N = get_peer_count_unless_in_place(comm, send),
        send_offsets: *const N = get_peer_count_unless_in_place(comm, send), send_type: Handle,
        receive: *mut u8, counts: *const N = get_peer_count(comm), offsets: *const N = get_peer_count(comm), datatype: Handle
    ) => state.alltoall_counted(
        CountedArgs::new(send, send_counts, send_offsets, Datatypes::Uniform(send_type)),
        CountedArgs::new(receive, counts, offsets, Datatypes::Uniform(datatype)),
    );

    MPI_Alltoallw, MPI_Alltoallw_c(
        send: *mut u8, send_counts: *const N = get_peer_count_unless_in_place(comm, send),
        send_offsets: *const N = get_peer_count_unless_in_place(comm, send), send_types: *const u8,
        receive: *mut u8, counts: *const N = get_peer_count(comm), offsets: *const N = get_peer_count(comm), types: *const u8
    ) => state.alltoall_counted(
        CountedArgs::new(send, send_counts, send_offsets, Datatypes::PerRank(send_types)),
        CountedArgs::new(receive, counts, offsets, Datatypes::PerRank(types)),
    );

    MPI_Reduce, MPI_Reduce_c(send: *mut u8, receive: *mut u8, count: N, datatype: Handle, op: Handle, root: c_int)
        => state.reduce(Operands::new(send, receive, datatype, op), count, Some(root));

    MPI_Allreduce, MPI_Allreduce_c(send: *mut u8, receive: *mut u8, count: N, datatype: Handle, op: Handle)
        => state.reduce(Operands::new(send, receive, datatype, op), count, None);

    MPI_Reduce_scatter_block, MPI_Reduce_scatter_block_c(
        send: *mut u8, receive: *mut u8, count: N, datatype: Handle, op: Handle
    ) => state.reduce_scatter_block(Operands::new(send, receive, datatype, op), count);

    MPI_Reduce_scatter, MPI_Reduce_scatter_c(
        send: *mut u8, receive: *mut u8, counts: *const N = get_group_size(comm), datatype: Handle, op: Handle
    ) => state.reduce_scatter(Operands::new(send, receive, datatype, op), counts);

    MPI_Scan, MPI_Scan_c(send: *mut u8, receive: *mut u8, count: N, datatype: Handle, op: Handle)
        => state.scan(Collective::Scan, Operands::new(send, receive, datatype, op), count);

    MPI_Exscan, MPI_Exscan_c(send: *mut u8, receive: *mut u8, count: N, datatype: Handle, op: Handle)
        => state.scan(Collective::Exscan, Operands::new(send, receive, datatype, op), count);
}

#[unsafe(no_mangle)]
unsafe extern "C" fn MPI_Barrier(comm: Handle) -> c_int {
    // SAFETY: the program's argument is forwarded unchanged.
    intercept(CollectiveId::MPI_Barrier, comm, CommState::barrier)
        .unwrap_or_else(|| unsafe { forward!(MPI_Barrier(comm => Handle)) })
}

/// Defines the functions that run a communicator's delete callbacks.
macro_rules! destructors {
    ($($name:ident),*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(comm: *mut u8) -> c_int {
            // SAFETY: the program's argument is forwarded unchanged.
            let free = || unsafe { forward!($name(comm => *mut u8)) };
            let Some(layer) = Layer::get().filter(|_| !comm.is_null()) else { return free() };
            // SAFETY: it points to a handle.
            registry::with_freeing_comm(layer, unsafe { layer.abi.handle_at(comm, 0) }, free)
        }
    )*};
}

// Fortran bindings call the `PMPI_` forms.
destructors!(MPI_Comm_free, MPI_Comm_disconnect, PMPI_Comm_free, PMPI_Comm_disconnect);

/// Defines the functions that would overwrite the marker name of a communicator that is being freed.
macro_rules! name_setters {
    ($($name:ident),*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(comm: Handle, name: *const u8) -> c_int {
            if Layer::get().is_some_and(|layer| registry::has_freed_name(layer, comm)) {
                return 0;
            }
            // SAFETY: the program's arguments are forwarded unchanged.
            unsafe { forward!($name(comm => Handle, name => *const u8)) }
        }
    )*};
}

name_setters!(MPI_Comm_set_name, PMPI_Comm_set_name);

fn start_layer_on_success(code: c_int) -> c_int {
    if code == 0 {
        setup::start_layer(false);
    }
    code
}

#[unsafe(no_mangle)]
unsafe extern "C" fn MPI_Init(argc: *mut c_int, argv: *mut c_void) -> c_int {
    // SAFETY: the program's arguments are forwarded unchanged.
    start_layer_on_success(unsafe { forward!(MPI_Init(argc => *mut c_int, argv => *mut c_void)) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn MPI_Init_thread(
    argc: *mut c_int,
    argv: *mut c_void,
    required: c_int,
    provided: *mut c_int,
) -> c_int {
    // SAFETY: the program's arguments are forwarded unchanged.
    start_layer_on_success(unsafe {
        forward!(MPI_Init_thread(argc => *mut c_int, argv => *mut c_void, required => c_int, provided => *mut c_int))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn MPI_Alloc_mem(len: isize, info: Handle, start: *mut *mut u8) -> c_int {
    // SAFETY: `start` is the program's output pointer, and the arguments are forwarded unchanged.
    unsafe {
        match (!start.is_null()).then(|| catch_unwind(|| heap::allocate(len, info)).ok()?).flatten() {
            Some(buffer) => start.write(buffer),
            None => return forward!(MPI_Alloc_mem(len => isize, info => Handle, start => *mut *mut u8)),
        }
    }
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn MPI_Free_mem(start: *mut u8) -> c_int {
    // Only dropping a heap buffer can panic, and the host must not free that address.
    let in_heap = catch_unwind(|| heap::free(start)).unwrap_or(true);
    // SAFETY: a buffer that is not the heap's came from the host.
    if in_heap { 0 } else { unsafe { forward!(MPI_Free_mem(start => *mut u8)) } }
}
