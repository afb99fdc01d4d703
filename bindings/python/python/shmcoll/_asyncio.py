"""Awaiting requests under asyncio. The library's notifier thread signals a descriptor, and runs no Python code."""

import asyncio
import contextlib
import weakref
from collections.abc import Iterator

from shmcoll._errors import Error
from shmcoll._native import ReadySet, Request, Status

# Seconds between attempts to poll a request that another thread is using.
_LOCK_RETRY_INTERVAL = 0.002


class _Dispatcher:
    """Wakes the tasks of one event loop. It is a reader of the loop while any of them awaits a request."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.ready_set = ReadySet()
        self._loop = loop
        self._events: dict[int, set[asyncio.Event]] = {}

    @contextlib.contextmanager
    def subscribe(self, token: int) -> Iterator[asyncio.Event]:
        """Yields an event that is set whenever `token` is in the ready set."""
        if not self._events:
            self._loop.add_reader(self.ready_set.fileno(), self._dispatch_tokens)
        event = asyncio.Event()
        self._events.setdefault(token, set()).add(event)
        try:
            yield event
        finally:
            self._events[token].remove(event)
            if not self._events[token]:
                del self._events[token]
            if not self._events:
                self._loop.remove_reader(self.ready_set.fileno())

    def _dispatch_tokens(self) -> None:
        for token in self.ready_set.take_tokens():
            for event in self._events.get(token, ()):
                event.set()


_dispatchers: weakref.WeakValueDictionary[asyncio.AbstractEventLoop, _Dispatcher] = weakref.WeakValueDictionary()


async def _wait_until_ready(request: Request) -> None:
    loop, token = asyncio.get_running_loop(), id(request)
    dispatcher = _dispatchers.get(loop) or _dispatchers.setdefault(loop, _Dispatcher(loop))
    with dispatcher.subscribe(token) as event:
        while not (is_ready := request._poll_ready(dispatcher.ready_set, token)):
            await (asyncio.sleep(_LOCK_RETRY_INTERVAL) if is_ready is None else event.wait())
            event.clear()


async def await_request(request: Request) -> Status:
    """Implements `await request`."""
    if not request.test():
        try:
            await _wait_until_ready(request)
        except (asyncio.CancelledError, GeneratorExit):
            # If another thread is waiting for the request, that wait completes it.
            with contextlib.suppress(Error):
                request.detach()
            raise
    return request.wait()
