//! Joining, groups and a communicator's settings.

use std::ffi::{CStr, OsStr, c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use shmcoll::raw::{check_not_in_reduction, is_in_progress_callback};
use shmcoll::{Communicator, Error, ErrorKind, Options, ProgressThread, Result};

use crate::buffers::slice_from_raw;
use crate::elements::Context;
use crate::errors::{Code, catch_errors, init_output, invalid_argument, require_non_null, to_non_negative};

/// One rank's handle on a group of processes.
pub struct Comm {
    progress: Option<ProgressThread>,
    pub inner: Communicator,
}

/// A communicator to which a call needs exclusive access. Such calls are invalid inside a callback.
#[repr(transparent)]
pub struct Exclusive(*mut Comm);

impl Exclusive {
    fn borrow<'a>(self) -> Result<&'a mut Comm> {
        check_not_in_reduction()?;
        if is_in_progress_callback() {
            return Err(invalid_argument(
                "the progress callback cannot make a call that needs exclusive access to `comm`",
            ));
        }
        // SAFETY: only C constructs one, from null or a communicator that no other thread uses. This thread is inside
        // no other call.
        require_non_null(unsafe { self.0.as_mut() }, "comm")
    }

    fn take(self) -> Result<Box<Comm>> {
        // SAFETY: `into_handle` allocated every communicator.
        self.borrow().map(|comm| unsafe { Box::from_raw(comm) })
    }
}

/// In place of a colour: this rank joins no group.
pub const SHMCOLL_NO_COLOUR: i64 = -1;

/// Settings for joining. Zeroes, or a null pointer, give the defaults.
#[repr(C)]
pub struct JoinOptions {
    /// Limits joining, and is then as `shmcoll_set_timeout`. 0 for no limit.
    timeout_seconds: f64,
    /// Prevents the job from reading private buffers through the kernel.
    no_kernel_copy: bool,
    /// Called after every idle poll, on the waiting thread, which then never sleeps. A result
    /// other than 0 ends the wait. It may make any call but those that take a `shmcoll_exclusive_comm`, and
    /// those that wait for, start or free a request that is being waited for.
    progress: Option<unsafe extern "C" fn(context: *mut c_void) -> c_int>,
    context: *mut c_void,
}

/// Gathers the `bytes` bytes at each rank's `local` into `all`, in rank order. Returns 0 on success.
pub type Allgather = Option<
    unsafe extern "C" fn(local: *const c_void, all: *mut c_void, bytes: usize, context: *mut c_void) -> c_int,
>;

pub fn parse_timeout(seconds: f64) -> Result<Duration> {
    Duration::try_from_secs_f64(seconds)
        .map_err(|_| invalid_argument(format!("timeout is out of range: {seconds:?} s")))
}

fn check_callback_code(code: c_int, kind: ErrorKind, name: &str) -> Result<()> {
    if code == 0 { Ok(()) } else { Err(Error::new(kind, format!("the {name} callback returned {code}"))) }
}

impl JoinOptions {
    fn options(&self) -> Result<Options> {
        let mut options = Options::new().kernel_copy(!self.no_kernel_copy);
        if self.timeout_seconds != 0.0 {
            options = options.timeout(parse_timeout(self.timeout_seconds)?);
        }
        let (Some(progress), context) = (self.progress, Context(self.context)) else { return Ok(options) };
        // SAFETY: only C constructs these options, with a callback that takes this context.
        let call = move |context: Context| unsafe { progress(context.0) };
        Ok(options.progress(move || check_callback_code(call(context), ErrorKind::Interrupted, "progress")))
    }
}

fn into_handle(inner: Communicator) -> Box<Comm> {
    Box::new(Comm { progress: None, inner })
}

fn join(
    options: Option<&JoinOptions>,
    comm: Option<&mut MaybeUninit<Option<Box<Comm>>>>,
    connect: impl FnOnce(Options) -> Result<Communicator>,
) -> Code {
    catch_errors(|| {
        let comm = init_output(comm, "comm", None)?;
        *comm = Some(into_handle(connect(options.map_or(Ok(Options::new()), JoinOptions::options)?)?));
        Ok(())
    })
}

unsafe fn to_c_str<'a>(start: *const c_char, name: &str) -> Result<&'a CStr> {
    // SAFETY: the caller guarantees a C string.
    require_non_null((!start.is_null()).then(|| unsafe { CStr::from_ptr(start) }), name)
}

/// Joins the whole job that `shmcoll run`, mpirun, torchrun or srun started. Rejects one that spans machines.
#[unsafe(no_mangle)]
pub extern "C" fn shmcoll_join_env(
    options: Option<&JoinOptions>,
    comm: Option<&mut MaybeUninit<Option<Box<Comm>>>>,
) -> Code {
    join(options, comm, |options| options.from_env())
}

/// As `shmcoll_join_env`, but joins only the job's ranks on this machine, numbered from 0.
#[unsafe(no_mangle)]
pub extern "C" fn shmcoll_join_env_local(
    options: Option<&JoinOptions>,
    comm: Option<&mut MaybeUninit<Option<Box<Comm>>>>,
) -> Code {
    join(options, comm, |options| options.from_env_local())
}

/// Joins the `size` processes of this user that pass the same `name`, in UTF-8.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn shmcoll_join(
    name: *const c_char,
    rank: c_int,
    size: c_int,
    options: Option<&JoinOptions>,
    comm: Option<&mut MaybeUninit<Option<Box<Comm>>>>,
) -> Code {
    join(options, comm, |options| {
        // SAFETY: the header requires a string.
        let name =
            unsafe { to_c_str(name, "name") }?.to_str().map_err(|_| invalid_argument("name is not UTF-8"))?;
        options.join(name, to_non_negative(rank, "rank")?, to_non_negative(size, "size")?)
    })
}

/// As `shmcoll_join`, with the rendezvous socket at `path`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn shmcoll_join_at(
    path: *const c_char,
    rank: c_int,
    size: c_int,
    options: Option<&JoinOptions>,
    comm: Option<&mut MaybeUninit<Option<Box<Comm>>>>,
) -> Code {
    join(options, comm, |options| {
        // SAFETY: the header requires a string.
        let path = OsStr::from_bytes(unsafe { to_c_str(path, "path") }?.to_bytes());
        options.join_at(path, to_non_negative(rank, "rank")?, to_non_negative(size, "size")?)
    })
}

/// Joins ranks that a host library connects already. `allgather` is used only during this call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn shmcoll_embed(
    rank: c_int,
    size: c_int,
    allgather: Allgather,
    context: *mut c_void,
    options: Option<&JoinOptions>,
    comm: Option<&mut MaybeUninit<Option<Box<Comm>>>>,
) -> Code {
    join(options, comm, |options| {
        let allgather = require_non_null(allgather, "allgather")?;
        options.embed(to_non_negative(rank, "rank")?, to_non_negative(size, "size")?, |local, all| {
            // SAFETY: `all` has room for every rank's bytes.
            let code =
                unsafe { allgather(local.as_ptr().cast(), all.as_mut_ptr().cast(), local.len(), context) };
            check_callback_code(code, ErrorKind::Join, "allgather")
        })
    })
}

/// Waits until this rank's collectives have finished on its partners too, and reports any mismatch.
/// Waits for detached calls first. Frees `comm` even on error, unless a callback makes the call, which is refused.
#[unsafe(no_mangle)]
pub extern "C" fn shmcoll_close(comm: Exclusive) -> Code {
    catch_errors(|| comm.take()?.inner.close())
}

/// Frees `comm` without waiting. Its requests and shared buffers stay valid.
#[unsafe(no_mangle)]
pub extern "C" fn shmcoll_comm_free(comm: Exclusive) -> Code {
    catch_errors(|| comm.take().map(drop))
}

/// Runs the body of an entry point that takes a communicator.
#[inline]
pub fn with_comm(comm: Option<&Comm>, body: impl FnOnce(&Communicator) -> Result<()>) -> Code {
    catch_errors(|| body(&require_non_null(comm, "comm")?.inner))
}

/// As [`with_comm`], for a call that peers wait for: any error fails the communicator.
pub fn with_exclusive_comm(comm: Exclusive, body: impl FnOnce(&mut Communicator) -> Result<()>) -> Code {
    catch_errors(|| {
        let comm = &mut comm.borrow()?.inner;
        body(comm).map_err(|error| comm.fail(error))
    })
}

/// This process's rank in the group, from 0.
#[unsafe(no_mangle)]
pub extern "C" fn shmcoll_rank(comm: Option<&Comm>, rank: Option<&mut MaybeUninit<c_int>>) -> Code {
    with_comm(comm, |comm| init_output(rank, "rank", comm.rank() as c_int).map(drop))
}

/// The number of ranks in the group.
#[unsafe(no_mangle)]
pub extern "C" fn shmcoll_size(comm: Option<&Comm>, size: Option<&mut MaybeUninit<c_int>>) -> Code {
    with_comm(comm, |comm| init_output(size, "size", comm.size() as c_int).map(drop))
}

/// Fails the communicator when one wait lasts this long, or a collective has been tested for this long.
/// 0 for no limit.
#[unsafe(no_mangle)]
pub extern "C" fn shmcoll_set_timeout(comm: Option<&Comm>, seconds: f64) -> Code {
    with_comm(comm, |comm| comm.set_timeout((seconds != 0.0).then(|| parse_timeout(seconds)).transpose()?))
}

/// Returns the error that the communicator has failed with, if it has.
#[unsafe(no_mangle)]
pub extern "C" fn shmcoll_check(comm: Option<&Comm>) -> Code {
    with_comm(comm, Communicator::check)
}

/// Fails the communicator, so that peers which wait for this rank get an error with `message`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn shmcoll_fail(comm: Option<&Comm>, message: *const c_char) -> Code {
    with_comm(comm, |comm| {
        // SAFETY: the header requires a string.
        let message = unsafe { to_c_str(message, "message") }?.to_string_lossy();
        comm.fail(Error::naming(ErrorKind::Interrupted, [comm.rank()], message));
        Ok(())
    })
}

/// Starts or stops a thread that advances all of this rank's requests. Freeing `comm` stops it too.
#[unsafe(no_mangle)]
pub extern "C" fn shmcoll_set_progress_thread(comm: Exclusive, running: bool) -> Code {
    catch_errors(|| {
        let comm = comm.borrow()?;
        comm.progress = running.then(|| comm.inner.progress_thread()).transpose()?;
        Ok(())
    })
}

pub fn create_subgroup(
    comm: Exclusive,
    group: Option<&mut MaybeUninit<Option<Box<Comm>>>>,
    build: impl FnOnce(&mut Communicator) -> Result<Option<Communicator>>,
) -> Code {
    let group = group.map(|group| group.write(None));
    with_exclusive_comm(comm, |comm| {
        let group = require_non_null(group, "group")?;
        build(comm).map(|new_group| *group = new_group.map(into_handle))
    })
}

/// Splits the ranks by `colour`, and orders each group by `key` and then by rank. All ranks call it.
/// With `SHMCOLL_NO_COLOUR`, `*group` is null.
#[unsafe(no_mangle)]
pub extern "C" fn shmcoll_split(
    comm: Exclusive,
    colour: i64,
    key: i64,
    group: Option<&mut MaybeUninit<Option<Box<Comm>>>>,
) -> Code {
    create_subgroup(comm, group, |comm| match colour {
        SHMCOLL_NO_COLOUR.. => comm.split(colour.try_into().ok(), key),
        _ => Err(invalid_argument(format!("colour is negative: {colour}"))),
    })
}

/// The same ranks, with a sequence of calls and messages of their own. All ranks call it.
#[unsafe(no_mangle)]
pub extern "C" fn shmcoll_duplicate(
    comm: Exclusive,
    group: Option<&mut MaybeUninit<Option<Box<Comm>>>>,
) -> Code {
    create_subgroup(comm, group, |comm| comm.duplicate().map(Some))
}

/// The group of `ranks`, numbered in that order. Only they call it, all with the same list.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn shmcoll_subgroup(
    comm: Exclusive,
    ranks: *const c_int,
    rank_count: usize,
    group: Option<&mut MaybeUninit<Option<Box<Comm>>>>,
) -> Code {
    // SAFETY: the header requires `rank_count` ranks.
    create_subgroup(comm, group, |comm| comm.subgroup(&unsafe { parse_ranks(ranks, rank_count) }?).map(Some))
}

pub unsafe fn parse_ranks(ranks: *const c_int, count: usize) -> Result<Vec<usize>> {
    // SAFETY: the caller guarantees a valid array.
    unsafe { slice_from_raw(ranks, count, "the array of ranks") }?
        .iter()
        .map(|&rank| to_non_negative(rank, "a rank"))
        .collect()
}
