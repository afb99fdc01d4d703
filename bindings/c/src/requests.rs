//! The three forms of a call, and the functions that complete requests.

use std::cell::{Cell, OnceCell, RefCell, RefMut};
use std::collections::BTreeSet;
use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd};
use std::ptr::null_mut;

use shmcoll::raw::{Buffer, check_not_in_reduction};
use shmcoll::{Communicator, Op, Persistent, ReadySet, Result, RootClaim};

use crate::buffers::{Input, RetainedArguments, UserBuffer, slice_from_raw};
use crate::comm::{Comm, parse_timeout};
use crate::elements::Context;
use crate::errors::{Code, catch_errors, init_output, invalid_argument, require_non_null};

type RawOp = Op<'static, [Buffer; 2]>;
type RawRequest = Persistent<'static, [Buffer; 2]>;

/// A non-blocking or persistent call. A null request counts as finished.
///
/// The call that reports a non-blocking request finished, with or without an error, frees it and sets
/// it to null. A persistent one lasts until `shmcoll_request_free`.
pub struct Request {
    /// Borrowed for the length of a wait, during which the progress callback may be given this request too.
    operation: RefCell<RawRequest>,
    is_persistent: bool,
    /// Started, and not yet reported finished.
    is_active: Cell<bool>,
    /// Of an any-root broadcast, for the start that is in flight.
    root_claim: RefCell<Option<RootClaim>>,
    /// Created by `shmcoll_request_get_fd`. Not empty while the request is active and can be completed.
    ready_set: OnceCell<ReadySet>,
    /// After `operation`, so that it is dropped later.
    retained: RetainedArguments,
}

/// The program's variable for a request, which the progress callback may read and write during a wait.
#[repr(transparent)]
struct Slot(Cell<*mut Request>);

/// How a call runs: `SHMCOLL_BLOCKING`, `SHMCOLL_NONBLOCKING(&request)` or `SHMCOLL_PERSISTENT(&request)`.
#[repr(C)]
pub struct Form<'a> {
    /// 0, 1 or 2, in that order.
    kind: c_int,
    request: Option<&'a mut MaybeUninit<*mut Request>>,
}

/// What a finished call reports. Wherever one is asked for, null will do.
#[repr(C)]
#[derive(Default)]
pub struct Status {
    /// The sender of a message, or the root of a collective that has one.
    source: c_int,
    /// The length of a message, in elements.
    count: usize,
}

pub fn report(status: shmcoll::Status, out: Option<&mut MaybeUninit<Status>>) {
    if let Some(out) = out {
        out.write(Status { source: status.source as c_int, count: status.len });
    }
}

impl Form<'_> {
    /// Runs, starts or sets up what `make` returns. The status is that of a blocking call.
    #[inline]
    pub fn submit(
        self,
        comm: &Communicator,
        make: impl FnOnce() -> Result<(RawOp, RetainedArguments)>,
    ) -> Result<shmcoll::Status> {
        let is_persistent = match self.kind {
            0 => return make().and_then(|(op, _retained)| comm.run(op)),
            kind @ (1 | 2) => kind == 2,
            kind => {
                return Err(invalid_argument(format!(
                    "invalid call form {kind}: expected 0 (blocking), 1 (non-blocking) or 2 (persistent)"
                )));
            }
        };
        let out = init_output(self.request, "request", null_mut())?;
        let (op, retained) = make()?;
        let operation = comm.persistent(op)?.into();
        let request = Box::new(Request {
            operation,
            is_persistent,
            is_active: false.into(),
            root_claim: None.into(),
            ready_set: OnceCell::new(),
            retained,
        });
        if !is_persistent {
            request.start()?;
        }
        *out = Box::into_raw(request);
        Ok(shmcoll::Status::default())
    }
}

impl Request {
    fn borrow_operation(&self) -> Result<RefMut<'_, RawRequest>> {
        let make_error = |_| {
            invalid_argument(
                "a callback can only test, or claim the root of, a request that is being waited for",
            )
        };
        self.operation.try_borrow_mut().map_err(make_error)
    }

    fn borrow_for_wait(&self) -> Option<Result<RefMut<'_, RawRequest>>> {
        self.is_active.get().then(|| self.borrow_operation())
    }

    /// Skips a request that is being waited for.
    fn borrow_for_test(&self) -> Option<Result<RefMut<'_, RawRequest>>> {
        self.borrow_for_wait().filter(Result::is_ok)
    }

    fn start(&self) -> Result<()> {
        let mut operation = self.borrow_operation()?;
        operation.start()?;
        self.is_active.set(true);
        if self.retained.any_root_buffer.is_some() {
            self.root_claim.replace(operation.root_claim());
        }
        self.arm_descriptor(&mut operation);
        Ok(())
    }

    /// Makes the descriptor, if there is one, readable once the start that is in flight can be completed.
    fn arm_descriptor(&self, operation: &mut RawRequest) {
        if let Some(ready_set) = self.ready_set.get().filter(|_| self.is_active.get()) {
            let waker = ready_set.create_waker(0);
            if operation.poll_ready(&waker).is_ready() {
                waker.wake();
            }
        }
    }

    /// An error ends a request too, and is left for [`Slot::finish`] to report. So is the end of a request that
    /// is being waited for, by that wait.
    fn test(&self) -> bool {
        self.borrow_operation().is_ok_and(|mut operation| operation.test().unwrap_or(true))
    }

    /// Whether it has been seen to finish.
    fn has_finished(&self) -> bool {
        self.borrow_operation().is_ok_and(|mut operation| operation.buffers().is_ok())
    }
}

impl Slot {
    fn get(&self) -> Option<&Request> {
        // SAFETY: the header requires null or a live request. Only `free` drops one, and its callers
        // keep no reference.
        unsafe { self.0.get().as_ref() }
    }

    /// Frees `request`, which this variable held, unless it is being waited for.
    fn free(&self, request: *mut Request) -> Result<()> {
        // SAFETY: as in `get`.
        let Some(live) = (unsafe { request.as_ref() }) else { return Ok(()) };
        let mut operation = live.borrow_operation()?;
        // The progress callback may claim the root during this wait. An error is kept by the communicator.
        if live.root_claim.borrow().is_some() && !operation.has_timed_out() {
            _ = operation.wait();
        }
        drop(operation);
        // Dropping may wait, and the callback must not find the request then.
        if self.0.get() == request {
            self.0.set(null_mut());
        }
        // SAFETY: `Form::submit` made it from a box, and no wait has it borrowed.
        drop(unsafe { Box::from_raw(request) });
        Ok(())
    }

    /// Every function that reports a request finished comes through here.
    fn finish(&self, status: Option<&mut MaybeUninit<Status>>) -> Result<()> {
        let (pointer, Some(request)) = (self.0.get(), self.get()) else {
            report(shmcoll::Status::default(), status);
            return Ok(());
        };
        let mut operation = request.borrow_operation()?;
        let outcome = request.is_active.get().then(|| operation.wait());
        request.is_active.set(false);
        request.ready_set.get().into_iter().for_each(ReadySet::reset);
        drop(operation);
        if !request.is_persistent {
            self.free(pointer)?;
        }
        outcome.transpose().map(|found| report(found.unwrap_or_default(), status))
    }
}

/// # Safety
/// `requests` must point to `count` variables that each hold null or a live request.
unsafe fn get_slots<'a>(requests: *mut *mut Request, count: usize) -> Result<&'a [Slot]> {
    check_not_in_reduction()?;
    // SAFETY: guaranteed by the caller. A slot has the layout of a pointer.
    let slots = unsafe { slice_from_raw(requests.cast::<Slot>(), count, "the array of requests") }?;
    let mut seen = BTreeSet::new();
    if count > 1 && !slots.iter().all(|slot| slot.0.get().is_null() || seen.insert(slot.0.get())) {
        return Err(invalid_argument("a request is in the array twice"));
    }
    Ok(slots)
}

/// # Safety
/// As for [`get_slots`] with one variable.
unsafe fn get_slot<'a>(request: *mut *mut Request) -> Result<&'a Slot> {
    // SAFETY: guaranteed by the caller.
    require_non_null((!request.is_null()).then_some(()), "request")
        .and_then(|()| Ok(&unsafe { get_slots(request, 1) }?[0]))
}

/// Starts a persistent request whose last start has finished. Each start counts as a call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn shmcoll_start(request: *mut Request) -> Code {
    // SAFETY: the header requires null or a live request.
    catch_errors(|| match require_non_null(unsafe { request.as_ref() }, "request")? {
        request if request.is_active.get() => {
            Err(invalid_argument("the request is in flight; wait for it first"))
        }
        request => request.start(),
    })
}

/// Waits for a request.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn shmcoll_wait(
    request: *mut *mut Request,
    status: Option<&mut MaybeUninit<Status>>,
) -> Code {
    // SAFETY: the header requires the address of a request.
    catch_errors(|| unsafe { get_slot(request) }?.finish(status))
}

/// As `shmcoll_wait`, but gives up after `seconds`. The request then stays in flight.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn shmcoll_wait_timeout(
    request: *mut *mut Request,
    seconds: f64,
    status: Option<&mut MaybeUninit<Status>>,
) -> Code {
    catch_errors(|| {
        // SAFETY: the header requires the address of a request.
        let (slots, timeout) = (std::slice::from_ref(unsafe { get_slot(request) }?), parse_timeout(seconds)?);
        finish_any(slots, &mut 0, status, Request::borrow_for_wait, |operations| {
            shmcoll::wait_any_timeout(operations, timeout)
        })
    })
}

/// Says whether a request has finished. Never waits. In the progress callback, a request that is being waited
/// for counts as unfinished.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn shmcoll_test(
    request: *mut *mut Request,
    done: Option<&mut MaybeUninit<bool>>,
    status: Option<&mut MaybeUninit<Status>>,
) -> Code {
    catch_errors(|| {
        // SAFETY: the header requires the address of a request.
        let (done, slot) = (init_output(done, "done", false)?, unsafe { get_slot(request) }?);
        *done = test_slots(std::slice::from_ref(slot));
        if *done { slot.finish(status) } else { Ok(()) }
    })
}

/// Gives a descriptor for `poll`, `select` or `epoll`. It is readable from when `shmcoll_wait` would return at once,
/// with or without an error, until a call reports the request finished. A persistent request keeps its descriptor,
/// which becomes readable once for each start.
///
/// The request owns the descriptor, and closes it when it is freed or detached. Do not read, write or close it, and
/// remove it from an `epoll` set before the call that frees the request.
///
/// From this call on, each start counts as waited for: a helper thread advances it, and the communicator's timeout
/// applies, also to a message.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn shmcoll_request_get_fd(
    request: *mut Request,
    fd: Option<&mut MaybeUninit<c_int>>,
) -> Code {
    catch_errors(|| {
        // SAFETY: the header requires null or a live request.
        let (fd, request) =
            (init_output(fd, "fd", -1)?, require_non_null(unsafe { request.as_ref() }, "request")?);
        check_not_in_reduction()?;
        let ready_set = match request.ready_set.get() {
            Some(ready_set) => ready_set,
            None => {
                let (mut operation, created) = (request.borrow_operation()?, ReadySet::new()?);
                let ready_set = request.ready_set.get_or_init(|| created);
                request.arm_descriptor(&mut operation);
                ready_set
            }
        };
        *fd = ready_set.as_fd().as_raw_fd();
        Ok(())
    })
}

/// Whether all have finished. Each is tested, since a test is what applies a request's timeout.
fn test_slots(slots: &[Slot]) -> bool {
    if slots.iter().all(|slot| slot.get().is_none()) {
        // A test advances all other requests in any case.
        return shmcoll::test_all::<RawRequest>(&mut []).is_ok();
    }
    slots.iter().filter_map(Slot::get).filter(|request| !request.test()).count() == 0
}

fn finish_all(slots: &[Slot]) -> Result<()> {
    slots.iter().map(|slot| slot.finish(None)).fold(Ok(()), Result::and)
}

/// Waits for all `requests`, and returns the first error among them. It stops waiting once the communicator of one
/// has failed: unfinished requests on other communicators then stay in flight, and are not null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn shmcoll_wait_all(requests: *mut *mut Request, count: usize) -> Code {
    catch_errors(|| {
        // SAFETY: the header requires `count` requests.
        let slots = unsafe { get_slots(requests, count) }?;
        let mut borrowed = slots
            .iter()
            .filter_map(Slot::get)
            .filter_map(Request::borrow_for_wait)
            .collect::<Result<Vec<_>>>()?;
        let outcome =
            shmcoll::wait_all(&mut borrowed.iter_mut().map(|operation| &mut **operation).collect::<Vec<_>>());
        drop(borrowed);
        let finished = slots.iter().filter(|slot| slot.get().is_some_and(Request::has_finished));
        finished.map(|slot| slot.finish(None)).fold(outcome, Result::and)
    })
}

/// Says whether all `requests` have finished. If not, it frees none. Never waits.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn shmcoll_test_all(
    requests: *mut *mut Request,
    count: usize,
    done: Option<&mut MaybeUninit<bool>>,
) -> Code {
    catch_errors(|| {
        // SAFETY: the header requires `count` requests.
        let (done, slots) = (init_output(done, "done", false)?, unsafe { get_slots(requests, count) }?);
        *done = test_slots(slots);
        if *done { finish_all(slots) } else { Ok(()) }
    })
}

/// `borrow` gives the operation of each request that takes part.
fn finish_any(
    slots: &[Slot],
    index: &mut isize,
    status: Option<&mut MaybeUninit<Status>>,
    borrow: fn(&Request) -> Option<Result<RefMut<'_, RawRequest>>>,
    advance: impl FnOnce(&mut [&mut RawRequest]) -> Result<Option<usize>>,
) -> Result<()> {
    let is_unreported = |request: &Request| request.is_active.get() && request.has_finished();
    let find_unreported = || slots.iter().position(|slot| slot.get().is_some_and(is_unreported));
    let mut advanced = Ok(None);
    if find_unreported().is_none() {
        let mut borrowed =
            slots.iter().filter_map(Slot::get).filter_map(borrow).collect::<Result<Vec<_>>>()?;
        advanced = advance(&mut borrowed.iter_mut().map(|operation| &mut **operation).collect::<Vec<_>>());
    }
    let Some(found) = find_unreported() else { return advanced.map(drop) };
    *index = found as isize;
    slots[found].finish(status)
}

/// Waits for one of `requests`, and gives its index, or -1 if none is in flight.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn shmcoll_wait_any(
    requests: *mut *mut Request,
    count: usize,
    index: Option<&mut MaybeUninit<isize>>,
    status: Option<&mut MaybeUninit<Status>>,
) -> Code {
    catch_errors(|| {
        // SAFETY: the header requires `count` requests.
        let (index, slots) = (init_output(index, "index", -1)?, unsafe { get_slots(requests, count) }?);
        finish_any(slots, index, status, Request::borrow_for_wait, |operations| shmcoll::wait_any(operations))
    })
}

/// Gives the index of one of `requests` that has finished, or -1. Never waits.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn shmcoll_test_any(
    requests: *mut *mut Request,
    count: usize,
    index: Option<&mut MaybeUninit<isize>>,
    status: Option<&mut MaybeUninit<Status>>,
) -> Code {
    catch_errors(|| {
        // SAFETY: the header requires `count` requests.
        let (index, slots) = (init_output(index, "index", -1)?, unsafe { get_slots(requests, count) }?);
        finish_any(slots, index, status, Request::borrow_for_test, |operations| shmcoll::test_any(operations))
    })
}

/// Frees a request and sets it to null. A receive that nothing has matched is cancelled. Anything
/// else in flight is waited for or, if its last wait timed out, aborted, which fails the communicator.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn shmcoll_request_free(request: *mut *mut Request) -> Code {
    // SAFETY: the header requires the address of a request.
    catch_errors(|| unsafe { get_slot(request) }.and_then(|slot| slot.free(slot.0.get())))
}

/// Frees a request and sets it to null without waiting. The call finishes as other requests advance.
///
/// `on_finish`, unless it is null, is called once with the call's result when its buffers are free. That may be
/// before this returns, on any thread that waits or tests, on a thread of the library, or as the process exits.
/// It may make the calls that a progress callback may.
/// A receive that nothing has matched is cancelled, with `SHMCOLL_INTERRUPTED`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn shmcoll_request_detach(
    request: *mut *mut Request,
    on_finish: Option<extern "C" fn(code: Code, context: *mut c_void)>,
    context: *mut c_void,
) -> Code {
    let context = Context(context);
    catch_errors(|| {
        // SAFETY: the header requires the address of a request.
        let slot = unsafe { get_slot(request) }?;
        drop(require_non_null(slot.get(), "request")?.borrow_operation()?);
        // SAFETY: `Form::submit` made it from a box, no wait has it borrowed, and the variable no longer holds it.
        let Request { operation, retained, .. } = *unsafe { Box::from_raw(slot.0.replace(null_mut())) };
        let report = move |outcome: Result<shmcoll::Status>| {
            // Named whole, so that the closure captures the `Send` wrapper and not its field.
            let context = &context;
            drop(retained);
            on_finish.inspect(|callback| callback(catch_errors(|| outcome.map(drop)), context.0));
        };
        // SAFETY: the header keeps the buffers valid until `on_finish`, and `report` owns all else that the call uses.
        unsafe { operation.into_inner().detach_with(report) }
    })
}

/// Advances every request of the process as far as it can without waiting, as any test does.
#[unsafe(no_mangle)]
pub extern "C" fn shmcoll_progress(comm: Option<&Comm>) -> Code {
    catch_errors(|| require_non_null(comm, "comm")?.inner.progress())
}

/// Makes this rank the root of an any-root broadcast, and copies `message`, which is as long as the
/// broadcast, into its buffer. `message` may be that buffer. If another rank has claimed it first,
/// that is an error, and this rank receives the other's message.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn shmcoll_become_root(request: *mut Request, message: Input) -> Code {
    catch_errors(|| {
        // SAFETY: the header requires null or a live request.
        let request = require_non_null(unsafe { request.as_ref() }, "request")?;
        let buffer = request
            .retained
            .any_root_buffer
            .ok_or_else(|| invalid_argument("the request is not an any-root broadcast"))?;
        let message = UserBuffer::from(message).span(buffer.len(), 1)?;
        match (request.borrow_operation(), &*request.root_claim.borrow()) {
            (Ok(mut operation), _) => operation.become_root(|_| buffer.copy_from(message)),
            (Err(error), None) => Err(error),
            (Err(_), Some(claim)) => claim.become_root_raw(message),
        }
    })
}
