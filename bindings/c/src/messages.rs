//! Messages and multicast.

use std::ffi::c_int;
use std::mem::MaybeUninit;

use shmcoll::{Op, Result};

use crate::buffers::{BlockLayout, Buffers, Input, Output};
use crate::comm::{Comm, parse_ranks, with_comm};
use crate::elements::{Type, parse_data_type};
use crate::errors::{Code, to_non_negative};
use crate::requests::{Form, Status, report};

/// In place of a rank: receive from whichever rank sends first.
pub const SHMCOLL_ANY_SOURCE: c_int = -1;

pub fn parse_source(from: c_int) -> Result<Option<usize>> {
    (from != SHMCOLL_ANY_SOURCE).then(|| to_non_negative(from, "from")).transpose()
}

/// Sends the `count` elements of `data`, or those of them that `layout` selects if it is not null.
/// Messages from one rank to another with the same tag arrive in order. A send may wait for its receive.
#[unsafe(no_mangle)]
pub extern "C" fn shmcoll_send(
    comm: Option<&Comm>,
    data: Input,
    count: usize,
    layout: Option<&BlockLayout>,
    r#type: Type,
    to: c_int,
    tag: u32,
    form: Form,
) -> Code {
    with_comm(comm, |comm| {
        let build = || {
            let mut buffers = Buffers::new(r#type, 1)?;
            let (data, to) = (buffers.message(data, count, layout)?, to_non_negative(to, "to")?);
            // SAFETY: the header's contract covers the caller's memory, and `retained` owns the rest.
            Ok((unsafe { Op::raw_send(data, buffers.element, to, tag) }, buffers.retained))
        };
        form.submit(comm, build).map(drop)
    })
}

/// A send to each of `ranks`, through one copy in shared memory. Any receive call matches it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn shmcoll_multicast(
    comm: Option<&Comm>,
    data: Input,
    count: usize,
    layout: Option<&BlockLayout>,
    r#type: Type,
    ranks: *const c_int,
    rank_count: usize,
    tag: u32,
    form: Form,
) -> Code {
    with_comm(comm, |comm| {
        let build = || {
            let mut buffers = Buffers::new(r#type, 1)?;
            let data = buffers.message(data, count, layout)?;
            // SAFETY: the header's contract covers the caller's memory, and `retained` owns the rest.
            let op =
                unsafe { Op::raw_multicast(data, buffers.element, parse_ranks(ranks, rank_count)?, tag) };
            Ok((op, buffers.retained))
        };
        form.submit(comm, build).map(drop)
    })
}

/// Receives into the `count` elements of `buffer`, or those of them that `layout` selects. A message that
/// is too long or has another type is an error, and stays queued. `SHMCOLL_U8` on either side
/// matches any type, and records match by size. `status` is for the blocking form.
#[unsafe(no_mangle)]
pub extern "C" fn shmcoll_receive(
    comm: Option<&Comm>,
    buffer: Output,
    count: usize,
    layout: Option<&BlockLayout>,
    r#type: Type,
    from: c_int,
    tag: u32,
    status: Option<&mut MaybeUninit<Status>>,
    form: Form,
) -> Code {
    with_comm(comm, |comm| {
        let build = || {
            let mut buffers = Buffers::new(r#type, 1)?;
            let (buffer, from) = (buffers.message(buffer, count, layout)?, parse_source(from)?);
            // SAFETY: the header's contract covers the caller's memory, and `retained` owns the rest.
            Ok((unsafe { Op::raw_receive(buffer, buffers.element, from, tag) }, buffers.retained))
        };
        form.submit(comm, build).map(|found| report(found, status))
    })
}

/// Waits for a message, reports its sender and its length in elements of `type`, and leaves it queued.
/// It checks `type` as a receive does.
#[unsafe(no_mangle)]
pub extern "C" fn shmcoll_probe(
    comm: Option<&Comm>,
    r#type: Type,
    from: c_int,
    tag: u32,
    status: Option<&mut MaybeUninit<Status>>,
) -> Code {
    with_comm(comm, |comm| {
        comm.run(Op::raw_probe(parse_data_type(r#type)?, parse_source(from)?, tag))
            .map(|found| report(found, status))
    })
}
