"""Delivering the sends that are in flight when a group is destroyed.

A rank that has left fails the sends to it. Ranks that each wait here for a send to the other would never leave.
So a sender queries the destination, which replies with a rejection once it is also closing and has no receive that
could match. The sender withdraws the query if its sends complete. Only ranks with sends in flight send notices.
"""

import contextlib
import time

import numpy as np

import shmcoll
from shmcoll.torch._work import Work

# PyTorch's tags are C ints, so this one is never used by a program.
_NOTICE_TAG = 1 << 31
# A notice is one of these kinds, and the tag of the sends that it concerns.
_QUERY, _WITHDRAWAL, _REJECTION = range(3)
_POLL_SECONDS = 0.01


def deliver_sends(comm: shmcoll.Communicator, messages: list[Work], deadline: float) -> None:
    """Waits for the sends among `messages`. Aborts `comm` if one is rejected or `deadline` passes."""
    sends = [work for work in messages if not (work.is_receive or work.has_waiter)]
    # Most sends complete at once, and need no notices.
    with contextlib.suppress(shmcoll.TimeoutError):
        for work in sends:
            work.advance(_POLL_SECONDS)
    if all(work.completed for work in sends):
        return
    receives = [work for work in messages if work.is_receive]
    # Dropping a request waits for it, so they are kept until after the abort.
    notices: list[shmcoll.Request] = []
    try:
        # An error means that `comm` has failed, which ends the sends too.
        with contextlib.suppress(shmcoll.Error):
            _wait_for_sends(comm, sends, receives, notices, deadline)
    finally:
        if not all(work.is_completed() for work in sends):
            comm.abort("the process group was destroyed with a send in flight")


def _wait_for_sends(
    comm: shmcoll.Communicator, sends: list[Work], receives: list[Work], notices: list[shmcoll.Request], deadline: float
) -> None:
    def send_notice(kind: int, peer: int | None, tag: int) -> None:
        assert peer is not None
        notices.append(comm.start.send(np.array([kind, tag], np.int64), peer, _NOTICE_TAG))

    queried = {work.envelope for work in sends if not work.completed}
    for envelope in queried:
        send_notice(_QUERY, *envelope)
    open_queries: set[tuple[int, int]] = set()
    rejected: set[tuple[int, int]] = set()
    handlers = {_QUERY: open_queries.add, _WITHDRAWAL: open_queries.discard, _REJECTION: rejected.add}
    notice, source = np.zeros(2, np.int64), None if comm.size > 1 else 0
    request = comm.start.receive(notice, source, _NOTICE_TAG)
    while time.monotonic() < deadline:
        for envelope in queried - {work.envelope for work in sends if not work.is_completed()}:
            queried.remove(envelope)
            send_notice(_WITHDRAWAL, *envelope)
        matchable = {work.envelope for work in receives if not work.is_completed()}
        for peer, tag in list(open_queries):
            if matchable.isdisjoint([(peer, tag), (None, tag)]):
                open_queries.remove((peer, tag))
                send_notice(_REJECTION, peer, tag)
        # A rejection leads to an abort, which must wait for the peers' sends that this rank can still receive.
        if not queried or (queried <= rejected and not open_queries):
            return
        with contextlib.suppress(shmcoll.TimeoutError):
            peer = request.wait(_POLL_SECONDS).source
            kind, tag = notice.tolist()
            handlers[kind]((peer, tag))
            request = comm.start.receive(notice, source, _NOTICE_TAG)
