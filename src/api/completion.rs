//! Testing and waiting for several requests at once, of any kinds and communicators.

use std::time::{Duration, Instant};

use self::sealed::{AccessToken, RequestState};
use crate::progress::{self, Group, OperationId, WaitError};
use crate::{ErrorKind, Result};

pub(super) mod sealed {
    use crate::api::pending::Handle;

    pub enum RequestState<'a> {
        /// It finished as it started. The flag says that no call has reported that.
        Finished(&'a mut bool),
        Tracked(&'a mut Handle),
    }

    /// Only this module can make one. Swapping two requests' handles would free a buffer in use.
    pub struct AccessToken(pub(super) ());

    pub trait Completion {
        fn request_state(&mut self, token: AccessToken) -> RequestState<'_>;
    }
}

/// A request of any kind, for [`wait_all`] and the like. `&mut dyn Completion` mixes kinds.
pub trait Completion: sealed::Completion {}

impl<R: sealed::Completion + ?Sized> Completion for R {}

impl<R: sealed::Completion + ?Sized> sealed::Completion for &mut R {
    fn request_state(&mut self, token: AccessToken) -> RequestState<'_> {
        (**self).request_state(token)
    }
}

pub(super) fn request_state(request: &mut impl Completion) -> RequestState<'_> {
    request.request_state(AccessToken(()))
}

/// Collects a request that is ready, and marks it as reported.
fn complete(request: &mut impl Completion) -> Result<()> {
    match request_state(request) {
        RequestState::Finished(is_unreported) => *is_unreported = false,
        RequestState::Tracked(handle) => _ = handle.complete(Group::collect)?,
    }
    Ok(())
}

/// The operations of those `requests` that are in flight.
fn list_in_flight<R: Completion>(requests: &mut [R]) -> Vec<(&Group, OperationId)> {
    let handles = requests.iter_mut().filter_map(|request| match request_state(request) {
        RequestState::Tracked(handle) => Some(&*handle),
        RequestState::Finished(_) => None,
    });
    handles.filter_map(|handle| Some((&*handle.group, handle.id?))).collect()
}

/// Waits for all `requests`, and returns the first error among them.
///
/// It stops waiting once the communicator of one has failed. Unfinished requests on other communicators then stay
/// in flight.
pub fn wait_all<R: Completion>(mut requests: &mut [R]) -> Result<()> {
    let (mut first_error, mut has_failure, mut next_check) = (Ok(()), false, None);
    while let Some(request) = requests.split_off_first_mut() {
        if let RequestState::Tracked(handle) = request_state(request)
            && let Some(id) = handle.id
            && handle.group.check_process().is_ok()
        {
            let group = &*handle.group;
            handle.expired_timeout = None;
            if !has_failure && requests.is_empty() {
                return first_error.and(handle.wait().map(drop));
            }
            if !has_failure && !group.is_ready(id) {
                let mut later_failure = None;
                let mut check_later = || {
                    let start = Instant::now();
                    if next_check.is_some_and(|time| start < time) {
                        return Ok(());
                    }
                    let outcome = progress::check_peers(list_in_flight(requests));
                    next_check = Some(start + start.elapsed() * progress::CHECK_SPACING);
                    outcome.inspect_err(|error| later_failure = Some(error.clone()))
                };
                if let Err(wait_error) = progress::wait_for_any(&[(group, id)], None, Some(&mut check_later))
                {
                    let error = later_failure.unwrap_or_else(|| group.fail(wait_error.error));
                    (first_error, has_failure) = (first_error.and(Err(error)), true);
                }
            }
            if !group.is_ready(id) {
                continue;
            }
            let outcome = handle.complete(Group::collect).map(drop);
            has_failure |= outcome.is_err() && handle.group.check().is_err();
            first_error = first_error.and(outcome);
        } else {
            first_error = first_error.and(complete(request));
        }
    }
    first_error
}

/// Whether all `requests` have finished. Never waits.
pub fn test_all<R: Completion>(requests: &mut [R]) -> Result<bool> {
    let (mut all_finished, mut has_advanced) = (true, false);
    for request in requests {
        if let RequestState::Tracked(handle) = request_state(request)
            && let Some(id) = handle.id
        {
            handle.group.check_process()?;
            // One test advances every request, so after the first that is unfinished a status check is enough.
            let ready = if all_finished {
                has_advanced = true;
                progress::test_any(&[(&handle.group, id)]).is_some()
            } else {
                handle.group.is_ready(id) || progress::check_tested(&[(&handle.group, id)]).is_some()
            };
            if !ready {
                all_finished = false;
                continue;
            }
        }
        complete(request)?;
    }
    if !has_advanced {
        progress::advance_all();
    }
    Ok(all_finished)
}

/// The index of a request that is found finished by this call, if there is one. Never waits.
pub fn test_any<R: Completion>(requests: &mut [R]) -> Result<Option<usize>> {
    let mut has_advanced = false;
    let found = complete_any(requests, |entries| {
        has_advanced = true;
        Ok(progress::test_any(entries))
    });
    if !has_advanced {
        progress::advance_all();
    }
    found
}

/// Waits for any one of the `requests` that no call has found finished yet, and returns its index.
/// Returns `None` if there are none.
pub fn wait_any<R: Completion>(requests: &mut [R]) -> Result<Option<usize>> {
    set_expired_timeout(requests, None);
    complete_any(requests, |entries| match progress::wait_for_any(entries, None, None) {
        Ok(index) | Err(WaitError { expired: Some(index), .. }) => Ok(Some(index)),
        Err(wait_error) => Err(wait_error.error),
    })
}

/// As [`wait_any`], but times out after `timeout`. The requests then stay in flight, and dropping one aborts it.
pub fn wait_any_timeout<R: Completion>(requests: &mut [R], timeout: Duration) -> Result<Option<usize>> {
    let mut has_expired = false;
    let found = complete_any(requests, |entries| {
        let outcome = progress::wait_for_any(entries, Some(timeout), None)
            .map(Some)
            .map_err(|wait_error| wait_error.error);
        outcome.inspect_err(|error| has_expired = error.kind() == ErrorKind::Timeout)
    });
    set_expired_timeout(requests, has_expired.then_some(timeout));
    found
}

fn set_expired_timeout<R: Completion>(requests: &mut [R], timeout: Option<Duration>) {
    for request in requests {
        if let RequestState::Tracked(handle) = request_state(request) {
            handle.expired_timeout = timeout.filter(|_| handle.id.is_some());
        }
    }
}

fn complete_any<R: Completion>(
    requests: &mut [R],
    find: impl FnOnce(&[(&Group, OperationId)]) -> Result<Option<usize>>,
) -> Result<Option<usize>> {
    let (mut indices, mut entries) = (Vec::new(), Vec::new());
    for (index, request) in requests.iter_mut().enumerate() {
        match request_state(request) {
            RequestState::Finished(is_unreported) if *is_unreported => {
                *is_unreported = false;
                return Ok(Some(index));
            }
            RequestState::Finished(_) => {}
            RequestState::Tracked(handle) => {
                let Some(id) = handle.id else { continue };
                handle.group.check_process()?;
                indices.push(index);
                entries.push((&*handle.group, id));
            }
        }
    }
    let found = if entries.is_empty() { None } else { find(&entries)?.map(|found| indices[found]) };
    found.map(|index| complete(&mut requests[index]).map(|()| index)).transpose()
}
